"""A subset of a site's privacy units, with their images, targets and features. All of it is private.

Each image gets its own matrix product. In a batched product a row's rounding depends on its index, so with
arrays crafted for cancellation, one patient's presence could change the other patients' values entirely.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from otoflow.config.recipe import Augmentation, Recipe
from otoflow.data.dataset import LabelledImage, Split, Targets, build_target_matrix, get_image_key
from otoflow.data.site_manifest import SiteManifest
from otoflow.features.extraction import compute_embedding, extract_view_features, get_or_compute_features
from otoflow.images.decode import Pixels, decode_image
from otoflow.model.onnx_session import create_onnx_session
from otoflow.model.parameters import NetworkParameters
from otoflow.parallel import map_in_threads
from otoflow.privacy.clipping import Array
from otoflow.storage.store import Store

_NO_AUGMENTATION = Augmentation(views=0)


@dataclass(frozen=True)
class SiteDataset:
    store: Store
    images: Sequence[LabelledImage]
    """Grouped by unit, in the order of `units`."""
    unit_sizes: NDArray[np.integer]
    """Each unit's image count."""
    units: Sequence[str] = ()

    @classmethod
    def select_units(
        cls, store: Store, manifest: SiteManifest, units: Collection[str], splits: Collection[Split]
    ) -> Self:
        """Return the dataset of those `units` that `manifest` assigns to one of `splits`."""
        selected_units = [
            unit for unit in manifest.pictures if unit in units and manifest.splits[unit] in splits
        ]
        labelled_images = [
            labelled_image for unit in selected_units for labelled_image in manifest.pictures[unit]
        ]
        sizes = np.array([len(manifest.pictures[unit]) for unit in selected_units], int)
        return cls(store, labelled_images, sizes, selected_units)

    def find_enrolled_units(self, manifest: SiteManifest) -> NDArray[np.bool_]:
        """Return, for each unit, whether `manifest` still lists it with all its images in this dataset."""
        is_enrolled = []
        for unit, rows in zip(self.units, self.get_unit_ranges(), strict=True):
            loaded_hashes = {self.images[row].image for row in rows}
            enrolled_hashes = {labelled_image.image for labelled_image in manifest.pictures.get(unit, ())}
            is_enrolled.append(loaded_hashes <= enrolled_hashes)
        return np.array(is_enrolled, bool)

    def get_targets(self, labels: Sequence[str]) -> Targets:
        return build_target_matrix(self.images, labels)

    def get_unit_ranges(self) -> list[range]:
        """Return each unit's range of image indices."""
        return [
            range(end - size, end)
            for size, end in zip(self.unit_sizes, self.unit_sizes.cumsum(), strict=True)
        ]

    def load_pixels(self, row: int, recipe: Recipe) -> Pixels:
        return decode_image(self.store.read(get_image_key(self.images[row].image)), recipe.encoder.image_size)

    def load_view_features(self, recipe: Recipe) -> Array:
        """Return the features of each image and its augmented views, [images, views, D]."""
        image_hashes = [labelled_image.image for labelled_image in self.images]
        return extract_view_features(self.store, image_hashes, recipe.encoder, recipe.augmentation)

    def compute_head_inputs(self, recipe: Recipe, scale: Array, offset: Array, basis: Array | None) -> Array:
        """Return a linear head's inputs, [images, D or K].

        Each is the mean of an image's views, standardised by `scale` and `offset`, then projected on
        `basis`.
        """
        inputs = np.empty((len(self.images), len(scale) if basis is None else basis.shape[1]), np.float32)
        for row, labelled_image in enumerate(self.images):
            views = get_or_compute_features(
                self.store, labelled_image.image, recipe.encoder, recipe.augmentation
            )
            features = views.mean(0) * scale + offset
            inputs[row] = features if basis is None else features @ basis
        return inputs

    def compute_logits(self, recipe: Recipe, network: NetworkParameters) -> Array:
        """Return the logits of `network` for every image, [images, L]."""
        return Embedder(recipe, network).compute_logits(self)


class Embedder:
    """Computes embeddings: from the feature cache for a frozen encoder, or with a fine-tuned ONNX graph."""

    def __init__(self, recipe: Recipe, network: NetworkParameters) -> None:
        self._recipe = recipe
        self._network = network
        self._fine_tuned_session = None
        if network.encoder is not None:
            from otoflow.networks.export import export_graph
            from otoflow.networks.keras_conversion import build_keras_encoder

            self._fine_tuned_session = create_onnx_session(
                export_graph(build_keras_encoder(recipe, network), ["embedding"])
            )

    def __call__(self, pixels: Pixels) -> Array:
        if self._fine_tuned_session is None:
            return compute_embedding(self._recipe.encoder, pixels)
        return self._fine_tuned_session.run(None, {"pixels": pixels[None]})[0][0]

    def compute_stored_embedding(self, dataset: SiteDataset, row: int) -> Array:
        """Return the embedding of the image at index `row` of `dataset`."""
        if self._fine_tuned_session is None:
            image_hash = dataset.images[row].image
            return get_or_compute_features(dataset.store, image_hash, self._recipe.encoder, _NO_AUGMENTATION)[
                0
            ]
        return self(dataset.load_pixels(row, self._recipe))

    def compute_logits(self, dataset: SiteDataset) -> Array:
        """Return the logits for every image of `dataset`, [images, L]."""
        rows = range(len(dataset.images))
        map_rows = map_in_threads if self._fine_tuned_session else map
        embeddings = map_rows(lambda row: self.compute_stored_embedding(dataset, row), rows)
        logits = list(map(self._network.compute_logits, embeddings))
        return np.reshape(logits, (-1, len(self._network.bias))).astype(np.float64)
