"""Creates a round's gradient function: for a linear head, a head with hidden units, or the whole network."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from otoflow.config.recipe import OutputActivation, Recipe
from otoflow.federation.client.dataset import SiteDataset
from otoflow.federation.client.egress import GradientFunction
from otoflow.federation.protocol.plan import Phase
from otoflow.images.augment import create_augmented_view
from otoflow.model.parameters import BIAS_INPUT, NetworkParameters
from otoflow.privacy.clipping import Array, Arrays, ClippedSum
from otoflow.privacy.linear import LinearGradients
from otoflow.training.loss import compute_cross_entropy, create_weighted_loss


def create_gradient_function(
    dataset: SiteDataset,
    recipe: Recipe,
    labels: Sequence[str],
    fixed_arrays: Arrays,
    basis: Array | None,
    phase: Phase,
) -> GradientFunction:
    """Return the function that computes clipped gradient sums, in the order of the flattened weights.

    Classes are not weighted: clipping would cancel the weights, and calibration corrects for
    prevalence.

    Args:
        dataset: The training units.
        recipe: The run's recipe.
        labels: The labels to train, in output order.
        fixed_arrays: The network's arrays that are not trained, such as `scale` and `offset`.
        basis: The public projection for a linear head, if any.
        phase: Which layers the round trains.
    """
    targets = dataset.get_targets(labels)
    if phase == "head" and not recipe.head.hidden_units:
        inputs = dataset.compute_head_inputs(recipe, fixed_arrays["scale"], fixed_arrays["offset"], basis)
        inputs = np.pad(inputs, ((0, 0), (0, 1)), constant_values=BIAS_INPUT)
        return LinearGradients(
            inputs, dataset.unit_sizes, partial(compute_loss_and_gradient, targets, recipe.output)
        )
    network = replace(
        NetworkParameters.create_untrained(recipe, len(fixed_arrays["scale"]), len(labels)), **fixed_arrays
    )
    return _create_tensorflow_gradient_function(dataset, recipe, targets, network, phase)


def compute_loss_and_gradient(targets: Array, output: OutputActivation, logits: Array) -> tuple[Array, Array]:
    """Return each image's loss and its gradient with respect to `logits`."""
    losses, derivatives = compute_cross_entropy(targets, logits, output)
    loss_scale = _compute_loss_scale(output, targets.shape[1])
    return loss_scale * losses, loss_scale * derivatives


def create_training_loss(output: OutputActivation, labels: int) -> Any:
    """Return the TensorFlow equivalent of the loss in `compute_loss_and_gradient`."""
    return create_weighted_loss(np.full((2, labels), _compute_loss_scale(output, labels), np.float32), output)


def _compute_loss_scale(output: OutputActivation, labels: int) -> int:
    """Return the factor that makes an image's loss about 1 for each misclassified label."""
    return labels if output == "sigmoid" else 1


def _create_tensorflow_gradient_function(
    dataset: SiteDataset, recipe: Recipe, targets: Array, network: NetworkParameters, phase: Phase
) -> GradientFunction:
    from otoflow.federation.client.batch_gradients import BatchGradients
    from otoflow.networks.keras_conversion import build_keras_classifier, build_keras_head
    from otoflow.privacy.gradients import NetworkGradients

    unit_rows = dataset.get_unit_ranges()
    loss = create_training_loss(recipe.output, targets.shape[1])
    if phase == "head":
        features = dataset.load_view_features(recipe)
        return partial(
            NetworkGradients(build_keras_head(recipe, network), loss, 1 + recipe.augmentation.views),
            lambda unit: ((features[row], targets[row]) for row in unit_rows[unit]),
        )

    def load_example(view_index: int, row: int) -> tuple[Any, Array]:
        pixels = dataset.load_pixels(row, recipe)
        image_hash = dataset.images[row].image
        return create_augmented_view(pixels, image_hash, view_index, recipe.augmentation)[None], targets[row]

    # Each local step uses the next augmented view of its images.
    view_indices = itertools.count(1) if recipe.augmentation.views else itertools.repeat(0)
    model = build_keras_classifier(recipe, network)
    if phase != "whole":
        batch_gradients = BatchGradients(
            model, loss, dataset.unit_sizes, recipe, freezes_statistics=phase == "frozen_batches"
        )
        return lambda *step_arguments: batch_gradients(
            partial(load_example, next(view_indices)), *step_arguments
        )
    patient_gradients = NetworkGradients(model, loss, 1)

    def compute_gradients(weights: Array, sample_mask: Any, clip_norm: float) -> ClippedSum:
        load_view = partial(load_example, next(view_indices))
        return patient_gradients(
            lambda unit: map(load_view, unit_rows[unit]), weights, sample_mask, clip_norm
        )

    return compute_gradients
