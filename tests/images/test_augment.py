import numpy as np
import pytest

from otoflow.config.recipe import Augmentation
from otoflow.images.augment import create_augmented_view
from otoflow.images.decode import decode_image

IMAGE_HASH = "ab" * 32
IDENTITY_AUGMENTATION = Augmentation(mirror=False, rotation_degrees=0, zoom=0, contrast=0, brightness=0)


def create_views(pixels, **overrides):
    return np.array(
        [
            create_augmented_view(pixels, IMAGE_HASH, view_index, IDENTITY_AUGMENTATION.replace(**overrides))
            for view_index in range(1, 41)
        ],
        float,
    )


@pytest.fixture
def square_pixels():
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[16:48, 16:48] = 100
    return pixels


def test_a_view_depends_only_on_seed_image_and_index(jpeg):
    pixels, settings = decode_image(jpeg, 64), Augmentation()
    first = create_augmented_view(pixels, IMAGE_HASH, 1, settings)
    assert np.array_equal(first, create_augmented_view(pixels, IMAGE_HASH, 1, settings))
    for other_arguments in (
        (IMAGE_HASH, 3, settings),
        ("cd" * 32, 1, settings),
        (IMAGE_HASH, 1, settings.replace(seed=1)),
    ):
        assert not np.array_equal(first, create_augmented_view(pixels, *other_arguments))


def test_every_other_view_is_mirrored(jpeg):
    pixels = decode_image(jpeg, 64)
    first, second = create_views(pixels, mirror=True)[:2]
    assert np.array_equal(first, pixels[:, ::-1])
    assert np.array_equal(second, pixels)


def test_zoom_goes_both_in_and_out_within_its_limit(square_pixels):
    scales = np.sqrt(create_views(square_pixels, zoom=0.2).sum((1, 2, 3)) / square_pixels.sum())
    assert 0.78 < scales.min() < 0.9
    assert 1.1 < scales.max() < 1.22


def test_rotation_moves_pixels_but_keeps_the_area(square_pixels):
    rotated = create_views(square_pixels, rotation_degrees=30)
    np.testing.assert_allclose(rotated.sum((1, 2, 3)), square_pixels.sum(), rtol=0.01)
    assert (rotated[:, 16, 16, 0] == 0).mean() > 0.5


def test_brightness_scales_and_contrast_spreads(square_pixels):
    grey = square_pixels + 50
    brightness = create_views(grey, brightness=0.2).mean((1, 2, 3)) / grey.mean()
    contrast = create_views(grey, contrast=0.2)
    for ratios in (brightness, contrast.std((1, 2, 3)) / grey.std()):
        assert 0.78 < ratios.min() < 0.9
        assert 1.1 < ratios.max() < 1.22
    np.testing.assert_allclose(contrast.mean((1, 2, 3)), grey.mean(), atol=0.6)
