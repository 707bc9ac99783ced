"""The stored group and split of each image, which it keeps in every later data set."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import ClassVar, Self

import numpy as np

from otoflow import progress
from otoflow.data.dataset import LabelledImage, Sample
from otoflow.grouping import similarity
from otoflow.grouping.descriptors import DescriptorTable, load_descriptors
from otoflow.grouping.nearest_neighbors import Pairs
from otoflow.grouping.split_assignment import SimilarityLink, SplitAssignment, assign_splits
from otoflow.serialization import VersionedDocument
from otoflow.storage.store import Store

SPLIT_REGISTRY_KEY = "enrolment.json"
MAX_GROUP_SIZE_RANGE = 20, 200
"""Similarity alone grows a group to a tenth of its source, clipped to this range."""
CERTAIN_COPY_CORRELATION = 0.97
"""Above this correlation, two images are joined regardless of the size of their groups."""


class SplitRegistry(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.enrolment"
    VERSION: ClassVar[int] = 1

    places: dict[str, SplitAssignment]

    @classmethod
    def read(cls, store: Store) -> Self:
        return (
            cls.from_json(store.read(SPLIT_REGISTRY_KEY), SPLIT_REGISTRY_KEY)
            if store.exists(SPLIT_REGISTRY_KEY)
            else cls(places={})
        )

    def save(self, store: Store) -> None:
        store.write(SPLIT_REGISTRY_KEY, self.to_json())


def register_images(
    store: Store, images: Sequence[LabelledImage], clips: Iterable[Sequence[str]] = ()
) -> tuple[list[Sample], list[LabelledImage]]:
    """Assign and store a group and a split for each new image. The images of each of `clips` share a group.

    Return the samples, and the images that were rejected because they would join groups of different
    splits.
    """
    with store.lock("enrolment"):
        known = SplitRegistry.read(store).places
        assignments, rejected = assign_splits(
            images, known, find_links(images, known, partial(load_descriptors, store), clips)
        )
        if assignments != known:
            SplitRegistry(places=assignments).save(store)
    samples = [
        assignments[labelled.image].to_sample(labelled)
        for labelled in images
        if labelled.image not in rejected
    ]
    return samples, [labelled for labelled in images if labelled.image in rejected]


def find_links(
    labelled_images: Sequence[LabelledImage],
    known: Mapping[str, SplitAssignment],
    describe_images: Callable[[Sequence[str]], DescriptorTable],
    clips: Iterable[Sequence[str]] = (),
) -> Iterator[SimilarityLink]:
    """Yield links from each new image to similar ones of any source: copies, then frames of one ear.

    `known` has the existing assignments, and `describe_images` returns the descriptors for a list of
    image ids. Each of `clips` has the ids of one clip's frames, which are linked first and unconditionally.
    """
    for frames in clips:
        yield from (SimilarityLink(first, second, math.inf) for first, second in combinations(frames, 2))
    if all(labelled.image in known for labelled in labelled_images):
        return
    records: dict[str, SplitAssignment | LabelledImage] = {
        **known,
        **{labelled.image: labelled for labelled in labelled_images},
    }
    images = sorted(records)
    table = describe_images(images)
    new_rows = np.flatnonzero([image not in known for image in images])
    sources = [records[image].source for image in images]
    has_patient_id = [bool(records[image].patients) for image in images]
    with progress.report_step("Grouping"):
        copy_pairs = similarity.find_copy_pairs(table, new_rows)
        same_ear_pairs = (
            [] if all(has_patient_id) else similarity.find_same_ear_pairs(table, sources, new_rows)
        )

    for first, second, correlation in _sort_by_similarity(copy_pairs):
        yield SimilarityLink(
            images[first],
            images[second],
            math.inf if correlation > CERTAIN_COPY_CORRELATION else MAX_GROUP_SIZE_RANGE[1],
        )
    # A copy of a known image joins only that image, since rotation can make it similar to other ears.
    known_copy_rows = {row for row, other in zip(*copy_pairs[:2], strict=True) if images[other] in known}
    size_limits = {
        source: float(np.clip(size / 10, *MAX_GROUP_SIZE_RANGE)) for source, size in Counter(sources).items()
    }
    for pairs in same_ear_pairs:
        for first, second, _ in _sort_by_similarity(pairs):
            have_patient_ids = (
                has_patient_id[first] and has_patient_id[second]
            )  # Patient ids take priority over similarity.
            if not have_patient_ids and known_copy_rows.isdisjoint((first, second)):
                max_group_size = max(size_limits[sources[first]], size_limits[sources[second]])
                yield SimilarityLink(images[first], images[second], max_group_size)


def _sort_by_similarity(pairs: Pairs) -> Iterator[tuple[int, int, float]]:
    order = np.argsort(-pairs[2], kind="stable")
    return zip(pairs[0][order].tolist(), pairs[1][order].tolist(), pairs[2][order].tolist(), strict=True)
