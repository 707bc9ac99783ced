"""A trial's train, validation and test splits, and the partition of its training groups among clients."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from pydantic import Field

from otoflow.data.dataset import DataSet, Sample, Split
from otoflow.data.stratified_split import split_groups_stratified
from otoflow.errors import OtoflowError
from otoflow.serialization import ImmutableModel, compute_sha256
from otoflow.study.cohort import StudyCohort

PART_COUNT = 10
MIN_GROUP_COUNT = 2
"""A client needs one group to train on and one to validate on."""

SamplesByGroup = dict[str, list[Sample]]
Scheme = Literal["iid", "non-iid", "hospital"]


class Fold(ImmutableModel):
    """An 80/10/10 split. No two folds test the same image, and the ten folds together test every image."""

    number: int = Field(ge=0, lt=PART_COUNT)
    seed: int = 0
    unit: Literal["group", "picture", "file"] = "group"
    """What is never divided between splits. Only the leakage study uses anything but the group."""

    def split_cohort(self, cohort: StudyCohort) -> DataSet:
        """Return the cohort's data set with this fold's splits."""
        units = _shuffle_groups(self._get_units(cohort), self.seed)
        parts = _assign_parts(units)
        if len(set(parts.values())) < PART_COUNT:
            raise OtoflowError(
                f"{len(cohort.samples)} images in {cohort.groups} groups (patients or ears) are too few to "
                "cut into tenths for 80/10/10 folds; add images, at least 10 different ears a label"
            )
        test_part = [*range(0, PART_COUNT, 2), *range(1, PART_COUNT, 2)][self.number]
        # A rare label's groups go to adjacent parts, so the test part's neighbours are used for training.
        splits_by_part: dict[int, Split] = {
            test_part: "test",
            (test_part + PART_COUNT // 2) % PART_COUNT: "validation",
        }
        splits = {name: splits_by_part.get(part, "train") for name, part in parts.items()}
        return cohort.dataset.replace(samples=_apply_splits(units, splits))

    def _get_units(self, cohort: StudyCohort) -> SamplesByGroup:
        if self.unit == "group":
            return index_by_group(cohort.samples)
        copies = cohort.copies if self.unit == "file" else {}
        return index_by_group(
            sample.model_copy(update={"group": f"{sample.image}-{copy}"})
            for sample in cohort.samples
            for copy in range(copies.get(sample.image, 1))
        )


class HeldOutHospital(ImmutableModel):
    """A split that tests on one hospital. Other hospitals' images of its groups are excluded."""

    hospital: str
    seed: int = 0

    def split_cohort(self, cohort: StudyCohort) -> DataSet:
        """Return the cohort's data set with `hospital` as the test split."""
        test_samples = [
            sample.replace(split="test") for sample in cohort.samples if sample.source == self.hospital
        ]
        test_groups = {sample.group for sample in test_samples}
        other_groups = index_by_group(sample for sample in cohort.samples if sample.group not in test_groups)
        if len(other_groups) < MIN_GROUP_COUNT:
            raise OtoflowError(
                f"without {self.hospital}, {len(other_groups)} groups (patients or ears) are left to train "
                "on; the other hospitals need images of patients of their own"
            )
        return cohort.dataset.replace(
            samples=[*_split_train_validation(other_groups, self.seed), *test_samples]
        )


class ClientPartition(ImmutableModel):
    """A partition of a trial's non-test samples. No two clients share a group."""

    scheme: Scheme
    count: int | None = None
    """None if each hospital is a client."""
    concentration: float | None = None
    """The parameter of the Dirichlet distribution by which a non-IID partition divides each label."""

    def partition_samples(self, dataset: DataSet, seed: int) -> dict[str, list[Sample]]:
        """Return each client's samples by client name, split anew into training and validation."""
        groups = index_by_group(sample for sample in dataset.samples if sample.split != "test")
        if self.count is None:
            owners = {name: min(sample.source for sample in members) for name, members in groups.items()}
        else:
            if len(groups) < MIN_GROUP_COUNT * self.count:
                raise OtoflowError(
                    f"{len(groups)} groups (patients or ears) remain outside a fold's test split, and "
                    f"{self.count} clients need {MIN_GROUP_COUNT} each; give --clients "
                    f"{len(groups) // MIN_GROUP_COUNT} or fewer, or add images"
                )
            rng = np.random.default_rng(seed)
            client_groups: Sequence[Iterable[str]]
            if self.concentration:
                client_groups = _partition_dirichlet(groups, self.count, self.concentration, rng)
            else:
                client_groups = [
                    part.tolist() for part in np.array_split(rng.permutation(sorted(groups)), self.count)
                ]
            owners = {
                str(name): f"client-{number:02}"
                for number, names in enumerate(client_groups, 1)
                for name in names
            }
        clients: dict[str, SamplesByGroup] = defaultdict(dict)
        for name, owner in owners.items():
            clients[owner][name] = groups[name]
        for owner, members in clients.items():
            if len(members) < MIN_GROUP_COUNT:
                raise OtoflowError(
                    f"{owner} has {len(members)} group (a patient or ear) to train on, and a site needs "
                    f"{MIN_GROUP_COUNT}; add images, or leave that hospital out"
                )
        return {owner: _split_train_validation(members, seed) for owner, members in sorted(clients.items())}


