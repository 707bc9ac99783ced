"""The persistent form of a drift window: statistics of disjoint blocks of ears.

A block is written once, complete, and never updated, so the difference of two writes is whole blocks.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import batched
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, PositiveInt

from otoflow.array_types import Floats
from otoflow.model.reference_profile import DriftProfile
from otoflow.model.summary_features import QUALITY_SIGNALS, SKETCH_SIZE, DriftFeatures
from otoflow.monitoring.drift import MIN_EAR_COUNT, MIN_IMAGE_COUNT, SiteDrift
from otoflow.monitoring.window import MAX_EAR_COUNT, DriftWindow, FrameCounterId, ObservedEar
from otoflow.serialization import ImmutableModel, VersionedDocument

BLOCK_EAR_COUNT = 5


class EarBlock(ImmutableModel):
    """The sufficient statistics of BLOCK_EAR_COUNT different ears for every drift test."""

    frame_counts: tuple[tuple[float, PositiveInt], ...] = Field(
        min_length=BLOCK_EAR_COUNT, max_length=BLOCK_EAR_COUNT
    )
    """Each ear's `changed_at` and `frame_count`, in order of time."""
    mean: DriftProfile
    quality_stddev: tuple[float, ...] = Field(
        min_length=len(QUALITY_SIGNALS), max_length=len(QUALITY_SIGNALS)
    )
    sketch_stddev: float
    """The root mean square over all coordinates."""

    @classmethod
    def from_window(cls, window: DriftWindow, labels: Sequence[str]) -> Self:
        return cls(
            frame_counts=[(ear.changed_at, ear.frame_count) for ear in window.ears],
            mean=window.compute_profile(labels),
            quality_stddev=window.features.quality.std(0).tolist(),
            sketch_stddev=window.features.sketch.var(0).mean() ** 0.5,
        )

    def restore_ears(self) -> list[ObservedEar]:
        """Return artificial ears that have the block's sums and sums of squares, and so its test results."""
        signs = _create_alternating_signs(BLOCK_EAR_COUNT)
        findings = np.array(list(self.mean.findings.values()))
        ears = []
        for z_score, (time, frame_count) in zip(signs / signs.std(), self.frame_counts, strict=True):
            sketch = np.full(SKETCH_SIZE, z_score * self.sketch_stddev) + self.mean.sketch
            quality = z_score * np.array(self.quality_stddev) + self.mean.quality
            features = DriftFeatures(sketch, quality, findings)
            frame_counts = {FrameCounterId("", time): frame_count}
            ears.append(ObservedEar(features, frame_counts, time, time, is_restored=True))
        return ears


class StoredWindow(VersionedDocument):
    """One site's drift state under one model."""

    FORMAT: ClassVar[str] = "otoflow.drift-window"
    VERSION: ClassVar[int] = 1

    site: str
    blocks: tuple[EarBlock, ...] = ()
    alert: SiteDrift | None = None
    """The latest report, if its status is "drifted"."""

    @cached_property
    def restored_ears(self) -> list[ObservedEar]:
        ears = (ear for block in self.blocks for ear in block.restore_ears())
        return sorted(ears, key=lambda ear: ear.last_seen_at)

    def list_ear_times(self) -> list[float]:
        """Return the `changed_at` of every ear in the blocks."""
        return [time for block in self.blocks for time, _ in block.frame_counts]

    def add_blocks(self, unstored_ears: Sequence[ObservedEar], labels: Sequence[str]) -> Self:
        """Return a copy with every complete block of `unstored_ears`, and without the oldest blocks."""
        ordered_ears = sorted(unstored_ears, key=lambda ear: ear.changed_at)
        new_blocks = [
            EarBlock.from_window(DriftWindow(ears), labels)
            for ears in batched(ordered_ears, BLOCK_EAR_COUNT, strict=False)
            if len(ears) == BLOCK_EAR_COUNT
        ]
        blocks = sorted([*self.blocks, *new_blocks], key=lambda block: block.frame_counts[-1])
        return type(self)(
            site=self.site, blocks=blocks[-MAX_EAR_COUNT // BLOCK_EAR_COUNT :], alert=self.alert
        )

    def extend_window(self, live_window: DriftWindow) -> DriftWindow:
        """Return `live_window`, preceded by the stored ears that are older than all of its frames."""
        if len(live_window.ears) >= MAX_EAR_COUNT:
            return live_window
        start_times = (counter_id.started_at for ear in live_window.ears for counter_id in ear.frame_counts)
        start_time = min(start_times, default=np.inf)
        earlier_ears = [ear for ear in self.restored_ears if ear.last_seen_at < start_time]
        return DriftWindow((*earlier_ears, *live_window.ears)).select_latest(MAX_EAR_COUNT)

    def apply_alert(self, report: SiteDrift, live_window: DriftWindow) -> SiteDrift:
        """Return the stored alert while `live_window` is too small to refute it, and otherwise `report`.

        The blocks alone may not reproduce an alert, since they lack the latest ears.
        """
        if self.alert is None or self.alert.accepted != report.accepted or report.status == "drifted":
            return report
        has_verdict = live_window.image_count >= MIN_IMAGE_COUNT and len(live_window.ears) >= MIN_EAR_COUNT
        return report if has_verdict else self.alert


def compute_masked_mean_sketch(window: DriftWindow) -> Floats:
    """Return a randomly weighted mean of the sketches in `window`, for a stored baseline.

    An exact mean would reveal one ear's sketch, by subtraction of blocks or of an earlier baseline. The
    secret weights leave as much of other ears in such a difference as a block contains.
    """
    weights = np.ones(len(window.ears))
    is_live = np.array([not ear.is_restored for ear in window.ears])
    live_count = int(is_live.sum())
    if live_count < BLOCK_EAR_COUNT:
        weights[is_live] = 0
    else:
        signs = np.random.default_rng().permutation(_create_alternating_signs(live_count))
        weights[is_live] += signs * ((BLOCK_EAR_COUNT - 1) / live_count) ** 0.5
    return np.average(window.features.sketch, 0, weights)


def _create_alternating_signs(count: int) -> Floats:
    """Return `count` alternating values near 1 and -1 whose sum is 0."""
    signs = np.resize([1.0, -1.0], count)
    return signs - signs.mean()
