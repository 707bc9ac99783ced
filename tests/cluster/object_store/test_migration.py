"""The bundled store, started on a volume that MinIO has written as in release 0.2.0."""

import io
import os
import shutil
import uuid
from types import SimpleNamespace

import pytest
from minio.versioningconfig import VersioningConfig

from otoflow.cluster.object_store.migration import StoreVolume
from otoflow.errors import OtoflowError
from tests.faults.servers import BundledStore, MinioServer


@pytest.fixture
def old_server(production_installation, find_program, find_free_port, tmp_path):
    find_program("minio")
    with MinioServer(
        tmp_path, find_free_port(), "site", production_installation / "sites/north/passwords"
    ) as server:
        yield server


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_every_bucket_is_migrated_once_and_survives_a_crash(
    old_server, bundled_store, find_free_port, tmp_path
):
    old_server.create_client("root").make_bucket("notes")
    objects = {
        ("store", "ledger/000001.json"): b"entry",
        ("images", "ø +%20#?&/ear 1.jpg"): b"image",
        ("models", "current/model.onnx"): os.urandom(6 << 20),
        ("notes", "empty"): b"",
    }
    for (bucket, key), data in objects.items():
        old_server.open_store("root", bucket).write(key, data)
    old_server.open_store("root", "notes").write("directory-marker/", b"")
    old_server.kill()
    (tmp_path / "seaweedfs").mkdir()
    (tmp_path / "seaweedfs/store_1.dat").write_bytes(b"left by an interrupted migration")

    with BundledStore(tmp_path, find_free_port(), "site", old_server.key_directory) as server:
        assert not list(tmp_path.rglob("xl.meta")), "an erasure would not reach MinIO's copy"
        store = server.open_store("site", "store")
        objects["store", "ledger/000001.json"] = b"newer entry"
        store.write("ledger/000001.json", b"newer entry")
        server.kill()
        server.start()
        stores = {bucket: server.open_store("root", bucket) for bucket, _ in objects}
        assert objects == {
            (bucket, key): store.read(key)
            for bucket, store in stores.items()
            for key in store.keys()  # noqa: SIM118
        }
    with pytest.raises(pytest.fail.Exception):  # A downgrade must not start with empty buckets.
        old_server.start()


@pytest.mark.parametrize(
    ("key", "message"),
    [("a\\b.jpg", "not listed"), ("versioned", "older versions"), ("parent", "2 objects .* missing")],
)
def test_an_object_that_would_be_lost_stops_the_migration(old_server, bundled_store, tmp_path, key, message):
    client, bucket = old_server.create_client("root"), f"a{uuid.uuid4().hex}"
    client.make_bucket(bucket)
    if key == "versioned":
        client.set_bucket_versioning(bucket, VersioningConfig("Enabled"))
    for data in (b"first", b"later"):
        client.put_object(bucket, key, io.BytesIO(data), len(data))
    if key == "parent":
        client.put_object(bucket, "parent/child", io.BytesIO(b""), 0)
        (tmp_path / f"objects/{bucket}/damaged").mkdir()
        (tmp_path / f"objects/{bucket}/damaged/xl.meta").write_bytes(b"truncated")
    old_server.kill()
    target_client = bundled_store.create_client("root")
    target = SimpleNamespace(root_client=target_client, create_bucket=target_client.make_bucket)
    volume = StoreVolume(tmp_path)
    with pytest.raises(OtoflowError, match=f"{message}.*data is unchanged"), volume.prepare_migration():
        volume.seaweedfs_directory.mkdir()
        volume.migrate_buckets(target, tmp_path)
    assert not volume.seaweedfs_directory.exists(), "an erasure in MinIO would not reach a partial copy"
    old_server.start()
    assert old_server.open_store("root", bucket).read(key) == b"later"


def test_a_volume_without_space_for_the_copy_is_refused(tmp_path):
    (tmp_path / "objects").mkdir()
    with (tmp_path / "objects/sparse").open("wb") as file:
        file.truncate(2 * shutil.disk_usage(tmp_path).free)
    with (
        pytest.raises(OtoflowError, match="GiB more free space; enlarge"),
        StoreVolume(tmp_path).prepare_migration(),
    ):
        pass
    (tmp_path / "objects/sparse").unlink()


def test_old_data_restored_beside_newer_data_replaces_nothing(tmp_path):
    for name in ("objects/store/key", "seaweedfs/in-use"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    before = read_files(tmp_path)
    with pytest.raises(OtoflowError, match="neither was changed"), StoreVolume(tmp_path).prepare_migration():
        pass
    assert read_files(tmp_path) == before
