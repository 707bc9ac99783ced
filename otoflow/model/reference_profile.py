"""`reference.json`: the training distribution of a model, and the drift profile of each site."""

from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np
from pydantic import Field

from otoflow.model.cosine_domain import MAX_NOISE_STDDEV, CosineDomain, SiteMean
from otoflow.model.directory import ModelDirectory
from otoflow.model.domain import Domain
from otoflow.model.spec import ModelSpec
from otoflow.model.summary_features import (
    QUALITY_SIGNALS,
    SIGNATURE_GAINS,
    SKETCH_SIZE,
    SummaryFeatureExtractor,
)
from otoflow.serialization import ImmutableModel, VersionedDocument

REFERENCE_FILE = "reference.json"
SMALL_SITES_NAME = "(small sites)"

EAR_SKETCH_VARIANCE = 0.4
"""The mean squared distance of an ear's direction from its site's mean. It is 0.36 to 0.55 on real images."""


class DriftProfile(ImmutableModel):
    """The mean drift features of one site's ears."""

    ears: float = Field(gt=0)
    noise: float = Field(0, ge=0)
    """The standard deviation that privacy added to each coordinate of the mean signature."""
    sketch: tuple[float, ...] = Field(min_length=SKETCH_SIZE, max_length=SKETCH_SIZE)
    quality: tuple[float, ...] = Field(min_length=len(QUALITY_SIGNALS), max_length=len(QUALITY_SIGNALS))
    findings: dict[str, float]

    def get_mean_sketch(self) -> SiteMean:
        return SiteMean(np.array(self.sketch), self.ears, self.noise / SIGNATURE_GAINS["sketch"])


class InDistributionScorer(ImmutableModel):
    """A linear score of an embedding's direction: 0 for out-of-distribution images, 1 for a single site's
    ears.
    """

    weights: tuple[float, ...]
    offset: float
    usual: float
    """Its mean over the training ears, which is under 1 when their sites differ."""


class DriftReference(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.reference"
    VERSION: ClassVar[int] = 2

    centre: tuple[float, ...]
    scale: tuple[float, ...]
    """`centre` and `scale` are the standardisation of the `SummaryFeatureExtractor`."""
    likeness: InDistributionScorer
    sites: dict[str, DriftProfile]
    """Sites with under MIN_GROUP_COUNT groups are pooled as SMALL_SITES, or left out if that is too few."""
    domains: dict[str, Domain] = Field(default_factory=dict, exclude_if=lambda domains: not domains)
    """A centrally trained version's domains, by source."""
    federated_domain: CosineDomain | None = Field(None, exclude_if=lambda domain: domain is None)
    """A federated version's domain. Format version 1 has neither, and uses its sites' mean sketches."""
    _trained_sites: dict[str, DriftProfile] | None = None
    """Set by `with_sites` to the stored `sites`, so that an adaptation changes no other site's drift."""

    @classmethod
    def from_model(cls, model: ModelDirectory) -> Self | None:
        """Return the reference of `model`, or None if it has not been evaluated yet."""
        return model.read_document(cls, REFERENCE_FILE) if REFERENCE_FILE in model.spec.files else None

    def with_sites(self, profiles: Mapping[str, DriftProfile]) -> Self:
        """Return a copy in which `profiles`, those of adapted sites, add to or replace the sites' own."""
        adapted_sites = set(map(str.casefold, profiles))
        other_profiles = {
            site: profile for site, profile in self.sites.items() if site.casefold() not in adapted_sites
        }
        copy = self.model_copy(update={"sites": other_profiles | dict(profiles)})
        copy._trained_sites = self.get_trained_sites()
        return copy

    def get_trained_sites(self) -> dict[str, DriftProfile]:
        return self.sites if self._trained_sites is None else self._trained_sites

    def list_validated_sites(self) -> list[str]:
        """Return the training sites that have a domain of their own, which too much noise prevents."""
        return [
            site
            for site, profile in self.get_trained_sites().items()
            if site != SMALL_SITES_NAME and profile.get_mean_sketch().noise_stddev <= MAX_NOISE_STDDEV
        ]

    def create_feature_extractor(self, spec: ModelSpec) -> SummaryFeatureExtractor:
        return SummaryFeatureExtractor(
            spec, np.array(self.centre, np.float32), np.array(self.scale, np.float32)
        )
