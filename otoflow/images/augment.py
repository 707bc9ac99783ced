"""Augmented views. A view depends only on the image, the settings and the view's index."""

import math

import numpy as np
from PIL import Image

from otoflow.config.recipe import Augmentation
from otoflow.images.decode import Pixels


def create_augmented_view(pixels: Pixels, image_hash: str, view_index: int, settings: Augmentation) -> Pixels:
    """Return one augmented view of `pixels`, shape [S, S, 3]. View 0 is `pixels` unchanged.

    The random transform is seeded by `settings.seed`, `image_hash` and `view_index`.
    """
    if view_index == 0:
        return pixels
    draws = np.random.default_rng([settings.seed, int(image_hash[:16], 16), view_index]).uniform(-1, 1, 4)
    angle = math.radians(settings.rotation_degrees * draws[0])
    zoom = 1 + settings.zoom * draws[1]
    contrast = 1 + settings.contrast * draws[2]
    brightness = 1 + settings.brightness * draws[3]
    # Alternate, so that both a left and a right ear occur however few views there are.
    mirror_sign = -1 if settings.mirror and view_index % 2 else 1

    # Adjust the tone first, so that the corners exposed by rotation stay black like an otoscope's surround.
    mean = pixels.mean()
    tone_table = (((np.arange(256) - mean) * contrast + mean) * brightness).round().clip(0, 255)
    adjusted_image = Image.fromarray(pixels).point(tone_table.astype(int).tolist() * 3)

    cos, sin = math.cos(angle) / zoom, math.sin(angle) / zoom
    linear_map = np.array([[mirror_sign * cos, mirror_sign * sin], [-sin, cos]])
    centre = np.full(2, len(pixels) / 2)
    matrix = np.column_stack([linear_map, centre - linear_map @ centre]).ravel().tolist()
    return np.asarray(
        adjusted_image.transform(
            adjusted_image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
        )
    )
