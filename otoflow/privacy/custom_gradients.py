"""Layers of one image, with hand-written gradients that are faster on a CPU than TensorFlow's.

Keras builds PReLU and group normalisation from many passes over the feature map. TensorFlow's gradient of
max pooling is not vectorised.
"""

import math
from typing import Any

import keras
import tensorflow as tf


def install_custom_gradients(layer: Any) -> None:
    """Recursively replace the `call` of each supported layer. The batch size must then be 1."""
    if isinstance(layer, keras.layers.PReLU) and layer.shared_axes == [1, 2]:
        layer.call = lambda x, **_: _apply_prelu(x, tf.reshape(layer.alpha, [-1]))
    elif isinstance(layer, keras.layers.GroupNormalization) and layer.axis == -1:
        normalise = tf.custom_gradient(lambda *tensors: _apply_group_normalisation(layer, *tensors))
        layer.call = lambda x, **_: normalise(x, *map(tf.convert_to_tensor, (layer.gamma, layer.beta)))
    elif _is_halving_max_pool(layer):
        layer.call = lambda x, **_: _apply_pair_maximum(_apply_pair_maximum(x, axis=1), axis=2)
    for sublayer in getattr(layer, "layers", ()):
        install_custom_gradients(sublayer)


def _is_halving_max_pool(layer: Any) -> bool:
    return (
        isinstance(layer, keras.layers.MaxPooling2D)
        and layer.pool_size == layer.strides == (2, 2)
        and layer.data_format == "channels_last"
        and all(side % 2 == 0 for side in layer.input.shape[1:3])
    )


def _apply_pair_maximum(x: tf.Tensor, axis: int) -> tf.Tensor:
    """Return the maximum of each pair of neighbours along `axis`. In a tie, the first gets the gradient."""

    @tf.custom_gradient
    def compute_maximum(pairs: tf.Tensor) -> Any:
        first, second = tf.split(pairs, 2, 1)

        def compute_gradient(upstream: tf.Tensor) -> tf.Tensor:
            second_gradient = tf.raw_ops.ReluGrad(gradients=upstream, features=second - first)
            return tf.concat([upstream - second_gradient, second_gradient], 1)

        return tf.maximum(first, second), compute_gradient

    shape = x.shape.as_list()
    shape[axis] //= 2
    return tf.reshape(compute_maximum(tf.reshape(x, [math.prod(shape[: axis + 1]), -1])), shape)


def _sum_by_channel(x: tf.Tensor) -> tf.Tensor:
    """Return the sums [C] of `x` [1, H, W, C], with a kernel that is faster than `reduce_sum`'s."""
    return tf.raw_ops.BiasAddGrad(out_backprop=x)


@tf.custom_gradient
def _apply_prelu(x: tf.Tensor, alpha: tf.Tensor) -> Any:
    positive = tf.nn.relu(x)
    negative = x - positive

    def compute_gradient(upstream: tf.Tensor) -> Any:
        relu_gradient = tf.raw_ops.ReluGrad(gradients=upstream, features=positive)
        return relu_gradient + (upstream - relu_gradient) * alpha, _sum_by_channel(upstream * negative)

    return positive + negative * alpha, compute_gradient


def _apply_group_normalisation(layer: Any, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> Any:
    _, height, width, channels = tf.ensure_shape(x, (1, None, None, None)).shape

    def compute_group_means(sums: tf.Tensor) -> tf.Tensor:
        means = tf.reduce_mean(tf.reshape(sums, [layer.groups, -1]), 1) / (height * width)
        return tf.gather(means, tf.range(channels) // (channels // layer.groups))

    centred = tf.nn.bias_add(x, -compute_group_means(_sum_by_channel(x)))
    inverse_stddev = tf.math.rsqrt(compute_group_means(_sum_by_channel(centred * centred)) + layer.epsilon)

    def compute_gradient(upstream: tf.Tensor) -> Any:
        gamma_gradient, beta_gradient = (
            _sum_by_channel(upstream * centred) * inverse_stddev,
            _sum_by_channel(upstream),
        )
        x_gradient = upstream * (gamma * inverse_stddev) - centred * (
            inverse_stddev**2 * compute_group_means(gamma * gamma_gradient)
        )
        return (
            tf.nn.bias_add(x_gradient, -inverse_stddev * compute_group_means(gamma * beta_gradient)),
            gamma_gradient,
            beta_gradient,
        )

    return tf.nn.bias_add(centred * (gamma * inverse_stddev), beta), compute_gradient
