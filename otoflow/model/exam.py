"""An exam is one ear, as stills or clips. This reads its frames, and gives one answer from their scores."""

from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from otoflow.array_types import Floats
from otoflow.images.clips import is_clip, sample_frames
from otoflow.images.decode import Pixels, decode_image
from otoflow.images.laterality import EarIdentity, InvalidExamError
from otoflow.images.limits import UnreadableImageError
from otoflow.model.frame_combination import DEFAULT_RULE, CombinationRule, combine_frames
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.input_filter import MIN_RELATIVE_BRIGHTNESS, ReviewReason, rate_frame, select_ear_frames
from otoflow.model.prediction import ExamSummary, FrameReference, Prediction, UnreadableFile, list_findings
from otoflow.model.spec import ModelSpec

MAX_EXAM_FRAMES = 128
"""The limit on an exam's files, and on its stills and sampled frames together."""
MAX_FOREIGN_PER_USABLE_FRAME = 8
"""With more unfamiliar or non-ear frames than this for each usable one, the usable ones are probably errors
of the input filter."""

ExamFile = bytes | UnreadableImageError
"""A file's content, or the error from reading it."""


class ExamFrame(NamedTuple):
    reference: FrameReference
    pixels: Pixels
    is_from_clip: bool


@dataclass(frozen=True)
class ScoredFrame:
    reference: FrameReference
    output: InferenceOutput
    prediction: Prediction

    @property
    def drop_reason(self) -> ReviewReason | None:
        """Why the frame is unusable, or None. A frame without a finding is usable."""
        reason = self.prediction.review_reason
        return ReviewReason(reason) if reason and reason != ReviewReason.NO_FINDING else None


@dataclass(frozen=True)
class ExamResult:
    prediction: Prediction
    best_output: InferenceOutput
    """The frame with the strongest evidence for the answer, for heat maps."""
    typical_output: InferenceOutput
    """The middle frame of those used, for drift. The best one would be biased towards high scores."""


class ExamReader:
    """Decodes an exam's files one at a time, and records what the answer says about them."""

    def __init__(self, image_size: int, laterality: str | None) -> None:
        self._image_size = image_size
        self.identity = EarIdentity(laterality)
        self.frame_count = 0
        self.unreadable: list[UnreadableFile] = []
        self.is_single_still = True

    def read_frames(self, files: Iterable[ExamFile]) -> Generator[ExamFrame]:
        """Yield each still and sampled frame. A file that fails is added to `unreadable`."""
        sampled_count = 0
        for file_index, file in enumerate(files):
            self.is_single_still &= file_index == 0
            try:
                if isinstance(file, UnreadableImageError):
                    raise file
                self.identity.add_file(file)
                with closing(self._read_file(file_index, file)) as frames:
                    for frame in frames:
                        sampled_count += 1
                        check_exam_size(sampled_count)
                        yield frame
            except InvalidExamError:
                raise
            except UnreadableImageError as error:
                self.unreadable.append({"file": file_index, "error": str(error)})
                check_exam_size(len(self.unreadable))

    def _read_file(self, file_index: int, data: bytes) -> Generator[ExamFrame]:
        if not is_clip(data):
            reference = FrameReference(file=file_index, frame=0, seconds=None)
            yield ExamFrame(reference, decode_image(data, self._image_size), is_from_clip=False)
            self.frame_count += 1
            return
        self.is_single_still = False
        with closing(sample_frames(data, rate_frame)) as samples:
            for sample in samples:
                frame = sample.frame.extract_region(sample.frame.locate_field_of_view())
                reference = FrameReference(file=file_index, frame=sample.index, seconds=sample.seconds)
                yield ExamFrame(reference, frame.fit_square(self._image_size), is_from_clip=True)
        self.frame_count += sample.clip_frame_count


def check_exam_size(frame_count: int) -> None:
    """Raise InvalidExamError if `frame_count` stills and sampled frames exceed `MAX_EXAM_FRAMES`."""
    if frame_count > MAX_EXAM_FRAMES:
        raise InvalidExamError(
            f"the exam is over the limit of {MAX_EXAM_FRAMES} stills and sampled frames; an exam is one ear"
        )


def answer_exam(spec: ModelSpec, reader: ExamReader, frames: Sequence[ScoredFrame]) -> ExamResult:
    """Return the answer for the `frames` that `reader` yielded, without those of files that then failed.

    Raises:
        UnreadableImageError: No file could be read.
    """
    failed_files = {entry["file"] for entry in reader.unreadable}
    frames = [frame for frame in frames if frame.reference["file"] not in failed_files]
    if not frames:
        raise UnreadableImageError(reader.unreadable[0]["error"] if failed_files else "the exam has no files")
    if reader.is_single_still:
        [still] = frames
        prediction = replace(still.prediction, laterality=reader.identity.laterality)
        return ExamResult(prediction, still.output, still.output)
    result, used_frames = combine_scored_frames(spec, frames)
    drop_counts = Counter(frame.drop_reason.name.lower() for frame in frames if frame.drop_reason)
    summary = ExamSummary(
        frame_count=reader.frame_count,
        sampled_count=len(frames),
        frames=[frame.reference for frame in used_frames],
        dropped=dict(drop_counts.most_common()),
        unreadable=reader.unreadable,
    )
    prediction = replace(result.prediction, laterality=reader.identity.laterality, exam=summary)
    return replace(result, prediction=prediction)


