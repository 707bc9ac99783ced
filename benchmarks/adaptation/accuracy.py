"""Accuracy and review rates after adapting with 50 groups.

    python benchmarks/adaptation/accuracy.py DATA EXTERNAL

DATA holds benchmark.csv. EXTERNAL holds web/, in class directories, and endoscopy/not_ear/. Each draw adapts
a base model to 50 random groups of the site, and scores its other groups: those in folds 3 and 4, or every
second file of web/. With --tuning only the remaining images are used; the settings were chosen there.
"""

import argparse
import csv
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.folds import LABELS
from otoflow.adaptation.fitting import fit_adaptation
from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import DataSet, Sample
from otoflow.evaluation.evaluate import evaluate_trained_model
from otoflow.evaluation.inference import create_cached_sample_runner
from otoflow.ingestion.ingest import ingest_sources
from otoflow.model.adaptation import SiteModel
from otoflow.model.directory import SPEC_FILE, ModelDirectory
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.input_filter import ReviewReason
from otoflow.model.predictor import Prediction, Predictor
from otoflow.parallel import limit_blas_threads, map_in_threads
from otoflow.storage.store import Store, open_store
from otoflow.training.train import train_model

GROUP_COUNT = 50
UNLABELABLE_COUNT = 20
FIRST_REPORTING_FOLD = 3
HOSPITALS = ("chile", "turkey")


@dataclass(frozen=True)
class AdaptationCase:
    """A site to adapt to, and the sources that train its base model."""

    base_sources: tuple[str, ...]
    site: str
    samples: list[Sample]
    """The site's images. Those of the split `test` may be scored."""


