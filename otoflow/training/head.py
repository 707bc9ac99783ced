"""Fitting a recipe's head to cached features, in NumPy. It is too fast to need a checkpoint."""

import itertools
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from otoflow import progress
from otoflow.array_types import Features, Floats
from otoflow.config.recipe import Recipe, TrainingStage
from otoflow.data.dataset import Targets
from otoflow.model.evaluation_results import TrainingHistory
from otoflow.model.parameters import NetworkParameters
from otoflow.training.early_stopping import LossCurves
from otoflow.training.loss import compute_class_weights, compute_cross_entropy

_BLOCK_IMAGE_COUNT = 256
"""The number of images whose features are in memory at once while their moments are summed."""


@dataclass(frozen=True)
class EncodedImages:
    """Images as cached features, with their targets and sample weights."""

    features: Features
    """[N, views, D]"""
    targets: Targets
    """[N, L]"""
    weights: Floats
    """Sample weights [N]."""

    def __getitem__(self, rows: slice) -> EncodedImages:
        return EncodedImages(self.features[rows], self.targets[rows], self.weights[rows])


def fit_head(
    recipe: Recipe, training: EncodedImages, validation: EncodedImages
) -> tuple[NetworkParameters, TrainingHistory, list[int]]:
    """Run the recipe's head stages. Return the network, its history and each stage's best epoch count.

    Each stage ends at its best epoch on `validation`. That loss has no class weights: with them,
    one image of a rare label would decide when to stop. A penalised linear head is convex and
    cannot overshoot its optimum, so it runs to its last epoch.
    """
    is_convex = recipe.head.l2 > 0 and not recipe.head.hidden_units
    network = initialise_head(recipe, training.features, training.targets.shape[1])
    history = TrainingHistory()
    best_epoch_counts = []
    rng = np.random.default_rng(recipe.seed)
    for stage in (candidate for candidate in recipe.stages if candidate.train == "head"):
        curves = LossCurves()
        for epoch_network, loss in _run_epochs(network, recipe, stage, training, rng):
            losses, _ = compute_cross_entropy(
                validation.targets, epoch_network.compute_logits(validation.features[:, 0]), recipe.output
            )
            is_best = curves.record_epoch(loss, np.average(losses, weights=validation.weights))
            if is_best or is_convex:
                network = deepcopy(epoch_network)
                best_epoch_count = curves.epoch_count
            is_finished = curves.is_complete(stage) and not is_convex
            progress.report_progress(
                "Training the head", stage.epochs if is_finished else curves.epoch_count, stage.epochs
            )
            if is_finished:
                break
        history = curves.extend_history(history)
        best_epoch_counts.append(best_epoch_count)
    return network, history, best_epoch_counts


def refit_head(recipe: Recipe, images: EncodedImages, epoch_counts: Sequence[int]) -> NetworkParameters:
    """Return a new head fitted to `images`, with each stage run for its entry in `epoch_counts`."""
    network = initialise_head(recipe, images.features, images.targets.shape[1])
    rng = np.random.default_rng(recipe.seed)
    for stage, epoch_count in zip(recipe.stages, epoch_counts, strict=True):
        *_, (network, _) = itertools.islice(_run_epochs(network, recipe, stage, images, rng), epoch_count)
    return network


def initialise_head(recipe: Recipe, features: Features, label_count: int) -> NetworkParameters:
    """Return an untrained head that standardises `features` [N, V, D]."""
    image_count, view_count, feature_count = features.shape
    mean = features.mean((0, 1), np.float64).astype(np.float32)
    centred = (
        features[start : start + _BLOCK_IMAGE_COUNT] - mean
        for start in range(0, image_count, _BLOCK_IMAGE_COUNT)
    )
    block_sums = (np.einsum("nvd,nvd->d", block, block) for block in centred)
    variance = sum(block_sums, np.zeros(feature_count)) / (image_count * view_count)
    # The floor keeps a feature that is always zero in training from dominating when it is not.
    variance += 1e-3 * np.median(variance) + 1e-8
    # At unit length a linear head's weights learn no faster than its bias, however wide the embedding is.
    scale = (variance * (1 if recipe.head.hidden_units else feature_count)) ** -0.5
    return NetworkParameters(
        **replace(
            NetworkParameters.create_untrained(recipe, feature_count, label_count),
            scale=scale,
            offset=-mean * scale,
        ).to_arrays()
    )


