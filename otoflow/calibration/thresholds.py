"""A threshold for each label, tuned only where validation data can support it."""

from collections.abc import Sequence

import numpy as np

from otoflow.array_types import Floats
from otoflow.data.dataset import Targets, compute_group_weights
from otoflow.metrics.bootstrap import draw_bootstrap_weights
from otoflow.metrics.classification import (
    compute_confusion_masks,
    compute_count_metrics,
    divide_or_nan,
    sum_weights_by_score,
)

MIN_TUNING_GROUP_COUNT = 10
"""With fewer positive or negative groups, the best threshold on validation data is mostly sampling noise."""
MIN_IMPROVEMENT_PROBABILITY = 0.9
"""The fraction of resamples in which a tuned threshold must have a higher F1 than the default."""


def tune_threshold(logits: Floats, targets: Targets, groups: Sequence[str]) -> float | None:
    """Return the logit that maximises one label's F1, or None to keep balanced training's zero.

    It is the median of the best thresholds of many resamples, which has less variance than the single
    best.
    """
    group_names = np.array(groups)
    if min(len(set(group_names[targets == value])) for value in (0, 1)) < MIN_TUNING_GROUP_COUNT:
        return None
    is_assessed = ~np.isnan(targets)
    logits, targets = logits[is_assessed], targets[is_assessed]
    weights = draw_bootstrap_weights(group_names[is_assessed].tolist(), 200) * compute_group_weights(
        group_names[is_assessed].tolist()
    )
    unique_logits, positive_weights, negative_weights = sum_weights_by_score(targets, logits, weights)
    if len(unique_logits) < 2:
        return None
    true_positives = positive_weights.cumsum(-1)
    f1 = np.nan_to_num(
        divide_or_nan(
            2 * true_positives, true_positives + negative_weights.cumsum(-1) + true_positives[:, -1:]
        )
    )
    candidates = (unique_logits[:-1] + unique_logits[1:]) / 2
    tuned_threshold = float(np.median(candidates[f1[:, :-1].argmax(-1)]))

    def compute_f1(threshold: float) -> Floats:
        counts = (weights @ cells for cells in compute_confusion_masks(targets, logits >= threshold))
        return compute_count_metrics(*counts)["f1"]

    win_rate = (compute_f1(tuned_threshold) > compute_f1(0)).mean()
    return tuned_threshold if win_rate >= MIN_IMPROVEMENT_PROBABILITY else None
