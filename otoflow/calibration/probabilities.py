"""Calibration of logits into probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import logsumexp

from otoflow.array_types import Floats
from otoflow.config.recipe import OutputActivation
from otoflow.data.dataset import Targets, compute_group_weights
from otoflow.model.spec import penalise_normal_logit

SCALE_PRIOR_SCALE, RARITY_PRIOR_SCALE, SHIFT_PRIOR_SCALE = 0.5, 0.15, 0.1
"""Scales of Student's t priors: a few dozen ears hardly reorder the labels, but a large split can."""
NORMAL_PENALTY_PRIOR_MEAN, NORMAL_PENALTY_PRIOR_SCALE = 0.7, 0.3


@dataclass(frozen=True)
class Calibration:
    """A shared scale, a shift [L] for each label, and the penalty of findings on the `normal` logit."""

    scale: float
    shifts: Floats
    normal_mask: NDArray[np.bool_]
    normal_penalty: float

    def __call__(self, logits: Floats) -> Floats:
        return penalise_normal_logit(self.scale * logits + self.shifts, self.normal_mask, self.normal_penalty)


def fit_calibration(
    logits: Floats,
    targets: Targets,
    groups: Sequence[str],
    prevalence: Floats,
    output: OutputActivation,
    normal_mask: NDArray[np.bool_],
) -> Calibration:
    """Return the maximum a posteriori calibration of the validation `logits` [N, L].

    Balanced training inflates a label's logit in proportion to its rarity. The correction's strength is
    fitted across all labels, so a label with few or no validation examples uses the pooled estimate.
    The prior shrinks each label's individual shift towards zero.

    Args:
        logits: Shape [N, L].
        targets: Shape [N, L], NaN where not assessed.
        groups: Each image's patient or group.
        prevalence: Each label's prevalence [L] in the training split.
        output: The output activation.
        normal_mask: The mask [L] of the label, if any, that the other labels exclude.
    """
    sample_weights = compute_group_weights(groups)[:, None]
    is_present, is_assessed = targets == 1, ~np.isnan(targets)
    if output == "softmax":
        rarity = np.log(prevalence * len(prevalence))
    else:
        rarity = np.log(prevalence / (1 - prevalence))

    def build_calibration(parameters: Floats) -> Calibration:
        scale, rarity_correction, suspicion, *label_shifts = parameters
        return Calibration(
            scale=float(np.exp(SCALE_PRIOR_SCALE * scale)),
            shifts=RARITY_PRIOR_SCALE * rarity_correction * rarity
            + SHIFT_PRIOR_SCALE * np.array(label_shifts),
            normal_mask=normal_mask,
            normal_penalty=float(
                np.clip(NORMAL_PENALTY_PRIOR_MEAN + NORMAL_PENALTY_PRIOR_SCALE * suspicion, 0, 1)
            )
            if normal_mask.any()
            else 0,
        )

    def compute_loss(parameters: Floats) -> float:
        calibrated = np.where(is_assessed, build_calibration(parameters)(logits), -1e3)
        log_partition = (
            logsumexp(calibrated, -1, keepdims=True) * is_present
            if output == "softmax"
            else np.logaddexp(0, calibrated)
        )
        return (sample_weights * (log_partition - is_present * calibrated)).sum() + 2.5 * np.log1p(
            parameters**2 / 4
        ).sum()

    return build_calibration(minimize(compute_loss, np.zeros(3 + len(prevalence)), method="L-BFGS-B").x)
