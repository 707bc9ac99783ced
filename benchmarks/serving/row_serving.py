"""Serving throughput beside the bare runtime. `serving/run.py protocols` measures more ways of calling."""

import os
from unittest.mock import patch

from benchmarks.harness import BenchmarkResult
from benchmarks.serving.load import LARGE_IMAGE_SIZE, TYPICAL_IMAGE_SIZE
from benchmarks.serving.throughput import measure_throughput

CASES = [
    (transport, TYPICAL_IMAGE_SIZE)
    for transport in ("V1", "form upload", "V2 binary", "gRPC", "V1, batches of 250")
]
CASES += [("V1", LARGE_IMAGE_SIZE), ("gRPC", LARGE_IMAGE_SIZE)]


def measure_row(bench):
    model = bench.get_model_directory()
    with patch.dict(
        os.environ, OTOFLOW_HOME=str(bench.get_home()), OTOFLOW_STORE=str(bench.work_directory / "served")
    ):
        pairs, server_mb, bare_mb = measure_throughput(
            model, bench.sources[-1], CASES, seconds=1.2, round_count=3
        )
    for (transport, (width, height)), pair in pairs.items():
        yield BenchmarkResult(
            work=f"Serving, {transport}, {width}x{height}",
            unit="images/s",
            measured=pair.server_rate,
            measured_mb=server_mb,
            must=0.78,
            aim=0.92,
            peer=pair.adjusted_runtime_rate,
            peer_mb=bare_mb,
            peer_name="decoding and ONNX Runtime alone",
            note=(
                f"Clients take {pair.client_cpu_fraction:.1%} from both; uncharged, "
                f"{pair.server_rate / pair.runtime_rate:.2f}x"
            ),
        )
