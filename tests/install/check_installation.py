"""Install the last commit as a user would, outside the checkout and with no lock file, and use it there.

`make install-test` runs this file; its name keeps it out of `make test`. ARGS="-k serve" selects tests.
"""

import base64
import json
import os
import subprocess
import sys
import tomllib
import urllib.request
from functools import cache
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

DEPLOYER_SCRIPT = """
import json, sys
from otoflow_serving.deployer.namespace import ClusterError, NamespaceClient
namespace = NamespaceClient.connect("default", sys.argv[1])
manifest = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "otoflow"}}
try:
    before = namespace.get("policy/v1", "poddisruptionbudgets", "otoflow")
    namespace.apply("poddisruptionbudgets", manifest | {"spec": {"minAvailable": 1}})
    namespace.apply("poddisruptionbudgets", manifest | {"spec": {"minAvailable": 2}}, dry_run=True)
    print(json.dumps([before, namespace.get("policy/v1", "poddisruptionbudgets", "otoflow")["spec"]]))
except ClusterError as error:
    print(error)
"""


def run_command(*command, **options):
    """Return the standard output of a command that must succeed."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(autouse=True)
def outside_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.setenv("OTOFLOW_CACHE", str(tmp_path.parent / "cache"))


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from the source distribution of the last commit."""
    directory = tmp_path_factory.mktemp("build")
    run_command("git", "clone", ROOT, directory / "clone")
    run_command(UV, "build", "--python", sys.executable, "--out-dir", directory, directory / "clone")
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="session")
def install_extra(wheel, tmp_path_factory):
    """`install_extra(extra)` returns the bin directory of an environment that has only that extra."""

    @cache
    def install_extra(extra):
        directory = tmp_path_factory.mktemp("environment")
        run_command(UV, "venv", "--python", sys.executable, directory)
        run_command(UV, "pip", "install", "--python", directory, f"otoflow[{extra}] @ {wheel.as_uri()}")
        return directory / "bin"

    return install_extra


@pytest.fixture(scope="session")
def trained_directory(install_extra, tmp_path_factory):
    """The `images` and the `model` that the extra `train` alone generates, trains and exports."""
    directory, otoflow = tmp_path_factory.mktemp("trained"), install_extra("train") / "otoflow"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"OTOFLOW_HOME": str(directory / "home"), "OTOFLOW_CACHE": str(directory.parent / "cache")}
    for arguments in (
        "generate images",
        "run images/north images/south",
        "promote challenger",
        "export model",
    ):
        run_command(otoflow, *arguments.split(), cwd=directory, env=environment)
    return directory


def test_every_extra_has_a_test():
    assert EXTRAS.keys() == {"serve", "train", "federate", "tracking", "cuda", "all", "dev"}


def test_all_from_a_wheel_runs_the_demo_and_copies_the_manifests(install_extra):
    otoflow = install_extra("all") / "otoflow"
    assert "Report" in run_command(otoflow, "demo")
    run_command(otoflow, "cluster", "init", "--folder", "cluster")
    assert list(Path("cluster").rglob("kustomization.yaml"))


