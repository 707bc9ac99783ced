"""The input filter, which sends blank, blurred and out-of-distribution images for review.

`benchmarks/model/input_filter.py` and `benchmarks/model/abstention.py` measure every setting here.
"""

from collections.abc import Sequence
from enum import StrEnum

import numpy as np

from otoflow.array_types import Floats
from otoflow.images.decode import Pixels
from otoflow.images.quality import ImageQuality, measure_quality
from otoflow.model.cosine_domain import compute_acceptance_normals
from otoflow.model.domain import Domain
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.reference_profile import DriftReference
from otoflow.model.spec import ModelSpec
from otoflow.model.summary_features import SKETCH_SIZE

MIN_CONTRAST = 5.0
MIN_FOCUS = -0.77
MIN_FOCUS_BY_IMAGE_SIZE = {160: -0.8}
"""Resampling lowers the focus at this input size. The threshold gives the rates of MIN_FOCUS at 224."""
MIN_SCORE_OFFSET_BY_IMAGE_SIZE = {160: -0.03}
"""Another hospital's ears have a lower in-distribution score at this input size than at 224."""
SHARP_FOCUS = -0.2
"""A higher focus than this indicates noise or clutter, and not a better frame."""
MIN_FOCUS_IMAGE_SIZE = 96
"""At a smaller input size, every image would count as blurred."""

ANOMALY_MARGIN = 0.05
"""A frame whose pixel anomaly score exceeds its clip's lowest by more than this probably shows no ear."""
MIN_RELATIVE_BRIGHTNESS = 0.5
"""A frame with less than this fraction of the brightness of its clip's ear frames is underexposed."""

DEFAULT_IN_DISTRIBUTION_SCORE = 0.38
"""The in-distribution score if the reference is missing or dominated by noise. The pixels then decide."""
SUFFICIENT_IN_DISTRIBUTION_SCORE = 0.7
"""An image with this in-distribution score passes at any anomaly score, so any camera can be trained for."""
SKETCH_THRESHOLD_RATIO = 0.8
"""For a reference with no stored domain: the least cosine to a site's mean sketch, over its ears' mean."""
NORMAL_SKETCH_THRESHOLD_RATIO = 0.9
"""The same for an image that would be reported `normal`. A sketch separates cameras coarsely, and a false
`normal` is the most harmful error."""
CORE_DISTANCE = 0.85
"""An image within this relative distance of an adapted site's domain is accepted, whatever its score."""


class ReviewReason(StrEnum):
    """Why an image needs review. Member names are metric label values, and values are `review_reason`."""

    BLANK = "the picture is blank"
    BLURRED = "the picture is too blurred to judge"
    NOT_OTOSCOPY = (
        "the picture does not look like an otoscopy image; take another image of the ear, or for ears from a "
        "new camera or site run `otoflow evaluate` and `otoflow adapt` on labelled images from it"
    )
    NO_FINDING = "no finding is above its threshold"
    UNFAMILIAR = (
        "the image is unlike those that the model was trained or adapted on; have a clinician read it, and "
        "for a new camera or site run `otoflow evaluate` and `otoflow adapt` on labelled images from it"
    )
    UNLABELABLE = "the image is like those that this site labelled unlabelable; take another image of the ear"
    NO_USABLE_FRAME = (
        "too few frames are sharp and like the ears that the model knows; recapture the ear with a clean "
        "lens and the light on, holding the otoscope still on the eardrum for two seconds; for a new camera "
        "or site run `otoflow evaluate` and `otoflow adapt` on labelled images from it"
    )
    CONTRADICTORY_FRAMES = (
        "the frames show findings that contradict each other; recapture one ear only, holding the otoscope "
        "still on the eardrum, or have a clinician read the frames"
    )


def find_quality_fault(
    quality: ImageQuality, image_size: int, filter_version: int = 2
) -> ReviewReason | None:
    """Return BLANK or BLURRED for an image of `image_size` pixels a side, or None if it is neither."""
    if quality.contrast < MIN_CONTRAST:
        return ReviewReason.BLANK
    min_focus = MIN_FOCUS_BY_IMAGE_SIZE.get(image_size, MIN_FOCUS) if filter_version > 1 else MIN_FOCUS
    if quality.focus < min_focus and image_size >= MIN_FOCUS_IMAGE_SIZE:
        return ReviewReason.BLURRED
    return None


def rate_frame(pixels: Pixels) -> float:
    """Return a rating from the pixels alone, which is highest for a sharp, lit frame that is like an ear."""
    quality = measure_quality(pixels)
    fault_penalty = 10 if find_quality_fault(quality, len(pixels)) else 0
    return min(quality.focus, SHARP_FOCUS) - 5 * compute_pixel_anomaly_score(quality) - fault_penalty


