import shutil
import subprocess
from dataclasses import replace

import pytest

from otoflow.cluster.installation import Installation
from otoflow.data.synthetic import generate_site
from otoflow.promotion.promote import promote_version
from otoflow.registry.client import open_registry
from otoflow_cli.commands.cluster import create_operator_token


@pytest.fixture
def home_registry(home, sqlite_registry, sqlite_home, monkeypatch):
    """A registry in the test's own home, which may be copied or damaged. Version 1 is its champion."""
    home.mkdir()
    shutil.copy(sqlite_home / "mlflow.db", home)
    monkeypatch.setenv("OTOFLOW_HOME", str(home))
    with open_registry() as client:
        home_registry = replace(sqlite_registry, client=client)
    promote_version(home_registry.add_version())
    return home_registry


class SmallDisk:
    """A small tmpfs. It is filled by shrinking it, so no real disk is ever filled."""

    def __init__(self, path):
        self.path = path

    def set_free_space(self, free_bytes):
        """Resize the file system so that `free_bytes` are free."""
        size = shutil.disk_usage(self.path).used + free_bytes
        subprocess.run(["mount", "-o", f"remount,size={max(size, 1)}", self.path], check=True)


@pytest.fixture
def disk(find_program, tmp_path):
    path = tmp_path / "disk"
    path.mkdir()
    if subprocess.run(
        [find_program("mount"), "-t", "tmpfs", "-o", "size=256m", "otoflow-test", path]
    ).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    yield SmallDisk(path)
    subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture
def installation(find_program, tmp_path):
    find_program("minio")
    new_installation = Installation(tmp_path / "cluster")
    new_installation.write(create_operator_token)
    return new_installation


@pytest.fixture(scope="session")
def small_source(tmp_path_factory):
    """A source of six generated patients."""
    return generate_site(tmp_path_factory.mktemp("clinic") / "north", 6)