def test_all_from_a_git_url_runs_the_demo_as_a_uv_tool(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_TOOL_DIR", str(tmp_path / "tools"))
    monkeypatch.setenv("UV_TOOL_BIN_DIR", str(tmp_path / "bin"))
    requirement = f"otoflow[all] @ git+{ROOT.as_uri()}"
    run_command(UV, "tool", "install", "--python", "3.14", "--refresh-package", "otoflow", requirement)
    assert "Report" in run_command(tmp_path / "bin/otoflow", "demo")


def test_pip_resolves_all_with_the_documented_option(wheel, tmp_path):
    run_command(sys.executable, "-m", "venv", tmp_path / "environment")
    options = ["--ignore-requires-python", "--dry-run", "--quiet", "--report", "-"]
    report = json.loads(run_command(tmp_path / "environment/bin/pip", "install", *options, f"{wheel}[all]"))
    assert {"kserve", "tensorflow", "nvflare"} <= {entry["metadata"]["name"] for entry in report["install"]}


def test_the_base_predicts_with_the_model_that_train_exports(install_extra, trained_directory):
    script = "import otoflow_api; print(otoflow_api.predict('images/samples/infected.jpg', 'model').images)"
    output = run_command(install_extra("") / "python", "-c", script, cwd=trained_directory)
    assert "labels=['acute_otitis_media']" in output


def test_serve_responds_to_a_prediction_request(
    install_extra, trained_directory, run_server_process, find_free_port
):
    port = find_free_port()
    command = [
        install_extra("serve") / "otoflow",
        "serve",
        "--model",
        trained_directory / "model",
        "--port",
        port,
    ]
    image = base64.b64encode((trained_directory / "images/samples/infected.jpg").read_bytes()).decode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/models/otoflow:predict",
        json.dumps({"instances": [{"b64": image}]}).encode(),
        {"Content-Type": "application/json"},
    )
    with (
        run_server_process([*command, "--grpc-port", 0], f"http://127.0.0.1:{port}/v2/health/ready"),
        urllib.request.urlopen(request) as response,
    ):
        assert json.load(response)["predictions"][0]["labels"] == ["acute_otitis_media"]


def test_serve_has_a_deployer_that_reports_an_unreachable_cluster(install_extra, find_free_port):
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{find_free_port()}"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "current-context": "test",
    }
    Path("kubeconfig").write_text(yaml.safe_dump(kubeconfig))
    python = install_extra("serve") / "python"
    assert "--template" in run_command(python, "-m", "otoflow_serving.deployer", "--help")
    assert "Kubernetes does not answer" in run_command(python, "-c", DEPLOYER_SCRIPT, "kubeconfig")


def test_serve_has_a_deployer_that_applies_objects(install_extra, kube_apiserver):
    output = run_command(install_extra("serve") / "python", "-c", DEPLOYER_SCRIPT, kube_apiserver.kubeconfig)
    assert json.loads(output) == [{}, {"minAvailable": 1}]


def test_federate_trains_a_private_version(install_extra, trained_directory):
    otoflow = install_extra("federate") / "otoflow"
    sites = [f"--site={name}={trained_directory}/images/{name}" for name in ("north", "south")]
    run_command(otoflow, "federate", *sites, "--epsilon", 8, "--budget", 8, "--rounds", 3)
    assert json.loads(run_command(otoflow, "privacy", "--json"))["north"]["epsilon_spent"] == pytest.approx(
        8, 0.01
    )


def test_tracking_runs_the_server_with_accounts(install_extra, run_server_process, find_free_port, tmp_path):
    port, bin_directory = find_free_port(), install_extra("tracking")
    run_command(bin_directory / "python", "-c", "import boto3, psycopg2, otoflow.cluster.registry_users")
    environment = os.environ | {
        "MLFLOW_AUTH_ADMIN_PASSWORD": "a password for this test",
        "MLFLOW_FLASK_SERVER_SECRET_KEY": "a key for this test",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    command = [bin_directory / "mlflow", "server", "--app-name=basic-auth", "--workers=1", f"--port={port}"]
    with (
        run_server_process(command, f"http://127.0.0.1:{port}/health", env=environment),
        pytest.raises(urllib.error.HTTPError, match="401"),
    ):
        urllib.request.urlopen(f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get?experiment_id=0")


def test_cuda_imports_tensorflow_with_nvidias_libraries(install_extra):
    script = "import nvidia.cudnn, tensorflow as tf; print(tf.test.is_built_with_cuda(), int(tf.add(1, 2)))"
    assert run_command(install_extra("cuda") / "python", "-c", script).split() == ["True", "3"]


def test_dev_runs_the_linter_and_tests(install_extra):
    bin_directory = install_extra("dev")
    run_command(bin_directory / "ruff", "check", "--no-cache", ROOT)
    tests = ["-p", "no:cacheprovider", ROOT / "tests/config/test_recipe.py"]
    assert " passed" in run_command(bin_directory / "pytest", *tests)
