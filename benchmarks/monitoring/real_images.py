"""The real images, and a model's reference for any subset of them, for the review and drift benchmarks."""

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from benchmarks.folds import LABELS
from otoflow.array_types import Floats
from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.features.extraction import compute_embedding
from otoflow.images.decode import decode_image
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.reference_profile import DriftReference
from otoflow.model.spec import Decision, ModelSpec
from otoflow.model.summary_features import SummaryFeatureExtractor, embed_ood_images
from otoflow.monitoring.reference_builder import build_reference

HOSPITALS = ("chile", "turkey")
TUNING_FOLDS, REPORTING_FOLDS = (0, 1, 2), (3, 4)

ImageTransform = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class RealFrame:
    path: Path
    site: str
    label: str
    group: str
    fold: int


def load_real_frames(data: Path) -> list[RealFrame]:
    with (data / "benchmark.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [
        RealFrame(data / row["path"], row["site"], row["label"], row["group"], int(row["fold"]))
        for row in rows
    ]


def group_frames_by_ear(frames: Iterable[RealFrame]) -> list[list[RealFrame]]:
    ears = defaultdict(list)
    for frame in frames:
        ears[frame.group].append(frame)
    return list(ears.values())


def create_blur_transform(radius: float) -> ImageTransform:
    return lambda image: image.filter(ImageFilter.GaussianBlur(radius))


def encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def read_frame_bytes(frame: RealFrame, transform: ImageTransform | None = None) -> bytes:
    return (
        encode_jpeg(transform(Image.open(frame.path).convert("RGB")))
        if transform
        else frame.path.read_bytes()
    )


class FrozenEncoder:
    """The default recipe without its head. Inference outputs have zero logits, and are cached."""

    def __init__(self) -> None:
        decisions = dict.fromkeys(LABELS, Decision())
        self.spec = ModelSpec(
            recipe=Recipe.load("default"), taxonomy=Taxonomy.load(), decisions=decisions, filter_version=2
        )
        self._embed = partial(compute_embedding, self.spec.recipe.encoder)
        self._ood_embeddings = embed_ood_images(self.spec, self._embed)
        self.feature_extractor = SummaryFeatureExtractor.from_ood_embeddings(self.spec, self._ood_embeddings)
        self.run_inference = cache(self._run_inference)

    def create_reference(
        self,
        sites: Mapping[str, Sequence[Sequence[InferenceOutput]]],
        sigma: float = 0,
        seed: int = 0,
        signature_version: int = 1,
    ) -> DriftReference:
        """Return the reference of each site's ears. `sigma` adds noise to the sums, as a private run does."""
        return self.create_reference_sampler(sites, signature_version)(sigma, seed)

    def create_reference_sampler(
        self, sites: Mapping[str, Sequence[Sequence[InferenceOutput]]], signature_version: int
    ) -> Callable[[float, int], DriftReference]:
        """Return a function from `sigma` and `seed` to a reference. The sums are computed once."""
        feature_extractor = SummaryFeatureExtractor.from_encoder(
            self.spec.replace(signature_version=signature_version), self._embed
        )
        totals: dict[str, Floats] = {}
        for site, ears in sites.items():
            totals[site] = np.sum(
                [np.mean([feature_extractor.compute_signature(output) for output in ear], 0) for ear in ears],
                0,
            )

        def sample_reference(sigma: float, seed: int) -> DriftReference:
            rng = np.random.default_rng(seed)
            sums = {
                site: (total + rng.normal(0, sigma, total.shape), sigma) for site, total in totals.items()
            }
            return build_reference(feature_extractor, self._ood_embeddings, sums)

        return sample_reference

    def _run_inference(self, image: bytes) -> InferenceOutput:
        pixels = decode_image(image, self.spec.recipe.encoder.image_size)
        return InferenceOutput(pixels, np.zeros(len(LABELS)), self._embed(pixels))
