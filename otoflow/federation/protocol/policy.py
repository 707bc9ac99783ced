"""A site's policy, which its administrator sets. No request from a coordinator can change it."""

import math
import os
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from otoflow import settings
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.site_manifest import Unit
from otoflow.privacy.accounting import compute_epsilon, compute_mu_squared
from otoflow.privacy.external_replicas import ReplicaDirectory
from otoflow.privacy.ledger import Ledger
from otoflow.privacy.masking import PUBLIC_KEY_PATTERN, derive_public_identity
from otoflow.serialization import ImmutableModel, read_text
from otoflow.storage.store import open_store


class BudgetStatus(ImmutableModel):
    """A site's privacy budget, and the largest ε charged to any of its patients."""

    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")

    epsilon_spent: float
    """Infinite once the site has released anything without privacy."""
    epsilon_budget: float
    delta: float


class SitePolicy(ImmutableModel):
    name: str = Field(min_length=1, max_length=100)
    source: str
    labels: str | None = None
    """A label file, if the source has neither class directories nor a `labels.csv`."""
    store: str
    """A directory or bucket for the site's images, features and ledger replica, including the secret key."""
    ledger: Path
    taxonomy: str | None = None
    """A taxonomy file, in place of the built-in one."""
    mapping: Path | None = None
    """A file that maps the site's own names for findings to the taxonomy's."""
    rater: str = ""
    """Whose labels to use where there are several raters'; by default, their consensus."""
    not_assessed: tuple[str, ...] = ()
    declared_labels: tuple[str, ...] = ()
    """The labels that the site publicly declares it has. If empty, a run infers them from noised counts."""
    privacy_unit: Unit = "patient"
    epsilon_budget: float = Field(gt=0, le=1000)
    delta: float = Field(1e-5, ge=1e-8, le=1e-2)
    max_run_epsilon: float | None = Field(None, gt=0, le=1000)
    auto_approve_epsilon: float | None = Field(None, ge=0, le=1000)
    """The ε that runs may spend together between two approvals by the administrator. None is no limit."""
    cohort_interval_days: float = Field(30, ge=1e-10, le=3650)
    """The period of the public calendar on which cohorts open, counted from the site's first run."""
    image_capacity: int | None = Field(1000, ge=1, le=10_000_000)
    """The public image count to which reply times are padded. None disables padding."""
    replicate_ledger: bool = False
    """Whether the ledger is replicated in the user's state directory, and inherits charges from it."""
    allow_no_privacy: bool = False
    allow_whole_network: bool = True
    max_rounds: int = Field(1000, ge=1)
    max_local_steps: int = Field(200, ge=1)
    validation_share: float = Field(0.1, ge=0)
    test_share: float = Field(0.15, ge=0)
    peer_keys: dict[str, Annotated[str, Field(pattern=PUBLIC_KEY_PATTERN)]] = Field(default_factory=dict)
    """The public identity key of each site with which this one may share noise, by site name."""
    min_honest_sites: int | None = Field(None, ge=2)
    """How many of this site and its peers are assumed honest. None refuses secure aggregation."""

    @property
    def pinned_sites(self) -> set[str]:
        return {self.name, *self.peer_keys}

    @model_validator(mode="after")
    def _check_peers(self) -> Self:
        if len(set(self.peer_keys.values())) < len(self.peer_keys):
            raise ValueError("two sites in peer_keys have the same key; list each site once")
        if (self.min_honest_sites or 0) > len(self.pinned_sites):
            raise ValueError(
                f"min_honest_sites is {self.min_honest_sites}, but this site and its peer_keys are only "
                f"{len(self.pinned_sites)}; lower it, or pin more peers"
            )
        return self

    @model_validator(mode="after")
    def _check_split_shares(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise ValueError(
                "validation_share and test_share leave nothing to train on; keep their sum under 1"
            )
        return self

    @classmethod
    def load(cls, path: Path) -> Self:
        """Return the policy in `path`. Relative paths in it are resolved against its directory."""
        policy = cls.from_yaml(read_text(path), str(path))
        resolved_paths = {}
        for field_name in ("source", "labels", "store", "ledger", "taxonomy", "mapping"):
            location = getattr(policy, field_name)
            if location and "://" not in str(location):
                expanded = os.path.expanduser(location)  # noqa: PTH111 (Path's raises on an unknown user)
                resolved_paths[field_name] = str(path.absolute().parent / expanded)
        return policy.replace(**resolved_paths)

    def load_taxonomy(self) -> Taxonomy:
        return Taxonomy.load(read_text(Path(self.taxonomy)) if self.taxonomy else "")

    def load_mapping(self) -> str:
        return read_text(self.mapping) if self.mapping else ""

    def open_ledger(self) -> Ledger:
        interval = timedelta(days=self.cohort_interval_days)
        return Ledger(self.ledger, open_store(self.store), self.get_replicas(), interval)

    def read_public_key(self) -> str:
        """Return the site's public identity key, which is as permanent as its ledger."""
        return derive_public_identity(self.open_ledger().key)

    def get_replicas(self) -> ReplicaDirectory | None:
        return ReplicaDirectory(settings.get_state_directory() / "ledgers") if self.replicate_ledger else None

    def get_budget_status(self, spent: float | None = None) -> BudgetStatus:
        """Return the budget status at the cost `spent`, by default the ledger's current total."""
        epsilon = compute_epsilon(self.open_ledger().get_spent_cost() if spent is None else spent, self.delta)
        return BudgetStatus(
            epsilon_spent=round(epsilon, 6),
            epsilon_budget=self.epsilon_budget,
            delta=self.delta,
        )

    def get_cost_limit(self, total_cost: float) -> float:
        """Return a cohort's maximum cost, for a charge that would bring its total to `total_cost`.

        It is infinite only if `total_cost` is infinite and the policy allows runs without privacy.
        """
        if total_cost == math.inf and self.allow_no_privacy:
            return math.inf
        return compute_mu_squared(self.epsilon_budget, self.delta)
