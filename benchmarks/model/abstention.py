"""How often a model answers images that it has no evidence for, and refuses those that it has.

    python benchmarks/model/abstention.py DATA EXTERNAL [--tuning]

DATA holds benchmark.csv, and EXTERNAL holds web/ and endoscopy/. Folds 3 and 4 are held out in turn, and
every second external image is used. The settings were chosen on folds 0 to 2 and the other external images,
which --tuning uses instead.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.folds import BenchmarkRow, build_dataset, load_rows
from otoflow.array_types import Floats
from otoflow.config.recipe import Recipe
from otoflow.data.dataset import DataSet
from otoflow.evaluation.domains import select_domain_samples
from otoflow.features.extraction import compute_embedding, extract_image_features
from otoflow.federation.protocol.plan import FederationSettings
from otoflow.images.decode import decode_image
from otoflow.model.domain import Domain, fit_domain
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.input_filter import InputFilter, ReviewReason
from otoflow.model.parameters import NetworkParameters
from otoflow.model.reference_profile import DriftReference
from otoflow.model.spec import ModelSpec
from otoflow.model.summary_features import (
    SummaryFeatureExtractor,
    embed_mucosa_images,
    embed_ood_images,
    fit_pattern_projection,
)
from otoflow.monitoring.reference_builder import build_reference
from otoflow.storage.store import Store, open_store
from otoflow.study import simulation
from otoflow.training.train import fit_frozen_model

RECIPE = Recipe.load("default")
HOSPITAL_SETS = (("chile",), ("turkey",), ("chile", "turkey"))
NOISE_DRAW_COUNT = 10
SITE_TEST_FRACTION = 0.15
"""The share of its groups that a federated site keeps out of training and the reference."""


@dataclass(frozen=True)
class ExternalCase:
    source: str
    label: str
    output: InferenceOutput


@dataclass(frozen=True)
class ModelVariant:
    name: str
    spec: ModelSpec
    network: NetworkParameters
    input_filter: InputFilter | None
    """None disables the filter, as a baseline for the errors that abstention prevents."""


def embed_pixels(pixels: np.ndarray) -> Floats:
    return compute_embedding(RECIPE.encoder, pixels)


def read_image(path: Path, embedding: Floats | None = None) -> InferenceOutput:
    pixels = decode_image(path.read_bytes(), RECIPE.encoder.image_size)
    return InferenceOutput(pixels, np.empty(0), embed_pixels(pixels) if embedding is None else embedding)


def load_external_cases(directory: Path, tuning: bool) -> list[ExternalCase]:
    paths = sorted(directory.rglob("*.jpg"))[int(tuning) :: 2]
    return [ExternalCase(path.parent.parent.name, path.parent.name, read_image(path)) for path in paths]


def create_feature_extractor(spec: ModelSpec) -> tuple[SummaryFeatureExtractor, Floats]:
    ood_embeddings = embed_ood_images(spec, embed_pixels)
    return SummaryFeatureExtractor.from_ood_embeddings(
        spec, ood_embeddings, fit_pattern_projection(spec, embed_pixels)
    ), ood_embeddings


def create_references(
    spec: ModelSpec, dataset: DataSet, outputs: Mapping[str, InferenceOutput], noise_stddev: float = 0
) -> Iterator[DriftReference]:
    """Yield the exact reference, or one for each draw of the noise that a site adds to its sum."""
    extractor, ood_embeddings = create_feature_extractor(spec)
    signatures = defaultdict(list)
    for sample in dataset.samples:
        if len(signatures[sample.source, sample.group]) < 3:
            output = replace(outputs[sample.image], logits=np.zeros(len(spec.labels)))
            signatures[sample.source, sample.group].append(extractor.compute_signature(output))
    totals: dict[str, Floats] = defaultdict(lambda: np.zeros(extractor.size))
    for (source, _), frames in signatures.items():
        totals[source] += np.mean(frames, 0)
    mucosa_embeddings = embed_mucosa_images(spec, embed_pixels)
    rng = np.random.default_rng(len(dataset.samples))
    for _ in range(NOISE_DRAW_COUNT if noise_stddev else 1):
        sums = {site: (rng.normal(total, noise_stddev), noise_stddev) for site, total in totals.items()}
        yield build_reference(extractor, ood_embeddings, sums, mucosa_embeddings)


def create_central_models(
    store: Store, rows: list[BenchmarkRow], outputs: Mapping[str, InferenceOutput]
) -> Iterator[ModelVariant]:
    dataset = build_dataset(rows, [])
    fitted = fit_frozen_model(store, dataset, RECIPE)
    spec, sources = fitted.spec, {row.site for row in rows}

    def fit_pooled_domain(*names: str) -> Domain:
        samples = select_domain_samples([sample for sample in dataset.samples if sample.source in names])
        embeddings = np.array([outputs[sample.image].embedding for sample in samples])
        mucosa_embeddings = embed_mucosa_images(spec, embed_pixels)
        return fit_domain(embeddings, [sample.group for sample in samples], mucosa_embeddings)

    [reference] = create_references(spec, dataset, outputs)
    references = {"central": reference.replace(domains={name: fit_pooled_domain(name) for name in sources})}
    if len(sources) > 1:
        references["central, as one source"] = reference.replace(domains={"all": fit_pooled_domain(*sources)})
    references["central, stored by 0.2.0"] = reference
    yield ModelVariant("central, never abstaining", spec, fitted.network, None)
    for name, reference in references.items():
        yield ModelVariant(name, spec, fitted.network, InputFilter(spec, reference))


def create_federated_models(
    store: Store, rows: list[BenchmarkRow], outputs: Mapping[str, InferenceOutput], epsilon: float | None
) -> Iterator[ModelVariant]:
    groups = sorted({row.group for row in rows})
    is_training = dict(
        zip(groups, np.random.default_rng(0).random(len(groups)) >= SITE_TEST_FRACTION, strict=True)
    )
    dataset = build_dataset([row for row in rows if is_training[row.group]], [])
    clients = defaultdict(list)
    for sample in dataset.samples:
        clients[sample.source].append(sample)
    labels = tuple(dataset.count_labels())
    plan = simulation.create_plan(
        dataset, list(clients), RECIPE, FederationSettings(epsilon=epsilon, labels=labels)
    )
    checkpoint = simulation.simulate_federation(store, dataset, clients, plan)
    name = f"private, ε = {epsilon:g}" if epsilon else "federated, no privacy"
    versions = {name: 2} | ({f"{name}, stored by 0.2.0": 1} if epsilon == 8 else {})
    for name, version in versions.items():
        spec = checkpoint.metadata.spec.replace(signature_version=version)
        for reference in create_references(spec, dataset, outputs, plan.statistic_noise["reference"]):
            yield ModelVariant(name, spec, checkpoint.network, InputFilter(spec, reference))


def compute_outputs(model: ModelVariant, cases: Sequence[ExternalCase]) -> list[InferenceOutput]:
    """Return the cases' inference outputs with the logits of `model`."""
    logits = model.network.compute_logits(np.array([case.output.embedding for case in cases]))
    return [replace(case.output, logits=row) for case, row in zip(cases, logits, strict=True)]


