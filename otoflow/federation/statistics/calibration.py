"""Calibration, thresholds and ranking from a few noised sums.

Noise would exceed the counts in a rare label's histogram. Each site therefore releases the gradient and
curvature of its log loss, from which the coordinator takes one regularised Newton step for a shift per label
and one shared scale. Noise still hides most of a rare label's gradient, so its shift stays near the prior's
mean, which offsets a private head's bias towards common labels.

Scores are served per image, so the sums count images. Units with many images need a larger clipping bound,
so they are summed in a stratum of their own, whose larger noise is dropped where it is empty.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

from otoflow.config.recipe import OutputActivation
from otoflow.data.dataset import Targets
from otoflow.federation.statistics.dataset_statistics import UNBOUNDED_CLIP_NORM
from otoflow.model.spec import Decision, compute_probabilities
from otoflow.privacy.clipping import Array, ClippedSum, compute_clipped_sum, compute_unit_means

MAX_SMALL_UNIT_IMAGES = 3
STRATUM_BOUNDS = np.array([2.0, 8.0])
"""The clipping bounds of units with at most `MAX_SMALL_UNIT_IMAGES` images, and of the other units."""
POOLED_GAINS = np.array([0.5, 0.25, 0.15])
"""The weights, within a unit's bound, of shift curvature, scale gradient and scale curvature."""
CROSS_GAIN = 0.5
"""The weight of each label's mixed derivative with respect to shift and scale."""
MAX_LOGIT_DISTANCE = 4
NEUTRAL_RARITY = 0.3
"""How far a label's prior logit is below the labels' mean when its expected shift is zero."""
MAX_EXPECTED_SHIFT = 0.8
THRESHOLD_RARITY_WEIGHT = 0.4
"""A threshold's logit as a share of the label's prior logit: 0 maximises accuracy, 1 balanced accuracy."""


@dataclass(frozen=True)
class CalibrationSettings:
    """`benchmarks/federation/private_accuracy.py --nested` cross-validates these in the training folds."""

    shift_prior_stddev: float = 0.45
    scale_prior_stddev: float = 0.1
    """The prior standard deviation of the scale's logarithm."""
    rank_rarity_weight: float = 0.4
    """The share of a label's prior logit that is subtracted when labels are ranked."""
    shift_rarity_weight: float = 1
    """The prior mean of a label's shift, per logit of its rarity. The sites' sums override it."""


DEFAULT_SETTINGS = CalibrationSettings()


def get_default_settings(private: bool) -> CalibrationSettings:
    """Without noise the head is nearly calibrated and validation units are few, so priors are narrow."""
    if private:
        return DEFAULT_SETTINGS
    return CalibrationSettings(shift_prior_stddev=0.1, scale_prior_stddev=0.05, shift_rarity_weight=0)


def get_shape(label_count: int) -> tuple[int, int]:
    """Return the shape of a site's sums: for each stratum, residuals [L], mixed derivatives [L], pooled."""
    return len(STRATUM_BOUNDS), 2 * label_count + len(POOLED_GAINS)


def mask_unassessed(sums: Array, assessed: NDArray[np.bool_]) -> Array:
    """Zero a site's `sums` for the labels that it does not assess, where they hold only noise."""
    return sums * np.concatenate([assessed, assessed, np.ones_like(POOLED_GAINS)])


def measure_residuals(
    logits: Array,
    central_logits: Array,
    targets: Targets,
    unit_sizes: NDArray[np.integer],
    output: OutputActivation,
    private: bool,
) -> ClippedSum:
    """Return a site's sums, from `logits` and `targets` [images, L] and the image counts `unit_sizes`."""
    scores = compute_probabilities(logits, output)
    residuals = np.nan_to_num(targets - scores)
    assessed = ~np.isnan(targets)
    curvatures = scores * (1 - scores) * assessed
    distances = logits - _compute_pivots(central_logits)
    if output == "softmax":  # A term that all logits share has no effect.
        distances = distances - (scores * distances).sum(1, keepdims=True)
    distances = distances.clip(-MAX_LOGIT_DISTANCE, MAX_LOGIT_DISTANCE)
    cross_terms = (scores * assessed if output == "softmax" else curvatures) * distances
    pooled = np.stack([curvatures, residuals * distances, cross_terms * distances], 1).sum(2)
    image_rows = np.hstack([residuals, CROSS_GAIN * cross_terms, POOLED_GAINS * pooled])
    unit_sums = compute_unit_means(image_rows, unit_sizes) * unit_sizes[:, None]
    is_large = unit_sizes > MAX_SMALL_UNIT_IMAGES
    stratum_weights = np.stack([~is_large, is_large], 1) / STRATUM_BOUNDS
    return compute_clipped_sum(
        stratum_weights[:, :, None] * unit_sums[:, None], 1 if private else UNBOUNDED_CLIP_NORM
    )


