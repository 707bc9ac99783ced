"""The coordinator's state of a run, saved in full after every step."""

from dataclasses import dataclass
from typing import ClassVar, Self

from pydantic import Field

from otoflow.errors import OtoflowError
from otoflow.federation.protocol.messages import (
    SiteProfile,
    add_key_prefix,
    pack_message,
    select_by_key_prefix,
    unpack_message,
)
from otoflow.federation.protocol.plan import Plan
from otoflow.federation.server.census import Census, read_site_statistics
from otoflow.federation.server.secure_aggregation import MaskingState
from otoflow.federation.statistics.dataset_statistics import SiteStatistics
from otoflow.model.parameters import NetworkParameters
from otoflow.model.spec import ModelSpec
from otoflow.privacy.clipping import Array, Arrays
from otoflow.serialization import VersionedDocument
from otoflow.storage.store import Store


class CheckpointMetadata(VersionedDocument):
    """The JSON header of a checkpoint. `first` is the initial model, and `rounds` the completed count."""

    FORMAT: ClassVar[str] = "otoflow.federation-checkpoint"
    VERSION: ClassVar[int] = 2

    plan: Plan
    first: ModelSpec | None = None
    profiles: dict[str, SiteProfile] = Field(default_factory=dict)
    labels: tuple[str, ...] = ()
    rounds: int = 0
    curves: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    spec: ModelSpec | None = None
    champion: ModelSpec | None = None
    entered: bool = False
    """Whether `champion`, which may be None, has been fixed."""
    finished: bool = False
    closed: bool = False
    """Whether the run was closed before it finished."""
    site_rounds: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """Each site's counts of rounds answered and rounds requested. Format version 1 has none."""
    first_model_sites: tuple[str, ...] = ()
    """The sites that trained `first`, if it is federated."""
    direction_count: int | None = Field(None, exclude_if=lambda count: count is None)
    """How many directions of the public projection the rounds train. None means all."""
    masking: MaskingState | None = Field(None, exclude_if=lambda state: state is None)


@dataclass
class FederatedCheckpoint:
    """A run's metadata, and its arrays in groups that share a key prefix."""

    store: Store
    metadata: CheckpointMetadata
    arrays: Arrays

    @classmethod
    def load(cls, store: Store, run: str) -> Self | None:
        """Return the checkpoint of `run`, or None if it has none."""
        key = _get_checkpoint_key(run)
        return (
            cls(store, *unpack_message(CheckpointMetadata, store.read(key), key))
            if store.exists(key)
            else None
        )

    @classmethod
    def load_finished(cls, store: Store, run: str) -> Self:
        """Return the checkpoint of `run`. Raise if the run has not finished."""
        checkpoint = cls.load(store, run)
        if checkpoint is None or not checkpoint.metadata.finished:
            raise OtoflowError(f"run {run} has not finished its rounds; resume it first")
        return checkpoint

    def save(self, **changes: object) -> None:
        """Apply `changes` to the metadata, and write the checkpoint to the store."""
        self.metadata = self.metadata.replace(**changes)
        self.store.write(_get_checkpoint_key(self.plan.run), pack_message(self.metadata, self.arrays))

    def set_arrays(self, group_name: str, arrays: Arrays) -> None:
        """Replace the group of arrays called `group_name`."""
        other_arrays = {
            key: values for key, values in self.arrays.items() if not key.startswith(f"{group_name}/")
        }
        self.arrays = other_arrays | add_key_prefix(group_name, arrays)

    def get_site_arrays(self, group_name: str) -> dict[str, Arrays]:
        """Return each site's arrays in the group `group_name`. Sites with none are omitted."""
        groups = {
            site: select_by_key_prefix(f"{group_name}/{index}", self.arrays)
            for index, site in enumerate(self.plan.sites)
        }
        return {site: arrays for site, arrays in groups.items() if arrays}

    def set_site_arrays(self, group_name: str, arrays_by_site: dict[str, Arrays]) -> None:
        """Replace, within the group `group_name`, the arrays of each site in `arrays_by_site`."""
        for site, arrays in arrays_by_site.items():
            self.set_arrays(f"{group_name}/{self.plan.sites.index(site)}", arrays)

    @property
    def plan(self) -> Plan:
        return self.metadata.plan

    @property
    def network(self) -> NetworkParameters:
        return NetworkParameters(**select_by_key_prefix("network", self.arrays))

    @property
    def site_statistics(self) -> dict[str, SiteStatistics]:
        """Each site's census, in a run without masking."""
        return read_site_statistics(self.plan, self.get_site_arrays("census"), self.metadata.profiles)

    @property
    def census(self) -> Census:
        profiles, masking = self.metadata.profiles, self.metadata.masking
        sums_by_site = self.get_site_arrays("census")
        if masking is None:
            return Census.from_sites(self.plan, sums_by_site, profiles)
        return Census.from_masked_sum(
            self.plan.scale_noise(masking.compute_noise_scale(len(masking.run_keys))),
            select_by_key_prefix("pooled_census", self.arrays),
            sums_by_site,
            {site: profiles[site] for site in masking.run_keys},
        )

    @property
    def prevalence(self) -> Array:
        return self.census.compute_prevalence(self.metadata.labels)

    @property
    def synthetic(self) -> bool:
        origins = (self.metadata.first, *self.metadata.profiles.values())
        return any(origin and origin.synthetic for origin in origins)


def get_run_prefix(run: str) -> str:
    return f"federation/runs/{run}"


def _get_checkpoint_key(run: str) -> str:
    return f"{get_run_prefix(run)}/checkpoint"
