"""Running a study's trials, each at most once."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import groupby

from otoflow import progress
from otoflow.config.recipe import Recipe
from otoflow.features.extraction import get_encoder_session, warm_feature_cache
from otoflow.features.gpu_extraction import FeatureRequest, cache_features_on_gpu
from otoflow.networks.devices import use_gpus
from otoflow.parallel import limit_blas_threads
from otoflow.storage.store import Store
from otoflow.study.plan import Study
from otoflow.study.trial_runner import run_trial
from otoflow.study.trials import StudyTrial, TrialResultStore
from otoflow.training.gpu_allocation import count_extraction_gpus, count_training_gpus
from otoflow.training.views import create_feature_request


def run_trials(store: Store, study: Study, trials: Sequence[StudyTrial], gpus: int = 0) -> int:
    """Run those of `trials` that have no stored result, and return their count."""
    result_store = TrialResultStore(store, study.cohort)
    pending_trials = _list_pending_trials(store, study, trials)
    for recipe, group in groupby(pending_trials, lambda trial: trial.recipe):
        cache_features(store, study, recipe, gpus)
        recipe_trials = list(group)
        for trial in progress.track_progress(
            recipe_trials,
            f"Running {len(recipe_trials)} cells of {recipe.encoder.backbone}",
            len(recipe_trials),
        ):
            with nullcontext() if recipe.fine_tunes else progress.suppress_progress(), limit_blas_threads():
                result = run_trial(store, study.cohort, trial, gpus)
            result_store.save_result(trial, result)
        get_encoder_session.cache_clear()  # Ten backbones at once would take gigabytes.
    return len(pending_trials)


def cache_features(store: Store, study: Study, recipe: Recipe, gpus: int = 0) -> None:
    """Cache the features of every image and its views, which all trials of `recipe` share."""
    task_name = f"Encoding images with {recipe.encoder.backbone}"
    for request in list_study_feature_requests(study, [recipe]):
        if count_extraction_gpus(store, [request], gpus):
            with use_gpus(1):
                cache_features_on_gpu(store, request, f"{task_name} on a GPU")
        elif recipe.stages[0].train == "head":
            warm_feature_cache(store, request.images, recipe.encoder, recipe.augmentation, task_name)


def list_study_feature_requests(study: Study, recipes: Iterable[Recipe]) -> list[FeatureRequest]:
    """Return the features of the study's images that each of `recipes` with a pretrained encoder needs."""
    images = [sample.image for sample in study.cohort.samples]
    return [create_feature_request(images, recipe) for recipe in recipes if recipe.encoder.pretrained]


def load_shard(store: Store, shard: str) -> tuple[Study, list[StudyTrial]]:
    """Return the study and the trials that `shard` names: a plan's key and indices, separated by spaces."""
    plan_key, *indices = shard.split()
    study = Study.load(store, plan_key)
    return study, [study.trials[int(index)] for index in indices]


def count_trial_gpus(store: Store, study: Study, trials: Sequence[StudyTrial], gpu_limit: int) -> int:
    """Return the most GPUs that an unfinished trial can use. A simulated federation uses at most one."""
    return max(
        (
            count_training_gpus(trial.recipe, min(gpu_limit, 1) if trial.federation else gpu_limit)
            for trial in _list_pending_trials(store, study, trials)
        ),
        default=0,
    )


def _list_pending_trials(store: Store, study: Study, trials: Sequence[StudyTrial]) -> list[StudyTrial]:
    result_store = TrialResultStore(store, study.cohort)
    return [trial for trial in trials if result_store.load_result(trial) is None]
