"""The region of embedding space in which a model has evidence, described by aggregates only.

Each camera is a mean, a scale and the subspace that its cluster centroids span. An image is inside if its
standardised embedding is near that subspace, and its mucosa discriminant classifies it as an ear.
`benchmarks/model/abstention.py` measures every setting here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from otoflow.array_types import Floats
from otoflow.errors import OtoflowError
from otoflow.model.mucosa_discriminant import MucosaDiscriminant
from otoflow.model.packed_array import PackedArray
from otoflow.model.standardisation import add_median_floor
from otoflow.serialization import ImmutableModel

MIN_GROUP_COUNT = 10
"""No stored statistic describes fewer patients or groups than this."""
FEATURE_COUNT = 896
"""How many leading features of an embedding are used. They come from the earliest layers (the first six
blocks of EfficientNet-B0), which vary more between cameras than between diagnoses."""
MAX_CENTROID_COUNT = 32
FOLD_COUNT = 5
THRESHOLD_QUANTILE = 0.9
THRESHOLD_FACTOR = 1.3
"""The threshold is this multiple of that quantile of the out-of-fold distances. A quantile further into the
tail would depend on one or two groups."""
MIN_CAMERA_GROUP_COUNT = 20
SPLIT_AXIS_COUNT = 3
MIN_SPLIT_VARIANCE_RATIO = 0.75
"""G groups are split into two cameras if that explains this share, plus 1 / sqrt(G), of the variance along a
principal axis. The best split explains 0.64 of a normal distribution's variance, and 0.75 of a uniform's."""

Indices = NDArray[np.integer]


class TooFewGroupsError(OtoflowError):
    """A stored statistic would describe fewer than MIN_GROUP_COUNT groups."""


@dataclass(frozen=True, eq=False)
class _Subspace:
    mean: Floats
    scale: Floats
    basis: Floats
    """Orthonormal rows [K, D]."""

    def compute_distance(self, embeddings: Floats) -> Floats:
        """Return the root mean square residual [...] of `embeddings` [..., D or more]."""
        standardised = (embeddings[..., : len(self.mean)] - self.mean) / self.scale
        residual = standardised - standardised @ self.basis.T @ self.basis
        return np.sqrt(np.vecdot(residual, residual) / len(self.mean))


class DomainComponent(ImmutableModel):
    """The images of one camera."""

    group_counts: tuple[int, ...] = Field(min_length=1)
    """How many groups each centroid averages."""
    threshold: float = Field(gt=0)
    mean: PackedArray
    scale: PackedArray
    basis: PackedArray
    mucosa: MucosaDiscriminant | None = None

    @cached_property
    def _subspace(self) -> _Subspace:
        return _Subspace(self.mean.to_array(), self.scale.to_array(), self.basis.to_array())

    @model_validator(mode="after")
    def _check_arrays(self) -> Self:
        if len(self.basis.shape) != 2 or not self.mean.shape == self.scale.shape == self.basis.shape[1:]:
            raise ValueError("mean, scale and basis must have the shapes [D], [D] and [K, D]")
        if not (self.scale.to_array() > 0).all():
            raise ValueError("scale must be positive")
        return self

    def compute_relative_distance(self, embeddings: Floats) -> Floats:
        distance = self._subspace.compute_distance(embeddings) / self.threshold
        if self.mucosa is None:
            return distance
        return np.maximum(distance, self.mucosa.compute_relative_score(embeddings))


class Domain(ImmutableModel):
    """The images of one source, which may have several cameras."""

    components: tuple[DomainComponent, ...] = Field(min_length=1)

    def compute_relative_distance(self, embeddings: Floats) -> Floats:
        """Return the distance [...] of `embeddings` [..., D] in thresholds, which is at most 1 inside."""
        distances = [component.compute_relative_distance(embeddings) for component in self.components]
        return reduce(np.minimum, distances)

    def contains(self, embedding: Floats) -> bool:
        """Return whether `embedding` [D] is inside the domain."""
        return any(component.compute_relative_distance(embedding) <= 1 for component in self.components)


def fit_domain(embeddings: Floats, groups: Sequence[str], mucosa_embeddings: Floats | None = None) -> Domain:
    """Fit a domain to `embeddings` [N, D]. `groups` [N] names each image's group; each group counts once.

    With `mucosa_embeddings` [M, D], those of generated noses and throats, images like them are outside it.

    Raises:
        TooFewGroupsError: `groups` has fewer than MIN_GROUP_COUNT distinct values.
    """
    group_count = len(set(groups))
    if group_count < MIN_GROUP_COUNT:
        raise TooFewGroupsError(
            f"a domain needs images of {MIN_GROUP_COUNT} patients or groups, and there are {group_count}; "
            "add images"
        )
    indices = np.unique(groups, return_inverse=True)[1]
    return Domain(components=_fit_components(np.asarray(embeddings, np.float32), indices, mucosa_embeddings))


def _fit_components(embeddings: Floats, groups: Indices, mucosa: Floats | None) -> list[DomainComponent]:
    features = embeddings[:, :FEATURE_COUNT]
    groups = np.unique(groups, return_inverse=True)[1]
    mean, scale = _fit_standardisation(features, groups)
    is_first_camera = _find_camera_split(_average_by_group((features - mean) / scale, groups))
    if is_first_camera is None:
        return [_fit_component(embeddings, groups, mucosa)]
    masks = (is_first_camera[groups], ~is_first_camera[groups])
    return [
        component for mask in masks for component in _fit_components(embeddings[mask], groups[mask], mucosa)
    ]


def _fit_component(embeddings: Floats, groups: Indices, mucosa: Floats | None) -> DomainComponent:
    features = embeddings[:, :FEATURE_COUNT]
    distances = np.empty(len(embeddings))
    for fold in range(FOLD_COUNT):
        is_held_out = groups % FOLD_COUNT == fold
        subspace, _ = _fit_subspace(features[~is_held_out], groups[~is_held_out])
        distances[is_held_out] = subspace.compute_distance(features[is_held_out])
    weights = 1 / np.bincount(groups)[groups]
    quantile = np.quantile(distances, THRESHOLD_QUANTILE, weights=weights, method="inverted_cdf")
    subspace, group_counts = _fit_subspace(features, groups)
    return DomainComponent(
        group_counts=group_counts,
        threshold=max(round(THRESHOLD_FACTOR * quantile, 2), 0.01),
        mean=PackedArray.from_array(subspace.mean),
        scale=PackedArray.from_array(subspace.scale),
        basis=PackedArray.from_array(subspace.basis),
        mucosa=None if mucosa is None else MucosaDiscriminant.fit(embeddings, weights, mucosa),
    )


def _fit_subspace(features: Floats, groups: Indices) -> tuple[_Subspace, list[int]]:
    """Return the subspace through the centroids, and each centroid's group count."""
    groups = np.unique(groups, return_inverse=True)[1]
    mean, scale = _fit_standardisation(features, groups)
    points = _average_by_group((features - mean) / scale, groups)
    clusters = _partition_points(points, min(max(len(points) // MIN_GROUP_COUNT, 1), MAX_CENTROID_COUNT))
    centroids = np.array([cluster.mean(0) for cluster in clusters])
    basis = np.linalg.svd(centroids, full_matrices=False).Vh[:-1]  # K centred points span K - 1 dimensions.
    return _Subspace(mean, scale, basis), [len(cluster) for cluster in clusters]


def _fit_standardisation(features: Floats, groups: Indices) -> tuple[Floats, Floats]:
    mean = _average_by_group(features, groups).mean(0)
    stddev = np.sqrt(_average_by_group((features - mean) ** 2, groups).mean(0))
    return mean, add_median_floor(stddev, 1e-6, fall_back_to_mean=True)


def _average_by_group(values: Floats, groups: Indices) -> Floats:
    """Return the group means [G, D] of `values` [N, D]. `groups` [N] uses every index below G."""
    membership = (groups == np.arange(groups.max() + 1)[:, None]).astype(np.float32)
    return membership @ values / membership.sum(1, keepdims=True)


def _partition_points(points: Floats, cluster_count: int) -> list[Floats]:
    """Bisect `points` [G, D] along principal axes into clusters of at least G // cluster_count points."""
    if cluster_count == 1:
        return [points]
    left_count = cluster_count // 2
    order = np.argsort(_project_on_principal_axes(points)[0])
    left, right = np.split(points[order], [len(points) * left_count // cluster_count])
    return _partition_points(left, left_count) + _partition_points(right, cluster_count - left_count)


def _find_camera_split(points: Floats) -> NDArray[np.bool_] | None:
    """Return the mask [G] of one of two well-separated clusters of `points` [G, D], or None."""
    left_sizes = np.arange(MIN_CAMERA_GROUP_COUNT, len(points) - MIN_CAMERA_GROUP_COUNT + 1)
    if not len(left_sizes):
        return None
    min_ratio = MIN_SPLIT_VARIANCE_RATIO + len(points) ** -0.5
    for coordinates in _project_on_principal_axes(points)[:SPLIT_AXIS_COUNT]:
        order = np.argsort(coordinates)
        left_sums = coordinates[order].cumsum()[left_sizes - 1]
        explained = left_sums**2 * len(points) / (left_sizes * (len(points) - left_sizes))
        if explained.max() > min_ratio * (coordinates @ coordinates):
            return np.isin(np.arange(len(points)), order[: left_sizes[explained.argmax()]])
    return None


def _project_on_principal_axes(points: Floats) -> Floats:
    """Return the centred coordinates [axes, G] of `points` [G, D], by descending variance."""
    centred = points - points.mean(0)
    eigenvalues, eigenvectors = np.linalg.eigh(centred @ centred.T)
    return (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T[::-1]
