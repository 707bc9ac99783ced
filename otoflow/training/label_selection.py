"""Selection of the labels that a data set can train. It needs no TensorFlow, so a run can fail early."""

from collections.abc import Sequence
from itertools import combinations
from typing import get_args

import numpy as np

from otoflow.config.recipe import Recipe
from otoflow.data.dataset import DataSet, Sample, Split, build_target_matrix
from otoflow.errors import OtoflowError
from otoflow.model.spec import MIN_LABEL_GROUP_COUNT, Decision, ModelSpec


def create_draft_spec(
    dataset: DataSet,
    recipe: Recipe,
    required_splits: Sequence[Split] = get_args(Split),
    min_label_groups: int = MIN_LABEL_GROUP_COUNT,
) -> ModelSpec:
    """Return the specification of the model to be trained, before calibration.

    It assesses the labels that are present in `min_label_groups` of the groups that it is fitted
    on, and absent in as many. Each of `required_splits` must be non-empty.
    """
    for split in required_splits:
        if not dataset.get_split(split):
            group_count = len({sample.group for sample in dataset.samples})
            raise OtoflowError(
                f"the {split} split is empty: {len(dataset.samples)} images in {group_count} groups "
                "(patients or ears) are too few to divide 80/10/10; add images, at least 10 different "
                "ears a label"
            )
    training_samples = dataset.get_split("train")
    fitted_samples = (
        training_samples if recipe.fine_tunes else training_samples + dataset.get_split("validation")
    )
    learnable = set(find_learnable_labels(fitted_samples, dataset.taxonomy.ids, min_label_groups))
    # The first fit and the calibration's prior use the training split alone.
    labels = [
        label
        for label in find_learnable_labels(training_samples, dataset.taxonomy.ids, 1)
        if label in learnable
    ]
    if not labels:
        raise OtoflowError(
            f"no label is present in some training images and absent in others, in {min_label_groups} "
            "groups (patients or ears) each; add images of another finding"
        )
    multilabel_samples = [sample for sample in dataset.samples if len(sample.present) > 1]
    if recipe.output == "softmax" and multilabel_samples:
        raise OtoflowError(
            f"a softmax needs exclusive classes, but {len(multilabel_samples)} images have several "
            f"findings (such as {' with '.join(multilabel_samples[0].present)}); set the recipe's output "
            "to sigmoid"
        )
    # An image whose class has too few groups adds nothing to a softmax's loss, and is no error.
    unlabelled = [sample for sample in training_samples if not sample.present]
    if recipe.output == "softmax" and (
        len(labels) < 2 or (build_target_matrix(unlabelled, labels) == 0).all(1).any()
    ):
        raise OtoflowError(
            "a softmax always reports one of two or more classes, but some images have none; give those a "
            "class such as normal, or set the recipe's output to sigmoid"
        )
    pairs: set[tuple[str, str]] = set()
    for sample in fitted_samples:
        pairs.update(combinations(sorted(set(sample.present) & set(labels)), 2))
    return ModelSpec(
        recipe=recipe,
        taxonomy=dataset.taxonomy,
        decisions=dict.fromkeys(labels, Decision()),
        synthetic=dataset.synthetic,
        dataset=dataset.id,
        seen_together=tuple(sorted(pairs)),
        filter_version=2,
    )


def find_learnable_labels(
    samples: Sequence[Sample], labels: Sequence[str], min_group_count: int = MIN_LABEL_GROUP_COUNT
) -> list[str]:
    """Return the `labels` that are present in `min_group_count` groups, and absent in as many."""
    groups = np.array([sample.group for sample in samples])
    return [
        label
        for label, column in zip(labels, build_target_matrix(samples, labels).T, strict=True)
        if min(len(set(groups[column == value])) for value in (0, 1)) >= min_group_count
    ]
