"""Every backbone from its weights to an answer: built, trained centrally and federated, exported and served.

python benchmarks/networks/architectures.py [BACKBONE...] [--timm PYTHON] [--random BACKBONE...]

PYTHON is an interpreter that has timm, whose forward pass each pretrained backbone must match. `--random`
names backbones whose weights cannot be downloaded: timm generates random ones, loaded from a directory.
A few steps on generated images show that a network works, and nothing about its accuracy.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from otoflow.config.backbones import BACKBONES, PRETRAINED_REPOSITORIES, find_weights_directory
from otoflow.config.recipe import Augmentation, Encoder, Recipe, TrainingStage
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.synthetic import generate_site, render_ear_image
from otoflow.federation.client.ingestion import ingest_site
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.plan import FederationSettings, Plan
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.ingestion.ingest import ingest_sources
from otoflow.model.directory import WEIGHTS_FILE, ModelDirectory
from otoflow.model.heat_maps import HeatMapGenerator
from otoflow.model.predictor import Predictor
from otoflow.storage.store import open_store
from otoflow.study.in_process_transport import InProcessTransport

IMAGE_SIZE = 32
PATIENT_COUNT = 16
TOLERANCE = 1e-3
PRIVATE_BACKBONES = ("efficientnet_b0", "fenet5_gn")
COLUMNS = ("Backbone", "Weights", "Parameters", "From timm", "Central", "Federated", "ms at 224")


def compare_with_timm(encoder: Encoder, directory: Path) -> float:
    """Return the largest difference in the last stage's embedding, as a fraction of its largest value."""
    from otoflow.networks.build import build_encoder

    reference = np.load(directory / "reference.npz")
    network = build_encoder(encoder.replace(image_size=reference["pixels"].shape[1], pool="last_stage"))
    return _compute_relative_difference(np.asarray(network(reference["pixels"])), reference["embedding"])


def train_centrally(recipe: Recipe, source: Path, work_directory: Path) -> ModelDirectory:
    from otoflow.training.train import train_model

    store = open_store(str(source.parent / "store"))
    return train_model(
        store,
        ingest_sources(store, [str(source)], Taxonomy.load()).dataset,
        recipe,
        work_directory / "central",
    )


def train_federated(recipe: Recipe, source: Path, work_directory: Path) -> ModelDirectory:
    """Train at one site for two rounds. Noise is slow to sample, so only two backbones add it."""
    from otoflow.federation.server.coordinator import coordinate_run
    from otoflow.federation.server.model_export import write_version

    locations = {
        "source": str(source),
        "store": str(work_directory / "site"),
        "ledger": work_directory / "ledger.db",
    }
    permissions = {"epsilon_budget": 1000, "allow_no_privacy": True, "allow_whole_network": True}
    policy = SitePolicy(name="north", image_capacity=None, **locations, **permissions)
    epsilon = 500 if recipe.encoder.backbone in PRIVATE_BACKBONES else None
    federation = FederationSettings(
        rounds=2, epsilon=epsilon, sample_rate=0.3, labels=("normal", "tympanosclerosis")
    )
    plan = Plan.create_training("run", ["north"], recipe, Taxonomy.load(), federation)
    ingest_site(policy, plan.recipe)
    store = open_store(str(work_directory / "coordinator"))
    coordinate_run(plan, InProcessTransport({"north": Site(policy)}), store)
    return write_version(store, "run", work_directory / "federated")


def check_served_model(model: ModelDirectory, initial_weights: list[np.ndarray]) -> float:
    """Return the relative difference of the served embedding from Keras's. Asserts training and heat maps."""
    import keras

    predictor = Predictor(model)
    output = predictor.run_inference(predictor.decode_image(render_ear_image(["normal"], ear=7)))
    assert np.isfinite(list(predictor.postprocess_output(output).scores.values())).all()
    heat_maps = HeatMapGenerator(model).compute_heat_maps(output.pixels)
    assert np.isfinite(heat_maps).all() and heat_maps.any()
    encoder = keras.saving.load_model(model.path / WEIGHTS_FILE, compile=False).get_layer("encoder")
    assert not np.array_equal(encoder.get_weights()[0], initial_weights[0]), "the first layer did not train"
    return _compute_relative_difference(output.embedding, np.asarray(encoder(output.pixels[None]))[0])


