"""Reading a zip archive in place. Nothing is extracted, so a member's name never becomes a path on disk."""

import errno
import io
import threading
import zipfile
import zlib
from pathlib import Path

from otoflow.storage.store import DirectoryStore, Store

MAX_MEMBERS = 1_000_000
MAX_BUCKET_BYTES = 2**30
"""An archive in a bucket is held in memory. One on disk can be of any size."""


class Archive:
    """A zip archive in a store. Any defect of the archive or a member raises an OSError with the reason."""

    def __init__(self, store: Store, key: str) -> None:
        self._zip = _open_zip(
            store.root / key if isinstance(store, DirectoryStore) else _download_archive(store, key)
        )
        self._open_lock = threading.Lock()
        self.members: dict[str, zipfile.ZipInfo] = {}
        self.rejected_members: list[tuple[str, str]] = []
        """The name of each member that will not be read, and the reason."""
        if len(self._zip.filelist) > MAX_MEMBERS:
            raise _create_archive_error(f"the archive is over the limit of {MAX_MEMBERS:,} files")
        for member in self._zip.filelist:
            name = member.filename.replace("\\", "/")
            path = "/".join(part for part in name.split("/") if part not in ("", "."))
            if name.endswith("/"):
                continue
            if name.startswith("/") or ".." in name.split("/"):
                self.rejected_members.append((name, "its name points outside the archive"))
            elif self.members.setdefault(path, member) is not member:
                self.rejected_members.append((name, "an earlier file in the archive has the same name"))

    def read(self, path: str, limit: int) -> bytes:
        """Return at most `limit` bytes of the member at `path`."""
        member = self.members[path]
        if member.flag_bits & 1:
            raise _create_archive_error("it is encrypted; unpack the archive first")
        # Python decompresses the other methods a whole block at a time, with no limit on the output size.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise _create_archive_error("it is not compressed with Deflate; unpack the archive first")
        if member.header_offset < 0:
            raise _create_archive_error("the archive is damaged here: its list of files points outside it")
        try:
            with self._open_lock, self._zip.open(member) as file:
                return file.read(limit)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
            raise _create_archive_error(f"the archive is damaged here: {error}") from None


def _download_archive(store: Store, key: str) -> io.BytesIO:
    data = store.read(key, MAX_BUCKET_BYTES + 1)
    if len(data) > MAX_BUCKET_BYTES:
        raise _create_archive_error(
            f"an archive in a bucket has a limit of {MAX_BUCKET_BYTES // 2**30} GiB; upload it unpacked"
        )
    return io.BytesIO(data)


def _open_zip(file: Path | io.BytesIO) -> zipfile.ZipFile:
    try:
        try:  # macOS writes names in UTF-8 without setting the flag that says so.
            return zipfile.ZipFile(file, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            return zipfile.ZipFile(file)
    except zipfile.BadZipFile, ValueError, NotImplementedError:
        raise _create_archive_error("not a zip archive, or a truncated one") from None


def _create_archive_error(reason: str) -> OSError:
    return OSError(errno.EINVAL, reason)
