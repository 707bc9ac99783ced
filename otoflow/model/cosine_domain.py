"""A domain that needs only each site's mean direction, which a private site can release as one noised sum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import model_validator

from otoflow.array_types import Floats
from otoflow.model.domain import FEATURE_COUNT
from otoflow.model.mucosa_discriminant import MucosaDiscriminant
from otoflow.model.packed_array import PackedArray
from otoflow.model.standardisation import fit_standardisation
from otoflow.serialization import ImmutableModel

AXIS_COUNT = 64
WHITENING_POWER = 0.75
THRESHOLD_RATIO = 0.77
EXACT_THRESHOLD_RATIO = 0.68
"""Without noise the threshold needs no safety margin against its own error, and can accept more images."""
PRIOR_SQUARED_LENGTH = 0.63
PRIOR_VARIANCE = 0.12**2
"""The prior on the squared length of a site's mean unit vector."""
MIN_STANDARD_ERRORS = 3.2
"""A threshold is never nearer to zero than this many standard deviations of a random direction's cosine, so
a mean that is mostly noise accepts few images."""
MAX_NOISE_STDDEV = 0.068
"""A mean with more noise on each coordinate cannot tell its site's images from others, and accepts none.
At ε = 8 this takes about 80 patients."""


@dataclass(frozen=True)
class SiteMean:
    """A site's mean unit vector over its groups."""

    vector: Floats
    group_count: float
    noise_stddev: float
    """Of each coordinate of `vector`."""

    def estimate_squared_length(self) -> float:
        """Return the squared length of the true mean, shrunk towards the prior by the noise."""
        estimate = self.vector @ self.vector - self._compute_noise_power()
        # The second term covers the noise along the mean and the noise in the count that divided it.
        variance = 2 * len(self.vector) * self.noise_stddev**4 + 8 * self.noise_stddev**2
        weight = PRIOR_VARIANCE / (PRIOR_VARIANCE + variance)
        return float(np.clip(weight * estimate + (1 - weight) * PRIOR_SQUARED_LENGTH, 0.01, 1))

    def estimate_signal_ratio(self) -> float:
        """Return the squared cosine between `vector` and the true mean."""
        signal_power = self.estimate_squared_length()
        return signal_power / (signal_power + self._compute_noise_power())

    def _compute_noise_power(self) -> float:
        return len(self.vector) * self.noise_stddev**2 + (1 - PRIOR_SQUARED_LENGTH) / self.group_count


def select_usable_means(means: Sequence[SiteMean]) -> list[SiteMean]:
    """Return the means within MAX_NOISE_STDDEV, and the pool of the others if that is within it."""
    noisy = [mean for mean in means if mean.noise_stddev > MAX_NOISE_STDDEV]
    candidates = [*means, _pool_means(noisy)] if noisy else means
    return [mean for mean in candidates if mean.noise_stddev <= MAX_NOISE_STDDEV]


def compute_acceptance_normals(means: Sequence[SiteMean], threshold_ratio: float) -> Floats:
    """Return rows [S, K] such that a unit vector is accepted if its product with any row is at least 1.

    A site's threshold is `threshold_ratio` times the expected cosine of its own images to its mean.
    """
    normals = []
    for mean in select_usable_means(means):
        expected_cosine = math.sqrt(mean.estimate_squared_length() * mean.estimate_signal_ratio())
        threshold = max(threshold_ratio * expected_cosine, MIN_STANDARD_ERRORS / math.sqrt(len(mean.vector)))
        normals.append(normalise_rows(mean.vector) / threshold)
    return np.array(normals)


def _pool_means(means: Sequence[SiteMean]) -> SiteMean:
    counts = np.array([mean.group_count for mean in means])
    weights = counts / counts.sum()
    return SiteMean(
        vector=weights @ np.array([mean.vector for mean in means]),
        group_count=counts.sum(),
        noise_stddev=math.hypot(*(weights * [mean.noise_stddev for mean in means])),
    )


