"""Groups and splits from patient ids and similarity. No group spans two splits, and no image changes
split.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from otoflow.data.dataset import LabelledImage, Sample, Split
from otoflow.data.stratified_split import split_groups_stratified
from otoflow.data.union_find import UnionFind
from otoflow.serialization import ImmutableModel


class SplitAssignment(ImmutableModel):
    group: str
    split: Split
    source: str = ""
    patients: tuple[str, ...] = ()

    def to_sample(self, image: LabelledImage) -> Sample:
        """Return `image` as a sample with this group and split."""
        return Sample(**vars(image), group=self.group, split=self.split)


class SimilarityLink(NamedTuple):
    """A new image, a similar image, and the maximum size of a group that this similarity may create."""

    image: str
    other: str
    max_group_size: float


def assign_splits(
    images: Sequence[LabelledImage], known: Mapping[str, SplitAssignment], links: Iterable[SimilarityLink]
) -> tuple[dict[str, SplitAssignment], set[str]]:
    """Return the assignments of all known and new images, and the ids of those that were rejected.

    An image is rejected if it would join groups of different splits. All of its links are checked before any
    is applied, so a rejected image changes no group.

    Args:
        images: The images of this ingestion, new or known.
        known: The existing assignments, by image id.
        links: Similar pairs, the most similar first.
    """
    components = _GroupComponents(known)
    neighbors = _select_links(images, known, links)
    admitted, rejected = set(known), set()

    def get_priority(labelled: LabelledImage) -> tuple[int, str]:
        # If later patient ids show one patient in two splits, the training images are retained.
        if labelled.image in known:
            return int(known[labelled.image].split != "train"), labelled.image
        return (2 if labelled.patients else 3), labelled.image

    for labelled in sorted(images, key=get_priority):
        admitted_neighbors = [other for other in neighbors.get(labelled.image, ()) if other in admitted]
        if components.admit_image(labelled, admitted_neighbors):
            admitted.add(labelled.image)
        else:
            rejected.add(labelled.image)
    accepted = {labelled.image: labelled for labelled in images if labelled.image not in rejected}

    group_names: dict[str, str] = {}
    for image in sorted(admitted, key=lambda image: (image not in known, image)):
        name = known[image].group if image in known else image[:16]
        group_names.setdefault(components.find_root(image), name)
    new_groups, assigned = defaultdict(list), []
    for image, labelled in sorted(accepted.items()):
        root = components.find_root(image)
        if split := components.splits.get(root):
            assigned.append((labelled, split))
        else:
            new_groups[group_names[root]].append(labelled)
    new_splits = split_groups_stratified(new_groups, assigned) if new_groups else {}

    assignments = {}
    for image in sorted(admitted):
        root = components.find_root(image)
        group = group_names[root]
        previous, current = known.get(image), accepted.get(image)
        records = [record for record in (previous, current) if record]
        patients = tuple(sorted({patient for record in records for patient in record.patients}))
        source = current.source if current else known[image].source
        if previous and (previous.group, previous.source, previous.patients) == (group, source, patients):
            assignments[image] = previous
        else:
            split = components.splits.get(root) or new_splits[group]
            assignments[image] = SplitAssignment(group=group, split=split, source=source, patients=patients)
    return assignments, rejected


class _GroupComponents:
    """Connected components of known groups and new images, with the split of each component that has one."""

    def __init__(self, known: Mapping[str, SplitAssignment]) -> None:
        self._groups = {image: assignment.group for image, assignment in known.items()}
        self._image_by_patient = {patient: image for image in known for patient in known[image].patients}
        self._sets = UnionFind(Counter(self._groups.values()))
        self.splits: dict[str, Split] = {assignment.group: assignment.split for assignment in known.values()}

    def find_root(self, image: str) -> str:
        return self._sets[self._groups.get(image, image)]

    def count_members(self, image: str) -> int:
        return self._sets.get_set_size(self.find_root(image))

    def join_images(self, image: str, other: str) -> None:
        self._sets.merge_sets(self.find_root(image), self.find_root(other))

    def find_patient_images(self, labelled: LabelledImage) -> list[str]:
        """Return one image for each patient of `labelled` that already has one."""
        patients = [patient for patient in labelled.patients if patient in self._image_by_patient]
        return [self._image_by_patient[patient] for patient in patients]

    def add_image(self, labelled: LabelledImage, others: Iterable[str]) -> None:
        for other in others:
            self.join_images(labelled.image, other)
        for patient in labelled.patients:
            self._image_by_patient.setdefault(patient, labelled.image)

    def admit_image(self, labelled: LabelledImage, neighbors: Sequence[str]) -> bool:
        """Join the image to its patients and `neighbors`. Return False, with no change, if splits differ."""
        others = [*self.find_patient_images(labelled), *neighbors]
        roots = map(self.find_root, (labelled.image, *others))
        splits = {self.splits[root] for root in roots if root in self.splits}
        if len(splits) > 1:
            return False
        self.add_image(labelled, others)
        if splits:
            self.splits[self.find_root(labelled.image)] = splits.pop()
        return True


def _select_links(
    images: Sequence[LabelledImage], known: Mapping[str, SplitAssignment], links: Iterable[SimilarityLink]
) -> dict[str, list[str]]:
    """Return each new image's neighbours within the size limits, without which a source could be chained."""
    components = _GroupComponents(known)
    neighbors = defaultdict(list)
    for labelled in images:
        components.add_image(labelled, components.find_patient_images(labelled))
    for image, other, max_group_size in links:
        # A single new frame may always join a known group; otherwise it could be assigned to another split.
        is_single_frame = other in known and components.count_members(image) == 1
        is_connected = components.find_root(image) == components.find_root(other)
        joined_size = components.count_members(image) + components.count_members(other)
        if is_single_frame or is_connected or joined_size <= max_group_size:
            components.join_images(image, other)
            neighbors[image].append(other)
            if other not in known:
                neighbors[other].append(image)
    return neighbors
