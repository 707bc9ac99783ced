"""Frame sampling from a clip: a video, a multi-frame DICOM file, an animated image or a multi-page TIFF."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice

from PIL import ExifTags, Image, ImageSequence

from otoflow.images import webp
from otoflow.images.clip_frames import (
    MAX_CLIP_FRAMES,
    MAX_IMAGE_SEQUENCE_PIXELS,
    PREVIEW_SIZE,
    CandidateFrame,
    Clip,
    check_clip_size,
    list_candidate_indexes,
)
from otoflow.images.containers import find_demuxer, find_dicom_demuxer
from otoflow.images.decode import (
    DecodedFrame,
    Pixels,
    check_decoding,
    convert_to_upright_rgb,
    estimate_bytes_per_pixel,
    is_dicom,
    is_jpeg,
    open_image,
    read_profile,
    reserve_memory,
)
from otoflow.images.limits import UnreadableImageError, check_size
from otoflow.images.scrub import count_frames

SAMPLE_COUNT = 24
"""A clip is divided into this many segments, each of which gives its best frame."""
_HELD_BYTES_PER_PIXEL = 8
"""For the best frame of the current segment, and the candidate that it is compared with."""


@dataclass(frozen=True)
class SampledFrame:
    frame: DecodedFrame
    index: int
    seconds: float | None
    clip_frame_count: int


def is_video(data: bytes) -> bool:
    """Return whether `data` is an MP4, MOV or WebM file, or a DICOM file that encapsulates a video."""
    if not is_dicom(data):
        return find_demuxer(data) is not None
    from otoflow.images import dicom

    with check_decoding(data):
        return dicom.find_video_codec(data) is not None


def is_clip(data: bytes) -> bool:
    """Return whether `data` is a video or has several frames. Raise UnreadableImageError on a bad header."""
    return not is_jpeg(data) and (is_video(data) or count_frames(data) > 1)


def sample_frames(data: bytes, rate_preview: Callable[[Pixels], float]) -> Generator[SampledFrame]:
    """Yield the frame with the highest `rate_preview` in each of up to `SAMPLE_COUNT` equal segments.

    Only two frames are held at a time. The generator holds a decoding memory reservation, so close it, and
    decode no other image before it ends.

    Raises:
        UnreadableImageError: The clip is damaged or past a limit.
    """
    with check_decoding(data), _open_clip(data) as clip:
        has_frames = False
        segments = groupby(clip.candidates, lambda frame: frame.index * SAMPLE_COUNT // clip.frame_count)
        for _, candidates in segments:
            if clip.frame_count <= SAMPLE_COUNT:
                best = next(candidates)
            else:
                best = max(candidates, key=lambda candidate: rate_preview(candidate.create_preview()))
            has_frames = True
            yield SampledFrame(best.load_frame(), best.index, best.seconds, clip.frame_count)
        if not has_frames:
            raise UnreadableImageError("no frame of the clip can be decoded; export or send it again")


def _open_clip(data: bytes) -> AbstractContextManager[Clip]:
    if not is_video(data):
        return _open_dicom_frames(data) if is_dicom(data) else _open_image_sequence(data)
    from otoflow.images.video import open_video

    if not is_dicom(data) and (demuxer := find_demuxer(data)):
        return open_video(data, demuxer)
    from otoflow.images import dicom

    stream, codec_name = dicom.read_video_stream(data)
    return open_video(stream, find_dicom_demuxer(stream, codec_name))


@contextmanager
def _open_dicom_frames(data: bytes) -> Iterator[Clip]:
    from otoflow.images import dicom

    dataset = dicom.read_image_dataset(data)
    frame_count = dicom.get_frame_count(dataset)
    check_clip_size(frame_count, dataset.Columns * dataset.Rows)
    candidates = (
        _create_candidate(dicom.decode_frame(dataset, index), data, index)
        for index in list_candidate_indexes(frame_count)
    )
    bytes_per_pixel = dicom.estimate_bytes_per_pixel(dataset) + _HELD_BYTES_PER_PIXEL
    with reserve_memory((dataset.Columns, dataset.Rows), bytes_per_pixel):
        yield Clip(frame_count, candidates)


@contextmanager
def _open_image_sequence(data: bytes) -> Iterator[Clip]:
    if webp.is_webp(data):  # Opening it allocates its canvas.
        check_size(*webp.read_size(data))
    image = open_image(data)
    pages = _list_pages(image)
    size = max((page_size for _, page_size in pages), key=lambda page_size: page_size[0] * page_size[1])
    check_size(*size)
    check_clip_size(len(pages), size[0] * size[1], MAX_IMAGE_SEQUENCE_PIXELS)

    def read_candidate(index: int) -> CandidateFrame:
        page_number, page_size = pages[index]
        check_size(*page_size)
        image.seek(page_number)
        page = image.copy()
        page.format = image.format
        return _create_candidate(page, data, index)

    with reserve_memory(size, estimate_bytes_per_pixel(image.format, len(pages)) + _HELD_BYTES_PER_PIXEL):
        yield Clip(len(pages), map(read_candidate, list_candidate_indexes(len(pages))))


def _list_pages(image: Image.Image) -> list[tuple[int, tuple[int, int]]]:
    """Return the number and size of each frame but TIFF thumbnails, stopping just past `MAX_CLIP_FRAMES`."""
    if image.format not in ("TIFF", "HEIF"):  # An animation's frames have one size, and seeking decodes them.
        frame_count = min(getattr(image, "n_frames", 1), MAX_CLIP_FRAMES + 1)
        return [(number, image.size) for number in range(frame_count)]
    return [
        (number, page.size)
        for number, page in enumerate(islice(ImageSequence.Iterator(image), MAX_CLIP_FRAMES + 1))
        if not page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
    ]


def _create_candidate(image: Image.Image, data: bytes, index: int) -> CandidateFrame:
    profile = read_profile(image, data)
    image = convert_to_upright_rgb(image, profile)
    rgb_profile = profile if profile and profile.mode == "RGB" else None
    frame = DecodedFrame(image, rgb_profile, image.size, draft_factor=1)
    return CandidateFrame(index, None, partial(frame.fit_square, PREVIEW_SIZE), lambda: frame)
