"""The audit's findings. `benchmarks/grouping/accuracy.py` measures how many injected faults they detect."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from otoflow import progress
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import Sample, Split, Targets, build_target_matrix
from otoflow.data.union_find import UnionFind
from otoflow.grouping import similarity
from otoflow.grouping.descriptors import DescriptorTable, load_descriptors
from otoflow.grouping.nearest_neighbors import normalise_rows_in_place
from otoflow.ingestion.audit_probes import (
    Scores,
    compute_auroc,
    compute_out_of_fold_scores,
    compute_residuals,
)
from otoflow.ingestion.image_import import find_disputed_labels, has_conflicting_copies
from otoflow.labels.loader import Entry
from otoflow.model.input_filter import MIN_CONTRAST, MIN_FOCUS
from otoflow.storage.store import Store

MIN_BRIGHTNESS = 40
"""The mean grey level of the image's centre."""
MAX_ANOMALY_SCORE = 0.25
MIN_TEST_GROUPS = 5
"""With fewer, even a label that is always detected has a recall whose 95% interval extends below 0.5."""
MIN_PROBE_GROUPS = 10
"""The number of groups with a label, and of groups without it, that a probe requires."""
SHORTCUT_AUROC = 0.75
MIN_RELIABLE_AUROC = 0.85
"""The AUROC from which a label's probe is used to find label errors."""
LABEL_ERROR_THRESHOLD = 1.8

DuplicateKind = Literal["exact", "near", "ear"]
_SPLIT_ORDER: dict[Split | None, int] = {"train": 0, "validation": 1, "test": 2}


@dataclass(frozen=True)
class Leak:
    """A file that the publisher held out, and its duplicate in an earlier split."""

    kind: DuplicateKind
    image: str
    file: Entry
    duplicate_image: str
    duplicate_file: Entry


@dataclass(frozen=True)
class SuspectedMislabel:
    """A likely label error: a label that is probably wrong, one that is probably missing, or both."""

    image: str
    spurious_label: str | None
    missing_label: str | None


@dataclass(frozen=True)
class Audit:
    """The findings about a data set. Images are given by id, the clearest cases first."""

    taxonomy: Taxonomy
    samples: Mapping[str, Sample]
    files: Mapping[str, Sequence[Entry]]
    exact_copies: list[str]
    near_copies: list[list[str]]
    groups: list[list[str]]
    """The groups that have more than one image."""
    leaks: list[Leak]
    conflicts: list[str]
    near_conflicts: list[list[str]]
    cross_patient_copies: list[list[str]]
    """Copies that have different patient ids."""
    suspects: list[SuspectedMislabel]
    quality_defects: dict[str, list[str]]
    labels: tuple[str, ...]
    cooccurrence_counts: list[list[int]]
    """The number of images that have both of two labels. The diagonal has each label's count."""
    label_groups: dict[str, Counter[str]]
    """The number of groups with each label, by split."""
    shortcuts: dict[str, dict[str, float]]
    """For each label, its AUROC from the whole image and from each restricted feature set."""

    @property
    def rare_labels(self) -> list[str]:
        return [label for label in self.labels if self.label_groups[label]["test"] < MIN_TEST_GROUPS]

    def get_leaks(self, kind: DuplicateKind) -> list[Leak]:
        return [leak for leak in self.leaks if leak.kind == kind]

    def list_label_pairs(self) -> list[tuple[int, float, str, str]]:
        """Return (image count, fraction of the rarer label, label, label) by descending count."""
        counts = np.array(self.cooccurrence_counts, int).reshape(len(self.labels), len(self.labels))
        pairs = []
        for row, column in np.argwhere(np.triu(counts, 1)):
            fraction = counts[row, column] / min(counts[row, row], counts[column, column])
            pairs.append((int(counts[row, column]), fraction, self.labels[row], self.labels[column]))
        return sorted(pairs, reverse=True)

    def get_location(self, image: str) -> str:
        """Return the location of the first file that contains `image`."""
        return self.files[image][0].location

    def summarize_findings(self) -> dict[str, Any]:
        """Return the findings as a JSON document, with file locations instead of image ids."""

        def list_locations(images: Sequence[str]) -> list[str]:
            return list(map(self.get_location, images))

        return {
            "near_copies": list(map(list_locations, self.near_copies)),
            "across_supplied_split": [
                {"path": leak.file.location, "twin": leak.duplicate_file.location, "kind": leak.kind}
                for leak in self.leaks
            ],
            "conflicting_near_copies": list(map(list_locations, self.near_conflicts)),
            "likely_label_errors": [
                {
                    "path": self.get_location(error.image),
                    "doubted": error.spurious_label,
                    "suggested": error.missing_label,
                }
                for error in self.suspects
            ],
            **{defect: list_locations(images) for defect, images in self.quality_defects.items()},
            "too_rare": self.rare_labels,
            "shortcuts": self.shortcuts,
        }


