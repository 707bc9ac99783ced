"""The network from which a run's rounds start."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from otoflow.config.recipe import Recipe
from otoflow.model.directory import ModelDirectory
from otoflow.model.evaluation_results import Evidence
from otoflow.model.parameters import NetworkParameters
from otoflow.privacy.clipping import Array


def read_network(model: ModelDirectory) -> NetworkParameters:
    """Return the arrays of `model`. TensorFlow is imported only when this is called."""
    from otoflow.networks import keras_conversion

    return keras_conversion.read_network(model)


def find_training_sites(model: ModelDirectory) -> set[str]:
    """Return the lower-case names of the sites or sources that trained `model`."""
    evidence = Evidence.from_model(model)
    return {name.lower() for name in (*evidence.sources, *evidence.site_rounds)}


def create_prior_network(
    recipe: Recipe, standardisation: tuple[Array, Array], prevalence: Array
) -> NetworkParameters:
    """Return a network that predicts `prevalence` for every image. `standardisation` is (scale, offset)."""
    scale, offset = standardisation
    prior_logits = np.log(prevalence) if recipe.output == "softmax" else special.logit(prevalence)
    return replace(
        NetworkParameters.create_untrained(recipe, len(scale), len(prevalence)),
        scale=scale,
        offset=offset,
        bias=prior_logits,
    )


def create_random_network(recipe: Recipe, feature_width: int, prevalence: Array) -> NetworkParameters:
    """Return a network with a random kernel, for an untrained encoder with `feature_width` features.

    Its features are not standardised, and a zero kernel would give the encoder no gradient.
    """
    network = create_prior_network(recipe, (np.ones(feature_width), np.zeros(feature_width)), prevalence)
    kernel = np.random.default_rng(recipe.seed).normal(0, len(network.kernel) ** -0.5, network.kernel.shape)
    return replace(network, kernel=kernel)


def transfer_initial_weights(
    network: NetworkParameters,
    labels: Sequence[str],
    initial_network: NetworkParameters,
    initial_labels: Sequence[str],
) -> NetworkParameters:
    """Return `network`, modified to give the logits of `initial_network` for their shared labels."""
    kernel, bias = initial_network.kernel, initial_network.bias
    if initial_network.hidden_kernel is None:
        # Express the same function of the embedding in the run's own standardisation.
        kernel = initial_network.kernel * (initial_network.scale / network.scale)[:, None]
        bias = (
            initial_network.bias + initial_network.offset @ initial_network.kernel - network.offset @ kernel
        )
    else:
        network = replace(initial_network, kernel=network.kernel, bias=network.bias)
    merged_kernel = network.kernel.copy()
    merged_bias = network.bias.copy()
    for column, label in enumerate(labels):
        if label in initial_labels:
            source_column = initial_labels.index(label)
            merged_kernel[:, column] = kernel[..., source_column]
            merged_bias[column] = bias[..., source_column]
    return replace(
        network,
        kernel=merged_kernel,
        bias=merged_bias,
        encoder=initial_network.encoder,
        statistics=initial_network.statistics,
    )