def _run_epochs(
    initial_network: NetworkParameters,
    recipe: Recipe,
    stage: TrainingStage,
    images: EncodedImages,
    rng: np.random.Generator,
) -> Iterator[tuple[NetworkParameters, float]]:
    """Run Adam (Kingma and Ba, 2015), yielding the network and its unweighted loss after each epoch."""
    network = deepcopy(initial_network)
    targets = images.targets
    _, view_count, feature_count = images.features.shape
    flat_features = images.features.reshape(-1, feature_count)
    sample_weights = images.weights / images.weights.mean()
    label_weights = compute_class_weights(
        sample_weights @ (targets == 1), sample_weights @ (targets == 0), recipe.output
    )
    moments = [(np.zeros_like(layer), np.zeros_like(layer)) for layer in network.layers]
    batch_boundaries = range(stage.batch_size, len(flat_features), stage.batch_size)
    steps = itertools.count(1)
    for _ in range(stage.epochs):
        total_loss = 0.0
        batches = np.split(rng.permutation(len(flat_features)), batch_boundaries)
        for rows, step in zip(batches, steps, strict=False):
            weights = label_weights[:, None] * sample_weights[rows // view_count, None]
            logits, layer_gradients = compute_head_gradients(
                network, recipe, flat_features[rows], targets[rows // view_count], weights, rng
            )
            total_loss += float(
                compute_cross_entropy(targets[rows // view_count], logits, recipe.output)[0].sum()
            )
            step_size = recipe.get_learning_rate(stage) * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
            if stage.decay:
                total_step_count = stage.epochs * len(batches)
                step_size *= (1 + float(np.cos(np.pi * (step - 1) / total_step_count))) / 2
            for layer, gradient, (first_moment, second_moment) in zip(
                network.layers, layer_gradients, moments, strict=True
            ):
                first_moment += 0.1 * (gradient - first_moment)
                second_moment += 0.001 * (gradient * gradient - second_moment)
                layer -= step_size * first_moment / (np.sqrt(second_moment) + 1e-7)
        yield network, total_loss / len(flat_features)


def compute_head_gradients(
    network: NetworkParameters,
    recipe: Recipe,
    batch: Features,
    targets: Targets,
    weights: Floats,
    rng: np.random.Generator,
) -> tuple[Floats, list[Floats]]:
    """Return the logits of `batch` [B, D] and the penalised loss's gradient for each layer.

    `batch` is standardised in place.
    """
    batch *= network.scale
    batch += network.offset
    activations = batch
    if network.hidden_kernel is not None and network.hidden_bias is not None:
        activations = np.maximum(batch @ network.hidden_kernel + network.hidden_bias, 0)
    keep_probability = 1 - recipe.head.dropout
    weight_decay = 2 * recipe.head.l2
    if keep_probability < 1:
        keep_mask = rng.random(activations.shape, np.float32) < keep_probability
        activations = activations * keep_mask / keep_probability
    logits = activations @ network.kernel + network.bias
    logit_gradient = compute_cross_entropy(targets, logits, recipe.output, weights)[1] / len(batch)
    layer_gradients = [
        (logit_gradient.T @ activations).T + weight_decay * network.kernel,
        logit_gradient.sum(0),
    ]
    if network.hidden_kernel is not None:
        hidden_gradient = logit_gradient @ network.kernel.T * (activations > 0) / keep_probability
        layer_gradients = [
            batch.T @ hidden_gradient + weight_decay * network.hidden_kernel,
            hidden_gradient.sum(0),
            *layer_gradients,
        ]
    return logits, layer_gradients
