"""The copies of each store's withdrawals in the state directory, which restoring a backup does not roll back.

Every command checks them, so this module imports neither Pydantic nor NumPy.
"""

import hashlib
from pathlib import Path

from otoflow import settings

PSEUDONYM_KEY = "keys/pseudonym"
WITHDRAWALS_KEY = "withdrawals.json"


def get_replica_path(key: bytes) -> Path:
    """Return the replica's path. It derives from the pseudonym `key`, so copies of a store share it."""
    return settings.get_state_directory() / "withdrawals" / f"{hashlib.sha256(key).hexdigest()[:32]}.json"


def differs_from_replica(store_directory: Path) -> bool:
    """Return whether a store's withdrawals differ from their replica. Without a key it has neither."""
    key = _read_if_exists(store_directory / PSEUDONYM_KEY)
    if key is None:
        return False
    return _read_if_exists(store_directory / WITHDRAWALS_KEY) != _read_if_exists(get_replica_path(key))


def _read_if_exists(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None
