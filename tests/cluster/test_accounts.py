"""The accounts that pods create at startup, in real S3 servers and a real MLflow."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from otoflow.cluster.fetch import fetch_model
from otoflow.cluster.kustomize import MANIFESTS_DIRECTORY
from otoflow.cluster.object_store.accounts import read_access_key
from otoflow.errors import OtoflowError
from otoflow.storage.store import open_store
from tests.faults.servers import BundledStore, MinioServer


@pytest.fixture(scope="module")
def s3_servers(production_installation, bundled_store, find_program, find_free_port, tmp_path_factory):
    """The platform's store, each site's, and an external one with the platform's accounts."""
    find_program("minio")
    configurations = {
        "north": (BundledStore, "site", "sites/north/passwords"),
        "south": (BundledStore, "site", "sites/south/passwords"),
        "external": (MinioServer, "platform", "passwords/minio"),
    }
    servers = {
        name: server_class(
            tmp_path_factory.mktemp(name), find_free_port(), role, production_installation / keys
        )
        for name, (server_class, role, keys) in configurations.items()
    }
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            list(pool.map(stack.enter_context, servers.values()))
        yield servers | {"platform": bundled_store}


@pytest.fixture
def open_store_as(s3_servers, monkeypatch):
    def open_as_user(owner, user, server, location):
        variables = s3_servers[owner].get_credentials(user) | {"AWS_ENDPOINT_URL": s3_servers[server].url}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return open_store(f"s3://{location}")

    return open_as_user


@pytest.fixture
def get_permissions(open_store_as):
    """`get_permissions(owner, user, server, location)` returns a subset of "rlw": read, list, write."""

    def probe_permissions(owner, user, server, location):
        bucket, _, prefix = f"{location}/probe".partition("/")
        open_store_as(server, "root", server, bucket).write(f"{prefix}/object", b"there")
        store = open_store_as(owner, user, server, f"{bucket}/{prefix}")
        allowed = ""
        actions = {"r": lambda: store.read("object"), "l": store.keys, "w": lambda: store.write("new", b"")}
        for letter, action in actions.items():
            try:
                action()
                allowed += letter
            except OtoflowError as error:
                assert any(code in str(error) for code in ("AccessDenied", "AccessKeyId", "Signature"))
        return allowed

    return probe_permissions


@pytest.mark.parametrize("bucket", ["images", "store"])
def test_a_site_is_refused_the_buckets_of_another_site_and_of_the_platform(get_permissions, bucket):
    assert "r" in get_permissions("north", "site", "north", bucket)
    for user in ("site", "upload", "root"):
        assert (
            get_permissions("north", user, "south", bucket)
            == get_permissions("north", user, "platform", bucket)
            == ""
        )
    assert get_permissions("platform", "pipeline", "north", bucket) == ""


@pytest.mark.parametrize(
    ("server", "user", "expected"),
    [
        ("north", "site", {"images": "rl", "store": "rlw", "models": "", "feedback": "rlw"}),
        ("north", "upload", {"images": "rlw", "store": "", "models": "rlw"}),
        ("north", "predictor", {"images": "", "store": "", "models": "rl", "feedback": "rlw"}),
        ("platform", "upload", {"images": "rlw", "store": "", "otoflow-models": ""}),
        ("platform", "pipeline", {"images": "rl", "store": "rlw", "otoflow-models": ""}),
        ("platform", "mlflow", {"images": "", "store": "", "otoflow-models": "rlw"}),
        (
            "platform",
            "predictor",
            {"images": "", "store/images": "", "store/feedback": "rlw", "otoflow-models": "rl"},
        ),
    ],
)
def test_a_user_has_only_the_permissions_of_its_role(get_permissions, server, user, expected):
    for name in ("platform", "external") if server == "platform" else (server,):
        assert {location: get_permissions(name, user, name, location) for location in expected} == expected


@pytest.mark.parametrize("server", ["platform", "external"])
def test_the_predictor_can_use_every_operation_under_its_prefixes_only(
    open_store_as, get_permissions, server
):
    store = open_store_as(server, "predictor", server, "store")
    assert not store.exists("feedback/answers/none.json")
    assert store.keys("monitoring/runs") == []
    store.delete("monitoring/baselines/none.json")
    store.write("monitoring/multipart", bytes(6 << 20))
    with pytest.raises(OtoflowError, match="AccessDenied"):
        store.keys()
    assert get_permissions(server, "predictor", server, "store/feedback-old") == ""


