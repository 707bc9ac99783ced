"""The summary features of an image for monitoring. A reference is built only from sums of signatures."""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from otoflow.array_types import Floats
from otoflow.images.decode import Pixels
from otoflow.images.mucosa_generator import generate_mucosa_images
from otoflow.images.ood_generator import generate_ood_images
from otoflow.images.public_images import generate_public_image
from otoflow.model.cosine_domain import PatternProjection, normalise_rows
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.spec import ModelSpec
from otoflow.model.standardisation import fit_standardisation
from otoflow.parallel import map_in_threads
from otoflow.serialization import compute_sha256
from otoflow.storage.file_cache import get_or_create_cached_file

OOD_IMAGE_COUNT = 128
PATTERN_COUNT = 128
MUCOSA_IMAGE_COUNT = 128
SKETCH_SIZE = 256

QUALITY_SIGNALS = {
    "brightness": (4.95, 0.25),
    "contrast": (3.65, 0.27),
    "sharpness": (-1.27, 0.22),
    "redness": (0.22, 0.13),
    "blueness": (-0.12, 0.12),
}
"""The typical mean of each logarithmic signal, and its typical standard deviation between ears."""
_QUALITY_MEANS, _QUALITY_STDDEVS = np.array(list(QUALITY_SIGNALS.values())).T
_QUALITY_CLIP_NORM = 4.5
_FINDINGS_CLIP_NORM = 2**0.5

SIGNATURE_GAINS = {
    "count": 0.08**0.5,
    "direction": 0.25**0.5,
    "sketch": 0.25**0.5,
    "quality": 0.35**0.5 / _QUALITY_CLIP_NORM,
    "findings": 0.07**0.5 / _FINDINGS_CLIP_NORM,
}
"""Each part's factor in a signature. The fractions under the roots sum to 1, which bounds the norm."""


@dataclass(frozen=True)
class DriftFeatures:
    """The features on which drift is measured, of one image or, with a leading axis, of several."""

    sketch: Floats
    """The embedding's direction, projected to [SKETCH_SIZE] and of unit length."""
    quality: Floats
    """[len(QUALITY_SIGNALS)], standardised."""
    findings: Floats
    """[labels], 1 where a score is above its threshold."""


@dataclass(frozen=True)
class SummaryFeatureExtractor:
    """Standardises embeddings by those of generated out-of-distribution images, so it holds no patient
    data.
    """

    spec: ModelSpec
    centre: Floats
    scale: Floats
    pattern_projection: PatternProjection | None = None
    """With signature version 2, a signature's direction is in this projection. It has far fewer dimensions
    than the embedding, so its noised mean is accurate enough for a domain."""

    @classmethod
    def from_encoder(cls, spec: ModelSpec, embed: Callable[[Pixels], Floats]) -> Self:
        """Return the extractor for the encoder `embed`, fitted to generated images."""
        return cls.from_ood_embeddings(
            spec, embed_ood_images(spec, embed), fit_pattern_projection(spec, embed)
        )

    @classmethod
    def from_ood_embeddings(
        cls, spec: ModelSpec, embeddings: Floats, pattern_projection: PatternProjection | None = None
    ) -> Self:
        mean, scale = fit_standardisation(embeddings)
        return cls(spec, mean, scale, pattern_projection)

    @property
    def size(self) -> int:
        return _count_coordinates(self.spec, self._get_direction_width())

    def _get_direction_width(self) -> int:
        return PATTERN_COUNT if self.pattern_projection else len(self.centre)

    def compute_sketch(self, embedding: Floats) -> Floats:
        """Return the count sketch [SKETCH_SIZE] of the direction of `embedding` [D], at unit length."""
        buckets, signs = self._projection
        return normalise_rows(
            np.bincount(buckets, self.compute_direction(embedding) * signs, SKETCH_SIZE).astype(float)
        )

    def expand_sketch_weights(self, weights: Floats) -> Floats:
        """Return weights [D] on a direction that approximate `weights` [SKETCH_SIZE] on its sketch."""
        buckets, signs = self._projection
        return weights[buckets] * signs

    def compute_direction(self, embedding: Floats) -> Floats:
        """Return `embedding` [..., D] standardised and scaled to unit length."""
        return normalise_rows((embedding - self.centre) / self.scale)

    def extract_drift_features(self, output: InferenceOutput) -> DriftFeatures:
        quality = output.quality
        logarithms = (
            math.log(quality.brightness + 5),
            math.log(quality.contrast + 5),
            quality.sharpness,
            quality.redness,
            quality.blueness,
        )
        return DriftFeatures(
            sketch=self.compute_sketch(output.embedding),
            quality=_clip_norm((logarithms - _QUALITY_MEANS) / _QUALITY_STDDEVS, _QUALITY_CLIP_NORM),
            findings=_clip_norm(
                self.spec.select_findings(self.spec.compute_scores(output.logits)) * 1.0, _FINDINGS_CLIP_NORM
            ),
        )

    def compute_signature(self, output: InferenceOutput) -> Floats:
        """Return the image's signature: a vector [size] of L2 norm at most 1, for any input."""
        encode = (
            self.pattern_projection.encode_direction if self.pattern_projection else self.compute_direction
        )
        parts = {
            "count": np.ones(1),
            "direction": encode(output.embedding),
            **vars(self.extract_drift_features(output)),
        }
        signature = np.concatenate(
            [gain * parts[name] for name, gain in SIGNATURE_GAINS.items()], dtype=np.float64
        )
        return _clip_norm(np.nan_to_num(signature, posinf=0, neginf=0), 1)

    def split_signature(self, total: Floats) -> dict[str, Floats]:
        """Return the sum of each part, from `total`, a sum of signatures."""
        parts = np.split(
            total, np.cumsum([1, self._get_direction_width(), SKETCH_SIZE, len(QUALITY_SIGNALS)])
        )
        return {name: part / gain for (name, gain), part in zip(SIGNATURE_GAINS.items(), parts, strict=True)}

    @cached_property
    def _projection(self) -> tuple[np.ndarray, Floats]:
        # A count sketch. It must be stable across releases, and NumPy never changes RandomState's stream.
        signs = np.random.RandomState(0).choice([-1.0, 1.0], len(self.centre))
        return np.arange(len(self.centre)) % SKETCH_SIZE, signs


