"""Which of a set of labelled images a model was trained on."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from otoflow import settings
from otoflow.data.dataset import DataSet, LabelledImage, Split
from otoflow.data.site_manifest import SITE_MANIFEST_KEY, SiteManifest
from otoflow.grouping.split_assignment import SplitAssignment
from otoflow.model.directory import ModelDirectory
from otoflow.model.evaluation_results import Evidence
from otoflow.model.training_images import TrainingImages, compute_image_digest
from otoflow.storage.store import Store, open_store


@dataclass(frozen=True)
class Overlap:
    trained_on: set[str]
    """The hashes of the model's training images, and of other images of the same patients or groups."""
    is_complete: bool
    """False if the record of some of the model's training images is unavailable."""
    site_images: set[str]
    """The hashes that a site of this federated model has enrolled, in any split."""
    samples: Mapping[str, LabelledImage]
    """The model's data set by image hash, if it is in the store."""


def find_overlap(store: Store, model: ModelDirectory, assignments: Mapping[str, SplitAssignment]) -> Overlap:
    """Return which image hashes, the keys of `assignments`, occur in any record of the model's training."""
    index = TrainingImages.read(model)
    is_complete = bool(index.held_out)
    samples: dict[str, LabelledImage] = {}
    splits: dict[str, Split] = {}
    site_images: set[str] = set()
    if model.spec.dataset:
        with suppress(FileNotFoundError):
            for sample in DataSet.load(store, model.spec.dataset).samples:
                samples[sample.image], splits[sample.image] = sample, sample.split
            is_complete = True
    else:
        splits, is_complete = _read_site_splits(store, model)
        site_images = set(splits)

    trained_digests, held_out_digests = set(index.trained), set(index.held_out)
    for image in assignments:
        image_digest = compute_image_digest(image)
        if image_digest in trained_digests:
            splits[image] = "train"
        elif image_digest in held_out_digests:
            splits.setdefault(image, "test")
    training_groups = {
        assignments[image].group
        for image, split in splits.items()
        if split != "test" and image in assignments
    }
    trained_on = {
        image
        for image in assignments
        if assignments[image].group in training_groups and splits.get(image) != "test"
    }
    return Overlap(trained_on, is_complete, site_images, samples)


def _read_site_splits(store: Store, model: ModelDirectory) -> tuple[dict[str, Split], bool]:
    """Return each image's split at the model's sites on this machine, and whether those are all its sites.

    `store` is itself a site's store when a hospital evaluates with OTOFLOW_STORE set to its own.
    """
    site_names = Evidence.from_model(model).sources.keys()
    paths = [
        path for path in settings.get_home_directory().glob("sites/*/store") if path.parent.name in site_names
    ]
    site_stores = [site for site in (store, *map(open_store, paths)) if site.exists(SITE_MANIFEST_KEY)]
    splits: dict[str, Split] = {}
    for site_store in site_stores:
        manifest = SiteManifest.from_json(site_store.read(SITE_MANIFEST_KEY), SITE_MANIFEST_KEY)
        for unit, images in manifest.pictures.items():
            for image in images:
                if splits.get(image.image, "test") == "test":
                    splits[image.image] = manifest.splits[unit]
    return splits, 0 < len(site_names) <= len(site_stores)
