"""A network's size, latency and feature maps."""

import io
import math
import platform
import statistics
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from matplotlib import colormaps
from PIL import Image

from otoflow.array_types import Features
from otoflow.config.recipe import Encoder
from otoflow.features.extraction import get_encoder_graph
from otoflow.images.decode import decode_image
from otoflow.model.directory import GRAPH_FILE, WEIGHTS_FILE, ModelDirectory
from otoflow.model.onnx_session import create_onnx_session
from otoflow.reporting.html import encode_data_uri
from otoflow.storage.store import Store
from otoflow.study.trials import NetworkProfile

TIMING_COUNT = 15
TILES_PER_SIDE = 3
TILE_SIZE = 56
"""A stage is shown as a square of its highest-variance channels, each a tile with this side in pixels."""


def profile_network(
    store: Store, image_key: str, encoder: Encoder, trained_model: ModelDirectory | None = None
) -> NetworkProfile:
    """Return the profile of `trained_model`, or else of the pretrained `encoder`.

    `image_key` is the store key of the image that is timed and whose feature maps are drawn.
    """
    import keras

    from otoflow.networks.build import compute_feature_maps

    pixels = decode_image(store.read(image_key), encoder.image_size)
    graph = trained_model.read(GRAPH_FILE) if trained_model else get_encoder_graph(encoder)
    session = create_onnx_session(graph)
    durations = []
    for _ in range(TIMING_COUNT):
        start_time = (
            time.thread_time()
        )  # A session runs on its caller's thread, so other work is not counted.
        session.run(None, {"pixels": pixels[None]})
        durations.append(time.thread_time() - start_time)
    tuned_encoder = trained_model and keras.saving.load_model(
        trained_model.path / WEIGHTS_FILE, compile=False
    ).get_layer("encoder")
    initializers = onnx.load_from_string(graph).graph.initializer
    stage_maps = compute_feature_maps(encoder, pixels, tuned_encoder)
    return NetworkProfile(
        weights=sum(math.prod(initializer.dims) for initializer in initializers),
        megabytes=len(graph) / 1e6,
        milliseconds=1000 * statistics.median(durations),
        processor=_get_processor_name(),
        maps={"×".join(map(str, maps.shape)): _render_mosaic(maps) for maps in stage_maps},
    )


def _render_mosaic(maps: Features) -> str:
    """Return `maps` [H, W, C] as a PNG data URI, with each channel scaled to its own range."""
    mosaic = Image.new("RGB", (TILES_PER_SIDE * (TILE_SIZE + 1) - 1,) * 2, "white")
    for index, channel in enumerate(np.argsort(-maps.std((0, 1)))[: TILES_PER_SIDE**2]):
        levels = maps[..., channel] - maps[..., channel].min()
        colours = colormaps["viridis"](levels / max(float(levels.max()), 1e-9), bytes=True)[..., :3]
        tile = Image.fromarray(colours).resize((TILE_SIZE, TILE_SIZE), Image.Resampling.BOX)
        mosaic.paste(
            tile, (index % TILES_PER_SIDE * (TILE_SIZE + 1), index // TILES_PER_SIDE * (TILE_SIZE + 1))
        )
    file = io.BytesIO()
    mosaic.save(file, "PNG")
    return encode_data_uri(file.getvalue(), "image/png")


def _get_processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
