"""Whether reply times reveal one patient with many images: `python benchmarks/federation/reply_timing.py`.

Two sites of generated images differ by that patient. Each is asked in turn for a round with a new
augmentation seed, which makes it encode every image again. An AUC of 0.5 means that the times reveal nothing.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import stats

from otoflow.config.recipe import Augmentation, Encoder, Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.federation.client.ingestion import ingest_site
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.encoder_compatibility import get_feature_width
from otoflow.federation.protocol.messages import (
    Compatibility,
    SiteReply,
    SiteRequest,
    Task,
    pack_message,
    unpack_message,
)
from otoflow.federation.protocol.plan import FederationSettings, Plan
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.images.public_images import generate_public_image

RECIPE = Recipe(encoder=Encoder(image_size=64, pool="last_stage"), augmentation=Augmentation(views=1))
OTHER_PATIENT_COUNT = 10
TARGET_IMAGE_COUNT = 15
IMAGE_CAPACITY = 50


def create_site(directory: Path, target_image_count: int) -> SitePolicy:
    source = directory / "source"
    source.mkdir(parents=True)
    patient_ids = [f"patient-{index}" for index in range(OTHER_PATIENT_COUNT)]
    rows = ["image,patient,labels"]
    for index, patient_id in enumerate(patient_ids + ["target"] * target_image_count):
        Image.fromarray(generate_public_image(index, 224)).save(source / f"{index}.jpg")
        rows.append(f"{index}.jpg,{patient_id},normal")
    (source / "labels.csv").write_text("\n".join(rows))
    policy = SitePolicy(
        name="north",
        source=str(source),
        store=str(directory / "store"),
        ledger=directory / "ledger.db",
        epsilon_budget=1000,
        test_share=0,
    )
    ingest_site(policy, RECIPE)
    return policy


def create_request(seed: int) -> bytes:
    recipe = RECIPE.replace(augmentation=RECIPE.augmentation.replace(seed=seed))
    plan = Plan.create_training(
        f"run-{seed}", ["north"], recipe, Taxonomy.load(), FederationSettings(epsilon=1, rounds=1)
    )
    task, width = Task(step="round", round=1, labels=("normal",)), get_feature_width(recipe)
    arrays = {"scale": np.ones(width), "offset": np.zeros(width), "weights": np.zeros(width + 1)}
    return pack_message(
        SiteRequest(plan=plan, compatibility=Compatibility.from_plan(plan), task=task), arrays
    )


def time_reply(site: Site, request: bytes) -> tuple[float, float]:
    """Return the elapsed seconds and the processor seconds of one reply."""
    started_at, processor_started_at = time.monotonic(), time.process_time()
    reply = site.handle_request(request)
    durations = time.monotonic() - started_at, time.process_time() - processor_started_at
    if refusal := unpack_message(SiteReply, reply, "the reply")[0].refusal:
        raise RuntimeError(f"the site refused with {refusal}")
    return durations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30, help="requests to each site at each capacity")
    trial_count = parser.parse_args().trials
    seeds = iter(range(1, 2 * trial_count + 1))
    with tempfile.TemporaryDirectory() as directory:
        policies = [create_site(Path(directory, str(count)), count) for count in (TARGET_IMAGE_COUNT, 0)]
        for capacity in (None, IMAGE_CAPACITY):
            sites = [Site(policy.replace(image_capacity=capacity)) for policy in policies]
            requests = [create_request(next(seeds)) for _ in range(trial_count)]
            durations = np.array([[time_reply(site, request) for site in sites] for request in requests])
            for name, (present, absent) in zip(("reply", "processor"), durations.T, strict=True):
                result = stats.mannwhitneyu(present, absent)
                print(
                    f"image_capacity {capacity}, {name} time: AUC {result.statistic / trial_count**2:.2f} "
                    f"(p = {result.pvalue:.2g}); median {np.median(present):.2f} s with the patient, "
                    f"{np.median(absent):.2f} s without",
                    flush=True,
                )


if __name__ == "__main__":
    main()