def fit_decisions(
    site_sums: Array,
    noise_stddev: float,
    central_logits: Array,
    prevalence: Array,
    output: OutputActivation,
    settings: CalibrationSettings = DEFAULT_SETTINGS,
) -> list[Decision]:
    """Return each label's decision from `site_sums`, each site's `measure_residuals`, stacked.

    `noise_stddev` is that of each entry. `prevalence` [L] is the share of units with each label.
    """
    label_count = len(prevalence)
    sums, noise_variance = _merge_strata(np.reshape(site_sums, (-1, *get_shape(label_count))), noise_stddev)
    residuals, cross_terms, pooled = np.split(sums, [label_count, 2 * label_count])
    curvature, scale_gradient, scale_curvature = pooled / POOLED_GAINS
    hessian = _estimate_hessian(
        curvature, cross_terms / CROSS_GAIN, scale_curvature, noise_variance, prevalence, output
    )

    prior_logits = np.log(prevalence) if output == "softmax" else special.logit(prevalence)
    expected_shifts = settings.shift_rarity_weight * (prior_logits.mean() - prior_logits - NEUTRAL_RARITY)
    prior_mean = np.append(expected_shifts.clip(-MAX_EXPECTED_SHIFT, MAX_EXPECTED_SHIFT), 0)

    # The posterior mean of (shifts, log scale). The gradient's sampling covariance is the Hessian.
    gradient = np.append(residuals, scale_gradient)
    noise = np.diag(np.append(np.ones(label_count), POOLED_GAINS[1] ** -2) * noise_variance + 1e-6)
    prior_stddevs = np.append(np.full(label_count, settings.shift_prior_stddev), settings.scale_prior_stddev)
    prior = np.diag(prior_stddevs**2)
    gradient_covariance = hessian @ prior @ hessian + hessian + noise
    step = prior_mean + prior @ hessian @ np.linalg.solve(
        gradient_covariance, gradient - hessian @ prior_mean
    )
    scale = np.exp(step[-1].clip(-1, 1))
    shifts = step[:-1] + (1 - scale) * _compute_pivots(central_logits)

    return [
        Decision(
            scale=scale,
            shift=shift,
            threshold=special.expit(THRESHOLD_RARITY_WEIGHT * prior_logit),
            rank_shift=-settings.rank_rarity_weight * prior_logit,
        )
        for shift, prior_logit in zip(shifts, prior_logits, strict=True)
    ]


def _merge_strata(site_sums: Array, noise_stddev: float) -> tuple[Array, float]:
    """Return the sums over sites and strata, and their noise variance.

    A site's stratum of large units is weighted by its signal share, since an empty one would add only noise.
    """
    sums = site_sums * STRATUM_BOUNDS[:, None]
    stddevs = noise_stddev * STRATUM_BOUNDS
    signals = np.maximum(sums[:, 1, -len(POOLED_GAINS)], 0) ** 2
    weights = np.stack([np.ones_like(signals), signals / (signals + stddevs[1] ** 2 + 1e-9)], 1)
    return np.tensordot(weights, sums), float(np.sum((weights * stddevs) ** 2))


def _estimate_hessian(
    curvature: float,
    cross_terms: Array,
    scale_curvature: float,
    noise_variance: float,
    prevalence: Array,
    output: OutputActivation,
) -> Array:
    """Return a positive semidefinite Hessian [L + 1, L + 1] of the loss in each shift and the scale."""
    # Each label's own curvature would be mostly noise, so the total is divided by label variance.
    label_variances = prevalence * (1 - prevalence)
    curvatures = max(curvature, 1e-9) * label_variances / label_variances.sum()
    # A cross term is about as large as its label's curvature, and is shrunk where noise exceeds that.
    cross_terms = cross_terms * curvatures**2 / (curvatures**2 + noise_variance / CROSS_GAIN**2)
    shift_block = np.diag(curvatures)
    if output == "softmax":  # Raising one class lowers the others, so each row sums to zero.
        shift_block -= np.outer(curvatures, curvatures) / curvatures.sum()
        shift_block *= curvatures.sum() / max(np.trace(shift_block), 1e-12)
    hessian = np.block([[shift_block, cross_terms[:, None]], [cross_terms, scale_curvature]])
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    return eigenvectors * np.maximum(eigenvalues, 0) @ eigenvectors.T


def _compute_pivots(central_logits: Array) -> Array:
    """Return the logits [L] that scaling leaves fixed, which make scale and shift nearly independent.

    A label's curvature is concentrated between its average logit and zero.
    """
    return central_logits / 2
