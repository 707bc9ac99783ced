"""An evaluation of a registered challenger, paired with the champion and stored for the gate."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.util import find_spec

import numpy as np

from otoflow.array_types import Floats
from otoflow.data.dataset import Sample, build_target_matrix
from otoflow.errors import OtoflowError
from otoflow.evaluation.labelled_images import LabelledImages
from otoflow.evaluation.local_comparison import compare_on_samples, count_changed_labels
from otoflow.evaluation.overlap import Overlap, find_overlap
from otoflow.evaluation.paired_comparison import ModelPairing
from otoflow.model.directory import ModelDirectory
from otoflow.model.evaluation_results import Comparison, compute_model_fingerprint
from otoflow.model.predictor import Prediction, Predictor
from otoflow.model.spec import ModelSpec
from otoflow.model.verdicts import ConfusionCounts, Proportion
from otoflow.promotion.evaluations import EvaluationRecord
from otoflow.promotion.gate import is_comparison_baseline
from otoflow.registry.direct_reader import CHAMPION
from otoflow.registry.lookup import find_registered_model
from otoflow.serialization import compute_sha256
from otoflow.storage.store import Store


class NotRecordedError(OtoflowError):
    """The evaluation is valid, and cannot serve as evidence for the gate."""


def record_for_gate(
    store: Store,
    number: str,
    model: ModelDirectory,
    site_spec: ModelSpec,
    images: LabelledImages,
    overlap: Overlap,
    samples: Sequence[Sample],
    predictions: Sequence[Prediction],
    site: str | None,
) -> tuple[bool, str | None]:
    """Store the evaluation of version `number`. Return whether it was stored, and a note for the reader.

    `predictions` are the version's answers for `samples` at `site`, whose decisions `site_spec` holds.
    """
    try:
        champion_number, champion = find_registered_model(CHAMPION) or (None, None)
        if champion_number == number:
            return False, None
        _check_admissible(model, images, overlap)
        scores = _stack_scores(site_spec, predictions)
        is_adapted = site_spec != model.spec
        if champion and is_comparison_baseline(champion.spec, model.spec.synthetic):
            comparison = _compare_with_champion(
                store, champion, site_spec, is_adapted, images, samples, scores, site
            )
            baseline = f"the champion, version {champion_number}"
        elif is_adapted:
            raise NotRecordedError("the gate checks a site's first adaptation by its cross-validation")
        else:
            prevalence = np.mean(build_target_matrix(samples, site_spec.labels) == 1, 0)
            comparison = compare_on_samples(ModelPairing.with_prior(site_spec, prevalence), samples, scores)
            baseline = "the label prior"
        record = EvaluationRecord(
            at=datetime.now(UTC),
            model=compute_model_fingerprint(model.spec),
            image_count=len(samples),
            comparison=comparison.replace(changed_labels=count_changed_labels(samples, overlap.samples)),
            adapted=is_adapted,
            held_out=overlap.is_complete,
            recall=_count_serious_recall(site_spec, samples, predictions),
        )
        _save_record(number, record, samples, site)
    except OtoflowError as error:  # The counts are of use without the registry.
        return False, f"Not stored as evidence for the gate: {error}."
    return True, f"Stored as evidence for the gate, paired with {baseline}."


def _check_admissible(model: ModelDirectory, images: LabelledImages, overlap: Overlap) -> None:
    if find_spec("mlflow") is None:
        raise NotRecordedError("MLflow is not installed")
    if images.synthetic and not model.spec.synthetic:
        raise NotRecordedError("generated images are no evidence for a model of real ears")
    if model.spec.privacy and not overlap.site_images.isdisjoint(images.files):
        raise NotRecordedError("exact counts of a private site's images would exceed the version's ε")


def _compare_with_champion(
    store: Store,
    champion: ModelDirectory,
    site_spec: ModelSpec,
    is_adapted: bool,
    images: LabelledImages,
    samples: Sequence[Sample],
    scores: Floats,
    site: str | None,
) -> Comparison:
    """Compare base model with base model, or adaptation with adaptation, on images new to the champion."""
    predictor = Predictor(champion)
    champion_site = site if is_adapted else None
    champion_spec = predictor.get_spec(champion_site)
    if is_adapted and champion_spec == champion.spec:
        raise NotRecordedError("the gate checks a site's first adaptation by its cross-validation")
    overlap = find_overlap(store, champion, images.assignments)
    if champion.spec.privacy and not overlap.site_images.isdisjoint(images.files):
        raise NotRecordedError("exact counts of a private site's images would exceed the champion's ε")
    rows = [row for row, sample in enumerate(samples) if sample.image not in overlap.trained_on]
    if not rows:
        raise NotRecordedError("the champion was trained on all of these images")
    held_out_samples = [samples[row] for row in rows]
    champion_scores = _stack_scores(champion_spec, images.predict(predictor, held_out_samples, champion_site))
    comparison = compare_on_samples(
        ModelPairing.with_champion(site_spec, champion_spec), held_out_samples, scores[rows], champion_scores
    )
    if comparison.overall is None:
        raise NotRecordedError("the images assess no label that both it and the champion have")
    baseline = compute_model_fingerprint(champion.spec) if is_adapted else comparison.rival
    return comparison.replace(rival=baseline, held_out=overlap.is_complete)


def _count_serious_recall(
    spec: ModelSpec, samples: Sequence[Sample], predictions: Sequence[Prediction]
) -> dict[str, Proportion]:
    is_answered = np.array([not prediction.needs_review for prediction in predictions])
    groups = np.array([sample.group for sample in samples])[is_answered]
    recall = {}
    for label, column in zip(
        spec.labels, build_target_matrix(samples, spec.labels)[is_answered].T, strict=True
    ):
        if spec.taxonomy[label].serious and (column == 1).any():
            is_predicted = np.array([label in prediction.labels for prediction in predictions])[is_answered]
            recall[label] = ConfusionCounts.from_predictions(column, is_predicted, groups).recall
    return recall


def _stack_scores(spec: ModelSpec, predictions: Sequence[Prediction]) -> Floats:
    return np.array([[prediction.scores[label] for label in spec.labels] for prediction in predictions])


def _save_record(number: str, record: EvaluationRecord, samples: Sequence[Sample], site: str | None) -> None:
    """Evaluating the same images again, for example with corrected labels, replaces the record."""
    from otoflow.promotion.evaluation_artifacts import save_evaluation_record
    from otoflow.registry.client import open_registry
    from otoflow.registry.versions import get_version

    key = [record.comparison.rival, site, sorted(sample.image for sample in samples)]
    with open_registry() as client:
        save_evaluation_record(
            client, get_version(client, number), compute_sha256(json.dumps(key).encode())[:16], record
        )
