"""Conversion between a network's arrays and Keras. The architecture always comes from local code."""

from pathlib import Path
from typing import Any

import keras
import numpy as np

from otoflow.config.recipe import Recipe
from otoflow.model.directory import WEIGHTS_FILE, ModelDirectory
from otoflow.model.parameters import NetworkParameters
from otoflow.networks.build import build_encoder, build_head, build_network
from otoflow.networks.export import save_network
from otoflow.privacy.clipping import Array
from otoflow.privacy.gradients import assign_variables, flatten_variables


def build_keras_head(recipe: Recipe, network: NetworkParameters) -> keras.Model:
    """Return the Keras head with the parameters of `network`."""
    scale = network.scale
    variance = scale**-2 / (1 if recipe.head.hidden_units else len(scale))
    head = build_head(
        recipe.head,
        len(network.bias),
        (-network.offset / scale).astype(np.float32),
        variance.astype(np.float32),
    )
    head.set_weights(network.layers)
    return head


def build_keras_encoder(recipe: Recipe, network: NetworkParameters) -> keras.Model:
    """Return the Keras encoder with its initial weights, replaced by those that `network` has for it."""
    encoder = build_encoder(recipe.encoder, recipe.seed)
    if network.encoder is not None:
        assign_variables(encoder.trainable_variables, network.encoder)
    if network.statistics is not None:
        assign_variables(get_moving_statistics(encoder), network.statistics.ravel())
    return encoder


def build_keras_classifier(recipe: Recipe, network: NetworkParameters) -> keras.Model:
    """Return the model pixels -> logits, for training. Only central runs use dropout."""
    encoder = build_keras_encoder(recipe, network)
    head = build_keras_head(recipe.replace(head=recipe.head.replace(dropout=0)), network)
    return keras.Model(encoder.input, head(encoder(encoder.input)))


def find_trainable_batch_norms(layer: Any) -> list[Any]:
    """Return the trainable batch normalisation layers of `layer`, at any depth."""
    if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
        return [layer]
    return [
        norm for sublayer in getattr(layer, "layers", ()) for norm in find_trainable_batch_norms(sublayer)
    ]


def get_moving_statistics(model: keras.Model) -> list[Any]:
    """Return the variables that correspond to `NetworkParameters.statistics`."""
    layers = find_trainable_batch_norms(model)
    return [norm.moving_mean for norm in layers] + [norm.moving_variance for norm in layers]


def get_encoder_arrays(encoder: keras.Model) -> dict[str, Array]:
    """Return the parameters of `encoder` as arrays: the inverse of `build_keras_encoder`."""
    statistics = get_moving_statistics(encoder)
    arrays: dict[str, Array] = {"encoder": flatten_variables(encoder.trainable_variables)}
    if statistics:
        arrays["statistics"] = flatten_variables(statistics).reshape(2, -1)
    return arrays


def save_fine_tuned_network(recipe: Recipe, network: NetworkParameters, directory: Path) -> None:
    """Write the fine-tuned `network` into the model `directory`."""
    save_network(
        build_network(build_keras_encoder(recipe, network), build_keras_head(recipe, network)), directory
    )


def read_network(model: ModelDirectory) -> NetworkParameters:
    """Return the arrays of any model version, central or federated."""
    model.read(WEIGHTS_FILE)
    keras_model = keras.saving.load_model(model.path / WEIGHTS_FILE, compile=False)
    head, encoder = keras_model.get_layer("head"), keras_model.get_layer("encoder")
    if model.spec.recipe.encoder.pretrained:
        for layer in find_trainable_batch_norms(encoder):
            layer.trainable = False
    rescaling = next(layer for layer in head.layers if isinstance(layer, keras.layers.Rescaling))
    *hidden, kernel, bias = head.get_weights()
    return NetworkParameters(
        scale=np.array(rescaling.scale, np.float32),
        offset=np.array(rescaling.offset, np.float32),
        kernel=kernel,
        bias=bias,
        hidden_kernel=hidden[0] if hidden else None,
        hidden_bias=hidden[1] if hidden else None,
        **(get_encoder_arrays(encoder) if model.spec.recipe.fine_tunes else {}),
    )
