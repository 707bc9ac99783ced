"""The census, a run's first release: a site's unit count, label counts and feature moments."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from otoflow.data.dataset import Targets
from otoflow.federation.protocol.plan import Plan
from otoflow.federation.statistics.public_projection import PublicProjection
from otoflow.model.spec import MIN_LABEL_GROUP_COUNT
from otoflow.privacy.clipping import Array, Arrays, ClippedSum, compute_clipped_sum, compute_unit_means

UNBOUNDED_CLIP_NORM = 1e12
"""The clip norm of a sum that is requested only without noise."""
FALSE_LABEL_RATE = 0.0008
"""The highest probability with which noised counts select any label that no site has."""


def measure_sums(
    targets: Targets, inputs: Array, unit_sizes: np.ndarray, projected: bool
) -> dict[str, ClippedSum]:
    """Return a site's sums, from `targets` [images, every label] and `inputs` [images, K].

    `unit_sizes` holds each unit's image count. `projected` is whether `inputs` are in the public projection.
    """
    means = compute_unit_means(inputs, unit_sizes)
    norms = np.linalg.norm(means, axis=1, keepdims=True) + 1e-9
    if projected:
        # Direction and norm are released separately, so that no bound on the norm has to be assumed.
        features = compute_clipped_sum(means / norms, 1)
    else:
        squares = compute_unit_means(inputs**2, unit_sizes)
        features = compute_clipped_sum(np.stack([means, squares], 1), UNBOUNDED_CLIP_NORM)
    return {
        "units": compute_clipped_sum(
            np.hstack([np.ones_like(norms), np.log(norms).clip(-1, 1)]), math.sqrt(2)
        ),
        "labels": compute_clipped_sum(compute_unit_means((targets == 1) * 1.0, unit_sizes), 1),
        "features": features,
    }


def get_shapes(plan: Plan, feature_width: int, basis: Array | None) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a site's sums, for `feature_width` features and the projection `basis`, if any."""
    features = (2, feature_width * plan.starts_with_head) if basis is None else basis.shape[1:]
    return {"units": (2,), "labels": (len(plan.taxonomy.ids),), "features": features}


@dataclass(frozen=True)
class SiteStatistics:
    """The coordinator's estimates from one site's noised sums."""

    unit_count: float
    positives: Array
    """The noised count for each label of the taxonomy, or 0 where the site does not assess it."""
    assessed: np.ndarray
    declared_labels: tuple[str, ...] = ()
    """The labels that the site's policy declares, if any."""
    assessed_share: Array | float = 1
    """For a masked sum over sites, the share of its units at which each label is assessed."""

    @classmethod
    def from_sums(
        cls, plan: Plan, sums: Arrays, not_assessed: Sequence[str], declared_labels: Sequence[str] = ()
    ) -> Self:
        # The count is a divisor, so it has a floor that is proportional to its noise.
        unit_count = max(float(sums["units"][0]), 2 * plan.statistic_noise["units"], 1)
        assessed = ~np.isin(plan.taxonomy.ids, not_assessed)
        return cls(unit_count, sums["labels"] * assessed, assessed, tuple(declared_labels))

    def scale_counts(self, factor: float) -> Self:
        """Return the statistics of a site that is `factor` times as large."""
        return replace(self, unit_count=factor * self.unit_count, positives=factor * self.positives)


def compute_label_threshold(label_count: int) -> float:
    """Return the z-score that a label's noised count must exceed, by Bonferroni's bound."""
    return float(-special.ndtri(FALSE_LABEL_RATE / label_count))


def choose_labels(
    plan: Plan, sites: Sequence[SiteStatistics], first_labels: Sequence[str] = ()
) -> tuple[str, ...]:
    """Return the plan's labels if it names any, and otherwise those of the sites and of the first model.

    A site's labels are those that it declares. The counts of the sites that declare none are summed and
    tested against their noise. If that gives no label, the result is `normal` where it is assessed.
    """
    if plan.federation.labels:
        return plan.federation.labels
    ids = np.array(plan.taxonomy.ids)
    selected = np.isin(ids, [*first_labels, *(label for site in sites for label in site.declared_labels)])
    counted_sites = [site for site in sites if not site.declared_labels]
    if counted_sites:
        site_counts = np.sum([site.assessed for site in counted_sites], 0)
        noise_stddevs = plan.statistic_noise["labels"] * np.sqrt(site_counts)
        positives = np.sum([site.positives for site in counted_sites], 0)
        selected |= positives >= np.maximum(
            compute_label_threshold(len(ids)) * noise_stddevs, MIN_LABEL_GROUP_COUNT
        )
    if not selected.any() and (normal := plan.taxonomy.find_finding("normal")):
        selected = ids == normal.id
    return tuple(ids[selected & np.any([site.assessed for site in sites], 0)].tolist())


def compute_prevalence(plan: Plan, sites: Sequence[SiteStatistics], labels: Sequence[str]) -> Array:
    """Return each label's share [L] of the units at the sites that assess it."""
    columns = [plan.taxonomy.ids.index(label) for label in labels]
    positives = np.sum([site.positives for site in sites], 0)[columns]
    unit_counts = np.sum([site.unit_count * site.assessed * site.assessed_share for site in sites], 0)[
        columns
    ]
    min_count = max(plan.statistic_noise["labels"] * math.sqrt(len(sites)), 0.5)
    return (np.maximum(positives, min_count) / np.maximum(unit_counts, 1)).clip(1e-4, 0.95)


def compute_standardisation(
    plan: Plan, sums: Iterable[Arrays], unit_count: float, projection: PublicProjection | None
) -> tuple[Array, Array]:
    """Return the scale and offset [D] that centre the features.

    The result has unit norm for a linear head, and otherwise unit variance. `sums` holds each site's
    noised sums, and `unit_count` their total unit count.
    """
    sums = list(sums)
    mean = np.sum([site_sums["features"] for site_sums in sums], 0) / unit_count
    hidden_units = plan.recipe.head.hidden_units
    if projection is None:
        centre = mean[0]
        variance = np.maximum(mean[1] - mean[0] ** 2, 0)
        scale = (
            (variance + 0.05 * np.median(variance) + 1e-8) * (1 if hidden_units else len(centre))
        ) ** -0.5
        return scale, -centre * scale

    mean = mean[: projection.basis.shape[1]]  # The projection may have been truncated since the census.
    mean_norm = math.exp(np.clip(sum(site_sums["units"][1] for site_sums in sums) / unit_count, -1, 1))
    noise_squared_norm = len(mean) * len(sums) * (plan.statistic_noise["features"] / unit_count) ** 2
    signal_squared_norm = np.clip(mean @ mean - noise_squared_norm, 0.05, 0.9)
    shift = (
        mean * signal_squared_norm / (signal_squared_norm + noise_squared_norm) * mean_norm
    )  # The James-Stein estimate.
    centre = projection.reconstruct_features(shift)
    stddev = (
        np.sqrt(np.mean(projection.deviation**2))
        if hidden_units
        else mean_norm * math.sqrt(1 - signal_squared_norm)
    )
    return np.full(len(centre), 1 / stddev), -centre / stddev
