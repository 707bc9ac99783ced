"""Accuracy, calibration and transfer on the two public sets: python benchmarks/accuracy.py DATA [RECIPE]

Each fold goes through otoflow's own training, and each held-out file through the predictor.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score

from benchmarks.folds import FOLDS, LABELS, BenchmarkRow, build_dataset, compute_calibration_error, load_rows
from otoflow.array_types import Floats
from otoflow.config.recipe import Recipe
from otoflow.metrics.bootstrap import compute_bootstrap_estimate, draw_bootstrap_weights
from otoflow.model.predictor import Predictor
from otoflow.parallel import map_in_threads
from otoflow.storage.store import Store, open_store
from otoflow.training.checkpoint import get_checkpoint_prefix
from otoflow.training.train import train_model

COVERAGES = (0.9, 0.8)


def compute_accuracy_at_coverage(scores: Floats, targets: np.ndarray, coverage: float) -> float:
    """Return the accuracy on the fraction `coverage` of the images whose top score is highest."""
    answered = np.argsort(-scores.max(1))[: int(coverage * len(scores))]
    return accuracy_score(targets[answered], scores[answered].argmax(1))


def compute_held_out_scores(
    store: Store, recipe: Recipe, training: list[BenchmarkRow], test: list[BenchmarkRow]
) -> Floats:
    """Return calibrated scores [N, LABELS] for the files of `test`; 0 for a label that `training` lacks."""
    with tempfile.TemporaryDirectory() as directory:
        trained = train_model(store, build_dataset(training, test), recipe, Path(directory))
        store.delete(get_checkpoint_prefix(trained.spec))
        predictor = Predictor(trained)
    predictions = map_in_threads(lambda row: predictor.predict(row.path.read_bytes()), test)
    return np.array([[prediction.scores.get(label, 0) for label in LABELS] for prediction in predictions])


def cross_validate(
    store: Store, recipe: Recipe, rows: list[BenchmarkRow], folds: list[int]
) -> dict[str, object]:
    """Return accuracy, macro F1 and calibration error, pooled over the held-out `folds`."""
    test_rows, fold_scores = [], []
    for fold in folds:
        training, test = (
            [row for row in rows if (row.fold == fold) == is_held_out] for is_held_out in (False, True)
        )
        test_rows += test
        fold_scores.append(compute_held_out_scores(store, recipe, training, test))
    scores, targets = np.concatenate(fold_scores), np.array([LABELS.index(row.label) for row in test_rows])
    predicted, weights = scores.argmax(1), draw_bootstrap_weights([row.group for row in test_rows])
    metrics = {
        "accuracy": [accuracy_score(targets, predicted, sample_weight=values) for values in weights],
        "macro_f1": [
            f1_score(targets, predicted, average="macro", sample_weight=values) for values in weights
        ],
    }
    return {name: dict(compute_bootstrap_estimate(np.array(values))) for name, values in metrics.items()} | {
        "calibration_error": compute_calibration_error(scores, np.eye(len(LABELS))[targets]),
        "calibration_error_of_highest": compute_calibration_error(scores.max(1), predicted == targets),
        "accuracy_by_coverage": {
            coverage: compute_accuracy_at_coverage(scores, targets, coverage) for coverage in COVERAGES
        },
        "images": len(test_rows),
    }


def evaluate_transfer(store: Store, recipe: Recipe, rows: list[BenchmarkRow], site: str) -> dict[str, object]:
    """Return the AUC of normal against abnormal at `site`, for a model trained only on the other hospital."""
    training, test = (
        [row for row in rows if (row.site == site) == is_held_out] for is_held_out in (False, True)
    )
    scores = compute_held_out_scores(store, recipe, training, test)[:, LABELS.index("normal")]
    normal, is_in_first_folds = np.array([(row.label == "normal", row.fold < 2) for row in test]).T
    weights = draw_bootstrap_weights([row.group for row in test])
    return {
        "auc": dict(
            compute_bootstrap_estimate(
                np.array(
                    [
                        roc_auc_score(normal, scores, sample_weight=sample_weights)
                        for sample_weights in weights
                    ]
                )
            )
        ),
        "auc_in_folds_0_and_1": roc_auc_score(normal[is_in_first_folds], scores[is_in_first_folds]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains benchmark.csv")
    parser.add_argument("recipe", nargs="?", default="default")
    parser.add_argument("--fold", type=int, choices=FOLDS, help="hold out only this fold, and skip transfer")
    arguments = parser.parse_args()
    store, recipe = open_store(), Recipe.load(arguments.recipe)
    rows = load_rows(arguments.data, store)

    uses_all_folds = arguments.fold is None
    print(json.dumps(cross_validate(store, recipe, rows, [*FOLDS] if uses_all_folds else [arguments.fold])))
    for site in sorted({row.site for row in rows}) if uses_all_folds else ():
        print(json.dumps({"transfer_to": site} | evaluate_transfer(store, recipe, rows, site)))


if __name__ == "__main__":
    main()
