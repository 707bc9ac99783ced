"""Time and memory of each command and pipeline step: python benchmarks/cli/commands.py 140 1400

The images are those of `scale.py`. Two raters label each, and only the first ear has a patient id.
"""

import argparse
import csv
import tempfile
from pathlib import Path

from benchmarks.harness import OTOFLOW, measure_command
from benchmarks.ingestion.scale import FRAMES_PER_EAR, generate_source


def write_source(source: Path, image_count: int) -> Path:
    generate_source(source, range(image_count))
    with (labels := source / "labels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "patient", "rater", "findings"])
        for path in sorted(source.glob("*/*.jpg")):
            number, label = int(path.stem), path.parent.name
            for rater, findings in (("E1", label), ("E2", label if number % 10 else "normal")):
                writer.writerow(
                    [path.relative_to(source), "first" * (number < FRAMES_PER_EAR), rater, findings]
                )
    return labels


def time_commands(image_count: int, directory: Path, recipe: str, skipped_commands: list[str]) -> None:
    labels = write_source(source := directory / f"source-{image_count}", image_count)
    generate_source(new_source := directory / f"new-{image_count}", range(image_count, 2 * image_count))
    sites = ["--site", f"north={source}", "--site", f"south={new_source}", "--budget", "16"]
    for name, arguments in {
        "ingest": ["ingest", source],
        "run": ["run", source, "--recipe", recipe],
        "promote": ["promote", "challenger", "--override", "only timed"],
        "versions": ["versions"],
        "export": ["export", directory / f"export-{image_count}"],
        "agreement": ["agreement", labels],
        "forget": ["forget", "first"],  # Before `federate` creates a site with the same patient id.
        "evaluate": ["evaluate", new_source],
        "adapt": ["adapt", new_source, "--site", "south"],
        "study": ["study", "transfer", source, new_source, "--recipe", recipe],
        "federate": ["federate", *sites, "--privacy-unit", "group", "--recipe", recipe],
    }.items():
        if name in skipped_commands:
            continue
        home = directory / f"home-{image_count}"
        state_directory = directory / f"state-{image_count}"
        usage = measure_command([OTOFLOW, *arguments], OTOFLOW_HOME=home, XDG_STATE_HOME=state_directory)
        print(
            f"| {image_count} | {name} | {usage.wall_seconds:.1f} | {usage.cpu_seconds:.1f} | "
            f"{usage.peak_mb:.0f} |",
            flush=True,
        )
        for step, (cpu, peak) in usage.steps.items():
            print(f"| {image_count} | {name}: {step} | | {cpu:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--keep", type=Path, help="An empty working directory, which is not deleted.")
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="COMMAND", help="adapt refuses more than 2,000 images."
    )
    arguments = parser.parse_args()
    print("| Images | Command | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for image_count in arguments.sizes:
            time_commands(image_count, arguments.keep or Path(scratch), arguments.recipe, arguments.skip)
