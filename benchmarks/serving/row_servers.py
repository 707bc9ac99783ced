"""Serving over V1 beside two other servers: release 0.2.0, and a tuned KServe server on the same graph.

python benchmarks/serving/row_servers.py    only installs release 0.2.0 and trains its model
"""

import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import BenchmarkContext, BenchmarkResult, create_peer_environment, measure_command
from benchmarks.serving import load
from otoflow.data.synthetic import generate_site

RELEASE_COMMIT = "b1e3423"
RELEASE_PYTHON_VERSION = "3.11"
RELEASE_DIRECTORY = Path(sys.prefix, "peers", "otoflow-0.2.0")
ROUND_COUNT = 5
ROUND_SECONDS = 1.5


def prepare_release() -> tuple[Path, Path]:
    """Return the `otoflow` command of release 0.2.0 and a directory with its default model.

    Both are created once, from the git history. A model's speed does not depend on its training images.
    """
    command, model_directory = RELEASE_DIRECTORY / "bin" / "otoflow", RELEASE_DIRECTORY / "model"
    if model_directory.exists():
        return command, model_directory
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=Path(__file__).parents[2])
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        tarfile.open(fileobj=io.BytesIO(archive)) as tar,
    ):
        source, images, home = (Path(temporary_directory, name) for name in ("source", "images", "home"))
        tar.extractall(source, filter="data")
        create_peer_environment(
            RELEASE_DIRECTORY.name,
            f"{source}[serve,train]",
            f"--constraints={source / 'requirements.lock'}",
            base_python=RELEASE_PYTHON_VERSION,
        )
        variables = {"OTOFLOW_HOME": home, "OTOFLOW_CACHE": RELEASE_DIRECTORY / "cache", "PYTHONPATH": ""}
        measure_command([command, "run", generate_site(images, 50)], **variables)
        measure_command([command, "export", model_directory, "--model", "challenger"], **variables)
    return command, model_directory


def measure_row(bench: BenchmarkContext) -> Iterator[BenchmarkResult]:
    release_command, release_model = prepare_release()
    model = bench.get_model_directory()
    commands = {
        "otoflow": load.build_serve_command(model),
        "release": ["env", "-u", "PYTHONPATH", release_command, "serve", "--model", release_model, "--port"],
        "kserve": [sys.executable, Path(__file__).with_name("peer.py"), "onnx", "tuned", model],
    }
    images = load.load_jpegs(bench.sources[-1], load.TYPICAL_IMAGE_SIZE)
    requests = [load.build_v1_request(image) for image in images]
    servers, rates = {}, {name: [] for name in commands}
    with ExitStack() as stack:
        for name, command in commands.items():
            home = bench.work_directory / f"served-by-{name}"
            with patch.dict(os.environ, OTOFLOW_HOME=str(home), OTOFLOW_STORE=str(home / "store")):
                servers[name] = stack.enter_context(load.run_server(list(map(str, command)), requests[0]))
        for _ in range(ROUND_COUNT):  # Interleaved, so that other load on the machine affects all alike.
            for name, server in servers.items():
                rates[name].append(
                    load.generate_load(server.port, requests, load.CLIENT_COUNT, ROUND_SECONDS)[0]
                )
        peak_mb = {name: server.read_memory_mb() for name, server in servers.items()}
    for name, description, must, aim, note in (
        ("release", "release 0.2.0 with its default model", 1.5, 2.5, f"On Python {RELEASE_PYTHON_VERSION}"),
        (
            "kserve",
            "KServe, ONNX Runtime, reduced-size JPEG decoding and the same graph",
            None,
            None,
            "The peer returns scores only: no field of view, review, drift or metrics",
        ),
    ):
        yield BenchmarkResult(
            work="Serving, V1, {}x{}".format(*load.TYPICAL_IMAGE_SIZE),
            unit="images/s",
            measured=statistics.median(rates["otoflow"]),
            measured_mb=peak_mb["otoflow"],
            must=must,
            aim=aim,
            peer=statistics.median(rates[name]),
            peer_mb=peak_mb[name],
            peer_name=description,
            note=note,
        )


if __name__ == "__main__":
    prepare_release()
