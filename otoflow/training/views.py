"""The augmentation step: features of every training view, and a preview page for visual inspection."""

from collections.abc import Sequence
from typing import ClassVar

from otoflow.config.recipe import Augmentation, Encoder, Recipe
from otoflow.data.dataset import DataSet, get_image_key
from otoflow.features.extraction import warm_feature_cache
from otoflow.features.gpu_extraction import FeatureRequest, cache_features_on_gpu
from otoflow.images.augment import create_augmented_view
from otoflow.images.decode import decode_image
from otoflow.networks.devices import use_gpus
from otoflow.reporting.html import encode_thumbnail, render_template
from otoflow.serialization import VersionedDocument
from otoflow.storage.store import Store
from otoflow.training.gpu_allocation import count_extraction_gpus
from otoflow.training.label_selection import create_draft_spec


class ViewManifest(VersionedDocument):
    """The settings that identify the views. For a head stage, their features are in the store."""

    FORMAT: ClassVar[str] = "otoflow.views"
    VERSION: ClassVar[int] = 1

    encoder: Encoder
    augmentation: Augmentation


def prepare_views(store: Store, dataset: DataSet, recipe: Recipe, gpus: int = 0) -> ViewManifest:
    """Cache the features that a head stage needs, and return the settings that identify them.

    If `gpus` is not 0, one GPU computes them, and also those that later steps would compute on the CPU.
    """
    create_draft_spec(dataset, recipe)  # Rejects an untrainable data set before any features are computed.
    requests = list_feature_requests(dataset, recipe)
    with use_gpus(count_extraction_gpus(store, requests, gpus)) as devices:
        if devices:
            for name, request in zip(("training", "test"), requests, strict=False):
                cache_features_on_gpu(store, request, f"Encoding {name} images on a GPU")
        elif recipe.stages[0].train == "head":
            warm_feature_cache(store, requests[0].images, recipe.encoder, recipe.augmentation)
    return ViewManifest(encoder=recipe.encoder, augmentation=recipe.augmentation)


def list_feature_requests(dataset: DataSet, recipe: Recipe) -> list[FeatureRequest]:
    """Return the pretrained encoder's features that training needs, then any that evaluation needs."""
    if not recipe.encoder.pretrained:
        return []
    training_images = [sample.image for sample in dataset.samples if sample.split != "test"]
    requests = [create_feature_request(training_images, recipe)]
    if not recipe.fine_tunes:
        test_images = [sample.image for sample in dataset.get_split("test")]
        requests.append(FeatureRequest(test_images, recipe.encoder, Augmentation(views=0)))
    return requests


def create_feature_request(images: Sequence[str], recipe: Recipe) -> FeatureRequest:
    """Return the request for training on `images`. Only a head stage reads the features of views."""
    has_head_stage = recipe.stages[0].train == "head"
    return FeatureRequest(
        images, recipe.encoder, recipe.augmentation if has_head_stage else Augmentation(views=0)
    )


def render_view_preview(store: Store, dataset: DataSet, views: ViewManifest) -> str:
    """Return an HTML page with one training image, and its first views, for up to 12 sets of findings."""
    training_samples = dataset.get_split("train")
    rows = []
    examples = {sample.present: sample for sample in training_samples if sample.present}
    for present, sample in list(examples.items())[:12]:
        pixels = decode_image(store.read(get_image_key(sample.image)), views.encoder.image_size)
        view_indices = range(1 + min(views.augmentation.views, 6))
        thumbnails = [
            encode_thumbnail(create_augmented_view(pixels, sample.image, index, views.augmentation))
            for index in view_indices
        ]
        rows.append((", ".join(dataset.taxonomy[label].title for label in present), thumbnails))
    return render_template("views.html", rows=rows, images=len(training_samples), settings=views.augmentation)
