"""Counts of served answers against labels."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import Sample, build_target_matrix
from otoflow.model.prediction import Prediction
from otoflow.model.spec import ModelSpec
from otoflow.model.verdicts import ConfusionCounts, Verdict, compute_verdict
from otoflow.serialization import ImmutableModel


class LabelAnswers(ImmutableModel):
    """Counts of images. An answer that needs review reports no label, so it is never a true positive."""

    positives: int
    true_positives: int
    false_positives: int
    negatives: int
    assessed: bool
    """Whether the model assesses the label."""
    verdict: Verdict
    units: ConfusionCounts
    """The same outcomes by patient or group, on which the verdict rests."""


class AnswerSummary(ImmutableModel):
    images: int
    groups: int
    needs_review: int
    abnormal_images: int
    abnormal_reported_normal: int
    """Abnormal images whose answer is `normal` and nothing else."""
    labels: dict[str, LabelAnswers]
    """The model's labels, then any others that the images have."""
    review_reasons: dict[str, int]


def count_answers(
    spec: ModelSpec, samples: Sequence[Sample], predictions: Sequence[Prediction]
) -> AnswerSummary:
    """Return the confusion and review counts of `predictions`, one for each of `samples`."""
    present_labels = {label for sample in samples for label in sample.present}
    labels = [*spec.labels, *(label for label in spec.not_assessed if label in present_labels)]
    groups = np.array([sample.group for sample in samples])
    by_label = {}
    for label, label_targets in zip(labels, build_target_matrix(samples, labels).T, strict=True):
        is_reported = np.array([label in prediction.labels for prediction in predictions])
        unit_counts = ConfusionCounts.from_predictions(label_targets, is_reported, groups)
        is_assessed = label in spec.labels
        by_label[label] = LabelAnswers(
            positives=np.sum(label_targets == 1),
            true_positives=np.sum(is_reported[label_targets == 1]),
            false_positives=np.sum(is_reported[label_targets == 0]),
            negatives=np.sum(label_targets == 0),
            assessed=is_assessed,
            verdict=compute_verdict(unit_counts, spec.taxonomy[label].serious)
            if is_assessed
            else Verdict.UNFIT,
            units=unit_counts,
        )
    normal = _find_label(spec.taxonomy, "normal")
    abnormal_answers = [
        prediction.labels
        for sample, prediction in zip(samples, predictions, strict=True)
        if _is_abnormal(spec.taxonomy, sample)
    ]
    reasons = Counter(str(prediction.review_reason) for prediction in predictions if prediction.needs_review)
    return AnswerSummary(
        images=len(samples),
        groups=len(set(groups)),
        needs_review=reasons.total(),
        abnormal_images=len(abnormal_answers),
        abnormal_reported_normal=abnormal_answers.count([normal or ""]),
        labels=by_label,
        review_reasons=dict(reasons.most_common()),
    )


def _is_abnormal(taxonomy: Taxonomy, sample: Sample) -> bool:
    """Return whether `sample` has a serious finding, or has any finding and is not labelled normal."""
    normal = _find_label(taxonomy, "normal")
    findings = set(sample.present) - {normal, _find_label(taxonomy, "unlabelable")}
    return any(normal not in sample.present or taxonomy[label].serious for label in findings)


def _find_label(taxonomy: Taxonomy, name: str) -> str | None:
    finding = taxonomy.find_finding(name)
    return finding.id if finding else None
