"""`model.json`: everything besides the graph that is needed to turn pixels into findings."""

from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from otoflow.array_types import Floats
from otoflow.config.recipe import OutputActivation, Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.images.decode import PREPROCESSING_VERSION
from otoflow.serialization import ImmutableModel, VersionedDocument

MIN_LABEL_GROUP_COUNT = 5
"""A label is assessed only if it is present in this many training groups, and absent in as many."""


class Decision(ImmutableModel):
    """One label's calibration, `scale * logit + shift`, and the `threshold` on the resulting score."""

    scale: float = Field(1, gt=0)
    shift: float = 0
    threshold: float = Field(0.5, ge=0, le=1)
    tuned: bool = False
    """Whether validation data gave enough evidence to move the threshold."""
    rank_shift: float = Field(0, exclude_if=lambda shift: not shift)
    """Added to the label's calibrated logit when labels are ranked, to favour rare findings."""


class SharedNoise(ImmutableModel):
    """The assumption of secure aggregation: at least `honest_sites` of `sites` are honest."""

    sites: tuple[str, ...]
    honest_sites: int = Field(ge=1)
    fallback_epsilon: float | None = Field(gt=0)
    """The ε that holds at a site if no other is honest, or None if it is unbounded."""

    @property
    def max_dishonest_sites(self) -> int:
        return len(self.sites) - self.honest_sites

    def describe_assumption(self) -> str:
        """Return the assumption and the ε without it, as plain-text sentences."""
        fallback = f"ε = {self.fallback_epsilon:.3g}" if self.fallback_epsilon else "no ε holds"
        return (
            f"The noise was shared, so that ε assumes that at least {self.honest_sites} of {len(self.sites)} "
            "sites added their shares, and neither disclosed them nor used them to remove noise. Otherwise "
            f"{fallback}."
        )


class PrivacyGuarantee(ImmutableModel):
    """The (ε, δ) guarantee for adding or removing one unit at any one site."""

    epsilon: float = Field(gt=0)
    delta: float = Field(gt=0, lt=1)
    unit: Literal["patient", "group"]
    shared_noise: SharedNoise | None = Field(None, exclude_if=lambda assumption: assumption is None)


class ModelSpec(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.model"
    VERSION: ClassVar[int] = 3
    model_config = ConfigDict(str_min_length=0)  # With any constraint, pydantic checks that text is Unicode.

    recipe: Recipe
    taxonomy: Taxonomy
    decisions: dict[str, Decision] = Field(min_length=1)
    """One for each label that the model assesses, in the order of the graph's logits."""
    suspicion: float = Field(0, ge=0, exclude_if=lambda strength: not strength)
    """How strongly evidence of any finding counts against `normal`, if no training image had both."""
    preprocessing: int = PREPROCESSING_VERSION
    synthetic: bool = False
    privacy: PrivacyGuarantee | None = None
    dataset: str | None = None
    """The data set version it was trained on. A private model names none."""
    seen_together: tuple[tuple[str, str], ...] | None = None
    """The pairs of labels that shared a training image, or None if the sites did not release them."""
    signature_version: Literal[1, 2] = Field(1, exclude_if=lambda version: version == 1)
    """The layout of the sums behind the reference. Federated runs use 2; see `summary_features`."""
    filter_version: Literal[1, 2] = Field(1, exclude_if=lambda version: version == 1)
    """The input filter's thresholds. New models use 2, in which they depend on the input size."""
    files: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of every other file in the directory."""

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.decisions)

    @property
    def not_assessed(self) -> tuple[str, ...]:
        return tuple(label for label in self.taxonomy.ids if label not in self.decisions)

    @property
    def normal_mask(self) -> NDArray[np.bool_]:
        """The mask [L] of the label `normal`. It is all False if the model has no such label."""
        finding = self.taxonomy.find_finding("normal")
        return np.array([finding is not None and label == finding.id for label in self.labels])

    def compute_scores(self, logits: Floats) -> Floats:
        """Return the calibrated probabilities [..., L] of `logits` [..., L]."""
        scale, shift = np.array([(decision.scale, decision.shift) for decision in self.decisions.values()]).T
        calibrated = scale * logits + shift
        if self.suspicion:
            calibrated = penalise_normal_logit(calibrated, self.normal_mask, self.suspicion)
        return compute_probabilities(calibrated, self.recipe.output)

    def compute_rank_keys(self, scores: Floats) -> Floats:
        """Return the keys [..., L] by which labels are ordered, highest first, from `scores` [..., L]."""
        clipped = np.asarray(scores, np.float64).clip(1e-12, 1 - 1e-12)
        logits = np.log(clipped if self.recipe.output == "softmax" else clipped / (1 - clipped))
        return logits + np.array([decision.rank_shift for decision in self.decisions.values()])

    def select_findings(self, scores: Floats) -> NDArray[np.bool_]:
        """Return the mask [..., L] of the labels to report, from `scores` [..., L].

        Exclusive classes report the one that ranks highest. Otherwise each label at or above its
        threshold is reported, except `normal_mask` beside a finding that excludes it.
        """
        if self.recipe.output == "softmax":
            return self.compute_rank_keys(scores).argmax(-1, keepdims=True) == np.arange(scores.shape[-1])
        is_predicted = scores >= np.array([decision.threshold for decision in self.decisions.values()])
        normal_mask = self.normal_mask
        is_abnormal = (is_predicted & ~normal_mask & ~self._find_labels_compatible_with_normal()).any(
            -1, keepdims=True
        )
        return is_predicted & ~(normal_mask & is_abnormal)

    def _find_labels_compatible_with_normal(self) -> NDArray[np.bool_]:
        """Return the mask [L] of labels that are not serious and shared a training image with `normal`."""
        normal = self.taxonomy.find_finding("normal")
        pairs = [pair for pair in self.seen_together or () if normal and normal.id in pair]
        paired = {label for pair in pairs for label in pair}
        return np.array([label in paired and not self.taxonomy[label].serious for label in self.decisions])


def penalise_normal_logit(logits: Floats, normal_mask: NDArray[np.bool_], strength: float) -> Floats:
    """Return `logits` [..., L] with the normal logit lowered by the findings' odds, times `strength`.

    The other logits are unchanged, so no finding suppresses another.
    """
    penalty = np.logaddexp.reduce(logits[..., ~normal_mask], -1, keepdims=True, initial=0)
    return logits - strength * normal_mask * penalty


def compute_probabilities(logits: Floats, output: OutputActivation) -> Floats:
    """Return the softmax or the sigmoid of `logits`, according to `output`."""
    if output == "softmax":
        return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))
    return np.exp(-np.logaddexp(0, -logits))
