import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from otoflow.errors import OtoflowError
from otoflow.storage.store import create_directory_atomically, open_store


@pytest.fixture(params=["directory", "bucket", "seaweedfs_bucket"])
def any_store(request, tmp_path):
    if request.param == "directory":
        return open_store(tmp_path / "s")
    return open_store(request.getfixturevalue(request.param) + "/p")


def test_objects_are_written_listed_read_and_deleted(any_store):
    for key in ("a/ø r/1", "a/2", "ab/3"):
        any_store.write(key, key.encode())
    assert any_store.keys("a") == ["a/2", "a/ø r/1"]
    assert (any_store.read("ab/3"), any_store.read("ab/3", 2)) == (b"ab/3", b"ab")
    any_store.delete("a")
    assert any_store.keys() == ["ab/3"]
    assert any_store.exists("ab/3")
    assert not any_store.exists("a/2")
    with pytest.raises(FileNotFoundError):
        any_store.read("a/2")


def test_system_files_are_not_listed_but_are_deleted_with_their_directory(any_store):
    for key in ("a/1", "a/.DS_Store", "a/._1", "a/Thumbs.db", "a/@eaDir/1"):
        any_store.write(key, b"")
    assert any_store.keys("a") == any_store.keys() == ["a/1"]
    any_store.delete("a")
    assert not any_store.exists("a/.DS_Store")


def test_a_lock_has_one_holder_at_a_time(any_store):
    any_store.write("count", b"0")

    def increment_count(_):
        with any_store.lock("count"):
            any_store.write("count", b"%d" % (int(any_store.read("count")) + 1))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(increment_count, range(6)))
    assert any_store.read("count") == b"6"


def test_a_write_that_fails_leaves_the_old_object(store, monkeypatch):
    store.write("key", b"old")

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        store.write("key", b"new")
    assert [file.read_bytes() for file in store.root.iterdir()] == [b"old"]


def test_symbolic_links_are_followed_except_for_cycles(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/ear.jpg").touch()
    (tmp_path / "source/normal").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "source")
    assert open_store(tmp_path / "source").keys() == ["normal/ear.jpg"]


def test_bucket_errors_name_the_cause(any_bucket, monkeypatch):
    with pytest.raises(OtoflowError, match="NoSuchBucket"):
        open_store("s3://no-such-bucket").keys()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the password")
    with pytest.raises(OtoflowError, match="check the bucket's name and your access keys"):
        open_store(any_bucket).keys()
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with pytest.raises(OtoflowError, match="set AWS_ENDPOINT_URL"):
        open_store(any_bucket)


@pytest.mark.parametrize("uri", ["minio://bucket/prefix", "gs://bucket"])
def test_an_unsupported_scheme_is_not_opened_as_a_directory(uri):
    with pytest.raises(OtoflowError, match=r"unsupported scheme.*s3://bucket/prefix"):
        open_store(uri)


def test_an_empty_directory_keeps_its_permissions_when_it_is_replaced(tmp_path):
    private = tmp_path / "private"
    private.mkdir(0o700)
    with create_directory_atomically(private) as draft:
        (draft / "file").touch()
    assert (os.listdir(private), private.stat().st_mode & 0o777) == (["file"], 0o700)  # noqa: PTH208


@pytest.mark.parametrize("path", [".", "/"])
def test_a_directory_that_cannot_be_replaced_is_refused_before_any_work(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        pytest.raises(OtoflowError, match="name a new subdirectory"),
        create_directory_atomically(Path(path)),
    ):
        pytest.fail("the work began")
