"""Each way of calling the endpoint, beside the bare runtime on the same graph and the same files.

The clients run on the server's cores, and the bare runtime has none. Each ratio is therefore given twice:
as it is, and with the bare runtime charged the share of the cores that the clients were measured to take.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks.serving import load
from otoflow.parallel import get_core_count
from otoflow.registry.lookup import open_model
from otoflow_cli.terminal import print_table

TRANSPORTS = {
    "V1": (load.build_v1_request, 1),
    "form upload": (load.build_form_request, 1),
    "V2 JSON": (load.build_v2_request, 1),
    "V2 binary": (partial(load.build_v2_request, binary=True), 1),
    "gRPC": (load.build_grpc_request, 1),
    "V1, batches of 25": (load.build_v1_request, 25),
    "V1, batches of 250": (load.build_v1_request, 250),
    ":explain": (partial(load.build_v1_request, path=load.EXPLAIN_PATH), 1),
}
"""For each transport: the function that builds a request, and the images per request."""


@dataclass(frozen=True)
class ThroughputPair:
    """Images per second of the server and of the bare runtime, and the clients' fraction of the cores."""

    server_rate: float
    runtime_rate: float
    client_cpu_fraction: float

    @property
    def adjusted_runtime_rate(self):
        return self.runtime_rate * (1 - self.client_cpu_fraction)


def measure_throughput(model, image_directory, cases, seconds, round_count):
    """Return the median-ratio round of each (transport, size), then the server's and the runtime's peak
    MB.
    """
    grpc_port, pairs = load.find_free_port(), defaultdict(list)
    sizes = {size for _, size in cases}
    images = {
        size: load.load_jpegs(image_directory, size, 32 if size == load.TYPICAL_IMAGE_SIZE else 4)
        for size in sizes
    }
    requests = {case: _build_requests(*TRANSPORTS[case[0]], images[case[1]]) for case in cases}
    command = [sys.executable, Path(__file__).with_name("bare.py"), model]
    first = load.build_v1_request(images[cases[0][1]][0])
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as runtime,
        load.run_server(load.build_serve_command(model, "--grpc-port", str(grpc_port)), first) as server,
    ):
        for size, files in images.items():
            Path(temporary_directory, str(size)).mkdir()
            for index, file in enumerate(files):
                Path(temporary_directory, str(size), str(index)).write_bytes(file)

        def measure_bare_rate(size):
            print(seconds / 3, Path(temporary_directory, str(size)), file=runtime.stdin, flush=True)
            return float(runtime.stdout.readline())

        measure_bare_rate(cases[0][1])
        last_bare_rates = {}
        for _, (transport, size) in itertools.product(range(round_count), cases):
            port, connect = (
                (grpc_port, load.connect_grpc) if transport == "gRPC" else (server.port, load.connect_http)
            )
            batch = TRANSPORTS[transport][1]
            earlier_bare_rate = last_bare_rates.get(size) or measure_bare_rate(
                size
            )  # Before and after each run, since the speed varies.
            wall, cpu = time.perf_counter(), time.process_time()
            clients = {1: load.CLIENT_COUNT, 25: 2, 250: 1}[batch]
            rate, _ = load.generate_load(port, requests[transport, size], clients, seconds, connect)
            client_fraction = (time.process_time() - cpu) / (time.perf_counter() - wall) / get_core_count()
            last_bare_rates = {size: measure_bare_rate(size)}
            pairs[transport, size].append(
                ThroughputPair(
                    batch * rate, statistics.mean([earlier_bare_rate, last_bare_rates[size]]), client_fraction
                )
            )
        megabytes = server.read_memory_mb(), load.BenchmarkServer(runtime, 0).read_memory_mb()
    medians = {
        case: sorted(case_rounds, key=lambda pair: pair.server_rate / pair.runtime_rate)[
            (round_count - 1) // 2
        ]
        for case, case_rounds in pairs.items()
    }
    return medians, *megabytes


def _build_requests(build_request, batch_size, images):
    return (
        [build_request(image) for image in images]
        if batch_size == 1
        else [build_request(*(images * batch_size)[:batch_size])]
    )


def compare_protocols(model, image_directory, seconds=1):
    cases = [
        (transport, size)
        for size in (load.TYPICAL_IMAGE_SIZE, load.LARGE_IMAGE_SIZE)
        for transport in TRANSPORTS
    ]
    cases.remove(("V1, batches of 250", load.LARGE_IMAGE_SIZE))  # Over the limit of one request.
    pairs, megabytes, _ = measure_throughput(
        open_model(model).path, image_directory, cases, seconds, round_count=3
    )
    print_table(
        ("call", "image", "images/s", "bare", "ratio", "with clients on both sides"),
        [
            (
                transport,
                "{}x{}".format(*size),
                f"{pair.server_rate:.0f}",
                f"{pair.runtime_rate:.0f}",
                f"{pair.server_rate / pair.runtime_rate:.0%}",
                f"{pair.server_rate / pair.adjusted_runtime_rate:.0%}",
            )
            for (transport, size), pair in pairs.items()
        ],
    )
    print(f"Peak memory: {megabytes:.0f} MB")
