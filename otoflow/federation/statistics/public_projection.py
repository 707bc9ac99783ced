"""A public projection of features to about 200 directions, in which a private head is trained.

The noise is isotropic but images vary in few directions, so dropping the others removes noise and little
signal. Directions that are sensitive to camera rotation or lighting are shrunk, which leaves more of a
patient's clipped gradient for the findings. Directions that separate the findings of generated ears are
added, and the head starts from them. Only generated images are used, so there is no privacy cost.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from otoflow import progress
from otoflow.config.recipe import Augmentation, Encoder
from otoflow.features.extraction import compute_embedding
from otoflow.federation.protocol.messages import pack_arrays, unpack_arrays
from otoflow.images.augment import create_augmented_view
from otoflow.images.decode import Pixels
from otoflow.images.public_ears import FINDING_BY_LABEL, FINDINGS, generate_public_ear
from otoflow.images.public_images import generate_public_image
from otoflow.model.parameters import compute_basis_coefficients, compute_gram_matrix
from otoflow.model.standardisation import add_median_floor
from otoflow.networks.encoder_identity import compute_encoder_id
from otoflow.parallel import map_in_threads
from otoflow.privacy.clipping import Array
from otoflow.storage.file_cache import get_or_create_cached_file

FORMAT_VERSION = 3
PATTERN_COUNT = 320
EAR_COUNT = 384
COMPONENT_COUNT = 96
"""The number of principal directions of the patterns, and that of the ears."""
MIN_DIRECTION_COUNT = 48
_DIRECTION_NOISE_PRODUCT = 2.5
"""The direction count times the noise's standard deviation in each coordinate of the mean feature."""
_AUGMENTATION = Augmentation(rotation_degrees=180, zoom=0.25, brightness=0.3)
_AUGMENTATION_VARIANCE_FLOOR = 0.15
_PATTERN_WHITENING = 0.25
_EAR_WHITENING = 0.1
_EAR_GAIN = 0.7
_FINDING_GAIN = 0.8
"""The gains are relative to that of the patterns' directions."""
_INITIAL_WEIGHT = 4
"""A label's initial weight on the direction of its generated finding."""


@dataclass(frozen=True)
class PublicProjection:
    origin: Array
    """The mean generated image's features [D]."""
    deviation: Array
    """Each feature's standard deviation among the generated images [D]."""
    basis: Array
    """[D, K]. A generated image's `(features - origin) @ basis` has about unit length."""
    finding_directions: Array = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    """[D, FINDINGS], within the span of `basis`. It is empty in a run that stored format version 2."""

    @classmethod
    def from_encoder(cls, encoder: Encoder) -> Self:
        """Return the projection for `encoder`, which is computed once and kept in the file cache."""

        def fit_projection() -> bytes:
            pattern_pairs = _encode_image_pairs(encoder, generate_public_image, PATTERN_COUNT, "patterns")
            ear_pairs = _encode_image_pairs(encoder, generate_public_ear, EAR_COUNT, "ears")
            return pack_arrays(vars(cls.from_pairs(pattern_pairs, ear_pairs)))

        file_name = f"{compute_encoder_id(encoder)}-subspace-{FORMAT_VERSION}.safetensors"
        return cls(**unpack_arrays(get_or_create_cached_file(file_name, fit_projection)))

    @classmethod
    def from_pairs(cls, pattern_pairs: Array, ear_pairs: Array) -> Self:
        """Return the projection fitted to the features [N, 2, D] of images and their augmented views.

        `ear_pairs` cycles through `FINDINGS`. The basis is ordered by descending variance.
        """
        pattern_basis = _PrincipalComponents.from_pairs(pattern_pairs).compute_basis(_PATTERN_WHITENING)
        ears = _PrincipalComponents.from_pairs(ear_pairs)
        finding_directions = _FINDING_GAIN * ears.fit_finding_directions()
        basis = np.hstack([pattern_basis, _EAR_GAIN * ears.compute_basis(_EAR_WHITENING), finding_directions])

        features = np.vstack([*pattern_pairs, *ear_pairs])
        origin = features.mean(0)
        projected = ((features - origin) @ basis).astype(np.float64)
        # A rotation does not change gradient descent, and it exposes linearly dependent directions.
        variances, axes = _compute_eigenpairs(projected.T @ projected / len(projected))
        norm = np.sqrt(variances.sum())
        return cls(
            origin,
            features.std(0),
            (basis @ axes / norm).astype(np.float32),
            (finding_directions / norm).astype(np.float32),
        )

    def create_initial_kernel(self, labels: Sequence[str]) -> Array:
        """Return a linear head's initial kernel [D, L]. It is zero for a label that is not generated."""
        kernel = np.zeros((len(self.origin), len(labels)), np.float32)
        for column, label in enumerate(labels):
            if label in FINDING_BY_LABEL and self.finding_directions.size:
                kernel[:, column] = self.finding_directions[:, FINDINGS.index(FINDING_BY_LABEL[label])]
        return _INITIAL_WEIGHT * kernel

    def choose_direction_count(self, mean_noise_stddev: float) -> int | None:
        """Return how many directions to train, or None for all, from the noise in the mean feature."""
        if not self.finding_directions.size:  # Format version 2 is not ordered by variance.
            return None
        direction_count = max(round(_DIRECTION_NOISE_PRODUCT / mean_noise_stddev), MIN_DIRECTION_COUNT)
        return direction_count if direction_count < self.basis.shape[1] else None

    def truncate(self, direction_count: int | None) -> Self:
        """Return the projection on the first `direction_count` directions, or on all for None."""
        basis = np.ascontiguousarray(self.basis[:, :direction_count])
        if basis.shape == self.basis.shape:
            return self
        coefficients = compute_basis_coefficients(self.basis, self.finding_directions)[:direction_count]
        return replace(self, basis=basis, finding_directions=basis @ coefficients.astype(np.float32))

    def reconstruct_features(self, projected: Array) -> Array:
        """Return the features [D] nearest to `origin` whose projection is `projected` [K]."""
        return self.origin + self.basis @ np.linalg.solve(compute_gram_matrix(self.basis), projected)

    def extend_basis(self, kernel: Array) -> Self:
        """Return the projection extended to span `kernel` [D, L], so that a head can be initialised to it."""
        residual = kernel - self.basis @ compute_basis_coefficients(self.basis, kernel)
        directions, singular_values, _ = np.linalg.svd(residual, full_matrices=False)
        columns = directions[:, singular_values > 1e-4 * np.linalg.norm(kernel)]
        columns /= 50 * np.linalg.norm(columns * self.deviation[:, None], axis=0)
        return replace(self, basis=np.hstack([self.basis, columns], dtype=np.float32))


