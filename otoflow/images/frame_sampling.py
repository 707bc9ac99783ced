"""Fast checks on a sparse pixel sample, which let an ordinary frame skip the field-of-view search."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SURROUND_TOLERANCE = 8
OVERLAY_CONTRAST = 32
"""Differences from the surround's level, out of 255: of noise at most, and of burnt-in text at least."""
MAX_DARK_LEVEL = 96
MAX_PLAIN_DEVIATION = 2
"""A surround is plain if the median deviation along the frame's border is at most this."""

_MIN_LIT_LEVEL = 64
_BORDER_SAMPLES_PER_SIDE = 6
_MIN_SAMPLE_SIDE, _MAX_SAMPLE_SIDE = 56, 128
_DENSE_SAMPLE_SIDE = 224
_SAMPLE_SIDE_STEP = 4  # Frames of similar size then share a cached grid.
_NEAR_CORNER_SIXTHS = [(x, y) for x in (0, 1, 5, 6) for y in (0, 1, 5, 6) if {x, y} & {0, 6}]
_CHANNEL_MEAN = (1 / 3, 1 / 3, 1 / 3, 0)  # Luminance would miss blue text.
_NEIGHBOUR_OFFSETS = np.array([[-2], [-1], [1], [2]])
_FAINT_LEVELS = bytes(range(OVERLAY_CONTRAST + 1))


def is_clearly_filled(frame: Image.Image, source_size: tuple[int, int]) -> bool:
    """Return whether the field of view fills the RGB `frame`, which may be reduced from `source_size`.

    The sample is sparse, so it can miss small text.
    """
    sample_side = min(max(min(source_size) // 9, _MIN_SAMPLE_SIDE), _MAX_SAMPLE_SIDE)
    return _is_lit_to_border(frame) or _is_central_disc(frame, sample_side, is_exhaustive=False)


def is_clearly_filled_at_half_scale(frame: Image.Image, source_size: tuple[int, int]) -> bool:
    """Return `is_clearly_filled` for a `frame` at half the analysis scale.

    Text has less contrast at that scale, so a disc must pass on a dense sample as well.
    """
    if _is_lit_to_border(frame):
        return True
    return is_clearly_filled(frame, source_size) and _is_central_disc(
        frame, _DENSE_SAMPLE_SIDE, is_exhaustive=False
    )


def may_have_overlay(frame: Image.Image) -> bool:
    """Return whether a dense sample of the RGB `frame` shows a bar or any sharp mark around the disc."""
    pixels: Any = frame.load()
    right, bottom = frame.width - 1, frame.height - 1
    near_corners = [pixels[x * right // 6, y * bottom // 6] for x, y in _NEAR_CORNER_SIXTHS]
    is_uneven = np.ptp(near_corners, axis=0).max() > OVERLAY_CONTRAST
    return bool(is_uneven) or not _is_central_disc(frame, _DENSE_SAMPLE_SIDE, is_exhaustive=True)


def _is_lit_to_border(frame: Image.Image) -> bool:
    """Return whether there is no surround, which would make a third of the border dark or uniform."""
    pixels: Any = frame.load()
    right, bottom = frame.width - 1, frame.height - 1
    if max(*pixels[0, 0], *pixels[right, bottom]) <= _MIN_LIT_LEVEL:
        return False
    colours: list[tuple[int, ...]] = []
    for step in range(_BORDER_SAMPLES_PER_SIDE):
        x, y = right * step // _BORDER_SAMPLES_PER_SIDE, bottom * step // _BORDER_SAMPLES_PER_SIDE
        colours += pixels[x, 0], pixels[right, y], pixels[right - x, bottom], pixels[0, bottom - y]
    third_count = len(colours) // 3
    if sorted([max(colour) for colour in colours])[third_count] <= _MIN_LIT_LEVEL:
        return False
    sums = sorted([sum(colour) for colour in colours])
    return all(
        high - low > 3 * MAX_PLAIN_DEVIATION for low, high in zip(sums, sums[third_count:], strict=False)
    )


def _get_sample_size(frame_size: tuple[int, int], short_side: int) -> tuple[int, int]:
    step_count = max(1, min(short_side, *frame_size) // _SAMPLE_SIDE_STEP)
    width, height = (round(step_count * min(side / min(frame_size), 4)) for side in frame_size)
    return width * _SAMPLE_SIDE_STEP, height * _SAMPLE_SIDE_STEP


def _is_central_disc(frame: Image.Image, sample_side: int, *, is_exhaustive: bool) -> bool:
    """Return whether the central disc is lit, and there is nothing sharp around it."""
    sample_size = _get_sample_size(frame.size, sample_side)
    inner_indices, outer_indices, is_remote = _get_sampling_grid(*sample_size)
    sample_bytes = frame.resize(sample_size, Image.Resampling.NEAREST).convert("L", _CHANNEL_MEAN).tobytes()
    corner_levels = sorted([sample_bytes[index] for index in (0, sample_size[0] - 1, -sample_size[0], -1)])
    contrast = np.frombuffer(sample_bytes.translate(_get_contrast_table(corner_levels[1])), np.uint8)
    unlit_fraction = contrast.take(inner_indices).tobytes().count(0) / len(inner_indices)
    if unlit_fraction > 0.3:
        return False
    outer_contrast = contrast.take(outer_indices)
    if not outer_contrast.tobytes().translate(None, _FAINT_LEVELS):
        return True
    marked_indices = outer_indices[outer_contrast > OVERLAY_CONTRAST]
    is_dark = contrast.take(marked_indices + _NEIGHBOUR_OFFSETS, mode="clip") < contrast[marked_indices] // 4
    is_suspect = (is_dark[0] | is_dark[1]) & (is_dark[2] | is_dark[3])  # A stroke is dark on both sides.
    if is_exhaustive or unlit_fraction > 0.05:
        # Far from the centre, any edge may be a panel or a displaced disc.
        is_suspect |= (is_dark[1] | is_dark[2]) & is_remote[marked_indices]
    return not np.count_nonzero(is_suspect)


@cache
def _get_contrast_table(surround_level: int) -> bytes:
    """Return each grey level's difference from `surround_level`, or 0 if that is within the tolerance."""
    differences = np.abs(np.arange(256) - surround_level)
    if surround_level <= MAX_DARK_LEVEL:  # Text on a dark surround is never darker than it.
        differences[:surround_level] = differences[:surround_level].clip(max=OVERLAY_CONTRAST)
    return np.where(differences > SURROUND_TOLERANCE, differences, 0).astype(np.uint8).tobytes()


@lru_cache(64)
def _get_sampling_grid(
    width: int, height: int
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.bool_]]:
    """Return a sample's flat indices inside and outside the central disc, and a mask of the remote ones."""
    x, y = ((np.arange(0.5, side) - side / 2) / min(width, height) for side in (width, height))
    squared_radius = x**2 + y[:, None] ** 2
    is_outer = squared_radius > 0.54**2
    is_outer[:, [0, -1]] = False  # Their neighbours would lie on the other side of the frame.
    inner_indices = np.flatnonzero(squared_radius < 0.5**2)[::7].copy()
    return inner_indices, np.flatnonzero(is_outer), squared_radius.ravel() > 0.64**2
