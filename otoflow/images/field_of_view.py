"""Locate the illuminated field of view in a frame, and crop it from its surround.

All lengths are relative to the shorter side of the frame. `benchmarks/images/decoding.py` measures the
result.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from otoflow.images.frame_sampling import (
    MAX_DARK_LEVEL,
    MAX_PLAIN_DEVIATION,
    OVERLAY_CONTRAST,
    SURROUND_TOLERANCE,
    is_clearly_filled,
    may_have_overlay,
)

Mask = NDArray[np.bool_]
Plane = NDArray[np.uint8]
Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""

MIN_FILLING_DIAMETER = 0.8
MAX_FILLING_OVERHANG = 0.08
"""A field of view fills the frame if it is this large, and leaves the central square by at most this."""
MIN_DIAMETER = 0.1
MIN_SOURCE_PIXELS = 32
"""A lit region smaller than either of these is a specular highlight, and not a field of view."""
MAX_ISOLATED_DIAMETER = 0.65
MAX_INSET_ASPECT_RATIO = 2
MIN_BLACK_BORDER_SHARE = 0.2
MAX_BAR_THICKNESS = 0.3
STROKE_RADIUS = 0.016
"""Structures thinner than twice this are text or noise, and not part of the field of view."""

_MIN_ANALYSIS_SIDE, _MAX_ANALYSIS_SIDE = 224, 1024
_MIN_OVERLAY_EDGES = 8


@dataclass(frozen=True)
class FieldOfView:
    """Coordinates are fractions of the frame's width and height, so they apply at any resolution."""

    crop_box: Box
    aperture_box: Box | None
    """Bounds of the disc. None for a rectangular image inside a larger frame."""
    surround_colour: tuple[int, ...]
    content_box: Box = (0, 0, 1, 1)
    """The frame without its title and status bars, which may overlap the disc."""

    def crop_frame(self, frame: Image.Image) -> Image.Image:
        """Return `crop_box` of the RGB `frame`, with everything outside the disc in `surround_colour`."""
        scale = np.tile(frame.size, 2)
        left, top, right, bottom = np.rint(self.crop_box * scale).astype(int).tolist()
        cropped = frame.crop((left, top, right, bottom))
        if self.aperture_box:
            outside_mask = Image.new("1", cropped.size, 1)
            boxes = np.array([self.aperture_box, self.content_box]) * scale - [left, top, left, top]
            ImageDraw.Draw(outside_mask).ellipse(boxes[0].tolist(), 0)
            bar_mask = Image.new("1", cropped.size, 1)
            bar_mask.paste(0, tuple(np.rint(boxes[1]).astype(int).tolist()))
            outside_mask.paste(1, mask=bar_mask)
            cropped.paste(self.surround_colour, mask=outside_mask)
        return cropped


