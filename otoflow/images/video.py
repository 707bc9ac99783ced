"""Video decoding with PyAV, restricted for untrusted files. Import it only when a video arrives.

The caller names the demuxer, so FFmpeg never probes for a playlist format. No protocol is enabled, so nothing
is read but the given bytes, and no decoder is opened but `_DECODERS`.
"""

import io
import math
from bisect import bisect_left
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NoReturn

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from PIL import Image

from otoflow.images.clip_frames import (
    CANDIDATE_COUNT,
    MAX_CLIP_SECONDS,
    MAX_VIDEO_FRAME_PIXELS,
    PREVIEW_SIZE,
    CandidateFrame,
    Clip,
    check_clip_size,
)
from otoflow.images.colour import get_code_point_profile
from otoflow.images.containers import is_truncated_matroska
from otoflow.images.decode import HDR_TRANSFER_CODE_POINTS, DecodedFrame, Pixels, reserve_memory
from otoflow.images.limits import UnreadableImageError, check_size
from otoflow.images.mp4_index import check_mp4_index, remove_audio_tracks
from otoflow.parallel import get_core_count

_DECODERS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mjpeg")
_MAX_DECODER_THREADS = 4
_BUFFERED_FRAME_COUNT = 23
"""Up to 16 reference frames, one for each decoder thread, and those that the caller holds."""
_RGB_BYTES_PER_PIXEL = 12
_MAX_ASPECT_RATIO = 2
_DECODING_BUDGET_PIXELS = 0.8e9
_PIXELS_PER_BYTE = 125
"""A compressed byte takes about as long to decode as this many pixels."""
_MAX_GAP_SECONDS = 2
_MAX_GAP_FRACTION = 1 / 12
"""Limits on each run of skipped packets. The second is a fraction of the clip's frames."""
_TRUNCATED_MESSAGE = "the clip is truncated; export or send it again, whole"


@dataclass(frozen=True)
class _StreamIndex:
    """What demuxing alone shows of a video stream."""

    frame_count: int
    timestamps: list[int]
    """Each frame's presentation timestamp, in display order. Empty for a stream without a container."""
    skipped_packets: set[int]
    """The positions, in decoding order, of the packets that are not decoded."""


@contextmanager
def open_video(data: bytes, demuxer: str) -> Iterator[Clip]:
    """Check the video's limits without decoding it, and open it within the decoding memory budget."""
    if is_truncated_matroska(data):
        raise UnreadableImageError(_TRUNCATED_MESSAGE)
    if demuxer == "mov":
        data = remove_audio_tracks(data)
        check_mp4_index(data)
    try:
        with _open_container(data, demuxer) as container:
            stream = _select_stream(container)
            size = (stream.cctx.width, stream.cctx.height)
            stream_index = _index_stream(container, stream)
            pixel_format = stream.cctx.format
            assert pixel_format is not None  # Checked by `_select_stream`.
            buffer_bytes_per_pixel = _BUFFERED_FRAME_COUNT * pixel_format.padded_bits_per_pixel / 8
        with (
            reserve_memory(size, buffer_bytes_per_pixel + _RGB_BYTES_PER_PIXEL),
            _open_container(data, demuxer) as container,
            closing(_decode_candidates(container, stream_index)) as candidates,
        ):
            yield Clip(stream_index.frame_count, candidates)
    except av.FFmpegError as error:
        raise UnreadableImageError(
            f"the clip is damaged or truncated ({error.strerror}); export or send it again"
        ) from None


def _open_container(data: bytes, demuxer: str) -> InputContainer:
    decoder_options = {"codec_whitelist": ",".join(_DECODERS), "max_pixels": str(MAX_VIDEO_FRAME_PIXELS)}
    container_options = {"format_whitelist": demuxer, "protocol_whitelist": "none", "max_streams": "16"}
    if demuxer == "mov":
        container_options["enable_drefs"] = "0"  # A track's media may otherwise be in another file.
    return av.open(
        io.BytesIO(data),
        "r",
        format=demuxer,
        options=decoder_options,
        container_options=container_options,
        io_open=_refuse_external_file,
    )


