"""Bounds the sample index that FFmpeg allocates when it opens an MP4 or MOV file, before any other limit.

A few bytes can declare millions of samples. FFmpeg accepts boxes in almost any nesting, so everything but
the media data is searched for them, and the box tree is not parsed.
"""

import re
from collections.abc import Iterator

from otoflow.images.clip_frames import MAX_CLIP_FRAMES
from otoflow.images.limits import UnreadableImageError

MAX_INDEX_ENTRIES = 10**6
"""Over all tracks but audio. An entry takes about 40 bytes."""
_MAX_BOX_COUNT = 8 * MAX_CLIP_FRAMES
_BOX_HEADER_BYTES = 8
_COUNT_OFFSETS = {b"stsz": 12, b"stz2": 12, b"trun": 8, b"elst": 8}
"""Where each box has its entry count, in bytes from its type."""
_INDEX_BOX = re.compile(rb"stsz|stz2|trun|elst|cmov")
_TRACK_OR_AUDIO_HANDLER = re.compile(rb"trak|hdlr.{8}soun", re.DOTALL)
_OVER_LIMIT_MESSAGE = f"the clip's index is over the limit of {MAX_INDEX_ENTRIES} entries; trim the clip"


def remove_audio_tracks(data: bytes) -> bytes:
    """Return `data` with each audio track's box replaced by padding, so that no offset changes.

    Uncompressed audio declares each of its millions of samples, so no limit would suit it.
    """
    parts: list[bytes | memoryview] = []
    track_start, position = -1, 0
    for match in _search_metadata(_TRACK_OR_AUDIO_HANDLER, data):
        if match[0] == b"trak":
            track_start = match.start() - 4
        elif track_start >= position:
            track_end = min(track_start + _read_uint32(data, track_start), len(data))
            if track_end >= match.end():
                padding = b"free".ljust(track_end - track_start - 4, b"\0")
                parts += memoryview(data)[position : track_start + 4], padding
                position = track_end
    return b"".join([*parts, memoryview(data)[position:]]) if parts else data


def check_mp4_index(data: bytes) -> None:
    """Raise UnreadableImageError if `data` declares more than `MAX_INDEX_ENTRIES`, or a compressed index."""
    sample_count, max_edit_count = 0, 1
    for match in _search_metadata(_INDEX_BOX, data):
        if match[0] == b"cmov":
            raise UnreadableImageError("the clip's header is compressed; export it again as MP4")
        entry_count = _read_uint32(data, match.start() + _COUNT_OFFSETS[match[0]])
        if match[0] == b"elst":  # Each edit may repeat every sample.
            max_edit_count = max(max_edit_count, entry_count)
        else:
            sample_count += entry_count
    if sample_count * max_edit_count > MAX_INDEX_ENTRIES:
        raise UnreadableImageError(_OVER_LIMIT_MESSAGE)


def _search_metadata(pattern: re.Pattern[bytes], data: bytes) -> Iterator[re.Match[bytes]]:
    """Yield the matches of `pattern` outside the top-level `mdat` boxes."""
    for count, match in enumerate(
        match for start, end in _list_metadata_ranges(data) for match in pattern.finditer(data, start, end)
    ):
        if count == _MAX_BOX_COUNT:
            raise UnreadableImageError(_OVER_LIMIT_MESSAGE)
        yield match


def _list_metadata_ranges(data: bytes) -> list[tuple[int, int]]:
    ranges = []
    start = position = 0
    for _ in range(_MAX_BOX_COUNT):
        size = _read_uint32(data, position) or len(data) - position
        if size == 1:  # A 64-bit size follows the type.
            size = int.from_bytes(data[position + 8 : position + 16])
        if size < _BOX_HEADER_BYTES:
            break
        end = min(position + size, len(data))
        if data[position + 4 : position + 8] == b"mdat":
            ranges.append((start, position))
            start = end
        position = end
    return [*ranges, (start, len(data))]


def _read_uint32(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 4])
