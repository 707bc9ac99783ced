"""Maintenance of the home before each command. It creates no home, and usually costs a few `stat` calls."""

import logging
import os
from pathlib import Path

from otoflow import settings
from otoflow.data.withdrawal_replicas import (
    PSEUDONYM_KEY,
    WITHDRAWALS_KEY,
    differs_from_replica,
    get_replica_path,
)
from otoflow.errors import OtoflowError, convert_to_otoflow_errors
from otoflow.storage.locations import HOME_LOCATIONS, STORE_LOCATIONS, list_store_directories
from otoflow.storage.permissions import is_private, restrict_permissions

log = logging.getLogger("otoflow_api")


def maintain_home() -> None:
    """Repair what an earlier release, a killed backup or a restore has left. A failure is only a warning."""
    for step in (_restrict_permissions, _remove_backup_drafts, _synchronize_erasures, _reapply_revocations):
        try:
            with convert_to_otoflow_errors():
                step()
        except OtoflowError as error:
            log.warning(f"Maintenance of {settings.get_home_directory()} failed: {error}")


def list_token_files(home: Path) -> list[Path]:
    return [*home.glob("tokens.json"), *_list_installation_token_files(home / "cluster")]


def _list_installation_token_files(installation: Path) -> list[Path]:
    return [*installation.glob("tokens.json"), *installation.glob("sites/*/tokens.json")]


def _restrict_permissions() -> None:
    home = settings.get_home_directory()
    stores = {Path(os.path.expanduser(settings.get_store_uri())), *list_store_directories(home)}  # noqa: PTH111
    # A symbolic link inside a store points to the store's objects. One in the home may point anywhere.
    paths = [
        (store / location.name).resolve()
        for store in stores
        if (store / PSEUDONYM_KEY).exists()
        for location in STORE_LOCATIONS
    ]
    if (home / "store" / PSEUDONYM_KEY).exists() or (home / "mlflow.db").exists():
        paths += [home / location.name for location in HOME_LOCATIONS if location.patient_data != "none"]
    for path in paths:
        if path.exists() and not is_private(path):
            restrict_permissions(path)


def _remove_backup_drafts() -> None:
    if any((settings.get_state_directory() / "backups").glob("*.unfinished")):
        from otoflow.storage.backup_index import remove_abandoned_drafts

        remove_abandoned_drafts()


def _synchronize_erasures() -> None:
    """Repeat the erasures that the home lacks, and record those that the state directory lacks."""
    home = settings.get_home_directory()
    if not any(map(differs_from_replica, list_store_directories(home))):
        return
    from otoflow.data.provenance import has_pending_erasures
    from otoflow.operations.restoration import list_stores, reapply_erasures_to_home
    from otoflow.storage.store import write_atomically

    stores = list_stores(home)
    if any(map(has_pending_erasures, stores)):
        from otoflow.ingestion.image_erasure import ErasureLog

        erasure_log = ErasureLog()
        reapply_erasures_to_home(home, erasure_log)
        if erasure_log.problems:
            raise OtoflowError(f"it still holds erased patients: {'; '.join(erasure_log.problems)}")
        log.warning(f"{home} was older than a patient's erasure, which has now been repeated.")
    for store in stores:
        # An earlier release or another machine has erased a patient.
        if store.exists(WITHDRAWALS_KEY) and differs_from_replica(store.root):
            write_atomically(
                get_replica_path(store.read(PSEUDONYM_KEY)), store.read(WITHDRAWALS_KEY), private=True
            )


def _reapply_revocations() -> None:
    paths = set(list_token_files(settings.get_home_directory()))
    if token_file := os.environ.get("OTOFLOW_TOKENS"):
        paths.add(Path(token_file))
    if installation := os.environ.get("OTOFLOW_CLUSTER"):
        paths.update(_list_installation_token_files(Path(installation)))
    if paths and (settings.get_state_directory() / "revoked-tokens").is_dir():
        from otoflow_serving.tokens import TokenFile

        for path in paths:
            TokenFile(path).remove_revoked()
