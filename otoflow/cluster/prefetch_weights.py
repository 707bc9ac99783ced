"""Fills a container image's cache, so that no pod downloads a preset's weights or converts its encoder."""

from otoflow.config.backbones import find_weights_directory
from otoflow.config.recipe import Encoder, Recipe, list_presets
from otoflow.features.extraction import get_encoder_graph
from otoflow.federation.statistics.public_projection import PublicProjection

_OTHER_BACKBONES = ("efficientnet_b0", "resnet18", "resnet50")
"""Backbones that the images of earlier releases held, and that stored models and users' recipes may name."""


def list_preset_encoders() -> list[Encoder]:
    """Return the encoders of the presets that start from pretrained weights."""
    encoders = [Recipe.parse(name).encoder for name in list_presets()]
    return [encoder for encoder in encoders if encoder.pretrained]


def prefetch_weights() -> None:
    """Download the weights, and convert each preset's encoder. A pod cannot write to the cache."""
    for backbone in _OTHER_BACKBONES:
        find_weights_directory(backbone)
    for encoder in (Encoder(), *list_preset_encoders()):  # Ingestion groups images with the first.
        get_encoder_graph(encoder)
    for encoder in {Encoder(), Recipe.parse("default").encoder}:
        PublicProjection.from_encoder(encoder)


if __name__ == "__main__":
    prefetch_weights()
