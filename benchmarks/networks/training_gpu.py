"""The pipeline's own feature extraction and fine-tuning on one GPU, with generated images.

[KERAS_BACKEND=jax] python benchmarks/networks/training_gpu.py RECIPE...

Each recipe's features are extracted on the CPU and on the GPU, and compared. A recipe that fine-tunes is
then trained and exported. Results are printed as lines of JSON.
"""

import argparse
import json
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from otoflow import progress
from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import DataSet
from otoflow.data.synthetic import generate_site
from otoflow.features.extraction import extract_view_features, get_encoder_session, warm_feature_cache
from otoflow.features.gpu_extraction import cache_features_on_gpu
from otoflow.ingestion.ingest import ingest_sources
from otoflow.model.evaluation_results import TrainingHistory
from otoflow.networks.devices import select_gpu_devices
from otoflow.parallel import get_core_count
from otoflow.storage.store import Store, open_store
from otoflow.training.train import train_model
from otoflow.training.views import list_feature_requests


def measure_progress(run: Callable[[], object], task_prefix: str) -> tuple[str, float, float]:
    """Return the name of the last task that starts with `task_prefix`, the seconds that `run` took, and the
    task's progress units per second over its second half, which excludes loading and compilation.
    """
    reports = defaultdict(list)
    start = time.perf_counter()
    with progress.listening(lambda task, done, _: reports[task].append((done, time.perf_counter()))):
        run()
    seconds = time.perf_counter() - start
    task = [name for name in reports if name.startswith(task_prefix)][-1]
    last_count, last_time = reports[task][-1]
    middle_count, middle_time = next(report for report in reports[task] if report[0] >= last_count / 2)
    return task, round(seconds, 1), (last_count - middle_count) / (last_time - middle_time)


def measure_extraction(cpu_store: Store, gpu_store: Store, dataset: DataSet, recipe: Recipe) -> dict:
    request = list_feature_requests(dataset, recipe)[0]
    arguments = (request.images, request.encoder, request.augmentation)
    get_encoder_session(recipe.encoder)  # Converted once per machine, so it is not timed.
    _, cpu_seconds, cpu_rate = measure_progress(lambda: warm_feature_cache(cpu_store, *arguments), "Encoding")
    _, gpu_seconds, gpu_rate = measure_progress(
        lambda: cache_features_on_gpu(gpu_store, request, "Encoding"), "Encoding"
    )
    expected, actual = (extract_view_features(store, *arguments) for store in (cpu_store, gpu_store))
    distances = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return {
        "images": len(request.images),
        "views_per_image": expected.shape[1],
        "cpu_seconds": cpu_seconds,
        "gpu_seconds": gpu_seconds,
        "cpu_images_per_second": round(cpu_rate),
        "gpu_images_per_second": round(gpu_rate),
        "identical_value_fraction": round(float((actual == expected).mean()), 4),
        "max_relative_distance": float(f"{distances.max():.1e}"),
    }


def measure_fine_tuning(store: Store, dataset: DataSet, recipe: Recipe, directory: Path) -> dict:
    # Without early stopping, every reported step is run.
    recipe = recipe.replace(stages=[stage.replace(patience=stage.epochs) for stage in recipe.stages])
    models = []
    task, seconds, step_rate = measure_progress(
        lambda: models.append(train_model(store, dataset, recipe, directory, select_gpu_devices(1))),
        "Training every layer",
    )
    losses = TrainingHistory.from_model(models[0]).curves["validation_loss"]
    return {
        "task": task,
        "seconds": seconds,
        "images_per_second": round(step_rate * recipe.stages[-1].batch_size),
        "validation_loss": np.round(losses, 3).tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipes", nargs="+", type=Recipe.load)
    parser.add_argument("--patients", type=int, default=800)
    arguments = parser.parse_args()
    select_gpu_devices(1)
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        cpu_store = open_store(root / "cpu")
        source = generate_site(root / "site", arguments.patients)
        dataset = ingest_sources(cpu_store, [str(source)], Taxonomy.load()).dataset
        gpu_store = open_store(shutil.copytree(root / "cpu", root / "gpu"))
        for index, recipe in enumerate(arguments.recipes):
            context = {"recipe": recipe.name, "cores": get_core_count()}
            if recipe.encoder.pretrained:
                print(
                    json.dumps(context | measure_extraction(cpu_store, gpu_store, dataset, recipe)),
                    flush=True,
                )
            if recipe.fine_tunes:
                result = measure_fine_tuning(gpu_store, dataset, recipe, root / f"model-{index}")
                print(json.dumps(context | result), flush=True)


if __name__ == "__main__":
    main()