def audit_samples(
    store: Store, taxonomy: Taxonomy, samples: Sequence[Sample], files: Mapping[str, Sequence[Entry]]
) -> Audit:
    """Return the findings about `samples`. `files` has the source files of each, by image id."""
    by_image = {sample.image: sample for sample in samples}
    images = list(by_image)
    table = load_descriptors(store, images)

    def count_patients(image_set: Sequence[str]) -> int:
        return len({patient for image in image_set for patient in by_image[image].patients})

    def has_label_conflict(image_set: Sequence[str]) -> bool:
        return bool(find_disputed_labels([by_image[image] for image in image_set]))

    with progress.report_step("Auditing"):
        duplicates = UnionFind()
        for first, second, _ in zip(*similarity.find_copy_pairs(table, np.arange(len(images))), strict=True):
            duplicates.merge_sets(images[first], images[second])
        near_copies = _group_images(images, duplicates.__getitem__)
        groups = _group_images(images, lambda image: by_image[image].group)
        exact_copies = [image for image in images if len(files[image]) > 1]
        copy_sets = [
            *near_copies,
            *([image] for image in exact_copies if duplicates.get_set_size(image) == 1),
        ]

        used_labels = {label for sample in samples for label in sample.present}
        labels = tuple(label for label in taxonomy.ids if label in used_labels)
        target_matrix = build_target_matrix(samples, labels)
        present = (target_matrix == 1).astype(np.float32)
        shortcuts, suspects = _run_probes(table, samples, labels, target_matrix)
        checked_sets = {
            duplicates[image] for image in images if any(entry.is_checked for entry in files[image])
        }
        exact_sets = [[image] for image in exact_copies]
        return Audit(
            taxonomy=taxonomy,
            samples=by_image,
            files=files,
            exact_copies=exact_copies,
            near_copies=near_copies,
            groups=groups,
            leaks=_find_leaks(files, {"exact": exact_sets, "near": near_copies, "ear": groups}),
            conflicts=[image for image in images if has_conflicting_copies(files[image])],
            near_conflicts=list(filter(has_label_conflict, near_copies)),
            cross_patient_copies=[copy_set for copy_set in copy_sets if count_patients(copy_set) > 1],
            suspects=[suspect for suspect in suspects if duplicates[suspect.image] not in checked_sets],
            quality_defects=_find_quality_defects(table, samples),
            labels=labels,
            cooccurrence_counts=(present.T @ present).astype(int).tolist(),
            label_groups=_count_label_groups(samples, labels),
            shortcuts=shortcuts,
        )


def _count_label_groups(samples: Sequence[Sample], labels: Sequence[str]) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = {label: Counter() for label in labels}
    occurrences = {(label, sample.split, sample.group) for sample in samples for label in sample.present}
    for label, split, _ in occurrences:
        counts[label][split] += 1
    return counts


def _group_images(images: Sequence[str], get_key: Callable[[str], str]) -> list[list[str]]:
    """Return the sets of two or more images with the same key, the largest first."""
    images_by_key = defaultdict(list)
    for image in images:
        images_by_key[get_key(image)].append(image)
    return sorted((members for members in images_by_key.values() if len(members) > 1), key=len, reverse=True)


def _find_leaks(
    files: Mapping[str, Sequence[Entry]], sets_by_kind: Mapping[DuplicateKind, list[list[str]]]
) -> list[Leak]:
    """Return each held-out file once, under the first kind that links it to a file of an earlier split."""
    leaks: dict[str, Leak] = {}
    for kind, image_sets in sets_by_kind.items():
        for image_set in image_sets:
            members = [
                (image, entry) for image in image_set for entry in files[image] if entry.supplied_split
            ]
            members.sort(key=lambda member: _SPLIT_ORDER[member[1].supplied_split])
            for image, entry in members:
                first_image, first_entry = members[0]
                if entry.supplied_split != first_entry.supplied_split:
                    leaks.setdefault(entry.location, Leak(kind, image, entry, first_image, first_entry))
    return list(leaks.values())


