import io

import numpy as np
import pytest
from PIL import Image

from otoflow.data.synthetic import render_ear_image
from otoflow.images.decode import decode_image
from otoflow.model.heat_maps import GRID_SIZE, HeatMapGenerator, render_overlay


@pytest.mark.parametrize("label", ["tympanic_perforation", "tympanosclerosis"])
def test_the_peak_lies_on_the_drawn_finding(label, model):
    generator, match_count = HeatMapGenerator(model), 0
    for ear in range(10):
        abnormal_pixels, normal_pixels = (
            decode_image(render_ear_image([finding], ear=900 + ear), 224) for finding in (label, "normal")
        )
        change = (
            np.abs(abnormal_pixels.astype(int) - normal_pixels)
            .reshape(GRID_SIZE, 16, GRID_SIZE, 16, 3)
            .mean((1, 3, 4))
        )
        pixels = decode_image(render_ear_image([label], ear=900 + ear), model.spec.recipe.encoder.image_size)
        heat_map = generator.compute_heat_maps(pixels)[model.spec.labels.index(label)]
        finding_cells, peak = np.argwhere(change > change.max() / 2), np.argwhere(heat_map == heat_map.max())
        match_count += np.abs(finding_cells - peak).max(axis=1).min() <= 1
    assert match_count >= 8


def test_an_overlay_is_transparent_where_the_heat_map_is_negative():
    heat_map = np.full((GRID_SIZE, GRID_SIZE), -1.0)
    assert not compute_opacity(heat_map).any()
    heat_map[2, 10] = 5
    rows, columns = compute_opacity(heat_map).nonzero()
    assert (round(rows.mean()) // 10, round(columns.mean()) // 10) == (2, 10) and len(rows) < 400


def compute_opacity(heat_map):
    return np.asarray(Image.open(io.BytesIO(render_overlay(heat_map, 10 * GRID_SIZE))).convert("RGBA"))[
        ..., 3
    ]
