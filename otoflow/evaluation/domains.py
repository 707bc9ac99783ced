"""The domain of each source that a version was trained on centrally."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from otoflow.array_types import Floats
from otoflow.config.recipe import Augmentation
from otoflow.data.dataset import DataSet, Sample
from otoflow.evaluation.inference import create_sample_runner
from otoflow.features.extraction import get_or_compute_features
from otoflow.model.domain import MIN_GROUP_COUNT, Domain, fit_domain
from otoflow.model.predictor import Predictor
from otoflow.model.summary_features import embed_mucosa_images
from otoflow.monitoring.reference_builder import pool_small_sites
from otoflow.parallel import map_in_threads
from otoflow.storage.store import Store

MAX_GROUP_COUNT = 600
MAX_FRAMES_PER_GROUP = 5


def fit_source_domains(store: Store, dataset: DataSet, predictor: Predictor) -> dict[str, Domain]:
    """Return a domain for each source, with small sources pooled as in the drift profiles."""
    pooled_names = pool_small_sites((sample.source, sample.group) for sample in dataset.samples)
    mucosa_embeddings = embed_mucosa_images(predictor.spec, predictor.compute_embedding)
    domains = {}
    for name in sorted(set(pooled_names.values())):
        samples = select_domain_samples(
            [sample for sample in dataset.samples if pooled_names.get(sample.source) == name]
        )
        domains[name] = fit_domain(
            _embed_samples(store, predictor, samples), [sample.group for sample in samples], mucosa_embeddings
        )
    return domains


def select_domain_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return a bounded subset of `samples`, without the test split unless the rest has too few groups."""
    training = [sample for sample in samples if sample.split != "test"]
    has_enough_groups = len({sample.group for sample in training}) >= MIN_GROUP_COUNT
    frames_by_group = defaultdict(list)
    # Hash order is independent of the order of the files, which often follows diagnosis or date.
    for sample in sorted(training if has_enough_groups else samples, key=lambda sample: sample.image):
        frames_by_group[sample.group].append(sample)
    selected_groups = list(frames_by_group.values())[:MAX_GROUP_COUNT]
    return [sample for group in selected_groups for sample in group[:MAX_FRAMES_PER_GROUP]]


def _embed_samples(store: Store, predictor: Predictor, samples: Sequence[Sample]) -> Floats:
    recipe, run_sample = predictor.spec.recipe, create_sample_runner(store, predictor)

    def embed_sample(sample: Sample) -> Floats:
        if recipe.fine_tunes:
            return run_sample(sample).embedding
        return get_or_compute_features(store, sample.image, recipe.encoder, Augmentation(views=0))[0].copy()

    return np.array(list(map_in_threads(embed_sample, samples)))
