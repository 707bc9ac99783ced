"""Every backbone on a GPU: agreement with timm, training steps in mixed precision, and images a second.

KERAS_BACKEND=jax python benchmarks/networks/architectures_gpu.py [BACKBONE...]

It needs timm and a Keras backend, and no network: timm generates random weights, loaded from a directory.
Backbones compile in parallel, each in its own process, and are then timed one at a time. Each prints its
results as lines of JSON as soon as it has them.
"""

import argparse
import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from otoflow.config.backbones import BACKBONES, PRETRAINED_REPOSITORIES
from otoflow.config.recipe import Head, Recipe

LABEL_COUNT = 4
STEP_COUNT = 20
MEASUREMENT_SECONDS = 1.0


def check_backbone(backbone: str, work_directory: Path, arguments: argparse.Namespace) -> None:
    def print_result(**values: object) -> None:
        print(json.dumps({"backbone": backbone} | values), flush=True)

    timing_lock = (work_directory / "turn").open("w")
    fcntl.flock(timing_lock, fcntl.LOCK_SH)
    signal.alarm(arguments.timeout)  # A backbone that never compiles must not block the others' timing.
    directory, size, batch = work_directory / backbone, arguments.size, arguments.batch
    expected, pixels = None, np.random.default_rng(0).integers(0, 256, (4, size, size, 3), np.uint8)
    settings = "enhance: true"
    if backbone in PRETRAINED_REPOSITORIES:
        script = Path(__file__).with_name("timm_reference.py")
        subprocess.run(
            [arguments.timm, script, directory, PRETRAINED_REPOSITORIES[backbone], f"--size={size}"],
            check=True,
        )
        reference = np.load(directory / "reference.npz")
        expected, pixels, settings = reference["embedding"], reference["pixels"], f"weights: {directory}"
    recipe = Recipe.load(
        f"encoder: {{backbone: {backbone}, image_size: {size}, pool: last_stage, {settings}}}"
    )

    import keras

    from otoflow.networks.build import build_encoder, build_head

    float32_embedding = build_encoder(recipe.encoder).predict_on_batch(pixels)
    if expected is not None:
        print_result(float32_from_timm=_compute_relative_difference(float32_embedding, expected))
    rows = np.arange(batch) % len(pixels)
    images, targets = keras.ops.convert_to_tensor(pixels[rows]), keras.ops.one_hot(rows, LABEL_COUNT)

    keras.config.set_dtype_policy("mixed_float16")
    encoder = build_encoder(recipe.encoder)
    keras.config.set_dtype_policy("float32")
    print_result(
        mixed_from_float32=_compute_relative_difference(
            encoder.predict_on_batch(images)[: len(pixels)], float32_embedding
        )
    )

    head = build_head(
        Head(),
        LABEL_COUNT,
        float32_embedding.mean(0),
        np.full(float32_embedding.shape[1], float32_embedding.var(0).mean()),
    )
    network = keras.Model(encoder.input, head(encoder.output))
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(1e-4), initial_scale=2**10)
    network.compile(optimizer, keras.losses.CategoricalCrossentropy(from_logits=True))
    initial_weights = encoder.get_weights()[0]
    losses = [float(network.train_on_batch(images, targets)) for _ in range(STEP_COUNT)]
    print_result(
        loss=[losses[0], losses[-1]],
        first_layer_moved=bool((encoder.get_weights()[0] != initial_weights).any()),
    )

    signal.alarm(0)
    fcntl.flock(timing_lock, fcntl.LOCK_EX)
    print_result(
        training_images_a_second=round(
            batch * _measure_steps_per_second(lambda: network.train_on_batch(images, targets))
        ),
        forward_images_a_second=round(
            batch * _measure_steps_per_second(lambda: encoder.predict_on_batch(images))
        ),
        device=str(images.device),
    )


def _compute_relative_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(f"{np.abs(actual - expected).max() / np.abs(expected).max():.1e}")


def _measure_steps_per_second(step: Callable[[], object]) -> float:
    """Both steps return NumPy values, so each has ended on the device when it returns."""
    step()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < MEASUREMENT_SECONDS:
        step()
        count += 1
    return count / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backbones", nargs="*", default=BACKBONES)
    parser.add_argument("--timm", default=sys.executable, help="an interpreter that has timm")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--timeout", type=int, default=600, help="seconds before a backbone is abandoned")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        os.environ["OTOFLOW_CACHE"] = work_directory
        # The processes share the GPU, and float32 must not be rounded to TF32.
        os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
        processes = {
            backbone: get_context("spawn").Process(
                target=check_backbone, args=(backbone, Path(work_directory), arguments)
            )
            for backbone in arguments.backbones
        }
        for process in processes.values():
            process.start()
        for process in processes.values():
            process.join()
    sys.exit(", ".join(f"{name} failed" for name, child in processes.items() if child.exitcode) or 0)


if __name__ == "__main__":
    main()
