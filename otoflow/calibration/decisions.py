"""Fitting a model's calibration and thresholds to its out-of-sample logits on the validation split."""

import numpy as np

from otoflow.array_types import Floats
from otoflow.calibration.probabilities import fit_calibration
from otoflow.calibration.thresholds import tune_threshold
from otoflow.data.dataset import DataSet, build_target_matrix
from otoflow.model.spec import Decision, ModelSpec, compute_probabilities


def fit_decisions(spec: ModelSpec, dataset: DataSet, logits: Floats) -> ModelSpec:
    """Return `spec` with decisions fitted to the validation split's `logits` [N, L]."""
    validation, output = dataset.get_split("validation"), spec.recipe.output
    validation_targets = build_target_matrix(validation, spec.labels)
    groups = [sample.group for sample in validation]
    train_targets = build_target_matrix(dataset.get_split("train"), spec.labels)
    logits = logits.astype(np.float64)
    is_present = np.vstack([train_targets, validation_targets]) == 1
    is_normal_with_finding = is_present[:, spec.normal_mask].any(1) & is_present[:, ~spec.normal_mask].any(1)
    is_normal_exclusive = not is_normal_with_finding.any()
    normal_mask = spec.normal_mask & (is_normal_exclusive and output == "sigmoid" and len(spec.labels) > 1)
    calibration = fit_calibration(
        logits, validation_targets, groups, np.nanmean(train_targets, 0), output, normal_mask
    )
    balanced_logits = calibration(logits) - calibration.shifts

    decisions = {}
    for column, (label, shift) in enumerate(zip(spec.labels, calibration.shifts, strict=True)):
        decision = Decision(scale=calibration.scale, shift=shift)
        if output == "sigmoid":
            logit_threshold = tune_threshold(
                balanced_logits[:, column], validation_targets[:, column], groups
            )
            threshold = compute_probabilities((logit_threshold or 0) + shift, output)
            decision = decision.replace(threshold=threshold, tuned=logit_threshold is not None)
        decisions[label] = decision
    return spec.replace(decisions=decisions, suspicion=calibration.normal_penalty)
