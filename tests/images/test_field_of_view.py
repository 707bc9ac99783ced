import io
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from otoflow.data.synthetic import CAMERAS, render_ear_image
from otoflow.images import decode
from otoflow.images.decode import decode_image, find_field_of_view
from otoflow.images.scrub import has_corrections, scrub_image, scrub_without_corrections
from tests.images.test_decode import RGB_IMAGE, create_exif, encode_image

EAR_IMAGE = Image.open(
    io.BytesIO(render_ear_image(["tympanic_perforation"], 1, camera=CAMERAS["east"]))
).convert("RGB")
TEXT_COLOUR = (0, 255, 0)


def paste_into_frame(image, frame_size, position, colour="black"):
    frame = Image.new("RGB", frame_size, colour)
    frame.paste(image, position)
    return frame


def burn_in_text(frame, position=(4, 4), font_size=14):
    labelled = frame.copy()
    ImageDraw.Draw(labelled).text(position, "A-17", TEXT_COLOUR, font_size=font_size)
    return labelled


def count_text_pixels(data):
    red, green, _ = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"), int).transpose(2, 0, 1)
    return np.count_nonzero(green - red > 60)


def compute_difference(data, image):
    return np.abs(decode_image(data, 64).astype(int) - decode_image(encode_image(image), 64)).mean()


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(360, 900), st.integers(360, 900), st.floats(0, 1), st.floats(0, 1))
def test_a_small_disc_anywhere_in_the_frame_gives_the_pixels_of_a_full_one(width, height, x, y):
    position = (round(x * (width - EAR_IMAGE.width)), round(y * (height - EAR_IMAGE.height)))
    assert (
        compute_difference(
            encode_image(paste_into_frame(EAR_IMAGE, (width, height), position), "JPEG"), EAR_IMAGE
        )
        < 6
    )


def test_a_full_height_disc_beside_the_central_square_is_located():
    assert compute_difference(encode_image(paste_into_frame(EAR_IMAGE, (600, 256), (330, 0))), EAR_IMAGE) < 6


def test_a_disc_on_a_noisy_uneven_surround_is_located():
    surround = np.linspace(5, 25, 800)[:, None] + np.random.default_rng(0).normal(0, 4, (600, 800, 1))
    pixels = np.maximum(np.asarray(paste_into_frame(EAR_IMAGE, (800, 600), (500, 40))), surround).astype(
        np.uint8
    )
    field_of_view = find_field_of_view(encode_image(Image.fromarray(pixels)))
    np.testing.assert_allclose(
        np.multiply(field_of_view.crop_box, [800, 600] * 2), [500, 40, 756, 296], atol=8
    )


def test_a_disc_in_an_inset_on_a_white_page_is_located():
    inset = paste_into_frame(EAR_IMAGE, (480, 400), (200, 30))
    assert (
        compute_difference(encode_image(paste_into_frame(inset, (900, 700), (50, 80), "white")), EAR_IMAGE)
        < 6
    )


def test_a_disc_that_its_sensor_clipped_is_cropped_as_on_that_sensor():
    clipped = EAR_IMAGE.crop((0, 24, 256, 232))
    assert compute_difference(encode_image(paste_into_frame(clipped, (800, 600), (500, 40))), clipped) < 6


def test_a_dark_part_of_the_ear_does_not_shift_the_disc():
    shadowed = EAR_IMAGE.copy()
    ImageDraw.Draw(shadowed).ellipse((-70, 20, 70, 170), "black")
    field_of_view = find_field_of_view(encode_image(paste_into_frame(shadowed, (800, 600), (500, 40))))
    np.testing.assert_allclose(
        np.multiply(field_of_view.crop_box, [800, 600] * 2), [500, 40, 756, 296], atol=6
    )


@pytest.mark.parametrize("camera", CAMERAS)
def test_an_image_that_fills_its_frame_is_neither_cropped_nor_stored_differently(camera):
    data = render_ear_image(["earwax_plug"], 2, camera=CAMERAS[camera])
    expected = ImageOps.fit(Image.open(io.BytesIO(data)), (224, 224), Image.Resampling.BILINEAR)
    assert np.array_equal(decode_image(data, 224), expected)
    assert scrub_image(data) == scrub_without_corrections(data)
    assert not has_corrections(scrub_image(data))


