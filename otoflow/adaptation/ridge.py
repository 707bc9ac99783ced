"""Ridge regression on embeddings in dual form, with exact leave-one-group-out predictions."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from otoflow.array_types import Floats
from otoflow.data.dataset import compute_group_weights
from otoflow.model.standardisation import add_median_floor

L2_PENALTY = 0.1
"""Relative to standardised embeddings of unit mean squared norm, and a mean weight of 1 for each group."""
_INTERCEPT_VARIANCE = 1e3
"""Added to the Gram matrix, which leaves the intercept all but unpenalised."""


@dataclass(frozen=True)
class RidgeFit:
    """The prediction for an embedding is `weights @ embedding + offset + intercept`."""

    weights: Floats
    offset: float
    intercept: float
    held_out: Floats
    """Each image's prediction [N] by the fit without its group."""


class RidgeSolver:
    """Factorises one set of images once, for any number of target vectors."""

    def __init__(self, embeddings: Floats, groups: NDArray[np.str_]) -> None:
        names, group_indices = np.unique(groups, return_inverse=True)
        self._group_rows = [np.flatnonzero(group_indices == index) for index in range(len(names))]
        weights = compute_group_weights(groups.tolist())
        self.sample_weights: Floats = weights * (len(names) / weights.sum())
        self._mean = np.average(embeddings, 0, weights)
        centred = embeddings - self._mean
        stddev = np.sqrt(np.average(centred**2, 0, weights))
        scale = add_median_floor(stddev, 1e-6)
        self._scale = scale * (np.linalg.norm(stddev / scale) + 1e-6)
        self.inputs = centred / self._scale
        gram = (self.inputs @ self.inputs.T).astype(np.float64) + _INTERCEPT_VARIANCE
        self._inverse = np.linalg.inv(gram + np.diag(L2_PENALTY / self.sample_weights))

    def fit(self, targets: Floats) -> RidgeFit:
        """Fit `targets` [N]. A held-out group's residuals are `inverse[g, g]^-1 @ dual[g]`."""
        targets = targets.astype(np.float64)
        dual = self._inverse @ targets
        held_out = np.empty(len(targets))
        for rows in self._group_rows:
            held_out[rows] = targets[rows] - np.linalg.solve(self._inverse[np.ix_(rows, rows)], dual[rows])
        weights = dual.astype(np.float32) @ self.inputs / self._scale
        return RidgeFit(
            weights=weights,
            offset=-float(weights @ self._mean.astype(np.float64)),
            intercept=_INTERCEPT_VARIANCE * float(dual.sum()),
            held_out=held_out,
        )
