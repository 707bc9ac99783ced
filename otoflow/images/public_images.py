"""Procedural images with an otoscope's optics and roughly an ear's colours. They use no patient data."""

import colorsys

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from otoflow.images.decode import Pixels

_SIDE = 224


def generate_public_image(seed: int, size: int) -> Pixels:
    """Return the image for `seed`, shape [size, size, 3]: patches, vessels and highlights, unevenly lit."""
    rng = np.random.default_rng(seed)
    base_hsv = np.array([rng.normal(0.04, 0.05), rng.uniform(0.1, 0.7), rng.uniform(0.3, 0.9)])

    def sample_colour(spread: float) -> tuple[int, ...]:
        hue, saturation, value = base_hsv + spread * rng.normal(0, (0.04, 0.2, 0.2))
        rgb = colorsys.hsv_to_rgb(hue % 1, np.clip(saturation, 0, 1), np.clip(value, 0, 1))
        return tuple(int(255 * channel) for channel in rgb)

    image = Image.new("RGB", (_SIDE, _SIDE), sample_colour(1))
    for layer, blur in enumerate((12, 5, 2.5)):
        draw = ImageDraw.Draw(image, "RGBA")
        for _ in range(rng.integers(6 * (1 + layer))):
            draw.polygon(
                _generate_patch(rng, 0.4 / 3**layer),
                (*sample_colour(1 + 0.4 * layer), int(rng.integers(60, 256))),
            )
        if layer == 2:
            for _ in range(rng.poisson(rng.exponential(4))):
                draw.line(
                    _generate_vessel(rng),
                    (*sample_colour(2), int(rng.integers(60, 220))),
                    int(rng.integers(1, 4)),
                )
            for _ in range(rng.poisson(rng.exponential(5))):
                centre = rng.normal(0.5, 0.15, 2) * _SIDE
                radii = rng.exponential(2, 2)
                draw.ellipse([*(centre - radii), *(centre + radii)], (255, 255, 255, 220))
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.1, 1) * blur))
    lit_pixels = np.asarray(image) * _generate_illumination(rng)[..., None] + rng.uniform(0, 12)
    return np.asarray(Image.fromarray(lit_pixels.clip(0, 255).astype(np.uint8)).resize((size, size)))


def _generate_patch(rng: np.random.Generator, max_radius: float) -> list[float]:
    """Return the vertices (x, y, x, y, ...) of an irregular ellipse, with `max_radius` relative to the
    side.
    """
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    x_radius, y_radius = rng.uniform(0.3, 1, 2) * max_radius
    outline = (x_radius * np.cos(angles) + 1j * y_radius * np.sin(angles)) * rng.normal(
        1, rng.uniform(0, 0.2), 24
    )
    points = outline * np.exp(1j * rng.uniform(0, np.pi)) + complex(*rng.normal(0.5, 0.2, 2))
    return (points.view(float) * _SIDE).tolist()


def _generate_vessel(rng: np.random.Generator) -> list[float]:
    """Return the points (x, y, x, y, ...) of a random walk with drift."""
    strides = rng.normal(0, 7, 2) + rng.normal(0, 3, (rng.integers(2, 12), 2))
    return (rng.uniform(0, _SIDE, 2) + strides.cumsum(0)).ravel().tolist()


def _generate_illumination(rng: np.random.Generator) -> np.ndarray:
    """Return the illumination [_SIDE, _SIDE]: noise at five scales, masked by a round aperture."""
    log_intensity = np.zeros((_SIDE, _SIDE), np.float32)
    for grid_size in (3, 7, 16, 40, 100):
        noise = Image.fromarray(rng.standard_normal((grid_size, grid_size), np.float32)).resize(
            (_SIDE, _SIDE)
        )
        log_intensity += np.asarray(noise) * rng.exponential(0.3 / grid_size**0.7)
    y, x = np.linspace(-0.5, 0.5, _SIDE, dtype=np.float32) - rng.normal(0, 0.02, (2, 1))
    radius = np.hypot(y[:, None], x * rng.uniform(1, 1.15)) / rng.uniform(0.38, 0.62)
    aperture = ((1 - radius) / rng.uniform(0.005, 0.2)).clip(0, 1) * (1 - rng.uniform(0, 0.6) * radius**2)
    return np.exp(log_intensity) * aperture
