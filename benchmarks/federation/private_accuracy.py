"""Five-fold federated accuracy on the two public sets: python benchmarks/federation/private_accuracy.py DATA

Each hospital is a site, and the benchmark's group is the privacy unit. Every fold and repeat has a
fresh ledger and is charged for a whole run. The held-out fold is scored exactly, outside the protocol.
With --nested, each fold's calibration settings are selected by cross-validation within its training folds.
"""

import argparse
import csv
import itertools
import json
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import numpy as np
from sklearn.metrics import accuracy_score, f1_score

from benchmarks.folds import FOLDS, LABELS, BenchmarkRow, compute_calibration_error, load_rows
from otoflow import settings
from otoflow.array_types import Floats
from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.site_manifest import SITE_MANIFEST_KEY, SiteManifest
from otoflow.features.extraction import extract_image_features
from otoflow.federation.client.ingestion import compute_split, ingest_site
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.plan import FederationSettings, Plan
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.federation.server.checkpoint import FederatedCheckpoint
from otoflow.federation.server.coordinator import fit_decisions, run_training_rounds
from otoflow.federation.server.site_connection import SiteConnection
from otoflow.federation.statistics.calibration import CalibrationSettings, get_default_settings
from otoflow.privacy.ledger_replica import ANCHOR_KEY, ENTRIES_PREFIX
from otoflow.storage.store import open_store
from otoflow.study.in_process_transport import InProcessTransport

CANDIDATE_SETTINGS = [
    CalibrationSettings(*values)
    for values in itertools.product((0.25, 0.5), (0.05, 0.1), (0.2, 0.4, 0.6), (0, 0.5, 1))
]
PredictionFunction = Callable[[CalibrationSettings], Floats]
"""Maps calibration settings to one model's scores and rank keys [2, images, LABELS]."""


