"""Nested cross-validation of a preset's settings: python benchmarks/training/selection.py DATA [PRESET]

Each fold is scored with the settings that did best within the other four, so it does not influence them.
"""

import argparse
import json
from itertools import combinations, product
from pathlib import Path

import numpy as np
from sklearn.metrics import accuracy_score, f1_score

from benchmarks.folds import FOLDS, LABELS, BenchmarkRow, build_dataset, load_rows
from otoflow.config.recipe import Recipe
from otoflow.features.extraction import extract_image_features
from otoflow.parallel import limit_blas_threads
from otoflow.storage.store import Store, open_store
from otoflow.training.train import fit_frozen_model

CANDIDATES = {
    "default": [
        f"{{encoder: {{image_size: {size}}}, augmentation: {{views: {view_count}}}}}"
        for size, view_count in product((128, 160, 224), (0, 2))
    ],
    "accurate": [
        f"{{encoder: {{backbone: convnext_tiny, image_size: {size}, stage_count: {stage_count}}}, "
        f"augmentation: {{views: {view_count}}}}}"
        for size, stage_count, view_count in (*product((96, 128), (3, "null"), (0,)), (128, 3, 2))
    ],
}


def predict_top_labels(
    store: Store, recipe: Recipe, rows: list[BenchmarkRow], held_out_folds: tuple[int, ...]
) -> np.ndarray:
    """Return every row's top label, from a head trained on none of `held_out_folds`."""
    fitted = fit_frozen_model(
        store, build_dataset([row for row in rows if row.fold not in held_out_folds], []), recipe
    )
    logits = fitted.network.compute_logits(
        extract_image_features(store, [row.image for row in rows], recipe.encoder)
    )
    return np.array(fitted.spec.labels)[fitted.spec.compute_scores(logits).argmax(1)]


def compute_metrics(targets: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    macro_f1 = f1_score(targets, predicted, labels=LABELS, average="macro")
    return {"accuracy": round(accuracy_score(targets, predicted), 4), "macro_f1": round(macro_f1, 4)}


def select_recipes(store: Store, candidates: list[str], rows: list[BenchmarkRow]) -> list[str]:
    """Return, for each fold, the candidate with the best accuracy plus macro F1 within the other folds."""
    targets, folds = np.array([row.label for row in rows]), np.array([row.fold for row in rows])
    merits = np.empty((len(FOLDS), len(candidates)))
    for index, candidate in enumerate(candidates):
        inner_predictions = np.empty((len(FOLDS), len(rows)), object)
        for pair in combinations(FOLDS, 2):
            predicted = predict_top_labels(store, Recipe.load(candidate), rows, pair)
            for outer, inner in (pair, pair[::-1]):
                inner_predictions[outer, folds == inner] = predicted[folds == inner]
        for outer in FOLDS:
            metrics = compute_metrics(targets[folds != outer], inner_predictions[outer, folds != outer])
            merits[outer, index] = sum(metrics.values())
    return [candidates[index] for index in merits.argmax(1)]


@limit_blas_threads()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains benchmark.csv")
    parser.add_argument("preset", nargs="?", choices=CANDIDATES, default="default")
    arguments = parser.parse_args()
    store = open_store()
    rows = load_rows(arguments.data, store)
    targets, folds = np.array([row.label for row in rows]), np.array([row.fold for row in rows])

    chosen = select_recipes(store, CANDIDATES[arguments.preset], rows)
    predicted = np.empty(len(rows), object)
    for fold, candidate in zip(FOLDS, chosen, strict=True):
        top_labels = predict_top_labels(store, Recipe.load(candidate), rows, (fold,))
        predicted[folds == fold] = top_labels[folds == fold]
    print(json.dumps({"chosen": chosen} | compute_metrics(targets, predicted)))


if __name__ == "__main__":
    main()