def select_ear_frames(qualities: Sequence[ImageQuality]) -> list[int]:
    """Return the indexes of a clip's frames that are well lit and most like an ear, by pixels alone."""
    anomaly_scores = np.array([compute_pixel_anomaly_score(quality) for quality in qualities])
    brightness = np.array([quality.brightness for quality in qualities])
    is_ear = anomaly_scores <= anomaly_scores.min() + ANOMALY_MARGIN
    is_lit = brightness >= MIN_RELATIVE_BRIGHTNESS * brightness[is_ear].max()
    return np.flatnonzero(is_ear & is_lit).tolist()


def compute_pixel_anomaly_score(quality: ImageQuality) -> float:
    """Return how far the pixel statistics lie outside the range of otoscopy images; 0 for most ears."""
    excesses = (
        (0.26, 0.6 - quality.warm_fraction),
        (0.33, quality.cold_fraction - 0.15),
        (0.40, quality.saturated_fraction - 0.1),
        (0.15, quality.uniform_fraction - 0.08),
        (0.11, quality.clutter + 1),
        (0.42, quality.squareness - 0.15),
        (0.75, min(quality.corner_brightness, 0.8) - 0.5),
    )
    return sum(weight * excess for weight, excess in excesses if excess > 0)


class InputFilter:
    """Requires a higher in-distribution score of an image the higher its pixel anomaly score is."""

    def __init__(self, spec: ModelSpec, reference: DriftReference | None) -> None:
        # Early-layer features of real ears transfer to other cameras. Otherwise, weight the pixels more.
        encoder = spec.recipe.encoder
        features_transfer = encoder.pools_blocks and not (
            spec.synthetic or encoder.enhance or encoder.weights
        )
        self._base_min_score, self._anomaly_weight = (0.24, 1.1) if features_transfer else (0.04, 2.4)
        self._filter_version = spec.filter_version
        if features_transfer and spec.filter_version > 1:
            self._base_min_score += MIN_SCORE_OFFSET_BY_IMAGE_SIZE.get(encoder.image_size, 0)
        mean_score = reference.likeness.usual if reference else 1
        self._base_min_score += 0.25 * (
            1 - mean_score
        )  # With several cameras, the score varies less between ears.
        self._sufficient_score = SUFFICIENT_IN_DISTRIBUTION_SCORE * mean_score
        self._extractor = reference.create_feature_extractor(spec) if reference else None
        self._weights = np.array(reference.likeness.weights if reference else (), np.float32)
        self._offset = reference.likeness.offset if reference else DEFAULT_IN_DISTRIBUTION_SCORE
        self._reference = reference
        self._sketch_normals = _compute_sketch_normals(reference)

    def find_review_reason(
        self, output: InferenceOutput, site_domain: Domain | None = None
    ) -> ReviewReason | None:
        """Return why `output` needs review, or None. `site_domain` is that of the caller's adaptation."""
        quality = output.quality
        fault = find_quality_fault(quality, len(output.pixels), self._filter_version)
        if fault:
            return fault
        distance = site_domain.compute_relative_distance(output.embedding) if site_domain else None
        if distance is not None and distance <= CORE_DISTANCE:
            return None
        min_score = min(
            self._base_min_score + self._anomaly_weight * compute_pixel_anomaly_score(quality),
            self._sufficient_score,
        )
        if self.compute_in_distribution_score(output) < min_score:
            return ReviewReason.NOT_OTOSCOPY
        is_familiar = self.is_in_training_domain(output) if distance is None else distance <= 1
        return None if is_familiar else ReviewReason.UNFAMILIAR

    def is_in_training_domain(self, output: InferenceOutput) -> bool:
        """Return whether `output` is in a domain that the version was trained on.

        It is True for a model with no reference, which has not been evaluated and so cannot be registered.
        """
        reference, embedding = self._reference, output.embedding
        if reference is None or self._extractor is None:
            return True
        if reference.domains:
            return any(domain.contains(embedding) for domain in reference.domains.values())
        sketch, spec = self._extractor.compute_sketch(embedding), self._extractor.spec
        if federated_domain := reference.federated_domain:
            return federated_domain.contains(embedding) and not federated_domain.is_mucosa(sketch)
        is_normal = (spec.select_findings(spec.compute_scores(output.logits)) & spec.normal_mask).any()
        min_product = NORMAL_SKETCH_THRESHOLD_RATIO / SKETCH_THRESHOLD_RATIO if is_normal else 1
        return bool((self._sketch_normals @ sketch >= min_product).any())

    def compute_in_distribution_score(self, output: InferenceOutput) -> float:
        """Return about 1 for the model's training ears, 0.5 for another hospital's, and 0 for other
        images.
        """
        if self._extractor is None:
            return self._offset
        return float(self._extractor.compute_direction(output.embedding) @ self._weights) + self._offset


def _compute_sketch_normals(reference: DriftReference | None) -> Floats:
    """Return the acceptance normals [S, SKETCH] of the drift profiles, which every reference has."""
    profiles = reference.sites.values() if reference else ()
    means = [profile.get_mean_sketch() for profile in profiles]
    return compute_acceptance_normals(means, SKETCH_THRESHOLD_RATIO).reshape(-1, SKETCH_SIZE)