def measure_outcomes(
    model: ModelVariant, hospitals: Sequence[str], cases: Sequence[ExternalCase]
) -> dict[str, list[bool]]:
    """Return, for each column of the table, whether each image that it covers had the bad outcome."""
    outcomes = defaultdict(list)
    for case, output in zip(cases, compute_outputs(model, cases), strict=True):
        is_predicted = model.spec.select_findings(model.spec.compute_scores(output.logits))
        reason = model.input_filter.find_review_reason(output) if model.input_filter else None
        labels = [] if reason else np.array(model.spec.labels)[is_predicted].tolist()
        if case.source in hospitals:
            outcomes[f"{case.source} unfamiliar"].append(reason == ReviewReason.UNFAMILIAR)
        elif case.label == "not_ear":
            outcomes["nose or throat given a finding"].append(bool(labels))
        elif case.source != "endoscopy" and case.label != "normal":
            column = "web" if case.source == "web" else "other hospital"
            outcomes[f"abnormal reported normal, {column}"].append(labels == ["normal"])
    return outcomes


def measure_microseconds(input_filter: InputFilter, outputs: Sequence[InferenceOutput]) -> float:
    start_time = time.process_time()
    for output in outputs:
        input_filter.is_in_training_domain(output)
    return (time.process_time() - start_time) / len(outputs) * 1e6


