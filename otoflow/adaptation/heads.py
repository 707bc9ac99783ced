"""Fitting, calibrating and selecting a site's linear heads. Pure functions on arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, logit

from otoflow.adaptation.ridge import RidgeFit, RidgeSolver
from otoflow.array_types import Floats
from otoflow.data.dataset import Targets, compute_group_weights
from otoflow.model.adaptation import LinearHead, compute_base_logits
from otoflow.model.packed_array import PackedArray
from otoflow.model.spec import ModelSpec
from otoflow.model.verdicts import compute_critical_value

BASE_LOGIT_WEIGHT = 0.05
"""Of the base model's logit, which is added to the ridge prediction of a 0/1 target."""
PRIOR_SLOPE, PRIOR_SLOPE_STDDEV = 7.0, 3.0
"""The Gaussian prior on the calibration slope, which all of a site's labels share."""
BIAS_STDDEV = 1.0
"""Of the Gaussian prior on a label's calibration bias, around the log-odds of its prevalence."""
SHIFT_STDDEV = 2.0
"""Of the Gaussian prior on the logit shift that recalibrates a base model's score."""
SIGNIFICANCE_LEVEL = 0.05
"""Of the tests that a head ranks held-out images better than chance, and that a score needs a shift."""
SERIOUS_BETA = 2.0
"""Of the F-beta score that selects a serious finding's head and threshold. Other labels use F1."""
MIN_THRESHOLD = 0.3
MAX_FALSE_NORMAL_RATE = 0.1
"""The share of held-out abnormal ears on which `normal` may be decided, by a head or by the base model."""
UNLABELABLE_FALSE_POSITIVE_RATE = 0.02
MIN_UNLABELABLE_PREDICTION = 0.3


@dataclass(frozen=True)
class _LabelFit:
    """One label's uncalibrated head. The arrays cover the images on which the label was assessed."""

    ridge: RidgeFit
    base_weight: float
    mean: float
    """Of `ridge.held_out + base_weight * base_logit`."""
    held_out: Floats
    """That sum minus `mean`."""
    is_present: NDArray[np.bool_]
    sample_weights: Floats
    groups: NDArray[np.str_]
    base_decisions: NDArray[np.bool_] | None


def fit_heads(
    base_spec: ModelSpec,
    labels: Sequence[str],
    embeddings: Floats,
    base_scores: Floats,
    targets: Targets,
    groups: NDArray[np.str_],
) -> dict[str, LinearHead]:
    """Return a calibrated head for each of `labels` that a head decides better than the base model does.

    Args:
        base_spec: The base model.
        labels: The candidate labels, one for each column of `targets`.
        embeddings: Shape [N, D].
        base_scores: Shape [N, len(base_spec.labels)].
        targets: Shape [N, len(labels)], NaN where not assessed.
        groups: Each image's patient or group.
    """
    solvers: dict[bytes, RidgeSolver] = {}
    base_decisions = base_spec.select_findings(base_scores)
    fits = {}
    for label, column in zip(labels, targets.T, strict=True):
        if min(len(set(groups[column == value])) for value in (0, 1)) < 2:  # Possible in a training fold.
            continue
        rows = ~np.isnan(column)
        if rows.tobytes() not in solvers:
            solvers[rows.tobytes()] = RidgeSolver(embeddings[rows], groups[rows])
        solver = solvers[rows.tobytes()]
        ridge = solver.fit(column[rows])
        index = base_spec.labels.index(label) if label in base_spec.labels else None
        held_out = ridge.held_out
        if index is not None:
            held_out = held_out + BASE_LOGIT_WEIGHT * compute_base_logits(base_scores[rows, index])
        mean = float(np.average(held_out, weights=solver.sample_weights))
        fits[label] = _LabelFit(
            ridge=ridge,
            base_weight=0 if index is None else BASE_LOGIT_WEIGHT,
            mean=mean,
            held_out=held_out - mean,
            is_present=column[rows] == 1,
            sample_weights=solver.sample_weights,
            groups=groups[rows],
            base_decisions=None if index is None else base_decisions[rows, index],
        )
    fits = {label: fit for label, fit in fits.items() if _ranks_better_than_chance(fit)}
    slope, biases = _fit_calibration(fits)

    heads = {}
    for (label, fit), bias in zip(fits.items(), biases, strict=True):
        scores = expit(slope * fit.held_out + bias)
        finding = base_spec.taxonomy[label]
        beta = SERIOUS_BETA if finding.serious else 1
        threshold = _select_threshold(fit, scores, beta)
        base_f_score = 0 if fit.base_decisions is None else _compute_f_score(fit, fit.base_decisions, beta)
        if finding == base_spec.taxonomy.find_finding("normal"):
            threshold = max(threshold, _find_normal_threshold(fit, scores))
            if _compute_base_false_positive_rate(fit) > MAX_FALSE_NORMAL_RATE:
                base_f_score = -np.inf
        if _compute_f_score(fit, scores >= threshold, beta) > base_f_score:
            heads[label] = LinearHead(
                weights=PackedArray.from_array(slope * fit.ridge.weights),
                offset=slope * fit.ridge.offset,
                bias=slope * (fit.ridge.intercept - fit.mean) + bias,
                base_weight=slope * fit.base_weight,
                threshold=threshold,
            )
    return heads


