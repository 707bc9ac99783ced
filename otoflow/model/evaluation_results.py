"""`evidence.json` and `history.json`: a version's metrics on held-out images, and its training curves."""

import json
from typing import ClassVar, Self

import numpy as np
from pydantic import Field

from otoflow.model.directory import ADAPTATIONS_FILE, EVIDENCE_FILE, GRAPH_FILE, HISTORY_FILE, ModelDirectory
from otoflow.model.spec import ModelSpec, compute_probabilities
from otoflow.model.verdicts import ConfusionCounts
from otoflow.serialization import ImmutableModel, VersionedDocument, compute_sha256

SCORE_BIN_COUNT = 50
SCORE_BIN_EDGES = np.array(
    [0, *compute_probabilities(np.linspace(-10, 6, SCORE_BIN_COUNT - 1), "sigmoid"), 1]
)
"""Equal steps in the logit, since a rare label's scores all lie close to zero."""
LABEL_METRICS = ("precision", "recall", "f1", "accuracy", "auroc", "average_precision")
METRIC_NAMES = {
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "accuracy": "Accuracy",
    "auroc": "AUROC",
    "average_precision": "Average precision",
    "calibration_error": "Calibration error",
    "samples_jaccard": "Samples Jaccard",
    "samples_f1": "Samples F1",
    "exact_match": "Every label right",
    "micro_f1": "Micro F1",
    "macro_f1": "Macro F1",
    "macro_auroc": "Macro AUROC",
    "macro_average_precision": "Macro average precision",
}


MAX_INTERVAL_WIDTH = 0.7
"""An estimate with a wider interval is not printed."""
TOO_NOISY_TEXT = "too noisy to report"


def _is_none(value: object) -> bool:
    return value is None


class Estimate(ImmutableModel):
    """A point estimate and its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def is_too_noisy(self) -> bool:
        return self.high - self.low > MAX_INTERVAL_WIDTH

    def __str__(self) -> str:
        if self.is_too_noisy:
            return TOO_NOISY_TEXT
        return f"{self.value:.2f} ({self.low:.2f}–{self.high:.2f})"


class LabelResult(ImmutableModel):
    support: float
    """Images with the label. Counts are floats because a private run's are noised."""
    metrics: dict[str, Estimate]
    """LABEL_METRICS; one that is undefined is left out."""
    present_scores: tuple[float, ...] = ()
    absent_scores: tuple[float, ...] = ()
    """Histograms of the scores of images with and without the label, between SCORE_EDGES."""
    counts: ConfusionCounts | None = Field(None, exclude_if=_is_none)
    """The basis of the label's verdict. Evidence of format version 1 has none."""
    calibration_error: Estimate | None = Field(None, exclude_if=_is_none)
    """The expected calibration error: the mean over score bins of |mean score - positive rate|."""


class EvaluationResult(ImmutableModel):
    """The metrics of one set of test images."""

    images: float
    groups: float
    metrics: dict[str, Estimate]
    """The rest of METRIC_NAMES."""
    labels: dict[str, LabelResult]


class Gain(ImmutableModel):
    """The mean paired difference between a version and a baseline model, over the same units."""

    value: float
    error: float = Field(ge=0)
    """The standard error that `value` would have if the two were equally good, privacy noise included."""
    unit_count: float | None = Field(None, exclude_if=_is_none)
    """None in evidence of format version 1."""
    challenger_total: float | None = Field(None, exclude_if=_is_none)
    """The sum over the units of the version's own measure. A site does not release it."""
    noise_stddev: float = Field(0, ge=0, exclude_if=lambda stddev: not stddev)
    """Of the privacy noise on the sum of the differences, `value * unit_count`."""
    count_noise_stddev: float = Field(0, ge=0, exclude_if=lambda stddev: not stddev)
    """Of the privacy noise on `unit_count`."""


class NoisedCount(ImmutableModel):
    value: float
    noise_stddev: float = Field(gt=0)


