"""Batch norms folded into their convolutions: Keras's arithmetic, in fewer passes over memory."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops


def fold_batch_norms(model: keras.Model) -> keras.Model:
    """Return `model`, sharing its weights, with each frozen batch norm folded into its convolution."""
    norms_by_convolution = {}
    for candidate in model.layers:
        if isinstance(candidate, layers.BatchNormalization) and not candidate.trainable:
            producer = candidate.input._keras_history.operation
            if (
                type(producer) is layers.Conv2D
                and producer.activation is keras.activations.linear
                and {node.operation for node in producer._outbound_nodes} == {candidate}
            ):
                norms_by_convolution[producer] = candidate

    def call_layer(layer: keras.Layer, x: Any, **options: Any) -> Any:
        if isinstance(layer, keras.Model):
            return fold_batch_norms(layer)(x)
        if layer in norms_by_convolution:
            return _NormalisedConvolution(layer, norms_by_convolution[layer])(x)
        return x if layer in norms_by_convolution.values() else layer(x, **options)

    return keras.models.clone_model(model, clone_function=lambda layer: layer, call_function=call_layer)


class _NormalisedConvolution(keras.Layer):
    """Scaling the kernel costs far less than scaling every feature map, forwards and backwards."""

    def __init__(self, convolution: layers.Conv2D, norm: layers.BatchNormalization) -> None:
        super().__init__(autocast=False)
        self.convolution = convolution
        self._scale = np.asarray(norm.gamma) / np.sqrt(np.asarray(norm.moving_variance) + norm.epsilon)
        self._shift = np.asarray(norm.beta) - np.asarray(norm.moving_mean) * self._scale
        self.built = True

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.convolution.compute_output_shape(shape)

    def call(self, x: Any) -> Any:
        layer = self.convolution
        bias = layer.bias * self._scale + self._shift if layer.use_bias else self._shift
        x, kernel, bias = (
            ops.cast(tensor, layer.compute_dtype) for tensor in (x, layer.kernel * self._scale, bias)
        )
        return _add_bias(layer.convolution_op(x, kernel), bias)


def _add_bias(x: Any, bias: Any) -> Any:
    if keras.backend.backend() != "tensorflow":
        return ops.add(x, bias)
    import tensorflow as tf

    return tf.nn.bias_add(x, bias)  # TensorFlow fuses this operation with the convolution.
