"""The benchmark's images and folds, as otoflow data sets."""

import csv
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import DataSet, LabelledImage, Sample
from otoflow.data.stratified_split import split_groups_stratified
from otoflow.ingestion.ingest import ingest_sources
from otoflow.storage.store import Store

LABELS = ("normal", "earwax_plug", "chronic_otitis_media", "tympanosclerosis", "acute_otitis_media")
FOLDS = range(5)


@dataclass(frozen=True)
class BenchmarkRow:
    path: Path
    site: str
    label: str
    group: str
    fold: int
    image: str


def load_rows(data: Path, store: Store) -> list[BenchmarkRow]:
    """Ingest the two hospitals' directories in `data`, and return the rows of its `benchmark.csv`."""
    data = data.resolve()
    with (data / "benchmark.csv").open(newline="") as file:
        table = [row for row in csv.DictReader(file) if row["label"] in LABELS]
    ingested = ingest_sources(
        store, [str(data / site) for site in sorted({row["site"] for row in table})], Taxonomy.load()
    )
    digests_by_path = {Path(path): image for image, paths in ingested.paths.items() for path in paths}
    return [
        BenchmarkRow(path, row["site"], row["label"], row["group"], int(row["fold"]), digests_by_path[path])
        for row in table
        for path in [data / row["path"]]
    ]


def compute_calibration_error(scores: np.ndarray, targets: np.ndarray) -> float:
    """Return the mean gap between score and frequency, over ten equal bins that all labels share."""
    bins = np.minimum(scores * 10, 9).astype(int).ravel()
    return float(np.abs(np.bincount(bins, (scores - targets).ravel())).sum() / scores.size)


def build_dataset(training: list[BenchmarkRow], test: list[BenchmarkRow]) -> DataSet:
    """Return a data set with a ninth of `training` for validation, as in 80/10/10. Duplicates count once."""
    groups = defaultdict(dict)
    for row in training:
        groups[row.group][row.image, row.label] = LabelledImage(
            image=row.image, source=row.site, present=(row.label,)
        )
    splits = split_groups_stratified(
        {name: list(group_images.values()) for name, group_images in groups.items()},
        fractions={"train": 8, "validation": 1},
    )
    samples = [
        Sample(**dict(labelled_image), group=name, split=splits[name])
        for name, labelled_images in groups.items()
        for labelled_image in labelled_images.values()
    ]
    samples += [
        Sample(image=row.image, source=row.site, present=(row.label,), group=row.group, split="test")
        for row in test
    ]
    return DataSet(taxonomy=Taxonomy.load(), samples=tuple(samples))
