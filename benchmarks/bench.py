"""otoflow compared with its peers: make bench ARGS="[ROW...] [--data DIRECTORY]"

Run it on an idle machine. Each result is printed and saved as soon as it is known.
"""

import argparse
import importlib
import json
import sys
import tempfile
import traceback
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import BenchmarkContext, BenchmarkResult, describe_processor

ROW_MODULES = {
    "training": "benchmarks.training.row_training",
    "commands": "benchmarks.cli.row_commands",
    "dpsgd": "benchmarks.privacy.row_dpsgd",
    "encoders": "benchmarks.networks.row_encoders",
    "serving": "benchmarks.serving.row_serving",
    "servers": "benchmarks.serving.row_servers",
}
HEADINGS = ("Work", "otoflow", "Peer", "Ratio", "Must", "Aim", "Peak MB, otoflow / peer", "Notes")


def format_cells(result: BenchmarkResult) -> list[str]:
    has_no_peer = result.ratio is None
    goals = [
        f"{goal:g}{' s' if has_no_peer else 'x'}, {'met' if result.meets_goal(goal) else 'missed'}"
        if goal is not None
        else ""
        for goal in (result.must, result.aim)
    ]
    return [
        result.work,
        f"{result.measured:.3g} {result.unit}",
        "" if has_no_peer else f"{result.peer:.3g} {result.unit}: {result.peer_name}",
        "" if has_no_peer else f"{result.ratio:.2f}x",
        *goals,
        " / ".join(f"{size:.0f}" for size in (result.measured_mb, result.peer_mb) if size),
        result.note,
    ]


def print_row(row: list[str] | tuple[str, ...]) -> None:
    print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROW_MODULES)}; all by default"
    )
    parser.add_argument("--data", type=Path, help="a directory of sources; by default, images are generated")
    parser.add_argument("--keep", type=Path, help="a working directory, which is not deleted afterwards")
    parser.add_argument("--save", type=Path, default=Path("bench.jsonl"), help="results are added to it")
    parser.add_argument(
        "--quick", action="store_true", help="extrapolate plain Keras from 2 + 2 epochs, and skip fine-tuning"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROW_MODULES):
        parser.error(f"no row is called {unknown.pop()}; choose from {', '.join(ROW_MODULES)}")

    failed_rows = []
    with ExitStack() as stack:
        work_directory = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        work_directory.mkdir(parents=True, exist_ok=True)
        bench, results_file = (
            BenchmarkContext(work_directory.resolve(), arguments.data, arguments.quick),
            stack.enter_context(arguments.save.open("a")),
        )
        processor = describe_processor()
        print(f"Processor: {processor}")
        print(f"Images: {arguments.data or 'generated, so accuracy says nothing about real ears'}\n")
        print_row(HEADINGS)
        print_row(["---"] * len(HEADINGS))
        for row in arguments.rows or ROW_MODULES:
            try:
                for result in importlib.import_module(ROW_MODULES[row]).measure_row(bench):
                    print_row(format_cells(result))
                    record = asdict(result) | {"ratio": result.ratio, "processor": processor}
                    print(json.dumps(record), file=results_file, flush=True)
            except Exception:  # The remaining rows still run.
                traceback.print_exc()
                failed_rows.append(row)
    if failed_rows:
        sys.exit(f"These rows did not finish: {', '.join(failed_rows)}")


if __name__ == "__main__":
    main()
