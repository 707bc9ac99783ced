"""Generated out-of-distribution images, which sample a network's response to inputs that are not ears.

Overlapping shapes of every size have the statistics of photographs (the "dead leaves" model). Half are
masked by a round aperture, so that a dark surround does not count as evidence of an otoscope.
"""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from otoflow.images.decode import Pixels

_SIDE = 256


def generate_ood_images(count: int, size: int) -> Iterator[Pixels]:
    """Yield the same `count` images on every call, each [size, size, 3]."""
    radius = np.hypot(*np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j])[..., None]
    for index in range(count):
        rng = np.random.default_rng(index)
        image = _generate_landscape(rng).filter(ImageFilter.GaussianBlur(rng.uniform(0, 1)))
        pixels = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
        if index % 2:
            aperture = (rng.uniform(0.85, 1.02) - radius) / rng.choice([0.01, 0.01, 0.1])
            pixels = (pixels * aperture.clip(0, 1)).astype(np.uint8)
        yield pixels


def _generate_landscape(rng: np.random.Generator) -> Image.Image:
    """Return a landscape: smooth noise above a random horizon, and rough noise and shapes below it."""
    palette = rng.uniform(0, 255, (4, 1)) + rng.normal(0, rng.choice([3, 20, 40, 70]), (4, 3))
    sky = _generate_fractal_noise(rng, palette[:2], roughness=rng.uniform(0.2, 0.6))
    ground = _generate_fractal_noise(rng, palette[1:], roughness=rng.uniform(0.5, 1))
    _scatter_shapes(rng, ground, palette, count=int(rng.choice([0, 6, 40, 400])))
    horizon = rng.uniform(-0.6, 0.9) * _SIDE + np.cumsum(rng.normal(0, rng.uniform(0, 3), _SIDE))
    return Image.composite(ground, sky, Image.fromarray(np.arange(_SIDE)[:, None] > horizon))


def _generate_fractal_noise(rng: np.random.Generator, palette: np.ndarray, roughness: float) -> Image.Image:
    """Return fractal noise coloured by `palette`. Each octave has `roughness` times the previous
    amplitude.
    """
    noise = np.zeros((_SIDE, _SIDE))
    stretch = rng.choice([1, 1, 4])
    for octave in range(1, 8):
        octave_noise = rng.normal(size=(2**octave, max(1, 2**octave // stretch))).astype(np.float32)
        noise += roughness**octave * np.asarray(Image.fromarray(octave_noise).resize((_SIDE, _SIDE)))
    stops = np.linspace(noise.min(), noise.max(), len(palette))
    channels = [np.interp(noise, stops, channel) for channel in palette.T]
    return Image.fromarray(np.dstack(channels).clip(0, 255).astype(np.uint8))


def _scatter_shapes(rng: np.random.Generator, image: Image.Image, palette: np.ndarray, count: int) -> None:
    draw = ImageDraw.Draw(image)
    shape_kind = rng.integers(5)
    for radius in np.sort(rng.uniform(0.01, 0.3, count) ** -1)[::-1].clip(0, 70):
        colour = tuple(int(value) for value in (rng.choice(palette) + rng.normal(0, 30)).clip(0, 255))
        centre = rng.uniform(0, _SIDE, 2)
        half_size = radius * rng.uniform(0.4, 1.5, 2) * (1 + 20 / count)
        box = [*(centre - half_size), *(centre + half_size)]
        corners = (centre + rng.normal(0, 2 * half_size, (3, 2))).ravel().tolist()
        match shape_kind if shape_kind < 4 else rng.integers(4):
            case 0:
                draw.ellipse(box, colour)
            case 1:
                draw.rectangle(box, colour)
            case 2:
                draw.polygon(corners, colour)
            case _:
                draw.line(corners, colour, int(rng.integers(1, 4)))
