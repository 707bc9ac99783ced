"""Paired comparison of a challenger with the champion or the label prior, on local images."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from otoflow.array_types import Floats
from otoflow.data.dataset import LabelledImage, Sample
from otoflow.evaluation.paired_comparison import ModelPairing
from otoflow.model.evaluation_results import Comparison
from otoflow.model.spec import ModelSpec

SCORE_TOLERANCE = 1e-3
"""The relative difference within which two scores or thresholds count as equal."""


def compare_on_samples(pairing: ModelPairing, samples: Sequence[Sample], *scores: Floats) -> Comparison:
    """Return the comparison on `samples`. A patient seen at two sources counts once at each.

    `scores` holds the challenger's scores [N, L], followed by the champion's if there is one.
    """
    rows_by_unit = defaultdict(list)
    for row, sample in enumerate(samples):
        rows_by_unit[sample.source, sample.group].append(row)
    unit_sums = defaultdict(list)
    for (source, _), rows in sorted(rows_by_unit.items()):
        unit_scores = (model_scores[rows] for model_scores in scores)
        unit_sums[source].append(pairing.compute_unit_sums([samples[row] for row in rows], *unit_scores))
    comparison = pairing.compare_exact_sums(
        {source: np.sum(values, 0) for source, values in unit_sums.items()}
    )
    return comparison.replace(same_scores=_has_same_scores(pairing, *scores))


def _has_same_scores(pairing: ModelPairing, scores: Floats, champion_scores: Floats | None = None) -> bool:
    """Return whether the two models differ only by rounding, in the labels that both assess.

    Equal findings would not show that: a model with zero recall agrees with a good one on images without the
    finding. The tolerance is relative, so that scores near zero are compared too.
    """
    if pairing.champion is None or champion_scores is None or not (len(scores) and pairing.labels):
        return False

    def stack_values(spec: ModelSpec, model_scores: Floats) -> Floats:
        decisions = [(decision.threshold, decision.rank_shift) for decision in spec.decisions.values()]
        values = np.vstack([model_scores, np.transpose(decisions)])
        return values[:, [spec.labels.index(label) for label in pairing.labels]]

    values = stack_values(pairing.challenger, scores), stack_values(pairing.champion, champion_scores)
    return np.allclose(*values, rtol=SCORE_TOLERANCE, atol=0)


def count_changed_labels(
    samples: Sequence[LabelledImage], previous: Mapping[str, LabelledImage]
) -> dict[str, int]:
    """Count for each label the `samples` where it differs from `previous`, which is keyed by image hash."""
    changes: Counter[str] = Counter()
    for sample in samples:
        if sample.image in previous:
            changes.update(set(sample.present).symmetric_difference(previous[sample.image].present))
    return dict(sorted(changes.items()))
