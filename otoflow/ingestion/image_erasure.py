"""Removing blocklisted images, and everything derived from them, from a store and from pipeline artifacts."""

import itertools
import re
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from otoflow.data.dataset import DataSet, get_image_key
from otoflow.data.feedback import FeedbackStore
from otoflow.data.provenance import Blocklist, ProvenanceBatch, Withdrawals
from otoflow.data.site_manifest import SITE_MANIFEST_KEY, SiteManifest
from otoflow.errors import OtoflowError, convert_to_otoflow_errors
from otoflow.grouping.descriptors import erase_descriptors
from otoflow.grouping.split_registry import SplitRegistry
from otoflow.ingestion.audit_storage import erase_pages
from otoflow.model.directory import ADAPTATIONS_FILE
from otoflow.storage.locations import (
    ADAPTED_MODEL_ARTIFACT,
    DATASET_ARTIFACT,
    PIPELINE_ARTIFACTS,
    STORE_LOCATIONS,
    PipelineArtifact,
)
from otoflow.storage.store import DirectoryStore, Store


@dataclass
class ErasureLog:
    """The results of an erasure's steps. A step that fails does not stop the others."""

    page_count: int = 0
    problems: list[str] = field(default_factory=list)

    @contextmanager
    def record_failure(self, location: str) -> Iterator[None]:
        """Catch an error of the block, and append it to `problems` with `location`."""
        try:
            with convert_to_otoflow_errors():
                yield
        except (OtoflowError, ValueError, EOFError) as error:  # NumPy raises the others for a damaged file.
            self.problems.append(f"{location}: {error}")


def find_datasets_with_images(store: Store, images: Set[str]) -> Iterator[DataSet]:
    """Yield the data sets that contain one of `images`."""
    for key in store.keys("datasets") if images else ():
        data = store.read(key)
        if any(image.encode() in data for image in images):
            yield DataSet.from_json(data, key)


def find_blocklisted_images(store: Store) -> set[str]:
    """Return the hashes of erased patients' images of which the store still holds any data."""
    blocklist = Blocklist(store)
    blocklisted_patients = Withdrawals.read(store).patients
    records = ProvenanceBatch.read_all_records(store)
    stored_images = {record.image for record in records}
    stored_images.update(key.rpartition("/")[2] for key in store.keys("images"))
    stored_images.update(key.split("/")[1] for key in store.keys("features"))

    images = {image for image in stored_images if blocklist.contains_image(image, "", ())}
    for record in records:
        patient_keys = itertools.product(record.patients, (None, record.source))
        if not blocklisted_patients.isdisjoint(patient_keys):
            images.add(record.image)
    return images


def erase_from_store(store: Store, log: ErasureLog, endpoint_store: Store | None = None) -> None:
    """Erase all blocklisted images from every registered location. The caller holds the ingestion lock.

    `endpoint_store` is another store that may hold feedback on these images.
    """
    images = find_blocklisted_images(store)
    problem_count = len(log.problems)
    if endpoint_store and endpoint_store.uri != store.uri:
        with log.record_failure(f"{endpoint_store.uri}/feedback"):
            _erase_feedback(store, images, endpoint_store)
    for location in STORE_LOCATIONS:
        is_needed_for_retry = location.name == "receipts" and len(log.problems) > problem_count
        if location.patient_data == "erased" and not is_needed_for_retry:
            with log.record_failure(f"{store.uri}/{location.name}"):
                log.page_count += _ERASERS[location.name](store, images) or 0
    if isinstance(store, DirectoryStore):
        with log.record_failure(store.uri):
            _remove_partial_files(store.root)


def apply_withdrawals(store: Store, log: ErasureLog, endpoint_store: Store | None = None) -> None:
    """Bring a restored store up to date. The withdrawals are saved last, so a failure leaves them pending."""
    problem_count = len(log.problems)
    erase_from_store(store, log, endpoint_store)
    if len(log.problems) == problem_count:
        withdrawals = Withdrawals.read(store)
        withdrawals.save(store)
        withdrawals.save_replica(store)


def erase_from_runs(pipeline_root: Store, store: Store, log: ErasureLog) -> None:
    """Erase the images that `store` blocklists from the pipeline artifacts in `pipeline_root`."""
    blocklist = Blocklist(store)
    keys = pipeline_root.keys()
    used_names = _get_used_names(store)
    for key in keys:
        if key.endswith(f"/{ADAPTED_MODEL_ARTIFACT.name}/{ADAPTATIONS_FILE}"):
            with log.record_failure(f"{pipeline_root.uri}/{key}"):
                if not used_names.isdisjoint(re.findall(r"\w+", pipeline_root.read(key).decode())):
                    pipeline_root.delete(key.rpartition("/")[0])
    for key in keys:
        run, separator, artifact_path = key.rpartition(f"/{DATASET_ARTIFACT.task}/")
        if not separator or artifact_path.rpartition("/")[2] != DATASET_ARTIFACT.name:
            continue
        with log.record_failure(f"{pipeline_root.uri}/{run}"):
            data = pipeline_root.read(key)
            if not data.endswith(b"}"):
                continue  # The task was killed while writing this, before it wrote any other artifact.
            dataset = DataSet.from_json(data, key)
            images = {
                sample.image for sample in dataset.samples if blocklist.contains_image(sample.image, "", ())
            }
            if images or dataset.erased_from:  # A running task may have written since an earlier erasure.
                log.page_count += _delete_run_artifacts(pipeline_root, run, keys)
                pipeline_root.write(key, dataset.drop_images(images).to_json())


