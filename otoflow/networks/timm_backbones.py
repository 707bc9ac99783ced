"""Pretrained backbones, from a directory in timm's layout.

KerasHub builds ResNet and EfficientNet. The others are built here, since it has no MobileNetV2, pads
DenseNet's stem differently from the network that was trained, and gives neither VGG's stages nor ConvNeXt's
blocks.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, layers
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from otoflow.config.backbones import TENSORS_FILE
from otoflow.errors import OtoflowError

_NON_BACKBONE_NAMES = {"classifier", "fc", "head", "pre_logits", "num_batches_tracked"}


def load_backbone(backbone: str, directory: Path) -> tuple[KerasTensor, list[KerasTensor]]:
    """Return the backbone's input and each stage's output. The file must match its weights one to one."""
    try:
        with safe_open(directory / TENSORS_FILE, "np") as file:
            names = [name for name in file.keys() if _NON_BACKBONE_NAMES.isdisjoint(name.split("."))]  # noqa: SIM118
            file_weight_count = sum(math.prod(file.get_slice(name).get_shape()) for name in names)
            if backbone in _BACKBONE_BUILDERS:
                image = keras.Input((None, None, 3))
                stages = list(_BACKBONE_BUILDERS[backbone](_LayerBuilder(file.get_tensor), image))
            else:
                image, stages = _load_keras_hub_backbone(directory)
        weights = keras.Model(image, stages[-1]).get_weights()
        network_weight_count = sum(weight.size for weight in weights)
        if file_weight_count != network_weight_count:
            raise ValueError(
                f"it has {file_weight_count:,} weights for the network's {network_weight_count:,}"
            )
        if not all(np.isfinite(weight).all() for weight in weights):
            raise ValueError("some are not finite numbers")
    except (SafetensorError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise OtoflowError(
            f"{directory / TENSORS_FILE} does not hold timm's weights of {backbone} "
            f"({cause:.200}); copy it again"
        ) from None
    return image, stages


def _load_keras_hub_backbone(directory: Path) -> tuple[KerasTensor, list[KerasTensor]]:
    import keras_hub  # Importing it takes seconds.

    model = keras_hub.models.Backbone.from_preset(str(directory))
    return model.input, [*list(model.pyramid_outputs.values())[:-1], model.output]


class _LayerBuilder:
    """Applies layers as PyTorch computes them, each with the weights that are stored under its name."""

    def __init__(self, get_tensor: Callable[[str], NDArray[Any]]) -> None:
        self._get_tensor = get_tensor

    def apply_conv(
        self, x: KerasTensor, name: str, width: int | None, size: int, stride: int = 1, bias: bool = False
    ) -> KerasTensor:
        """Apply a convolution with `width` filters, or a depthwise one if `width` is None."""
        # Keras pads a strided window on the far side only, which would shift every later map.
        x = layers.ZeroPadding2D(size // 2)(x) if 1 < stride < size else x
        padding = "valid" if stride > 1 else "same"
        layer_factory = partial(layers.Conv2D, width) if width else layers.DepthwiseConv2D
        layer = layer_factory(size, stride, padding, use_bias=bias, name=name.replace(".", "_"))
        kernel = self._get_tensor(f"{name}.weight").transpose((2, 3, 1, 0) if width else (2, 3, 0, 1))
        x = layer(x)
        layer.set_weights([kernel, self._get_tensor(f"{name}.bias")] if bias else [kernel])
        return x

    def apply_norm(self, x: KerasTensor, name: str, activation: str | None = None) -> KerasTensor:
        layer = layers.BatchNormalization(epsilon=1e-5, name=name.replace(".", "_"))
        x = layer(x)
        parts = ("weight", "bias", "running_mean", "running_var")
        layer.set_weights([self._get_tensor(f"{name}.{part}") for part in parts])
        return layers.Activation(activation)(x) if activation else x

    def apply_layer(self, layer: keras.Layer, x: KerasTensor, *names: str) -> KerasTensor:
        """Apply `layer` with the tensors `names` as its weights, transposed and reshaped."""
        x = layer(x)
        pairs = zip(names, layer.weights, strict=True)
        layer.set_weights([self._get_tensor(name).T.reshape(weight.shape) for name, weight in pairs])
        return x


def _build_vgg(depths: tuple[int, ...], builder: _LayerBuilder, x: KerasTensor) -> Iterator[KerasTensor]:
    layer_index = 0  # timm numbers convolutions, activations and poolings in one sequence.
    for depth, width in zip(depths, (64, 128, 256, 512, 512), strict=True):
        for _ in range(depth):
            x = layers.Activation("relu")(
                builder.apply_conv(x, f"features.{layer_index}", width, 3, bias=True)
            )
            layer_index += 2
        x = layers.MaxPooling2D(2)(x)
        yield x
        layer_index += 1


def _build_densenet(depths: tuple[int, ...], builder: _LayerBuilder, x: KerasTensor) -> Iterator[KerasTensor]:
    x = builder.apply_norm(builder.apply_conv(x, "features.conv0", 64, 7, stride=2), "features.norm0", "relu")
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block, depth in enumerate(depths, 1):
        for number in range(1, depth + 1):
            name = f"features.denseblock{block}.denselayer{number}"
            branch = builder.apply_conv(
                builder.apply_norm(x, f"{name}.norm1", "relu"), f"{name}.conv1", 128, 1
            )
            branch = builder.apply_conv(
                builder.apply_norm(branch, f"{name}.norm2", "relu"), f"{name}.conv2", 32, 3
            )
            x = layers.Concatenate()([x, branch])
        if block < len(depths):
            x = builder.apply_norm(x, f"features.transition{block}.norm", "relu")
            yield x
            x = layers.AveragePooling2D(2)(
                builder.apply_conv(x, f"features.transition{block}.conv", x.shape[-1] // 2, 1)
            )
    yield builder.apply_norm(x, "features.norm5", "relu")


def _build_mobilenetv2(builder: _LayerBuilder, x: KerasTensor) -> Iterator[KerasTensor]:
    x = builder.apply_norm(builder.apply_conv(x, "conv_stem", 32, 3, stride=2), "bn1", "relu6")
    x = builder.apply_norm(builder.apply_conv(x, "blocks.0.0.conv_dw", None, 3), "blocks.0.0.bn1", "relu6")
    x = builder.apply_norm(builder.apply_conv(x, "blocks.0.0.conv_pw", 16, 1), "blocks.0.0.bn2")
    groups = ((2, 24, 2), (3, 32, 2), (4, 64, 2), (3, 96, 1), (3, 160, 2), (1, 320, 1))
    for group, (depth, width, stride) in enumerate(groups, 1):
        if stride > 1:
            yield x
        for number in range(depth):
            name = f"blocks.{group}.{number}"
            branch = builder.apply_norm(
                builder.apply_conv(x, f"{name}.conv_pw", 6 * x.shape[-1], 1), f"{name}.bn1", "relu6"
            )
            branch = builder.apply_conv(branch, f"{name}.conv_dw", None, 3, stride=1 if number else stride)
            branch = builder.apply_conv(
                builder.apply_norm(branch, f"{name}.bn2", "relu6"), f"{name}.conv_pwl", width, 1
            )
            branch = builder.apply_norm(branch, f"{name}.bn3")
            x = layers.Add()([x, branch]) if number else branch
    yield builder.apply_norm(builder.apply_conv(x, "conv_head", 1280, 1), "bn2", "relu6")


def _build_convnext(depths: tuple[int, ...], builder: _LayerBuilder, x: KerasTensor) -> Iterator[KerasTensor]:
    def apply_layer_norm(x: KerasTensor, name: str) -> KerasTensor:
        return builder.apply_layer(
            layers.LayerNormalization(epsilon=1e-6), x, f"{name}.weight", f"{name}.bias"
        )

    def apply_dense(x: KerasTensor, name: str, width: int) -> KerasTensor:
        return builder.apply_layer(layers.Conv2D(width, 1), x, f"{name}.weight", f"{name}.bias")

    x = apply_layer_norm(builder.apply_conv(x, "stem.0", 96, 4, stride=4, bias=True), "stem.1")
    for stage, (depth, width) in enumerate(zip(depths, (96, 192, 384, 768), strict=True)):
        if stage:
            name = f"stages.{stage}.downsample"
            x = builder.apply_conv(
                apply_layer_norm(x, f"{name}.0"), f"{name}.1", width, 2, stride=2, bias=True
            )
        for number in range(depth):
            name = f"stages.{stage}.blocks.{number}"
            branch = apply_layer_norm(
                builder.apply_conv(x, f"{name}.conv_dw", None, 7, bias=True), f"{name}.norm"
            )
            branch = apply_dense(branch, f"{name}.mlp.fc1", 4 * width)
            branch = layers.Activation("gelu", name=f"block{stage}_{number}_widest")(branch)
            branch = apply_dense(branch, f"{name}.mlp.fc2", width)
            branch = builder.apply_layer(layers.DepthwiseConv2D(1, use_bias=False), branch, f"{name}.gamma")
            x = layers.Add()([x, branch])
        yield x


_BACKBONE_BUILDERS: dict[str, Callable[[_LayerBuilder, KerasTensor], Iterator[KerasTensor]]] = {
    "vgg16": partial(_build_vgg, (2, 2, 3, 3, 3)),
    "vgg19": partial(_build_vgg, (2, 2, 4, 4, 4)),
    "densenet121": partial(_build_densenet, (6, 12, 24, 16)),
    "densenet201": partial(_build_densenet, (6, 12, 48, 32)),
    "mobilenetv2": _build_mobilenetv2,
    "convnext_tiny": partial(_build_convnext, (3, 3, 9, 3)),
}
