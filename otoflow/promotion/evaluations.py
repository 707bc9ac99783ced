"""A result of `otoflow evaluate`, as the gate reads it."""

from typing import ClassVar

from pydantic import AwareDatetime, Field

from otoflow.model.evaluation_results import Comparison
from otoflow.model.verdicts import Proportion
from otoflow.serialization import VersionedDocument


class EvaluationRecord(VersionedDocument):
    """Sums over the evaluated images. It holds nothing about any single image."""

    FORMAT: ClassVar[str] = "otoflow.evaluation"
    VERSION: ClassVar[int] = 1

    at: AwareDatetime
    model: str
    """The fingerprint of the evaluated version."""
    image_count: int
    comparison: Comparison
    """Against the champion of that time, or against the label prior if there was none."""
    adapted: bool = False
    """Whether it compares two adaptations of one site. `comparison.rival` then covers the adaptations."""
    held_out: bool = True
    """False if the evaluated version may have trained on some of the images."""
    recall: dict[str, Proportion] = Field(default_factory=dict, exclude_if=lambda recall: not recall)
    """Of each serious finding, on the images that the version did not send for review."""

    def __str__(self) -> str:
        caveat = "" if self.held_out else ", which it may have trained on"
        return f"evaluation of {self.at:%Y-%m-%d} on {self.image_count} images{caveat}"