def print_external_domains(
    spec: ModelSpec, training: Sequence[ExternalCase], cases: Sequence[ExternalCase]
) -> None:
    """Print the rates of a domain of many cameras, and of one from the nose and throat frames' endoscope."""
    mucosa_embeddings = embed_mucosa_images(spec, embed_pixels)
    for source in ("web", "endoscopy"):
        ears, held_out_ears = (
            np.array(
                [case.output.embedding for case in part if case.source == source and case.label != "not_ear"]
            )
            for part in (training, cases)
        )
        non_ear_embeddings = np.array([case.output.embedding for case in cases if case.label == "not_ear"])
        for name, negatives in {"without": None, "with": mucosa_embeddings}.items():
            domain = fit_domain(ears, list(map(str, range(len(ears)))), negatives)
            flagged_rate = np.mean(domain.compute_relative_distance(held_out_ears) > 1)
            accepted_rate = np.mean(domain.compute_relative_distance(non_ear_embeddings) <= 1)
            print(
                f"Domain of {source}, {name} the mucosa discriminant: "
                f"{flagged_rate:.1%} of its other ears flagged, "
                f"{accepted_rate:.1%} of nose and throat accepted"
            )


def print_table(results: Mapping[str, Mapping[str, list[list[bool]]]]) -> None:
    columns = sorted({column for outcomes in results.values() for column in outcomes})
    print(f"| Percent (worst noise draw) | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for name, outcomes in results.items():
        cells = []
        for column in columns:
            runs = outcomes.get(column, [])
            cell = f"{100 * np.concatenate(runs).mean():.1f}" if runs else "–"
            cells.append(f"{cell} ({100 * max(map(np.mean, runs)):.0f})" if len(runs) > 2 else cell)
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("external", type=Path)
    parser.add_argument("--tuning", action="store_true")
    arguments = parser.parse_args()
    store = open_store()
    rows = [row for row in load_rows(arguments.data, store) if row.fold < 3 or not arguments.tuning]
    embeddings = extract_image_features(store, [row.image for row in rows], RECIPE.encoder)
    outputs = {
        row.image: read_image(row.path, embedding) for row, embedding in zip(rows, embeddings, strict=True)
    }
    external = load_external_cases(arguments.external, arguments.tuning)

    results, microseconds = defaultdict(lambda: defaultdict(list)), {}
    for fold in (1, 2) if arguments.tuning else (3, 4):
        cases = external + [
            ExternalCase(row.site, row.label, outputs[row.image]) for row in rows if row.fold == fold
        ]
        for hospitals in HOSPITAL_SETS:
            training = [row for row in rows if row.fold != fold and row.site in hospitals]
            models = list(create_central_models(store, training, outputs))
            for epsilon in (None, 8, 3) if len(hospitals) > 1 else (8,):
                models += create_federated_models(store, training, outputs, epsilon)
            for model in models:
                name = f"{' and '.join(hospitals)}: {model.name}"
                for column, outcomes in measure_outcomes(model, hospitals, cases).items():
                    results[name][column].append(outcomes)
                if model.input_filter and len(hospitals) > 1:
                    duration = measure_microseconds(model.input_filter, compute_outputs(model, cases))
                    microseconds[model.name] = round(duration)
    print_table(results)
    print(f"\nCPU microseconds an image for the domain check, two hospitals: {microseconds}")
    if not arguments.tuning:
        print_external_domains(models[0].spec, load_external_cases(arguments.external, tuning=True), external)


if __name__ == "__main__":
    main()
