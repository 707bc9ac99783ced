"""Generated endoscopy that shows no ear: wet folds of mucosa around dark gaps, as in a nose or a throat."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageFilter

from otoflow.array_types import Floats
from otoflow.images.decode import Pixels

_SIDE = 160
_Y, _X = np.mgrid[-1 : 1 : _SIDE * 1j, -1 : 1 : _SIDE * 1j].astype(np.float32)


def generate_mucosa_images(count: int, size: int) -> Iterator[Pixels]:
    """Yield the same images on every call, each [size, size, 3]."""
    for index in range(count):
        rng = np.random.default_rng([index, 1])
        image = Image.fromarray(_render_surface(rng, _generate_heights(rng)))
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 0.9)))
        yield np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))


def _generate_heights(rng: np.random.Generator) -> Floats:
    """Return the height towards the lens, about 0 to 1, of overlapping ellipsoids."""
    x, y = _X + 0.1 * _generate_noise(rng, 4), _Y + 0.1 * _generate_noise(rng, 4)
    is_nose = rng.random() < 0.5  # A nose has a few upright folds, and a throat many symmetric ones.
    direction, angle_stddev, fold_size, fold_count = (
        (np.pi / 2, 0.25, 1.0, 7) if is_nose else (0.0, 0.6, 0.5, 24)
    )
    heights: Floats = 0.15 + 0.08 * _generate_noise(rng, 6)
    for _ in range(fold_count):
        angle, (centre_x, centre_y) = rng.normal(direction, angle_stddev), rng.uniform(-0.85, 0.85, 2)
        major_coordinate = ((x - centre_x) * np.cos(angle) + (y - centre_y) * np.sin(angle)) / rng.uniform(
            0.4, 1.4
        )
        minor_coordinate = ((y - centre_y) * np.cos(angle) - (x - centre_x) * np.sin(angle)) / rng.uniform(
            0.12, 0.5
        )
        bulge = np.sqrt(np.maximum(1 - (major_coordinate**2 + minor_coordinate**2) / fold_size**2, 0))
        peak_height = rng.uniform(0.3, 0.7) + 0.35 * np.hypot(centre_x, centre_y)
        heights = np.maximum(heights, (bulge > 0) * peak_height * (0.55 + 0.45 * bulge))
        if not is_nose:
            heights = np.maximum(heights, 0.9 * heights[:, ::-1])
    return heights if is_nose else heights + 0.3 * (x**2 + y**2).clip(0, 1) + 0.15


def _render_surface(rng: np.random.Generator, heights: Floats) -> Pixels:
    """Light `heights` from the lens, and view them through a round aperture."""
    texture = sum(_generate_noise(rng, side) / side for side in (12, 30, 70)) * rng.uniform(0.02, 0.25)
    gradient_magnitude = np.hypot(*np.gradient(heights + texture)) * _SIDE / 2
    light = (
        (heights / heights.max()) ** rng.uniform(1, 2.2) / (1 + 0.1 * gradient_magnitude) * (1 + 5 * texture)
    )
    green = rng.uniform(0.45, 0.8) + 0.04 * _generate_noise(rng, 7)
    colour = np.dstack([np.ones_like(green), green, green * rng.uniform(0.88, 1.12)])
    highlights = (gradient_magnitude < 0.5) & (
        _generate_noise(rng, 80) + _generate_noise(rng, 6) > rng.uniform(1.8, 3)
    )
    pixels = light[..., None] * colour ** (1.4 - 0.6 * light[..., None]) * rng.uniform(0.8, 1.5)
    aperture = ((rng.uniform(0.85, 1.1) - np.hypot(_X, _Y)) / 0.03).clip(0, 1)
    return (255 * (pixels + 0.5 * highlights[..., None]).clip(0, 1) * aperture[..., None]).astype(np.uint8)


def _generate_noise(rng: np.random.Generator, side: int) -> Floats:
    """Return smooth noise [_SIDE, _SIDE] of about unit variance, with `side` cells a side."""
    cells = Image.fromarray(rng.normal(size=(side, side)).astype(np.float32))
    return np.asarray(cells.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC))
