"""Edge cases of the API. tests/docs runs its documented uses."""

import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import get_args

import psutil
import pytest

import otoflow_api
from otoflow.data.site_manifest import Unit
from otoflow.federation.protocol.plan import Strategy
from otoflow_api import OtoflowError
from otoflow_cli.commands import federate
from otoflow_cli.reference import iterate_commands


@pytest.fixture
def source(tmp_path, jpeg):
    (tmp_path / "source/normal").mkdir(parents=True)
    (tmp_path / "source/normal/ear.jpg").write_bytes(jpeg)
    (tmp_path / "source/normal/cut.jpg").write_bytes(jpeg[:900])
    return tmp_path / "source"


def list_worker_processes():
    """Unlike `cmdline()`, `as_dict` does not raise for a worker that was just killed."""
    return [
        child for child in psutil.Process().children() if "otoflow_api" in str(child.as_dict(["cmdline"]))
    ]


@pytest.mark.parametrize("name", ["ingest", "run", "federate"])
def test_a_function_takes_the_options_of_its_command(name):
    options = {option.name for option in dict(iterate_commands())[f"otoflow {name}"].params} - {"as_json"}
    options_with_own_function = {"ingest": {"dry_run"}, "federate": {"statistics", "evaluate", "close"}}
    options -= options_with_own_function.get(name, set())
    arguments = set(inspect.signature(getattr(otoflow_api, name)).parameters)
    assert arguments == {"sites" if option == "site" else option for option in options}


def test_the_command_offers_every_strategy_and_unit():
    assert (tuple(federate.Strategy), tuple(federate.Unit)) == (get_args(Strategy), get_args(Unit))


def test_the_api_page_documents_every_public_name():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    assert [name for name in otoflow_api.__all__ if f"`{name}" not in page] == []


def test_ingest_accepts_a_generator_and_lists_rejected_files(source):
    data = otoflow_api.ingest(source.parent.glob("source"))
    assert (data.images, data.label_counts) == (1, {"normal": 1})
    assert [rejected.path for rejected in data.rejected] == [str(source / "normal/cut.jpg")]


def test_a_missing_file_is_an_otoflow_error():
    with pytest.raises(OtoflowError, match=r"^missing\.yaml: No such file"):
        otoflow_api.run("images", taxonomy="missing.yaml")


def test_an_interrupted_call_leaves_no_worker(source):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), otoflow_api.listening(raise_interrupt):
        otoflow_api.ingest(source)
    assert not list_worker_processes()


def test_a_killed_worker_is_an_otoflow_error(source):
    def kill_workers(*_):
        for worker in list_worker_processes():
            worker.kill()

    with pytest.raises(OtoflowError, match="stopped with status -9"), otoflow_api.listening(kill_workers):
        otoflow_api.ingest(source)


def test_a_worker_ends_with_its_caller(source, store):
    """The worker blocks on the store's lock, so nothing else could end it."""
    script = f"import otoflow_api; otoflow_api.ingest({str(source)!r})"
    with store.lock("ingestion"), psutil.Popen([sys.executable, "-c", script]) as caller:
        while not (worker_processes := [child for child in caller.children() if child.num_threads() > 1]):
            assert not psutil.wait_procs([caller], 0.05)[0]
        os.kill(caller.pid, signal.SIGKILL)
        [worker] = worker_processes
        for _ in range(1200):
            if psutil.wait_procs(worker_processes, 0.1)[0] or worker.status() == psutil.STATUS_ZOMBIE:
                return
        worker.kill()
        pytest.fail("the worker outlived its caller")


def test_a_model_may_be_named_from_the_users_home(model, monkeypatch):
    monkeypatch.setenv("HOME", str(model.path.parent))
    assert otoflow_api.load_model(f"~/{model.path.name}").spec == model.spec


def test_predict_rejects_an_unreadable_file_and_raises_for_a_missing_one(source, model, caplog):
    predictions = otoflow_api.predict(source, otoflow_api.load_model(model.path))
    assert predictions.images[source / "normal/ear.jpg"].labels == ["tympanic_perforation"]
    assert [rejected.path for rejected in predictions.rejected] == [str(source / "normal/cut.jpg")]
    assert "cut.jpg: the image is damaged" in caplog.text
    with pytest.raises(OtoflowError, match="does not exist"):
        otoflow_api.predict(source / "gone.jpg", model.path)


def test_importing_loads_no_dependency_and_predicting_only_those_of_the_base_install(source, model):
    script = f"""
import sys
import otoflow_api
assert not {{"numpy", "pydantic", "typer"}} & sys.modules.keys()
for extra in "boto3 jinja2 keras kfp kserve mlflow onnx pandas psutil safetensors scipy".split():
    sys.modules[extra] = None
assert otoflow_api.predict({str(source)!r}, {str(model.path)!r}).images
"""
    subprocess.run([sys.executable, "-c", script], check=True)
