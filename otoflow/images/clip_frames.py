"""The frames of a clip, independent of its format, and the limits of a clip."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from otoflow.images.decode import DecodedFrame, Pixels
from otoflow.images.limits import UnreadableImageError

MAX_CLIP_SECONDS = 120
MAX_CLIP_FRAMES = 7200
MAX_VIDEO_FRAME_PIXELS = 4096 * 2304
MAX_CLIP_PIXELS = 8 * 10**9
"""Over all frames, which bounds the decoding time: two minutes of 1080p at 30 frames a second."""
MAX_IMAGE_SEQUENCE_PIXELS = 10**9
"""The same for animated images and TIFF pages, whose codecs are slower."""

CANDIDATE_COUNT = 96
"""The maximum number of frames that a clip's reader yields. They are evenly spaced."""
PREVIEW_SIZE = 160


@dataclass(frozen=True)
class CandidateFrame:
    """A frame whose conversion to RGB is deferred, since most candidates are only previewed."""

    index: int
    seconds: float | None
    create_preview: Callable[[], Pixels]
    """Return the central square, shape [PREVIEW_SIZE, PREVIEW_SIZE, 3]."""
    load_frame: Callable[[], DecodedFrame]


@dataclass(frozen=True)
class Clip:
    """An open clip. It is valid until its context manager exits."""

    frame_count: int
    candidates: Iterator[CandidateFrame]


def list_candidate_indexes(frame_count: int) -> list[int]:
    """Return up to `CANDIDATE_COUNT` evenly spaced frame indexes, starting with 0."""
    return sorted({step * frame_count // CANDIDATE_COUNT for step in range(CANDIDATE_COUNT)})


def check_clip_size(frame_count: int, frame_pixels: int, max_pixels: int = MAX_CLIP_PIXELS) -> None:
    """Raise `UnreadableImageError` past `MAX_CLIP_FRAMES`, or past `max_pixels` over all frames."""
    if frame_count > MAX_CLIP_FRAMES:
        raise UnreadableImageError(f"the clip is over the limit of {MAX_CLIP_FRAMES} frames; trim it")
    if frame_count * frame_pixels > max_pixels:
        raise UnreadableImageError(
            f"the clip is over the limit of {max_pixels // frame_pixels} frames at its resolution; "
            "trim it, or record at a lower resolution"
        )
