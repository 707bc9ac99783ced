"""What `otoflow forget` does beyond the stores: running pipelines, artifacts, backups and versions."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from otoflow import settings
from otoflow.data.provenance import DataUse
from otoflow.data.withdrawals import ERASED_PATIENT_TAG, find_split, find_version_split
from otoflow.ingestion.image_erasure import ErasureLog, erase_from_runs, erase_from_store
from otoflow.ingestion.ingest import INGESTION_LOCK
from otoflow.operations.patient_erasure import PatientErasure
from otoflow.operations.restoration import reapply_erasures_to_home
from otoflow.operations.run_directories import RunDirectory, get_runs_root
from otoflow.registry.direct_reader import get_database_path
from otoflow.serialization import ImmutableModel
from otoflow.storage import backup_index
from otoflow.storage.store import Store, open_store

CANCELLATION_TIMEOUT = 60.0
"""Seconds to wait for a running pipeline to stop."""
_USE_DESCRIPTIONS = {"train": "trained on them", "validation": "tuned on them", "test": "tested on them"}


class AffectedModel(ImmutableModel):
    version: str
    aliases: tuple[str, ...]
    use: str


@dataclass(frozen=True)
class ErasureReport:
    page_count: int
    problems: Sequence[str]
    """Each location that may still hold the patient's data, with the cause."""
    stopped_runs: Sequence[str] = ()
    unreachable_backups: Sequence[Path] = ()
    models: Sequence[AffectedModel] | None = None
    """None if no registry was consulted."""


def complete_erasure(
    erasure: PatientErasure, store: Store, pipeline_root: Store | None = None
) -> ErasureReport:
    """Extend an erasure from the stores to everything else that the home or the cluster derived from them."""
    log = ErasureLog(erasure.page_count, list(erasure.problems))
    stopped_runs = _stop_affected_runs(store, log)
    with log.record_failure(str(get_runs_root())):
        erase_from_runs(open_store(get_runs_root()), store, log)
    if pipeline_root:
        with log.record_failure(pipeline_root.uri):
            if not pipeline_root.keys():
                log.problems.append(f"{pipeline_root.uri} has no artifacts; check the value of --runs")
            erase_from_runs(pipeline_root, store, log)

    backups = backup_index.list_backups()
    backup_log = ErasureLog(problems=log.problems)
    for backup in filter(Path.is_dir, backups):
        reapply_erasures_to_home(backup, backup_log)

    models = None
    if settings.get_tracking_server_uri() or (
        settings.get_home_directory().is_dir() and get_database_path().exists()
    ):
        with log.record_failure("the versions that used the patient could not be listed"):
            models = mark_affected_models(store, erasure.uses) if erasure.uses else []
    unreachable_backups = [backup for backup in backups if not backup.is_dir()]
    return ErasureReport(log.page_count, log.problems, stopped_runs, unreachable_backups, models)


def erase_run_output(store: Store) -> list[str]:
    """Erase what a run's tasks wrote after the patient's erasure. Return the problems."""
    log = ErasureLog()
    with store.lock(INGESTION_LOCK):
        erase_from_store(store, log)
    erase_from_runs(open_store(get_runs_root()), store, log)
    return log.problems


def mark_affected_models(store: Store, uses: Set[DataUse]) -> list[AffectedModel]:
    """Return the versions that came from these data sets and runs. Tag those that were fitted to them."""
    from otoflow.model.adaptation import BASE_RUN_TAG
    from otoflow.registry.client import open_registry, set_tag_or_alias
    from otoflow.registry.versions import list_all_versions

    models = []
    with open_registry() as client:
        versions = list_all_versions(client)
        aliases = client.get_registered_model(settings.MODEL_NAME).aliases if versions else {}
        for version in versions:
            number = str(version.version)
            names = (version.tags.get("dataset"), version.run_id, version.tags.get(BASE_RUN_TAG))
            split = find_version_split(store, uses, names)
            is_adapted = find_split(uses, version.tags.get("adaptation_datasets", "").split(",")) is not None
            if not (split or is_adapted):
                continue
            use = _USE_DESCRIPTIONS[split] if split else ""
            if is_adapted and split != "train":
                use = "adapted on them"
            if (is_adapted or split != "test") and ERASED_PATIENT_TAG not in version.tags:
                set_tag_or_alias(client.set_model_version_tag, number, ERASED_PATIENT_TAG, use)
            version_aliases = sorted(
                name for name, aliased_version in aliases.items() if str(aliased_version) == number
            )
            models.append(AffectedModel(version=number, aliases=tuple(version_aliases), use=use))
    return models


def _stop_affected_runs(store: Store, log: ErasureLog) -> list[str]:
    """Stop each local run on a data set with an erased patient. As it ends, it calls `erase_run_output`."""
    stopped_runs = []
    for run in RunDirectory.list_all():
        with log.record_failure(str(run.path)):
            if run.wait_until_finished(timeout=0) or not run.uses_erased_patient(store):
                continue
            run.request_cancellation()
            if run.wait_until_finished(CANCELLATION_TIMEOUT):
                stopped_runs.append(run.path.name)
            else:
                log.problems.append(
                    f"{run.path}: the run uses the patient and did not stop within {CANCELLATION_TIMEOUT:g} s"
                )
    return stopped_runs
