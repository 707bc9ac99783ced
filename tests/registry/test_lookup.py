import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from otoflow import settings
from otoflow.errors import OtoflowError
from otoflow.model.directory import REPORT_FILE, ModelDirectory
from otoflow.model.evaluation_results import compute_model_fingerprint
from otoflow.model.predictor import Predictor
from otoflow.model.version_stamp import VERSION_PLACEHOLDER
from otoflow.promotion.promote import promote_version
from otoflow.registry import direct_reader
from otoflow.registry.direct_reader import RegistryUnavailableError, read_version_info
from otoflow.registry.export import export_version, read_exported_version
from otoflow.registry.lookup import find_registered_model, load_version, open_model
from otoflow.registry.register import register_version

pytest_plugins = ["tests.plugins.mlflow_registry"]


def run_python(code, *arguments, **options):
    completed = subprocess.run(
        [sys.executable, *arguments, "-c", code], capture_output=True, text=True, **options
    )
    assert completed.returncode == 0, completed.stderr
    return json.loads(completed.stdout)


def test_the_direct_reader_agrees_with_the_mlflow_client(any_registry):
    assert read_version_info("champion") is None
    for _ in range(3):
        any_registry.add_version()
    any_registry.set_alias("1")
    any_registry.set_alias("2")
    any_registry.client.delete_model_version("otoflow", "3")
    for name in ("champion", "2", "02"):
        version, version_info = any_registry.client.get_model_version("otoflow", "2"), read_version_info(name)
        assert (version_info.number, version_info.source, version_info.tags) == (
            "2",
            version.source,
            version.tags,
        )
    for name in ("challenger", "3", "0", "9" * 30, "٢", "Champion", "it's", "a&alias=champion"):
        assert find_registered_model(name) is None
    assert load_version("latest")[0] == "2"


def test_an_alias_resolves_without_importing_mlflow(any_registry):
    promote_version(any_registry.add_version())
    code = """
import json, sys
from otoflow.registry.lookup import load_version
print(json.dumps([load_version("challenger")[0], load_version("champion")[0], "mlflow" in sys.modules]))"""
    assert run_python(code) == ["1", "1", False]


def test_a_damaged_download_is_fetched_again(server_registry):
    _, model = load_version(server_registry.add_version())
    (model.path / "model.onnx").write_bytes(b"cut short")
    load_version("1")[1].verify_checksums()


def test_a_lookup_in_an_empty_home_writes_nothing(home):
    with pytest.raises(OtoflowError, match="otoflow promote challenger"):
        open_model("champion")
    assert not home.exists()


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.parametrize("action", [load_version, promote_version])
def test_an_unreachable_server_is_named_without_retrying(monkeypatch, action, hangs):
    monkeypatch.setattr(direct_reader, "TIMEOUT_SECONDS", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if hangs:
            server.listen()
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        with pytest.raises(
            RegistryUnavailableError, match=f"MLflow at {url} does not answer .*MLFLOW_TRACKING_URI"
        ):
            action("challenger")


@pytest.mark.parametrize("action", [load_version, promote_version])
def test_a_damaged_database_is_named(home, action):
    home.mkdir()
    (home / "mlflow.db").write_bytes(b"not a database" * 100)
    with pytest.raises(RegistryUnavailableError, match=r"mlflow\.db is damaged"):
        action("challenger")


def test_a_message_never_shows_the_password_in_an_address(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://user:secret@127.0.0.1:1/mlflow")
    assert direct_reader.describe_registry() == "postgresql://127.0.0.1:1/mlflow"


def test_an_export_is_self_contained_and_overwrites_nothing(sqlite_registry, cli, tmp_path, jpeg):
    promote_version(sqlite_registry.add_version())
    _, original = load_version("champion")
    assert "Exported version 1" in cli("export", tmp_path / "out").stdout
    with pytest.raises(OtoflowError, match="not an empty folder"):
        export_version("champion", tmp_path / "out")

    (original.path / "model.onnx").write_bytes(b"cut short")
    with pytest.raises(OtoflowError, match="checksum"):
        export_version("champion", tmp_path / "parent" / "out")
    assert not list((tmp_path / "parent").iterdir())

    shutil.rmtree(original.path)
    exported = open_model(str(tmp_path / "out"))
    assert (read_exported_version(exported), compute_model_fingerprint(exported.spec)) == (
        "1",
        compute_model_fingerprint(original.spec),
    )
    (tmp_path / "ear.jpg").write_bytes(jpeg)
    completed = cli(
        "predict", tmp_path / "ear.jpg", "--model", exported.path, "--json", OTOFLOW_HOME=tmp_path / "no"
    )
    assert json.loads(completed.stdout)["scores"].keys() == set(exported.spec.labels)


def test_register_leaves_the_environment_as_it_was(sqlite_registry, create_tiny_model):
    assert register_version(create_tiny_model()) == load_version("challenger")[0] == "1"
    assert settings.get_tracking_server_uri() is None


def test_the_report_names_its_version_even_if_the_expected_number_was_taken(
    sqlite_registry, create_tiny_model
):
    model = create_tiny_model()
    (model.path / REPORT_FILE).write_text(VERSION_PLACEHOLDER)
    model = ModelDirectory.write_manifest(model.path, model.spec)
    register_version(model)
    assert b">Version 1<" in load_version("1")[1].read(REPORT_FILE)
    sqlite_registry.client.delete_model_version("otoflow", "1")
    assert register_version(model) == "2"
    _, stored = load_version("2")
    stored.verify_checksums()
    assert b">Version 2<" in stored.read(REPORT_FILE)


def test_champion_is_the_version_that_the_gate_passed(any_registry, tmp_path, caplog):
    any_registry.set_alias(any_registry.add_version())
    with pytest.raises(OtoflowError, match="version 1, which the gate has not passed"):
        export_version("champion", tmp_path / "refused")
    promote_version("1")
    any_registry.set_alias(any_registry.add_version("1", gain=-0.3))
    assert load_version("champion")[0] == export_version("champion", tmp_path / "out") == "1"
    assert "otoflow promote 2" in caplog.text
    assert load_version("2")[0] == "2"


def test_the_pyfunc_loads_in_a_fresh_process_with_no_training_code(server_registry, model, jpeg, tmp_path):
    assert register_version(model) == "1"
    (tmp_path / "ear.jpg").write_bytes(jpeg)
    code = f"""
import json, sys
sys.path = [entry for entry in sys.path if entry != {str(Path(settings.__file__).parents[1])!r}]
for name in ("tensorflow", "keras", "keras_hub", "nvflare", "kfp", "otoflow.training", "otoflow.networks"):
    sys.modules[name] = None  # Importing it now fails.
import mlflow
answer = mlflow.pyfunc.load_model("models:/otoflow@challenger").predict([open("ear.jpg", "rb").read()])
print(json.dumps([answer["scores"][0], sys.modules["otoflow"].__file__]))"""
    scores, package = run_python(code, "-P", cwd=tmp_path)
    assert scores == pytest.approx(Predictor(model).predict(jpeg).scores)
    assert package.endswith("code/otoflow/__init__.py"), "it ran on the code inside the version"
