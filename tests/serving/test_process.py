"""The real process: the command, the container's entry point, and the documented requests."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

DOCUMENTATION_PAGE = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
EXAMPLES = re.findall(r"```(sh|python)\n(.*?)```", DOCUMENTATION_PAGE, re.DOTALL)
IMPORT_SERVER_SCRIPT = """
import logging, os, sys

violations = []

def block_side_effects(event, arguments):
    is_network = event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname")
    is_kubeconfig = event == "open" and str(arguments[0]) == os.environ["KUBECONFIG"]
    if is_network or is_kubeconfig:
        violations.append((event, arguments))
        raise PermissionError(event)

def get_logging_state():
    loggers = map(logging.getLogger, (None, "kserve", "kserve.trace", "uvicorn", "uvicorn.access"))
    return [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers]

initial_state = get_logging_state()
sys.addaudithook(block_side_effects)
import otoflow_serving.server

assert sys.modules["kserve"].ModelServer and sys.modules["pandas"].__version__
assert not violations, violations
assert get_logging_state() == initial_state
"""


def parse_imported_packages(log_lines):
    """Return the top-level packages in the output of `python -X importtime`."""
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in log_lines}


@pytest.fixture(scope="module")
def server_process(model, run_server_process, find_free_port, tmp_path_factory):
    """Run `otoflow serve` on a model directory, and log its imports."""
    directory, port, grpc_port = tmp_path_factory.mktemp("process"), find_free_port(), find_free_port()
    command = [sys.executable, "-X", "importtime", "-m", "otoflow_cli", "serve", "--model", model.path]
    command += ["--port", port, "--grpc-port", grpc_port]
    environment = os.environ | {"OTOFLOW_HOME": str(directory / "home")}
    with (
        (directory / "log").open("w") as log,
        run_server_process(
            command, f"http://127.0.0.1:{port}/v2/health/ready", env=environment, stderr=log
        ) as process,
    ):
        yield process, port, grpc_port, directory


@pytest.mark.parametrize(("language", "example"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_every_documented_request(language, example, server_process, find_program, jpeg, tmp_path):
    _, port, grpc_port, _ = server_process
    find_program("curl")
    (tmp_path / "ear.jpg").write_bytes(jpeg)
    example = example.replace(":8080", f":{port}").replace(":8081", f":{grpc_port}")
    command = [sys.executable if language == "python" else find_program("sh"), "-c", example]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert re.search(r'"(labels|predicted)\\?":\[\\?"tympanic_perforation', output)
    assert '"error' not in output


def test_server_listens_on_loopback_only(server_process):
    process, port, grpc_port, _ = server_process
    addresses = [
        connection.laddr
        for connection in psutil.Process(process.pid).connections()
        if connection.status == "LISTEN"
    ]
    assert {(ip.removeprefix("::ffff:"), bound_port) for ip, bound_port in addresses} == {
        ("127.0.0.1", port),
        ("127.0.0.1", grpc_port),
    }


def test_server_imports_no_training_code_and_stores_no_image(server_process, jpeg):
    _, port, _, directory = server_process
    for verb in ("predict", "explain"):
        for image in (jpeg, jpeg[:2000]):
            httpx.post(
                f"http://127.0.0.1:{port}/v1/models/otoflow:{verb}", files={"image": image}, timeout=60
            )
    lines = (directory / "log").read_text().splitlines()
    assert [line for line in lines if not line.startswith("import time:")] == []
    imported = parse_imported_packages(lines)
    assert {"kserve", "onnxruntime"} <= imported
    assert not imported & {"tensorflow", "keras", "nvflare", "kfp", "mlflow"}
    # Locks and replicas' heartbeats are empty files.
    stored_paths = [
        path for path in (directory / "home").rglob("*") if path.is_file() and path.stat().st_size
    ]
    stored_directories = {path.parent.name for path in stored_paths if path.name != "digest-key"}
    assert stored_directories <= {"issuers", "answers"}


def test_importing_kserve_reads_no_kubeconfig_configures_no_logging_and_opens_no_connection(tmp_path):
    kubeconfig = tmp_path / ".kube" / "config"
    kubeconfig.parent.mkdir()
    kubeconfig.write_text("apiVersion: v1\nkind: Config\n")
    environment = os.environ | {"HOME": str(tmp_path), "KUBECONFIG": str(kubeconfig)}
    subprocess.run([sys.executable, "-c", IMPORT_SERVER_SCRIPT], env=environment, check=True)


def test_predict_does_not_import_kserve(model, jpeg, tmp_path):
    image_path = tmp_path / "ear.jpg"
    image_path.write_bytes(jpeg)
    command = [sys.executable, "-X", "importtime", "-m", "otoflow_cli", "predict", "--model", model.path]
    result = subprocess.run([*command, image_path], capture_output=True, text=True, check=True)
    imported = parse_imported_packages(result.stderr.splitlines())
    assert "onnxruntime" in imported
    assert not imported & {"kserve", "kubernetes", "pandas"}


def test_container_completes_requests_on_sigterm(model, run_server_process, find_free_port, jpeg):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "otoflow_serving", f"--model_dir={model.path}", "--model_name=ears"]
    # `--grpc` abbreviates `--grpc_port` here, and is ambiguous to the parser that KServe runs at import.
    command += [f"--http_port={port}", "--grpc=0", "--site_header=X-Site"]
    environment = os.environ | {"OTOFLOW_MODEL_VERSION": "7"}
    with (
        run_server_process(command, f"{url}/v2/health/ready", env=environment) as process,
        ThreadPoolExecutor() as pool,
    ):
        request = {"files": [("image", jpeg)] * 100, "headers": {"X-Site": "north"}, "timeout": 120}
        batch = pool.submit(httpx.post, f"{url}/v1/models/ears:predict", **request)
        while "otoflow_images_total{" not in httpx.get(f"{url}/metrics", timeout=60).text:
            assert not batch.done(), batch.result().text
        process.send_signal(signal.SIGTERM)
        assert [prediction["model_version"] for prediction in batch.result().json()["predictions"]] == [
            "7"
        ] * 100
        process.wait(60)


def test_invalid_options_exit_with_one_message(cli, model, tmp_path):
    assert "not an otoflow model" in cli("serve", "--model", tmp_path, status=1).stderr
    assert "both" in cli("serve", "--model", model.path, "--key", __file__, status=1).stderr
