"""Gradients of any Keras model, clipped per patient over all of their images.

A patient's loss is summed over images and divided by the square root of the image count; an image's
views are averaged first. Each image is a separate batch in inference mode, so its gradient depends on
no other patient. That is also fastest on a CPU: one image's activations fit in a core's cache, and each
core processes one patient.
"""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from otoflow.parallel import get_core_count
from otoflow.privacy.clipping import Array, ClippedSum, add_clipped, append_loss_sum
from otoflow.privacy.custom_gradients import install_custom_gradients

LossFunction = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
"""(targets [N, L], logits [N, L]) -> each row's loss [N], about 1 for each misclassified label."""
UnitExampleLoader = Callable[[int], Iterable[tuple[NDArray[Any], Array]]]
"""A patient's index -> for each of their images, its views [V, ...] and its targets [L]."""

MAX_CONCURRENT_WEIGHTS = 1 << 28
"""The most gradient values in memory at once. It limits how many patients are processed in parallel."""


class NetworkGradients:
    """Per-patient clipped gradients with respect to a model's flattened trainable variables.

    The model is modified in place, and must not be used for anything else afterwards.
    """

    def __init__(self, model: keras.Model, loss: LossFunction, views: int) -> None:
        def compute_image_gradient(inputs: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return compute_flat_gradient(model, loss, inputs, targets[None], training=False)

        if views == 1:
            install_custom_gradients(model)
        self._variables = model.trainable_variables
        # Running a graph in the calling thread keeps it in one core's cache, but supports only one device.
        self._executor_type = "" if tf.config.get_visible_devices("GPU") else "SINGLE_THREADED_EXECUTOR"
        self._compute_image_gradient = tf.function(
            compute_image_gradient, autograph=False
        ).get_concrete_function(
            tf.TensorSpec((views, *model.input_shape[1:]), model.inputs[0].dtype),
            tf.TensorSpec(model.output_shape[1:]),
        )

    def __call__(
        self,
        load_examples: UnitExampleLoader,
        weights: Array,
        sample_mask: NDArray[np.bool_],
        clip_norm: float,
    ) -> ClippedSum:
        """Return the sum of the clipped gradients at `weights` of the patients in `sample_mask`."""
        assign_variables(self._variables, weights)
        total = np.zeros(weights.size)
        total_lock = threading.Lock()

        def compute_example_gradient(example: tuple[NDArray[Any], Array]) -> Any:
            tensors = [tf.constant(values) for values in example]
            with tf.experimental.function_executor_type(self._executor_type):
                return self._compute_image_gradient(*tensors)

        def accumulate_patient(patient_index: int) -> float:
            image_results = map(compute_example_gradient, load_examples(patient_index))
            gradient, loss = next(image_results)
            image_count = 1
            for image_gradient, image_loss in image_results:
                gradient = gradient + image_gradient
                loss = loss + image_loss
                image_count += 1
            with total_lock:
                add_clipped(
                    total, np.frombuffer(memoryview(gradient), np.float32), clip_norm, image_count**-0.5
                )
            return float(loss) / image_count

        worker_count = max(1, min(get_core_count(), MAX_CONCURRENT_WEIGHTS // weights.size))
        with ThreadPoolExecutor(worker_count) as pool:
            losses = list(pool.map(accumulate_patient, np.flatnonzero(sample_mask).tolist()))
        return append_loss_sum(total, np.array(losses), clip_norm)


def compute_flat_gradient(
    model: keras.Model, loss: LossFunction, inputs: tf.Tensor, targets: tf.Tensor, training: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the flattened gradient [W] of the mean loss over `inputs`, and that loss."""
    with tf.GradientTape() as tape:
        mean_loss = tf.reduce_mean(loss(targets, model(inputs, training=training)))
    gradients = tape.gradient(mean_loss, model.trainable_variables)
    return tf.concat([tf.reshape(gradient, [-1]) for gradient in gradients], 0), mean_loss


def flatten_variables(variables: Sequence[Any]) -> NDArray[np.float32]:
    """Return the values of `variables`, concatenated into one vector."""
    return np.concatenate([np.ravel(variable) for variable in variables], dtype=np.float32)


def assign_variables(variables: Sequence[Any], weights: Array) -> None:
    """Set `variables` from the vector `weights`. It is the inverse of `flatten_variables`."""
    end_offsets = np.cumsum([math.prod(variable.shape) for variable in variables])
    if end_offsets[-1] != weights.size:
        raise ValueError(f"the model has {end_offsets[-1]} weights, not {weights.size}")
    for variable, values in zip(variables, np.split(weights, end_offsets[:-1]), strict=True):
        variable.assign(values.reshape(variable.shape).astype(np.float32, copy=False))
