"""Per-feature scales for standardising embeddings as `(features - mean) / scale`.

Each scale is the standard deviation plus a floor, so that a nearly constant feature is not amplified.
Stored models and caches depend on these exact constants and on the order of the additions.
"""

import numpy as np

from otoflow.array_types import Floats


def fit_standardisation(features: Floats) -> tuple[Floats, Floats]:
    """Return the mean [D] and scale [D] of `features` [N, D]. The floor is 0.2 of the mean stddev."""
    stddev = features.std(0)
    return features.mean(0), stddev + 0.2 * stddev.mean() + 1e-12


def add_median_floor(stddev: Floats, epsilon: float, *, fall_back_to_mean: bool = False) -> Floats:
    """Return the scale [D] for `stddev` [D], with a floor of 0.1 of its median plus `epsilon`.

    With `fall_back_to_mean`, the mean replaces a median of zero. That occurs when over half of the
    features are constant, as ReLU outputs can be.
    """
    typical_stddev = np.median(stddev)
    if fall_back_to_mean and not typical_stddev:
        typical_stddev = stddev.mean()
    return stddev + 0.1 * typical_stddev + epsilon