class Comparison(ImmutableModel):
    """A paired comparison of a version with a baseline model."""

    rival: str | None
    """The fingerprint of the champion's base model, or None for the label prior."""
    overall: Gain | None
    """In samples Jaccard, over the labels that both assess. None if there was no unit to score."""
    sources: dict[str, Gain] = Field(default_factory=dict)
    recall: dict[str, Gain] = Field(default_factory=dict)
    """Of each serious finding."""
    held_out: bool = True
    """False if the baseline may have trained on some of the units, which would bias its results upwards."""
    site_recall: dict[str, dict[str, Gain]] = Field(default_factory=dict, exclude_if=lambda gains: not gains)
    """`recall` at each source."""
    changed_labels: dict[str, int] = Field(default_factory=dict, exclude_if=lambda counts: not counts)
    """For each label, the test images on which it differs from the champion's data set."""
    same_scores: bool = Field(False, exclude_if=lambda same: not same)
    """Whether the two have the same thresholds, and the same scores on every image, up to rounding."""
    true_positives: dict[str, NoisedCount] = Field(default_factory=dict, exclude_if=lambda counts: not counts)
    """Of a private version against the label prior: a second release of each serious finding's count."""


def compute_model_fingerprint(spec: ModelSpec) -> str:
    """Return a hash of the graph and the decisions. Models with equal hashes give the same findings."""
    decisions = [
        (label, decision.scale, decision.shift, decision.threshold)
        for label, decision in spec.decisions.items()
    ]
    rank_shifts = [decision.rank_shift for decision in spec.decisions.values()]
    parts: list[object] = [
        spec.files.get(GRAPH_FILE),
        decisions,
        *filter(None, [spec.suspicion, spec.files.get(ADAPTATIONS_FILE)]),
    ]
    if any(rank_shifts):
        parts.append(rank_shifts)
    return compute_sha256(json.dumps(parts).encode())[:16]


def compute_base_fingerprint(spec: ModelSpec) -> str:
    """Return the fingerprint of the model without its site adaptations."""
    files = {name: checksum for name, checksum in spec.files.items() if name != ADAPTATIONS_FILE}
    return compute_model_fingerprint(spec.model_copy(update={"files": files}))


def find_serious_labels(challenger: ModelSpec, champion: ModelSpec) -> list[str]:
    """Return the labels of both that either marks serious, so that a new taxonomy cannot disable a check."""
    shared = (label for label in challenger.labels if label in champion.labels)
    return [
        label for label in shared if challenger.taxonomy[label].serious or champion.taxonomy[label].serious
    ]


class Evidence(VersionedDocument):
    """A version's test metrics, overall and by source, and its comparisons with baselines."""

    FORMAT: ClassVar[str] = "otoflow.evidence"
    VERSION: ClassVar[int] = 2

    overall: EvaluationResult
    sources: dict[str, EvaluationResult]
    method: str
    """A sentence or two for the reader on how the metrics and their intervals were computed."""
    flagged: float | None = None
    """The fraction of test images that the input filter sends for review, where it was measured."""
    over_prior: Comparison | None = None
    over_champion: Comparison | None = None
    site_rounds: dict[str, tuple[int, int]] = Field(default_factory=dict, exclude_if=lambda sites: not sites)
    """Of a federated run: the rounds that each site answered, and those that it was asked for."""

    @classmethod
    def from_model(cls, model: ModelDirectory) -> Self:
        return model.read_document(cls, EVIDENCE_FILE)


class TrainingHistory(VersionedDocument):
    """A version's training curves."""

    FORMAT: ClassVar[str] = "otoflow.history"
    VERSION: ClassVar[int] = 1

    step: str = "epoch"
    curves: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    """One value a step for each curve."""

    @classmethod
    def from_model(cls, model: ModelDirectory) -> Self:
        return model.read_document(cls, HISTORY_FILE)
