"""Metrics with bootstrap intervals, from the scores of held-out images."""

from collections.abc import Mapping, Sequence

import numpy as np

from otoflow.array_types import Floats
from otoflow.data.dataset import Sample, build_target_matrix
from otoflow.metrics import classification
from otoflow.metrics.bootstrap import compute_bootstrap_estimate, draw_bootstrap_weights
from otoflow.model.evaluation_results import SCORE_BIN_EDGES, Estimate, EvaluationResult, LabelResult
from otoflow.model.spec import ModelSpec
from otoflow.model.verdicts import ConfusionCounts


def compute_evaluation_result(
    spec: ModelSpec,
    samples: Sequence[Sample],
    scores: Floats,
    served: classification.PredictionMask | None = None,
) -> EvaluationResult:
    """Return the metrics of `samples`, whose calibrated `scores` are [N, L].

    `served` [N, L] marks the labels in the served predictions, from which each label's `counts` are
    taken. By default those are the labels that reach their thresholds, which the other metrics always
    use.
    """
    sample_targets, predicted = build_target_matrix(samples, spec.labels), spec.select_findings(scores)
    served = predicted if served is None else served
    groups = np.array([sample.group for sample in samples])
    weights = draw_bootstrap_weights(groups.tolist())
    label_metrics = classification.compute_label_metrics(sample_targets, scores, predicted, weights)

    def build_label_result(column: int) -> LabelResult:
        is_positive, is_negative = sample_targets[:, column] == 1, sample_targets[:, column] == 0
        # The images in each metric's denominator, where those are not the positives.
        denominators = {
            "accuracy": is_positive | is_negative,
            "precision": predicted[:, column] & (is_positive | is_negative),
        }
        estimates = {}
        if is_positive.any():
            for name, values in label_metrics.items():
                group_count = len(set(groups[denominators.get(name, is_positive)]))
                estimates[name] = compute_bootstrap_estimate(values[:, column], group_count or 1)
        return LabelResult(
            support=is_positive.sum(),
            metrics=_drop_undefined(estimates),
            present_scores=_compute_histogram(scores[is_positive, column]),
            absent_scores=_compute_histogram(scores[is_negative, column]),
            counts=ConfusionCounts.from_predictions(sample_targets[:, column], served[:, column], groups),
            calibration_error=compute_bootstrap_estimate(
                classification.compute_calibration_error(
                    sample_targets[:, column], scores[:, column], weights
                )
            ),
        )

    overall_metrics = classification.compute_overall_metrics(
        sample_targets, predicted, label_metrics, weights
    )
    return EvaluationResult(
        images=len(samples),
        groups=len(set(groups)),
        metrics=_drop_undefined(
            {
                name: compute_bootstrap_estimate(values, len(set(groups)))
                for name, values in overall_metrics.items()
            }
        ),
        labels={label: build_label_result(column) for column, label in enumerate(spec.labels)},
    )


def _drop_undefined(estimates: Mapping[str, Estimate | None]) -> dict[str, Estimate]:
    return {name: value for name, value in estimates.items() if value}


def _compute_histogram(scores: Floats) -> tuple[float, ...]:
    return tuple(np.histogram(scores, SCORE_BIN_EDGES)[0].tolist())