def _find_quality_defects(table: DescriptorTable, samples: Sequence[Sample]) -> dict[str, list[str]]:
    """Return the images with each defect, the worst first. An image is listed under one defect only.

    An image is not otoscopic if its pixel anomaly score is high or its features are far from its source's.
    """
    features = normalise_rows_in_place(table["ear"][:, ::4].astype(np.float32))
    sources = np.array([sample.source for sample in samples])
    centroid_cosines = np.empty(len(samples))
    for source in np.unique(sources):
        source_features = features[sources == source]
        centroid = normalise_rows_in_place(source_features.mean(0, keepdims=True))[0]
        centroid_cosines[sources == source] = source_features @ centroid
    excesses = {
        "dark": MIN_BRIGHTNESS - table["brightness"],
        "blank": MIN_CONTRAST - table["contrast"],
        "not_otoscopic": table["oddness"] + 2 * (0.7 - centroid_cosines.clip(0, 0.75)) - MAX_ANOMALY_SCORE,
        "blurred": MIN_FOCUS - table["focus"],
    }
    # Heavy blur also raises the anomaly score, and is the more probable cause.
    excesses["not_otoscopic"][excesses["blurred"] > 0] = 0
    defects = {}
    is_listed = np.zeros(len(samples), bool)
    for defect, excess in excesses.items():
        rows = [row for row in np.argsort(-excess) if excess[row] > 0 and not is_listed[row]]
        defects[defect] = [samples[row].image for row in rows]
        is_listed |= excess > 0
    return defects


def _run_probes(
    table: DescriptorTable, samples: Sequence[Sample], labels: Sequence[str], target_matrix: Targets
) -> tuple[dict[str, dict[str, float]], list[SuspectedMislabel]]:
    """Return each label's AUROC by feature set, and the likely label errors."""
    groups = [sample.group for sample in samples]
    _, group_indexes = np.unique(groups, return_inverse=True)

    def has_enough_groups(column: int) -> bool:
        masks = (target_matrix[:, column] == value for value in (0, 1))
        return all(len(np.unique(group_indexes[mask])) >= MIN_PROBE_GROUPS for mask in masks)

    columns = list(filter(has_enough_groups, range(len(labels))))
    if not columns:
        return {}, []
    labels = [labels[column] for column in columns]
    probed_targets = target_matrix[:, columns]
    feature_sets = {"picture": table["ear"][:, 1::3], "colour": table["colour"], "border": table["border"]}
    scores = {
        name: compute_out_of_fold_scores(features, probed_targets, groups)
        for name, features in feature_sets.items()
    }
    sources, source_indexes = np.unique([sample.source for sample in samples], return_inverse=True)
    if len(sources) > 1:
        one_hot_sources = source_indexes[:, None] == np.arange(min(len(sources), 1000))
        scores["source"] = compute_out_of_fold_scores(one_hot_sources, probed_targets, groups)
    shortcuts = {}
    for column, label in enumerate(labels):
        shortcuts[label] = {
            name: round(compute_auroc(probed_targets[:, column], scores[name][:, column]), 3)
            for name in scores
        }
    reliable = [
        index for index, label in enumerate(labels) if shortcuts[label]["picture"] >= MIN_RELIABLE_AUROC
    ]
    reliable_labels = [labels[index] for index in reliable]
    errors = _find_label_errors(
        samples, reliable_labels, probed_targets[:, reliable], scores["picture"][:, reliable]
    )
    return shortcuts, errors


def _find_label_errors(
    samples: Sequence[Sample], labels: Sequence[str], target_matrix: Targets, scores: Scores
) -> list[SuspectedMislabel]:
    """Return the images with large residuals on a present and an absent label, or a very large one."""
    if not labels:
        return []
    residuals = compute_residuals(target_matrix, scores)
    present_residuals = np.where(target_matrix == 1, residuals, 0)
    absent_residuals = np.where(target_matrix == 0, residuals, 0)
    error_scores = np.maximum(
        present_residuals.max(1) + absent_residuals.max(1).clip(0, 1.2), 1.7 * present_residuals.max(1)
    )

    def find_worst_label(row_residuals: Scores) -> str | None:
        return labels[int(row_residuals.argmax())] if row_residuals.max() > 0.6 else None

    rows = [row for row in np.argsort(-error_scores) if error_scores[row] > LABEL_ERROR_THRESHOLD]
    return [
        SuspectedMislabel(
            samples[row].image,
            find_worst_label(present_residuals[row]),
            find_worst_label(absent_residuals[row]),
        )
        for row in rows
    ]