def _delete_run_artifacts(pipeline_root: Store, run: str, keys: list[str]) -> int:
    """Delete the "erased" artifacts of `run` except its data set. Return how many had thumbnails."""
    page_count = 0
    for key in keys:
        if not key.startswith(f"{run}/"):
            continue
        artifact = _find_artifact(key.removeprefix(f"{run}/"))
        if artifact and artifact.patient_data == "erased" and artifact != DATASET_ARTIFACT:
            pipeline_root.delete(key)
            page_count += artifact.has_thumbnails
    return page_count


def _find_artifact(relative_key: str) -> PipelineArtifact | None:
    """Return the registered artifact that contains a key of the form TASK/[ATTEMPT/]NAME[/FILE]."""
    task, *segments = relative_key.split("/")
    for artifact in PIPELINE_ARTIFACTS:
        if artifact.task == task and artifact.name in segments[:2]:
            return artifact
    return None


def _get_used_names(store: Store) -> set[str]:
    """Return the ids of the data sets and runs that contained an erased patient."""
    return {use.name for uses in Withdrawals.read(store).uses.values() for use in uses}


def _erase_site_manifest(store: Store, images: Set[str]) -> None:
    if not store.exists(SITE_MANIFEST_KEY):
        return
    with store.lock("roster"):
        manifest = SiteManifest.read(store)
        if manifest:
            units = {}
            for unit, samples in manifest.pictures.items():
                remaining = tuple(sample for sample in samples if sample.image not in images)
                if remaining:
                    units[unit] = remaining
            groups = {image: unit for image, unit in manifest.groups.items() if image not in images}
            if (units, groups) != (manifest.pictures, manifest.groups):
                store.write(SITE_MANIFEST_KEY, manifest.replace(pictures=units, groups=groups).to_json())


def _erase_checkpoints(store: Store, images: Set[str]) -> None:
    dataset_ids = _get_used_names(store)
    dataset_ids.update(dataset.id for dataset in find_datasets_with_images(store, images))
    for dataset_id in dataset_ids & {key.split("/")[1] for key in store.keys("checkpoints")}:
        store.delete(f"checkpoints/{dataset_id}")


def _erase_datasets(store: Store, images: Set[str]) -> None:
    for dataset in find_datasets_with_images(store, images):
        dataset.drop_images(images).save(store)


def _erase_split_assignments(store: Store, images: Set[str]) -> None:
    with store.lock("enrolment"):
        assignments = SplitRegistry.read(store).places
        if not images.isdisjoint(assignments):
            remaining = {image: value for image, value in assignments.items() if image not in images}
            SplitRegistry(places=remaining).save(store)


def _erase_features(store: Store, images: Set[str]) -> None:
    for image in images:
        store.delete(f"features/{image}")


def _erase_images(store: Store, images: Set[str]) -> None:
    for image in images:
        store.delete(get_image_key(image))


def _erase_feedback(store: Store, images: Set[str], endpoint_store: Store | None = None) -> None:
    feedback_store = FeedbackStore(endpoint_store or store)
    if feedback_store.has_served_answers():
        file_hashes = {
            record.file for record in ProvenanceBatch.read_all_records(store) if record.image in images
        }
        feedback_store.erase_feedback(file_hashes, Blocklist(store).contains_feedback)


def _erase_provenance_records(store: Store, images: Set[str]) -> None:
    for key, batch in ProvenanceBatch.read_batches(store):
        remaining = [record for record in batch if record.image not in images]
        if len(remaining) < len(batch):
            ProvenanceBatch.store_records(store, remaining)
            store.delete(key)


def _remove_partial_files(root: Path) -> None:
    """Remove the temporary files of killed ingestions, which may hold any patient's data."""
    for pattern in ("images/*", "appearance/*", "audits/*", "datasets", "receipts"):
        for path in root.glob(f"{pattern}/.unfinished-*"):
            path.unlink(missing_ok=True)


_ERASERS: dict[str, Callable[[Store, Set[str]], int | None]] = {
    "site": _erase_site_manifest,
    "checkpoints": _erase_checkpoints,
    "datasets": _erase_datasets,
    "audits": erase_pages,
    "enrolment.json": _erase_split_assignments,
    "appearance": erase_descriptors,
    "features": _erase_features,
    "images": _erase_images,
    "feedback": _erase_feedback,
    "receipts": _erase_provenance_records,
}
"""The function for each "erased" store location. One that deletes pages returns their number."""
