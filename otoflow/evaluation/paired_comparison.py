"""A challenger and a baseline scored on the same units, in sums that a private site can release too.

A unit (a patient, or the frames of one ear) gives one difference d in [-1, 1] for each measure. If the two
models are equally good, d is as likely to have either sign, so the sum of d has variance Σd² (McNemar's test,
for paired scores). A site therefore releases three sums for each measure: of 1, of d and of d².
Exact sums include a fourth, of the challenger's measure, from which the gate prints both models' counts.
Against the label prior a site also releases the true positives of each serious finding.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from otoflow.array_types import Floats
from otoflow.data.dataset import LabelledImage, build_target_matrix
from otoflow.metrics.classification import PredictionMask, compute_image_metrics
from otoflow.model.evaluation_results import (
    Comparison,
    Gain,
    NoisedCount,
    compute_base_fingerprint,
    find_serious_labels,
)
from otoflow.model.spec import ModelSpec

_SUM_NORM_FRACTIONS = np.array([0.15, 0.75, 0.1])
_RECALL_NORM_FRACTION = 0.35
"""How a contribution's squared norm is divided among the three sums, and between the measures."""
_TRUE_POSITIVE_NORM_FRACTION = 0.5
"""The part of it that goes to the true positives, against the label prior."""


@dataclass(frozen=True)
class ModelPairing:
    """A challenger paired with its baseline: the champion or, if there is none, the label prior."""

    challenger: ModelSpec
    champion: ModelSpec | None = None
    prior_labels: tuple[str, ...] = ()
    """The labels that the label prior predicts for every image."""

    @classmethod
    def with_champion(cls, challenger: ModelSpec, champion: ModelSpec) -> Self:
        return cls(challenger, champion)

    @classmethod
    def with_prior(cls, challenger: ModelSpec, prevalence: Floats) -> Self:
        """Pair `challenger` with the most prevalent labels, as many as maximise the expected Jaccard."""
        order = np.argsort(-prevalence, kind="stable")
        # The expected intersection and union with the true labels, for each number of predicted labels.
        intersections = np.clip(prevalence[order], 0, 1).cumsum()
        unions = np.arange(1, len(intersections) + 1) + intersections[-1] - intersections
        label_count = 1 + np.argmax(intersections / unions)
        return cls(
            challenger, prior_labels=tuple(challenger.labels[column] for column in order[:label_count])
        )

    @property
    def labels(self) -> list[str]:
        baseline_labels = (self.champion or self.challenger).labels
        return [label for label in self.challenger.labels if label in baseline_labels]

    @property
    def serious_labels(self) -> list[str]:
        return find_serious_labels(self.challenger, self.champion) if self.champion else []

    @property
    def counted_labels(self) -> list[str]:
        """The labels whose true positives a contribution holds."""
        taxonomy = self.challenger.taxonomy
        return [] if self.champion else [label for label in self.labels if taxonomy[label].serious]

    def compute_unit_sums(
        self, unit: Sequence[LabelledImage], scores: Floats, champion_scores: Floats | None = None
    ) -> Floats:
        """Return one unit's exact sums [1 + serious findings, 4]: of Jaccard, then of each recall.

        `scores` and `champion_scores` have the shape [images, labels].
        """
        labels = self.labels
        unit_targets = build_target_matrix(unit, labels)
        challenger_predicted = self._predict_labels(self.challenger, scores)
        if self.champion:
            assert champion_scores is not None
            baseline_predicted = self._predict_labels(self.champion, champion_scores)
        else:
            baseline_predicted = np.broadcast_to(
                np.isin(labels, self.prior_labels), challenger_predicted.shape
            )
        jaccards = np.stack(
            [
                compute_image_metrics(unit_targets, predicted)["samples_jaccard"]
                for predicted in (challenger_predicted, baseline_predicted)
            ]
        )
        measures = [jaccards[:, ~np.isnan(jaccards[0])]]
        both_predicted = np.stack([challenger_predicted, baseline_predicted])
        for column in map(labels.index, self.serious_labels):
            measures.append(both_predicted[:, unit_targets[:, column] == 1, column].astype(float))
        unit_sums = np.zeros((len(measures), 4))
        for row, values in enumerate(measures):
            if values.size:
                challenger_mean, baseline_mean = values.mean(1, dtype=float)
                difference = challenger_mean - baseline_mean
                unit_sums[row] = 1, difference, difference**2, challenger_mean
        return unit_sums

    def compare_exact_sums(self, sources: Mapping[str, Floats]) -> Comparison:
        """Return the comparison from each source's total of `compute_unit_sums`."""
        return self._build_comparison(
            {name: (unit_sums, np.zeros(len(unit_sums))) for name, unit_sums in sources.items()}
        )

    @property
    def size(self) -> int:
        return self._weights.size + len(self.counted_labels)

    def compute_contribution(
        self, unit: Sequence[LabelledImage], scores: Floats, champion_scores: Floats | None = None
    ) -> Floats:
        """Return one unit's sums as a vector of `size` whose L2 norm is at most 1."""
        unit_sums = self.compute_unit_sums(unit, scores, champion_scores)[:, :3]
        # The weight is divided among the unit's serious findings, to keep the norm bounded.
        weight = max(float(unit_sums[1:, 0].sum()), 1) ** -0.5
        unit_sums[1:] *= [weight, weight, weight**2]
        differences = (unit_sums * self._weights).ravel()
        if not self.counted_labels:
            return differences
        columns = [self.labels.index(label) for label in self.counted_labels]
        is_present = build_target_matrix(unit, self.counted_labels) == 1
        is_true_positive = is_present & self._predict_labels(self.challenger, scores)[:, columns]
        recalls = is_true_positive.sum(0) / np.maximum(is_present.sum(0), 1)
        recalls /= max(float(np.linalg.norm(recalls)), 1)
        return np.append(
            differences * (1 - _TRUE_POSITIVE_NORM_FRACTION) ** 0.5,
            recalls * _TRUE_POSITIVE_NORM_FRACTION**0.5,
        )

    def compare_noised_sums(self, sites: Mapping[str, tuple[Floats, float]]) -> Comparison:
        """Return the comparison from each site's total contribution and its noise's standard deviation."""
        source_sums, counts, count_variance = {}, [], 0.0
        for name, (total, noise_stddev) in sites.items():
            weights = self._weights
            differences, true_positives = np.split(total, [weights.size])
            if true_positives.size:  # A sum that a site stored under release 0.2.0 has none.
                weights = weights * (1 - _TRUE_POSITIVE_NORM_FRACTION) ** 0.5
                counts.append(true_positives / _TRUE_POSITIVE_NORM_FRACTION**0.5)
                count_variance += noise_stddev**2 / _TRUE_POSITIVE_NORM_FRACTION
            source_sums[name] = (
                differences.reshape(weights.shape) / weights,
                (noise_stddev / weights[:, 1]) ** 2,
            )
        comparison = self._build_comparison(source_sums)
        if not count_variance:  # Without noise, the confusion counts hold the same information.
            return comparison
        noised_counts = {
            label: NoisedCount(value=value, noise_stddev=math.sqrt(count_variance))
            for label, value in zip(self.counted_labels, np.sum(counts, 0), strict=True)
        }
        return comparison.replace(true_positives=noised_counts)

    @property
    def _weights(self) -> Floats:
        recalls = [_RECALL_NORM_FRACTION] * len(self.serious_labels)
        return np.sqrt(np.outer([1 - max(recalls, default=0), *recalls], _SUM_NORM_FRACTIONS))

    def _predict_labels(self, spec: ModelSpec, scores: Floats) -> PredictionMask:
        return spec.select_findings(scores)[:, [spec.labels.index(label) for label in self.labels]]

    def _build_comparison(self, sources: Mapping[str, tuple[Floats, Floats]]) -> Comparison:
        """Each source has its sums [R, 3 or 4] and the variance of the noise on its sums of d [R]."""
        baseline_fingerprint = compute_base_fingerprint(self.champion) if self.champion else None
        if not sources:
            return Comparison(rival=baseline_fingerprint, overall=None)
        pooled_sums, variances = (np.sum(terms, 0) for terms in zip(*sources.values(), strict=True))
        by_source = {
            name: _compute_gain(unit_sums[0], variance[0]) for name, (unit_sums, variance) in sources.items()
        }
        site_recall = {name: self._compute_recall_gains(*sums) for name, sums in sources.items()}
        return Comparison(
            rival=baseline_fingerprint,
            overall=_compute_gain(pooled_sums[0], variances[0]),
            sources={name: gain for name, gain in by_source.items() if gain},
            recall=self._compute_recall_gains(pooled_sums, variances),
            site_recall={name: gains for name, gains in site_recall.items() if gains},
        )

    def _compute_recall_gains(self, unit_sums: Floats, variances: Floats) -> dict[str, Gain]:
        gains = map(_compute_gain, unit_sums[1:], variances[1:], strict=True)
        return {label: gain for label, gain in zip(self.serious_labels, gains, strict=True) if gain}


def _compute_gain(sums: Floats, variance: float) -> Gain | None:
    unit_count, total, sum_of_squares = sums[:3]
    if not (unit_count or variance):
        return None
    # Exact sums satisfy both bounds already; noised sums are clipped to them.
    unit_count = max(unit_count, abs(total), 1)
    sum_of_squares = np.clip(sum_of_squares, total**2 / unit_count, unit_count)
    return Gain(
        value=total / unit_count,
        error=math.sqrt(sum_of_squares + variance) / unit_count,
        unit_count=unit_count,
        challenger_total=sums[3] if len(sums) > 3 else None,
        noise_stddev=math.sqrt(variance),
        count_noise_stddev=math.sqrt(variance * _SUM_NORM_FRACTIONS[1] / _SUM_NORM_FRACTIONS[0]),
    )
