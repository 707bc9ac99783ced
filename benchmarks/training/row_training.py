"""Images to a registered model, and fine-tuning, each against `plain_keras.py` on the same splits.

python benchmarks/training/row_training.py PRECISION SOURCE...    prints each fine-tuning epoch's seconds
"""

import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.special import logit
from sklearn.metrics import f1_score

from benchmarks.harness import (
    OTOFLOW,
    BenchmarkContext,
    BenchmarkResult,
    ResourceUsage,
    create_peer_environment,
    measure_command,
)
from otoflow import progress
from otoflow.array_types import Floats
from otoflow.config.backbones import find_weights_directory
from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import DataSet, build_target_matrix, get_image_key
from otoflow.evaluation.inference import compute_sample_logits
from otoflow.ingestion.ingest import ingest_sources
from otoflow.model.directory import ModelDirectory
from otoflow.model.predictor import Predictor
from otoflow.storage.store import open_store
from otoflow.training.train import train_model

SCRIPT_DIRECTORY = Path(__file__).parent
PEER_EPOCHS, QUICK_PEER_EPOCHS = (5, 10), (2, 2)
"""Epoch counts of the head and of all layers."""
TIMED_EPOCHS = 3
"""The first traces the network on both sides, and is left out of the rate."""


def measure_row(bench: BenchmarkContext) -> Iterator[BenchmarkResult]:
    pins = ["--constraints", SCRIPT_DIRECTORY.parents[1] / "requirements.lock"]
    python = create_peer_environment("keras", "tensorflow", "keras", "keras-hub", "safetensors", *pins)
    for backbone in ("resnet50", Recipe.load("default").encoder.backbone):  # No side waits for a download.
        find_weights_directory(backbone)

    def measure_cold_run(home: str) -> ResourceUsage:
        variables = {
            "OTOFLOW_HOME": bench.work_directory / home,
            "OTOFLOW_CACHE": bench.work_directory / "converted",
        }
        return measure_command([OTOFLOW, "run", *bench.sources], **variables)

    # Another row, or an earlier run with --keep, may have created these.
    for name_to_remove in ("first-home", "home", "converted"):
        shutil.rmtree(bench.work_directory / name_to_remove, ignore_errors=True)
    first_run, warm_cache_run = measure_cold_run("first-home"), measure_cold_run("home")
    print(
        f"otoflow run took {warm_cache_run.wall_seconds:.1f} s. Plain Keras takes minutes.",
        file=sys.stderr,
        flush=True,
    )
    store, model = open_store(bench.get_home() / "store"), ModelDirectory.open(bench.get_model_directory())
    dataset, labels = DataSet.load(store, model.spec.dataset), model.spec.labels
    table = {
        split: {
            "paths": [f"{store.uri}/{get_image_key(sample.image)}" for sample in dataset.get_split(split)],
            "targets": (build_target_matrix(dataset.get_split(split), labels) == 1).astype(int).tolist(),
        }
        for split in ("train", "validation", "test")
    }
    (file := bench.work_directory / "table.json").write_text(json.dumps(table))
    weights = find_weights_directory("resnet50")
    peer_epochs = QUICK_PEER_EPOCHS if bench.is_quick else PEER_EPOCHS
    peer = measure_command(
        [python, SCRIPT_DIRECTORY / "plain_keras.py", file, weights, bench.work_directory, *peer_epochs]
    )
    peer_output = json.loads(peer.stdout.splitlines()[-1])
    peer_seconds = peer.wall_seconds
    for key, epoch_count in zip(("head_seconds", "all_seconds"), PEER_EPOCHS, strict=True):
        peer_seconds += min(peer_output[key]) * (epoch_count - len(peer_output[key]))

    expected_targets = np.array(table["test"]["targets"])
    scores = model.spec.compute_scores(
        compute_sample_logits(store, Predictor(model), dataset.get_split("test"))
    )
    # Its loss balances each label, so the peer is also scored with the labels' prior log-odds restored.
    logits, prior_log_odds = np.array(peer_output["scores"]), logit(np.mean(table["train"]["targets"], 0))
    otoflow_scores, peer_scores = (
        _compute_accuracy_and_f1(expected_targets, scores),
        max(
            _compute_accuracy_and_f1(expected_targets, logits),
            _compute_accuracy_and_f1(expected_targets, logits + prior_log_odds),
        ),
    )
    note = (
        f"Accuracy / macro F1 of the top finding on the same {expected_targets.any(1).sum()} test images: "
        f"otoflow {otoflow_scores[0]:.3f} / {otoflow_scores[1]:.3f}, "
        f"Keras {peer_scores[0]:.3f} / {peer_scores[1]:.3f}"
    )
    name = "method A in plain Keras, {} + {} epochs".format(*PEER_EPOCHS)
    if bench.is_quick:
        name += ", extrapolated from {} + {}".format(*peer_epochs)
        note += " (after the shortened training, so this does not compare accuracy)"
    for description, usage, must, aim, remark in (
        ("Directories to a registered model, empty home", warm_cache_run, 18, 30, note),
        (
            "The same at a machine's first run",
            first_run,
            8,
            20,
            "With converting the backbone, which happens once",
        ),
    ):
        yield BenchmarkResult(
            work=description,
            unit="s",
            measured=usage.wall_seconds,
            measured_mb=usage.peak_mb,
            must=must,
            aim=aim,
            peer=peer_seconds,
            peer_mb=peer.peak_mb,
            peer_name=name,
            note=remark,
            as_accurate=bool(otoflow_scores[0] >= peer_scores[0]),
        )
    if bench.is_quick:
        return

    image_count = len(table["train"]["paths"])
    for requested_precision in ("auto", "float32"):
        command = [sys.executable, __file__, requested_precision, *bench.sources]
        tuned = measure_command(command, OTOFLOW_HOME=bench.work_directory / "first-home")
        precision, seconds = json.loads(tuned.stdout)
        rates = [
            image_count / statistics.mean(epoch_seconds[1:] or epoch_seconds)
            for epoch_seconds in (seconds, peer_output["all_seconds"])
        ]
        yield BenchmarkResult(
            *(f"Method A's fine-tuning, in {precision}", "images/s", rates[0], tuned.peak_mb, 1, 2),
            *(rates[1], peer.peak_mb, "plain Keras `fit`, in float32"),
            note=f"Whole epochs after the first, with validation and `precision: {requested_precision}`",
        )
        if precision == "float32":
            break


