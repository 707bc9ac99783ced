"""Keras layers as ONNX nodes.

The graph is written the way ONNX Runtime runs it: channels first, with padding and batch normalisation
inside the convolutions. It then stays in the runtime's blocked layout from the first layer to the last.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial, singledispatch
from typing import Any

import keras
import numpy as np
import onnx
from keras import layers
from numpy.typing import NDArray

from otoflow.errors import OtoflowError


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """An ONNX operation and its single output tensor."""

    operator: str
    inputs: tuple[OnnxNode | NDArray[Any], ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def source(self) -> OnnxNode:
        assert isinstance(self.inputs[0], OnnxNode)
        return self.inputs[0]

    def get_constant(self, index: int) -> NDArray[Any]:
        value = self.inputs[index]
        assert isinstance(value, np.ndarray)
        return value


PIXELS_INPUT = OnnxNode("pixels")


def create_node(operator: str, *inputs: Any, **attributes: Any) -> OnnxNode:
    """Return a node of `operator`. Inputs that are not nodes become float32 constants."""
    values = (x if isinstance(x, OnnxNode) else np.asarray(x, np.float32) for x in inputs)
    return OnnxNode(operator, tuple(values), attributes)


def trace_network(network: keras.Model) -> list[OnnxNode]:
    """Return the outputs of `network` as functions of `PIXELS_INPUT`, which is uint8 [N, S, S, 3]."""
    channels_first = create_node(
        "Cast", create_node("Transpose", PIXELS_INPUT, perm=(0, 3, 1, 2)), to=onnx.TensorProto.FLOAT
    )
    return list(keras.tree.flatten(convert_layer(network, channels_first)))


class GraphWriter:
    """Serialises each node once. A later graph contains only the nodes that earlier ones lack."""

    def __init__(self) -> None:
        self._names = {id(PIXELS_INPUT): "pixels"}
        self._written: list[object] = []  # Holds references, so that no `id` is reused.

    def write_graph(self, outputs: dict[str, OnnxNode]) -> onnx.GraphProto:
        """Return the graph that computes `outputs`, under their keys as names."""
        graph = onnx.GraphProto(name="otoflow")
        for name, output in outputs.items():
            graph.node.append(onnx.helper.make_node("Identity", [self._write_node(output, graph)], [name]))
            graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
        return graph

    def _write_node(self, output: OnnxNode, graph: onnx.GraphProto) -> str:
        pending: list[OnnxNode | NDArray[Any]] = [output]
        while pending:
            value = pending[-1]
            inputs: Iterable[OnnxNode | NDArray[Any]] = value.inputs if isinstance(value, OnnxNode) else ()
            if missing := [operand for operand in inputs if id(operand) not in self._names]:
                pending += missing
            elif id(pending.pop()) not in self._names:
                name = self._names[id(value)] = f"t{len(self._written)}"
                self._written.append(value)
                if isinstance(value, OnnxNode):
                    names = [self._names[id(operand)] for operand in inputs]
                    graph.node.append(
                        onnx.helper.make_node(value.operator, names, [name], **value.attributes)
                    )
                else:
                    graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        return self._names[id(output)]


@singledispatch
def convert_layer(layer: Any, x: Any, **_: Any) -> Any:
    """Return the ONNX node or nodes that apply `layer` to `x`."""
    raise OtoflowError(f"the layer {layer.name} is a {type(layer).__name__}, which otoflow cannot export")


@convert_layer.register(keras.Model)
def _convert_model(layer: keras.Model, x: Any, **_: Any) -> Any:
    return layer._run_through_graph(x, lambda sublayer: partial(convert_layer, sublayer))


@convert_layer.register(layers.Dropout)
def _convert_dropout(layer: Any, x: OnnxNode, **_: Any) -> OnnxNode:
    return x


@convert_layer.register(layers.Rescaling)
def _convert_rescaling(layer: Any, x: OnnxNode) -> OnnxNode:
    if np.ndim(layer.scale) == 3 and not layer.offset:  # A weight for each position.
        return create_node("Mul", x, np.moveaxis(layer.scale, -1, 0))
    shape = (-1, 1, 1) if len(layer.input.shape) == 4 else (-1,)
    scale, offset = (np.reshape(values, shape) for values in (layer.scale, layer.offset))
    return create_node("Add", create_node("Mul", x, scale), offset)


@convert_layer.register(layers.ZeroPadding2D)
def _convert_padding(layer: Any, x: OnnxNode) -> OnnxNode:
    (top, bottom), (left, right) = layer.padding
    return OnnxNode("Pad", (x, np.array([0, 0, top, left, 0, 0, bottom, right])))


@convert_layer.register(layers.Conv2D)
@convert_layer.register(layers.DepthwiseConv2D)
def _convert_convolution(layer: Any, x: OnnxNode) -> OnnxNode:
    kernel = np.asarray(layer.kernel)
    if isinstance(layer, layers.DepthwiseConv2D):
        groups = kernel.shape[2]
        kernel = kernel.reshape(*kernel.shape[:2], 1, -1)
    else:
        groups = layer.groups
    bias = layer.bias if layer.use_bias else np.zeros(kernel.shape[-1])
    x, window = _get_window_attributes(layer, x, layer.kernel_size)
    kernel = kernel.transpose(3, 2, 0, 1)
    return _convert_activation(
        layer, create_node("Conv", x, kernel, bias, group=groups, dilations=layer.dilation_rate, **window)
    )


@convert_layer.register(layers.MaxPooling2D)
def _convert_max_pooling(layer: Any, x: OnnxNode) -> OnnxNode:
    # Max pooling pads with minus infinity, which is equivalent to zero padding only after a ReLU.
    x, window = _get_window_attributes(layer, x, layer.pool_size, fold_padding=x.source.operator == "Relu")
    return create_node("MaxPool", x, **window)


@convert_layer.register(layers.AveragePooling2D)
def _convert_average_pooling(layer: Any, x: OnnxNode) -> OnnxNode:
    x, window = _get_window_attributes(layer, x, layer.pool_size, fold_padding=False)
    return create_node("AveragePool", x, **window)


def _get_window_attributes(
    layer: Any, x: OnnxNode, size: tuple[int, int], fold_padding: bool = True
) -> tuple[OnnxNode, dict[str, Any]]:
    """Return the input and attributes of a sliding-window operator. `fold_padding` merges a preceding Pad."""
    window = {"kernel_shape": size, "strides": layer.strides}
    if layer.padding == "same":
        if layer.strides == (1, 1) and all(side % 2 for side in size):
            return x, window | {"pads": [side // 2 for side in size] * 2}
        return x, window | {"auto_pad": "SAME_UPPER"}
    if x.operator == "Pad" and fold_padding:
        return x.source, window | {"pads": x.get_constant(1)[[2, 3, 6, 7]].tolist()}
    return x, window


@convert_layer.register(layers.BatchNormalization)
def _convert_batch_normalisation(layer: Any, x: OnnxNode, **_: Any) -> OnnxNode:
    gamma, beta, mean, variance = (np.asarray(weight, np.float64) for weight in layer.get_weights())
    if x.operator != "Conv":
        return create_node("BatchNormalization", x, gamma, beta, mean, variance, epsilon=layer.epsilon)
    scale = gamma / np.sqrt(variance + layer.epsilon)
    shift = beta - scale * mean
    kernel = x.get_constant(1) * scale[:, None, None, None]
    bias = x.get_constant(2) * scale + shift
    return replace(x, inputs=(x.source, kernel.astype(np.float32), bias.astype(np.float32)))


@convert_layer.register(layers.GroupNormalization)
def _convert_group_normalisation(layer: Any, x: OnnxNode, **_: Any) -> OnnxNode:
    groups = OnnxNode("Reshape", (x, np.array([0, layer.groups, -1])))
    ones = np.ones(layer.groups)
    normalised = create_node("InstanceNormalization", groups, ones, 0 * ones, epsilon=layer.epsilon)
    gamma, beta = (weight[:, None, None] for weight in layer.get_weights())
    return create_node(
        "Add", create_node("Mul", create_node("Reshape", normalised, create_node("Shape", x)), gamma), beta
    )


@convert_layer.register(layers.LayerNormalization)
def _convert_layer_normalisation(layer: Any, x: OnnxNode) -> OnnxNode:
    channels_last = create_node("Transpose", x, perm=(0, 2, 3, 1))
    normalised = create_node("LayerNormalization", channels_last, *layer.get_weights(), epsilon=layer.epsilon)
    return create_node("Transpose", normalised, perm=(0, 3, 1, 2))


@convert_layer.register(layers.PReLU)
def _convert_prelu(layer: Any, x: OnnxNode) -> OnnxNode:
    return create_node("PRelu", x, np.asarray(layer.alpha).transpose(2, 0, 1))


@convert_layer.register(layers.Activation)
def _convert_activation(layer: Any, x: OnnxNode) -> OnnxNode:
    match layer.activation.__name__:
        case "linear":
            return x
        case "relu":
            return create_node("Relu", x)
        case "relu6":
            return create_node("Clip", x, 0, 6)
        case "sigmoid":
            return create_node("Sigmoid", x)
        case "silu":
            return create_node("Mul", x, create_node("Sigmoid", x))
        case "gelu":  # In the form that the runtime fuses.
            return create_node(
                "Mul",
                create_node(
                    "Mul", x, create_node("Add", create_node("Erf", create_node("Div", x, 2**0.5)), 1)
                ),
                0.5,
            )
        case name:
            raise OtoflowError(f"the layer {layer.name} uses {name}, which otoflow cannot export")


@convert_layer.register(layers.GlobalAveragePooling2D)
def _convert_global_average(layer: Any, x: OnnxNode) -> OnnxNode:
    average = create_node("GlobalAveragePool", x)
    return average if layer.keepdims else create_node("Flatten", average)


@convert_layer.register(layers.Reshape)
def _convert_reshape(layer: Any, x: OnnxNode) -> OnnxNode:
    if x.operator != "Flatten" or layer.target_shape[:-1] != (1, 1):
        raise OtoflowError(f"the layer {layer.name} reshapes in a way that otoflow cannot export")
    return x.source


@convert_layer.register(layers.Add)
@convert_layer.register(layers.Multiply)
def _convert_arithmetic(layer: Any, x: list[OnnxNode]) -> OnnxNode:
    return create_node("Add" if isinstance(layer, layers.Add) else "Mul", *x)


@convert_layer.register(layers.Concatenate)
def _convert_concatenation(layer: Any, x: list[OnnxNode]) -> OnnxNode:
    return create_node("Concat", *x, axis=1)


@convert_layer.register(layers.Dense)
def _convert_dense(layer: Any, x: OnnxNode, **_: Any) -> OnnxNode:
    return _convert_activation(
        layer, create_node("Gemm", x, np.asarray(layer.kernel).T, layer.bias, transB=1)
    )
