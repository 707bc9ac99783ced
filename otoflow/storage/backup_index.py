"""The paths of the backups that this user has made, kept in the state directory.

`forget` and `token revoke` also change the reachable ones, and any command removes a killed backup's draft.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from otoflow import settings
from otoflow.storage.store import get_draft_paths, remove_abandoned_draft, write_atomically
from otoflow.storage.system_files import is_system_file


@contextmanager
def record_backup(path: Path) -> Iterator[None]:
    """Record a backup whose draft the block writes. If the process is killed, it stays marked unfinished."""
    entry = _get_entry_path(path)
    marker = entry.with_suffix(".unfinished")
    write_atomically(marker, os.fsencode(path), private=True)
    try:
        yield
        write_atomically(entry, os.fsencode(path), private=True)
    finally:
        marker.unlink(missing_ok=True)


def list_backups() -> list[Path]:
    """Return the backups, except those that were deleted. One on an unmounted disk is included."""
    paths = [path for entry, path in _read_entries() if not entry.suffix]
    return sorted(path for path in paths if not _is_deleted(path))


def remove_abandoned_drafts() -> None:
    """Remove the drafts of killed backups. A finished backup's disk is not accessed, since it may hang."""
    for entry, path in _read_entries():
        if entry.suffix and path.parent.is_dir() and remove_abandoned_draft(path):
            entry.unlink(missing_ok=True)


def _read_entries() -> Iterator[tuple[Path, Path]]:
    for entry in (settings.get_state_directory() / "backups").glob("*"):
        with suppress(FileNotFoundError):  # A concurrent backup has finished.
            if not is_system_file(entry.name):
                yield entry, Path(os.fsdecode(entry.read_bytes()))


def _is_deleted(path: Path) -> bool:
    """Return whether the backup was deleted, as opposed to being on an unmounted disk.

    The mount point of an unmounted disk is missing or empty, whereas a deleted backup leaves siblings.
    """
    return not (get_draft_paths(path)[0].exists() or path.exists()) and any(path.parent.glob("*"))


def _get_entry_path(path: Path) -> Path:
    return settings.get_state_directory() / "backups" / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
