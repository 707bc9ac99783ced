"""Image quality statistics computed from the pixels alone, independently of any network."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from otoflow.images.decode import Pixels

Plane = NDArray[np.floating]

_MARGIN = 3 / 16
"""Cropped from each side, to exclude the aperture's rim, which is sharp even in a blurred image."""
_SIDE = 80


@dataclass(frozen=True)
class ImageQuality:
    """Statistics of the centre of an image. Ratios are natural logarithms, and fractions run from 0 to 1."""

    brightness: float
    contrast: float
    """The mean and standard deviation of the grey level, out of 255."""
    redness: float
    blueness: float
    """The ratio of red, and of blue, to green."""
    sharpness: float
    """The ratio of the finest detail to detail four times its size. It falls with the slightest blur."""
    focus: float
    """Like sharpness, but at scales above sensor noise and JPEG blocks, so that it detects heavy blur."""
    clutter: float
    """The ratio of small structures to large ones."""
    squareness: float
    """How strongly edges align with two perpendicular directions, as in horizons, buildings and print."""
    warm_fraction: float
    cold_fraction: float
    saturated_fraction: float
    uniform_fraction: float
    """The fractions of pixels that are flesh-coloured, green or blue, saturated, and locally uniform."""
    corner_brightness: float
    """The brightness of the image's corners relative to its centre. A speculum keeps them dark."""


def measure_quality(pixels: Pixels) -> ImageQuality:
    """Return the quality statistics of the square RGB image `pixels`."""
    size = len(pixels)
    margin = round(size * _MARGIN)
    corner_size = size // 11
    centre_crop = Image.fromarray(pixels[margin:-margin, margin:-margin]).resize(
        (_SIDE, _SIDE), Image.Resampling.BILINEAR if size >= 128 else Image.Resampling.LANCZOS
    )
    colours = np.ascontiguousarray(np.asarray(centre_crop).transpose(2, 0, 1), np.float32)
    red, green, blue = colours
    grey = (red + green + blue) / 3
    mean_red, mean_green, mean_blue = (colours.reshape(3, -1).sum(1) / grey.size).tolist()
    brightness = (mean_red + mean_green + mean_blue) / 3

    fine, small, medium, large = _measure_detail_by_octave(grey)
    x_gradient = grey[1:-1, 2:] - grey[1:-1, :-2]
    y_gradient = grey[2:, 1:-1] - grey[:-2, 1:-1]
    gradient_magnitude = np.sqrt(x_gradient * x_gradient + y_gradient * y_gradient) + 1e-3
    offset_grey = grey + 20
    corner_slices = (slice(corner_size), slice(-corner_size, None))
    min_green_blue = np.minimum(green, blue)
    max_green_blue = np.maximum(green, blue)
    max_channel = np.maximum(red, max_green_blue)
    corner_sum = sum(int(pixels[rows, columns].sum()) for rows in corner_slices for columns in corner_slices)
    return ImageQuality(
        brightness=brightness,
        contrast=_compute_root_mean_square(grey - brightness),
        redness=math.log((mean_red + 5) / (mean_green + 5)),
        blueness=math.log((mean_blue + 5) / (mean_green + 5)),
        sharpness=fine - medium,
        focus=small - medium + 0.1 * fine,
        clutter=small - large,
        squareness=_measure_squareness(x_gradient, y_gradient, gradient_magnitude),
        warm_fraction=_compute_fraction(red - min_green_blue > 0.08 * offset_grey),
        cold_fraction=_compute_fraction(max_green_blue - red > 0.1 * offset_grey),
        saturated_fraction=_compute_fraction(
            max_channel - np.minimum(red, min_green_blue) > 0.75 * (max_channel + 10)
        ),
        uniform_fraction=_compute_fraction(gradient_magnitude < 0.6),
        corner_brightness=corner_sum / (4 * corner_size * corner_size * 3) / (brightness + 10),
    )


def _measure_detail_by_octave(grey: Plane) -> list[float]:
    """Return the log of the Laplacian's root mean square, at full size and after three halvings."""
    levels = []
    for _ in range(4):
        laplacian = 4 * grey[1:-1, 1:-1] - grey[:-2, 1:-1] - grey[2:, 1:-1] - grey[1:-1, :-2] - grey[1:-1, 2:]
        levels.append(math.log(_compute_root_mean_square(laplacian) + 0.05))
        rows = grey[::2] + grey[1::2]
        grey = (rows[:, ::2] + rows[:, 1::2]) / 4
    return levels


def _measure_squareness(x_gradient: Plane, y_gradient: Plane, gradient_magnitude: Plane) -> float:
    """Return the length of the magnitude-weighted mean of unit vectors at four times each edge's angle."""
    # The cosine and sine of twice the angle, times the gradient's magnitude.
    cosine = (x_gradient - y_gradient) * (x_gradient + y_gradient) / gradient_magnitude
    sine = 2 * x_gradient * y_gradient / gradient_magnitude
    unit_cosine = cosine / gradient_magnitude
    unit_sine = sine / gradient_magnitude
    total = complex(np.vdot(cosine, unit_cosine) - np.vdot(sine, unit_sine), 2 * np.vdot(cosine, unit_sine))
    return abs(total) / float(gradient_magnitude.sum())


def _compute_root_mean_square(values: Plane) -> float:
    return math.sqrt(np.vdot(values, values) / values.size)


def _compute_fraction(mask: NDArray[np.bool_]) -> float:
    return int(np.count_nonzero(mask)) / mask.size