def locate_field_of_view(
    frame: Image.Image, source_size: tuple[int, int], *, is_exhaustive: bool
) -> FieldOfView | None:
    """Return the field of view in the RGB `frame`, which may be reduced from `source_size`.

    The result is None if `frame` needs no correction, or shows no field of view on a plain surround.
    `is_exhaustive` also finds text that a sparse sample misses.
    """
    is_filled = is_clearly_filled(frame, source_size)
    if is_filled and not (is_exhaustive and may_have_overlay(frame)):
        return None
    factor = max(min(frame.size) // _MIN_ANALYSIS_SIDE, math.ceil(max(frame.size) / _MAX_ANALYSIS_SIDE))
    pixels = np.asarray(frame.reduce(factor))
    frame_size = np.array(frame.size) / factor
    surround, border_deviation = _estimate_surround(pixels)
    is_surround_plain = border_deviation <= MAX_PLAIN_DEVIATION
    if surround.max() > MAX_DARK_LEVEL and not is_surround_plain:
        return None

    contrast = _compute_contrast(pixels, surround)
    tolerance = SURROUND_TOLERANCE + 3 * border_deviation
    short_side = frame_size.min()
    central_box = _get_square(frame_size / 2, short_side)
    lit_mask = contrast > tolerance
    bar_thicknesses = _measure_bars(lit_mask) if is_surround_plain else [0] * 4
    for lines, thickness in zip(_get_edge_views(lit_mask), bar_thicknesses, strict=True):
        lines[:thickness] = False
    region = _find_region(lit_mask, is_surround_plain)
    if region is None:
        # In a vignette, only text in the corners is distinguishable from the field of view.
        region = _Region(central_box, is_disc=True)

    visible_region = region.clipped_to or region
    side = min(*visible_region.size, short_side)
    if side / short_side * min(source_size) < MIN_SOURCE_PIXELS:
        return None
    crop_box = _get_square(visible_region.centre.clip(side / 2, frame_size - side / 2), side)
    overhang = max(*(central_box - crop_box)[:2], *(crop_box - central_box)[2:])
    overhang -= (visible_region.size.min() - side) / 2  # A disc larger than the frame may cover both squares.
    is_central = side >= MIN_FILLING_DIAMETER * short_side and overhang <= MAX_FILLING_OVERHANG * short_side
    if is_filled or is_central:
        if not (
            any(bar_thicknesses) or _has_overlay(contrast, region.get_outside_mask(lit_mask.shape), tolerance)
        ):
            return None
        crop_box = central_box

    scale = np.tile(frame_size, 2)
    surround_colour = tuple(surround.tolist())
    if not region.is_disc:
        return FieldOfView(tuple(_refine_edges(region.box, contrast) / scale), None, surround_colour)
    aperture_box = _get_square(region.centre, 1.02 * region.size[0])
    content_box = np.array([0, 0, 1, 1]) + np.multiply(bar_thicknesses, (1, 1, -1, -1)) / scale
    return FieldOfView(
        tuple(crop_box / scale), tuple(aperture_box / scale), surround_colour, tuple(content_box)
    )


@dataclass(frozen=True)
class _Region:
    """A disc or a rectangle, in pixels of the analysed image."""

    box: NDArray[np.float64]
    is_disc: bool
    clipped_to: _Region | None = None
    """The bounds of a disc whose sensor cut off its edges before the image was put in a larger frame."""

    @property
    def centre(self) -> NDArray[np.float64]:
        return (self.box[:2] + self.box[2:]) / 2

    @property
    def size(self) -> NDArray[np.float64]:
        return self.box[2:] - self.box[:2]

    def get_outside_mask(self, shape: tuple[int, ...]) -> Mask:
        """Return the pixels outside, with a margin for the rim and an endoscope's orientation notch."""
        rows, columns = np.ogrid[0.5 : shape[0], 0.5 : shape[1]]
        x = (columns - self.centre[0]) / self.size[0]
        y = (rows - self.centre[1]) / self.size[1]
        if self.is_disc:
            return x**2 > 0.54**2 - y**2
        return (abs(x) > 0.52) | (abs(y) > 0.52)


def _estimate_surround(pixels: Plane) -> tuple[Plane, int]:
    """Return the median colour of the frame's border, and the median deviation from it.

    Where bars or a large disc cover most of the border, its black part is the surround.
    """
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    is_black = border.max(axis=1) <= SURROUND_TOLERANCE
    if is_black.mean() >= MIN_BLACK_BORDER_SHARE and np.median(border, axis=0).max() > OVERLAY_CONTRAST:
        border = border[is_black]
    colour = np.sort(border, axis=0)[len(border) // 2]
    return colour, int(np.sort(_compute_contrast(border, colour))[len(border) // 2])


def _measure_bars(lit_mask: Mask) -> list[int]:
    """Return the thickness of a title or status bar at the left, top, right and bottom edge, or 0."""
    thicknesses = []
    for lines in _get_edge_views(lit_mask):
        ends = lines[:, [0, -1]]
        line_count = int(ends.all(axis=1).argmin())
        # A bar runs along the whole edge, and both its ends stop on the same line.
        is_bar = (
            0 < line_count < MAX_BAR_THICKNESS * len(ends) and not ends[line_count + 1 : line_count + 4].any()
        )
        thicknesses.append(line_count + 1 if is_bar else 0)
    return thicknesses


def _get_edge_views[T: np.generic](plane: NDArray[T]) -> tuple[NDArray[T], ...]:
    """Return four views whose first row is the left, top, right and bottom edge of `plane`."""
    return plane.T, plane, plane.T[::-1], plane[::-1]


def _find_region(lit_mask: Mask, is_surround_plain: bool) -> _Region | None:
    """Return the main lit region. On an uneven surround it must be small and nearly all that is lit.

    Otherwise the brightest part of an ear in a vignette would be mistaken for the whole field of view.
    """
    short_side = min(lit_mask.shape)
    max_isolated_side = MAX_ISOLATED_DIAMETER * short_side
    if not is_surround_plain and np.count_nonzero(lit_mask) > max_isolated_side**2:
        return None
    lit_mask = _remove_thin_structures(lit_mask, max(1, round(STROKE_RADIUS * short_side)))
    region = _fit_main_region(lit_mask, short_side)
    if region is None or is_surround_plain:
        return region
    outside_mask = region.get_outside_mask(lit_mask.shape)
    is_isolated = np.count_nonzero(lit_mask & outside_mask) < 0.03 * np.count_nonzero(outside_mask)
    return region if is_isolated and region.size.max() < max_isolated_side else None


def _fit_main_region(lit_mask: Mask, short_side: int) -> _Region | None:
    """Return the main region of `lit_mask`, or None if it is too small, or neither a disc nor a rectangle."""
    main_region = _select_main_region(lit_mask)
    _, starts, ends = _get_row_extents(main_region)
    area = (ends - starts).sum()
    if area < (MIN_DIAMETER * short_side) ** 2 / 2:
        return None
    outline = _trace_outline(main_region)
    bounds = _Region(np.concatenate([outline.min(axis=0), outline.max(axis=0)]), is_disc=False)
    if area > 0.93 * bounds.size.prod() and bounds.size.prod() < lit_mask.size:
        return bounds if bounds.size.max() <= MAX_INSET_ASPECT_RATIO * bounds.size.min() else None
    centre, diameter = _fit_disc(outline, lit_mask.shape[1], lit_mask.shape[0])
    if area < 0.4 * math.pi / 4 * min(diameter, short_side) ** 2:
        return None
    is_inset = bounds.box[:2].min() > 0 and (bounds.box[2:] < lit_mask.shape[::-1]).all()
    # A whole disc fills 0.785 of its bounds, one with straight edges more, and one partly in shadow less.
    is_clipped = is_inset and area > 0.795 * bounds.size.prod() and bounds.size.min() > 0.65 * diameter
    return _Region(_get_square(centre, diameter), is_disc=True, clipped_to=bounds if is_clipped else None)


def _has_overlay(contrast: Plane, outside_mask: Mask, tolerance: int) -> bool:
    """Return whether a mostly plain surround has sharp edges, which reflections in a speculum do not."""
    is_plain = (contrast <= tolerance) & outside_mask
    if np.count_nonzero(is_plain) < 0.6 * np.count_nonzero(outside_mask):
        return False
    is_marked = (contrast > tolerance + OVERLAY_CONTRAST) & outside_mask
    edges = (is_marked[2:] & is_plain[:-2]) | (is_marked[:-2] & is_plain[2:])
    return bool(np.count_nonzero(edges) >= _MIN_OVERLAY_EDGES)


def _refine_edges(box: NDArray[np.float64], contrast: Plane) -> NDArray[np.float64]:
    """Move each edge of `box` inwards by the part of its outermost lines that is surround."""
    left, top, right, bottom = box.astype(int)
    inset = contrast[top:bottom, left:right]
    margins = []
    for lines in _get_edge_views(inset):
        levels = lines[:4].mean(axis=1)
        margins.append((1 - levels[:-1] / max(levels[-1], 1)).clip(0).sum())
    return box + np.multiply(margins, (1, 1, -1, -1))


def _compute_contrast(pixels: Plane, colour: Plane) -> Plane:
    """Return each pixel's largest absolute difference from `colour` in any channel."""
    channels = np.ascontiguousarray(np.moveaxis(pixels, -1, 0))
    levels = colour.reshape(3, *[1] * (channels.ndim - 1))
    return (np.maximum(channels, levels) - np.minimum(channels, levels)).max(axis=0)


def _remove_thin_structures(mask: Mask, radius: int) -> Mask:
    """Return the morphological opening by a square of side 2 * `radius` + 1."""
    for operation in (np.logical_and, np.logical_or):
        for _axis in range(2):
            source, mask = mask, mask.copy()
            for shift in range(1, radius + 1):
                operation(mask[shift:], source[:-shift], out=mask[shift:])
                operation(mask[:-shift], source[shift:], out=mask[:-shift])
            mask = np.ascontiguousarray(mask.T)
    return mask


def _select_main_region(mask: Mask) -> Mask:
    """Return the connected region of `mask` at its thickest point, which skips long side panels."""
    row_runs = _label_runs(mask)
    column_runs = _label_runs(mask.T).T
    run_lengths = (np.bincount(runs.ravel())[runs] for runs in (row_runs, column_runs))
    thickness = np.minimum(*run_lengths) * mask
    region = np.zeros_like(mask)
    region.flat[thickness.argmax()] = True
    for runs in (row_runs, column_runs) * 3:  # Enough for any region that is roughly convex.
        is_reached = np.zeros(runs.max() + 1, bool)
        is_reached[runs[region]] = True
        region = is_reached[runs]
    return region & mask


def _label_runs(mask: Mask) -> NDArray[np.intp]:
    """Return labels from 1 for the horizontal runs of True, and 0 for False pixels."""
    starts = mask.copy()
    starts[:, 1:] &= ~mask[:, :-1]
    return starts.cumsum().reshape(mask.shape) * mask


def _get_row_extents(mask: Mask) -> tuple[NDArray[np.intp], ...]:
    """Return the index, start and end of each row that has a True pixel."""
    rows = np.flatnonzero(mask.any(axis=1))
    return rows, mask[rows].argmax(axis=1), mask.shape[1] - mask[rows, ::-1].argmax(axis=1)


def _trace_outline(mask: Mask) -> NDArray[np.float64]:
    """Return the (x, y) of both ends of each row and column of `mask`, shape [N, 2]."""
    rows, lefts, rights = _get_row_extents(mask)
    columns, tops, bottoms = _get_row_extents(mask.T)
    x = np.concatenate([lefts, rights, columns + 0.5, columns + 0.5])
    y = np.concatenate([rows + 0.5, rows + 0.5, tops, bottoms])
    return np.column_stack([x, y])


def _fit_disc(outline: NDArray[np.float64], width: int, height: int) -> tuple[NDArray[np.float64], float]:
    """Return the centre and diameter of the least-squares circle through the outer points of `outline`.

    Points on the frame's edge are not on the rim. Neither are points well inside the circle, where the ear
    is as dark as the surround.
    """
    is_inside_frame = ((outline > 0) & (outline < (width, height))).all(axis=1)
    points = outline[is_inside_frame] if is_inside_frame.sum() >= 8 else outline
    design_matrix = np.column_stack([2 * points, np.ones(len(points))])
    squared_norms = (points**2).sum(axis=1)
    is_on_rim = np.ones(len(points), bool)
    for _ in range(8):
        centre = np.linalg.lstsq(design_matrix[is_on_rim], squared_norms[is_on_rim])[0][:2]
        distances = np.hypot(*(points - centre).T)
        radius = float(distances[is_on_rim].mean())
        was_on_rim = is_on_rim
        is_on_rim = distances > 0.98 * radius - 1
        if np.array_equal(is_on_rim, was_on_rim):
            break
    return centre, 2 * radius - 1  # The outline includes the pixels that the rim only partly covers.


def _get_square(centre: NDArray[np.float64], side: float) -> NDArray[np.float64]:
    return np.concatenate([centre - side / 2, centre + side / 2])
