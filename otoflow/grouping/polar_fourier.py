"""Polar Fourier descriptors, which match an image after rotation, mirroring, resizing or re-encoding.

The image is sampled on concentric circles. Rotation shifts each circle and mirroring reverses it, so
the magnitudes of the circles' Fourier series are invariant and serve as a search key. The phases then
confirm a candidate, by the maximum over angles of the two images' correlation.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from otoflow.images.decode import Pixels

RING_COUNT, HARMONIC_COUNT = 15, 16
Spectra = NDArray[np.complex64]
"""Shape [..., RINGS, HARMONICS], of unit norm, or zero for a blank image."""

_IMAGE_SIZE = 56
_MIN_SPECTRUM_NORM = 100.0
"""The norm of about a tenth of a grey level of structure. An image below it is blank."""


def compute_spectrum(pixels: Pixels) -> Spectra:
    """Return the normalised Fourier series [RINGS, HARMONICS] of the image's concentric circles."""
    grey = Image.fromarray(pixels).convert("L")
    radii = np.linspace(0.1, 0.85, RING_COUNT + 1) * _compute_content_radius(np.asarray(grey))
    thumbnail = np.asarray(grey.convert("F").resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BILINEAR))
    # Differencing adjacent circles and weighting high frequencies removes the lighting common to all ears.
    series = np.fft.rfft(np.diff(_sample_circles(thumbnail, radii, 64), axis=0))[:, 1 : HARMONIC_COUNT + 1]
    series *= np.sqrt(np.arange(1, HARMONIC_COUNT + 1))
    norm = np.linalg.norm(series)
    return (series * (1 / norm if norm > _MIN_SPECTRUM_NORM else 0)).astype(np.complex64)


def compute_search_keys(spectra: Spectra) -> NDArray[np.float32]:
    """Return keys [N, RINGS * HARMONICS] that are invariant to rotation and mirroring."""
    magnitudes = np.sqrt(np.abs(spectra))
    centred = magnitudes - magnitudes.mean(1, keepdims=True)
    keys = centred / (magnitudes.mean(1, keepdims=True) + 1e-6)
    return keys.reshape(len(spectra), RING_COUNT * HARMONIC_COUNT).astype(np.float32, copy=False)


def compute_max_correlation(first: Spectra, second: Spectra) -> NDArray[np.float32]:
    """Return each pair's maximum correlation [N] over 180 angles, with and without mirroring."""
    angles = np.outer(np.arange(1, HARMONIC_COUNT + 1), np.linspace(0, 2 * np.pi, 180, endpoint=False))
    rotations = (
        np.stack([np.cos(angles), np.sin(angles)], 1).reshape(2 * HARMONIC_COUNT, -1).astype(np.float32)
    )
    products = ((first * other).sum(1) for other in (second.conj(), second))
    return np.maximum(*((product.view(np.float32) @ rotations).max(1) for product in products))


def _compute_content_radius(grey: Pixels) -> float:
    """Return the radius of the content, as a fraction of the half-width.

    Rotation onto a larger canvas pads the image with black or white.
    """
    radii, corner = np.linspace(0.6, 1, 41), float(grey[0, 0])
    if 4 <= corner <= 251:
        return 1
    is_padded = (np.abs(_sample_circles(grey, radii, 96) - 255 * (corner > 4)) < 4).mean(1) > 0.04
    return 1 if is_padded.all() else float(radii[~is_padded][-1])


def _sample_circles(plane: NDArray, radii: NDArray, angle_count: int) -> NDArray[np.float64]:
    """Return bilinear samples [radii, angles]. A radius of 1 touches the image's edges."""
    size = len(plane)
    points = radii[:, None] * np.exp(2j * np.pi * np.arange(angle_count) / angle_count) * size / 2
    y, y_fraction = np.divmod((points.imag + (size - 1) / 2).clip(0, size - 1.001), 1)
    x, x_fraction = np.divmod((points.real + (size - 1) / 2).clip(0, size - 1.001), 1)
    y, x = y.astype(int), x.astype(int)
    upper, lower = (plane[row, x] * (1 - x_fraction) + plane[row, x + 1] * x_fraction for row in (y, y + 1))
    return upper * (1 - y_fraction) + lower * y_fraction
