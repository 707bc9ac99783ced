"""Metrics of a study's arms. An arm is one compared configuration, and pools its trials' test images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otoflow.array_types import Floats
from otoflow.data.dataset import Targets, build_target_matrix
from otoflow.metrics import classification
from otoflow.metrics.bootstrap import RESAMPLE_COUNT, compute_bootstrap_estimate, draw_bootstrap_weights
from otoflow.model.evaluation_results import METRIC_NAMES, Estimate
from otoflow.study.cohort import StudyCohort
from otoflow.study.trials import TrialResult

STUDY_METRIC_NAMES = METRIC_NAMES | {"top_accuracy": "Accuracy", "top_macro_f1": "Macro F1"}
"""The last two take the highest-scoring label as the diagnosis, and exist only for exclusive classes."""
_MAX_WEIGHT_COUNT = 20_000_000


class ArmScorer:
    """Creates a cohort's arms. They share bootstrap weights by group, so that their differences are
    paired.
    """

    def __init__(self, cohort: StudyCohort) -> None:
        self.cohort = cohort
        samples = cohort.samples
        self.targets = build_target_matrix(samples, cohort.labels)
        self.sources = np.array([sample.source for sample in samples])
        self.groups = np.array([sample.group for sample in samples])
        resample_count = min(RESAMPLE_COUNT, max(200, _MAX_WEIGHT_COUNT // len(samples)))
        self.weights = draw_bootstrap_weights(self.groups.tolist(), resample_count)
        self.primary_metrics = (
            ("top_accuracy", "top_macro_f1", "samples_jaccard", "macro_auroc")
            if cohort.exclusive
            else ("samples_jaccard", "samples_f1", "macro_f1", "macro_auroc")
        )

    def create_arm(self, results: Sequence[TrialResult]) -> Arm:
        """Return the arm that pools the test rows of `results`."""
        rows = np.concatenate([result.rows for result in results])
        scores = np.concatenate([result.scores for result in results])
        predictions = np.concatenate([result.found for result in results])
        trial_indices = np.repeat(range(len(results)), [len(result.rows) for result in results])
        return Arm(self, results, trial_indices, rows, scores, predictions)


@dataclass(frozen=True)
class Arm:
    """The pooled predictions of one configuration. The arrays have one row per prediction."""

    scorer: ArmScorer
    outcomes: Sequence[TrialResult]
    trial_indices: NDArray[np.integer]
    rows: NDArray[np.integer]
    scores: Floats
    predictions: classification.PredictionMask

    def select_rows(self, mask: NDArray[np.bool_]) -> Arm:
        """Return the arm restricted to the rows in `mask`."""
        return Arm(
            self.scorer,
            self.outcomes,
            self.trial_indices[mask],
            self.rows[mask],
            self.scores[mask],
            self.predictions[mask],
        )

    def select_hospital(self, hospital: str) -> Arm:
        """Return the arm restricted to the test images of `hospital`."""
        return self.select_rows(self.scorer.sources[self.rows] == hospital)

    @property
    def targets(self) -> Targets:
        return self.scorer.targets[self.rows]

    @property
    def image_count(self) -> int:
        return len(np.unique(self.rows))

    @property
    def seconds(self) -> float:
        return float(np.mean([result.seconds for result in self.outcomes]))

    @cached_property
    def overall_metrics(self) -> dict[str, Estimate]:
        return self._compute_estimates(self._resampled_metrics[0], self.rows) if len(self.rows) else {}

    @cached_property
    def metrics_by_label(self) -> dict[str, dict[str, Estimate]]:
        """The metrics, by label and then by name, of each label that some test image has."""
        estimates = {}
        for column, label in enumerate(self.scorer.cohort.labels):
            positive_rows = self.rows[self.targets[:, column] == 1]
            if len(positive_rows):
                label_draws = {name: values[:, column] for name, values in self._resampled_metrics[1].items()}
                estimates[label] = self._compute_estimates(label_draws, positive_rows)
        return estimates

    def count_support(self, label: str) -> int:
        """Return the number of distinct test images that have `label`."""
        return len(np.unique(self.rows[self.targets[:, self.scorer.cohort.labels.index(label)] == 1]))

    @cached_property
    def metrics_by_trial(self) -> dict[str, list[float]]:
        """Each overall metric in each trial, which is a fold unless runs were repeated."""
        trial_arms = [
            self.select_rows(self.trial_indices == trial_index)
            for trial_index in np.unique(self.trial_indices)
        ]
        values = [
            trial_arm._compute_metrics(np.ones((1, len(trial_arm.rows))))[0] for trial_arm in trial_arms
        ]
        return {
            name: [float(trial_metrics[name][0]) for trial_metrics in values] for name in self.overall_metrics
        }

    def estimate_difference(self, other: Arm, name: str) -> Estimate | None:
        """Return the paired estimate of the metric `name` in this arm minus that in `other`."""
        return compute_bootstrap_estimate(
            self._resampled_metrics[0][name] - other._resampled_metrics[0][name]
        )

    def estimate_label_mean(self, name: str, labels: Sequence[str]) -> Estimate | None:
        """Return the metric `name` averaged over those of `labels` for which it is defined."""
        values = self._resampled_metrics[1][name][:, np.isin(self.scorer.cohort.labels, labels)]
        return compute_bootstrap_estimate(
            classification.divide_or_nan(np.nansum(values, 1), (~np.isnan(values)).sum(1))
        )

    def compute_confusion_matrix(self) -> NDArray[np.integer]:
        """Return the counts [L, L] of images with the row's label and the column's prediction."""
        predictions = self._top_predictions if self.scorer.cohort.exclusive else self.predictions
        return (self.targets == 1).T.astype(int) @ predictions

    def create_summary(self) -> dict[str, Any]:
        """Return the arm's entry in `results.json`."""
        profile = self.outcomes[0].probe
        return {
            "test_images": self.image_count,
            "metrics": {name: dict(item) for name, item in self.overall_metrics.items()},
            "by_cell": {
                name: [None if np.isnan(value) else value for value in values]
                for name, values in self.metrics_by_trial.items()
            },
            "labels": {
                label: {"support": self.count_support(label)}
                | {name: dict(item) for name, item in label_metrics.items()}
                for label, label_metrics in self.metrics_by_label.items()
            },
            "confusion": self.compute_confusion_matrix().tolist(),
            "curves": [item.history.curves for item in self.outcomes],
            "epsilon": self.outcomes[0].epsilon,
            "seconds_a_cell": self.seconds,
        } | ({"cost": profile.model_dump(exclude={"maps"})} if profile else {})

    @property
    def _top_predictions(self) -> classification.PredictionMask:
        return self.scores.argmax(1)[:, None] == np.arange(self.scores.shape[1])

    @cached_property
    def _resampled_metrics(self) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """The overall and per-label metrics of every resample.

        They are computed in blocks, since clients that train alone multiply the row count.
        """
        weights = self.scorer.weights
        blocks = np.array_split(weights, 1 + len(weights) * len(self.rows) // 2_000_000)
        overall, labels = zip(
            *(self._compute_metrics(block[:, self.rows]) for block in blocks if len(block)), strict=True
        )
        return _concatenate_metrics(overall), _concatenate_metrics(labels)

    def _compute_metrics(self, weights: Floats) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """Return the overall and per-label metrics for each row of `weights` [resamples, rows]."""
        labels = classification.compute_label_metrics(self.targets, self.scores, self.predictions, weights)
        overall = classification.compute_overall_metrics(self.targets, self.predictions, labels, weights)
        if self.scorer.cohort.exclusive:
            # An image whose diagnosis is uncertain counts as neither correct nor incorrect.
            known_targets = np.where((self.targets == 1).any(1, keepdims=True), self.targets, np.nan)
            count_metrics = classification.compute_count_metrics(
                *(
                    weights @ indicators
                    for indicators in classification.compute_confusion_masks(
                        known_targets, self._top_predictions
                    )
                )
            )
            top_metrics = classification.compute_overall_metrics(
                known_targets, self._top_predictions, labels | count_metrics, weights
            )
            overall |= {"top_accuracy": top_metrics["exact_match"], "top_macro_f1": top_metrics["macro_f1"]}
        return overall, labels

    def _compute_estimates(
        self, resampled_metrics: dict[str, Floats], rows: NDArray[np.integer]
    ) -> dict[str, Estimate]:
        group_count = len(set(self.scorer.groups[rows]))
        estimates = {
            name: compute_bootstrap_estimate(values, group_count)
            for name, values in resampled_metrics.items()
        }
        return {name: result for name, result in estimates.items() if result}


def _concatenate_metrics(parts: Sequence[dict[str, Floats]]) -> dict[str, Floats]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
