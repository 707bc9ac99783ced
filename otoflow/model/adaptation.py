"""`adaptations.json`: each adapted site's linear heads, domain, drift profile and evidence."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from pydantic import Field

from otoflow.array_types import Floats
from otoflow.errors import OtoflowError
from otoflow.model.directory import ADAPTATIONS_FILE, ModelDirectory
from otoflow.model.domain import Domain
from otoflow.model.evaluation_results import EvaluationResult, Evidence
from otoflow.model.packed_array import PackedArray
from otoflow.model.reference_profile import DriftProfile
from otoflow.model.spec import Decision, ModelSpec, compute_probabilities
from otoflow.serialization import ImmutableModel, VersionedDocument

ADAPTATION_REPORT_FILE = "adaptations.html"
BASE_RUN_TAG = "base_run_id"
"""The MLflow tag of an adapted version that holds the run id of its federated base model."""
SITE_NAME_PATTERN = r"^\w[\w.-]{0,62}$"
_MIN_SCORE = 1e-4
"""Base scores are clipped to this distance from 0 and 1, which bounds their logits."""


class LocalAdaptationError(OtoflowError):
    """An adaptation that must stay at its site was about to be registered."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}, so the result cannot be registered; run `otoflow adapt` at the site with --output "
            "DIRECTORY, and serve that directory there"
        )


class LinearHead(ImmutableModel):
    """The logit `weights @ embedding + offset + bias + base_weight * base_logit`, and its threshold."""

    weights: PackedArray
    offset: float
    """Centres `weights @ embedding` on the site's mean embedding."""
    bias: float
    base_weight: float = 0
    threshold: float = Field(ge=0, le=1)
    """On the score, which is the logit's sigmoid."""

    @cached_property
    def weight_vector(self) -> Floats:
        return self.weights.to_array()

    def compute_scores(self, embeddings: Floats, base_logits: Floats | float = 0) -> Floats:
        """Return the scores [...] of `embeddings` [..., D]."""
        logits = embeddings @ self.weight_vector + np.float64(self.offset + self.bias)
        return compute_probabilities(logits + self.base_weight * base_logits, "sigmoid")


class SiteClassifier(ImmutableModel):
    """The heads, calibration and domain that one site adds to the base model."""

    heads: dict[str, LinearHead]
    """By label. A label of the base model that has no head keeps the base model's decision."""
    score_shifts: dict[str, float] = Field(default_factory=dict)
    """Recalibrates such a label: added to the logits of both its score and its threshold."""
    unlabelable: LinearHead | None = None
    """Detects images like those that the site labelled unlabelable."""
    domain: Domain
    seen_together: tuple[tuple[str, str], ...] = ()
    """The pairs of labels that shared an image at the site."""

    def apply_to_spec(self, base_spec: ModelSpec) -> ModelSpec:
        """Return the site's labels and thresholds: those of `base_spec` first, then the new labels."""
        decisions = {label: Decision(threshold=head.threshold) for label, head in self.heads.items()}
        for label, shift in self.score_shifts.items():
            decision = base_spec.decisions[label]
            decisions[label] = decision.replace(threshold=float(_shift_scores(decision.threshold, shift)))
        pairs = {*(base_spec.seen_together or ()), *self.seen_together}
        return base_spec.replace(
            decisions=base_spec.decisions | decisions, seen_together=tuple(sorted(pairs))
        )

    def is_unlabelable(self, embedding: Floats) -> bool:
        head = self.unlabelable
        return head is not None and bool(head.compute_scores(embedding) >= head.threshold)


@dataclass(frozen=True)
class SiteModel:
    """A site's classifier bound to its base model."""

    base_spec: ModelSpec
    classifier: SiteClassifier

    @cached_property
    def spec(self) -> ModelSpec:
        """The site's labels and thresholds. Scores come from this class's `compute_scores`, not the
        spec's.
        """
        return self.classifier.apply_to_spec(self.base_spec)

    def compute_scores(self, logits: Floats, embeddings: Floats) -> Floats:
        """Return scores [L] or [N, L] in the order of `spec.labels`, from the graph's two outputs."""
        base_scores = self.base_spec.compute_scores(logits)
        scores = dict(zip(self.base_spec.labels, base_scores.T, strict=True))
        base_logits = dict(zip(self.base_spec.labels, compute_base_logits(base_scores).T, strict=True))
        for label, head in self.classifier.heads.items():
            scores[label] = head.compute_scores(embeddings, base_logits.get(label, 0))
        for label, shift in self.classifier.score_shifts.items():
            scores[label] = _shift_scores(scores[label], shift)
        stacked = np.array(list(scores.values())).T
        if self.base_spec.recipe.output == "softmax":
            return stacked / stacked.sum(-1, keepdims=True)
        return stacked


class AnswerCounts(ImmutableModel):
    """Counts of images by their served answer."""

    images: int
    needs_review: int
    abnormal_images: int
    abnormal_reported_normal: int
    unlabelable_images: int
    unlabelable_reviewed: int
    """Images labelled unlabelable are counted only in these two fields."""


class Adaptation(SiteClassifier):
    """A site's classifier, with its provenance and cross-validated evidence."""

    site: str = Field(pattern=SITE_NAME_PATTERN)
    dataset: str | None
    """The stored data set, of which every split was used. None if the adaptation must stay at its site."""
    synthetic: bool
    profile: DriftProfile | None
    """The site's drift reference. None if the base model has no reference."""
    before: EvaluationResult
    """The base model's decisions on the site's images, whether or not it would send them for review."""
    evidence: Evidence
    """Cross-validated. `over_champion` compares with the base model's decisions."""
    answers_before: AnswerCounts
    answers_after: AnswerCounts
    positive_group_counts: dict[str, int]
    """For each label that occurs at the site, the number of groups that have it."""
    reused_image_count: int = 0
    """How many of the images the version had been fitted on before."""


class Adaptations(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.adaptations"
    VERSION: ClassVar[int] = 1

    sites: tuple[Adaptation, ...]


def read_adaptations(model: ModelDirectory) -> dict[str, Adaptation]:
    """Return the adaptations of `model`, keyed by case-folded site name."""
    if ADAPTATIONS_FILE not in model.spec.files:
        return {}
    document = model.read_document(Adaptations, ADAPTATIONS_FILE)
    return {adaptation.site.casefold(): adaptation for adaptation in document.sites}


def check_registrable(base_spec: ModelSpec, adaptations: Iterable[Adaptation]) -> None:
    """Raise LocalAdaptationError unless `base_spec` may be registered with `adaptations`."""
    if base_spec.privacy:
        raise LocalAdaptationError("the model is differentially private and an adaptation is not")
    for adaptation in adaptations:
        if adaptation.dataset is None:
            raise LocalAdaptationError(f"the adaptation to {adaptation.site} was made with --output")


def get_site_profiles(adaptations: Mapping[str, Adaptation]) -> dict[str, DriftProfile]:
    """Return the drift profile of each adaptation that has one, by site name."""
    return {adaptation.site: adaptation.profile for adaptation in adaptations.values() if adaptation.profile}


def _shift_scores(scores: Floats | float, shift: float) -> Floats:
    """Return sigmoid(logit(`scores`) + `shift`), without taking the logit of 0 or 1."""
    scaled = scores * np.exp(shift)
    return scaled / (scaled + 1 - scores)


def compute_base_logits(base_scores: Floats) -> Floats:
    """Return the logits of `base_scores`, clipped to a finite range."""
    clipped = np.clip(base_scores, _MIN_SCORE, 1 - _MIN_SCORE)
    return np.log(clipped / (1 - clipped))
