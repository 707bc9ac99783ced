"""Statistical tests of a window of ears against a profile.

A signal has drifted when its size exceeds a tolerance by three standard errors. The tolerance prevents
alerts on negligible shifts in a large sample; the standard errors prevent them in a small or noised
one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from otoflow.array_types import Floats
from otoflow.model.reference_profile import EAR_SKETCH_VARIANCE, DriftProfile
from otoflow.model.summary_features import QUALITY_SIGNALS, SIGNATURE_GAINS, SKETCH_SIZE

STANDARD_ERROR_MULTIPLIER = 3.0
EMBEDDING_TOLERANCE = 0.12
"""A squared distance between mean directions. Two hospitals lie 0.7 apart, and most diagnoses under 0.1."""
QUALITY_TOLERANCE = 0.4
"""In units of the usual spread between ears."""
RATE_TOLERANCE = 0.15

_PAIR_STDDEV = 0.09
"""The standard deviation of the inner product of two ears' directions, about their site's mean."""
_PRIOR_EAR_COUNT = 6
"""A window's variance is estimated as if it held this many more ears of the usual spread."""


@dataclass(frozen=True)
class SignalShift:
    """A signal's measured size, and the limit above which it is drift."""

    size: float
    limit: float
    detail: str = ""

    @property
    def score(self) -> float:
        """The absolute size over the limit. Above 1 is drift."""
        return abs(self.size) / self.limit


def estimate_squared_distance(sketches: Floats, profile: DriftProfile) -> float:
    """Return an unbiased estimate of the squared distance between the window's and the profile's means.

    `sketches` is [N > 1, sketch size]. The estimate omits the product of each ear with itself.
    """
    offsets = sketches - profile.sketch
    ear_count = len(sketches)
    total = offsets.sum(0)
    mean_pair_product = (total @ total - np.vdot(offsets, offsets)) / (ear_count * (ear_count - 1))
    return float(
        mean_pair_product
        - EAR_SKETCH_VARIANCE / profile.ears
        - SKETCH_SIZE * (profile.noise / SIGNATURE_GAINS["sketch"]) ** 2
    )


def compute_embedding_shift(sketches: Floats, profile: DriftProfile) -> SignalShift:
    """Return the shift of the mean of `sketches` from `profile`."""
    sampling_factor = 1 / (len(sketches) - 1) + 1 / profile.ears
    noise_variance = (profile.noise / SIGNATURE_GAINS["sketch"]) ** 2
    privacy_variance = (
        2 * SKETCH_SIZE * noise_variance**2 + 4 * noise_variance * EAR_SKETCH_VARIANCE * sampling_factor
    )
    limit = _compute_drift_limit(
        EMBEDDING_TOLERANCE, 2 * (_PAIR_STDDEV * sampling_factor) ** 2, privacy_variance
    )
    return SignalShift(max(0, estimate_squared_distance(sketches, profile)), limit)


def compute_distance_upper_bound(sketches: Floats, profile: DriftProfile) -> float:
    """Return an upper bound on the squared distance, so that a very noisy profile is never the nearest."""
    shift = compute_embedding_shift(sketches, profile)
    return shift.size + shift.limit


def compute_quality_shifts(quality: Floats, profile: DriftProfile) -> dict[str, SignalShift]:
    """Return the shift of each quality measure. `quality` is [N, measures]."""
    ear_count = len(quality)
    reference_means = np.array(profile.quality)
    sample_variance = (ear_count * quality.var(0) + _PRIOR_EAR_COUNT) / (ear_count - 1 + _PRIOR_EAR_COUNT)
    variances = zip(
        sample_variance * (1 / ear_count + 1 / profile.ears),
        _compute_noise_variance(reference_means, profile, "quality"),
        strict=True,
    )
    return {
        name: SignalShift(
            size, _compute_drift_limit(QUALITY_TOLERANCE, *variance), "up" if size > 0 else "down"
        )
        for name, size, variance in zip(
            QUALITY_SIGNALS, quality.mean(0) - reference_means, variances, strict=True
        )
    }


def compute_rate_shift(findings: Floats, labels: Sequence[str], profile: DriftProfile) -> SignalShift:
    """Return the highest-scoring shift of any label's rate. `findings` is [N, labels]."""
    ear_count = len(findings)
    rates = findings.mean(0)
    reference_rates = np.array(
        [profile.findings.get(label, rate) for label, rate in zip(labels, rates, strict=True)]
    )
    pooled_rates = (ear_count * rates + profile.ears * reference_rates + 1) / (ear_count + profile.ears + 2)
    sampling_variance = pooled_rates * (1 - pooled_rates) * (1 / ear_count + 1 / profile.ears)
    variances = zip(
        sampling_variance, _compute_noise_variance(reference_rates, profile, "findings"), strict=True
    )
    shifts = (
        SignalShift(size, _compute_drift_limit(RATE_TOLERANCE, *variance), label)
        for label, size, variance in zip(labels, rates - reference_rates, variances, strict=True)
    )
    return max(shifts, key=lambda shift: shift.score)


def _compute_drift_limit(tolerance: float, sampling_variance: float, noise_variance: float) -> float:
    """Return the size above which a shift is drift.

    Privacy noise is drawn once, not per window, so part of `tolerance` may replace its third standard
    error.
    """
    beyond_tolerance = (
        tolerance
        + (
            STANDARD_ERROR_MULTIPLIER**2 * sampling_variance
            + (STANDARD_ERROR_MULTIPLIER - 1) ** 2 * noise_variance
        )
        ** 0.5
    )
    return max(beyond_tolerance, STANDARD_ERROR_MULTIPLIER * (sampling_variance + noise_variance) ** 0.5)


def _compute_noise_variance(means: Floats, profile: DriftProfile, part: str) -> Floats:
    """Return the variance of a noised sum divided by a noised count."""
    return profile.noise**2 * (1 / SIGNATURE_GAINS[part] ** 2 + means**2 / SIGNATURE_GAINS["count"] ** 2)