def measure_milliseconds(encoder: Encoder) -> float:
    """Return the CPU milliseconds for one image through the exported graph."""
    from otoflow.features.extraction import compute_embedding

    times = []
    for _ in range(8):
        start = time.process_time()
        compute_embedding(encoder, np.full((encoder.image_size, encoder.image_size, 3), 100, np.uint8))
        times.append(time.process_time() - start)
    return 1000 * min(times)


def _compute_relative_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    difference = float(np.abs(actual - expected).max() / np.abs(expected).max())
    assert difference < TOLERANCE, f"they differ by {difference:.2g}"
    return difference


def measure_backbone(backbone: str, source: Path, timm: Path | None, random: bool) -> list[str]:
    import tensorflow as tf

    from otoflow.networks.build import build_encoder

    # Optimising a deep network's graph takes longer than the few steps that it then runs.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    with tempfile.TemporaryDirectory() as scratch:
        work_directory = Path(scratch)
        is_compared = timm and backbone in PRETRAINED_REPOSITORIES
        if is_compared:
            command = [
                timm,
                Path(__file__).with_name("timm_reference.py"),
                work_directory,
                PRETRAINED_REPOSITORIES[backbone],
            ]
            subprocess.run([*command, *([] if random else [find_weights_directory(backbone)])], check=True)
        encoder = Recipe.load(
            f"encoder: {{backbone: {backbone}, weights: {work_directory if random else ''}}}"
        ).encoder
        recipe = Recipe(
            encoder=encoder.replace(image_size=IMAGE_SIZE, enhance=not encoder.pretrained),
            augmentation=Augmentation(views=0),
            stages=[TrainingStage(train="all", epochs=1, batch_size=16)],
        )
        initial_weights = build_encoder(recipe.encoder).get_weights()
        if random:
            weights_origin = "random, from a directory"
        else:
            weights_origin = "ImageNet" if encoder.pretrained else "none"
        return [
            f"`{backbone}`",
            weights_origin,
            f"{sum(weight.size for weight in initial_weights) / 1e6:.1f} M",
            _format_cell(lambda: f"{compare_with_timm(encoder, work_directory):.0e}") if is_compared else "",
            _format_cell(
                lambda: format(
                    check_served_model(train_centrally(recipe, source, work_directory), initial_weights),
                    ".0e",
                )
            ),
            _format_cell(
                lambda: format(
                    check_served_model(train_federated(recipe, source, work_directory), initial_weights),
                    ".0e",
                )
            ),
            _format_cell(lambda: f"{measure_milliseconds(encoder):.0f}"),
        ]


def _format_cell(measure) -> str:
    try:
        return measure()
    except Exception:
        traceback.print_exc()
        return "FAILED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backbones", nargs="*", default=BACKBONES)
    parser.add_argument("--timm", type=Path)
    parser.add_argument("--random", nargs="+", default=())
    arguments = parser.parse_args()
    if arguments.random and not arguments.timm:
        parser.error("--random needs --timm")
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    failed = False
    # Keras never frees memory, so the worker process is replaced periodically.
    executor = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=4)
    with tempfile.TemporaryDirectory() as scratch, executor:
        os.environ["OTOFLOW_CACHE"] = str(Path(scratch, "cache"))
        source = generate_site(Path(scratch, "images"), PATIENT_COUNT)
        for backbone in arguments.backbones:
            cells = executor.submit(
                measure_backbone, backbone, source, arguments.timm, backbone in arguments.random
            ).result()
            print("|", " | ".join(cells), "|", flush=True)
            failed |= "FAILED" in cells
    sys.exit(failed)


if __name__ == "__main__":
    main()
