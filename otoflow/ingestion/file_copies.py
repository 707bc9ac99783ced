"""The scrubbed images that a source file gives: one for a still, and the best few frames of a clip."""

from collections.abc import Container, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from otoflow.images.clip_frames import PREVIEW_SIZE
from otoflow.images.clips import is_clip, is_video, sample_frames
from otoflow.images.limits import UnreadableImageError
from otoflow.images.quality import ImageQuality, measure_quality
from otoflow.images.scrub import has_corrections, scrub_frame, scrub_image, scrub_without_corrections
from otoflow.model.input_filter import find_quality_fault, rate_frame, select_ear_frames
from otoflow.serialization import compute_sha256

MAX_STORED_FRAMES = 6
_TYPICAL_FRACTION = 0.6
"""The stored frames come from this fraction of a clip's usable frames, those nearest its median colour."""


@dataclass(frozen=True)
class FileCopies:
    data_by_image: dict[str, bytes]
    """The copy to store under each image id; empty if the store has it."""
    frame_count: int = 1
    omitted_first_frame: str | None = None
    """The id under which releases up to 0.2.0 knew a multi-frame file, if that frame is not stored."""


class _ClipFrames(NamedTuple):
    data_by_index: dict[int, bytes]
    frame_count: int


def extract_copies(data: bytes, known_images: Container[str] = ()) -> FileCopies:
    """Return the images to store for the file content `data`.

    The first frame of a multi-frame image keeps the id that it has as a still. It is stored if it is
    selected, if it is one of `known_images`, or if no frame is usable.

    Raises:
        UnreadableImageError: `data` cannot be decoded, or is a video without a usable frame.
    """
    if not is_clip(data):
        scrubbed = scrub_image(data)
        return FileCopies({compute_image_id(data, scrubbed): scrubbed})
    frames, frame_count = _select_frames(data)
    if is_video(data):
        if not frames:
            raise UnreadableImageError("every sampled frame of the clip is blank or blurred; recapture it")
        return FileCopies({compute_sha256(frame): frame for frame in frames.values()}, frame_count)
    copies = {compute_sha256(frame): frame for index, frame in frames.items() if index}
    first_frame = scrub_image(data)
    first_image = compute_image_id(data, first_frame)
    if 0 in frames or not copies or first_image in known_images:
        copies.pop(compute_sha256(first_frame), None)
        return FileCopies({first_image: first_frame} | copies, frame_count)
    return FileCopies(copies, frame_count, omitted_first_frame=first_image)


def compute_image_id(original: bytes, scrubbed: bytes) -> str:
    """Return the hash that identifies an image in splits, withdrawals and ledgers, in every release.

    It is that of the copy without colour and field-of-view corrections, so a change to those keeps it.
    """
    return compute_sha256(scrub_without_corrections(original) if has_corrections(scrubbed) else scrubbed)


def read_still(data: bytes, image: str) -> bytes:
    """Return a still of the image with the id `image`: its file's content `data`, or a frame of that clip."""
    if not is_clip(data):
        return data
    frames = _extract_frames_cached(data)
    if image not in frames and is_video(data):
        raise UnreadableImageError("a clip now decodes differently than when it was stored; ingest it again")
    return frames.get(image, data)  # As a still, a multi-frame image is its first frame.


@lru_cache(2)
def _extract_frames_cached(data: bytes) -> dict[str, bytes]:
    return extract_copies(data).data_by_image


def select_stored_frames(qualities: Sequence[ImageQuality]) -> list[int]:
    """Return the indexes of up to `MAX_STORED_FRAMES` typical ear frames, spread over the clip.

    Skin and other tissue can pass for an ear by their own statistics, but differ from most of an ear's clip.
    """
    ear_indexes = np.array(select_ear_frames(qualities))
    colours = np.array(
        [(item.redness, item.blueness, np.log(item.brightness), item.corner_brightness) for item in qualities]
    )[ear_indexes]
    distances = np.abs(colours - np.median(colours, axis=0)).sum(axis=1)
    typical_count = max(MAX_STORED_FRAMES, round(_TYPICAL_FRACTION * len(ear_indexes)))
    typical_indexes = np.sort(ear_indexes[np.argsort(distances, kind="stable")[:typical_count]])
    parts = np.array_split(typical_indexes, min(MAX_STORED_FRAMES, len(typical_indexes)))
    return [int(part[len(part) // 2]) for part in parts]


def _select_frames(data: bytes) -> _ClipFrames:
    """Return up to `MAX_STORED_FRAMES` usable frames, spread over the clip.

    The clip is decoded twice, so that only the selected frames are encoded and held.
    """
    qualities = {}
    with closing(sample_frames(data, rate_frame)) as samples:
        for sample in samples:
            field_of_view = sample.frame.extract_region(sample.frame.locate_field_of_view())
            quality = measure_quality(field_of_view.fit_square(PREVIEW_SIZE))
            if not find_quality_fault(quality, PREVIEW_SIZE):
                qualities[sample.index] = quality
    if not qualities:
        return _ClipFrames({}, sample.clip_frame_count)
    sharp_indexes = list(qualities)
    selected_indexes = {sharp_indexes[position] for position in select_stored_frames([*qualities.values()])}
    with closing(sample_frames(data, rate_frame)) as samples:
        frames = {
            selected.index: scrub_frame(selected.frame)
            for selected in samples
            if selected.index in selected_indexes
        }
    return _ClipFrames(frames, sample.clip_frame_count)
