"""Gradients of a linear head, clipped per patient without materialising any per-patient gradient.

With residuals R [images, L] and inputs X [images, D], a patient's gradient is RᵀX, and its squared norm
is the sum of R ∘ (XXᵀ R). The small Gram matrices XXᵀ are constant. Everything is in double precision.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from otoflow.privacy.clipping import Array, ClippedSum, append_loss_sum

LossGradientFunction = Callable[[Array], tuple[Array, Array]]
"""Logits [images, L] -> each image's loss [images] and its derivative [images, L]."""

MAX_INPUT_NORM = 10
MAX_WEIGHT_MAGNITUDE = 1e4
"""Far above legitimate values. Beyond them, rounding in a batched product could couple two patients."""


class LinearGradients:
    """Per-patient clipped gradients for logits = inputs @ weights."""

    def __init__(
        self, inputs: Array, unit_sizes: NDArray[np.integer], compute_loss_and_gradient: LossGradientFunction
    ) -> None:
        """In `inputs` [images, D] a patient's images are contiguous; `unit_sizes` counts them."""
        inputs = np.nan_to_num(inputs.astype(np.float64), copy=False, posinf=0, neginf=0)
        with np.errstate(over="ignore"):
            input_norms = np.sqrt(np.einsum("ij,ij->i", inputs, inputs))
        inputs *= MAX_INPUT_NORM / np.maximum(input_norms, MAX_INPUT_NORM)[:, None]
        self._inputs = inputs
        self._unit_sizes = unit_sizes
        self._compute_loss_and_gradient = compute_loss_and_gradient
        gram_matrices = [
            patient_inputs @ patient_inputs.T for patient_inputs in np.split(inputs, unit_sizes.cumsum()[:-1])
        ]
        # One sparse array among the blocks selects SciPy's sparse array interface.
        self._gram_matrices = sparse.block_diag(
            [sparse.coo_array(gram_matrices[0]), *gram_matrices[1:]], "csr"
        )
        self._patients = np.arange(len(unit_sizes)).repeat(unit_sizes)

    def __call__(self, weights: Array, sample_mask: NDArray[np.bool_], clip_norm: float) -> ClippedSum:
        """Return the clipped sum at `weights` [L * D] over the patients in `sample_mask`."""
        # A NaN would reach the sum only if there is a patient, and no noise hides that.
        bounded_weights = np.nan_to_num(weights).clip(-MAX_WEIGHT_MAGNITUDE, MAX_WEIGHT_MAGNITUDE)
        weight_matrix = bounded_weights.reshape(-1, self._inputs.shape[1])
        losses, residuals = self._compute_loss_and_gradient(self._inputs @ weight_matrix.T.astype(np.float64))
        residuals = residuals / np.sqrt(self._unit_sizes)[self._patients, None]
        squared_norms = self._sum_by_patient((residuals * (self._gram_matrices @ residuals)).sum(1))
        clip_factors = sample_mask * clip_norm / np.sqrt(np.maximum(squared_norms, clip_norm**2))
        total = (residuals * clip_factors[self._patients, None]).T @ self._inputs
        return append_loss_sum(
            total.ravel(), (self._sum_by_patient(losses) / self._unit_sizes)[sample_mask], clip_norm
        )

    def _sum_by_patient(self, values: Array) -> Array:
        return np.bincount(self._patients, values, len(self._unit_sizes)).astype(float)