@dataclass(frozen=True)
class _PrincipalComponents:
    """The principal components of generated images' features, by descending variance."""

    directions: Array
    """[D, K]"""
    variances: Array
    """[K]"""
    scores: Array
    """[N, 2, K]: the centred projections of the images and their augmented views."""

    @classmethod
    def from_pairs(cls, pairs: Array) -> Self:
        features = pairs.reshape(-1, pairs.shape[-1])
        centred = features - features.mean(0)
        # Partial standardisation, so that the layers with the largest values do not dominate the directions.
        gains = add_median_floor(centred.std(0), 1e-12) ** -0.5
        scaled = centred * gains
        eigenvalues, eigenvectors = _compute_eigenpairs((scaled @ scaled.T).astype(np.float64))
        directions = (scaled * gains).T @ (eigenvectors / eigenvalues**0.5).astype(np.float32)
        scores = (eigenvectors * eigenvalues**0.5).reshape(len(pairs), 2, -1)
        return cls(directions, eigenvalues / len(features), scores)

    def compute_basis(self, whitening: float) -> Array:
        """Return the leading directions, each divided by its variance to the power `whitening`.

        Combinations of them that augmentation changes are then shrunk.
        """
        variances = self.variances[:COMPONENT_COUNT]
        weights = np.eye(len(self.variances), len(variances)) * variances**-whitening
        differences = (self.scores[:, 0] - self.scores[:, 1]) @ weights
        augmentation_variances, axes = np.linalg.eigh(differences.T @ differences)
        relative_variances = augmentation_variances / augmentation_variances.mean()
        return self._combine_directions(weights @ axes / (relative_variances + _AUGMENTATION_VARIANCE_FLOOR))

    def fit_finding_directions(self) -> Array:
        """Return the ridge regression [D, FINDINGS] of each finding's indicator on the features."""
        indicators = np.eye(len(FINDINGS))[np.arange(len(self.scores)) % len(FINDINGS)]
        covariances = self.scores.mean(1).T @ indicators
        return self._combine_directions(covariances / (self.variances + 2 * self.variances.mean())[:, None])

    def _combine_directions(self, weights: Array) -> Array:
        """Return `directions @ weights`, scaled so that the projections have a mean squared norm of 1."""
        total_variance = self.variances @ (weights**2).sum(1)
        return self.directions @ (weights / np.sqrt(total_variance)).astype(np.float32)


def _compute_eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """Return the eigenvalues of `matrix` that exceed rounding error, descending, and their eigenvectors."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    indices = np.flatnonzero(eigenvalues > 1e-6 * eigenvalues[-1])[::-1]
    return eigenvalues[indices], eigenvectors[:, indices]


def _encode_image_pairs(
    encoder: Encoder, generate_image: Callable[[int, int], Pixels], image_count: int, description: str
) -> Array:
    """Return the features [image_count, 2, D] of generated images and an augmented view of each."""

    def embed_pair(seed: int) -> Array:
        pixels = generate_image(seed, encoder.image_size)
        augmented = create_augmented_view(pixels, f"{seed:x}", 1, _AUGMENTATION)
        return np.stack([compute_embedding(encoder, pixels), compute_embedding(encoder, augmented)])

    pairs = map_in_threads(embed_pair, range(image_count))
    task = f"Encoding generated {description} (first use only)"
    return np.stack(list(progress.track_progress(pairs, task, image_count)))
