"""De-identification of an image for storage: the same pixels, without names, dates or locations."""

import io
import re
from itertools import islice

from PIL import ExifTags, Image, ImageSequence, PngImagePlugin

from otoflow.images import webp
from otoflow.images.decode import (
    EXTRACTED_KEY,
    DecodedFrame,
    check_decoding,
    find_field_of_view,
    is_dicom,
    is_jpeg,
    load_frame,
    open_image,
    read_profile,
)
from otoflow.images.limits import MAX_BYTES, UnreadableImageError

_MARKER_PATTERN = re.compile(
    rb"\xff[\xc0-\xcf\xd9-\xfe]"
)  # Neither a stuffed byte, nor a restart, nor padding.
_END_MARKER, _JFIF_MARKER, _ADOBE_MARKER = 0xD9, 0xE0, 0xEE
_ICC_MARKER, _ICC_CHUNK_BYTES = 0xE2, 65000
_MAX_COUNTED_FRAMES = 1000


def scrub_image(data: bytes) -> bytes:
    """Return a file without metadata that decodes to the same field of view as `data`.

    It holds only the field of view if the frame shows anything else, such as burnt-in text.

    Raises:
        UnreadableImageError: If `data` cannot be decoded.
    """
    # Decodes the whole file, and so finds any damage.
    field_of_view = find_field_of_view(data, is_exhaustive=True)
    if field_of_view is None and is_jpeg(data):
        with check_decoding(data):
            image = open_image(data)
            profile = read_profile(image, data)
            return _scrub_jpeg(data, _get_orientation(image), profile.icc_bytes if profile else b"")
    with load_frame(data) as frame:
        return _encode_png(frame.extract_region(field_of_view))


def scrub_frame(frame: DecodedFrame) -> bytes:
    """Return the copy to store of a clip's full-scale `frame`, as `scrub_image` does for a still."""
    return _encode_png(frame.extract_region(frame.locate_field_of_view(is_exhaustive=True)))


def has_corrections(scrubbed: bytes) -> bool:
    """Return whether `scrubbed`, from `scrub_image`, differs from `scrub_without_corrections`'s result."""
    return bool(open_image(scrubbed).info.keys() & {EXTRACTED_KEY, "icc_profile"})


def scrub_without_corrections(data: bytes) -> bytes:
    """Return the copy that releases up to 0.2.0 stored: the whole frame, with no colour profile.

    Splits, erasure and the privacy ledger know an image from those releases by the hash of this copy.
    """
    if is_jpeg(data):
        with check_decoding(data):
            return _scrub_jpeg(data, _get_orientation(open_image(data)), b"")
    with load_frame(data, apply_profile=False) as frame:
        return _encode_png(frame, max_bytes=None)


def count_frames(data: bytes) -> int:
    """Return the number of pages or frames in `data`, without thumbnails. No pixel is decoded."""
    if is_jpeg(data):
        return 1
    with check_decoding(data):
        if is_dicom(data):
            from otoflow.images import dicom

            return dicom.get_frame_count(dicom.read_image_dataset(data))
        if webp.is_webp(data):
            return webp.count_frames(data)
        image = open_image(data)
        if image.format != "TIFF":
            return getattr(image, "n_frames", 1)
        pages = islice(ImageSequence.Iterator(image), _MAX_COUNTED_FRAMES)
        return max(1, sum(not page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1 for page in pages))


def _get_orientation(image: Image.Image) -> object:
    return image.getexif().get(ExifTags.Base.Orientation)


def _encode_png(frame: DecodedFrame, max_bytes: int | None = MAX_BYTES) -> bytes:
    text_chunks = PngImagePlugin.PngInfo()
    if frame.is_extracted:
        text_chunks.add_text(EXTRACTED_KEY, "true")
    icc_bytes = frame.profile.icc_bytes if frame.profile else None
    file = io.BytesIO()
    image = frame.image.copy()
    image.info.clear()
    image.save(file, "PNG", compress_level=1, icc_profile=icc_bytes, pnginfo=text_chunks)
    if max_bytes and file.tell() > max_bytes:
        raise UnreadableImageError(
            f"its lossless copy is over the limit of {max_bytes // 2**20} MiB; reduce it, or save it as JPEG"
        )
    return file.getvalue()


def _scrub_jpeg(data: bytes, orientation: object, icc_bytes: bytes) -> bytes:
    """Return the JPEG with its compressed data unchanged, and only the segments that decoding needs."""
    output_parts = [data[:2]]
    if isinstance(orientation, int) and 2 <= orientation <= 8:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        output_parts.append(_encode_segment(0xE1, exif.tobytes()))
    icc_offsets = range(0, len(icc_bytes), _ICC_CHUNK_BYTES)
    for sequence_number, offset in enumerate(icc_offsets, start=1):
        chunk_header = b"ICC_PROFILE\0" + bytes([sequence_number, len(icc_offsets)])
        output_parts.append(
            _encode_segment(_ICC_MARKER, chunk_header + icc_bytes[offset : offset + _ICC_CHUNK_BYTES])
        )
    position = 2
    in_scan = False
    while match := _MARKER_PATTERN.search(data, position):
        start, marker = match.start(), match[0][1]
        if in_scan:
            output_parts.append(data[position:start])
        if marker == _END_MARKER:
            break
        position = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        body = data[start + 4 : position]
        in_scan = marker == 0xDA
        if marker < _JFIF_MARKER:
            output_parts.append(data[start:position])
        elif marker == _JFIF_MARKER and body.startswith(b"JFIF\0"):  # These two name the colour space.
            output_parts.append(_encode_segment(marker, b"JFIF\0\1\1\0\0\1\0\1\0\0"))
        elif marker == _ADOBE_MARKER and body.startswith(b"Adobe"):
            output_parts.append(_encode_segment(marker, body[:12]))
    else:
        output_parts.append(data[position:])
    return b"".join(output_parts) + b"\xff\xd9"


def _encode_segment(marker: int, body: bytes) -> bytes:
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body