@pytest.mark.parametrize(("side", "factor"), [(380, 2), (500, 2), (720, 4)])
def test_an_ordinary_jpeg_is_decoded_once_at_the_default_size(side, factor, monkeypatch):
    data = encode_image(EAR_IMAGE.resize((side, side)), "JPEG")
    reduced = Image.open(io.BytesIO(data))
    reduced.draft("RGB", (side // factor, side // factor))
    monkeypatch.setattr(decode, "open_image", open_image := Mock(wraps=decode.open_image))
    assert np.array_equal(
        decode_image(data, 160), ImageOps.fit(reduced, (160, 160), Image.Resampling.BILINEAR)
    )
    assert open_image.call_count == 1


@pytest.mark.parametrize("font_size", [14, 22, 36])
def test_text_is_removed_from_a_jpeg_that_is_first_decoded_at_half_the_analysis_scale(font_size):
    data = encode_image(burn_in_text(EAR_IMAGE.resize((720, 720)), font_size=font_size), "JPEG")
    assert np.array_equal(decode_image(data, 160), decode_image(scrub_image(data), 160))


@pytest.mark.parametrize(
    "image",
    [
        Image.new("RGB", (300, 200)),
        RGB_IMAGE,
        paste_into_frame(EAR_IMAGE.resize((12, 12)), (400, 400), (50, 50)),
    ],
    ids=["blank", "no surround", "a glint"],
)
def test_a_frame_without_a_field_of_view_is_not_cropped(image):
    assert find_field_of_view(encode_image(image)) is None


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    "frame",
    [
        burn_in_text(EAR_IMAGE),
        burn_in_text(paste_into_frame(EAR_IMAGE, (456, 256), (100, 0))),
        burn_in_text(paste_into_frame(EAR_IMAGE, (900, 640), (500, 90)), font_size=120),
        burn_in_text(paste_into_frame(EAR_IMAGE, (900, 640), (500, 90)), position=(502, 92)),
    ],
    ids=["corner", "margin", "large type", "corner of a small disc"],
)
def test_burnt_in_text_is_not_stored_and_the_stored_copy_decodes_alike(frame, image_format):
    data = encode_image(frame, image_format)
    stored = scrub_image(data)
    assert count_text_pixels(scrub_without_corrections(data)) > 20
    assert count_text_pixels(stored) == 0
    assert compute_difference(stored, EAR_IMAGE) < 6
    assert has_corrections(stored) and scrub_image(stored) == stored
    for size in (32, 128, 224, 384):
        assert np.array_equal(decode_image(stored, size), decode_image(data, size))


@pytest.mark.parametrize("bar_colour", ["white", (20, 40, 120), (60, 60, 60)])
@pytest.mark.parametrize("has_status_bar", [False, True])
def test_a_title_bar_that_touches_the_disc_is_not_stored(bar_colour, has_status_bar):
    frame = paste_into_frame(EAR_IMAGE, (456, 290), (100, 18))
    frame.paste(bar_colour, (0, 0, 456, 22))
    if has_status_bar:
        frame.paste(bar_colour, (0, 276, 456, 290))
    data = encode_image(burn_in_text(burn_in_text(frame), position=(210, 6)))
    assert count_text_pixels(data) > 20
    assert count_text_pixels(scrub_image(data)) == 0
    assert find_field_of_view(data, is_exhaustive=True).aperture_box


@pytest.mark.parametrize("diameter", [560, 600])
def test_text_beside_a_disc_larger_than_the_frame_is_not_stored(diameter):
    offset = (500 - diameter) // 2
    frame = paste_into_frame(EAR_IMAGE.resize((diameter, diameter)), (500, 500), (offset, offset))
    data = encode_image(burn_in_text(frame, position=(2, 0), font_size=10))
    assert count_text_pixels(data) > 20
    assert count_text_pixels(scrub_image(data)) == 0
    assert find_field_of_view(encode_image(frame), is_exhaustive=True) is None


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(2, 30), st.integers(0, 20))
def test_small_text_between_the_points_of_the_sparse_sample_is_not_stored(x, y):
    data = encode_image(burn_in_text(EAR_IMAGE.resize((440, 440)), position=(x, y), font_size=9))
    assert count_text_pixels(data) > 10
    assert count_text_pixels(scrub_image(data)) == 0


def test_a_rectangular_inset_is_cropped_without_a_dark_line():
    inset = Image.new("RGB", (301, 263), (200, 120, 100))
    assert compute_difference(encode_image(paste_into_frame(inset, (1200, 900), (403, 207))), inset) == 0


def test_a_rotated_photograph_is_cropped_upright():
    rotated = paste_into_frame(EAR_IMAGE, (900, 640), (500, 90)).transpose(Image.Transpose.ROTATE_90)
    assert compute_difference(encode_image(rotated, "JPEG", exif=create_exif(6)), EAR_IMAGE) < 6


def test_no_real_image_that_fills_its_frame_is_cropped(assets):
    paths = sorted((assets / "data").rglob("*.jpg"))[::5]
    assert paths
    assert [path for path in paths if find_field_of_view(path.read_bytes())] == []
