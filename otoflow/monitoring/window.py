"""A sliding window of a site's latest ears. All frames of one ear are one observation."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from otoflow.model.reference_profile import DriftProfile
from otoflow.model.spec import ModelSpec
from otoflow.model.summary_features import SKETCH_SIZE, DriftFeatures

MAX_EAR_COUNT = 100
SAME_EAR_COSINE = 0.85
"""The cosine above which two frames show one ear. About 1 in 1,000 pairs of different ears exceeds it."""
SAME_GENERATED_EAR_COSINE = 0.92
"""Generated ears are far more alike than real ones."""
_SAME_GENERATED_EAR_COSINE_BY_IMAGE_SIZE = {160: 0.9}
"""All cosines between generated images are lower at this input size, of one ear and of different ears."""
QUALITY_CHANGE_DISTANCE = 1.0
"""The distance between two frames' standardised quality signals above which an ear's image has changed."""


class FrameCounterId(NamedTuple):
    """Identifies one replica's count of one ear's frames. Only that replica increments the count."""

    replica_id: str
    started_at: float


@dataclass(frozen=True)
class ObservedEar:
    features: DriftFeatures
    """Those of its latest frame, so that an ear seen again through a new camera represents that camera."""
    frame_counts: Mapping[FrameCounterId, int]
    last_seen_at: float
    changed_at: float
    """When it was first seen, or last changed in quality. This identifies it in a stored block."""
    is_restored: bool = False
    """Whether `features` were derived from a stored block's statistics, and not from an image."""

    @cached_property
    def frame_count(self) -> int:
        return sum(self.frame_counts.values())


@dataclass(frozen=True)
class DriftWindow:
    """Ears from the oldest to the latest."""

    ears: tuple[ObservedEar, ...] = ()

    @property
    def image_count(self) -> int:
        return sum(ear.frame_count for ear in self.ears)

    @cached_property
    def features(self) -> DriftFeatures:
        """The ears' features, stacked along a new first axis."""
        rows = [vars(ear.features).values() for ear in self.ears]
        columns = zip(*rows, strict=True)
        return DriftFeatures(*map(np.array, columns))

    def select_latest(self, ear_count: int) -> DriftWindow:
        return DriftWindow(self.ears[-ear_count:])

    def select_since(self, time: float) -> DriftWindow:
        return DriftWindow(tuple(ear for ear in self.ears if ear.last_seen_at >= time))

    def compute_profile(self, labels: Sequence[str]) -> DriftProfile:
        """Return the mean features of the window's ears."""
        return DriftProfile(
            ears=len(self.ears),
            sketch=self.features.sketch.mean(0).tolist(),
            quality=self.features.quality.mean(0).tolist(),
            findings=dict(zip(labels, self.features.findings.mean(0).tolist(), strict=True)),
        )


class RecentEarBuffer:
    """A least-recently-seen buffer of at most MAX_EAR_COUNT ears. It is not thread-safe."""

    def __init__(self, same_ear_cosine: float = SAME_EAR_COSINE, replica_id: str = "") -> None:
        self._same_ear_cosine = same_ear_cosine
        self._replica_id = replica_id
        self._slots: dict[int, ObservedEar] = {}
        # The extra slot holds a new ear until the oldest is evicted.
        self._sketches = np.zeros((MAX_EAR_COUNT + 1, SKETCH_SIZE))
        self._free_slots = list(range(MAX_EAR_COUNT + 1))

    def add_frame(self, features: DriftFeatures, time: float) -> None:
        """Add a frame to the ear that it matches, or else as a new ear."""
        slots = self._find_similar_slot(features)
        frame_counts = self._slots[slots[0]].frame_counts if slots else {}
        counter_id = next(
            (counter_id for counter_id in frame_counts if counter_id.replica_id == self._replica_id),
            FrameCounterId(self._replica_id, time),
        )
        frame = ObservedEar(features, {counter_id: frame_counts.get(counter_id, 0) + 1}, time, time)
        self._insert_ear(frame, slots)

    def merge_ear(self, ear: ObservedEar) -> None:
        """Add another replica's `ear`. Merging it again, or an earlier state of it, changes nothing."""
        slots = [
            slot
            for slot, known_ear in self._slots.items()
            if known_ear.frame_counts.keys() & ear.frame_counts
        ]
        self._insert_ear(ear, slots or self._find_similar_slot(ear.features))

    def get_window(self) -> DriftWindow:
        return DriftWindow(tuple(sorted(self._slots.values(), key=lambda ear: ear.last_seen_at)))

    def _find_similar_slot(self, features: DriftFeatures) -> list[int]:
        """Return the slot of the ear that `features` show, or an empty list."""
        cosines = self._sketches @ features.sketch
        slot = int(cosines.argmax())
        return [slot] if cosines[slot] > self._same_ear_cosine else []

    def _insert_ear(self, ear: ObservedEar, matching_slots: Collection[int]) -> None:
        if matching_slots:
            ear = _combine_ears([*map(self._remove_ear, matching_slots), ear])
        slot = self._free_slots.pop()
        self._slots[slot] = ear
        self._sketches[slot] = ear.features.sketch
        if len(self._slots) > MAX_EAR_COUNT:
            self._remove_ear(min(self._slots, key=lambda slot: self._slots[slot].last_seen_at))

    def _remove_ear(self, slot: int) -> ObservedEar:
        self._sketches[slot] = 0
        self._free_slots.append(slot)
        return self._slots.pop(slot)


def get_same_ear_cosine(spec: ModelSpec) -> float:
    """Return the cosine above which two frames show one ear, for the sketches of the model `spec`."""
    if not spec.synthetic:
        return SAME_EAR_COSINE
    image_size = spec.recipe.encoder.image_size
    return _SAME_GENERATED_EAR_COSINE_BY_IMAGE_SIZE.get(image_size, SAME_GENERATED_EAR_COSINE)


def _combine_ears(observations: Sequence[ObservedEar]) -> ObservedEar:
    """Return one ear from several `observations` of it."""
    latest = max(reversed(observations), key=lambda ear: ear.last_seen_at)
    frame_counts: dict[FrameCounterId, int] = {}
    for ear in observations:
        for counter_id, count in ear.frame_counts.items():
            frame_counts[counter_id] = max(count, frame_counts.get(counter_id, 0))
    changed_at = min(
        ear.changed_at
        for ear in observations
        if ear is latest
        or np.linalg.norm(ear.features.quality - latest.features.quality) <= QUALITY_CHANGE_DISTANCE
    )
    return ObservedEar(latest.features, frame_counts, latest.last_seen_at, changed_at)
