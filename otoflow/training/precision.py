"""Reduced precision in the backbone, and the checks that it must pass. Weights are always float32."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from otoflow.array_types import Features
from otoflow.config.recipe import Recipe
from otoflow.images.decode import Pixels
from otoflow.networks.devices import should_compile_with_xla

FULL_PRECISION = "float32"
MIN_GRADIENT_COSINE = 0.7
"""Between the gradients at the two precisions. Above it, the rounding error is smaller than the gradient."""
LOSS_TOLERANCE = 0.05
"""How much higher the validation loss may be in float32, which is served, than it was in training."""


def select_precision(recipe: Recipe, backbone: keras.Model, devices: Sequence[str]) -> str:
    """Return the recipe's precision or, for `auto`, the fastest on this hardware."""
    if recipe.precision != "auto":
        return recipe.precision
    if any("gpu" in device.lower() for device in devices):
        return "mixed_float16"
    # On a CPU, Fenet5's narrow layers gain nothing, and depthwise convolutions take twice as long.
    has_depthwise = any(type(layer) is keras.layers.DepthwiseConv2D for layer in backbone.layers)
    if not recipe.encoder.pretrained or has_depthwise:
        return FULL_PRECISION
    cpu_info = Path("/proc/cpuinfo")
    return "mixed_bfloat16" if cpu_info.exists() and "avx512_bf16" in cpu_info.read_text() else FULL_PRECISION


@contextmanager
def use_precision(precision: str, backbone: keras.Model) -> Iterator[None]:
    """Set the dtype policy of the layers of `backbone` to `precision` within the context."""
    for layer in backbone.layers:
        layer.dtype_policy = precision
    try:
        yield
    finally:
        for layer in backbone.layers:
            layer.dtype_policy = FULL_PRECISION


def is_gradient_accurate(precision: str, encoder: keras.Model, backbone: keras.Model, pixels: Pixels) -> bool:
    """Return whether the gradient in `precision` has the direction of float32's, on the images `pixels`.

    The gradient is that of a random projection of the embeddings, since an untrained head
    backpropagates zero.
    """
    projection = np.random.default_rng(0).standard_normal((len(pixels), encoder.output.shape[1]), np.float32)

    def compute_unit_gradient() -> Features:
        recorder = _GradientRecorder()
        model = _InferenceModel(encoder)
        model.compile(
            recorder,
            _compute_projection_loss,
            run_eagerly=not should_compile_with_xla(),
            jit_compile=should_compile_with_xla(),
        )
        model.train_on_batch(pixels, projection * len(pixels) / np.linalg.norm(projection))
        gradient = np.concatenate([np.ravel(part.numpy()) for part in recorder.gradients])
        return gradient / np.linalg.norm(gradient)

    float32_gradient = compute_unit_gradient()
    with use_precision(precision, backbone):
        return bool(compute_unit_gradient() @ float32_gradient >= MIN_GRADIENT_COSINE)


def is_loss_accurate(reduced_loss: float, float32_loss: float) -> bool:
    """Return whether `float32_loss` is within the tolerance of `reduced_loss`."""
    return float32_loss <= (1 + LOSS_TOLERANCE) * reduced_loss + 0.005


def _compute_projection_loss(projection: Any, embeddings: Any) -> Any:
    return ops.sum(projection * embeddings, -1)


class _InferenceModel(keras.Model):
    """Runs `encoder` in inference mode even in a training step, so that no statistic or seed changes."""

    def __init__(self, encoder: keras.Model) -> None:
        super().__init__(name="inference")
        self.encoder = encoder
        self.built = True

    def call(self, pixels: Any) -> Any:
        return ops.cast(self.encoder(pixels, training=False), FULL_PRECISION)


class _GradientRecorder(keras.optimizers.Optimizer):
    """Stores the gradients and updates no weight. Keras has no other backend-neutral access to them."""

    def __init__(self) -> None:
        super().__init__(learning_rate=0.0, name="gradient_recorder")

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.gradients = self.add_optimizer_variables(variables, "gradient")

    def update_step(self, gradient: Any, variable: keras.Variable, learning_rate: Any) -> None:
        self.assign(self.gradients[self._get_variable_index(variable)], gradient)
