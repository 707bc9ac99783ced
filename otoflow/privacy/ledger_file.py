"""The SQLite file of a ledger's entries and replies, verified against its copies in every transaction."""

import json
import shutil
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from filelock import FileLock

from otoflow.errors import OtoflowError
from otoflow.privacy import ledger_replica
from otoflow.privacy.external_replicas import Replica, ReplicaDirectory
from otoflow.privacy.ledger_state import (
    LedgerRefusalError,
    LedgerState,
    compute_next_head,
    create_entry,
    create_genesis_entry,
)
from otoflow.serialization import compute_sha256
from otoflow.storage.store import Store

# A run's oldest replies are deleted beyond this size. Its newest, which a retry requests, is always retained.
MAX_RETAINED_REPLY_BYTES = 64 << 20


@dataclass(frozen=True)
class Transaction:
    """An open SQLite transaction, and the ledger state that includes its uncommitted entries."""

    database: sqlite3.Connection
    state: LedgerState

    def append_entry(self, **entry: object) -> None:
        self.insert_entry(create_entry(**entry))

    def insert_entry(self, body: bytes) -> None:
        self.state.add_entry(body, "the ledger")
        row = (len(self.state.heads) - 1, body, self.state.head)
        self.database.execute("INSERT INTO entries VALUES (?, ?, ?)", row)

    def read_reply(self, run: str, step: str) -> bytes | None:
        query = "SELECT (SELECT reply FROM replies WHERE run = ? AND step = ?)"
        return self.database.execute(query, (run, step)).fetchone()[0]

    def write_reply(self, run: str, step: str, reply: bytes) -> None:
        """Store `reply`, and delete the run's oldest replies beyond `MAX_RETAINED_REPLY_BYTES`."""
        newest_row_id = self.database.execute(
            "INSERT INTO replies VALUES (?, ?, ?)", (run, step, reply)
        ).lastrowid
        self.database.execute(
            """DELETE FROM replies WHERE rowid != ? AND rowid IN (SELECT id FROM (
                   SELECT rowid AS id, sum(length(reply)) OVER (ORDER BY rowid DESC) AS size
                   FROM replies WHERE run = ?) WHERE size > ?)""",
            (newest_row_id, run, MAX_RETAINED_REPLY_BYTES),
        )

    def copy_entries(self, store: Store, head: str | None, *, with_reply: bool) -> None:
        """Write the entries after `head` to `store`, or all of them if `store` lacks that entry."""
        position = self.state.heads.get(head or "", -1)
        last_copied_position = position if ledger_replica.has_copy(store, position) else -1
        query = "SELECT position, body, head FROM entries WHERE position > ? ORDER BY position"
        rows = self.database.execute(query, (last_copied_position,)).fetchall()
        if not rows:
            return
        reply = None
        if with_reply and any(json.loads(body).get("kind") == "release" for _, body, _ in rows):
            reply_query = "SELECT (SELECT reply FROM replies ORDER BY rowid DESC)"
            reply = self.database.execute(reply_query).fetchone()[0]
        ledger_replica.write_entries(store, rows, reply)


def create_ledger_lock(path: Path) -> FileLock:
    """Return the inter-process lock for the ledger at `path`, creating its directory if necessary."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{path}.lock")


def rebuild_ledger(path: Path, entries: Sequence[bytes], reply: bytes = b"") -> None:
    """Replace the ledger at `path` with one of `entries`. The caller must hold the ledger's lock.

    Any existing file is backed up in the same directory. `reply` is stored for the step whose entry has
    its digest.
    """
    temporary_path = path.with_name(f".unfinished-{path.name}")
    reply_digest = compute_sha256(reply)
    temporary_path.unlink(missing_ok=True)
    with _connect_database(temporary_path) as database:
        transaction = Transaction(database, LedgerState())
        for body in entries:
            transaction.insert_entry(body)
            entry = json.loads(body)
            if entry.get("reply") == reply_digest:
                transaction.write_reply(entry["run"], entry["step"], reply)
        database.commit()
    if path.exists():
        shutil.copy(path, f"{path}.replaced-{time.time_ns()}")
    Path(f"{path}-journal").unlink(missing_ok=True)  # SQLite would roll it back into the new file.
    temporary_path.replace(path)


@contextmanager
def _connect_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield a connection in a write transaction, which is rolled back unless the block commits it."""
    if not path.exists():
        path.touch(mode=0o600)
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        # EXTRA also syncs the directory, without which a power failure can undo a commit.
        database.executescript(
            """PRAGMA synchronous = EXTRA; BEGIN IMMEDIATE;
            CREATE TABLE IF NOT EXISTS entries (position INTEGER PRIMARY KEY, body, head);
            CREATE TABLE IF NOT EXISTS replies (run, step, reply, UNIQUE (run, step));"""
        )
        yield database


