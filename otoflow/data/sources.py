"""A source is a directory, a zip archive or a bucket prefix that contains a clinic's images."""

import os
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from otoflow.data.archive import Archive
from otoflow.data.live_photos import LIVE_PHOTO_REASON, list_live_photo_videos
from otoflow.errors import OtoflowError
from otoflow.images.decode import SUFFIXES, is_dicom
from otoflow.images.limits import MAX_BYTES
from otoflow.serialization import ImmutableModel
from otoflow.storage.store import Store, open_store
from otoflow.storage.system_files import is_system_file

DECLARATION_FILE = "otoflow.yaml"
SYNTHETIC_MARKER = b"otoflow synthetic image"
"""A comment in each generated file, which identifies it as synthetic after it is copied."""


class RejectedFile(ImmutableModel):
    """A file that was not used, and the reason."""

    path: str
    reason: str
    patient: str | None = Field(None, exclude=True, repr=False)
    """Never serialised. It allows the path to be redacted after the patient has withdrawn."""
    ear: Literal["left", "right"] | None = Field(None, exclude=True, repr=False)
    site: str | None = Field(None, exclude=True, repr=False)
    """With `ear`, what a row without labels states. A correction that labels the file keeps both."""


class SourceDeclaration(ImmutableModel):
    """The optional settings of a source, from an `otoflow.yaml` at its root."""

    name: str | None = Field(None, min_length=1, max_length=100)
    not_assessed: tuple[str, ...] = ()
    synthetic: bool = False
    mapping: dict[str | int, str | list[str]] = Field(default_factory=dict)
    rater: str | int | None = None


class SourceFiles:
    """The files of a directory or bucket. Each zip archive in it appears as a subdirectory."""

    def __init__(self, uri: str) -> None:
        self._members: dict[str, tuple[Archive, str]] = {}
        self.rejected_paths: list[tuple[str, str]] = []
        if _is_zip(uri) and not _is_directory(uri):
            self._store, name = open_parent_store(uri)
            self.uri = f"{self._store.uri}/{name}"
            try:
                self._mount_archive(name, "")
            except OSError as error:
                raise OtoflowError(f"{uri}: {error.strerror}") from None
            paths = []
        else:
            self._store = open_store(uri)
            self.uri = self._store.uri
            paths = [path for path in self._store.keys() if not is_system_file(path)]  # noqa: SIM118
            for path in filter(_is_zip, paths):
                try:
                    self._mount_archive(path, f"{path}/")
                except OSError as error:
                    self.rejected_paths.append((path, str(error.strerror)))
        paths = [*(path for path in paths if not _is_zip(path)), *self._members]
        live_photo_videos = list_live_photo_videos(paths, self.read)
        self.rejected_paths += [(path, LIVE_PHOTO_REASON) for path in live_photo_videos]
        self.paths = sorted(set(paths).difference(live_photo_videos))

    def _mount_archive(self, key: str, prefix: str) -> None:
        archive = Archive(self._store, key)
        self.rejected_paths += [(prefix + name, reason) for name, reason in archive.rejected_members]
        for name in archive.members:
            if _is_zip(name) and not is_system_file(name):
                self.rejected_paths.append((prefix + name, "an archive inside an archive is not opened"))
            elif not is_system_file(name):
                self._members[prefix + name] = archive, name

    def read(self, path: str, limit: int = MAX_BYTES + 1) -> bytes:
        """Return at most `limit` bytes. The default is enough to detect that an image is too large."""
        if path not in self._members:
            return self._store.read(path, limit)
        archive, name = self._members[path]
        try:
            return archive.read(name, limit)
        except OSError as error:
            error.filename = f"{self.uri}/{path}"
            raise


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    files: SourceFiles
    paths: tuple[str, ...]
    declaration: SourceDeclaration

    @classmethod
    def open(cls, uri: str) -> Self:
        if "://" not in uri and not (_is_zip(uri) or (uri and _is_directory(uri))):
            raise OtoflowError(
                f"{uri}: no such folder; a source is a directory, a zip archive or s3://bucket/prefix"
            )
        files = SourceFiles(uri)
        paths = [path for path in files.paths if posixpath.basename(path) != "DICOMDIR"]
        declared = SourceDeclaration()
        # Zipping a directory nests its contents one level deeper.
        candidates = (DECLARATION_FILE, f"{paths[0].partition('/')[0]}/{DECLARATION_FILE}") if paths else ()
        for declaration_path in candidates:
            if declaration_path in paths and all(
                path.startswith(posixpath.dirname(declaration_path)) for path in paths
            ):
                paths.remove(declaration_path)
                declared = SourceDeclaration.from_yaml(
                    files.read(declaration_path), f"{files.uri}/{declaration_path}"
                )
                break
        name = _escape_invalid_utf8(strip_zip_suffix(posixpath.basename(files.uri)))
        return cls(declared.name or name, files, tuple(paths), declared)

    @cached_property
    def images(self) -> list[str]:
        """The paths of its images, of which there is at least one."""
        if images := list(filter(self._is_image, self.paths)):
            return images
        messages = [f"{self.files.uri} holds no images"]
        messages += [f"{path}: {reason}" for path, reason in self.files.rejected_paths[:1]]
        messages.append(f"looked for {', '.join(sorted(SUFFIXES))}")
        raise OtoflowError("; ".join(messages))

    def _is_image(self, path: str) -> bool:
        suffix = posixpath.splitext(path)[1].lower()
        if not suffix or suffix[1:].isdecimal():  # DICOM files are often named IM0001, or by a dotted number.
            with suppress(OSError):
                return is_dicom(self.files.read(path, 132))
        return suffix in SUFFIXES

    def get_file_uri(self, path: str) -> str:
        """Return the full URI of the file at `path`, for messages."""
        return _escape_invalid_utf8(f"{self.files.uri}/{path}")

    def create_rejection(self, path: str, reason: str, patient: str | None = None) -> RejectedFile:
        return RejectedFile(path=self.get_file_uri(path), reason=reason, patient=patient)


def open_sources(uris: Iterable[str]) -> list[Source]:
    """Return each distinct source once.

    Directories with the same name, such as north/images and south/images, are named with their parents.
    """
    sources = list({source.files.uri: source for source in map(Source.open, uris)}.values())

    def disambiguate_name(source: Source) -> Source:
        other_uris = [
            other.files.uri for other in sources if other is not source and other.name == source.name
        ]
        if source.declaration.name or not other_uris:
            return source
        components = source.files.uri.split("/")
        suffixes = ("/".join(components[-length:]) for length in range(2, len(components) + 1))
        unique = (suffix for suffix in suffixes if not any(uri.endswith(f"/{suffix}") for uri in other_uris))
        return replace(source, name=_escape_invalid_utf8(next(unique, source.files.uri)))

    return list(map(disambiguate_name, sources))


def open_parent_store(uri: str) -> tuple[Store, str]:
    """Return the directory or bucket prefix that contains the file at `uri`, and the file's name."""
    directory, name = posixpath.split(uri)
    return open_store(directory or "."), name


def strip_zip_suffix(name: str) -> str:
    return name[:-4] if _is_zip(name) else name


def _is_directory(uri: str) -> bool:
    return Path(os.path.expanduser(uri)).is_dir()  # noqa: PTH111 (Path's own raises on an unknown user)


def _is_zip(path: str) -> bool:
    return path.lower().endswith(".zip")


def _escape_invalid_utf8(name: str) -> str:
    """Return `name` with backslash escapes for the bytes that are not valid UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
