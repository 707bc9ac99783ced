"""The conditions under which an answer was given, which every record of it states."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from otoflow.config.taxonomy import Taxonomy
from otoflow.model.prediction import Prediction
from otoflow.model.spec import ModelSpec


@dataclass(frozen=True)
class Limitations:
    is_synthetic: bool = False
    is_unvalidated: bool = False
    is_drifted: bool = False
    unfit_labels: tuple[str, ...] = ()
    unreadable_count: int = 0

    @classmethod
    def from_prediction(cls, prediction: Prediction, spec: ModelSpec, unfit_labels: Collection[str]) -> Self:
        """Return the limitations of `prediction`. `spec` and `unfit_labels` are those of its site."""
        return cls(
            is_synthetic=spec.synthetic,
            is_unvalidated=not prediction.site_validated,
            is_drifted=bool(prediction.site_drifted),
            unfit_labels=tuple(label for label in spec.labels if label in unfit_labels),
            unreadable_count=len(prediction.exam["unreadable"]) if prediction.exam else 0,
        )

    def build_sentences(self, taxonomy: Taxonomy) -> tuple[str, ...]:
        """Return a sentence for each limitation that applies."""
        sentences = []
        if self.is_synthetic:
            sentences.append("The model was trained on generated images, and says nothing about real ears.")
        if self.is_unvalidated:
            sentences.append("The model is not validated for this site.")
        if self.unfit_labels:
            titles = ", ".join(taxonomy[label].title for label in self.unfit_labels)
            sentences.append(f"The model is unfit at this site for: {titles}.")
        if self.is_drifted:
            sentences.append("The site's recent images have drifted, so the model may be less reliable.")
        if self.unreadable_count:
            sentences.append(f"{self.unreadable_count} of the exam's files could not be read.")
        return tuple(sentences)