def test_a_known_key_id_with_a_wrong_secret_cannot_write(open_store_as, monkeypatch):
    open_store_as("north", "upload", "north", "images")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(OtoflowError, match="SignatureDoesNotMatch"):
        open_store("s3://images").write("ear.jpg", b"")


def test_a_password_saved_with_a_line_break_is_refused_by_name(production_installation, tmp_path):
    edited = shutil.copytree(production_installation / "sites/north/passwords", tmp_path / "passwords")
    (edited / "upload").write_text("from-an-editor\n")
    with pytest.raises(OtoflowError, match=r"upload .* line break"):
        read_access_key(edited, "upload")


def test_a_model_is_downloaded_and_verified(open_store_as, model, tmp_path):
    uploads = open_store_as("north", "upload", "north", "models/current")
    open_store_as("north", "predictor", "north", "models")
    with pytest.raises(OtoflowError, match="holds no model"):
        fetch_model("s3://models/current", tmp_path)
    for file in model.path.iterdir():
        uploads.write(file.name, file.read_bytes())
    assert fetch_model("s3://models/current", tmp_path).spec == model.spec
    uploads.write("model.onnx", b"cut short")
    with pytest.raises(OtoflowError, match="damaged"):
        fetch_model("s3://models/current", tmp_path)


def test_only_named_accounts_can_change_the_registry(
    production_installation, pod_templates, run_server_process, find_free_port, tmp_path
):
    passwords, port = production_installation / "passwords/mlflow", find_free_port()
    url, database = f"http://127.0.0.1:{port}", "postgresql+psycopg2://mlflow@postgres/mlflow"
    sqlite_uri = f"sqlite:///{tmp_path}/mlflow.db"
    (tmp_path / "auth.ini").write_text(
        (MANIFESTS_DIRECTORY / "platform/auth.ini").read_text().replace(database, sqlite_uri)
    )
    server = next(
        container
        for container in pod_templates["otoflow/mlflow"]["spec"]["containers"]
        if container["name"] == "mlflow"
    )
    command = [
        sys.executable,
        "-m",
        *server["command"],
        *server["args"],
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    command += ["--workers=1", f"--backend-store-uri={sqlite_uri}", f"--artifacts-destination={tmp_path}"]
    environment = os.environ | {
        "MLFLOW_AUTH_CONFIG_PATH": str(tmp_path / "auth.ini"),
        "MLFLOW_AUTH_ADMIN_PASSWORD": (passwords / "admin").read_text(),
        "MLFLOW_FLASK_SERVER_SECRET_KEY": "a test's key",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }

    def post_to_mlflow(user, path, secret=None, host="mlflow.otoflow.svc:5000", **body):
        login = (user, secret or (passwords / user).read_text()) if user else None
        address = f"{url}/api/2.0/mlflow/{path}"
        return httpx.post(
            address, json=body, auth=login, headers={"Host": host}, timeout=120, trust_env=False
        )

    def set_champion(user, **options):
        alias = {"name": "otoflow", "alias": "champion", "version": "1"}
        return post_to_mlflow(user, "registered-models/alias", **options, **alias).status_code

    with run_server_process(command, f"{url}/health", env=environment, cwd=tmp_path):
        for _ in ("start", "restart"):
            subprocess.run(
                [sys.executable, "-m", "otoflow.cluster.registry_users", url, passwords], check=True
            )
        post_to_mlflow(
            "admin", "users/create", username="reader", password="a reader's password"
        ).raise_for_status()
        post_to_mlflow(
            "pipeline", "model-versions/create", name="otoflow", source="s3://otoflow-models/1"
        ).raise_for_status()
        assert set_champion(None) == set_champion("deployer", secret="wrong") == 401
        assert set_champion("reader", secret="a reader's password") == 403
        assert set_champion("deployer") == 200
        assert set_champion("deployer", host="mlflow.example") == 403
        assert post_to_mlflow("pipeline", "runs/create", experiment_id="1").status_code == 200
        assert (
            post_to_mlflow("reader", "runs/create", "a reader's password", experiment_id="1").status_code
            == 403
        )
