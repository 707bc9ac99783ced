import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from kfp import dsl

from otoflow import progress
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.withdrawals import PatientErasedError
from otoflow.errors import OtoflowError
from otoflow.ingestion.ingest import ingest_sources
from otoflow.operations import patient_erasure
from otoflow.operations.erasure_workflow import complete_erasure
from otoflow_components.definition import component
from otoflow_components.register import register
from otoflow_pipelines.local import run_pipeline_locally
from tests.operations.test_patient_erasure import find_image_traces, get_image_hashes, write_source

pytest_plugins = ["tests.plugins.mlflow_registry"]


@component
def echo(text: str) -> str:
    return text


@dsl.pipeline
def echo_pipeline(text: str) -> str:
    return echo(text=text).output


def test_spaces_in_the_interpreter_path_and_python3_in_an_argument_are_preserved(tmp_path, monkeypatch):
    (tmp_path / "My Projects").symlink_to(sys.prefix)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "My Projects/bin/python"))
    assert run_pipeline_locally(echo_pipeline, text="/home/me/python3/ears").output == "/home/me/python3/ears"


def test_an_interrupted_run_terminates_its_task(tmp_path):
    (script := tmp_path / "endless.py").write_text(
        textwrap.dedent("""
            from kfp import dsl
            from otoflow import progress
            from otoflow_components.definition import component
            from otoflow_pipelines.local import run_pipeline_locally
            import signal, sys

            @component
            def wait() -> str:
                import os, time
                print(f"[otoflow] {os.getpid()}: 0/1", flush=True)
                time.sleep(600)

            @dsl.pipeline
            def waiting() -> str:
                return wait().output

            signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
            with progress.listening(lambda task, *_: print(task, file=sys.__stdout__, flush=True)):
                run_pipeline_locally(waiting)
        """)
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as run:
        task = int(run.stdout.readline())
        run.send_signal(signal.SIGTERM)
        assert run.wait(120) == 143
    assert not psutil.pid_exists(task)


@component
def ingest(text: str, image: str, dataset: dsl.Output[dsl.Dataset]) -> None:
    """Stands in for a run's tasks: it keeps writing data that is derived from `image`."""
    import os
    import time
    from pathlib import Path

    Path(dataset.path).write_text(Path(text).read_text())
    features = Path(os.environ["OTOFLOW_HOME"], "store/features", Path(image).read_text())
    print("[otoflow] started: 0/1", flush=True)
    while True:
        try:
            features.mkdir(exist_ok=True)
            (features / "late.npy").touch()
        except FileNotFoundError:
            continue
        time.sleep(0.05)


@dsl.pipeline
def endless_ingestion(text: str, image: str) -> None:
    ingest(text=text, image=image)


def test_forget_stops_a_run_that_uses_the_patient_and_erases_its_late_output(store, home, tmp_path):
    ingestion = ingest_sources(store, [write_source(tmp_path / "north", {1: "p", 2: "q"})], Taxonomy.load())
    (image,) = get_image_hashes(ingestion, 1)
    (tmp_path / "dataset").write_bytes(ingestion.dataset.to_json())
    (tmp_path / "image").write_text(image)
    reports = []

    def forget_patient():
        return complete_erasure(patient_erasure.erase_patient("p", store), store)

    with (
        ThreadPoolExecutor(1) as pool,
        progress.listening(lambda *_: reports.append(pool.submit(forget_patient))),
        pytest.raises(PatientErasedError),
    ):
        run_pipeline_locally(endless_ingestion, text=str(tmp_path / "dataset"), image=str(tmp_path / "image"))
    assert len(reports[0].result().stopped_runs) == 1
    assert not find_image_traces(home, [image])


def test_registration_refuses_a_model_of_an_erased_patient(store, home, create_tiny_model, tmp_path, capsys):
    ingestion = ingest_sources(store, [write_source(tmp_path / "north", {1: "p", 2: "q"})], Taxonomy.load())
    model = create_tiny_model(dataset=ingestion.dataset.id)
    patient_erasure.erase_patient("p", store)
    with pytest.raises(SystemExit):
        register.python_func(dsl.Model(uri=str(model.path)))
    assert "was erased" in capsys.readouterr().out
    assert not (home / "mlflow.db").exists()


@component
def kill_self() -> None:
    import os
    import signal

    os.kill(os.getpid(), signal.SIGKILL)


@dsl.pipeline
def killed_pipeline() -> None:
    kill_self()


def test_a_killed_task_is_reported_with_its_name_and_signal():
    with pytest.raises(OtoflowError, match="kill_self was killed by signal 9"):
        run_pipeline_locally(killed_pipeline)


def test_a_task_exits_when_its_run_is_killed(tmp_path):
    pid_file = tmp_path / "task.pid"
    script = tmp_path / "run.py"
    script.write_text(
        textwrap.dedent(f"""
            import os
            from kfp import dsl
            from otoflow_components.definition import component
            from otoflow_pipelines.local import run_pipeline_locally

            @component
            def kill_run(run_pid: int, pid_file: str) -> None:
                import os, pathlib, signal, time
                pathlib.Path(pid_file).write_text(str(os.getpid()))
                os.kill(run_pid, signal.SIGKILL)
                time.sleep(600)

            @dsl.pipeline
            def killed_run() -> None:
                kill_run(run_pid=os.getpid(), pid_file={str(pid_file)!r})

            run_pipeline_locally(killed_run)
        """)
    )
    assert subprocess.run([sys.executable, script]).returncode == -signal.SIGKILL
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        task_process = psutil.Process(int(pid_file.read_text()))
        while task_process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                task_process.kill()
                pytest.fail("the task outlived its run")
            time.sleep(0.05)


@dsl.pipeline
def looping_pipeline(texts: list[str]) -> str:
    with dsl.ParallelFor(texts) as text:
        echo(text=text)
    return echo(text="done").output


def test_tasks_run_inside_a_loop():
    log = (
        run_pipeline_locally(looping_pipeline, texts=["north", "python3"]).directory / "run.log"
    ).read_text()
    assert '"text": "north"' in log and '"text": "python3"' in log
