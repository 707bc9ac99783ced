"""The coordinator's estimates from a run's census: from each site's sums, or from one masked sum."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from otoflow.federation.protocol.messages import SiteProfile
from otoflow.federation.protocol.plan import Plan
from otoflow.federation.server import strategies
from otoflow.federation.statistics import dataset_statistics
from otoflow.federation.statistics.dataset_statistics import SiteStatistics
from otoflow.federation.statistics.public_projection import PublicProjection
from otoflow.privacy.clipping import Array, Arrays


def read_site_statistics(
    plan: Plan, sums_by_site: Mapping[str, Arrays], profiles: Mapping[str, SiteProfile]
) -> dict[str, SiteStatistics]:
    """Return each site's estimates from its noised sums."""
    return {
        site: SiteStatistics.from_sums(plan, sums, profiles[site].not_assessed, profiles[site].labels)
        for site, sums in sums_by_site.items()
    }


@dataclass(frozen=True)
class Census:
    """The sums of each site, or one masked sum. `plan` has the noise of each entry of `sums`."""

    plan: Plan
    sums: Sequence[Arrays]
    statistics: Sequence[SiteStatistics]
    cap_factors: Sequence[float]
    """The factor by which the weight cap scales each entry."""

    @classmethod
    def from_sites(
        cls, plan: Plan, sums_by_site: Mapping[str, Arrays], profiles: Mapping[str, SiteProfile]
    ) -> Self:
        statistics = read_site_statistics(plan, sums_by_site, profiles)
        cap_factors = strategies.compute_cap_factors(plan, statistics)
        return cls(plan, list(sums_by_site.values()), list(statistics.values()), list(cap_factors.values()))

    @classmethod
    def from_masked_sum(
        cls, plan: Plan, sums: Arrays, sums_by_site: Mapping[str, Arrays], profiles: Mapping[str, SiteProfile]
    ) -> Self:
        """Return the census of the sites in `profiles`, from their masked `sums`.

        If they assess different labels, `units` is in `sums_by_site` instead, with each site's full noise.
        """
        unit_counts = np.ones(len(profiles))
        if sums_by_site:
            unit_counts = np.array([max(sums_by_site[site]["units"][0], 1) for site in profiles])
            sums = sums | {"units": np.sum([site_sums["units"] for site_sums in sums_by_site.values()], 0)}
        assessed = [~np.isin(plan.taxonomy.ids, profile.not_assessed) for profile in profiles.values()]
        assessed_share = np.average(assessed, axis=0, weights=unit_counts)
        declarations = [profile.labels for profile in profiles.values()]
        statistics = SiteStatistics.from_sums(
            plan,
            sums,
            not_assessed=np.array(plan.taxonomy.ids)[assessed_share == 0].tolist(),
            declared_labels=[label for labels in declarations for label in labels if all(declarations)],
        )
        return cls(plan, [sums], [replace(statistics, assessed_share=assessed_share)], [1])

    @property
    def unit_count(self) -> float:
        return sum(site.unit_count for site in self._cap_statistics())

    @property
    def mean_noise_stddev(self) -> float:
        """The standard deviation of the noise in each coordinate of the mean feature."""
        return self.plan.statistic_noise["features"] * math.hypot(*self.cap_factors) / self.unit_count

    def choose_labels(self, known_labels: Sequence[str]) -> tuple[str, ...]:
        """Return the labels to train, which include `known_labels` unless the plan names its own."""
        return dataset_statistics.choose_labels(self.plan, self.statistics, known_labels)

    def compute_prevalence(self, labels: Sequence[str]) -> Array:
        """Return each label's share [L] of the units at the sites that assess it."""
        return dataset_statistics.compute_prevalence(self.plan, self._cap_statistics(), labels)

    def compute_standardisation(self, projection: PublicProjection | None) -> tuple[Array, Array]:
        """Return the scale and offset [D] that centre the features."""
        capped_sums = [
            {name: factor * values for name, values in sums.items()}
            for sums, factor in zip(self.sums, self.cap_factors, strict=True)
        ]
        return dataset_statistics.compute_standardisation(self.plan, capped_sums, self.unit_count, projection)

    def _cap_statistics(self) -> list[SiteStatistics]:
        return [
            site.scale_counts(factor) for site, factor in zip(self.statistics, self.cap_factors, strict=True)
        ]
