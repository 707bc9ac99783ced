"""How many of the requested GPUs each step can use."""

from collections.abc import Iterable

from otoflow.config.recipe import Recipe
from otoflow.errors import OtoflowError
from otoflow.features.gpu_extraction import FeatureRequest
from otoflow.storage.store import Store


def parse_gpu_count(text: str) -> int:
    """Return the number in a pipeline's `accelerator_count`, which Kubeflow requires to be a string."""
    if not text.strip().isdecimal():
        raise OtoflowError(f'accelerator_count is "{text}"; give a whole number, or 0 to use no GPU')
    return int(text)


def count_extraction_gpus(store: Store, requests: Iterable[FeatureRequest], gpu_limit: int) -> int:
    """Return 1 if a GPU is allowed and has features to compute, else 0. One GPU outpaces image decoding."""
    return int(gpu_limit > 0 and any(request.has_uncached_views(store) for request in requests))


def count_training_gpus(recipe: Recipe, gpu_limit: int) -> int:
    """Return `gpu_limit` if `recipe` fine-tunes, else 0. A head is fitted with NumPy."""
    return gpu_limit if recipe.fine_tunes else 0
