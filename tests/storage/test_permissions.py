import errno
import os
import stat
from unittest.mock import Mock

import pytest

from otoflow.storage.store import open_store
from otoflow_api.home import maintain_home


@pytest.fixture(autouse=True)
def permissive_umask():
    previous = os.umask(0o002)
    yield
    os.umask(previous)


def get_modes(directory):
    return {stat.S_IMODE(path.stat().st_mode) for path in [directory, *directory.rglob("*")]}


def test_a_new_store_is_private(store, home):
    store.write("images/ab/abcd", b"image")
    assert get_modes(home) == {0o700, 0o600}


def test_a_volume_with_a_shared_group_keeps_the_groups_access(tmp_path):
    (tmp_path / "volume").mkdir()
    (tmp_path / "volume").chmod(0o2777)  # As Kubernetes mounts a volume with an fsGroup.
    open_store(tmp_path / "volume/store").write("images/ab/abcd", b"image")
    assert get_modes(tmp_path / "volume/store") == {0o2770, 0o660}


def test_an_existing_home_is_restricted_but_not_the_users_own_files(home, tmp_path):
    for name in ("store/keys/pseudonym", "store/images/ab/abcd", "runs/1/audit", "notes/todo.txt"):
        (home / name).parent.mkdir(parents=True)
        (home / name).touch()
    (home / "runs/link").symlink_to(home / "notes")
    maintain_home()
    (home / "runs/link").unlink()
    assert get_modes(home / "store") == get_modes(home / "runs") == {0o700, 0o600}
    assert get_modes(home / "notes") == {0o775, 0o664}


def test_maintenance_creates_nothing(tmp_path):
    maintain_home()
    assert not list(tmp_path.iterdir())


def test_a_linked_store_is_restricted_but_not_the_other_files_on_its_disk(home, tmp_path):
    for name in ("keys/pseudonym", "images/ab/abcd", "notes/todo.txt"):
        (tmp_path / "disk" / name).parent.mkdir(parents=True)
        (tmp_path / "disk" / name).touch()
    home.mkdir()
    for name in ("store", "runs"):
        (home / name).symlink_to(tmp_path / "disk")
    maintain_home()
    assert get_modes(tmp_path / "disk/images") == {0o700, 0o600}
    assert get_modes(tmp_path / "disk/notes") == {0o775, 0o664}


@pytest.mark.parametrize("error", [None, OSError(errno.EROFS, "Read-only file system")])
def test_a_home_whose_modes_cannot_change_is_not_traversed(home, monkeypatch, caplog, error):
    for name in ("keys/pseudonym", "images/ab/abcd"):
        (home / "store" / name).parent.mkdir(parents=True)
        (home / "store" / name).touch()
    chmod = Mock(side_effect=error)
    monkeypatch.setattr(os, "chmod", chmod)
    maintain_home()
    assert {call.args[0].name for call in chmod.call_args_list} == {"store", "keys", "images"}
    assert not caplog.records
