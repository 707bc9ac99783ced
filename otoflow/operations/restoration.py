"""Repeating, in a backup or a restored store, the erasures that happened after the backup was made."""

from pathlib import Path
from typing import TYPE_CHECKING

from otoflow.data.provenance import Withdrawals, has_pending_erasures
from otoflow.storage.locations import list_store_directories
from otoflow.storage.store import DirectoryStore, Store

if TYPE_CHECKING:
    from otoflow.ingestion.image_erasure import ErasureLog


def list_stores(home: Path) -> list[DirectoryStore]:
    """Return the central store of `home`, followed by the store of each local site."""
    return [DirectoryStore(path) for path in list_store_directories(home)]


def reapply_erasures(store: Store, log: ErasureLog, endpoint_store: Store | None = None) -> None:
    """Erase every blocklisted patient. A store without withdrawals is not touched."""
    from otoflow.ingestion.image_erasure import apply_withdrawals
    from otoflow.ingestion.ingest import INGESTION_LOCK

    with log.record_failure(store.uri):
        if Withdrawals.read(store) != Withdrawals():
            with store.lock(INGESTION_LOCK):
                apply_withdrawals(store, log, endpoint_store)


def reapply_erasures_to_home(home: Path, log: ErasureLog) -> None:
    """Reapply the pending erasures of a home or a backup."""
    from otoflow.ingestion.image_erasure import erase_from_runs

    stores = list_stores(home)
    with log.record_failure(str(home)):
        for store in filter(has_pending_erasures, stores):
            if store is stores[0]:  # A copy made with `cp` includes the runs.
                erase_from_runs(DirectoryStore(home / "runs"), store, log)
            else:
                store.root.with_name("set-aside.txt").unlink(missing_ok=True)
            reapply_erasures(store, log, stores[0])
