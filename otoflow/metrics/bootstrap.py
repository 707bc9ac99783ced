"""Cluster bootstrap intervals. Whole groups are resampled, since frames of one ear are not independent."""

from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv

from otoflow.array_types import Floats
from otoflow.model.evaluation_results import Estimate

RESAMPLE_COUNT = 1000


def draw_bootstrap_weights(groups: Sequence[str], resample_count: int = RESAMPLE_COUNT) -> Floats:
    """Return bootstrap weights [1 + resample_count, N]. The first row is the original sample."""
    names, group_indices = np.unique(groups, return_inverse=True)
    group_count = len(names)
    draws = np.random.default_rng(0).multinomial(
        group_count, np.full(group_count, 1 / group_count), resample_count
    )
    return np.vstack([np.ones(group_count), draws])[:, group_indices]


def compute_bootstrap_estimate(values: Floats, groups: int | None = None) -> Estimate | None:
    """Return `values[0]` with the percentile interval of `values`, or None if it is undefined.

    If all groups give the same result, so does every resample, and the percentile interval has zero
    width. The exact binomial interval for `group_count` trials is then used.
    """
    if np.isnan(values[0]):
        return None
    value = float(values[0])
    low, high = np.nanpercentile(values, [2.5, 97.5])
    if groups and high - low < 1e-9:
        low = betaincinv(value * groups, (1 - value) * groups + 1, 0.025) if value > 0 else 0
        high = betaincinv(value * groups + 1, (1 - value) * groups, 0.975) if value < 1 else 1
    return Estimate(value=value, low=min(low, value), high=max(high, value))
