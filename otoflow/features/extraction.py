"""Features of a frozen encoder, cached in the store by image content."""

import io
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxruntime import InferenceSession

from otoflow import progress
from otoflow.array_types import Features
from otoflow.config.recipe import Augmentation, Encoder, Recipe
from otoflow.data.dataset import get_image_key
from otoflow.errors import OtoflowError
from otoflow.images.augment import create_augmented_view
from otoflow.images.decode import Pixels, decode_image, find_field_of_view
from otoflow.model.onnx_session import create_onnx_session
from otoflow.networks.encoder_identity import compute_encoder_id
from otoflow.parallel import map_in_threads
from otoflow.storage.file_cache import get_or_create_cached_file
from otoflow.storage.store import Store

_CACHE_SUFFIX = ".field-of-view.npy"
_WHOLE_FRAME_SUFFIX = ".npy"
"""Releases up to 0.2.0 encoded the whole frame. Their features are valid for an image that is not cropped."""


@lru_cache(4)
def get_encoder_session(encoder: Encoder) -> InferenceSession:
    """Return the cached ONNX Runtime session of `encoder`."""
    return create_onnx_session(get_encoder_graph(encoder))


def get_encoder_graph(encoder: Encoder) -> bytes:
    """Return `encoder` as an ONNX graph. It is converted from Keras once per machine."""

    def convert_encoder() -> bytes:
        # Most runs export the default encoder under a head too, so one conversion serves both.
        if encoder == Recipe.load("default").encoder:
            from otoflow.networks.head_export import extract_encoder_graph

            return extract_encoder_graph(encoder)
        with progress.report_step(f"Converting {encoder.backbone} (first use only)"):
            from otoflow.networks.build import build_encoder
            from otoflow.networks.export import export_graph

            return export_graph(build_encoder(encoder), ["embedding"])

    return get_or_create_cached_file(f"{compute_encoder_id(encoder)}.onnx", convert_encoder)


def compute_embedding(encoder: Encoder, pixels: Pixels) -> Features:
    """Return the features [D] of one decoded image."""
    return get_encoder_session(encoder).run(None, {"pixels": pixels[None]})[0][0]


def extract_image_features(store: Store, images: Sequence[str], encoder: Encoder) -> Features:
    """Return the features [N, D] of the stored images whose digests are `images`."""
    return extract_view_features(store, images, encoder, Augmentation(views=0))[:, 0]


def extract_view_features(
    store: Store, images: Sequence[str], encoder: Encoder, augmentation: Augmentation
) -> Features:
    """Return the features [N, 1 + views, D] of each image and of its augmented views."""
    feature_count = get_encoder_session(encoder).get_outputs()[0].shape[1]
    features = create_disk_backed_array((len(images), 1 + augmentation.views, feature_count))
    for row, values in enumerate(encode_images(store, images, encoder, augmentation)):
        features[row] = values
    return features


def warm_feature_cache(
    store: Store,
    images: Sequence[str],
    encoder: Encoder,
    augmentation: Augmentation,
    task_name: str | None = None,
) -> None:
    """Compute and store the features of `images` that are not cached yet."""
    for _ in encode_images(store, images, encoder, augmentation, task_name):
        pass


def encode_images(
    store: Store,
    images: Sequence[str],
    encoder: Encoder,
    augmentation: Augmentation,
    task_name: str | None = None,
) -> Iterator[Features]:
    """Return an iterator over each image's features [1 + views, D], computed on all cores."""
    if task_name is None:
        task_name = "Encoding augmented views" if augmentation.views else "Encoding images"
    return map_with_encoder(
        lambda image: get_or_compute_features(store, image, encoder, augmentation), images, encoder, task_name
    )


def map_with_encoder[Item, Result](
    function: Callable[[Item], Result], items: Collection[Item], encoder: Encoder, task_name: str
) -> Iterator[Result]:
    """Map `function`, which runs `encoder`, over `items` on all cores. Progress is named `task_name`."""
    if items:
        get_encoder_session(encoder)  # Before the threads start, or each would open a separate session.
    return progress.track_progress(map_in_threads(function, items), task_name, len(items))


def get_or_compute_features(
    store: Store, image: str, encoder: Encoder, augmentation: Augmentation, pixels: Pixels | None = None
) -> Features:
    """Return the features [1 + views, D] of the image with the digest `image`, computing any not cached.

    Pass `pixels` if the image is already decoded.
    """
    parts = []
    for name, view_indices in list_view_groups(encoder, augmentation).items():
        key = get_feature_key(image, name)
        features = _load_features(store, key)
        if features is not None:
            parts.append(features)
            continue
        features = _load_features(store, f"features/{image}/{name}{_WHOLE_FRAME_SUFFIX}")
        if features is None or find_field_of_view(store.read(get_image_key(image))):
            if pixels is None:
                pixels = decode_image(store.read(get_image_key(image)), encoder.image_size)
            embeddings = [
                compute_embedding(encoder, create_augmented_view(pixels, image, index, augmentation))
                for index in view_indices
            ]
            features = np.array(embeddings, np.float16)
        parts.append(features)
        save_features(store, key, features)
    return np.concatenate(parts, dtype=np.float32)


def list_view_groups(encoder: Encoder, augmentation: Augmentation) -> dict[str, range]:
    """Return the view indices in each of an image's cache entries, by name. View 0 is the image itself."""
    encoder_id = compute_encoder_id(encoder)
    groups = {encoder_id: range(1)}
    if augmentation.views:
        groups[f"{encoder_id}-{augmentation.compute_fingerprint()}"] = range(1, 1 + augmentation.views)
    return groups


def get_feature_key(image: str, group_name: str) -> str:
    """Return the store key of one of the view groups of the image with the digest `image`."""
    return f"features/{image}/{group_name}{_CACHE_SUFFIX}"


def save_features(store: Store, key: str, features: NDArray[np.floating]) -> None:
    """Write a view group's `features` [views, D] to the cache, as float16."""
    buffer = io.BytesIO()
    np.save(buffer, features.astype(np.float16))
    store.write(key, buffer.getvalue(), durable=False)


def _load_features(store: Store, key: str) -> NDArray[np.float16] | None:
    try:
        return np.load(io.BytesIO(store.read(key)))
    except FileNotFoundError, EOFError, ValueError:  # Missing, or truncated by a power failure.
        return None


def create_disk_backed_array(shape: tuple[int, ...], dtype: type = np.float32) -> NDArray[Any]:
    """Return an array backed by an anonymous temporary file, so that a data set need not fit in memory."""
    if not all(shape):
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        array = np.memmap(file, dtype, "w+", shape=shape)
        # Writing to a mapped page on a full disk kills the process with SIGBUS and no message.
        directory = tempfile.gettempdir()
        free_bytes = shutil.disk_usage(directory).free
        if free_bytes < array.nbytes:
            raise OtoflowError(
                f"this step needs {array.nbytes / 1e6:.0f} MB in {directory}, which has "
                f"{free_bytes / 1e6:.0f} MB; free disk space, or set TMPDIR to a larger disk"
            )
        return np.asarray(array)
