"""A key-value store on a directory or an S3 bucket. Each write is atomic."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout

from otoflow import settings
from otoflow.errors import OtoflowError
from otoflow.storage.permissions import create_private_directory, get_permission_mask
from otoflow.storage.system_files import is_system_file

_DRAFT_PREFIX = ".unfinished-"


class Store(Protocol):
    """Keys are paths with forward slashes."""

    uri: str

    def read(self, key: str, limit: int = -1) -> bytes:
        """Return the object, or its first `limit` bytes. Raise FileNotFoundError if it does not exist."""

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        """Replace the object atomically. Pass `durable=False` only for data that can be recomputed."""

    def exists(self, key: str) -> bool: ...

    def keys(self, directory: str = "") -> list[str]:
        """Return every key below `directory`, sorted, except system files such as `.DS_Store`."""

    def delete(self, key: str) -> None:
        """Remove the object or directory at `key`, if it exists."""

    def lock(self, name: str) -> AbstractContextManager[object]:
        """Return a context manager that holds the inter-process lock `name`, blocking until it is free."""


def open_store(uri: str | Path | None = None) -> Store:
    """Return the store at a directory or `s3://bucket/prefix`; by default, the artifact store."""
    uri = str(uri or settings.get_store_uri())
    if uri.startswith("s3://"):
        from otoflow.storage.s3 import BucketStore

        return BucketStore(uri)
    if re.match(r"\w+://", uri):  # As a relative path, it would put patient data in the working directory.
        raise OtoflowError(f"{uri} has an unsupported scheme; give a directory or s3://bucket/prefix")
    return DirectoryStore(Path(uri))


def write_atomically(path: Path, data: bytes, *, durable: bool = True, private: bool = False) -> None:
    """Replace the file at `path` with `data`.

    Args:
        durable: Flush the data to disk before the file is replaced.
        private: Give the file and any new parent directories owner-only permissions.
    """
    if private:
        create_private_directory(path.parent)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
    mode = 0o666 & (get_permission_mask(path.parent) if private else 0o777)
    draft = path.with_name(_DRAFT_PREFIX + uuid.uuid4().hex)
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:  # A full disk's error names no file.
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a draft directory that is renamed to `path` when the block ends.

    A draft that a killed process left is deleted first.
    """
    path = path.resolve()
    if path.is_mount() or path == Path.cwd():  # A rename cannot replace either.
        raise OtoflowError(f"{path} is a mount point or the working directory; name a new subdirectory")
    draft, lock_path = get_draft_paths(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock_path):
        try:
            if path.exists() and (not path.is_dir() or any(path.iterdir())):
                raise OtoflowError(f"{path} exists and is not an empty folder; name a new one")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            if path.exists():
                shutil.copymode(path, draft)
            yield draft
            draft.replace(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            lock_path.unlink(missing_ok=True)


def get_draft_paths(path: Path) -> tuple[Path, Path]:
    """Return the draft directory and the lock file that `create_directory_atomically(path)` uses."""
    return path.with_name(_DRAFT_PREFIX + path.name), path.with_name(f"{_DRAFT_PREFIX}{path.name}.lock")


def remove_abandoned_draft(path: Path, timeout: float = 0) -> bool:
    """Remove the draft of `path` that a killed writer left. Return False if it is still being written."""
    draft, lock_path = get_draft_paths(path)
    if draft.exists():
        with suppress(Timeout), FileLock(lock_path, timeout=timeout):
            if draft.exists():
                shutil.rmtree(draft)
            lock_path.unlink(missing_ok=True)
    return not draft.exists()


class DirectoryStore:
    """A store in a local directory, whose files have owner-only permissions."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.expanduser(root)).resolve()  # noqa: PTH111  Path's raises on ~nobody.
        self.uri = str(self.root)

    def read(self, key: str, limit: int = -1) -> bytes:
        with (self.root / key).open("rb") as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size))

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        write_atomically(self.root / key, data, durable=durable, private=True)

    def exists(self, key: str) -> bool:
        return (self.root / key).is_file()

    def keys(self, directory: str = "") -> list[str]:
        return sorted(list_files(self.root / directory, f"{directory.rstrip('/')}/" if directory else ""))

    def delete(self, key: str) -> None:
        path = self.root / key
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        directory = self.root / "locks"
        create_private_directory(directory)
        with FileLock(directory / name, mode=0o666 & get_permission_mask(directory)):
            yield


def list_files(
    directory: Path,
    prefix: str = "",
    is_excluded: Callable[[str], bool] = is_system_file,
    ancestors: frozenset[Path] = frozenset(),
) -> Iterator[str]:
    """Yield the keys below `directory`, following symbolic links except for cycles."""
    real_path = directory.resolve()
    if not directory.is_dir() or real_path in ancestors:
        return
    with os.scandir(directory) as listing:
        entries = [entry for entry in listing if not is_excluded(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from list_files(Path(entry), f"{prefix}{entry.name}/", is_excluded, ancestors | {real_path})
        elif entry.is_file() or entry.is_symlink():
            yield prefix + entry.name


def is_draft(name: str) -> bool:
    """Return whether `name` is that of a file or directory that is still being written."""
    return name.startswith(_DRAFT_PREFIX)
