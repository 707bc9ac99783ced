"""Migration of the MinIO data that release 0.2.0 left on the store's volume.

The server accepts no client until it is complete. MinIO's data is deleted only after every object was read
back from SeaweedFS, and an interrupted migration starts again from the beginning.
"""

import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import file_digest
from pathlib import Path
from typing import Any, BinaryIO, cast

from minio import Minio
from minio.error import MinioException
from urllib3.exceptions import HTTPError

from otoflow.cluster.object_store.accounts import AccessKey
from otoflow.cluster.object_store.processes import LOOPBACK, reserve_ports, run_server
from otoflow.cluster.object_store.seaweedfs import SeaweedServer
from otoflow.errors import OtoflowError
from otoflow.parallel import map_in_threads
from otoflow.storage.store import write_atomically

logger = logging.getLogger(__name__)

_FREE_SPACE_FACTOR = 1.1
_UNCHANGED = "MinIO's data is unchanged, and the manifests of 0.2.0 still serve it"


class StoreVolume:
    """The directories on the store's volume."""

    def __init__(self, root: Path) -> None:
        self.seaweedfs_directory = root / "seaweedfs"
        self._minio_directory = root / "objects"
        self._migrated_directory = root / "objects.migrated"
        self._in_use_marker = self.seaweedfs_directory / "in-use"

    @contextmanager
    def prepare_migration(self) -> Iterator[None]:
        """Check that a pending migration can run. Delete any partial copy, before and after the block."""
        self._delete_partial_copy()
        if self._minio_directory.is_dir():
            self._check_volume()
        try:
            yield
        finally:
            self._delete_partial_copy()

    def _check_volume(self) -> None:
        if self._is_migrated():
            raise OtoflowError(
                f"both {self._minio_directory} (MinIO) and {self.seaweedfs_directory} have been in use, and "
                "neither was changed; move the outdated one off the volume"
            )
        used_bytes = sum(path.stat().st_size for path in self._minio_directory.rglob("*") if path.is_file())
        missing_bytes = _FREE_SPACE_FACTOR * used_bytes - shutil.disk_usage(self._minio_directory).free
        if missing_bytes > 0:
            raise OtoflowError(
                f"the migration from MinIO needs {missing_bytes / 2**30:.2f} GiB more free space; enlarge "
                f"the PersistentVolumeClaim minio. {_UNCHANGED}"
            )

    def _delete_partial_copy(self) -> None:
        """Delete what an unfinished migration has copied, which erasures in MinIO would not reach."""
        if self._minio_directory.is_dir() and not self._is_migrated() and self.seaweedfs_directory.exists():
            shutil.rmtree(self.seaweedfs_directory)

    def migrate_buckets(self, target: SeaweedServer, runtime_directory: Path) -> None:
        """Move MinIO's buckets, if there are any, to `target`, and mark the volume as SeaweedFS's."""
        if self._minio_directory.is_dir():
            with _run_minio(self._minio_directory, runtime_directory) as source:
                _check_source_objects(source, self._minio_directory)
                for bucket in source.list_buckets():
                    target.create_bucket(bucket.name)
                    _copy_bucket(source, target.root_client, bucket.name)
            os.sync()
            self._minio_directory.rename(self._migrated_directory)
        write_atomically(self._in_use_marker, b"")
        # A file at this path stops MinIO from starting with empty buckets after a downgrade.
        write_atomically(self._minio_directory, b"The buckets are in seaweedfs/.\n")
        if self._migrated_directory.exists():
            shutil.rmtree(self._migrated_directory)  # Erasures would not reach this copy.

    def _is_migrated(self) -> bool:
        return self._in_use_marker.exists() or self._migrated_directory.exists()


@contextmanager
def _run_minio(data_directory: Path, runtime_directory: Path) -> Iterator[Minio]:
    """Yield a client of a MinIO on loopback, which has a single-use root key."""
    with reserve_ports(1) as (port,):
        address = f"{LOOPBACK}:{port}"
    key = AccessKey(secrets.token_hex(10), secrets.token_hex(20))
    environment = {"MINIO_ROOT_USER": key.key_id, "MINIO_ROOT_PASSWORD": key.secret}
    environment |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off"}
    command = ["minio", "server", str(data_directory), "--quiet", "--address", address]
    with run_server(command, [f"http://{address}/minio/health/cluster"], runtime_directory, environment):
        yield key.create_client(address)


def _check_source_objects(source: Minio, data_directory: Path) -> None:
    """Raise OtoflowError if `data_directory` has an object or a version that would not be copied.

    MinIO's listing omits an object whose metadata file is damaged, or whose key extends another object's.
    """
    unlisted_names = {
        path.parent.relative_to(data_directory).as_posix().replace("__XLDIR__", "/")
        for path in data_directory.glob("[!.]*/**/xl.meta")
        if path.is_file()
    }
    for bucket in source.list_buckets():
        for version in source.list_objects(bucket.name, recursive=True, include_version=True):
            name = f"{bucket.name}/{version.object_name}"
            if version.is_latest == "false":
                raise OtoflowError(
                    f"{name} has older versions, which the migration would drop. {_UNCHANGED}; save and "
                    "remove those versions there"
                )
            if version.is_delete_marker:
                unlisted_names.discard(name)
        items = source.list_objects(bucket.name, recursive=True)
        unlisted_names -= {f"{bucket.name}/{item.object_name}" for item in items}
    if unlisted_names:
        raise OtoflowError(
            f"{len(unlisted_names)} objects in {data_directory}, such as {min(unlisted_names)!r}, are "
            f"missing from MinIO's listing, so the migration would drop them. {_UNCHANGED}; rename, "
            "restore or delete those objects"
        )


def _copy_bucket(source: Minio, target: Minio, bucket: str) -> None:
    """Copy each object, and verify the target's contents and listing."""
    sizes = _list_sizes(source, bucket)
    logger.info(f"Copying {len(sizes)} objects of the bucket {bucket} from MinIO")
    is_verified = map_in_threads(partial(_copy_object, source, target, bucket, sizes), sizes)
    failed_keys = {key for key, verified in zip(sizes, is_verified, strict=True) if not verified}
    failed_keys |= {key for key, _ in sizes.items() - _list_sizes(target, bucket).items()}
    if failed_keys:
        raise OtoflowError(
            f"{len(failed_keys)} objects of the bucket {bucket}, such as {min(failed_keys)!r}, differ or are "
            f"not listed after the copy to SeaweedFS. {_UNCHANGED}; rename those objects there"
        )


def _list_sizes(client: Minio, bucket: str) -> dict[str, Any]:
    """Return each object's size by its key, without empty directory markers."""
    return {
        str(item.object_name): item.size
        for item in client.list_objects(bucket, recursive=True)
        if item.size or not item.is_dir
    }


def _copy_object(source: Minio, target: Minio, bucket: str, sizes: dict[str, Any], key: str) -> bool:
    """Copy one object. Return whether both servers then return the same bytes."""
    try:
        with source.get_object(bucket, key) as response:
            content_type = response.headers["Content-Type"]
            target.put_object(bucket, key, cast("BinaryIO", response), sizes[key], content_type)
        return _compute_digest(source, bucket, key) == _compute_digest(target, bucket, key)
    except (MinioException, HTTPError, ValueError) as error:
        raise OtoflowError(f"copying {bucket}/{key} to SeaweedFS failed ({error}). {_UNCHANGED}") from None


def _compute_digest(client: Minio, bucket: str, key: str) -> bytes:
    with client.get_object(bucket, key) as response:
        return file_digest(response, "sha256").digest()
