"""Cross-entropy weighted by inverse frequency, over the cells that were assessed."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otoflow.array_types import Floats
from otoflow.config.recipe import OutputActivation
from otoflow.data.dataset import Targets
from otoflow.model.spec import compute_probabilities

ClassWeights = NDArray[np.float32]
_MASKED_LOGIT_OFFSET = 1e9
"""Subtracted from the logit of a class that was not assessed, which removes it from the softmax."""


def compute_class_weights(
    present_counts: NDArray[np.floating], absent_counts: NDArray[np.floating], output: OutputActivation
) -> ClassWeights:
    """Return weights [2, L], averaging 1, of an absent and a present cell, from label counts [L]."""
    counts = np.maximum([absent_counts, present_counts], 1)
    if output == "softmax":
        return (counts[1].mean() / counts).astype(np.float32)
    return (counts.mean(0) / counts).astype(np.float32)


def compute_cross_entropy(
    targets: Targets, logits: Floats, output: OutputActivation, weights: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return each image's loss [N] and its gradient [N, L], from `targets` and `logits` [N, L]."""
    absent, present = ((targets == value).astype(logits.dtype) for value in (0, 1))
    if weights is not None:
        absent = absent * weights[0]
        present = present * weights[1]
    if output == "softmax":
        logits = np.where(np.isnan(targets), logits - _MASKED_LOGIT_OFFSET, logits)
        negative_log_probs = np.logaddexp.reduce(logits, -1, keepdims=True) - logits
        return (present * negative_log_probs).sum(-1), present.sum(-1, keepdims=True) * np.exp(
            -negative_log_probs
        ) - present
    cell_losses = present * np.logaddexp(0, -logits) + absent * np.logaddexp(0, logits)
    gradient = ((present + absent) * compute_probabilities(logits, output) - present) / logits.shape[-1]
    return cell_losses.mean(-1), gradient


def create_weighted_loss(weights: ClassWeights, output: OutputActivation) -> Callable[[Any, Any], Any]:
    """Return the same loss in Keras operations: (targets, logits) -> each image's loss [N]."""
    from keras import ops

    # Keras derives the metric's key in its logs from this function's name.
    def cross_entropy(targets: Any, logits: Any) -> Any:
        absent, present = (ops.cast(ops.equal(targets, value), "float32") for value in (0, 1))
        if output == "softmax":
            logits = logits - _MASKED_LOGIT_OFFSET * (1 - present - absent)
            return -ops.sum(present * weights[1] * ops.log_softmax(logits), -1)
        present_losses = present * weights[1] * ops.softplus(-logits)
        absent_losses = absent * weights[0] * ops.softplus(logits)
        return ops.mean(present_losses + absent_losses, -1)

    return cross_entropy
