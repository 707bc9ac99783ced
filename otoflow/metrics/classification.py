"""Metrics over the cells that were assessed.

`weights` [B, N] is how many times each image counts in each of B resamples. A function that takes it returns
B values, so one code path serves both an estimate and its bootstrap. An undefined value is NaN.
"""

import numpy as np
from numpy.typing import NDArray

from otoflow.array_types import Floats
from otoflow.data.dataset import Targets

PredictionMask = NDArray[np.bool_]
CALIBRATION_BIN_COUNT = 5


def divide_or_nan(numerator: NDArray[np.number], denominator: NDArray[np.number]) -> Floats:
    """Return `numerator / denominator`, or NaN where `denominator` is not positive."""
    return np.divide(numerator, denominator, out=np.full(np.shape(numerator), np.nan), where=denominator > 0)


def compute_count_metrics(
    true_positives: Floats, false_positives: Floats, false_negatives: Floats, true_negatives: Floats
) -> dict[str, Floats]:
    """Return precision, recall, F1 and accuracy from confusion counts of any one shape."""
    return {
        "precision": divide_or_nan(true_positives, true_positives + false_positives),
        "recall": divide_or_nan(true_positives, true_positives + false_negatives),
        "f1": divide_or_nan(2 * true_positives, 2 * true_positives + false_positives + false_negatives),
        "accuracy": divide_or_nan(
            true_positives + true_negatives,
            true_positives + false_positives + false_negatives + true_negatives,
        ),
    }


def compute_ranking_metrics(present: Floats, absent: Floats) -> dict[str, Floats]:
    """Return AUROC and average precision [B] from the weights [B, K] at each distinct score, highest
    first.
    """
    true_positives, false_positives = present.cumsum(-1), absent.cumsum(-1)
    positives, negatives = present.sum(-1), absent.sum(-1)
    precision = np.nan_to_num(divide_or_nan(true_positives, true_positives + false_positives))
    return {
        "auroc": divide_or_nan((absent * (true_positives - present / 2)).sum(-1), positives * negatives),
        "average_precision": divide_or_nan((present * precision).sum(-1), positives),
    }


def sum_weights_by_score(targets: Targets, scores: Floats, weights: Floats) -> tuple[Floats, Floats, Floats]:
    """Return one label's distinct scores [K], highest first, and the positive and negative weights [B, K]."""
    order = np.argsort(-scores)
    _, starts = np.unique(-scores[order], return_index=True)
    positive_weights = np.add.reduceat((weights * (targets == 1))[:, order], starts, axis=1)
    negative_weights = np.add.reduceat((weights * (targets == 0))[:, order], starts, axis=1)
    return scores[order][starts], positive_weights, negative_weights


def compute_confusion_masks(
    targets: Targets, predicted: PredictionMask
) -> tuple[PredictionMask, PredictionMask, PredictionMask, PredictionMask]:
    """Return the masks of true positives, false positives, false negatives and true negatives.

    A cell that was not assessed is in none of them.
    """
    is_positive, is_negative = targets == 1, targets == 0
    return (
        is_positive & predicted,
        is_negative & predicted,
        is_positive & ~predicted,
        is_negative & ~predicted,
    )


def compute_label_metrics(
    targets: Targets, scores: Floats, predicted: PredictionMask, weights: Floats
) -> dict[str, Floats]:
    """Return each metric [B, L], from `targets`, `scores` and `predicted` [N, L]."""
    by_ranks = []
    for label_targets, label_scores in zip(targets.T, scores.T, strict=True):
        _, positive_weights, negative_weights = sum_weights_by_score(label_targets, label_scores, weights)
        by_ranks.append(compute_ranking_metrics(positive_weights, negative_weights))
    metrics = compute_count_metrics(
        *(weights @ cells for cells in compute_confusion_masks(targets, predicted))
    )
    for name in by_ranks[0]:
        metrics[name] = np.stack([label_metrics[name] for label_metrics in by_ranks], -1)
    return metrics


def compute_calibration_error(targets: Targets, scores: Floats, weights: Floats) -> Floats:
    """Return one label's expected calibration error [B] over equal-width bins, from [N] and [N]."""
    is_assessed = ~np.isnan(targets)
    bin_index = np.minimum(scores * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    residuals = np.eye(CALIBRATION_BIN_COUNT)[bin_index] * np.where(is_assessed, scores - targets, 0)[:, None]
    return divide_or_nan(np.abs(weights @ residuals).sum(-1), weights @ is_assessed)


def compute_image_metrics(targets: Targets, predicted: PredictionMask) -> dict[str, Floats]:
    """Return each metric [N]. An image with no true or predicted label scores 1; one never assessed, NaN."""
    true_positives, false_positives, false_negatives, _ = (
        cells.sum(-1) for cells in compute_confusion_masks(targets, predicted)
    )
    error_count = false_positives + false_negatives
    metrics = {
        "samples_jaccard": np.nan_to_num(divide_or_nan(true_positives, true_positives + error_count), nan=1),
        "samples_f1": np.nan_to_num(
            divide_or_nan(2 * true_positives, 2 * true_positives + error_count), nan=1
        ),
        "exact_match": error_count == 0,
    }
    return {
        name: np.where(np.isnan(targets).all(-1), np.nan, metric_values)
        for name, metric_values in metrics.items()
    }


def compute_overall_metrics(
    targets: Targets, predicted: PredictionMask, label_metrics: dict[str, Floats], weights: Floats
) -> dict[str, Floats]:
    """Return the means [B] over images, over cells, and over the labels that some image has."""
    metrics = {
        name: divide_or_nan(weights @ np.nan_to_num(values), weights @ ~np.isnan(values))
        for name, values in compute_image_metrics(targets, predicted).items()
    }
    metrics["micro_f1"] = compute_count_metrics(
        *(weights @ cells.sum(-1) for cells in compute_confusion_masks(targets, predicted))
    )["f1"]
    for name in ("f1", "auroc", "average_precision"):
        is_counted = (weights @ (targets == 1) > 0) & ~np.isnan(label_metrics[name])
        metrics[f"macro_{name}"] = divide_or_nan(
            np.where(is_counted, label_metrics[name], 0).sum(-1), is_counted.sum(-1)
        )
    return metrics
