"""The two ways to recover a lost ledger. Both rebuild it from the copy in the site's store."""

from contextlib import suppress
from pathlib import Path

from otoflow.errors import OtoflowError
from otoflow.privacy import ledger_replica
from otoflow.privacy.external_replicas import ReplicaDirectory
from otoflow.privacy.ledger import Ledger
from otoflow.privacy.ledger_file import create_ledger_lock, rebuild_ledger
from otoflow.privacy.ledger_state import (
    LedgerRefusalError,
    create_entry,
    create_genesis_entry,
    replay_entries,
)
from otoflow.storage.store import Store

_WRITE_OFF_REMEDY = "give up the present patients' budget with `otoflow site recover write-off`"


def resume_ledger(
    path: Path, store: Store, head: str | None = None, replicas: ReplicaDirectory | None = None
) -> None:
    """Restore the ledger at `path` from the copy in `store`, if an independent record shows it complete.

    That record is the replica if `replicas` is given, and otherwise `head`, the last head that the
    coordinator saw.
    """
    if is_intact(path, store, head, replicas):
        return
    with create_ledger_lock(path):
        entries, replica_head = _read_entries(store, replicas)
        state = replay_entries(entries, store.uri)
        heads_by_source = {
            "its own anchor": ledger_replica.read_anchor(store),
            "the coordinator": head,
            "its replica": replica_head,
        }
        conflicting_sources = [
            source
            for source, known_head in heads_by_source.items()
            if known_head and not state.accounts_for(known_head)
        ]
        if conflicting_sources or not entries:
            problem = (
                f"lacks entries that {conflicting_sources[0]} has seen"
                if conflicting_sources
                else "is missing"
            )
            raise OtoflowError(
                f"the copy of the ledger in {store.uri} {problem}, so nothing was changed; restore a later "
                f"backup, or {_WRITE_OFF_REMEDY}"
            )
        if replicas and not replica_head:
            raise OtoflowError(
                f"{replicas.path} has no replica of this ledger, so runs may be missing from the copy in "
                f"{store.uri} and nothing was changed; {_WRITE_OFF_REMEDY}"
            )
        if not (replicas or head):
            raise OtoflowError(
                f"runs may be missing from the copy of the ledger in {store.uri}, so nothing was changed; "
                f"give the head that the coordinator remembers with --head, or {_WRITE_OFF_REMEDY}"
            )
        rebuild_ledger(path, entries, ledger_replica.read_reply(store))


def write_off_ledger(
    path: Path, store: Store, limit: float, head: str | None = None, replicas: ReplicaDirectory | None = None
) -> None:
    """Rebuild the ledger with every patient so far charged up to `limit`, which no lost run exceeded.

    Patients may have enrolled since the copy was made, so the next enrolment is charged too. Earlier
    runs are invalidated, since a step that was released in the lost entries would be released again
    with new noise.
    """
    is_intact(path, store, None, replicas)
    with create_ledger_lock(path):
        entries, replica_head = _read_entries(store, replicas)
        heads = list(filter(None, (ledger_replica.read_anchor(store), head, replica_head)))
        entries = entries or [create_genesis_entry()]
        rebuild_ledger(path, [*entries, create_entry(kind="loss", heads=heads, limit=limit)])
    Ledger(path, store, replicas)


def is_intact(
    path: Path, store: Store, head: str | None = None, replicas: ReplicaDirectory | None = None
) -> bool:
    """Return whether the ledger opens and includes `head`. If it opens, the store's copy is repaired."""
    if path.exists():
        with suppress(LedgerRefusalError):
            ledger = Ledger(path, store, replicas)
            ledger.repair_copy()
            ledger.require_head(head or ledger.get_head())
            return True
    return False


def _read_entries(store: Store, replicas: ReplicaDirectory | None) -> tuple[list[bytes], str | None]:
    """Return the store's copy followed by the replica's newer entries, and the replica's head."""
    entries = list(ledger_replica.read_entries(store))
    if not (entries and replicas):
        return entries, None
    replica = replicas.find_replica(replay_entries(entries, store.uri))
    return entries + replica.newer_entries, replica.head