def _refuse_external_file(*_: object) -> NoReturn:
    raise UnreadableImageError("the clip refers to another file; export it as one self-contained file")


def _select_stream(container: InputContainer) -> av.VideoStream:
    """Return the first video stream that is not cover art, after checking its codec and frame size."""
    streams = [
        stream
        for stream in container.streams.video
        if not stream.disposition & av.stream.Disposition.attached_pic
    ]
    if not streams:
        raise UnreadableImageError("the file has no video stream")
    stream = streams[0]
    decoder = stream.cctx
    if decoder is None or decoder.name not in _DECODERS:
        cause = f"video codec {decoder.name} is not read" if decoder else "video is damaged or unsupported"
        raise UnreadableImageError(f"the {cause}; export the clip as H.264, HEVC, VP8, VP9 or AV1")
    # FFmpeg reports no size or pixel format for frames over `max_pixels`.
    if decoder.format is None or not 0 < decoder.width * decoder.height <= MAX_VIDEO_FRAME_PIXELS:
        raise UnreadableImageError(
            "the clip's frames are damaged, or over the limit of 4096x2304 pixels; export it at 4K or less"
        )
    check_size(decoder.width, decoder.height)
    return stream


def _index_stream(container: InputContainer, stream: av.VideoStream) -> _StreamIndex:
    """Count the packets, since a header's frame count and duration can be absent or wrong."""
    timestamps = []
    keyframe_positions = []
    packet_count = frame_count = decoding_cost = 0
    frame_pixels = stream.cctx.width * stream.cctx.height
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise UnreadableImageError(_TRUNCATED_MESSAGE)
        if not packet.size:
            continue
        if packet.is_keyframe:
            keyframe_positions.append(packet_count)
        packet_count += 1
        decoding_cost += frame_pixels + _PIXELS_PER_BYTE * packet.size
        check_clip_size(packet_count, frame_pixels)
        if packet.is_discard:  # An edit list hides it, but later frames may be predicted from it.
            continue
        frame_count += 1
        if packet.pts is not None:
            timestamps.append(packet.pts)
    if not frame_count:
        raise UnreadableImageError("the clip has no frames")
    timestamps = sorted(timestamps) if len(timestamps) == frame_count else []
    seconds = (timestamps[-1] - timestamps[0]) * (stream.time_base or 0) if timestamps else 0
    if seconds > MAX_CLIP_SECONDS:
        raise UnreadableImageError(
            f"the clip lasts {float(seconds):.0f} s, over the limit of {MAX_CLIP_SECONDS} s; trim it"
        )
    # Past the budget, only the start of each group of pictures is decoded. No gap exceeds the maximum.
    skipped_packets: set[int] = set()
    for start, end in pairwise([*keyframe_positions, packet_count]) if seconds else ():
        max_gap = math.floor(frame_count * min(_MAX_GAP_SECONDS / float(seconds), _MAX_GAP_FRACTION))
        first_over_budget = start + math.ceil((end - start) * _DECODING_BUDGET_PIXELS / decoding_cost)
        skipped_packets.update(range(max(first_over_budget, end - max_gap), end))
    return _StreamIndex(frame_count, timestamps, skipped_packets)


def _decode_frames(
    container: InputContainer, stream: av.VideoStream, skipped_packets: set[int]
) -> Iterator[av.VideoFrame]:
    """Yield the frames in display order. The decoder is reset at each gap, as it is for a seek."""
    for position, packet in enumerate(packet for packet in container.demux(stream) if packet.size):
        if position not in skipped_packets:
            yield from stream.cctx.decode(packet)
        elif position - 1 not in skipped_packets:
            yield from stream.cctx.decode(None)
            stream.cctx.flush_buffers()
    yield from stream.cctx.decode(None)


