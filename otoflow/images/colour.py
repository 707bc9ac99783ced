"""Embedded colour profiles: reduce them to their colorimetry, and convert pixels to sRGB."""

import io
import struct
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageCms

MAX_PROFILE_BYTES = 4 * 2**20
SRGB_TOLERANCE = 0.5
"""A profile that moves 8-bit values by at most this on average is one of the many variants of sRGB."""

_HEADER_BYTES = 128
_TAG_ENTRY = struct.Struct(">4sII")
_PRIMARY_TAGS = (b"rXYZ", b"gXYZ", b"bXYZ")
_COLORIMETRIC_TAGS = frozenset(
    {*_PRIMARY_TAGS, b"rTRC", b"gTRC", b"bTRC", b"kTRC", b"wtpt", b"chad", b"A2B0", b"A2B1", b"A2B2"}
)
_PILLOW_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_PRIMARIES_BY_CODE_POINT = {
    # ITU-T H.273 ColourPrimaries: XYZ of red, green and blue, adapted to D50.
    9: ((0.67348, 0.27904, -0.00193), (0.16566, 0.67534, 0.02998), (0.12505, 0.04562, 0.79684)),  # BT.2020
    12: ((0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407)),  # P3
}


@dataclass(frozen=True)
class ColourProfile:
    """A colour space other than sRGB."""

    mode: str
    """The Pillow mode of the pixels that it describes."""
    icc_bytes: bytes
    """The profile without its descriptions, dates and device identifiers."""
    transform: ImageCms.ImageCmsTransform

    def convert_to_srgb(self, image: Image.Image) -> Image.Image:
        return self.transform.apply(image)


@lru_cache(8)
def parse_profile(icc_bytes: bytes) -> ColourProfile | None:
    """Return the profile in `icc_bytes`, or None if it is sRGB, or invalid (viewers ignore those too)."""
    try:
        mode = _PILLOW_MODES[icc_bytes[16:20]]
        anonymous_bytes = _serialize_profile(icc_bytes, _read_colorimetric_tags(icc_bytes))
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(anonymous_bytes))
        transform = ImageCms.buildTransform(source_profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except KeyError, OSError, struct.error, ImageCms.PyCMSError:
        return None
    profile = ColourProfile(mode, anonymous_bytes, transform)
    return None if mode != "CMYK" and _is_srgb(profile) else profile


def get_code_point_profile(colour_primaries: int) -> ColourProfile | None:
    """Return the profile for a wide-gamut H.273 code point, with the sRGB transfer function."""
    if colour_primaries not in _PRIMARIES_BY_CODE_POINT:
        return None
    return parse_profile(_build_matrix_profile(colour_primaries))


@cache
def _build_matrix_profile(colour_primaries: int) -> bytes:
    srgb_bytes = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    tags = _read_colorimetric_tags(srgb_bytes)
    for signature, primary in zip(_PRIMARY_TAGS, _PRIMARIES_BY_CODE_POINT[colour_primaries], strict=True):
        tags[signature] = struct.pack(">4s4x3i", b"XYZ ", *(round(value * 65536) for value in primary))
    return _serialize_profile(srgb_bytes, tags)


def _is_srgb(profile: ColourProfile) -> bool:
    levels = np.arange(0, 256, 51, dtype=np.uint8)
    colour_grid = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    test_image = Image.fromarray(colour_grid).convert(profile.mode)
    converted = np.asarray(profile.convert_to_srgb(test_image), np.float32)
    # The mean, because the rounding of a variant's primaries is amplified in the darkest channel.
    return bool(np.abs(converted - np.asarray(test_image.convert("RGB"))).mean() <= SRGB_TOLERANCE)


def _read_colorimetric_tags(icc_bytes: bytes) -> dict[bytes, bytes]:
    (tag_count,) = struct.unpack_from(">I", icc_bytes, _HEADER_BYTES)
    table = icc_bytes[_HEADER_BYTES + 4 :][: tag_count * _TAG_ENTRY.size]
    extents = {signature: (offset, length) for signature, offset, length in _TAG_ENTRY.iter_unpack(table)}
    return {
        signature: icc_bytes[offset : offset + length]
        for signature, (offset, length) in sorted(extents.items())
        if signature in _COLORIMETRIC_TAGS
    }


def _serialize_profile(header: bytes, tags: dict[bytes, bytes]) -> bytes:
    """Return an ICC profile of `tags`.

    Only the version, class, colour spaces, file signature and illuminant are copied from `header`.
    """
    data_offset = _HEADER_BYTES + 4 + len(tags) * _TAG_ENTRY.size
    offsets: dict[bytes, int] = {}
    table = tag_data = b""
    for signature, value in tags.items():
        if value not in offsets:
            offsets[value] = data_offset + len(tag_data)
            tag_data += value + bytes(-len(value) % 4)
        table += _TAG_ENTRY.pack(signature, offsets[value], len(value))
    total_bytes = data_offset + len(tag_data)
    fields = (total_bytes, header[8:24], header[36:40], header[68:80], len(tags))
    return struct.pack(">I4x16s12x4s28x12s48xI", *fields) + table + tag_data
