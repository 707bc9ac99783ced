"""The identifier under which an encoder's graph and features are cached."""

from functools import cache

from otoflow.config.backbones import compute_weights_digest
from otoflow.config.hub_weights import HUB_WEIGHTS
from otoflow.config.recipe import Encoder
from otoflow.images.decode import PREPROCESSING_VERSION
from otoflow.serialization import compute_sha256

FORMAT_VERSION = 1


@cache
def compute_encoder_id(encoder: Encoder) -> str:
    """Return an id of everything that determines an image's features: settings, weights and preprocessing."""
    weights = _get_weights_digest(encoder) if encoder.pretrained else "untrained"
    parts = (FORMAT_VERSION, PREPROCESSING_VERSION, encoder.compute_fingerprint(), weights)
    return f"{encoder.backbone}-{compute_sha256(repr(parts).encode())[:16]}"


def _get_weights_digest(encoder: Encoder) -> str:
    """Return the pinned digest if there is one, which avoids importing the hub's client and hashing files.

    The files are checked against it whenever they are loaded.
    """
    pinned_digest = None if encoder.weights else HUB_WEIGHTS[encoder.backbone].digest
    return pinned_digest or compute_weights_digest(encoder.backbone, encoder.weights)