def fit_score_shift(base_scores: Floats, targets: Floats, groups: NDArray[np.str_]) -> float:
    """Return the logit shift that calibrates one label's `base_scores` [N], or 0 if none is significant."""
    rows = ~np.isnan(targets)
    if not rows.any():
        return 0
    logits, weights = compute_base_logits(base_scores[rows]), compute_group_weights(groups[rows].tolist())
    weights = weights * (len(set(groups[rows])) / weights.sum())

    def compute_loss(shift: float) -> float:
        return weights @ (np.logaddexp(0, logits + shift) - targets[rows] * (logits + shift))

    shift = float(minimize_scalar(lambda value: compute_loss(value) + (value / SHIFT_STDDEV) ** 2 / 2).x)
    likelihood_ratio = 2 * (compute_loss(0) - compute_loss(shift))
    return shift if likelihood_ratio > compute_critical_value(SIGNIFICANCE_LEVEL) ** 2 else 0


def fit_unlabelable_head(
    embeddings: Floats, is_unlabelable: NDArray[np.bool_], groups: NDArray[np.str_]
) -> LinearHead:
    """Return a detector whose held-out false positive rate is UNLABELABLE_FALSE_POSITIVE_RATE."""
    ridge = RidgeSolver(embeddings, groups).fit(is_unlabelable.astype(np.float64))
    cutoff = np.quantile(ridge.held_out[~is_unlabelable], 1 - UNLABELABLE_FALSE_POSITIVE_RATE)
    return LinearHead(
        weights=PackedArray.from_array(ridge.weights),
        offset=ridge.offset,
        bias=ridge.intercept - max(float(cutoff), MIN_UNLABELABLE_PREDICTION),
        threshold=0.5,
    )


def _ranks_better_than_chance(fit: _LabelFit) -> bool:
    """Run a one-sided Mann-Whitney test on the held-out predictions, in which each group counts once."""
    positive_predictions, negative_predictions = fit.held_out[fit.is_present], fit.held_out[~fit.is_present]
    pair_weights = np.outer(fit.sample_weights[fit.is_present], fit.sample_weights[~fit.is_present])
    auroc = np.average(positive_predictions[:, None] > negative_predictions, weights=pair_weights)
    positive_count = len(set(fit.groups[fit.is_present]))
    negative_count = len(set(fit.groups[~fit.is_present]))
    stddev = np.sqrt((positive_count + negative_count + 1) / (12 * positive_count * negative_count))
    return bool(auroc - 0.5 > compute_critical_value(SIGNIFICANCE_LEVEL) * stddev)


def _fit_calibration(fits: Mapping[str, _LabelFit]) -> tuple[float, Floats]:
    """Return the slope and each label's bias: Platt scaling of the held-out predictions, with priors."""
    prior_biases = logit([np.average(fit.is_present, weights=fit.sample_weights) for fit in fits.values()])

    def compute_loss(parameters: Floats) -> float:
        slope, biases = parameters[0], parameters[1:]
        z_scores = np.append(
            (slope - PRIOR_SLOPE) / PRIOR_SLOPE_STDDEV, (biases - prior_biases) / BIAS_STDDEV
        )
        loss = z_scores @ z_scores / 2
        for fit, bias in zip(fits.values(), biases, strict=True):
            logits = slope * fit.held_out + bias
            loss += fit.sample_weights @ (np.logaddexp(0, logits) - fit.is_present * logits)
        return loss

    bounds = [(1e-3, None)] + [(None, None)] * len(fits)
    parameters = minimize(compute_loss, np.append(PRIOR_SLOPE, prior_biases), bounds=bounds).x
    return float(parameters[0]), parameters[1:]


def _find_normal_threshold(fit: _LabelFit, scores: Floats) -> float:
    """Return the score that MAX_FALSE_NORMAL_RATE of the held-out abnormal ears exceed."""
    weights = fit.sample_weights[~fit.is_present]
    quantile = 1 - MAX_FALSE_NORMAL_RATE
    return float(np.quantile(scores[~fit.is_present], quantile, weights=weights, method="inverted_cdf"))


def _compute_base_false_positive_rate(fit: _LabelFit) -> float:
    if fit.base_decisions is None:
        return 0
    return float(np.average(fit.base_decisions[~fit.is_present], weights=fit.sample_weights[~fit.is_present]))


def _select_threshold(fit: _LabelFit, scores: Floats, beta: float) -> float:
    """Return the threshold that maximises F-beta for calibrated scores: the best F-beta / (1 + beta²)."""
    best_f_score = max(
        _compute_f_score(fit, scores >= threshold, beta) for threshold in np.linspace(0.1, 0.9, 9)
    )
    return max(best_f_score / (1 + beta**2), MIN_THRESHOLD)


def _compute_f_score(fit: _LabelFit, decisions: NDArray[np.bool_], beta: float) -> float:
    weights = fit.sample_weights.astype(np.float64)
    true_positives = weights @ (decisions & fit.is_present)
    return float((1 + beta**2) * true_positives / (beta**2 * weights @ fit.is_present + weights @ decisions))
