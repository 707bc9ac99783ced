"""Properties of an encoder that the coordinator and the sites must agree on."""

from otoflow.config.recipe import Encoder, Recipe
from otoflow.features.extraction import get_encoder_session
from otoflow.networks.encoder_identity import compute_encoder_id
from otoflow.storage.file_cache import get_or_create_cached_file

_feature_width_cache: dict[str, int] = {}
"""An in-memory cache by encoder id, since the file cache may be read-only."""


def has_same_backbone(recipe: Recipe, other_recipe: Recipe) -> bool:
    return (recipe.encoder.backbone, recipe.encoder.weights) == (
        other_recipe.encoder.backbone,
        other_recipe.encoder.weights,
    )


def get_feature_width(recipe: Recipe) -> int:
    """Return the dimension of the encoder's features.

    It is independent of the image size, so it is cached under the default size. An uncharged request
    therefore cannot trigger a conversion for each size.
    """

    def measure_width() -> bytes:
        return b"%d" % get_encoder_session(recipe.encoder).get_outputs()[0].shape[1]

    cache_key = compute_encoder_id(recipe.encoder.replace(image_size=Encoder().image_size))
    if cache_key not in _feature_width_cache:
        _feature_width_cache[cache_key] = int(get_or_create_cached_file(f"{cache_key}-width", measure_width))
    return _feature_width_cache[cache_key]