def enrol_site(
    data: Path, name: str, rows: list[BenchmarkRow], directory: Path, test_share: float
) -> SitePolicy:
    """Enrol `rows` at site `name`, with a new ledger, and return its policy."""
    with (directory / f"{name}.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "labels", "patient"])
        writer.writerows((row.path.relative_to(data / name), row.label, row.group) for row in rows)
    policy = SitePolicy(
        name=name,
        source=str(data / name),
        labels=str(directory / f"{name}.csv"),
        store=str(settings.get_home_directory() / "benchmark-sites" / name),
        ledger=directory / f"{name}.ledger",
        epsilon_budget=1000,
        allow_no_privacy=True,
        test_share=test_share,
        image_capacity=None,
    )
    for key in (ANCHOR_KEY, ENTRIES_PREFIX, SITE_MANIFEST_KEY):
        open_store(policy.store).delete(key)
    policy.ledger.unlink(missing_ok=True)
    ingest_site(policy)
    return policy


def create_uncharged_site(policy: SitePolicy) -> Site:
    """Return the site with a new ledger, and the splits that follow from that ledger's key."""
    store = open_store(policy.store)
    store.delete(ANCHOR_KEY)
    store.delete(ENTRIES_PREFIX)
    policy.ledger.unlink()
    ledger, manifest = policy.open_ledger(), SiteManifest.read(store)
    ledger.enrol_units(
        {
            unit: [labelled_image.image for labelled_image in unit_images]
            for unit, unit_images in manifest.pictures.items()
        }
    )
    splits = {unit: compute_split(ledger.key, unit, policy) for unit in manifest.splits}
    store.write(SITE_MANIFEST_KEY, manifest.replace(splits=splits).to_json())
    return Site(policy)


def train_model(
    policies: list[SitePolicy], recipe: Recipe, federation: FederationSettings
) -> FederatedCheckpoint:
    sites = {policy.name: create_uncharged_site(policy) for policy in policies}
    plan = Plan.create_training("benchmark", list(sites), recipe, Taxonomy.load(), federation)
    with tempfile.TemporaryDirectory() as directory:
        store = open_store(directory)
        return run_training_rounds(
            plan, SiteConnection(plan, InProcessTransport(sites), store), store, lambda _: None
        )


def create_predictor(checkpoint: FederatedCheckpoint, features: Floats) -> PredictionFunction:
    logits = checkpoint.network.compute_logits(features)

    def predict(calibration_settings: CalibrationSettings) -> Floats:
        spec = checkpoint.metadata.spec.replace(decisions=fit_decisions(checkpoint, calibration_settings))
        scores = spec.compute_scores(logits)
        return np.stack([scores, spec.compute_rank_keys(scores)])

    return predict


def compute_metrics(targets: np.ndarray, predictions: Floats) -> dict[str, float]:
    scores, rank_keys = predictions
    predicted = rank_keys.argmax(1)
    errors = {
        f"calibration_error/{label}": compute_calibration_error(scores[:, column], targets == column)
        for column, label in enumerate(LABELS)
    }
    return {
        "accuracy": accuracy_score(targets, predicted),
        "macro_f1": f1_score(targets, predicted, average="macro"),
        "accuracy_by_score": accuracy_score(targets, scores.argmax(1)),
        "worst_calibration_error": max(errors.values()),
    } | errors


def combine_folds(folds: np.ndarray, predictions_by_fold: dict[int, Floats]) -> Floats:
    """Return each image's prediction from the model that held out its fold, and NaN for other folds."""
    combined = np.full((2, len(folds), len(LABELS)), np.nan)
    for fold, predictions in predictions_by_fold.items():
        combined[:, folds == fold] = predictions[:, folds == fold]
    return combined


def select_settings(
    outer_fold: int,
    models: dict[frozenset[int], list[PredictionFunction]],
    folds: np.ndarray,
    targets: np.ndarray,
) -> CalibrationSettings:
    """Return the best of `CANDIDATE_SETTINGS`, from models and images that exclude `outer_fold`."""
    inner_folds, is_inner = [fold for fold in FOLDS if fold != outer_fold], folds != outer_fold

    def compute_objective(candidate: CalibrationSettings) -> float:
        total = 0.0
        for predictors in zip(*(models[frozenset([outer_fold, fold])] for fold in inner_folds), strict=True):
            by_fold = {
                fold: predict(candidate) for fold, predict in zip(inner_folds, predictors, strict=True)
            }
            metrics = compute_metrics(targets[is_inner], combine_folds(folds, by_fold)[:, is_inner])
            accuracy = metrics["accuracy"] + metrics["accuracy_by_score"]
            total += accuracy + metrics["macro_f1"] - 2 * metrics["worst_calibration_error"]
        return total

    return max(CANDIDATE_SETTINGS, key=compute_objective)


def summarize_runs(
    models: dict[frozenset[int], list[PredictionFunction]],
    settings_by_fold: dict[int, CalibrationSettings],
    folds: np.ndarray,
    targets: np.ndarray,
) -> dict[str, object]:
    runs = []
    for predictors in zip(*(models[frozenset([fold])] for fold in FOLDS), strict=True):
        by_fold = {
            fold: predict(settings_by_fold[fold]) for fold, predict in zip(FOLDS, predictors, strict=True)
        }
        runs.append(compute_metrics(targets, combine_folds(folds, by_fold)))
    return {
        name: {
            "mean": round(np.mean([run[name] for run in runs]), 4),
            "runs": [round(run[name], 4) for run in runs],
        }
        for name in runs[0]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains benchmark.csv")
    parser.add_argument("--epsilon", nargs="+", default=["8", "3", "none"])
    parser.add_argument("--strategy", nargs="+", default=["fedsgd"])
    parser.add_argument("--recipe", type=Recipe.load, default="default", help="one that trains only a head")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--test-share", type=float, default=0, help="each site's test split share (otoflow: 0.15)"
    )
    parser.add_argument("--nested", action="store_true", help="also select settings in the training folds")
    arguments = parser.parse_args()
    data_directory, store = arguments.data.resolve(), open_store()
    rows = load_rows(data_directory, store)
    features = extract_image_features(store, [row.image for row in rows], arguments.recipe.encoder)
    folds, targets = np.array([row.fold for row in rows]), np.array([LABELS.index(row.label) for row in rows])

    models: dict[FederationSettings, dict[frozenset[int], list[PredictionFunction]]] = {
        FederationSettings(
            epsilon=None if epsilon_text == "none" else float(epsilon_text), strategy=strategy, labels=LABELS
        ): {}
        for epsilon_text in arguments.epsilon
        for strategy in arguments.strategy
    }
    held_out_sets = [
        *itertools.combinations(FOLDS, 1),
        *(itertools.combinations(FOLDS, 2) if arguments.nested else ()),
    ]
    with tempfile.TemporaryDirectory() as directory:
        for held_out in map(frozenset, held_out_sets):
            training_rows = [row for row in rows if row.fold not in held_out]
            policies = [
                enrol_site(
                    data_directory,
                    name,
                    [row for row in training_rows if row.site == name],
                    Path(directory),
                    arguments.test_share,
                )
                for name in sorted({row.site for row in rows})
            ]
            for federation, by_held_out in models.items():
                by_held_out[held_out] = [
                    create_predictor(train_model(policies, arguments.recipe, federation), features)
                    for _ in range(arguments.repeats)
                ]

    for federation, by_held_out in models.items():
        selections = {"default": dict.fromkeys(FOLDS, get_default_settings(federation.epsilon is not None))}
        if arguments.nested:
            selections["nested"] = {
                fold: select_settings(fold, by_held_out, folds, targets) for fold in FOLDS
            }
        for name, settings_by_fold in selections.items():
            result = {"epsilon": federation.epsilon, "strategy": federation.strategy, "settings": name}
            if name == "nested":
                result["selected"] = list(map(asdict, settings_by_fold.values()))
            print(json.dumps(result | summarize_runs(by_held_out, settings_by_fold, folds, targets)))


if __name__ == "__main__":
    main()
