"""L2 clipping of each privacy unit's contribution to a sum."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]
Arrays = dict[str, Array]

LOSS_WEIGHT = 0.15
"""The clip norm of a unit's loss, which is released with its gradient, relative to that of the gradient."""
BLOCK_SIZE = 1 << 16
"""A long vector is processed in blocks of this many values, which fit in the CPU cache."""


@dataclass(frozen=True)
class ClippedSum:
    """An un-noised sum that adding or removing one unit changes by at most `clip_norm`, in L2 norm."""

    total: Array
    clip_norm: float


def compute_clipped_sum(rows: Array, clip_norm: float) -> ClippedSum:
    """Return the sum of `rows` [units, ...], each clipped to `clip_norm`. Non-finite rows are skipped."""
    flat_rows = rows.reshape(len(rows), int(np.prod(rows.shape[1:]))).astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        norms = np.linalg.norm(flat_rows, axis=1)
    is_finite = np.isfinite(norms)
    total = (clip_norm / np.maximum(norms[is_finite], clip_norm)) @ flat_rows[is_finite]
    return ClippedSum(total.reshape(rows.shape[1:]), clip_norm)


def compute_l2_norm(values: Array) -> float:
    """Return the L2 norm in double precision, without copying `values`."""
    return math.sqrt(np.einsum("i,i", values.ravel(), values.ravel(), dtype=np.float64))


def add_clipped(total: Array, vector: Array, clip_norm: float, scale: float) -> None:
    """Add `scale * vector`, clipped to `clip_norm`, to `total` in place and in double precision.

    Neither array is copied. A non-finite `vector` is skipped, so that weights crafted to overflow on
    one patient do not reveal that patient.
    """
    scaled_norm = scale * compute_l2_norm(vector)
    if math.isfinite(scaled_norm):
        factor = np.float64(scale * clip_norm / max(scaled_norm, clip_norm))
        for start in range(0, len(total), BLOCK_SIZE):
            total[start : start + BLOCK_SIZE] += factor * vector[start : start + BLOCK_SIZE]


def append_loss_sum(gradients: Array, losses: Array, clip_norm: float) -> ClippedSum:
    """Return `gradients` with the clipped sum of the same units' losses as one more coordinate.

    The loss curve of a run thus shares the gradient's sample and noise.

    Args:
        gradients: The sum [W] of the units' clipped gradients.
        losses: Each unit's loss, shape [units].
        clip_norm: The norm to which each unit's gradient was clipped.
    """
    loss_sum = LOSS_WEIGHT * clip_norm * np.clip(np.nan_to_num(losses - 1), -1, 1).sum()
    return ClippedSum(np.append(gradients, loss_sum), clip_norm * math.hypot(1, LOSS_WEIGHT))


def compute_unit_means(values: Array, unit_sizes: NDArray[np.integer]) -> Array:
    """Return the mean of `values` [images, ...] over each unit's images.

    Each unit's images are contiguous, and `unit_sizes` holds their counts.
    """
    if not len(unit_sizes):
        return values
    sums = np.add.reduceat(values, np.cumsum(unit_sizes) - unit_sizes, dtype=np.float64)
    return sums / unit_sizes.reshape(-1, *(1,) * (values.ndim - 1))