def _compute_accuracy_and_f1(expected_targets: Floats, scores: Floats) -> tuple[float, float]:
    """Return accuracy and macro F1. An image is correct if the top finding is among its findings."""
    expected_targets, predicted = (
        expected_targets[expected_targets.any(1)],
        scores[expected_targets.any(1)].argmax(1),
    )
    expected = np.where(
        expected_targets[np.arange(len(predicted)), predicted], predicted, expected_targets.argmax(1)
    )
    macro = f1_score(expected, predicted, labels=np.unique(expected), average="macro")
    return np.mean(expected == predicted), macro


def time_epochs(precision: str, sources: list[str]) -> None:
    store, recipe = open_store(), Recipe.load("method-a")
    recipe = recipe.replace(
        stages=[recipe.stages[-1].replace(epochs=TIMED_EPOCHS, patience=TIMED_EPOCHS + 1)],
        precision=precision,
    )
    timestamps: dict[str, dict[int, float]] = {}

    def record_timestamp(task: str, done: int, total: int) -> None:
        if task.startswith("Training every layer") and done * TIMED_EPOCHS % total == 0:
            timestamps.setdefault(task.split()[-1], {}).setdefault(done, time.monotonic())

    with tempfile.TemporaryDirectory() as directory, progress.listening(record_timestamp):
        train_model(store, ingest_sources(store, sources, Taxonomy.load()).dataset, recipe, Path(directory))
    actual_precision, epoch_end_times = timestamps.popitem()
    print(json.dumps([actual_precision, np.diff(list(epoch_end_times.values())).tolist()]))


if __name__ == "__main__":
    time_epochs(sys.argv[1], sys.argv[2:])
