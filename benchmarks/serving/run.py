"""Measure the endpoint.

    python benchmarks/serving/run.py BENCHMARK IMAGE_DIRECTORY [--model champion] [--seconds N]

peers      otoflow beside KServe with ONNX Runtime and with TensorFlow
protocols  each way of calling it beside the bare runtime, on usual and on large images
overload   twice what it can answer, for ten minutes: memory, refusals and health checks
uploads    memory under many of the largest requests at once
decoding   memory under many of the largest images at once, with the server capped at 2 GiB
"""

import argparse
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.serving import load
from benchmarks.serving.overload import measure_decoding_memory, measure_overload, measure_upload_memory
from benchmarks.serving.throughput import compare_protocols
from otoflow import settings
from otoflow.registry.lookup import open_model
from otoflow_cli.terminal import print_table

ROUND_COUNT = 4
"""The best round is reported, because other load on the machine can only slow a round."""
SCRIPT_DIRECTORY = Path(__file__).parent


def build_peer_command(runtime, style, model_directory):
    return [sys.executable, str(SCRIPT_DIRECTORY / "peer.py"), runtime, style, str(model_directory)]


def compare_with_peers(model, image_directory, seconds=2):
    images = load.load_jpegs(image_directory, load.TYPICAL_IMAGE_SIZE)
    requests = [load.build_v1_request(image) for image in images]
    resnet = settings.get_home_directory() / "benchmark-resnet50"
    if not resnet.exists():
        subprocess.run([sys.executable, SCRIPT_DIRECTORY / "resnet50.py", resnet], check=True)
    servers = {
        "otoflow, default model, from a folder": load.build_serve_command(open_model(model).path),
        f"otoflow, default model, --model {model}": load.build_serve_command(model),
        "otoflow, ResNet50": load.build_serve_command(resnet),
    } | {
        f"KServe + {name}, ResNet50, {style}": build_peer_command(runtime, style, resnet)
        for runtime, name in {"onnx": "ONNX Runtime", "tensorflow": "tf.function"}.items()
        for style in ("plain", "tuned")
    }
    with ExitStack() as stack:
        running_servers = {
            name: stack.enter_context(load.run_server(command, requests[0]))
            for name, command in servers.items()
        }
        best_rates = dict.fromkeys(running_servers, 0)
        for _ in range(ROUND_COUNT):  # Interleaved, so that background load affects all servers equally.
            for name, server in running_servers.items():
                best_rates[name] = max(
                    best_rates[name], load.generate_load(server.port, requests, load.CLIENT_COUNT, seconds)[0]
                )
        rows = [
            (
                name,
                best_rates[name],
                load.generate_load(server.port, requests, 1, 1)[1],
                server.read_memory_mb(),
                server.first_response_seconds,
            )
            for name, server in running_servers.items()
        ]
        first = next(iter(running_servers.values()))
        load.generate_load(
            first.port,
            [load.build_v1_request(image, path=load.EXPLAIN_PATH) for image in images],
            load.CLIENT_COUNT,
            1,
        )
        print(f"Peak memory of the default model with heat maps in use: {first.read_memory_mb():.0f} MB")
    rates = [row[1] for row in rows]
    print_table(
        ("server", "images/s", "ms alone", "peak MB", "first answer s", "default / this", "ResNet50 / this"),
        [
            (
                name,
                f"{rate:.1f}",
                f"{latency_ms:.1f}",
                f"{peak_mb:.0f}",
                f"{startup_seconds:.2f}",
                f"{rates[0] / rate:.2f}",
                f"{rates[2] / rate:.2f}",
            )
            for name, rate, latency_ms, peak_mb, startup_seconds in rows
        ],
    )


if __name__ == "__main__":
    benchmarks = {
        "peers": compare_with_peers,
        "protocols": compare_protocols,
        "overload": measure_overload,
        "uploads": measure_upload_memory,
        "decoding": measure_decoding_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", default="champion")
    parser.add_argument("--seconds", type=float, default=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    benchmark = benchmarks[options.pop("benchmark")]
    benchmark(options.pop("model"), options.pop("images"), **options)