def _decode_candidates(container: InputContainer, stream_index: _StreamIndex) -> Generator[CandidateFrame]:
    """Yield the first decoded frame of each of `CANDIDATE_COUNT` equal parts of the stream."""
    stream = _select_stream(container)
    decoder = stream.cctx
    # A frame size that changes within the stream must stay within the reserved memory. Decoders pad frames.
    decoder.options = {"max_pixels": str((decoder.width + 128) * (decoder.height + 128))}
    decoder.thread_type = "AUTO"
    # As in FFmpeg's default, the extra thread uses a core while another waits for a reference frame.
    decoder.thread_count = min(get_core_count() + 1, _MAX_DECODER_THREADS)
    timestamps = stream_index.timestamps
    if timestamps and stream_index.frame_count > CANDIDATE_COUNT:
        decoder.skip_frame = "NONREF"
    # Each reformatter caches the scaler for one output size.
    create_preview = partial(_create_preview, VideoReformatter())
    convert_frame = partial(_convert_frame, VideoReformatter(), float(stream.sample_aspect_ratio or 1))

    previous_part = -1
    for decoded_count, frame in enumerate(_decode_frames(container, stream, stream_index.skipped_packets)):
        index, seconds = decoded_count, None
        if timestamps and frame.pts is not None:
            index = bisect_left(timestamps, frame.pts)
            seconds = round(float((frame.pts - timestamps[0]) * (stream.time_base or 0)), 3)
        part = index * CANDIDATE_COUNT // stream_index.frame_count
        if frame.is_corrupt or not previous_part < part < CANDIDATE_COUNT:
            continue
        if frame.color_trc in HDR_TRANSFER_CODE_POINTS:
            raise UnreadableImageError("HDR (PQ or HLG) video is not read; record or export the clip as SDR")
        check_size(frame.width, frame.height)
        previous_part = part
        yield CandidateFrame(index, seconds, partial(create_preview, frame), partial(convert_frame, frame))


def _create_preview(reformatter: VideoReformatter, frame: av.VideoFrame) -> Pixels:
    scale = PREVIEW_SIZE / min(frame.width, frame.height)
    width, height = (min(round(side * scale), 4 * PREVIEW_SIZE) for side in (frame.width, frame.height))
    pixels = reformatter.reformat(frame, width, height, "rgb24", interpolation="AREA", threads=1).to_ndarray()
    top, left = (height - PREVIEW_SIZE) // 2, (width - PREVIEW_SIZE) // 2
    return np.asarray(pixels[top : top + PREVIEW_SIZE, left : left + PREVIEW_SIZE], np.uint8)


def _convert_frame(
    reformatter: VideoReformatter, pixel_aspect_ratio: float, frame: av.VideoFrame
) -> DecodedFrame:
    """Return `frame` as a player shows it: RGB, with square pixels, rotated and mirrored."""
    ratio = np.clip(pixel_aspect_ratio, 1 / _MAX_ASPECT_RATIO, _MAX_ASPECT_RATIO)
    rgb_frame = reformatter.reformat(frame, round(frame.width * ratio), frame.height, "rgb24", threads=1)
    [plane] = rgb_frame.planes
    image = Image.frombytes(
        "RGB", (plane.width, plane.height), memoryview(plane), "raw", "RGB", plane.line_size
    )
    if display_matrix := frame.side_data.get("DISPLAYMATRIX"):
        image = _apply_display_matrix(image, np.frombuffer(display_matrix, np.int32).reshape(3, 3).tolist())
    return DecodedFrame(image, get_code_point_profile(frame.color_primaries), image.size, draft_factor=1)


def _apply_display_matrix(image: Image.Image, matrix: list[list[int]]) -> Image.Image:
    """Return `image` with the nearest right-angle rotation and mirroring to (x', y') = (x, y) · `matrix`."""
    x_scale, y_scale = matrix[0][0], matrix[1][1]
    if abs(matrix[0][1]) > abs(x_scale):
        image = image.transpose(Image.Transpose.TRANSPOSE)
        x_scale, y_scale = matrix[1][0], matrix[0][1]
    if x_scale < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if y_scale < 0 else image
