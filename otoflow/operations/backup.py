"""A consistent copy of the home, made even while commands are running. The copy is itself a home."""

import os
import shutil
import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from otoflow import settings
from otoflow.data.provenance import get_or_create_pseudonym_key
from otoflow.errors import OtoflowError
from otoflow.ingestion.ingest import INGESTION_LOCK
from otoflow.monitoring.replica_channel import REPLICAS_PREFIX
from otoflow.operations.federation_lock import hold_federation_lock
from otoflow.operations.restoration import list_stores
from otoflow.privacy.ledger import Ledger, LedgerRefusalError
from otoflow.registry.direct_reader import get_database_path
from otoflow.storage import backup_index
from otoflow.storage.permissions import restrict_permissions
from otoflow.storage.store import DirectoryStore, create_directory_atomically, is_draft, list_files

_EXCLUDED_PATTERNS = (
    *("runs/*", "logs/*", "demo/*", "models/*", "mlflow.*", "*/locks/*"),
    *("store/features/*", "sites/*/store/features/*", "sites/*.lock"),
    f"store/{REPLICAS_PREFIX}/*",
    # A site's store has a copy of its ledger. Without the file, a restored site stops until it is recovered.
    "sites/*/ledger.db*",
)
_WATCHDOG_SCRIPT = """
import pathlib, sys
sys.stdin.read()
from otoflow.storage.store import remove_abandoned_draft
remove_abandoned_draft(pathlib.Path(sys.argv[1]), timeout=1)
"""


def create_backup(destination: Path) -> None:
    """Copy the home to a new directory, except for what can be computed again."""
    home, destination = settings.get_home_directory(), destination.resolve()
    if not home.is_dir():
        raise OtoflowError(f"there is no home at {home}; set OTOFLOW_HOME to the one to back up")
    if destination.is_relative_to(home):
        raise OtoflowError(f"{destination} is inside the home, and would be lost with it; name another path")
    with (
        _lock_home(home),
        _remove_draft_if_killed(destination),
        create_directory_atomically(destination) as draft,
    ):
        draft.chmod(0o700)
        with backup_index.record_backup(destination):
            _copy_home(home, draft)


def _copy_home(home: Path, draft: Path) -> None:
    if get_database_path().exists():  # First, since a version's files are stored before its row.
        _copy_database(get_database_path(), draft / get_database_path().name)
    keys = [key for key in list_files(home, is_excluded=is_draft) if not _is_excluded(key)]
    for key in sorted(keys, key=lambda key: key.endswith("keys/pseudonym")):  # Keys last, in case of a crash.
        (draft / key).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # A run has just deleted its checkpoint.
            shutil.copy(home / key, draft / key)
    restrict_permissions(draft)
    os.sync()


def _is_excluded(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in _EXCLUDED_PATTERNS)


@contextmanager
def _lock_home(home: Path) -> Iterator[None]:
    """Wait for local federations, ingestions and erasures to end, and block new ones."""
    with hold_federation_lock(), ExitStack() as locks:
        central_store, *site_stores = list_stores(home)
        for store in (central_store, *site_stores):
            locks.enter_context(store.lock(INGESTION_LOCK))
        if site_stores:  # Later erasures are recorded under this key, so the backup must share it.
            get_or_create_pseudonym_key(central_store)
        for path in home.glob("sites/*/ledger.db"):
            with suppress(LedgerRefusalError):
                Ledger(path, DirectoryStore(path.with_name("store"))).repair_copy()
        yield


@contextmanager
def _remove_draft_if_killed(destination: Path) -> Iterator[None]:
    """Run a watchdog process that deletes the draft when its input closes, as it does on SIGKILL."""
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _WATCHDOG_SCRIPT, destination],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _copy_database(source: Path, target: Path) -> None:
    try:
        with (
            closing(sqlite3.connect(source)) as source_connection,
            closing(sqlite3.connect(target)) as target_connection,
        ):
            source_connection.backup(target_connection)
    except sqlite3.Error as error:
        raise OtoflowError(f"the registry {source} could not be copied to {target.parent}: {error}") from None
