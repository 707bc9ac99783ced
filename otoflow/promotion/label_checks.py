"""The gate's checks of the labels that a challenger adds to the champion's, or drops from them."""

import math
from collections.abc import Collection, Iterator, Sequence

from otoflow.model.card import MIN_RELIABLE_SUPPORT
from otoflow.model.evaluation_results import Evidence, LabelResult, NoisedCount
from otoflow.model.spec import ModelSpec
from otoflow.model.verdicts import Proportion
from otoflow.promotion.checks import Check, annotate_check, create_check, select_decisive_check
from otoflow.promotion.evaluations import EvaluationRecord
from otoflow.promotion.statistical_checks import check_minimum_recall

_MIN_RECALL_LOWER_BOUND = 0.05
"""Between the lower confidence bounds of recall for 1/1 and for 2/2 test units."""


def check_new_findings(
    challenger: ModelSpec,
    evidence: Evidence | None,
    champion_labels: Collection[str],
    records: Sequence[EvaluationRecord],
) -> Iterator[Check]:
    """Yield a check for each serious finding of `challenger` that is not in `champion_labels`."""
    for label in challenger.labels:
        if label in champion_labels or not challenger.taxonomy[label].serious:
            continue
        name = f"recall {label}"
        evaluation_checks = [
            annotate_check(check_minimum_recall(name, record.recall[label]), str(record))
            for record in sorted(records, key=lambda record: record.image_count)
            if label in record.recall and not record.adapted
        ]
        yield select_decisive_check(_check_test_recall(name, label, challenger, evidence), *evaluation_checks)


def check_dropped_labels(
    challenger: ModelSpec, champion: ModelSpec, champion_evidence: Evidence | None
) -> Check:
    """Return a check that fails if `challenger` drops a label of `champion`, unless that was untested."""
    dropped_labels = [label for label in champion.labels if label not in challenger.labels]
    if not dropped_labels:
        return create_check("labels", True, "assesses all that the champion does")
    results = champion_evidence.overall.labels if champion_evidence and not champion.privacy else {}
    lost_labels = [
        label for label in dropped_labels if label not in results or not _is_untested(results[label])
    ]
    if lost_labels:
        return create_check("labels", False, f"no longer assesses {', '.join(lost_labels)}")
    detail = (
        f"no longer assesses {', '.join(dropped_labels)}, which the champion had too few test cases to show"
    )
    return Check(name="labels", result="note", detail=detail)


def _check_test_recall(name: str, label: str, spec: ModelSpec, evidence: Evidence | None) -> Check:
    result = evidence.overall.labels.get(label) if evidence else None
    if evidence and result and result.counts:
        second_count = evidence.over_prior.true_positives.get(label) if evidence.over_prior else None
        return check_minimum_recall(name, _combine_true_positives(result.counts.recall, second_count))
    recall = result.metrics.get("recall") if result else None  # Evidence of format version 1 has no counts.
    if recall and (recall.low if spec.privacy else recall.value) > 0:
        return create_check(name, True, f"recall {recall.value:.2f}, stored without counts; it finds cases")
    return Check(name=name, result="inconclusive", detail="it is not shown to find any case", serious=True)


def _combine_true_positives(recall: Proportion, count: NoisedCount | None) -> Proportion:
    """Return `recall` with the inverse-variance weighted mean of its successes and `count`."""
    if count is None:
        return recall
    variance = recall.success_noise_stddev**2
    weight = variance / (variance + count.noise_stddev**2)
    return recall.replace(
        successes=recall.successes + weight * (count.value - recall.successes),
        success_noise_stddev=math.sqrt(variance * (1 - weight)),
    )


def _is_untested(result: LabelResult) -> bool:
    """Return whether a label that predates MIN_LABEL_GROUP_COUNT, and so has no counts, lacks evidence."""
    recall = result.metrics.get("recall")
    is_detected = recall is not None and recall.low >= _MIN_RECALL_LOWER_BOUND
    return result.counts is None and result.support < MIN_RELIABLE_SUPPORT and not is_detected
