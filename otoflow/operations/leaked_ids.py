"""Finding and removing the patient ids that releases up to 0.2.0 stored as site names."""

import re
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from otoflow import settings
from otoflow.data.dataset import DataSet, LabelledImage
from otoflow.data.patient_ids import normalize_patient_id
from otoflow.data.provenance import (
    ProvenanceBatch,
    Withdrawals,
    compute_pseudonym,
    get_or_create_pseudonym_key,
)
from otoflow.data.site_manifest import SITE_MANIFEST_KEY, SiteManifest
from otoflow.grouping import split_registry
from otoflow.ingestion.audit_storage import erase_pages
from otoflow.ingestion.ingest import INGESTION_LOCK
from otoflow.labels.site_names import find_patient_like_names
from otoflow.model.leaked_ids import count_groups_by_site
from otoflow.storage.store import Store

REPLACEMENT_NAME = "unnamed"
MIN_SEARCHED_LENGTH = 6
"""Shorter ids occur by chance in any file, so they are searched only as JSON strings."""

_BINARY_SUFFIXES = {".onnx", ".keras", ".npz", ".npy", ".png", ".safetensors"}
_BINARY_DIRECTORIES = {"images", "features", "appearance", "code"}


@dataclass(frozen=True)
class VersionSites:
    number: str
    is_champion: bool
    group_counts: Mapping[str, float]


def list_store_sites(store: Store) -> list[Mapping[str, float]]:
    """Return the number of groups of each source name: in each data set, the splits and the provenance."""
    assignments = split_registry.SplitRegistry.read(store).places
    groups = {image: assignment.group for image, assignment in assignments.items()}
    manifest = SiteManifest.read(store)
    if manifest:
        for unit, samples in manifest.pictures.items():
            groups.update((sample.image, unit) for sample in samples)
    records = []
    for dataset in _load_datasets(store):
        records.append([(sample.source, sample.group) for sample in dataset.samples])
    records.append([(assignment.source, assignment.group) for assignment in assignments.values()])
    records.append(
        [
            (record.source, groups.get(record.image, record.image))
            for record in ProvenanceBatch.read_all_records(store)
        ]
    )
    tables: list[Mapping[str, float]] = []
    for pairs in records:
        groups_by_source = defaultdict(set)
        for source, group in pairs:
            groups_by_source[source].add(group)
        tables.append({name: len(members) for name, members in groups_by_source.items()})
    return tables


def find_patient_ids(tables: Iterable[Mapping[str, float]], patterns: Sequence[str] = ()) -> set[str]:
    """Return the site names that appear to be patient ids in any of `tables`, or match a glob pattern."""
    patient_ids: set[str] = set()
    for group_counts in tables:
        patient_ids |= find_patient_like_names(group_counts)
        for pattern in patterns:
            patient_ids.update(name for name in group_counts if fnmatchcase(name, pattern))
    return patient_ids - {REPLACEMENT_NAME}


def _load_datasets(store: Store) -> Iterator[DataSet]:
    return (DataSet.from_json(store.read(key), key) for key in store.keys("datasets"))


def remove_ids_from_store(store: Store, patient_ids: Set[str]) -> None:
    """Replace each id by REPLACEMENT_NAME, and record its pseudonym so that `forget` finds the patient.

    Images, labels and splits are unchanged. Provenance goes last, so an interrupted call can be repeated.
    """
    key = get_or_create_pseudonym_key(store)

    def add_pseudonym(pseudonyms: Iterable[str], name: str) -> tuple[str, ...]:
        return tuple(sorted({*pseudonyms, compute_pseudonym(key, normalize_patient_id(name) or name)}))

    def rename_source[Record: LabelledImage](record: Record) -> Record:
        return record.replace(source=REPLACEMENT_NAME) if record.source in patient_ids else record

    with store.lock(INGESTION_LOCK):
        erase_pages(
            store,
            {
                provenance.image
                for provenance in ProvenanceBatch.read_all_records(store)
                if provenance.source in patient_ids
            },
        )
        for dataset in _load_datasets(store):
            images = {sample.image for sample in dataset.samples if sample.source in patient_ids}
            if images:
                erase_pages(store, images)
                store.delete(f"checkpoints/{dataset.id}")
                samples = tuple(map(rename_source, dataset.samples))
                dataset.replace(samples=samples, erased_from=dataset.id).save(store)
        with store.lock("enrolment"):
            registry = split_registry.SplitRegistry.read(store)
            assignments = {
                image: assignment.replace(source=REPLACEMENT_NAME)
                for image, assignment in registry.places.items()
                if assignment.source in patient_ids
            }
            if assignments:
                registry.replace(places=registry.places | assignments).save(store)
        with store.lock("roster"):
            manifest = SiteManifest.read(store)
            if manifest:
                unit_images = {
                    unit: tuple(map(rename_source, unit_samples))
                    for unit, unit_samples in manifest.pictures.items()
                }
                store.write(SITE_MANIFEST_KEY, manifest.replace(pictures=unit_images).to_json())
        withdrawals = Withdrawals.read(store)
        if any(source in patient_ids for _, source in withdrawals.patients):
            patients = {
                (alias, None if source in patient_ids else source) for alias, source in withdrawals.patients
            }
            withdrawals = withdrawals.replace(patients=frozenset(patients))
            withdrawals.save_replica(store)
            withdrawals.save(store)
        for batch_key, batch in ProvenanceBatch.read_batches(store):
            renamed = tuple(
                provenance._replace(
                    source=REPLACEMENT_NAME, patients=add_pseudonym(provenance.patients, provenance.source)
                )
                if provenance.source in patient_ids
                else provenance
                for provenance in batch
            )
            if renamed != batch:
                ProvenanceBatch.store_records(store, renamed)
                store.delete(batch_key)


