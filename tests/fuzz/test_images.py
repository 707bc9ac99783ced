import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from otoflow.images.decode import decode_image, find_field_of_view, load_frame
from otoflow.images.scrub import count_frames, scrub_image
from otoflow.ingestion.image_import import read_embedded_patient_id
from tests.fuzz.mutations import allow_user_error, mutate_bytes, repeat_with_seeds
from tests.images.test_colour import P3_PROFILE
from tests.images.test_decode import (
    GREY_IMAGE,
    RGB_IMAGE,
    create_exif,
    encode_dicom,
    encode_heic,
    encode_image,
    encode_lossless_dicom,
)

SMALL_IMAGE = RGB_IMAGE.resize((24, 16))
IMAGE_FILES = {
    "JPEG": encode_image(RGB_IMAGE, "JPEG", exif=create_exif(6), comment="a", restart_marker_blocks=2),
    "progressive JPEG": encode_image(
        RGB_IMAGE.convert("CMYK"), "JPEG", progressive=True, exif=create_exif(3)
    ),
    "PNG": encode_image(SMALL_IMAGE.convert("P"), transparency=0, exif=create_exif(8)),
    "TIFF": encode_image(
        SMALL_IMAGE, "TIFF", save_all=True, append_images=[SMALL_IMAGE], exif=create_exif(5)
    ),
    "BMP": encode_image(SMALL_IMAGE, "BMP"),
    "WebP": encode_image(SMALL_IMAGE, "WEBP", exif=create_exif(2)),
    "AVIF": encode_image(SMALL_IMAGE, "AVIF"),
    "JPEG, P3": encode_image(SMALL_IMAGE, "JPEG", icc_profile=P3_PROFILE),
    "DICOM, JPEG Lossless": encode_lossless_dicom(SMALL_IMAGE, uid.JPEGLosslessSV1),
    "DICOM, JPEG-LS": encode_lossless_dicom(SMALL_IMAGE, uid.JPEGLSLossless)[132:],
    "HEIC": encode_heic(SMALL_IMAGE),
    "DICOM": encode_dicom(SMALL_IMAGE, SpecificCharacterSet="ISO_IR 192"),
    "DICOM, RLE": encode_dicom(
        np.asarray(GREY_IMAGE, np.uint16)[:16, :16], "MONOCHROME1", 12, uid.RLELossless
    ),
    "DICOM, JPEG": encode_dicom(
        SMALL_IMAGE, syntax=uid.JPEGBaseline8Bit, PixelData=encapsulate([encode_image(SMALL_IMAGE, "JPEG")])
    ),
}


def compute_expected_pixels(data):
    """Return `decode_image`'s result, unless only `scrub_image`'s exhaustive search finds a field of view."""
    pixels = decode_image(data, 32)
    field_of_view = find_field_of_view(data, is_exhaustive=True)
    if field_of_view is None or find_field_of_view(data) is not None:
        return pixels
    with load_frame(data) as frame:
        return frame.extract_region(field_of_view).fit_square(32)


@pytest.mark.parametrize("kind", IMAGE_FILES)
@repeat_with_seeds(40, min_acceptance_rate=0.05)
def test_a_mutated_image_is_refused_or_stored_with_the_same_pixels(kind, random, acceptance):
    data = mutate_bytes(random, IMAGE_FILES[kind])
    pixels = stored = None
    with allow_user_error():
        pixels = compute_expected_pixels(data)
    with allow_user_error():
        stored, _, _ = scrub_image(data), count_frames(data), read_embedded_patient_id(data)
    if stored:
        np.testing.assert_array_equal(decode_image(stored, 32), pixels)
        acceptance.record()
