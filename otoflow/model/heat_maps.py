"""Class activation maps: the image regions that contribute to each label's logit.

The embedding is a list of averaged feature maps, and the head is linear, or locally linear at any one image.
A logit is therefore a constant plus the spatial mean of a weighted sum of those maps. That sum is the heat
map: class activation mapping (Zhou and others, 2016), over every map that the head reads.
"""

import io
import threading
import weakref

import numpy as np
from onnxruntime import InferenceSession
from PIL import Image

from otoflow.array_types import Floats
from otoflow.errors import OtoflowError
from otoflow.images.decode import Pixels
from otoflow.model.adaptation import SiteModel
from otoflow.model.directory import GRAPH_FILE, ModelDirectory
from otoflow.model.onnx_session import create_onnx_session
from otoflow.serialization import compute_sha256

HEAT_MAPS_FILE = "heat_maps.pb"
"""The nodes and outputs that heat maps add to the graph. Concatenating protocol buffers merges them."""
GRID_SIZE = 14

_COLOUR_STOPS = (0.3, 0.5, 0.75, 1)
_COLOURS = ((40, 60, 255, 0), (30, 170, 255, 80), (90, 255, 170, 150), (255, 255, 80, 190))
"""RGBA from blue through green to yellow, which contrasts with an ear. Low activations are transparent."""


class HeatMapGenerator:
    """Computes heat maps in a second session, opened lazily so that plain predictions have no overhead."""

    def __init__(self, model: ModelDirectory) -> None:
        self._graph_extension = model.read(HEAT_MAPS_FILE)
        self._checksum = model.spec.files[GRAPH_FILE]
        # An open file takes no memory, and stays readable if its directory is deleted.
        self._graph_file = (model.path / GRAPH_FILE).open("rb")
        weakref.finalize(self, self._graph_file.close)
        self._session: InferenceSession | None = None
        self._session_lock = threading.Lock()

    def compute_heat_maps(self, pixels: Pixels, site_model: SiteModel | None = None) -> Floats:
        """Return maps [labels, GRID_SIZE, GRID_SIZE], in logits above those of the mean training image.

        With `site_model` the labels are those of its `spec`, and an adapted label's map is its head's.
        """
        _, _, gradients, offsets, *feature_maps = self._get_session().run(None, {"pixels": pixels[None]})
        if site_model:
            gradients, offsets = _apply_site_heads(site_model, gradients, offsets)
        heat_maps = np.zeros((len(gradients), GRID_SIZE, GRID_SIZE)) + offsets[:, None, None]
        ends = np.cumsum([feature_map.shape[1] for feature_map in feature_maps])
        for weights, [features] in zip(np.split(gradients, ends[:-1], axis=1), feature_maps, strict=True):
            resampling = _compute_resampling_weights(features.shape[-1])
            heat_maps += resampling @ np.einsum("lc,cyx->lyx", weights, features) @ resampling.T
        return heat_maps

    def _get_session(self) -> InferenceSession:
        with self._session_lock:
            if self._session is None:
                self._graph_file.seek(0)
                graph = self._graph_file.read()
                if compute_sha256(graph) != self._checksum:
                    raise OtoflowError(
                        f"{self._graph_file.name} was changed after it was loaded; load it again"
                    )
                self._session = create_onnx_session(graph + self._graph_extension)
            return self._session


def render_overlay(heat_map: Floats, size: int) -> bytes:
    """Return one label's `heat_map` as a transparent PNG of `size` pixels, scaled to its maximum."""
    resized = np.asarray(
        Image.fromarray(heat_map.astype(np.float32)).resize((size, size), Image.Resampling.BICUBIC)
    )
    levels = (255 * resized.clip(0) / max(resized.max(), 1e-6)).astype(np.uint8)
    palette = [
        np.interp(np.linspace(0, 1, 256), _COLOUR_STOPS, channel) for channel in zip(*_COLOURS, strict=True)
    ]
    image = Image.fromarray(levels)
    image.putpalette(np.transpose(palette).astype(np.uint8).tobytes(), "RGBA")
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _apply_site_heads(site_model: SiteModel, gradients: Floats, offsets: Floats) -> tuple[Floats, Floats]:
    """Return the site's `gradients` [L, D] and `offsets` [L], from those of the base model's logits."""
    spec, base_decisions = site_model.spec, site_model.base_spec.decisions
    terms = np.zeros((len(spec.labels), gradients.shape[1] + 1))
    terms[: len(gradients)] = np.column_stack([gradients, offsets])
    for label, head in site_model.classifier.heads.items():
        index = spec.labels.index(label)
        base_scale = base_decisions[label].scale if label in base_decisions else 0
        terms[index] *= head.base_weight * base_scale
        terms[index] += np.append(head.weight_vector, head.offset)
    return terms[:, :-1], terms[:, -1]


def _compute_resampling_weights(side: int) -> Floats:
    """Return the weights [GRID_SIZE, side] that resample a map's rows or columns and preserve its mean."""
    return np.eye(side).repeat(GRID_SIZE, axis=0).reshape(GRID_SIZE, side, side).mean(axis=1)
