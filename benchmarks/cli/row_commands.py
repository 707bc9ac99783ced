"""The latency of the quickest commands, from the start of the process to its exit."""

from collections.abc import Iterator

from benchmarks.harness import OTOFLOW, BenchmarkContext, BenchmarkResult, measure_command
from otoflow.images.decode import SUFFIXES

RUN_COUNT = 7


def measure_row(bench: BenchmarkContext) -> Iterator[BenchmarkResult]:
    home = bench.get_home()
    image = min(path for path in bench.sources[0].rglob("*") if path.suffix.lower() in SUFFIXES)
    for description, arguments, must, aim in (
        ("`otoflow --help`", ["--help"], 0.4, 0.2),
        ("`otoflow predict` on one image", ["predict", image, "--model", "challenger"], 3, 1),
    ):
        runs = [measure_command([OTOFLOW, *arguments], OTOFLOW_HOME=home) for _ in range(RUN_COUNT)]
        median = sorted(runs, key=lambda usage: usage.wall_seconds)[RUN_COUNT // 2]
        yield BenchmarkResult(
            description,
            "s",
            median.wall_seconds,
            median.peak_mb,
            must,
            aim,
            note=f"The median of {RUN_COUNT} runs",
        )
