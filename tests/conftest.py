"""Fixtures for every suite. Expensive ones are created once per session; treat them as read-only."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import otoflow  # noqa: F401  Turns dependencies' telemetry off before any is imported.

pytest_plugins = [
    "tests.plugins.kube_apiserver",
    "tests.plugins.labelled_sources",
    "tests.plugins.s3_servers",
    "tests.plugins.store_locations",
]

settings.register_profile("otoflow", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("otoflow")

# Tests connect only to servers that they start, regardless of the developer's environment.
for name in list(os.environ):
    if name.startswith(("MLFLOW_TRACKING_", "MLFLOW_REGISTRY_", "MLFLOW_S3_")) or name in {
        "AWS_ACCESS_KEY_ID",
        "AWS_ENDPOINT_URL",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "KUBERNETES_SERVICE_HOST",
        "OTOFLOW_IMAGE",
        "OTOFLOW_STORE",
        "OTOFLOW_TOKENS",
    }:
        del os.environ[name]
os.environ["KUBECONFIG"] = os.devnull


@pytest.fixture(scope="session", autouse=True)
def session_state_directory(tmp_path_factory):
    """Session fixtures must not use the developer's own records."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="module", autouse=True)
def module_state_directory(tmp_path_factory):
    """A module's fixtures must not inherit the privacy charges of another module's, or write over them."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def restored_print(monkeypatch):
    """`kfp.local` replaces `print` while a task runs, and concurrent tasks restore the wrong one."""
    monkeypatch.setattr("builtins.print", print)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has an empty home and state directory of its own."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("OTOFLOW_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def store(home):
    from otoflow.storage.store import open_store

    return open_store()


@pytest.fixture(scope="session")
def assets():
    if not os.environ.get("OTOFLOW_TEST_ASSETS"):
        pytest.skip("OTOFLOW_TEST_ASSETS does not name the directory of real images and sample files")
    return Path(os.environ["OTOFLOW_TEST_ASSETS"])


@pytest.fixture(scope="session")
def find_program():
    """`find_program("minio")` returns the executable's path, or skips the test."""
    return lambda name: shutil.which(name) or pytest.skip(f"{name} is not on PATH")


@pytest.fixture(scope="session")
def find_free_port():
    def find_port():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return probe.getsockname()[1]

    return find_port


@pytest.fixture(scope="session")
def run_server_process():
    """`with run_server_process(command, url):` runs a server, and first waits until `url` responds."""

    @contextmanager
    def run_process(command, url, **options):
        process = subprocess.Popen(list(map(str, command)), **options)
        try:
            deadline = time.monotonic() + 180
            while not _is_responding(url):
                assert process.poll() is None, f"{command[0]} exited"
                assert time.monotonic() < deadline, f"{url} did not respond within 180 s"
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()
            process.wait(60)

    return run_process


def _is_responding(url):
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


@pytest.fixture(scope="session")
def cli():
    """`cli("ingest", directory)` runs the real command; `status` is the expected exit status."""

    def run_command(*arguments, status=0, **environment):
        process = subprocess.run(
            [sys.executable, "-m", "otoflow_cli", *map(str, arguments)],
            env=os.environ | {name: str(value) for name, value in environment.items()},
            capture_output=True,
            text=True,
        )
        assert process.returncode == status, process.stdout + process.stderr
        assert "Traceback" not in process.stderr
        return process

    return run_command


@pytest.fixture(scope="session")
def minio_server(find_program, find_free_port, run_server_process, tmp_path_factory):
    """The environment variables that connect to a real MinIO as its root user."""
    address = f"127.0.0.1:{find_free_port()}"
    user, password = "otoflow", uuid.uuid4().hex
    command = [
        find_program("minio"),
        "server",
        tmp_path_factory.mktemp("minio"),
        "--quiet",
        "--address",
        address,
    ]
    command += ["--certs-dir", tmp_path_factory.mktemp("certs")]
    environment = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password}
    environment |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off"}
    with run_server_process(command, f"http://{address}/minio/health/cluster", env=os.environ | environment):
        yield {
            "AWS_ENDPOINT_URL": f"http://{address}",
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": password,
        }


@pytest.fixture
def bucket(minio_server, monkeypatch):
    """The `s3://` address of a new, empty bucket."""
    from minio import Minio

    for name, value in minio_server.items():
        monkeypatch.setenv(name, value)
    address, user, password = minio_server.values()
    name = uuid.uuid4().hex
    client = Minio(address.removeprefix("http://"), access_key=user, secret_key=password, secure=False)
    client.make_bucket(name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    """Two generated sources, each with a labels.csv that has patient ids."""
    from otoflow.data.synthetic import CAMERAS, generate_site

    root = tmp_path_factory.mktemp("sites")
    return {
        name: generate_site(root / name, 60, CAMERAS[name], seed)
        for seed, name in enumerate(["north", "south"])
    }


@pytest.fixture(scope="session")
def pipeline_home(cli, sites, tmp_path_factory, worker_id):
    """A home in which `otoflow run` has registered version 1 from `sites`. Test processes share it."""
    worker_directory = tmp_path_factory.getbasetemp()
    directory = (worker_directory if worker_id == "master" else worker_directory.parent) / "pipeline-home"
    with FileLock(directory.with_suffix(".lock")):
        if not directory.with_suffix(".done").exists():
            cli("run", *sites.values(), OTOFLOW_HOME=directory)
            directory.with_suffix(".done").touch()
    return directory


@pytest.fixture(scope="session")
def model(request):
    """The default recipe's model directory for `sites`. OTOFLOW_TEST_MODEL can name an existing one."""
    from otoflow.model.directory import ModelDirectory

    if model_path := os.environ.get("OTOFLOW_TEST_MODEL"):
        return ModelDirectory.open(Path(model_path))
    return ModelDirectory.open(
        next(request.getfixturevalue("pipeline_home").glob("mlartifacts/**/data/model"))
    )


@pytest.fixture(scope="session")
def jpeg():
    """A generated image of a perforated eardrum that no model was trained on."""
    from otoflow.data.synthetic import render_ear_image

    return render_ear_image(["tympanic_perforation"], ear=7)
