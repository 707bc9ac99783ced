"""Whether a model is fit to report a finding at a site, decided from its confusion counts."""

import math
from enum import StrEnum
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from otoflow.serialization import ImmutableModel

SIGNIFICANCE_LEVEL = 0.05
"""Of each one-sided test."""
SERIOUS_RECALL_TARGET, RECALL_TARGET, SPECIFICITY_TARGET = 0.8, 0.7, 0.9
RECALL_MARGIN, SPECIFICITY_MARGIN = 0.2, 0.1
"""`fit` requires the lower confidence bound to lie within this distance of the target."""
MIN_UNIT_COUNT = 10
"""`fit` requires this many units with the finding, and as many without."""
VERDICT_METHOD = (
    f"The targets are a recall of {SERIOUS_RECALL_TARGET} for a serious finding and {RECALL_TARGET} for any "
    f"other, and a specificity of {SPECIFICITY_TARGET}. Unfit: either is below its target at one-sided "
    f"{1 - SIGNIFICANCE_LEVEL:.0%} confidence. Fit: both reach their targets, their lower bounds lie within "
    f"{RECALL_MARGIN} and {SPECIFICITY_MARGIN} of them, and at least {MIN_UNIT_COUNT} patients or groups "
    "have the finding and as many do not. Each patient or group counts once."
)


class Verdict(StrEnum):
    FIT = "fit"
    UNFIT = "unfit"
    INSUFFICIENT_EVIDENCE = "too little evidence"


class Proportion(ImmutableModel):
    """Successes and failures among independent units. Counts may be fractional, noised or negative."""

    successes: float
    failures: float
    success_noise_stddev: float = 0
    failure_noise_stddev: float = 0

    @property
    def total(self) -> float:
        return self.successes + self.failures

    @property
    def value(self) -> float | None:
        """The observed proportion, or None if `total` is zero or within two deviations of its noise."""
        if self.total <= 2 * math.hypot(self.success_noise_stddev, self.failure_noise_stddev):
            return None
        return min(max(self.successes / self.total, 0), 1)

    def __str__(self) -> str:
        if not self.success_noise_stddev:
            return f"{format_count(self.successes)}/{format_count(self.total)}"
        successes = max(self.successes, 0)
        total = max(self.total, successes)
        return f"about {successes:.0f}/{total:.0f} (noise ± {self.success_noise_stddev:.0f})"

    def is_above(self, threshold: float) -> bool:
        """Return whether the true proportion exceeds `threshold` at SIGNIFICANCE_LEVEL."""
        return self.value is not None and self._compute_excess(threshold) > self._compute_margin(threshold)

    def is_below(self, threshold: float) -> bool:
        """Return whether the true proportion is less than `threshold` at SIGNIFICANCE_LEVEL."""
        return self.value is not None and -self._compute_excess(threshold) > self._compute_margin(threshold)

    def _compute_excess(self, threshold: float) -> float:
        return self.successes - threshold * self.total

    def _compute_margin(self, threshold: float) -> float:
        """Return the critical value of a score test with continuity correction and the noise's variance."""
        variance = (
            self.total * threshold * (1 - threshold)
            + (self.success_noise_stddev * (1 - threshold)) ** 2
            + (self.failure_noise_stddev * threshold) ** 2
        )
        return 0.5 + compute_critical_value(SIGNIFICANCE_LEVEL) * math.sqrt(variance)


class ConfusionCounts(ImmutableModel):
    """One label's outcomes by unit: a patient or group counts once, divided equally among its images."""

    true_positives: float
    false_positives: float
    false_negatives: float
    true_negatives: float
    noise_stddev: tuple[float, float, float, float] = Field((0, 0, 0, 0), exclude_if=lambda row: not any(row))
    """Of the privacy noise on each of the four counts, in their order."""

    @classmethod
    def from_predictions(cls, targets: NDArray, predicted: NDArray[np.bool_], groups: NDArray) -> Self:
        """Count one label from `targets` [N] (1, 0 or NaN), `predicted` [N] and each image's group [N]."""

        def count_units(mask: NDArray[np.bool_]) -> tuple[float, float]:
            _, index, sizes = np.unique(groups[mask], return_inverse=True, return_counts=True)
            rates = np.bincount(index, predicted[mask], len(sizes)) / sizes
            return float(rates.sum()), float((1 - rates).sum())

        true_positives, false_negatives = count_units(targets == 1)
        false_positives, true_negatives = count_units(targets == 0)
        return cls(
            true_positives=true_positives,
            false_positives=false_positives,
            false_negatives=false_negatives,
            true_negatives=true_negatives,
        )

    @property
    def recall(self) -> Proportion:
        return Proportion(
            successes=self.true_positives,
            failures=self.false_negatives,
            success_noise_stddev=self.noise_stddev[0],
            failure_noise_stddev=self.noise_stddev[2],
        )

    @property
    def specificity(self) -> Proportion:
        return Proportion(
            successes=self.true_negatives,
            failures=self.false_positives,
            success_noise_stddev=self.noise_stddev[3],
            failure_noise_stddev=self.noise_stddev[1],
        )


def compute_verdict(counts: ConfusionCounts | None, serious: bool) -> Verdict:
    """Return the verdict that VERDICT_METHOD describes. `counts` is None where none were stored."""
    if counts is None:
        return Verdict.INSUFFICIENT_EVIDENCE
    criteria = (
        (counts.recall, get_recall_target(serious), RECALL_MARGIN),
        (counts.specificity, SPECIFICITY_TARGET, SPECIFICITY_MARGIN),
    )
    if any(proportion.is_below(target) for proportion, target, _ in criteria):
        return Verdict.UNFIT
    is_fit = all(
        round(proportion.total, 6) >= MIN_UNIT_COUNT
        and round(proportion.value or 0, 6) >= target
        and proportion.is_above(target - margin)
        for proportion, target, margin in criteria
    )
    return Verdict.FIT if is_fit else Verdict.INSUFFICIENT_EVIDENCE


def get_recall_target(serious: bool) -> float:
    return SERIOUS_RECALL_TARGET if serious else RECALL_TARGET


def format_count(count: float) -> str:
    """Return a count of units to one decimal, or as an integer where it is one."""
    return f"{abs(count):.1f}".removesuffix(".0")


def compute_critical_value(significance_level: float) -> float:
    """Return the z-score of a one-sided test at `significance_level`."""
    return NormalDist().inv_cdf(1 - significance_level)
