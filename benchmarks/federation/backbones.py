"""Federate, export and serve each backbone: python benchmarks/federation/backbones.py [NAME...]

An integration check on a few generated images at 64 pixels; it measures no accuracy. A pretrained
backbone trains its head for one round and every layer for another.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path
from typing import get_args

import numpy as np

from otoflow.config.backbones import BACKBONES
from otoflow.config.recipe import Augmentation, Encoder, Recipe, TrainingStage
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.synthetic import CAMERAS, generate_site, render_ear_image
from otoflow.errors import OtoflowError
from otoflow.federation.client.ingestion import ingest_site
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.plan import FederationSettings, Plan, Strategy
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.federation.server.coordinator import coordinate_run
from otoflow.federation.server.model_export import write_version
from otoflow.model.predictor import Predictor
from otoflow.storage.store import open_store
from otoflow.study.in_process_transport import InProcessTransport


def compute_served_logit_error(backbone: str, settings: FederationSettings, directory: Path) -> float:
    """Return the largest difference between the served logits and those of the coordinator's head."""
    encoder = Encoder(backbone=backbone, image_size=64)
    recipe = Recipe(encoder=encoder, augmentation=Augmentation(views=1), stages=(TrainingStage(train="all"),))
    policy = SitePolicy(
        name="north",
        image_capacity=None,
        source=str(generate_site(directory / "images", 8, CAMERAS["north"])),
        store=str(directory / "site"),
        ledger=directory / "ledger.db",
        epsilon_budget=8,
        allow_no_privacy=True,
    )
    ingest_site(policy, recipe)
    store = open_store(directory / "store")
    plan = Plan.create_training("run", ["north"], recipe, Taxonomy.load(), settings)
    network = coordinate_run(plan, InProcessTransport({"north": Site(policy)}), store).network
    predictor = Predictor(write_version(store, "run", directory / "model"))
    inference_output = predictor.run_inference(
        predictor.decode_image(render_ear_image(["earwax_plug"], ear=7))
    )
    return float(np.abs(inference_output.logits - network.compute_logits(inference_output.embedding)).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="*", default=BACKBONES)
    parser.add_argument("--every-way", action="store_true", help="run every strategy and ε, not one each")
    arguments = parser.parse_args()
    configurations = list(itertools.product(get_args(Strategy), [None, 8]))
    runs = (
        itertools.product(arguments.backbones, configurations)
        if arguments.every_way
        else zip(
            arguments.backbones,
            itertools.cycle(configurations[::3] + configurations[1::3] + configurations[2::3]),
            strict=False,
        )
    )
    for backbone, (strategy, epsilon) in runs:
        settings = FederationSettings(
            epsilon=epsilon, strategy=strategy, rounds=2, labels=("normal", "earwax_plug")
        )
        start_time = time.monotonic()
        with tempfile.TemporaryDirectory() as directory:
            try:
                outcome = (
                    f"served to within {compute_served_logit_error(backbone, settings, Path(directory)):.0e}"
                )
            except OtoflowError as error:
                outcome = f"FAILED: {error}"
        print(
            f"{backbone}, {strategy}, ε = {epsilon}: {outcome} ({time.monotonic() - start_time:.0f} s)",
            flush=True,
        )


if __name__ == "__main__":
    main()