def compute_signature_size(spec: ModelSpec, embedding_width: int) -> int:
    """Return the length of a signature for a model whose embedding has `embedding_width` features."""
    return _count_coordinates(spec, embedding_width if spec.signature_version == 1 else PATTERN_COUNT)


def _count_coordinates(spec: ModelSpec, direction_width: int) -> int:
    return 1 + direction_width + SKETCH_SIZE + len(QUALITY_SIGNALS) + len(spec.labels)


def fit_pattern_projection(spec: ModelSpec, embed: Callable[[Pixels], Floats]) -> PatternProjection | None:
    """Return the projection of signature version 2, or None for version 1."""
    if spec.signature_version == 1:
        return None
    images = (generate_public_image(index, spec.recipe.encoder.image_size) for index in range(PATTERN_COUNT))
    return PatternProjection.fit(_embed_public_images(spec, embed, images, PATTERN_COUNT))


def embed_ood_images(spec: ModelSpec, embed: Callable[[Pixels], Floats]) -> Floats:
    """Return the embeddings [OOD_IMAGE_COUNT, D] of generated out-of-distribution images."""
    return _embed_public_images(
        spec, embed, generate_ood_images(OOD_IMAGE_COUNT, spec.recipe.encoder.image_size), OOD_IMAGE_COUNT
    )


def embed_mucosa_images(spec: ModelSpec, embed: Callable[[Pixels], Floats]) -> Floats:
    """Return the embeddings [MUCOSA_IMAGE_COUNT, D] of generated noses and throats."""
    images = generate_mucosa_images(MUCOSA_IMAGE_COUNT, spec.recipe.encoder.image_size)
    return _embed_public_images(spec, embed, images, MUCOSA_IMAGE_COUNT)


def _embed_public_images(
    spec: ModelSpec, embed: Callable[[Pixels], Floats], images: Iterator[Pixels], image_count: int
) -> Floats:
    """Return the embeddings, cached for a frozen encoder. The first one identifies encoder and images."""
    first_embedding = embed(next(images))  # Before the threads, each of which might convert the encoder.

    def serialise_embeddings() -> bytes:
        buffer = io.BytesIO()
        np.save(buffer, np.stack([first_embedding, *map_in_threads(embed, images)]))
        return buffer.getvalue()

    name = f"public-embeddings-{image_count}-{compute_sha256(first_embedding.tobytes())[:16]}.npy"
    data = (
        serialise_embeddings()
        if spec.recipe.fine_tunes
        else get_or_create_cached_file(name, serialise_embeddings)
    )
    return np.load(io.BytesIO(data))


def _clip_norm(vector: Floats, max_norm: float) -> Floats:
    return vector / max(1.0, math.sqrt(vector @ vector) / max_norm)
