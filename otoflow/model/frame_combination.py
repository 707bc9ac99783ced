"""Combines the scores of an exam's usable frames. `benchmarks/model/exams.py` compares the settings."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from otoflow.array_types import Floats
from otoflow.model.spec import ModelSpec

FRAMES_PER_CLEAR_FRAME = 12
"""A finding must be clear in one frame of up to this many usable ones, and in two frames of more."""
MIN_NORMAL_FRACTION = 0.25
"""`normal` contradicts a clear finding if it is clear in at least this fraction of the usable frames."""


@dataclass(frozen=True)
class CombinationRule:
    clear_score: float = 0.8
    """A reported label is clear in a frame in which it has at least this score."""
    confidence_exponent: float = 2
    """A frame's weight is its highest score to this power."""
    focus_scale: float = 0.2
    """A frame's weight falls by a factor of e for each such step of focus below the sharpest frame."""


DEFAULT_RULE = CombinationRule()


@dataclass(frozen=True)
class CombinedFrames:
    scores: Floats
    ranking: list[int]
    """The frames' indexes, from the strongest evidence for the combined answer to the weakest."""
    is_contradictory: bool


def combine_frames(
    spec: ModelSpec, frame_scores: Floats, focus: Floats, rule: CombinationRule = DEFAULT_RULE
) -> CombinedFrames:
    """Return the exam's scores [L] from `frame_scores` [N, L] and each frame's `focus` [N].

    A label's score is a weighted mean over the frames. A finding that is clear in enough frames instead has
    its mean over those frames, so that views which miss it do not dilute it.
    """
    weights = frame_scores.max(1).clip(1e-6) ** rule.confidence_exponent
    weights = weights * np.exp((focus - focus.max()) / rule.focus_scale)
    scores = np.average(frame_scores, axis=0, weights=weights)

    is_reported = spec.select_findings(frame_scores)
    is_clear = is_reported & (frame_scores >= rule.clear_score)
    min_finding_count = 1 if len(frame_scores) <= FRAMES_PER_CLEAR_FRAME else 2
    min_normal_count = max(min_finding_count, math.ceil(MIN_NORMAL_FRACTION * len(frame_scores)))
    is_established = is_clear.sum(0) >= np.where(spec.normal_mask, min_normal_count, min_finding_count)
    is_contradictory = _has_contradiction(spec, is_established, is_reported, frame_scores)

    is_preserved = is_established & ~spec.normal_mask
    if is_preserved.any():
        clear_means = (frame_scores * is_clear).sum(0) / is_clear.sum(0).clip(1)
        # The other labels keep the mean, up to their highest score in the frames that show a clear finding.
        ceilings = frame_scores[is_clear[:, is_preserved].any(1)].max(0)
        is_capped = spec.normal_mask | (spec.recipe.output == "softmax")
        scores = np.where(is_capped, np.minimum(scores, ceilings), scores)
        scores = np.where(is_preserved, np.maximum(scores, clear_means), scores)
    if spec.recipe.output == "softmax":
        scores = scores / scores.sum()

    is_answer = spec.select_findings(scores) | (scores == scores.max())
    ranking = np.argsort(-weights * frame_scores[:, is_answer].sum(1), kind="stable")
    shows_answer = is_reported[ranking][:, is_answer].any(1)
    ranking = ranking[np.argsort(~shows_answer, kind="stable")]
    return CombinedFrames(scores, ranking.tolist(), is_contradictory)


def _has_contradiction(
    spec: ModelSpec, is_established: NDArray[np.bool_], is_reported: NDArray[np.bool_], frame_scores: Floats
) -> bool:
    """Return whether two established labels share no frame, and cannot be two views of one ear.

    They can if they shared a training image, and the model would report them together.
    """
    compatible_pairs = {frozenset(pair) for pair in spec.seen_together or ()}
    is_jointly_reported = spec.select_findings(frame_scores.max(0) * is_established)
    for first, second in combinations(np.flatnonzero(is_established).tolist(), 2):
        shares_frame = (is_reported[:, first] & is_reported[:, second]).any()
        is_compatible = {spec.labels[first], spec.labels[second]} in compatible_pairs
        if not shares_frame and not (is_compatible and is_jointly_reported[[first, second]].all()):
            return True
    return False
