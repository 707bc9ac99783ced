"""Whole-network DP-SGD against Opacus: Fenet5 with group normalisation, 32 patients of one image per step.

A step is everything from pixels to new weights, in single precision: gradients, clipping, noise,
update. otoflow runs a site's code, with cryptographic noise; Opacus uses its faster, non-cryptographic
generator.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import harness

SIZE, BATCH, LABELS, STEPS = 128, 32, 5, 20
# By default glibc returns Opacus's large buffers to the kernel after every step, which slows it.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_MAX_": 0, "MALLOC_TRIM_THRESHOLD_": 1 << 34}


def measure_row(bench: harness.BenchmarkContext) -> Iterator[harness.BenchmarkResult]:
    from otoflow.flare.launchers import SINGLE_INTRAOP_THREAD_ENVIRONMENT

    # By pip, so that its settings can choose PyTorch's small CPU build.
    python = harness.create_peer_environment("opacus", "pip")
    subprocess.run([python, "-m", "pip", "install", "-q", "torch==2.13.0", "opacus==1.6.0"], check=True)
    otoflow_process = harness.measure_command([sys.executable, __file__], **SINGLE_INTRAOP_THREAD_ENVIRONMENT)
    otoflow_result = json.loads(otoflow_process.stdout)
    workload = {"size": SIZE, "batch": BATCH, "steps": STEPS, "network": otoflow_result["network"]}
    opacus_process = harness.measure_command(
        [python, Path(__file__).with_name("dpsgd_opacus.py"), json.dumps(workload)], **MALLOC_ENVIRONMENT
    )
    opacus_result = json.loads(opacus_process.stdout)
    if otoflow_result["weights"] != opacus_result["weights"]:
        raise RuntimeError(
            f"the networks differ: {otoflow_result['weights']} and {opacus_result['weights']} weights"
        )
    yield harness.BenchmarkResult(
        work="Full-network DP-SGD",
        unit="images/s",
        measured=BATCH / statistics.median(otoflow_result["seconds"]),
        peer=BATCH / statistics.median(opacus_result["seconds"]),
        peer_name=f"Opacus 1.6, {opacus_result['mode']}",
        measured_mb=otoflow_process.peak_mb,
        peer_mb=opacus_process.peak_mb,
        must=1.4,
        aim=2.5,
        note="; ".join(
            f"{configuration}: {BATCH / seconds:.0f}"
            for configuration, seconds in opacus_result["tried"].items()
        ),
    )


def time_otoflow() -> None:
    from otoflow.config.recipe import Encoder, Recipe
    from otoflow.federation.client import gradient_factory
    from otoflow.federation.server import initialization
    from otoflow.networks import keras_conversion
    from otoflow.networks.fenet5 import BLOCKS, NORM_GROUP_COUNT
    from otoflow.privacy.gradients import NetworkGradients, flatten_variables
    from otoflow.privacy.noise import add_noise

    recipe = Recipe(encoder=Encoder(backbone="fenet5_gn", image_size=SIZE), output="softmax")
    model = keras_conversion.build_keras_classifier(
        recipe, initialization.create_random_network(recipe, BLOCKS[-1][1], np.full(LABELS, 1 / LABELS))
    )
    gradients = NetworkGradients(model, gradient_factory.create_training_loss(recipe.output, LABELS), views=1)
    rng, weights, seconds = np.random.default_rng(0), flatten_variables(model.trainable_variables), []
    pixels = rng.integers(256, size=(BATCH, 1, SIZE, SIZE, 3), dtype=np.uint8)
    targets = np.eye(LABELS, dtype=np.float32)[rng.integers(LABELS, size=BATCH)]
    for _ in range(STEPS):
        start_time = time.perf_counter()
        gradient_total = gradients(
            lambda unit: [(pixels[unit], targets[unit])], weights, np.ones(BATCH, bool), 1
        )
        weights = weights - 0.01 / BATCH * add_noise(gradient_total.total, gradient_total.clip_norm)[:-1]
        seconds.append(time.perf_counter() - start_time)
    network = {"blocks": BLOCKS, "groups": NORM_GROUP_COUNT, "labels": LABELS}
    print(json.dumps({"network": network, "weights": weights.size, "seconds": seconds}))


if __name__ == "__main__":
    time_otoflow()
