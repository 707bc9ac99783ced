import io

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from otoflow.images.colour import get_code_point_profile, parse_profile
from otoflow.images.decode import decode_image
from otoflow.images.limits import UnreadableImageError
from otoflow.images.scrub import has_corrections, scrub_image, scrub_without_corrections
from tests.images.test_decode import (
    GREY_IMAGE,
    RGB_IMAGE,
    SECRET,
    compute_difference,
    encode_dicom,
    encode_heic,
    encode_image,
)

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
P3_PROFILE = get_code_point_profile(12).icc_bytes + SECRET.encode()


def convert_to_p3(image):
    """Return `image` converted by the published linear matrix, independently of any ICC profile."""
    encoded = np.asarray(image) / 255
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    p3 = linear @ np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]).T
    encoded = np.where(p3 <= 0.0031308, 12.92 * p3, 1.055 * p3 ** (1 / 2.4) - 0.055)
    return Image.fromarray(np.rint(255 * encoded).astype(np.uint8))


def save_with_code_points(image, colour_primaries, transfer_function):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([colour_primaries, transfer_function, 0, 1]))
    return encode_image(image, pnginfo=chunks)


P3_IMAGE = convert_to_p3(RGB_IMAGE)
P3_FILES = {
    "JPEG": lambda: encode_image(P3_IMAGE, "JPEG", quality=98, subsampling=0, icc_profile=P3_PROFILE),
    "PNG": lambda: encode_image(P3_IMAGE, icc_profile=P3_PROFILE),
    "PNG with alpha": lambda: encode_image(P3_IMAGE.convert("RGBA"), icc_profile=P3_PROFILE),
    "PNG code points": lambda: save_with_code_points(P3_IMAGE, 12, 13),
    "TIFF": lambda: encode_image(P3_IMAGE, "TIFF", icc_profile=P3_PROFILE),
    "WebP": lambda: encode_image(P3_IMAGE, "WEBP", lossless=True, icc_profile=P3_PROFILE),
    "AVIF": lambda: encode_image(P3_IMAGE, "AVIF", quality=100, subsampling="4:4:4", icc_profile=P3_PROFILE),
    "HEIC": lambda: encode_heic(P3_IMAGE, icc_profile=P3_PROFILE),
    "HEIC code points": lambda: encode_heic(P3_IMAGE, color_primaries=12, transfer_characteristics=13),
    "DICOM": lambda: encode_dicom(P3_IMAGE, ICCProfile=P3_PROFILE),
}


@pytest.mark.parametrize("variant", P3_FILES)
def test_display_p3_is_converted_to_srgb_and_stored_without_descriptions(variant):
    data = P3_FILES[variant]()
    stored = scrub_image(data)
    assert compute_difference(data, encode_image(RGB_IMAGE)) < 1.5
    assert compute_difference(scrub_without_corrections(data), encode_image(RGB_IMAGE)) > 4
    assert np.array_equal(decode_image(stored, 64), decode_image(data, 64))
    assert has_corrections(stored) and scrub_image(stored) == stored
    assert SECRET.encode() not in Image.open(io.BytesIO(stored)).info["icc_profile"]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("icc_bytes", [SRGB_PROFILE, b"not a profile", P3_PROFILE[:200]], ids=len)
def test_an_srgb_or_invalid_profile_changes_neither_pixels_nor_stored_copy(image_format, icc_bytes):
    data, expected = (
        encode_image(RGB_IMAGE, image_format, icc_profile=icc_bytes),
        encode_image(RGB_IMAGE, image_format),
    )
    assert compute_difference(data, expected) == 0
    assert scrub_image(data) == scrub_image(expected)


def test_an_rgb_profile_on_grey_pixels_is_ignored():
    assert compute_difference(encode_image(GREY_IMAGE, icc_profile=P3_PROFILE), encode_image(GREY_IMAGE)) == 0


def test_the_stored_profile_has_no_description_or_date():
    profile_with_description = (
        SRGB_PROFILE.replace(b"rXYZ", b"tmp ").replace(b"gXYZ", b"rXYZ").replace(b"tmp ", b"gXYZ")
    )
    stored = ImageCms.ImageCmsProfile(io.BytesIO(parse_profile(profile_with_description).icc_bytes))
    assert stored.profile.profile_description is None
    assert parse_profile(profile_with_description).icc_bytes[24:36] == bytes(12)


def test_hdr_pixels_are_refused():
    with pytest.raises(UnreadableImageError, match="export the image as SDR"):
        decode_image(save_with_code_points(RGB_IMAGE, 9, 16), 64)