def normalise_rows(vectors: Floats) -> Floats:
    """Scale `vectors` [..., K] to unit length. Zero vectors stay zero."""
    return vectors / (np.sqrt(np.vecdot(vectors, vectors))[..., None] + 1e-12)


@dataclass(frozen=True, eq=False)
class PatternProjection:
    """The partly whitened principal axes of public patterns' early features. It depends on no patient."""

    origin: Floats
    basis: Floats
    """[D, AXIS_COUNT]."""
    loadings: Floats
    """Orthonormal columns [patterns, AXIS_COUNT]: each axis as a combination of the patterns."""

    @classmethod
    def fit(cls, pattern_embeddings: Floats) -> Self:
        """Return the projection fitted to `pattern_embeddings` [patterns, D]."""
        features = np.asarray(pattern_embeddings[:, :FEATURE_COUNT], np.float64)
        origin, scale = fit_standardisation(features)
        loadings, singular_values, axes = np.linalg.svd((features - origin) / scale, full_matrices=False)
        gains = (singular_values[:AXIS_COUNT] + 1e-3 * singular_values[0] + 1e-12) ** -WHITENING_POWER
        return cls(origin, axes[:AXIS_COUNT].T * gains / scale[:, None], loadings[:, :AXIS_COUNT])

    def encode_direction(self, embedding: Floats) -> Floats:
        """Return the unit direction of `embedding` [D] in pattern coordinates [patterns].

        Unlike coordinates on the axes, these do not depend on the signs that a machine's SVD chooses.
        """
        return self.loadings @ normalise_rows((embedding[: len(self.origin)] - self.origin) @ self.basis)


class CosineDomain(ImmutableModel):
    """The embeddings whose projected direction is close to some site's mean direction."""

    origin: PackedArray
    basis: PackedArray
    normals: PackedArray
    mucosa: tuple[MucosaDiscriminant, ...] = ()
    """On an embedding's sketch, one for each row of `normals`."""

    @cached_property
    def _arrays(self) -> _CosineArrays:
        return _CosineArrays(self.origin.to_array(), self.basis.to_array(), self.normals.to_array())

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if len(self.basis.shape) != 2 or self.basis.shape != (*self.origin.shape, *self.normals.shape[1:]):
            raise ValueError("origin, basis and normals must have the shapes [D], [D, K] and [S, K]")
        return self

    def contains(self, embedding: Floats) -> bool:
        """Return whether `embedding` [D] is inside the domain."""
        arrays = self._arrays
        direction = normalise_rows((embedding[: len(arrays.origin)] - arrays.origin) @ arrays.basis)
        return bool((arrays.normals @ direction >= 1).any())

    def is_mucosa(self, sketch: Floats) -> bool:
        """Return whether every site's discriminant classifies `sketch` as a nose or a throat."""
        return bool(self.mucosa) and all(
            discriminant.compute_relative_score(sketch) > 1 for discriminant in self.mucosa
        )


@dataclass(frozen=True, eq=False)
class _CosineArrays:
    origin: Floats
    basis: Floats
    normals: Floats


def fit_cosine_domain(projection: PatternProjection, means: Sequence[SiteMean]) -> CosineDomain:
    """Fit a domain to the sites' `means` of `projection.encode_direction`."""
    projected = [
        SiteMean(mean.vector @ projection.loadings, mean.group_count, mean.noise_stddev) for mean in means
    ]
    ratio = THRESHOLD_RATIO if any(mean.noise_stddev for mean in means) else EXACT_THRESHOLD_RATIO
    normals = compute_acceptance_normals(projected, ratio).reshape(-1, projection.basis.shape[1])
    return CosineDomain(
        origin=PackedArray.from_array(projection.origin),
        basis=PackedArray.from_array(projection.basis),
        normals=PackedArray.from_array(normals),
    )