def combine_scored_frames(
    spec: ModelSpec, frames: Sequence[ScoredFrame], rule: CombinationRule = DEFAULT_RULE
) -> tuple[ExamResult, list[ScoredFrame]]:
    """Return the combined answer, and the frames that it used, best first.

    Without a usable frame, the answer needs review and has the scores of the least unusable frames.
    """
    usable_frames = [frame for frame in frames if not frame.drop_reason]
    if _is_contradicted_by_unfamiliar_majority(frames, usable_frames):
        usable_frames = []
    reason = None if _has_enough_usable_frames(frames, usable_frames) else ReviewReason.NO_USABLE_FRAME
    combined_frames = usable_frames or _select_fallback_frames(frames)
    combined = combine_frames(
        spec,
        _stack_scores(combined_frames),
        np.array([frame.output.quality.focus for frame in combined_frames]),
        rule,
    )
    labels = list_findings(spec, combined.scores)
    if not reason and combined.is_contradictory:
        reason = ReviewReason.CONTRADICTORY_FRAMES
    elif not reason and not labels:
        reason = ReviewReason.NO_FINDING
    ranked_frames = [combined_frames[index] for index in combined.ranking]
    prediction = replace(
        ranked_frames[0].prediction,
        labels=[] if reason else labels,
        scores=dict(zip(spec.labels, combined.scores.tolist(), strict=True)),
        needs_review=reason is not None,
        review_reason=reason.value if reason else None,
    )
    typical_frame = combined_frames[len(combined_frames) // 2]
    result = ExamResult(prediction, ranked_frames[0].output, typical_frame.output)
    return result, ranked_frames if usable_frames else []


def _is_contradicted_by_unfamiliar_majority(
    frames: Sequence[ScoredFrame], usable_frames: Sequence[ScoredFrame]
) -> bool:
    """Return whether well-lit unfamiliar frames outnumber the usable ones, and have another top label.

    A diseased ear is more often unfamiliar than a normal one, so dropping its frames favours `normal`.
    """
    if not usable_frames:
        return False
    unfamiliar_frames = [
        frame
        for frame in _select_lit_frames(frames, usable_frames)
        if frame.drop_reason == ReviewReason.UNFAMILIAR
    ]
    if len(unfamiliar_frames) <= len(usable_frames):
        return False
    return bool(
        _stack_scores(unfamiliar_frames).mean(0).argmax() != _stack_scores(usable_frames).mean(0).argmax()
    )


def _stack_scores(frames: Sequence[ScoredFrame]) -> Floats:
    return np.array([list(frame.prediction.scores.values()) for frame in frames])


def _select_lit_frames(
    frames: Sequence[ScoredFrame], usable_frames: Sequence[ScoredFrame]
) -> list[ScoredFrame]:
    """Return the `frames` that are not underexposed relative to the darkest of `usable_frames`."""
    min_brightness = MIN_RELATIVE_BRIGHTNESS * min(frame.output.quality.brightness for frame in usable_frames)
    return [frame for frame in frames if frame.output.quality.brightness >= min_brightness]


def _has_enough_usable_frames(frames: Sequence[ScoredFrame], usable_frames: Sequence[ScoredFrame]) -> bool:
    """Compare the usable frames with the foreign ones, of which an underexposed frame is no evidence."""
    if not usable_frames:
        return False
    foreign_count = sum(
        frame.drop_reason in (ReviewReason.UNFAMILIAR, ReviewReason.NOT_OTOSCOPY)
        for frame in _select_lit_frames(frames, usable_frames)
    )
    return foreign_count <= MAX_FOREIGN_PER_USABLE_FRAME * len(usable_frames)


def _select_fallback_frames(frames: Sequence[ScoredFrame]) -> list[ScoredFrame]:
    """Return the dropped frames that are most likely to show the ear."""
    for reason in (ReviewReason.UNFAMILIAR, ReviewReason.UNLABELABLE, ReviewReason.BLURRED):
        candidates = [frame for frame in frames if frame.drop_reason == reason]
        if candidates:
            indexes = select_ear_frames([frame.output.quality for frame in candidates])
            return [candidates[index] for index in indexes]
    return list(frames)