class LedgerFile:
    """The file `path`, which belongs to the images in `store`. It is created only when both are new."""

    def __init__(self, path: Path, store: Store, replicas: ReplicaDirectory | None) -> None:
        self._path = path
        self._store = store
        self._replicas = replicas
        self._state = LedgerState()
        self._lock = create_ledger_lock(path)

    @contextmanager
    def begin_transaction(self, *, inherit: bool = False) -> Iterator[Transaction]:
        """Open one exclusive transaction on the verified ledger. All copies have it when the block ends.

        With `inherit`, other ledgers' charges for the store's images are appended first, and no other
        ledger with the same replica directory can reserve until the block ends.
        """
        with self._lock, ExitStack() as locks:
            if self._replicas and inherit:
                locks.enter_context(self._replicas.lock_all())
            anchor = ledger_replica.read_anchor(self._store)
            is_first_read = not self._state.heads
            if not self._path.exists() and (self._state.heads or ledger_replica.has_ledger(self._store)):
                raise self.create_loss_error("is missing")
            committed_head = self._state.head
            try:
                with _connect_database(self._path) as database:
                    transaction = Transaction(database, self._state)
                    self._read_new_entries(database)
                    committed_head = self._state.head
                    if not self._state.heads:
                        transaction.insert_entry(create_genesis_entry())
                    replica = self._append_replica_entries(transaction, locks, is_first_read)
                    if anchor and not self._state.accounts_for(anchor):
                        raise self.create_loss_error(
                            "is older than the site's images, or belongs to other images"
                        )
                    if inherit:
                        self._inherit_charges(transaction)
                    yield transaction
                    database.commit()
                    committed_head = self._state.head
                    if is_first_read or committed_head != anchor:
                        transaction.copy_entries(self._store, anchor, with_reply=True)
                    if replica and committed_head != replica.head:
                        transaction.copy_entries(replica.store, replica.head, with_reply=False)
            except sqlite3.OperationalError as error:
                raise OtoflowError(f"cannot use the privacy ledger {self._path}: {error}") from error
            except sqlite3.DatabaseError as error:
                raise self.create_loss_error(f"is damaged ({error})") from error
            finally:
                if self._state.head != committed_head:
                    self._state = LedgerState()

    def repair_copy(self) -> None:
        """Verify the store's whole copy, and rewrite it if any entry is damaged."""
        with self.begin_transaction() as transaction:
            if ledger_replica.count_entries(self._store) < len(transaction.state.heads):
                transaction.copy_entries(self._store, None, with_reply=True)

    def create_loss_error(self, problem: str) -> LedgerRefusalError:
        """Return a "ledger_lost" refusal. `problem` completes "the privacy ledger ..."."""
        return LedgerRefusalError(
            "ledger_lost",
            f"the privacy ledger {self._path} {problem}, so what was spent is unknown and this site will "
            "release nothing; put the latest ledger back, or see `otoflow site recover --help`",
        )

    def _append_replica_entries(
        self, transaction: Transaction, locks: ExitStack, verify: bool
    ) -> Replica | None:
        """Append what other copies of this ledger have written. `verify` rewrites a damaged replica."""
        if self._replicas is None:
            return None
        state = transaction.state
        locks.enter_context(self._replicas.lock_ledger(state))
        replica = self._replicas.find_replica(state)
        for body in replica.newer_entries:
            transaction.insert_entry(body)
        if replica.head and not state.accounts_for(replica.head):
            raise self.create_loss_error(f"is older than its damaged replica {replica.store.uri}")
        if state.requires_replica and not (
            replica.head or replica.is_new_fork or state.pending_write_off_cost
        ):
            raise LedgerRefusalError(
                "ledger_lost",
                f"the privacy ledger {self._path} has no replica in {self._replicas.path}, so another copy "
                "of it may have spent more and this site will release nothing; move that directory here "
                "from the machine or account that last ran the site, or see `otoflow site recover --help`",
            )
        if replica.is_new_fork:  # The other fork may have released any step of the runs that both contain.
            transaction.append_entry(kind="loss", heads=[], limit=0)
        if verify and ledger_replica.count_entries(replica.store) <= state.heads.get(replica.head or "", -1):
            return replace(replica, head=None)
        return replica

    def _inherit_charges(self, transaction: Transaction) -> None:
        if self._replicas:
            images = (key.rpartition("/")[2] for key in self._store.keys("images"))
            charges = self._replicas.find_inherited_charges(transaction.state, images)
            if charges:
                serialized_charges = {charge_id: asdict(charge) for charge_id, charge in charges.items()}
                transaction.append_entry(kind="inherit", charges=serialized_charges)

    def _read_new_entries(self, database: sqlite3.Connection) -> None:
        """Verify and add the entries written since this object last read the file."""
        state = self._state
        rows = database.execute(
            "SELECT body, head FROM entries WHERE position >= ? ORDER BY position", (len(state.heads) - 1,)
        )
        if state.heads and next(rows, (None, None))[1] != state.head:
            raise self.create_loss_error("was replaced while the site was running")
        for body, head in rows:
            if not isinstance(body, bytes) or compute_next_head(state.head, body) != head:
                raise self.create_loss_error(f"was altered at entry {len(state.heads)}")
            state.add_entry(body, str(self._path))
