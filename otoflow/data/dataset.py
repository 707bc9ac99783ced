"""A data set: labelled images, referred to by hash, each in a group and a split."""

from collections import Counter
from collections.abc import Sequence, Set
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from otoflow.config.taxonomy import Taxonomy
from otoflow.serialization import ImmutableModel, VersionedDocument
from otoflow.storage.store import Store

Split = Literal["train", "validation", "test"]
Ear = Literal["left", "right"]
Targets = NDArray[np.float32]
"""Shape [images, labels]: 1 present, 0 absent, NaN not assessed."""


def get_image_key(image: str) -> str:
    """Return the store key of the image with the id `image`."""
    return f"images/{image[:2]}/{image}"


class Rating(ImmutableModel):
    """One rater's labels for an image."""

    rater: str
    present: tuple[str, ...] = ()
    not_assessed: tuple[str, ...] = ()


class LabelledImage(ImmutableModel):
    """One distinct image. A label that is neither present nor not assessed is absent."""

    image: str
    source: str
    present: tuple[str, ...] = ()
    not_assessed: tuple[str, ...] = ()
    patients: tuple[str, ...] = ()
    """Keyed pseudonyms. There are several only where copies of the image have different ids."""
    ear: Ear | None = None
    ratings: tuple[Rating, ...] = ()
    """Each rater's own labels, where the label file has several raters."""


class Sample(LabelledImage):
    group: str
    split: Split


def build_target_matrix(samples: Sequence[LabelledImage | Rating], labels: Sequence[str]) -> Targets:
    """Return the target matrix [samples, labels]: 1 present, 0 absent, NaN not assessed."""
    columns = {label: index for index, label in enumerate(labels)}
    values = np.zeros((len(samples), len(labels)), np.float32)
    for row, sample in zip(values, samples, strict=True):
        row[[columns[label] for label in sample.not_assessed if label in columns]] = np.nan
        row[[columns[label] for label in sample.present if label in columns]] = 1
    return values


def compute_group_weights(groups: Sequence[str]) -> NDArray[np.float32]:
    """Return sample weights [N] of 1 / sqrt(group size), since frames of one ear are correlated."""
    _, group_indexes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return (sizes[group_indexes] ** -0.5).astype(np.float32)


class DataSet(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.dataset"
    VERSION: ClassVar[int] = 1

    taxonomy: Taxonomy
    samples: tuple[Sample, ...]
    synthetic: bool = False
    """Whether any of the images were generated."""
    erased_from: str | None = None
    """After a patient's erasure: the id that this version had before, which it keeps."""

    @property
    def id(self) -> str:
        """The version's id, which the images, labels and splits determine."""
        return self.erased_from or self.compute_fingerprint()

    def get_split(self, name: Split) -> list[Sample]:
        return [sample for sample in self.samples if sample.split == name]

    def count_labels(self) -> dict[str, int]:
        """Return the number of images with each label that occurs, in taxonomy order."""
        counts = Counter(label for sample in self.samples for label in sample.present)
        return {label: counts[label] for label in self.taxonomy.ids if counts[label]}

    def save(self, store: Store) -> None:
        store.write(f"datasets/{self.id}.json", self.to_json())

    def drop_images(self, images: Set[str]) -> Self:
        """Return a copy without `images` that keeps this version's id."""
        remaining = tuple(sample for sample in self.samples if sample.image not in images)
        return self.replace(samples=remaining, erased_from=self.id)

    @classmethod
    def load(cls, store: Store, version: str) -> Self:
        return cls.from_json(store.read(f"datasets/{version}.json"), f"data set {version}")
