"""The distributed discrete Gaussian mechanism (Kairouz, Liu and Steinke, arXiv:2102.06387), modulo 2⁶⁴.

A site rounds its clipped sum to an integer grid, and adds a rounded Gaussian as its share of the noise. The
sum of t shares costs the μ² of their total variance, like any other release:

By Poisson summation, a rounded Gaussian with a standard deviation of s steps has the characteristic function
exp(-s²θ²/2) sinc(θ/2) on [-π, π], up to terms of order exp(-π²s²/2). Here s ≥ 2¹⁹, so they are negligible
beside any δ. The sum of t shares is therefore distributed as round(G + U), where G is Gaussian with variance
ts², and U is an independent sum of t - 1 uniform variables on (-½, ½). For an integer input, adding U,
rounding and reducing modulo 2⁶⁴ are all post-processing of the Gaussian mechanism.
"""

import math
from collections.abc import Sequence

import numpy as np

from otoflow.privacy import noise
from otoflow.privacy.clipping import BLOCK_SIZE, Array, ClippedSum
from otoflow.privacy.masking import RingVector

STEPS_PER_STDDEV = 2**24
"""The grid steps in one standard deviation of the whole noise."""
MAX_MAGNITUDE = 2**48
"""The limit of a site's sum, in grid steps. Its noise is smaller still, so 2¹³ sites cannot overflow."""


def compute_grid_spacing(clip_norm: float, noise_multiplier: float) -> float:
    """Return the grid step of a sum with `clip_norm`. Every site derives the same one from the plan."""
    return noise_multiplier * clip_norm / STEPS_PER_STDDEV


def encode_with_noise(exact_sum: ClippedSum, noise_multiplier: float, variance_share: float) -> RingVector:
    """Return `exact_sum` in grid steps, plus `variance_share` of the variance for `noise_multiplier`."""
    spacing = compute_grid_spacing(exact_sum.clip_norm, noise_multiplier)
    # Clamping cannot raise the sensitivity. Rounding raises it by at most one step in each coordinate.
    sensitivity = exact_sum.clip_norm / spacing + math.sqrt(exact_sum.total.size)
    share_stddev = noise_multiplier * sensitivity * math.sqrt(variance_share)
    total = exact_sum.total.reshape(-1)
    encoded = np.empty(total.size, np.int64)
    for start in range(0, total.size, BLOCK_SIZE):
        steps = total[start : start + BLOCK_SIZE].astype(np.float64) / spacing
        rounded_sum = np.rint(steps.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE))
        encoded[start : start + BLOCK_SIZE] = rounded_sum + np.rint(
            noise.sample_gaussian(steps.size, share_stddev)
        )
    return encoded.view(np.uint64).reshape(exact_sum.total.shape)


def decode_sum(messages: Sequence[RingVector], spacing: float) -> Array | None:
    """Return the sum of all sites' `messages`, or None if it is out of range, as when masks do not cancel."""
    total = np.zeros_like(messages[0])
    for message in messages:
        total += message
    steps = total.view(np.int64).astype(np.float64)
    return steps * spacing if (np.abs(steps) <= 2 * MAX_MAGNITUDE * len(messages)).all() else None
