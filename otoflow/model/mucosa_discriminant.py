"""A linear discriminant between one camera's ears and generated nose and throat endoscopy.

A domain's subspace describes a camera, so alone it accepts any anatomy from that camera or, for a source of
many cameras, from any endoscope. The discriminant needs only the ears' mean and variance.
"""

from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field

from otoflow.array_types import Floats
from otoflow.model.packed_array import PackedArray
from otoflow.serialization import ImmutableModel

L2_PENALTY = 5.0
"""For features of unit squared norm. Directions in which the mucosa images vary by more are discounted."""
MIN_THRESHOLD = 0.3
THRESHOLD_STDDEVS = 2.0
"""The threshold is at least this many standard deviations of the ears' own scores, so an encoder that
separates the two classes poorly still accepts most ears."""
SKETCH_THRESHOLD = 0.35


class MucosaDiscriminant(ImmutableModel):
    """The score `weights @ features + offset`: 0 for the mean ear, and 1 for the mean mucosa image."""

    weights: PackedArray
    """On a sketch, or on the embedding's second half, whose late layers describe shapes."""
    offset: float
    threshold: float = Field(gt=0)

    @cached_property
    def _weight_vector(self) -> Floats:
        return self.weights.to_array()

    @classmethod
    def fit(cls, embeddings: Floats, sample_weights: Floats, mucosa_embeddings: Floats) -> Self:
        """Fit to the ears' `embeddings` [N, D] with `sample_weights` [N], and `mucosa_embeddings` [M, D]."""
        start = embeddings.shape[1] // 2
        ear_features = embeddings[:, start:]
        mucosa_features = mucosa_embeddings[:, start:].astype(np.float64)
        mean = np.average(ear_features, 0, sample_weights)
        variance = np.average((ear_features - mean) ** 2, 0, sample_weights) + mucosa_features.var(0)
        scale = np.sqrt(variance + 0.1 * (np.median(variance) or variance.mean())) + 1e-6
        difference = (mucosa_features.mean(0) - mean) / scale
        centred = (mucosa_features - mucosa_features.mean(0)) / scale
        direction = _discount_variation(difference, centred, L2_PENALTY * len(mean))
        weights = direction / scale / (direction @ difference + 1e-12)
        stddev = np.sqrt(np.average(((ear_features - mean) @ weights) ** 2, weights=sample_weights))
        return cls(
            weights=PackedArray.from_array(weights),
            offset=-float(weights @ mean),
            threshold=max(round(THRESHOLD_STDDEVS * float(stddev), 2), MIN_THRESHOLD),
        )

    @classmethod
    def fit_to_sketch(cls, mean_sketch: Floats, noise_stddev: float, mucosa_sketches: Floats) -> Self:
        """Fit to a site's `mean_sketch` [K], noised by `noise_stddev`, and `mucosa_sketches` [M, K]."""
        centre = mucosa_sketches.mean(0)
        discount = _discount_variation(np.eye(len(centre)), mucosa_sketches - centre, L2_PENALTY)
        direction = discount @ (centre - mean_sketch)
        squared_distance = direction @ (centre - mean_sketch) - noise_stddev**2 * np.trace(discount)
        weights = direction / max(squared_distance, 1e-3)
        return cls(
            weights=PackedArray.from_array(weights),
            offset=1 - float(weights @ centre),
            threshold=SKETCH_THRESHOLD,
        )

    def compute_relative_score(self, embeddings: Floats) -> Floats:
        """Return the score [...] of `embeddings` [..., D] in thresholds, which is at most 1 for an ear."""
        weights = self._weight_vector
        return (embeddings[..., -len(weights) :] @ weights + self.offset) / self.threshold


def _discount_variation(vectors: Floats, centred: Floats, penalty: float) -> Floats:
    """Return `penalty * inverse(centred.T @ centred + penalty * I) @ vectors`, by the Woodbury identity."""
    gram = centred @ centred.T + penalty * np.eye(len(centred))
    return vectors - centred.T @ np.linalg.solve(gram, centred @ vectors)
