"""Time and memory of `otoflow ingest` on generated images: the first time, and again after adding 1%.

    python benchmarks/ingestion/scale.py 5000 50000

The images are small, in class directories and without patient ids, so each goes through similarity search.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import harness
from otoflow.data.dataset import DataSet
from otoflow.storage.store import open_store

TINTS = {"normal": (190, 150, 140), "earwax_plug": (170, 120, 50), "acute_otitis_media": (200, 80, 70)}
IMAGE_SIZE, FRAMES_PER_EAR = 96, 2
APERTURE = (np.hypot(*np.mgrid[-1 : 1 : IMAGE_SIZE * 1j, -1 : 1 : IMAGE_SIZE * 1j]) < 0.95)[..., None]


def generate_source(source: Path, numbers: range) -> None:
    """Write textured discs, two frames per ear. They take a fiftieth of the time of the demo's images."""
    for label in TINTS:
        (source / label).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        ear, frame = divmod(number, FRAMES_PER_EAR)
        rng, label = np.random.default_rng(ear), list(TINTS)[ear % len(TINTS)]
        cells = rng.integers(5, 14)
        texture = TINTS[label] + rng.normal(0, 30, (cells, cells, 1)) + rng.normal(0, 10, (cells, cells, 3))
        scene = Image.fromarray(texture.clip(0, 255).astype(np.uint8)).resize(
            (IMAGE_SIZE + 4, IMAGE_SIZE + 4)
        )
        pixels = np.asarray(scene)[4 * frame :, 2 * frame :][:IMAGE_SIZE, :IMAGE_SIZE] * APERTURE
        Image.fromarray(pixels).save(source / label / f"{number}.jpg", quality=90)


def run_ingest_command(source: Path, home: Path) -> tuple[dict[str, float], dict[str, str]]:
    """Run the command. Return its counts and resource usage, and each image's split."""
    usage = harness.measure_command([harness.OTOFLOW, "ingest", source, "--json"], OTOFLOW_HOME=home)
    summary = json.loads(usage.stdout)
    measurements = {
        "images": summary["images"],
        "groups": summary["groups"],
        "set_aside": len(summary["rejected"]),
        "wall_s": round(usage.wall_seconds, 1),
        "cpu_s": round(usage.cpu_seconds, 1),
        "peak_mb": round(usage.peak_mb),
    }
    dataset = DataSet.load(open_store(home / "store"), summary["dataset"])
    return measurements, {sample.image: sample.split for sample in dataset.samples}


def measure_ingestion(image_count: int, directory: Path) -> None:
    source, home = directory / f"source-{image_count}", directory / f"home-{image_count}"
    generate_source(source, range(image_count))
    first, before = run_ingest_command(source, home)
    print(json.dumps({"run": "first"} | first), flush=True)
    generate_source(source, range(image_count, image_count + image_count // 100))
    incremental, after = run_ingest_command(source, home)
    changed_split_count = sum(after.get(image) != split for image, split in before.items())
    cpu_ratio = round(incremental["cpu_s"] / first["cpu_s"], 3)
    print(
        json.dumps(
            {"run": "1% added"}
            | incremental
            | {"of_first_cpu": cpu_ratio, "changed_split": changed_split_count}
        ),
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--keep", type=Path, help="An empty working directory, which is not deleted.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for image_count in arguments.sizes:
            measure_ingestion(image_count, arguments.keep or Path(scratch))
