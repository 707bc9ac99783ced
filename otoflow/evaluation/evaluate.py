"""Central evaluation: evidence from the test split, and a reference for monitoring."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from otoflow.array_types import Floats
from otoflow.data.dataset import DataSet, Sample, build_target_matrix
from otoflow.evaluation.champion import BaselineModel
from otoflow.evaluation.domains import fit_source_domains
from otoflow.evaluation.inference import (
    compute_sample_logits,
    create_cached_sample_runner,
    create_sample_runner,
    run_samples,
)
from otoflow.evaluation.local_comparison import compare_on_samples, count_changed_labels
from otoflow.evaluation.paired_comparison import ModelPairing
from otoflow.evaluation.raters import write_rater_agreements
from otoflow.evaluation.report import publish_evidence
from otoflow.evaluation.results import compute_evaluation_result
from otoflow.model.directory import ModelDirectory
from otoflow.model.evaluation_results import Comparison, Evidence
from otoflow.model.input_filter import InputFilter
from otoflow.model.predictor import Predictor
from otoflow.model.reference_profile import DriftReference
from otoflow.model.spec import ModelSpec
from otoflow.model.summary_features import embed_ood_images
from otoflow.model.training_images import add_training_images
from otoflow.monitoring.reference_builder import write_reference
from otoflow.parallel import limit_blas_threads
from otoflow.storage.store import Store

MAX_REFERENCE_GROUP_COUNT = 400
EVALUATION_METHOD = (
    "Calibration and thresholds were fitted on the validation split, which a head on a frozen backbone then "
    "learnt from too. These figures are from the test split, scored by the graph that is served. Intervals "
    "are 95%, from 1,000 resamples of whole groups (a patient, or else the frames of one ear)."
)


@limit_blas_threads()
def evaluate_trained_model(
    store: Store,
    dataset: DataSet,
    trained_model: ModelDirectory,
    output_directory: Path,
    baseline: BaselineModel | None = None,
) -> ModelDirectory:
    """Copy `trained_model` to `output_directory`, add its evidence, card and report, and return the copy.

    With `baseline`, the evidence includes a paired comparison with that model.
    """
    spec = trained_model.spec
    predictor = Predictor(trained_model)
    test_samples = dataset.get_split("test")
    run_cached = create_cached_sample_runner(store, trained_model, predictor)

    shutil.copytree(trained_model.path, output_directory, dirs_exist_ok=True)
    reference_samples = _select_reference_samples(dataset)
    outputs = zip(
        run_samples(run_cached, reference_samples, "Describing each source"), reference_samples, strict=True
    )
    observations = ((sample.source, sample.group, output) for output, sample in outputs)
    ood_embeddings = embed_ood_images(spec, lambda pixels: predictor.run_inference(pixels).embedding)
    domains = fit_source_domains(store, dataset, predictor)
    model = write_reference(ModelDirectory(output_directory, spec), observations, ood_embeddings, domains)

    input_filter = InputFilter(spec, DriftReference.from_model(model))
    test_logits, needs_review = [], []
    for output in run_samples(create_sample_runner(store, predictor), test_samples, "Scoring test images"):
        test_logits.append(output.logits)
        needs_review.append(input_filter.find_review_reason(output) is not None)
    scores = spec.compute_scores(np.array(test_logits, np.float64))
    served_labels = spec.select_findings(scores) & ~np.array(needs_review, bool)[:, None]
    sources = {}
    for source in sorted({sample.source for sample in test_samples}):
        rows = [row for row, sample in enumerate(test_samples) if sample.source == source]
        sources[source] = compute_evaluation_result(
            spec, [test_samples[row] for row in rows], scores[rows], served_labels[rows]
        )
    evidence = Evidence(
        overall=compute_evaluation_result(spec, test_samples, scores, served_labels),
        sources=sources,
        method=EVALUATION_METHOD,
        over_prior=compare_on_samples(
            ModelPairing.with_prior(spec, _compute_prevalence(dataset, spec)), test_samples, scores
        ),
        over_champion=compare_with_champion(store, baseline, spec, test_samples, scores)
        if baseline
        else None,
        flagged=np.mean(needs_review),
    )
    write_rater_agreements(output_directory, spec, test_samples, scores)
    trained_on = (sample.image for sample in dataset.samples if sample.split != "test")
    add_training_images(output_directory, trained_on, held_out=(sample.image for sample in test_samples))
    return publish_evidence(model, evidence)


def compare_with_champion(
    store: Store, baseline: BaselineModel, spec: ModelSpec, test_samples: Sequence[Sample], scores: Floats
) -> Comparison:
    """Return the comparison on the groups of `test_samples` that the champion was not trained on.

    `scores` are the challenger's, for all of `test_samples`.
    """
    training_groups = {sample.group for sample in test_samples if baseline.was_trained_on(sample)}
    rows = [row for row, sample in enumerate(test_samples) if sample.group not in training_groups]
    samples, champion_spec = [test_samples[row] for row in rows], baseline.model.spec
    logits = compute_sample_logits(store, Predictor(baseline.model), samples, "Scoring the champion")
    comparison = compare_on_samples(
        ModelPairing.with_champion(spec, champion_spec),
        samples,
        scores[rows],
        champion_spec.compute_scores(logits),
    )
    return comparison.replace(
        held_out=baseline.training_images is not None,
        changed_labels=count_changed_labels(test_samples, baseline.samples),
    )


def _compute_prevalence(dataset: DataSet, spec: ModelSpec) -> Floats:
    return np.nanmean(build_target_matrix(dataset.get_split("train"), spec.labels), 0)


def _select_reference_samples(dataset: DataSet) -> list[Sample]:
    """Return one image of each of a source's first groups, held-out groups first, for its drift reference."""
    selected: dict[str, dict[str, Sample]] = defaultdict(dict)
    split_order = ("test", "validation", "train")
    for sample in sorted(dataset.samples, key=lambda sample: split_order.index(sample.split)):
        if len(selected[sample.source]) < MAX_REFERENCE_GROUP_COUNT:
            selected[sample.source].setdefault(sample.group, sample)
    return [sample for groups in selected.values() for sample in groups.values()]
