"""Recognises video containers by their leading bytes, without importing PyAV."""

_STILL_IMAGE_BRANDS = {b"avif", b"avis", b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1"}
_QUICKTIME_ATOMS = (b"moov", b"mdat", b"wide", b"free", b"skip")
"""The first atom of a QuickTime file that has no `ftyp`."""
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_TRANSPORT_PACKET_BYTES = 188


def find_demuxer(data: bytes) -> str | None:
    """Return FFmpeg's demuxer for an MP4, MOV or WebM file, or None for any other `data`."""
    if data.startswith(_MATROSKA_MAGIC):
        return "matroska"
    if data[4:8] == b"ftyp":
        brands = {data[start : start + 4] for start in range(8, min(int.from_bytes(data[:4]), 256), 4)}
        return "mov" if brands.isdisjoint(_STILL_IMAGE_BRANDS) else None
    return "mov" if data[4:8] in _QUICKTIME_ATOMS else None


def find_dicom_demuxer(stream: bytes, codec_name: str) -> str:
    """Return the demuxer for a DICOM file's video: MP4, an MPEG transport stream, or the bare codec's."""
    if stream[: 3 * _TRANSPORT_PACKET_BYTES : _TRANSPORT_PACKET_BYTES] == b"GGG":  # The sync byte is 0x47.
        return "mpegts"
    return find_demuxer(stream) or codec_name


def is_truncated_matroska(data: bytes) -> bool:
    """Return whether a WebM file is shorter than it declares. FFmpeg reads such a file without an error."""
    segment_start = data.find(_MATROSKA_SEGMENT_ID, 0, 256)
    if not data.startswith(_MATROSKA_MAGIC) or segment_start < 0:
        return False
    size_start = segment_start + len(_MATROSKA_SEGMENT_ID)
    size_length = 9 - int.from_bytes(data[size_start : size_start + 1]).bit_length()
    unknown_size = 2 ** (7 * size_length) - 1  # A live recording has all its size bits set.
    size = int.from_bytes(data[size_start : size_start + size_length]) & unknown_size
    return size != unknown_size and size_start + size_length + size > len(data)
