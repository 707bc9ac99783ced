"""The content of an exam's record, independent of its format."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Self

from otoflow.config.taxonomy import Finding, Taxonomy
from otoflow.images.laterality import Laterality
from otoflow.model.prediction import Prediction
from otoflow.model.spec import ModelSpec
from otoflow.records.limitations import Limitations

REPORT_TITLE = "Otoscopy report"
DISCLAIMER = "For research and decision support. otoflow is not a certified medical device."


class ReviewState(StrEnum):
    UNREVIEWED = "unreviewed"
    NEEDS_REVIEW = "needs-review"
    CONFIRMED = "confirmed"
    CORRECTED = "corrected"


@dataclass(frozen=True)
class ClinicianVerdict:
    """The findings that a clinician sees (`labels`), among those that they judged (`assessed`)."""

    labels: Collection[str]
    assessed: Collection[str]
    clinician: str
    time: datetime


@dataclass(frozen=True)
class ExamRecord:
    """One answer and any clinician's verdict on it. It is preliminary without a verdict."""

    taxonomy: Taxonomy
    model_version: str
    model_labels: Collection[str]
    """The model's findings. Empty if its answer needs review."""
    model_assessed: Collection[str]
    laterality: Laterality | None
    site: str | None
    scores: Mapping[str, float] = field(default_factory=dict)
    thresholds: Mapping[str, float] = field(default_factory=dict)
    review_reason: str | None = None
    limitations: tuple[str, ...] = ()
    answer_id: str | None = None
    verdict: ClinicianVerdict | None = None
    issued: datetime = field(default_factory=lambda: datetime.now(UTC))

    @classmethod
    def from_prediction(
        cls,
        prediction: Prediction,
        spec: ModelSpec,
        model_version: str,
        site: str | None,
        unfit_labels: Collection[str],
    ) -> Self:
        """Return the preliminary record of `prediction`. `spec` is the one that applies to `site`."""
        limitations = Limitations.from_prediction(prediction, spec, unfit_labels)
        return cls(
            taxonomy=spec.taxonomy,
            model_version=model_version,
            model_labels=prediction.labels,
            model_assessed=spec.labels,
            laterality=prediction.laterality,
            site=site,
            scores=prediction.scores,
            thresholds={label: decision.threshold for label, decision in spec.decisions.items()},
            review_reason=prediction.review_reason,
            limitations=limitations.build_sentences(spec.taxonomy),
        )

    @property
    def review_state(self) -> ReviewState:
        if not self.verdict:
            return ReviewState.UNREVIEWED if self.model_labels else ReviewState.NEEDS_REVIEW
        is_confirmed = self.model_labels and set(self.verdict.labels) == set(self.model_labels)
        return ReviewState.CONFIRMED if is_confirmed else ReviewState.CORRECTED

    @property
    def findings(self) -> list[Finding]:
        """The findings that the record reports: the clinician's, or else the model's."""
        return [
            self.taxonomy[label] for label in (self.verdict.labels if self.verdict else self.model_labels)
        ]

    @property
    def not_assessed(self) -> list[Finding]:
        """The findings that the clinician did not judge, or without a verdict, that the model does not."""
        if not self.verdict:
            assessed = self.model_assessed
        elif self.taxonomy.find_finding("unlabelable") in self.findings:
            assessed = self.verdict.labels  # An unusable image rules out nothing.
        else:
            assessed = {*self.verdict.assessed, *self.verdict.labels}
        return [finding for finding in self.taxonomy.labels if finding.id not in assessed]

    def build_conclusion(self) -> str:
        """Return the whole record as sentences, for viewers that show nothing else."""
        model_titles = _join_titles(self.taxonomy[label] for label in self.model_labels)
        if self.verdict:
            titles = _join_titles(self.findings) or "none of the assessed findings"
            sentences = [f"Clinician's verdict: {titles}."]
        else:
            sentences = ["Preliminary: not confirmed by a clinician."]
        sentences.append(f"Ear: {self.laterality or 'not given'}.")
        sentences.append(f"Model's answer (version {self.model_version}): {model_titles or 'needs review'}.")
        if self.review_reason:
            sentences.append(f"Reason: {self.review_reason}. The scores are not findings.")
        if self.not_assessed:
            sentences.append(f"Not assessed, so not ruled out: {_join_titles(self.not_assessed)}.")
        return " ".join([*sentences, *self.limitations, DISCLAIMER])


def _join_titles(findings: Iterable[Finding]) -> str:
    return ", ".join(finding.title for finding in findings)