def load_cases(
    store: Store, data: Path, external: Path, tuning: bool
) -> tuple[DataSet, list[AdaptationCase]]:
    """Return the two hospitals' data set, for the base models, and the sites to adapt to."""
    ingestion = ingest_sources(store, [str(data / hospital) for hospital in HOSPITALS], Taxonomy.load())
    image_hashes = {Path(path): image for image, paths in ingestion.paths.items() for path in paths}
    samples = defaultdict(list)
    with (data / "benchmark.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            is_tuning = int(row["fold"]) < FIRST_REPORTING_FOLD
            if is_tuning or not tuning:
                sample = Sample(
                    image=image_hashes[data / row["path"]],
                    source=row["site"],
                    present=(row["label"],),
                    group=row["group"],
                    split="test" if is_tuning == tuning else "train",
                )
                samples[row["site"]].append(sample)
    cases = [
        AdaptationCase(("turkey",), "chile", samples["chile"]),
        AdaptationCase(("chile",), "turkey", samples["turkey"]),
    ]
    web = ingest_sources(store, [str(external / "web")], Taxonomy.load())
    ears = [sample for sample in web.dataset.samples if {*sample.present} & {*LABELS}]
    paths = sorted(path for sample in ears for path in web.paths[sample.image])
    tuning_images = {sample.image for sample in ears if {*web.paths[sample.image]} & {*paths[::2]}}
    ears = [
        sample.replace(split="test" if (sample.image in tuning_images) == tuning else "train")
        for sample in ears
        if sample.image in tuning_images or not tuning
    ]
    cases.append(AdaptationCase(HOSPITALS, "web", ears))
    return ingestion.dataset, cases


def train_base(store: Store, dataset: DataSet, sources: Sequence[str], directory: Path) -> ModelDirectory:
    if (directory / SPEC_FILE).exists():
        return ModelDirectory.open(directory)
    dataset = dataset.replace(samples=tuple(sample for sample in dataset.samples if sample.source in sources))
    with TemporaryDirectory() as temporary_directory:
        return evaluate_trained_model(
            store,
            dataset,
            train_model(store, dataset, Recipe.load("default"), Path(temporary_directory)),
            directory,
        )


def score_ears(samples: Sequence[Sample], predictions: Sequence[Prediction]) -> dict[str, float]:
    metrics = defaultdict(list)
    for sample, prediction in zip(samples, predictions, strict=True):
        metrics["unfamiliar"].append(
            prediction.review_reason in (ReviewReason.UNFAMILIAR, ReviewReason.NOT_OTOSCOPY)
        )
        metrics["sent for review"].append(prediction.needs_review)
        if "normal" not in sample.present:
            metrics["abnormal reported normal"].append(prediction.labels == ["normal"])
        if {*sample.present} & {*LABELS}:
            top_label = max(LABELS, key=lambda label: prediction.scores.get(label, 0))
            metrics["accuracy of the highest score"].append(top_label in sample.present)
            metrics["first served label right"].append(bool({*prediction.labels[:1]} & {*sample.present}))
    return {name: float(np.mean(values)) for name, values in metrics.items()}


def measure_draw(
    predictor: Predictor,
    case: AdaptationCase,
    outputs: Sequence[InferenceOutput],
    non_ear_outputs: Sequence[InferenceOutput],
    seed: int,
) -> dict[str, dict[str, float]]:
    """Return the figures before adapting, after, and after adapting with some non-ears as unlabelable."""
    rng = np.random.default_rng(seed)
    all_groups = sorted({sample.group for sample in case.samples})
    groups = set(rng.choice(all_groups, min(GROUP_COUNT, 2 * len(all_groups) // 3), replace=False))
    pairs = list(zip(case.samples, outputs, strict=True))
    training = [(sample, output) for sample, output in pairs if sample.group in groups]
    test = [
        (sample, output) for sample, output in pairs if sample.group not in groups and sample.split == "test"
    ]
    # Every second frame chose the domain's settings, and is never scored.
    order = rng.permutation(np.arange(1, len(non_ear_outputs), 2))
    unlabelable = [
        (
            Sample(image="", source="", present=("unlabelable",), group=str(index), split="train"),
            non_ear_outputs[index],
        )
        for index in order[:UNLABELABLE_COUNT]
    ]

    results = {}
    for name, examples in {
        "before": [],
        "after": training,
        "with unlabelable": training + unlabelable,
    }.items():
        start, site_model = time.process_time(), None
        if examples:
            adaptation = fit_adaptation(predictor, case.site, *zip(*examples, strict=True))
            site_model = SiteModel(predictor.spec, adaptation)
        seconds = time.process_time() - start
        predictions = [predictor.apply_site_model(output, site_model) for _, output in test]
        non_ear_predictions = [
            predictor.apply_site_model(output, site_model) for output in non_ear_outputs[::2]
        ]
        results[name] = score_ears([sample for sample, _ in test], predictions) | {
            "non-ears given a finding": float(
                np.mean([bool(prediction.labels) for prediction in non_ear_predictions])
            ),
            "CPU seconds to fit and cross-validate": seconds,
        }
    return results


@limit_blas_threads()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("external", type=Path)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--models", type=Path, help="a directory in which to keep the base models")
    arguments = parser.parse_args()
    store = open_store()
    dataset, cases = load_cases(
        store, arguments.data.resolve(), arguments.external.resolve(), arguments.tuning
    )
    non_ear_paths = sorted((arguments.external / "endoscopy" / "not_ear").iterdir())

    for case in cases:
        name = "+".join(case.base_sources)
        with TemporaryDirectory() as temporary_directory:
            base = train_base(
                store, dataset, case.base_sources, (arguments.models or Path(temporary_directory)) / name
            )
            predictor = Predictor(base)
            outputs = list(map_in_threads(create_cached_sample_runner(store, base, predictor), case.samples))
        non_ear_outputs = list(
            map_in_threads(
                predictor.run_inference, (predictor.decode_image(path.read_bytes()) for path in non_ear_paths)
            )
        )
        draws = [
            measure_draw(predictor, case, outputs, non_ear_outputs, seed) for seed in range(arguments.draws)
        ]
        print(f"\n{name} to {case.site}: mean (min–max) of {len(draws)} draws\n{'':40}{' | '.join(draws[0])}")
        for metric_name in draws[0]["after"]:
            columns = np.array([[results[metric_name] for results in draw.values()] for draw in draws]).T
            cells = [f"{column.mean():.3f} ({column.min():.2f}–{column.max():.2f})" for column in columns]
            print(f"{metric_name:40}{' | '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
