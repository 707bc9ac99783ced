"""Accuracy and round time with shared noise: python benchmarks/federation/secure_aggregation.py DATA

The benchmark's groups are divided evenly among the sites, which run a real site's code in this process, with
ledgers that store nothing. Each run's noise pays for all its releases. The held-out fold is scored exactly.
A round's time is the CPU time of the coordinator and all the sites together, which real sites would share.
"""

import argparse
import json
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.folds import FOLDS, LABELS, build_dataset, load_rows
from otoflow.config.recipe import Recipe
from otoflow.data.dataset import DataSet
from otoflow.features.extraction import extract_image_features, warm_feature_cache
from otoflow.federation.protocol.plan import FederationSettings
from otoflow.storage.store import Store, open_store
from otoflow.study import simulation
from otoflow.study.splits import ClientPartition


def create_arms(site_count: int) -> dict[str, tuple[ClientPartition, dict[str, object]]]:
    """Return each arm's partition and settings, by name."""
    partition = ClientPartition(scheme="iid", count=site_count)
    masked = {"secure_aggregation": True}
    return {
        "two hospitals, full noise": (ClientPartition(scheme="hospital"), {}),
        "full noise": (partition, {}),
        "shared noise, all honest": (partition, masked),
        "shared noise, half honest": (partition, masked | {"honest_sites": (site_count + 1) // 2}),
    }


def run_fold(
    store: Store,
    dataset: DataSet,
    recipe: Recipe,
    partition: ClientPartition,
    settings: FederationSettings,
    seed: int,
) -> tuple[list[bool], np.ndarray]:
    """Return whether each test image's first-ranked label is correct, and the CPU seconds of each round."""
    clients = partition.partition_samples(dataset, seed)
    plan = simulation.create_plan(dataset, list(clients), recipe, settings)
    round_end_times: list[float] = []
    checkpoint = simulation.simulate_federation(
        store, dataset, clients, plan, lambda _: round_end_times.append(time.process_time())
    )
    test_samples = [sample for sample in dataset.samples if sample.split == "test"]
    features = extract_image_features(store, [sample.image for sample in test_samples], recipe.encoder)
    spec = checkpoint.metadata.spec
    rank_keys = spec.compute_rank_keys(spec.compute_scores(checkpoint.network.compute_logits(features)))
    is_correct = [
        spec.labels[column] in sample.present
        for column, sample in zip(rank_keys.argmax(1), test_samples, strict=True)
    ]
    return is_correct, np.diff(round_end_times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains benchmark.csv")
    parser.add_argument("--epsilon", type=float, nargs="+", default=[8, 3])
    parser.add_argument("--sites", type=int, default=25)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    store, recipe = open_store(), Recipe.load("default")
    rows = load_rows(arguments.data, store)
    warm_feature_cache(store, [row.image for row in rows], recipe.encoder, recipe.augmentation)
    datasets = [
        build_dataset([row for row in rows if row.fold != fold], [row for row in rows if row.fold == fold])
        for fold in FOLDS
    ]
    arms = create_arms(arguments.sites)
    for epsilon in arguments.epsilon:
        outcomes = {name: defaultdict(list) for name in arms}
        round_seconds = defaultdict(list)
        for repeat in range(arguments.repeats):
            for dataset in datasets:
                for name, (partition, overrides) in arms.items():
                    settings = FederationSettings(epsilon=epsilon, labels=LABELS, **overrides)
                    is_correct, seconds = run_fold(store, dataset, recipe, partition, settings, repeat)
                    outcomes[name][repeat] += is_correct
                    round_seconds[name].extend(seconds)
        for name in arms:
            accuracies = [np.mean(is_correct) for is_correct in outcomes[name].values()]
            result = {
                "epsilon": epsilon,
                "arm": name,
                "accuracy": round(np.mean(accuracies), 4),
                "runs": np.round(accuracies, 4).tolist(),
                "round_seconds": round(np.median(round_seconds[name]), 4),
            }
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
