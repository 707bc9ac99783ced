"""Batched feature extraction on a GPU, into the same cache that the CPU fills one image at a time.

It runs the Keras encoder. ONNX Runtime's GPU build needs CUDA 13 and TensorFlow needs CUDA 12, and their
cuDNN packages overwrite each other's files.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, islice, tee

import numpy as np

from otoflow import progress
from otoflow.array_types import Features
from otoflow.config.recipe import Augmentation, Encoder
from otoflow.data.dataset import get_image_key
from otoflow.errors import OtoflowError
from otoflow.features.extraction import compute_embedding, get_feature_key, list_view_groups, save_features
from otoflow.images.augment import create_augmented_view
from otoflow.images.decode import Pixels, decode_image
from otoflow.networks.devices import disable_tensor_float_32, should_compile_with_xla
from otoflow.parallel import map_in_threads
from otoflow.storage.store import Store

FEATURE_TOLERANCE = 2.0**-11
"""The maximum relative distance from the CPU's features: the rounding error of the cache's float16."""
MAX_BATCH_SIZE = 64
_MAX_BATCH_PIXEL_COUNT = MAX_BATCH_SIZE * 224 * 224
_CHECKED_VIEW_COUNT = 4


@dataclass(frozen=True)
class FeatureRequest:
    """Stored images, by digest, whose features and whose views' features are needed."""

    images: Sequence[str]
    encoder: Encoder
    augmentation: Augmentation

    def find_uncached_views(self, store: Store, image: str) -> dict[str, range]:
        """Return the indices of the views of `image` that are left for a GPU to encode, by cache key."""
        return {
            key: view_indices
            for name, view_indices in list_view_groups(self.encoder, self.augmentation).items()
            # Grouping reads these features, so only the CPU writes them: no data set depends on a device.
            if not (self.encoder == Encoder() and 0 in view_indices)
            if not store.exists(key := get_feature_key(image, name))
        }

    def has_uncached_views(self, store: Store) -> bool:
        """Return whether a GPU has anything to encode."""
        return any(map_in_threads(lambda image: self.find_uncached_views(store, image), self.images))


def cache_features_on_gpu(store: Store, request: FeatureRequest, task_name: str) -> None:
    """Compute and store the uncached features of `request`. Threads decode the images and write the cache."""

    def load_views(image: str) -> dict[str, list[Pixels]]:
        view_indices_by_key = request.find_uncached_views(store, image)
        if not view_indices_by_key:
            return {}
        pixels = decode_image(store.read(get_image_key(image)), request.encoder.image_size)
        return {
            key: [create_augmented_view(pixels, image, index, request.augmentation) for index in view_indices]
            for key, view_indices in view_indices_by_key.items()
        }

    loaded_images = progress.track_progress(
        map_in_threads(load_views, request.images), task_name, len(request.images)
    )
    input_entries, output_entries = tee(entry for entries in loaded_images for entry in entries.items())
    with disable_tensor_float_32():
        embeddings = embed_in_batches(request.encoder, (view for _, views in input_entries for view in views))
        results = ((key, np.array(list(islice(embeddings, len(views))))) for key, views in output_entries)
        for _ in map_in_threads(lambda result: save_features(store, *result), results):
            pass


def embed_in_batches(encoder: Encoder, views: Iterable[Pixels]) -> Iterator[Features]:
    """Yield the features [D] of each of `views`, computed on the Keras backend's default device.

    Raises OtoflowError, before yielding any, if the first features differ from those of the CPU.
    """
    from otoflow.networks.build import build_encoder

    model = build_encoder(encoder)
    model.compile(jit_compile=should_compile_with_xla())
    batch_size = min(MAX_BATCH_SIZE, _MAX_BATCH_PIXEL_COUNT // encoder.image_size**2)
    for batch_index, batch in enumerate(batched(views, batch_size, strict=False)):
        # The last batch is padded, because the backend tunes its kernels again for each new shape.
        padded_batch = np.stack(batch + batch[-1:] * (batch_size - len(batch)))
        embeddings = model.predict_on_batch(padded_batch)[: len(batch)]
        if batch_index == 0:
            _check_against_cpu(encoder, batch[:_CHECKED_VIEW_COUNT], embeddings[:_CHECKED_VIEW_COUNT])
        yield from embeddings


def _check_against_cpu(encoder: Encoder, views: Sequence[Pixels], embeddings: Features) -> None:
    expected = np.stack([compute_embedding(encoder, view) for view in views])
    distance = np.linalg.norm(embeddings - expected) / np.linalg.norm(expected)
    if not distance <= FEATURE_TOLERANCE:
        raise OtoflowError(
            f"the GPU's {encoder.backbone} features differ from the CPU's by {distance:.1e} of their norm, "
            f"more than {FEATURE_TOLERANCE:.1e}, so none were cached; request 0 GPUs"
        )
