"""Training with batch normalisation, which mixes patients and so is only for runs without privacy.

For the first half of the rounds each batch is normalised by its own statistics, and the sites' moments are
pooled. For the second half the statistics are frozen, so that training and serving use the same network
whatever the differences between sites. The method is known as FixBN.
"""

import math
from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from otoflow.config.recipe import Recipe
from otoflow.networks.keras_conversion import find_trainable_batch_norms, get_moving_statistics
from otoflow.privacy.clipping import Array, ClippedSum, add_clipped, append_loss_sum
from otoflow.privacy.gradients import LossFunction, assign_variables, compute_flat_gradient, flatten_variables

ExampleLoader = Callable[[int], tuple[NDArray[np.uint8], Array]]
"""Maps an image's row index to its pixels [1, S, S, 3] and its targets [L]."""


class BatchGradients:
    """Clips each batch's mean gradient, and weights it by the batch's share of the sampled units."""

    def __init__(
        self,
        model: keras.Model,
        loss: LossFunction,
        unit_sizes: NDArray[np.integer],
        recipe: Recipe,
        freezes_statistics: bool,
    ) -> None:
        self._model = model
        self._unit_sizes = unit_sizes
        self._freezes_statistics = freezes_statistics
        self._batch_size = recipe.stages[-1].batch_size
        self._rng = np.random.default_rng(recipe.seed)
        for layer in find_trainable_batch_norms(model):
            layer.momentum = 0  # Its statistics are then those of the last batch.
        self._compute_batch_gradient = tf.function(
            partial(compute_flat_gradient, model, loss, training=not freezes_statistics),
            [tf.TensorSpec(model.input_shape, tf.uint8), tf.TensorSpec(model.output_shape)],
            autograph=False,
        )

    def __call__(
        self, load_example: ExampleLoader, weights: Array, sample_mask: NDArray[np.bool_], clip_norm: float
    ) -> ClippedSum:
        """Return the summed gradient of the units in the mask `sample_mask`, followed by the loss.

        Unless the statistics are frozen, the loss is preceded by the image count, the summed means and
        the
        summed second moments.
        """
        assign_variables(self._model.trainable_variables, weights)
        statistics = get_moving_statistics(self._model)
        gradient_total = np.zeros(weights.size)
        moments = np.zeros(1 + flatten_variables(statistics).size)
        losses: list[float] = []
        # Normalising a batch of one ear's frames would remove its finding, so the images are shuffled.
        rows = self._rng.permutation(np.flatnonzero(sample_mask.repeat(self._unit_sizes))).tolist()
        for start in range(0, len(rows), self._batch_size):
            batch = rows[start : start + self._batch_size]
            views, targets = zip(*map(load_example, batch), strict=True)
            gradient, loss = self._compute_batch_gradient(np.concatenate(views), np.stack(targets))
            add_clipped(gradient_total, gradient.numpy(), clip_norm * len(batch), len(batch))
            means, variances = flatten_variables(statistics).reshape(2, -1)
            moments += len(batch) * np.concatenate([[1], means, variances + means**2])
            losses += [float(loss)] * len(batch)
        units_per_image = sample_mask.sum() / max(len(rows), 1)
        scaled_total = units_per_image * append_loss_sum(gradient_total, np.array(losses), clip_norm).total
        return ClippedSum(
            scaled_total if self._freezes_statistics else np.insert(scaled_total, -1, moments), math.inf
        )
