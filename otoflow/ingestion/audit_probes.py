"""Linear probes that measure how well one feature set of the images predicts their labels."""

from collections.abc import Sequence
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from otoflow.data.dataset import Targets
from otoflow.metrics.classification import compute_ranking_metrics, sum_weights_by_score

Scores = NDArray[np.float32]
FOLD_COUNT = 5


def compute_out_of_fold_scores(features: NDArray, targets: Targets, groups: Sequence[str]) -> Scores:
    """Return ridge regression scores [N, L], each from a model fitted without the image's group."""
    inputs = features.astype(np.float32)
    inputs -= inputs.mean(0)
    stddev = np.sqrt(np.einsum("ij,ij->j", inputs, inputs) / len(inputs))
    inputs /= stddev + 0.1 * stddev.mean() + 1e-6
    assessed = ~np.isnan(targets)
    prevalence = (np.nansum(targets, 0) / np.maximum(assessed.sum(0), 1)).astype(np.float32)
    centred_targets = np.where(assessed, targets - prevalence, np.float32(0))

    fold_indexes = np.array([crc32(group.encode()) % FOLD_COUNT for group in groups])
    folds = [
        (inputs[fold_indexes == index], centred_targets[fold_indexes == index]) for index in range(FOLD_COUNT)
    ]
    grams = [fold_inputs.T @ fold_inputs for fold_inputs, _ in folds]
    moments = [fold_inputs.T @ fold_targets for fold_inputs, fold_targets in folds]
    gram = sum(grams) + np.eye(inputs.shape[1], dtype=np.float32) * (inputs.shape[1] + len(inputs) / 100)
    scores = np.empty_like(centred_targets)
    for index, (fold_inputs, _) in enumerate(folds):
        weights = np.linalg.solve(gram - grams[index], sum(moments) - moments[index])
        scores[fold_indexes == index] = fold_inputs @ weights
    return scores + prevalence


def compute_auroc(targets: NDArray, scores: NDArray) -> float:
    """Return the AUROC of one label that has both present and absent examples. Ties count half."""
    _, present, absent = sum_weights_by_score(targets.ravel(), scores.ravel(), np.ones((1, targets.size)))
    return compute_ranking_metrics(present, absent)["auroc"].item()


def compute_residuals(targets: Targets, scores: Scores) -> Scores:
    """Return residuals [N, L]: 0 at the mean score of the target's class, and 1 at that of the other."""
    present_mean, absent_mean = (np.mean(scores, 0, where=targets == value) for value in (1, 0))
    return np.nan_to_num((scores - absent_mean) / (present_mean - absent_mean) * (1 - 2 * targets) + targets)
