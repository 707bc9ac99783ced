"""The replica of a ledger in a site's store: a copy of each entry, and the latest head as an anchor.

Neither the ledger nor the images can thus be replaced alone, and a backup of the store includes the
ledger.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count

from otoflow.privacy.ledger_state import compute_next_head
from otoflow.serialization import VersionedDocument
from otoflow.storage.store import Store

ANCHOR_KEY = "ledger-anchor.json"
ENTRIES_PREFIX = "ledger"
REPLY_KEY = "ledger-reply"
"""The newest reply, which an interrupted run requests again."""

EntryRow = tuple[int, bytes, str]
"""An entry's position, its body, and the head after it."""


class _Anchor(VersionedDocument):
    FORMAT = "otoflow-ledger-anchor"
    VERSION = 1
    head: str


def read_anchor(store: Store) -> str | None:
    """Return the latest head recorded in `store`, or None if there is no anchor."""
    with suppress(FileNotFoundError):
        return _Anchor.from_json(store.read(ANCHOR_KEY), f"{store.uri}/{ANCHOR_KEY}").head
    return None


def has_copy(store: Store, position: int) -> bool:
    return store.exists(_get_entry_key(position))


def has_ledger(store: Store) -> bool:
    """Return whether `store` belongs to a ledger. A partly restored store must not get a new one."""
    return store.exists(ANCHOR_KEY) or has_copy(store, 0)


def write_entries(store: Store, rows: Sequence[EntryRow], reply: bytes | None) -> None:
    """Write `rows` and any `reply` to `store`, and then move the anchor to the last row."""
    if reply is not None:
        store.write(REPLY_KEY, reply)
    for position, body, head in rows:
        store.write(_get_entry_key(position), head.encode() + b"\n" + body)
    store.write(ANCHOR_KEY, _Anchor(head=rows[-1][2]).to_json())


def read_entries(store: Store) -> Iterator[bytes]:
    """Yield the entries' bodies, up to the first that is missing or breaks the hash chain."""
    expected_head = ""
    with suppress(FileNotFoundError):
        for position in count():
            stored_head, _, body = store.read(_get_entry_key(position)).partition(b"\n")
            expected_head = compute_next_head(expected_head, body)
            if stored_head != expected_head.encode():
                return
            yield body


def count_entries(store: Store) -> int:
    return sum(1 for _ in read_entries(store))


def read_reply(store: Store) -> bytes:
    """Return the newest reply, or empty bytes if `store` has none."""
    return store.read(REPLY_KEY) if store.exists(REPLY_KEY) else b""


def _get_entry_key(position: int) -> str:
    return f"{ENTRIES_PREFIX}/{position:08}"
