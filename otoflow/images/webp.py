"""A WebP file's size and frame count. Pillow allocates the whole canvas before it reports either."""

import struct

_FIRST_CHUNK_OFFSET = 12


def is_webp(data: bytes) -> bool:
    return data.startswith(b"RIFF") and data.startswith(b"WEBP", 8)


def read_size(data: bytes) -> tuple[int, int]:
    """Return the canvas's width and height, from the first chunk as RFC 9649 lays it out."""
    chunk_type, payload = data[12:16], data[20:30]
    if chunk_type == b"VP8X":
        return int.from_bytes(payload[4:7], "little") + 1, int.from_bytes(payload[7:10], "little") + 1
    if chunk_type == b"VP8L":
        (bits,) = struct.unpack_from("<I", payload, 1)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", payload, 6)
    return width & 0x3FFF, height & 0x3FFF


def count_frames(data: bytes, max_chunks: int = 1000) -> int:
    """Return the number of animation frames in the first `max_chunks` chunks, and at least 1."""
    offset, frame_count = _FIRST_CHUNK_OFFSET, 0
    for _ in range(max_chunks):
        if offset + 8 > len(data):
            break
        chunk_type, payload_bytes = struct.unpack_from("<4sI", data, offset)
        frame_count += chunk_type == b"ANMF"
        offset += 8 + payload_bytes + payload_bytes % 2
    return max(frame_count, 1)
