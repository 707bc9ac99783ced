"""The release of a statistics run: noised counts of units, images and labels."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special

from otoflow.data.dataset import Targets
from otoflow.federation.protocol.messages import SiteProfile
from otoflow.federation.protocol.plan import Plan
from otoflow.federation.statistics.dataset_statistics import UNBOUNDED_CLIP_NORM, compute_label_threshold
from otoflow.privacy.clipping import Arrays, ClippedSum, compute_clipped_sum, compute_unit_means
from otoflow.serialization import ImmutableModel

MAX_IMAGES_PER_UNIT = 10
MAX_LABELS_PER_UNIT = 3
"""A unit with more labels is scaled down, and counts for less than one in each."""
_CLIP_NORMS = {"units": math.sqrt(2), "labels": math.sqrt(MAX_LABELS_PER_UNIT)}


class CountEstimate(ImmutableModel):
    value: float
    """Unbiased, and therefore possibly negative."""
    noise_stddev: float

    def __str__(self) -> str:
        margin = special.ndtri(0.975) * self.noise_stddev
        if self.value < margin:
            return f"under {math.ceil(max(self.value, 0) + margin)}"
        return f"{self.value:.0f} ± {margin:.0f}" if margin else f"{self.value:.0f}"


class CountEstimates(ImmutableModel):
    units: CountEstimate
    images: CountEstimate
    """At most `MAX_IMAGES_PER_UNIT` of each unit's images are counted."""
    labels: dict[str, CountEstimate]
    """The units with each label in any image. A label that is not assessed is omitted."""


class CountStatistics(ImmutableModel):
    overall: CountEstimates
    sites: dict[str, CountEstimates]
    detected_labels: tuple[str, ...]
    """The labels whose overall count exceeds the threshold of `compute_label_threshold`."""


def get_shapes(plan: Plan) -> dict[str, tuple[int, ...]]:
    return {"units": (2,), "labels": (len(plan.taxonomy.ids),)}


def measure_counts(targets: Targets, unit_sizes: NDArray[np.integer], private: bool) -> dict[str, ClippedSum]:
    """Return a site's sums, from `targets` [images, every label] and each unit's image count `unit_sizes`."""
    rows = {
        "units": np.stack([np.ones(len(unit_sizes)), np.minimum(unit_sizes / MAX_IMAGES_PER_UNIT, 1)], 1),
        "labels": (compute_unit_means((targets == 1) * 1.0, unit_sizes) > 0) * 1.0,
    }
    return {
        name: compute_clipped_sum(rows[name], _CLIP_NORMS[name] if private else UNBOUNDED_CLIP_NORM)
        for name in rows
    }


def combine_counts(
    plan: Plan, released: Mapping[str, Arrays], profiles: Mapping[str, SiteProfile]
) -> CountStatistics:
    """Return the statistics of each site's `released` sums, and their total."""
    stddevs = {name: plan.statistic_noise[name] * clip_norm for name, clip_norm in _CLIP_NORMS.items()}

    def sum_counts(name: str, index: int, sites: Sequence[str], gain: float = 1) -> CountEstimate:
        total = sum(float(released[site][name][index]) for site in sites)
        return CountEstimate(value=gain * total, noise_stddev=gain * stddevs[name] * math.sqrt(len(sites)))

    def sum_sites(sites: Sequence[str]) -> CountEstimates:
        labels = {}
        for index, label in enumerate(plan.taxonomy.ids):
            assessing_sites = [site for site in sites if label not in profiles[site].not_assessed]
            if assessing_sites:
                labels[label] = sum_counts("labels", index, assessing_sites)
        images = sum_counts("units", 1, sites, MAX_IMAGES_PER_UNIT)
        return CountEstimates(units=sum_counts("units", 0, sites), images=images, labels=labels)

    overall = sum_sites(list(released))
    threshold = compute_label_threshold(len(plan.taxonomy.ids))
    return CountStatistics(
        overall=overall,
        sites={site: sum_sites([site]) for site in released},
        detected_labels=tuple(
            label for label, count in overall.labels.items() if count.value > threshold * count.noise_stddev
        ),
    )
