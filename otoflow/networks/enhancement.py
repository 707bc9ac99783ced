"""Method B's noise reduction and its brightness and contrast enhancement, as a network's first layer.

As part of the graph, it applies to training, sites and serving alike. The paper gives no formula, so this
one is otoflow's.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from otoflow.networks.onnx_converter import OnnxNode, convert_layer, create_node

TARGET_MEAN = 128.0
TARGET_STDDEV = 51.0
"""The target grey levels of the illuminated region. It moves half way to them, so that a dim ear stays
dimmer than a bright one and augmented contrast is not undone."""
MIN_STDDEV = 5.0
BACKGROUND_LEVEL = 10.0
FOREGROUND_LEVEL = 30.0
"""Between these grey levels a pixel passes from the unchanged background to the illuminated region."""

_GAUSSIAN_KERNEL = np.tile(np.outer([1, 2, 1], [1, 2, 1]) / 16, (3, 1, 1, 1)).astype(np.float32)


@keras.saving.register_keras_serializable("otoflow")
class Enhancement(keras.layers.Layer):
    """[N, S, S, 3] -> the same shape, with values from 0 to 255. Images in a batch are independent."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings | {"dtype": "float32"})  # Its sums overflow half precision.

    def call(self, pixels: Any) -> Any:
        padded = ops.pad(ops.cast(pixels, "float32"), ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
        x = ops.depthwise_conv(padded, _GAUSSIAN_KERNEL.transpose(2, 3, 0, 1))
        grey = ops.mean(x, -1, keepdims=True)
        foreground_mask = ops.clip((grey - BACKGROUND_LEVEL) / (FOREGROUND_LEVEL - BACKGROUND_LEVEL), 0, 1)
        pixel_weights = foreground_mask / (ops.mean(foreground_mask, (1, 2), keepdims=True) + 1e-6)
        mean = ops.mean(pixel_weights * grey, (1, 2), keepdims=True)
        stddev = ops.sqrt(ops.mean(pixel_weights * (grey - mean) ** 2, (1, 2), keepdims=True))
        gain = ops.sqrt(TARGET_STDDEV / ops.maximum(stddev, MIN_STDDEV))
        return x + foreground_mask * (ops.clip((x - mean) * gain + (mean + TARGET_MEAN) / 2, 0, 255) - x)

    def compute_output_spec(self, pixels: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(pixels.shape, "float32")


@convert_layer.register(Enhancement)
def _convert_enhancement(layer: Enhancement, pixels: OnnxNode) -> OnnxNode:
    padded = OnnxNode("Pad", (pixels, np.array([0, 0, 1, 1] * 2)), {"mode": "reflect"})
    x = create_node("Conv", padded, _GAUSSIAN_KERNEL, group=3)
    grey = create_node("ReduceMean", x, axes=[1])
    foreground_mask = create_node(
        "Clip",
        create_node("Div", create_node("Sub", grey, BACKGROUND_LEVEL), FOREGROUND_LEVEL - BACKGROUND_LEVEL),
        0,
        1,
    )
    pixel_weights = create_node(
        "Div", foreground_mask, create_node("Add", create_node("GlobalAveragePool", foreground_mask), 1e-6)
    )
    mean = create_node("GlobalAveragePool", create_node("Mul", pixel_weights, grey))
    variance = create_node(
        "GlobalAveragePool",
        create_node("Mul", pixel_weights, create_node("Pow", create_node("Sub", grey, mean), 2)),
    )
    gain = create_node(
        "Sqrt",
        create_node("Div", TARGET_STDDEV, create_node("Max", create_node("Sqrt", variance), MIN_STDDEV)),
    )
    adjusted = create_node(
        "Add",
        create_node("Mul", create_node("Sub", x, mean), gain),
        create_node("Div", create_node("Add", mean, TARGET_MEAN), 2),
    )
    return create_node(
        "Add",
        x,
        create_node("Mul", foreground_mask, create_node("Sub", create_node("Clip", adjusted, 0, 255), x)),
    )