def index_by_group(samples: Iterable[Sample]) -> SamplesByGroup:
    """Return `samples` keyed by their group."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.group].append(sample)
    return dict(groups)


def _shuffle_groups(groups: SamplesByGroup, seed: int) -> SamplesByGroup:
    """Return `groups` keyed by a seeded hash. The stratified split orders by key, so this shuffles it."""
    return {
        compute_sha256(f"{seed}:{name}".encode()): group_samples for name, group_samples in groups.items()
    }


def _assign_parts(groups: SamplesByGroup) -> dict[str, int]:
    """Return each group's part, from 0 to 9.

    Each hospital starts at the part where the previous one ended, or small hospitals would all fill the
    first parts.
    """
    shares: dict[Any, float] = dict.fromkeys(range(PART_COUNT), 1)
    parts: dict[str, Any] = split_groups_stratified(groups, fractions=shares)
    sizes = Counter(group_samples[0].source for group_samples in groups.values())
    hospitals = sorted(sizes)
    offsets = accumulate((sizes[hospital] for hospital in hospitals), initial=0)
    start_parts = dict(zip(hospitals, offsets, strict=False))
    return {
        name: (parts[name] + start_parts[group_samples[0].source]) % PART_COUNT
        for name, group_samples in groups.items()
    }


def _apply_splits(groups: SamplesByGroup, splits: Mapping[str, Split]) -> list[Sample]:
    return [
        sample.model_copy(update={"split": splits[name]})
        for name, group_samples in groups.items()
        for sample in group_samples
    ]


def _split_train_validation(groups: SamplesByGroup, seed: int) -> list[Sample]:
    """Return the samples split 8:1, as in the 80/10/10 split, with at least one validation group."""
    groups = _shuffle_groups(groups, seed)
    shares: dict[Split, float] = {"train": 8, "validation": 1}
    splits = split_groups_stratified(groups, fractions=shares)
    if "validation" not in splits.values():
        splits[min(groups)] = "validation"
    return _apply_splits(groups, splits)


def _partition_dirichlet(
    groups: SamplesByGroup, client_count: int, concentration: float, rng: np.random.Generator
) -> list[list[str]]:
    """Return each client's group names, with each label divided in Dirichlet-distributed proportions.

    A group is assigned by its rarest label.
    """
    label_counts = Counter(
        label for group_samples in groups.values() for sample in group_samples for label in sample.present
    )
    names_by_label = defaultdict(list)
    for name, group_samples in sorted(groups.items()):
        present = [(label_counts[label], label) for sample in group_samples for label in sample.present]
        names_by_label[min(present, default=(0, ""))].append(name)
    client_groups: list[list[str]] = [[] for _ in range(client_count)]
    for names in names_by_label.values():
        owners = rng.choice(client_count, len(names), p=rng.dirichlet(np.full(client_count, concentration)))
        for name, owner in zip(names, owners, strict=True):
            client_groups[owner].append(name)
    while len(smallest_client := min(client_groups, key=len)) < MIN_GROUP_COUNT:
        smallest_client.append(max(client_groups, key=len).pop())
    return client_groups


def compute_leaked_fraction(dataset: DataSet, samples: Sequence[Sample]) -> float:
    """Return the fraction of test images whose group in `samples` is also in training."""
    group_by_image = {sample.image: sample.group for sample in samples}
    training_groups = {group_by_image[sample.image] for sample in dataset.get_split("train")}
    return float(
        np.mean([group_by_image[sample.image] in training_groups for sample in dataset.get_split("test")])
    )
