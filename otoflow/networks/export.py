"""Export of a Keras network to the ONNX graph that is served."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import onnx
from PIL import Image

from otoflow import progress
from otoflow.array_types import Features
from otoflow.errors import OtoflowError
from otoflow.images.decode import Pixels
from otoflow.model.directory import GRAPH_FILE, WEIGHTS_FILE
from otoflow.model.heat_maps import HEAT_MAPS_FILE
from otoflow.model.onnx_session import create_onnx_session
from otoflow.networks.devices import CPU_DEVICE, list_gpu_devices
from otoflow.networks.onnx_converter import GraphWriter, OnnxNode, create_node, trace_network

EXPORT_TOLERANCE = 1e-3
"""The maximum difference between the graph and Keras, as a fraction of the output's largest value."""
OPSET = 17
IR_VERSION = 8


def save_network(network: keras.Model, directory: Path) -> None:
    """Write the Keras weights, checked graph and heat-map graph of `network` into the model `directory`."""
    with progress.report_step("Exporting the graph"):
        directory.mkdir(parents=True, exist_ok=True)
        logits, embedding = trace_network(network)
        writer = GraphWriter()
        graph = _write_checked_graph(writer, network, {"logits": logits, "embedding": embedding})
        heat_map_graph = writer.write_graph(
            _build_heat_map_outputs(logits, embedding, network.outputs[0].shape[1])
        )
        (directory / GRAPH_FILE).write_bytes(graph)
        (directory / HEAT_MAPS_FILE).write_bytes(onnx.ModelProto(graph=heat_map_graph).SerializeToString())
        network.save(directory / WEIGHTS_FILE)


def export_graph(network: keras.Model, outputs: Sequence[str]) -> bytes:
    """Return `network` as ONNX, checked against Keras, with the input `pixels` and these `outputs`."""
    return _write_checked_graph(
        GraphWriter(), network, dict(zip(outputs, trace_network(network), strict=True))
    )


def check_graph(graph: bytes, network: keras.Model, outputs: Sequence[str]) -> None:
    """Raise OtoflowError if the `outputs` of `graph` differ from those of `network` on probe images."""
    pixels = _generate_probe_images(network.input.shape[1])
    expected = _run_on_cpu(network, pixels)
    actual = create_onnx_session(graph).run(list(outputs), {"pixels": pixels})
    for name, actual_output, expected_output in zip(outputs, actual, expected, strict=True):
        difference = np.abs(actual_output - expected_output).max()
        if not difference <= EXPORT_TOLERANCE * max(1, np.abs(expected_output).max()):
            raise OtoflowError(
                f"the exported graph's {name} differ from Keras's by {difference:.2g}, so it was not saved; "
                "install the locked versions of keras and onnxruntime"
            )


def _run_on_cpu(network: keras.Model, pixels: Pixels) -> list[Features]:
    """Return the outputs of `network`. A GPU's TF32 rounding would be as large as `EXPORT_TOLERANCE`."""
    with keras.device(CPU_DEVICE):
        if list_gpu_devices():  # Operations run where their weights are, whatever the scope.
            weights = network.get_weights()
            network = keras.models.clone_model(network, recursive=True)
            network.set_weights(weights)
        return [np.asarray(output) for output in keras.tree.flatten(network(pixels, training=False))]


def _write_checked_graph(writer: GraphWriter, network: keras.Model, outputs: dict[str, OnnxNode]) -> bytes:
    graph = writer.write_graph(outputs)
    make_value_info = onnx.helper.make_tensor_value_info
    input_shape = ["images", *network.input.shape[1:]]
    graph.input.append(make_value_info("pixels", onnx.TensorProto.UINT8, input_shape))
    for output, tensor in zip(graph.output, network.outputs, strict=True):
        output.CopyFrom(make_value_info(output.name, onnx.TensorProto.FLOAT, ["images", *tensor.shape[1:]]))
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(
        graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="otoflow"
    )
    data: bytes = model.SerializeToString()
    check_graph(data, network, list(outputs))
    return data


def _build_heat_map_outputs(logits: OnnxNode, embedding: OnnxNode, label_count: int) -> dict[str, OnnxNode]:
    """Return nodes, for one image, of the head's Jacobian, the centring offset and each pooled map."""
    jacobian, offsets = (
        create_node("Identity", np.eye(label_count)),
        create_node("Identity", np.zeros(label_count)),
    )
    current_node = logits
    while current_node is not embedding:
        match current_node.operator:
            case "Gemm":
                jacobian = create_node("MatMul", jacobian, current_node.get_constant(1))
            case "Relu":
                jacobian = create_node("Mul", jacobian, create_node("Sign", current_node))
            case "Mul":
                jacobian = create_node("Mul", jacobian, current_node.get_constant(1))
            case "Add":
                offsets = create_node("MatMul", jacobian, current_node.get_constant(1))
            case other:
                raise OtoflowError(f"heat maps cannot be made through a head that holds {other}")
        current_node = current_node.source
    averages = [part.source for part in embedding.inputs if isinstance(part, OnnxNode)]
    maps = {f"map_{index}": average.source for index, average in enumerate(averages)}
    return {"slopes": jacobian, "offsets": offsets} | maps


def _generate_probe_images(size: int) -> Pixels:
    """Return random colour fields. They hold no patient data, so a coordinator can use them."""
    rng = np.random.default_rng(0)
    fields = (
        Image.fromarray(rng.integers(0, 256, (resolution, resolution, 3), np.uint8))
        for resolution in (2, 5, 12, 30)
    )
    return np.stack([np.asarray(field.resize((size, size))) for field in fields])
