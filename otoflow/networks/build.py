"""A network is an encoder, from pixels to an embedding, and a head, from the embedding to logits."""

import keras
import numpy as np
from keras import KerasTensor, layers

from otoflow.array_types import Features
from otoflow.config.backbones import find_weights_directory, read_input_scaling
from otoflow.config.recipe import Encoder, Head
from otoflow.images.decode import Pixels
from otoflow.networks.enhancement import Enhancement
from otoflow.networks.fenet5 import build_fenet5
from otoflow.networks.timm_backbones import load_backbone

CENTRE_WEIGHT_STDDEV = 0.25
"""The standard deviation of a centred average's weights, as a fraction of the image's side."""


def build_encoder(encoder: Encoder, seed: int = 0) -> keras.Model:
    """Return the Keras encoder, uint8 [N, S, S, 3] -> [N, D], with preprocessing as part of the graph.

    `seed` determines the initial weights of a backbone that is not pretrained.
    """
    return _assemble_encoder(encoder, seed)[0]


def compute_feature_maps(
    encoder: Encoder, pixels: Pixels, trained_encoder: keras.Model | None = None
) -> list[Features]:
    """Return each stage's output [H, W, C] for one image, with the weights of `trained_encoder` if given."""
    model, stages = _assemble_encoder(encoder, 0)
    if trained_encoder is not None:
        model.set_weights(trained_encoder.get_weights())
    *preprocessing, backbone = model.layers[1:]
    maps = keras.Sequential(preprocessing)(pixels[None])
    return [np.asarray(feature_map[0]) for feature_map in keras.Model(backbone.input, stages)(maps)]


def _assemble_encoder(encoder: Encoder, seed: int) -> tuple[keras.Model, list[KerasTensor]]:
    shape = (encoder.image_size, encoder.image_size, 3)
    if encoder.pretrained:
        directory = find_weights_directory(encoder.backbone, encoder.weights)
        scaling = read_input_scaling(encoder.backbone, directory)
        mean, stddev = np.array(scaling.mean), np.array(scaling.std)
        rescaling = layers.Rescaling((1 / 255 / stddev).tolist(), (-mean / stddev).tolist())
        image, stages = load_backbone(encoder.backbone, directory)
    else:
        rescaling = layers.Rescaling(1 / 255)
        image = keras.Input(shape)
        stages = build_fenet5(image, encoder.backbone == "fenet5_gn", seed)
    stages = stages[: encoder.stage_count]
    backbone = keras.Model(
        image, layers.Concatenate()(_pool_feature_maps(image, stages, encoder)), name="backbone"
    )
    for layer in backbone.layers:
        # A small batch of ears gives noisier batch statistics than pretraining did.
        if encoder.pretrained and isinstance(layer, layers.BatchNormalization):
            layer.trainable = False

    pixels = keras.Input(shape, dtype="uint8", name="pixels")
    embedding = backbone(rescaling(Enhancement()(pixels) if encoder.enhance else pixels))
    return keras.Model(pixels, embedding, name="encoder"), stages


def _pool_feature_maps(image: KerasTensor, stages: list[KerasTensor], encoder: Encoder) -> list[KerasTensor]:
    def compute_global_average(features: KerasTensor) -> KerasTensor:
        return layers.GlobalAveragePooling2D()(features)

    if not encoder.pools_blocks:
        return [
            compute_global_average(stage)
            for stage in (stages if encoder.pool == "every_stage" else stages[-1:])
        ]
    blocks = []  # Each block's widest feature map, and its plain average.
    for layer in keras.Model(image, stages[-1]).layers:
        if layer.name.endswith("_se_squeeze"):  # EfficientNet's squeeze layers already compute the averages.
            blocks.append((layer.input, layer.output))
        elif layer.name.endswith("_widest"):
            blocks.append((layer.output, compute_global_average(layer.output)))
    maps, averages = zip(*blocks, (stages[-1], compute_global_average(stages[-1])), strict=True)
    if encoder.pool == "every_block":
        return list(averages)
    probe_image = KerasTensor((1, encoder.image_size, encoder.image_size, 3))
    sides = [feature_map.shape[1] for feature_map in keras.Model(image, maps)(probe_image)]
    # Weighting the large early maps too would more than double the cost of pooling.
    return [
        _compute_centred_average(feature_map, side) if side <= sides[-1] * 2 + 1 else average
        for feature_map, side, average in zip(maps, sides, averages, strict=True)
    ]


def _compute_centred_average(features: KerasTensor, side: int) -> KerasTensor:
    """Return a Gaussian-weighted average, built from Keras's layers so that it loads without otoflow."""
    gaussian = np.exp(-(((np.arange(side) + 0.5) / side - 0.5) ** 2) / (2 * CENTRE_WEIGHT_STDDEV**2))
    weights = np.outer(gaussian, gaussian)[..., None] / gaussian.mean() ** 2
    return layers.GlobalAveragePooling2D()(layers.Rescaling(weights.tolist())(features))


def build_head(head: Head, label_count: int, mean: Features, variance: Features) -> keras.Model:
    """Return the head, [N, D] -> [N, label_count], on features standardised by `mean` and `variance`."""
    embedding = keras.Input(mean.shape, name="embedding")
    regularizer = keras.regularizers.L2(head.l2) if head.l2 else None
    if not head.hidden_units:
        # At unit length the weights learn no faster than the bias, however wide the embedding is.
        variance = variance * len(variance)
    x = layers.Rescaling((variance**-0.5).tolist(), (-mean * variance**-0.5).tolist())(embedding)
    if head.hidden_units:
        x = layers.Dense(head.hidden_units, "relu", kernel_regularizer=regularizer, name="hidden")(x)
    x = layers.Dropout(head.dropout)(x)
    logits = layers.Dense(
        label_count,
        kernel_initializer="zeros",
        kernel_regularizer=regularizer,
        dtype="float32",
        name="logits",
    )(x)
    return keras.Model(embedding, logits, name="head")


def build_network(encoder: keras.Model, head: keras.Model) -> keras.Model:
    """Return the network pixels -> [logits, embedding], which shares the weights of `encoder` and `head`."""
    pixels = keras.Input(encoder.input.shape[1:], dtype="uint8", name="pixels")
    embedding = encoder(pixels)
    return keras.Model(pixels, [head(embedding), embedding], name="otoflow")
