"""Removal of the noise that video adds to the black surround of a field of view."""

import numpy as np

from otoflow.images.decode import Pixels

MAX_NOISE_LEVEL = 20
"""Out of 255. Limited-range video that is flagged as full-range has its black at 16."""
_MIN_SURROUND_RADIUS = 0.6
"""From the centre, as a fraction of the side. The corners beyond it are outside a central field of view."""


def remove_surround_noise(pixels: Pixels) -> Pixels | None:
    """Return the square RGB image `pixels` with every pixel that is as dark as its corners set to black.

    The result is None if the corners are exactly black, or brighter than `MAX_NOISE_LEVEL`.
    """
    offsets = np.linspace(-0.5, 0.5, len(pixels))
    levels = pixels.max(axis=2)
    noise_level = levels[np.hypot(offsets, offsets[:, None]) > _MIN_SURROUND_RADIUS].max()
    if not 0 < noise_level <= MAX_NOISE_LEVEL:
        return None
    return np.where(levels[..., None] > noise_level, pixels, 0).astype(np.uint8)
