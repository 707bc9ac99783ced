"""Freeing disk space: finished runs, versions that neither serving nor rollback needs, and caches."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from otoflow import settings
from otoflow.data.withdrawals import REGISTRATION_LOCK, list_ancestors, list_runs_with_ancestors
from otoflow.errors import OtoflowError
from otoflow.ingestion.ingest import INGESTION_LOCK
from otoflow.model.adaptation import BASE_RUN_TAG
from otoflow.operations.restoration import list_stores
from otoflow.operations.run_directories import RunDirectory
from otoflow.promotion.events import compute_champion_stack
from otoflow.promotion.history import PromotionHistory
from otoflow.registry.client import get_experiment_id, open_registry, suppress_mlflow_errors
from otoflow.registry.direct_reader import (
    NOT_FOUND_CODES,
    get_database_path,
    get_local_model_path,
    is_local_source,
)
from otoflow.registry.versions import get_version, list_all_versions
from otoflow.settings import MODEL_NAME
from otoflow.storage.store import DirectoryStore, Store, open_store


@dataclass(frozen=True)
class PrunableItem:
    description: str
    size_bytes: int
    """Bytes on this machine. Objects in a bucket or behind an MLflow server are not counted."""
    delete: Callable[[], None]


def prune_home(
    keep_count: int = 0, include_caches: bool = False, dry_run: bool = False
) -> Iterator[PrunableItem]:
    """Delete and yield each item that is no longer needed.

    Args:
        keep_count: How many of the newest versions to keep, besides those that are always kept.
        include_caches: Also delete cached features, and the checkpoints of unfinished training and studies.
        dry_run: Yield the items without deleting them.
    """
    if not (settings.get_home_directory().is_dir() or settings.get_tracking_server_uri()):
        raise OtoflowError(
            f"there is no home at {settings.get_home_directory()}; set OTOFLOW_HOME to the one to prune"
        )
    store = open_store()
    with ExitStack() as stack:
        removals = list(_find_finished_runs())
        if include_caches:
            active_runs = [run for run in RunDirectory.list_all() if not run.wait_until_finished(timeout=0)]
            if active_runs:
                raise OtoflowError(
                    f"run {active_runs[0].path.name} is using the caches, so nothing was deleted; wait until "
                    "it ends, or leave out --caches"
                )
            for cache_store in (store, *list_stores(settings.get_home_directory())[1:]):
                stack.enter_context(cache_store.lock(INGESTION_LOCK))
                for key in ("features", "appearance", "checkpoints"):
                    removals += _find_store_prefix(cache_store, key, f"{cache_store.uri}/{key}")
        if settings.get_tracking_server_uri() or get_database_path().exists():
            stack.enter_context(store.lock(REGISTRATION_LOCK))
            removals += _find_unused_versions(stack.enter_context(open_registry()), store, keep_count)
        for removal in removals:
            if not dry_run:
                removal.delete()
            yield removal


def delete_version(client: MlflowClient, number: str, keep_run: bool = False) -> None:
    """Delete a version's files, its downloaded copy and then its row, so an interrupted call can be repeated.

    Unless `keep_run` is set, its MLflow run, with the metrics and the report, is deleted too.
    """
    version = get_version(client, number)
    other_versions = [other for other in list_all_versions(client) if other.version != version.version]
    # A version that was registered by hand may share its files, or point to a directory of the user's.
    artifact_root = client.get_experiment(get_experiment_id(client)).artifact_location.rstrip("/")
    is_managed = version.source.startswith(f"{artifact_root}/") and version.source.endswith("/artifacts")
    if is_managed and all(other.source != version.source for other in other_versions):
        _delete_artifacts(client, version.source)
        if not is_local_source(version.source):
            shutil.rmtree(get_local_model_path(version.source), ignore_errors=True)
    if not keep_run and version.run_id and all(other.run_id != version.run_id for other in other_versions):
        with suppress_mlflow_errors(*NOT_FOUND_CODES):
            _delete_artifacts(client, client.get_run(version.run_id).info.artifact_uri)
            client.delete_run(version.run_id)
    elif _is_federated(version):
        from otoflow.operations.federated_tracking import mark_closed

        with suppress_mlflow_errors(
            *NOT_FOUND_CODES
        ):  # A federated run without a version would otherwise be resumed.
            mark_closed(client, version.run_id, "FINISHED")
    client.delete_model_version(MODEL_NAME, version.version)


def _is_federated(version: ModelVersion) -> bool:
    return bool(version.run_id) and "dataset" not in version.tags


def _delete_artifacts(client: MlflowClient, uri: str) -> None:
    try:
        get_artifact_repository(uri, tracking_uri=client.tracking_uri).delete_artifacts()
    except Exception as error:  # Each kind of storage raises its own library's errors.
        raise OtoflowError(f"{uri} could not be deleted: {error!s:.300}") from error


def _find_finished_runs() -> Iterator[PrunableItem]:
    for run in RunDirectory.list_all():
        if run.wait_until_finished(timeout=0):
            yield PrunableItem(
                f"run {run.path.name}", _measure_size(run.path), partial(shutil.rmtree, run.path)
            )


def _find_unused_versions(client: MlflowClient, store: Store, keep_count: int) -> Iterator[PrunableItem]:
    versions = list_all_versions(client)
    if not versions:
        return
    required_versions = _get_required_versions(client, store, versions, keep_count)
    for version in versions:
        number = str(version.version)
        if _is_federated(version):
            from otoflow.federation.server.checkpoint import get_run_prefix  # It needs the federate extra.

            # The run's plan stays, because `otoflow federate --close` needs it.
            key = f"{get_run_prefix(version.run_id)}/checkpoint"
            yield from _find_store_prefix(store, key, f"checkpoint of version {number}")
        if number not in required_versions:
            directory = get_local_model_path(version.source)
            size = _measure_size(directory.parents[1] if is_local_source(version.source) else directory)
            yield PrunableItem(
                f"version {number}", size, partial(delete_version, client, number, keep_run=True)
            )


def _get_required_versions(
    client: MlflowClient, store: Store, versions: list[ModelVersion], keep_count: int
) -> set[str]:
    events = PromotionHistory.read(client).events
    required_versions = {str(version.version) for version in versions[-max(keep_count, 1) :]}
    required_versions.update(map(str, client.get_registered_model(MODEL_NAME).aliases.values()))
    required_versions.update(compute_champion_stack(events))
    # After a rollback, the deployer serves the former champion until its rollout ends.
    required_versions.update(event.version for event in events[-1:])
    # A server may be pinned to any version, and records each one that it loads.
    required_versions.update(
        json.loads(store.read(key))["model_version"] for key in store.keys("feedback/issuers")
    )
    # Adapting an adapted version again looks up its federated base, and resuming a run opens its first model.
    runs = {
        version.tags.get(BASE_RUN_TAG) for version in versions if str(version.version) in required_versions
    }
    resumable_runs = [run for run in list_runs_with_ancestors(store) if _can_resume(client, run)]
    runs |= list_ancestors(store, resumable_runs)
    required_versions.update(str(version.version) for version in versions if version.run_id in runs - {None})
    return required_versions


def _can_resume(client: MlflowClient, run: str) -> bool:
    with suppress_mlflow_errors(*NOT_FOUND_CODES):
        return client.get_run(run).info.status in ("RUNNING", "FAILED")
    return False


def _find_store_prefix(store: Store, prefix: str, description: str) -> Iterator[PrunableItem]:
    if store.exists(prefix) or store.keys(prefix):
        size = _measure_size(store.root / prefix) if isinstance(store, DirectoryStore) else 0
        yield PrunableItem(description, size, partial(store.delete, prefix))


def _measure_size(path: Path) -> int:
    return sum(entry.stat().st_size for entry in (path, *path.rglob("*")) if entry.is_file())
