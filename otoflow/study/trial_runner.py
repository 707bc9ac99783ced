"""Running one trial, with the training and calibration that `otoflow run` and `otoflow federate` use."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from otoflow.array_types import Floats
from otoflow.config.recipe import Recipe
from otoflow.data.dataset import DataSet, build_target_matrix
from otoflow.errors import OtoflowError
from otoflow.evaluation.inference import compute_sample_logits
from otoflow.federation.client.dataset import SiteDataset
from otoflow.model.evaluation_results import TrainingHistory
from otoflow.model.predictor import Predictor
from otoflow.model.spec import ModelSpec, compute_probabilities
from otoflow.networks.devices import select_gpu_devices
from otoflow.storage.store import Store
from otoflow.study import simulation
from otoflow.study.cohort import StudyCohort
from otoflow.study.profiling import profile_network
from otoflow.study.trials import NetworkProfile, StudyTrial, TrialResult
from otoflow.training.checkpoint import get_checkpoint_prefix
from otoflow.training.label_selection import create_draft_spec
from otoflow.training.train import fit_frozen_model, train_model

MIN_LABEL_GROUPS = 1
"""A study's models are never served. Dropping rare labels would bias comparisons against small clients."""


@dataclass(frozen=True)
class _ModelPredictions:
    """One model's scores and predictions, both [test images, labels]."""

    labels: Sequence[str]
    scores: Floats
    predictions: np.ndarray

    @classmethod
    def from_logits(cls, spec: ModelSpec, logits: Floats) -> _ModelPredictions:
        scores = spec.compute_scores(logits)
        # A study's top label is the one with the highest score, so the scores include each `rank_shift`.
        return cls(
            spec.labels,
            compute_probabilities(spec.compute_rank_keys(scores), spec.recipe.output),
            spec.select_findings(scores),
        )


class _DataSubset(DataSet):
    """A fold or a client's subset, which is never saved.

    Its `id` puts its checkpoints under those of the ingested data set, where patient erasure finds
    them.
    """

    ingested: str

    @property
    def id(self) -> str:
        return f"{self.ingested}/studies/tuning/{self.compute_fingerprint()}"


def check_trial(trial: StudyTrial, dataset: DataSet) -> None:
    """Raise `OtoflowError` if `trial` cannot be trained on `dataset`. No image is encoded."""
    create_draft_spec(dataset, trial.recipe, min_label_groups=MIN_LABEL_GROUPS)
    clients = trial.clients.partition_samples(dataset, trial.split.seed) if trial.clients else {}
    if trial.federation:
        simulation.create_plan(dataset, list(clients), trial.recipe, trial.federation)


def run_trial(store: Store, cohort: StudyCohort, trial: StudyTrial, gpus: int = 0) -> TrialResult:
    """Train and test the models of `trial`, and return their predictions for its test images."""
    start_time = time.monotonic()
    dataset = _DataSubset(**dict(trial.split.split_cohort(cohort)), ingested=cohort.version)
    test_samples = dataset.get_split("test")
    history = TrainingHistory()
    epsilon = None
    profile = None
    clients = trial.clients.partition_samples(dataset, trial.split.seed) if trial.clients else {}
    if trial.federation:
        plan = simulation.create_plan(dataset, list(clients), trial.recipe, trial.federation)
        checkpoint = simulation.simulate_federation(store, dataset, clients, plan)
        assert checkpoint.metadata.spec
        logits = SiteDataset(store, test_samples, np.ones(len(test_samples), int)).compute_logits(
            plan.recipe, checkpoint.network
        )
        models = [_ModelPredictions.from_logits(checkpoint.metadata.spec, logits)]
        history = TrainingHistory(step="round", curves=checkpoint.metadata.curves)
        epsilon = plan.epsilon if plan.private else None
    elif clients:
        client_datasets = (dataset.replace(samples=[*samples, *test_samples]) for samples in clients.values())
        models = [
            _train_local_only(store, client_dataset, trial.recipe, gpus) for client_dataset in client_datasets
        ]
    else:
        model, history, profile = _train_central(store, dataset, trial.recipe, gpus, trial.picture)
        models = [model]

    row_by_image = {sample.image: row for row, sample in enumerate(cohort.samples)}
    scores = np.zeros((len(models), len(test_samples), len(cohort.labels)))
    predictions = np.zeros(scores.shape, bool)
    for model_index, model in enumerate(models):
        # Noise can make a private run learn a label that no image has.
        for column, label in enumerate(cohort.labels):
            if label in model.labels:
                scores[model_index, :, column] = model.scores[:, model.labels.index(label)]
                predictions[model_index, :, column] = model.predictions[:, model.labels.index(label)]
    return TrialResult(
        rows=tuple(row_by_image[sample.image] for sample in test_samples) * len(models),
        scores=np.concatenate(scores).tolist(),
        found=np.concatenate(predictions).tolist(),
        history=history,
        epsilon=epsilon,
        seconds=time.monotonic() - start_time,
        probe=profile,
    )


def _train_local_only(store: Store, dataset: DataSet, recipe: Recipe, gpus: int) -> _ModelPredictions:
    """Return the predictions of a client that trains alone.

    A client whose images all have the same labels cannot train, and predicts those labels for every
    image.
    """
    try:
        create_draft_spec(dataset, recipe, min_label_groups=MIN_LABEL_GROUPS)
    except OtoflowError:
        labels = dataset.taxonomy.ids
        training_samples = dataset.get_split("train")
        prevalences = np.tile(
            (build_target_matrix(training_samples, labels) == 1).mean(0), (len(dataset.get_split("test")), 1)
        )
        return _ModelPredictions(labels, prevalences, prevalences > 0.5)
    return _train_central(store, dataset, recipe, gpus)[0]


def _train_central(
    store: Store, dataset: DataSet, recipe: Recipe, gpus: int, image_key: str | None = None
) -> tuple[_ModelPredictions, TrainingHistory, NetworkProfile | None]:
    if recipe.fine_tunes:
        return _train_fine_tuned(store, dataset, recipe, gpus, image_key)
    fitted = fit_frozen_model(store, dataset, recipe, MIN_LABEL_GROUPS)
    test_predictions = _ModelPredictions.from_logits(
        fitted.spec, fitted.compute_logits(dataset.get_split("test"))
    )
    return (
        test_predictions,
        fitted.history,
        profile_network(store, image_key, recipe.encoder) if image_key else None,
    )


def _train_fine_tuned(
    store: Store, dataset: DataSet, recipe: Recipe, gpus: int, image_key: str | None
) -> tuple[_ModelPredictions, TrainingHistory, NetworkProfile | None]:
    with tempfile.TemporaryDirectory() as directory:
        trained = train_model(
            store, dataset, recipe, Path(directory), select_gpu_devices(gpus), MIN_LABEL_GROUPS
        )
        predictor = Predictor(trained)
        history = TrainingHistory.from_model(trained)
        profile = profile_network(store, image_key, recipe.encoder, trained) if image_key else None
    test_predictions = _ModelPredictions.from_logits(
        trained.spec, compute_sample_logits(store, predictor, dataset.get_split("test"))
    )
    store.delete(get_checkpoint_prefix(trained.spec))
    return test_predictions, history, profile