def list_version_sites() -> list[VersionSites]:
    """Return the number of groups of each site name, for each registered version."""
    if not _has_registry():
        return []
    from otoflow.registry.client import open_registry
    from otoflow.registry.versions import fetch_model, find_version, list_all_versions

    with open_registry() as client:
        champion = find_version(client, "champion")
        return [
            VersionSites(
                str(version.version),
                champion is not None and str(champion.version) == str(version.version),
                count_groups_by_site(fetch_model(client, version)),
            )
            for version in list_all_versions(client)
        ]


def delete_versions(versions: Sequence[VersionSites]) -> None:
    """Delete the versions with their runs, and then the freed pages of a local registry database."""
    from otoflow.operations.pruning import delete_version
    from otoflow.registry.client import open_registry

    with open_registry() as client:
        for version in versions:
            delete_version(client, version.number)
    database = settings.get_home_directory() / "mlflow.db"
    if database.exists():
        with closing(sqlite3.connect(database, timeout=60)) as connection:
            connection.execute("VACUUM")


def _has_registry() -> bool:
    return bool(settings.get_tracking_server_uri()) or (settings.get_home_directory() / "mlflow.db").exists()


def find_affected_outputs(patient_ids: Set[str]) -> list[Path]:
    """Return the home's run and study directories in which a file has several ids as JSON strings."""
    pattern = re.compile(b'"(' + _create_pattern(patient_ids) + b')"')
    directories = [
        *settings.get_home_directory().glob("runs/*/"),
        *settings.get_home_directory().glob("studies/*/"),
    ]
    return [
        directory
        for directory in sorted(directories)
        if any(_count_ids(path, pattern, patient_ids) > 1 for path in _list_text_files(directory))
    ]


def delete_outputs(directories: Iterable[Path]) -> None:
    for directory in directories:
        shutil.rmtree(directory)


def find_remaining_files(patient_ids: Set[str]) -> list[Path]:
    """Return the home's files that contain any id of at least MIN_SEARCHED_LENGTH characters."""
    long_ids = {name for name in patient_ids if len(name) >= MIN_SEARCHED_LENGTH}
    if not long_ids:
        return []
    pattern = re.compile(rb"(?<![\w.])(" + _create_pattern(long_ids) + rb")(?!\w)")
    return [
        path
        for path in _list_text_files(settings.get_home_directory())
        if _count_ids(path, pattern, long_ids)
    ]


def _create_pattern(patient_ids: Set[str]) -> bytes:
    """Return a pattern for the ids' shapes, which is far shorter than a list of the ids."""
    shapes = {
        b"[0-9A-Za-z]+".join(map(re.escape, re.split(b"[0-9A-Za-z]+", name.encode()))) for name in patient_ids
    }
    longest_first = sorted(shapes, key=lambda shape: -len(shape))
    return b"|".join(longest_first)


def _count_ids(path: Path, pattern: re.Pattern[bytes], patient_ids: Set[str]) -> int:
    return len({match.decode() for match in set(pattern.findall(path.read_bytes()))} & patient_ids)


def _list_text_files(root: Path) -> Iterator[Path]:
    for directory, subdirectories, names in root.walk():
        subdirectories[:] = sorted(set(subdirectories) - _BINARY_DIRECTORIES)
        paths = (directory / name for name in sorted(names))
        yield from (path for path in paths if path.suffix not in _BINARY_SUFFIXES and path.is_file())
