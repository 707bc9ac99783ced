"""The files of a linear head on a pretrained encoder, written without TensorFlow.

Keras exports the encoder once per machine, under a placeholder head. A model is that template with its own
head's parameters substituted, which saves each run the import of TensorFlow and the export.
"""

import io
import json
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import onnx
from onnx.utils import Extractor

from otoflow import progress
from otoflow.array_types import Floats
from otoflow.config.recipe import Encoder, Head, Recipe
from otoflow.model.directory import GRAPH_FILE, WEIGHTS_FILE
from otoflow.model.heat_maps import HEAT_MAPS_FILE
from otoflow.model.parameters import NetworkParameters
from otoflow.networks.encoder_identity import compute_encoder_id
from otoflow.storage.file_cache import get_or_create_cached_file

_TEMPLATE_VERSION = 1
_LOGITS_WEIGHTS_PATH = "layers/functional_1/layers/dense/vars"
"""The HDF5 path of the weights of the first dense layer in a network's second sub-model."""


def save_frozen_network(recipe: Recipe, network: NetworkParameters, directory: Path) -> None:
    """Write the same files as `save_network`, for the pretrained encoder under the head `network`."""
    if recipe.head.hidden_units:
        _export_with_keras(recipe, network, directory)
        return
    template = get_template_files(recipe.encoder)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / GRAPH_FILE).write_bytes(_fill_graph_template(template[GRAPH_FILE], network))
    (directory / HEAT_MAPS_FILE).write_bytes(
        _fill_heat_map_template(template[HEAT_MAPS_FILE], len(network.bias))
    )
    _write_keras_archive(template[WEIGHTS_FILE], network, directory / WEIGHTS_FILE)


def get_template_files(encoder: Encoder) -> dict[str, bytes]:
    """Return the files, by name, of `encoder` exported under a linear head for one label."""

    @cache
    def export_template() -> dict[str, bytes]:
        task_name = f"Preparing {encoder.backbone} (first use only)"
        with progress.report_step(task_name), tempfile.TemporaryDirectory() as directory:
            _export_with_keras(
                Recipe(encoder=encoder, head=Head(hidden_units=0, dropout=0, l2=0)), None, Path(directory)
            )
            return {path.name: path.read_bytes() for path in Path(directory).iterdir()}

    def get_cached_file(name: str) -> bytes:
        return get_or_create_cached_file(
            f"{compute_encoder_id(encoder)}-blank-{_TEMPLATE_VERSION}/{name}", lambda: export_template()[name]
        )

    return {name: get_cached_file(name) for name in (GRAPH_FILE, HEAT_MAPS_FILE, WEIGHTS_FILE)}


def extract_encoder_graph(encoder: Encoder) -> bytes:
    """Return the template's ONNX graph without its head."""
    template = onnx.load_from_string(get_template_files(encoder)[GRAPH_FILE])
    return Extractor(template).extract_model(["pixels"], ["embedding"]).SerializeToString()


def _export_with_keras(recipe: Recipe, network: NetworkParameters | None, directory: Path) -> None:
    from otoflow.networks.build import build_encoder, build_network
    from otoflow.networks.export import save_network
    from otoflow.networks.keras_conversion import build_keras_head

    encoder = build_encoder(recipe.encoder)
    head = build_keras_head(
        recipe, network or NetworkParameters.create_untrained(recipe, encoder.output.shape[1], 1)
    )
    save_network(build_network(encoder, head), directory)


def _fill_graph_template(template: bytes, network: NetworkParameters) -> bytes:
    model = onnx.load_from_string(template)
    inputs_by_output = {node.output[0]: node.input for node in model.graph.node}
    standardised, kernel, bias = inputs_by_output[inputs_by_output["logits"][0]]
    scaled, offset = inputs_by_output[standardised]
    _, scale = inputs_by_output[scaled]
    _assign_initializers(
        model, {scale: network.scale, offset: network.offset, kernel: network.kernel.T, bias: network.bias}
    )
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = len(network.bias)
    return model.SerializeToString()


def _fill_heat_map_template(template: bytes, label_count: int) -> bytes:
    """Return the heat-map graph. It reads the head's parameters, so only its identity matrix changes."""
    heat_map_model = onnx.load_from_string(template)
    [identity] = (
        initializer.name for initializer in heat_map_model.graph.initializer if initializer.dims == [1, 1]
    )
    _assign_initializers(heat_map_model, {identity: np.eye(label_count)})
    return heat_map_model.SerializeToString()


def _assign_initializers(model: onnx.ModelProto, values: dict[str, Floats]) -> None:
    for initializer in model.graph.initializer:
        if initializer.name in values:
            initializer.CopyFrom(
                onnx.numpy_helper.from_array(values[initializer.name].astype(np.float32), initializer.name)
            )


def _write_keras_archive(template: bytes, network: NetworkParameters, path: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(template)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}

    config = json.loads(parts["config.json"])
    [head] = (part for part in config["config"]["layers"] if part["name"] == "head")
    layers = {layer["class_name"]: layer["config"] for layer in head["config"]["layers"]}
    layers["Rescaling"] |= {"scale": network.scale.tolist(), "offset": network.offset.tolist()}
    layers["Dense"]["units"] = len(network.bias)
    weights = io.BytesIO(parts["model.weights.h5"])
    with h5py.File(weights, "r+") as file:
        for index, values in enumerate(network.layers):
            del file[f"{_LOGITS_WEIGHTS_PATH}/{index}"]
            file[f"{_LOGITS_WEIGHTS_PATH}/{index}"] = values.astype(np.float32)

    parts |= {"config.json": json.dumps(config).encode(), "model.weights.h5": weights.getvalue()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
