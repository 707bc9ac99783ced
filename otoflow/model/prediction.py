"""The answer for one ear. Every value is JSON, so `vars(prediction)` is the answer as callers get it."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from otoflow.array_types import Floats
from otoflow.images.laterality import Laterality
from otoflow.model.spec import ModelSpec


class FrameReference(TypedDict):
    """A frame of an exam: its file's index, its index in that file, and its time if it has one."""

    file: int
    frame: int
    seconds: float | None


class UnreadableFile(TypedDict):
    """A file of an exam that could not be decoded, by its index."""

    file: int
    error: str


class ExamSummary(TypedDict):
    """The frames behind an answer. `frames` are those used, best first; `dropped` counts others by reason."""

    frame_count: int
    sampled_count: int
    frames: list[FrameReference]
    dropped: dict[str, int]
    unreadable: list[UnreadableFile]


@dataclass(frozen=True)
class Prediction:
    """The result for one image or exam. `labels` is empty if it needs review."""

    labels: list[str]
    scores: dict[str, float]
    not_assessed: list[str]
    needs_review: bool
    review_reason: str | None
    site_validated: bool = False
    """Whether the version was trained on, or adapted to, labelled images of the caller's site."""
    site_drifted: bool | None = None
    """Whether the site's recent images have drifted. None where nothing monitors drift."""
    laterality: Laterality | None = None
    exam: ExamSummary | None = None
    """None for a single still image."""


def list_findings(spec: ModelSpec, scores: Floats) -> list[str]:
    """Return the labels to report for `scores` [L], the highest ranking first."""
    is_predicted = spec.select_findings(scores)
    ranking = np.argsort(-spec.compute_rank_keys(scores), kind="stable")
    labels = spec.labels
    return [labels[index] for index in ranking if is_predicted[index]]
