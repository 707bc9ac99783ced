"""Simulated sites in one process. They run a real site's code, and persist nothing after the trial."""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from otoflow.config.recipe import Recipe
from otoflow.data.dataset import DataSet, Sample
from otoflow.data.site_manifest import SITE_MANIFEST_KEY, SiteManifest
from otoflow.federation.client.request_handler import Site
from otoflow.federation.protocol.plan import FederationSettings, Plan
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.federation.server.checkpoint import FederatedCheckpoint
from otoflow.federation.server.coordinator import run_training_rounds
from otoflow.federation.server.rounds import RoundResult
from otoflow.federation.server.site_connection import SiteConnection
from otoflow.privacy.ledger import LedgerQuote, LedgerRun, RunRequest, StepCost
from otoflow.privacy.masking import derive_public_identity
from otoflow.storage.store import Store
from otoflow.study.in_process_transport import InProcessTransport
from otoflow.study.splits import index_by_group

_LEDGER_HEAD = "0" * 64


def create_plan(
    dataset: DataSet, sites: Sequence[str], recipe: Recipe, federation: FederationSettings
) -> Plan:
    """Return a plan whose quorum is every selected site, so that a fault stops the study."""
    strict_federation = federation.replace(quorum=federation.active_sites or len(sites))
    return Plan.create_training("study", sites, recipe, dataset.taxonomy, strict_federation)


def simulate_federation(
    store: Store,
    dataset: DataSet,
    clients: Mapping[str, Sequence[Sample]],
    plan: Plan,
    on_round: Callable[[RoundResult], None] = lambda _: None,
) -> FederatedCheckpoint:
    """Train among `clients`, whose images and features are in `store`; return the final checkpoint."""
    ledgers = {name: _NullLedger(frozenset(index_by_group(samples))) for name, samples in clients.items()}
    peers = {}
    if plan.federation.secure_aggregation:
        peer_keys = {name: derive_public_identity(ledger.key) for name, ledger in ledgers.items()}
        peers = {"peer_keys": peer_keys, "min_honest_sites": len(clients)}
    sites = {
        name: _create_site(name, store, dataset, samples, ledgers[name], peers)
        for name, samples in clients.items()
    }
    overlay_store = _SimulatedSiteStore(store)
    return run_training_rounds(
        plan, SiteConnection(plan, InProcessTransport(sites), overlay_store), overlay_store, on_round
    )


def _create_site(
    name: str,
    store: Store,
    dataset: DataSet,
    samples: Sequence[Sample],
    ledger: _NullLedger,
    peers: Mapping[str, object],
) -> Site:
    limits = {"epsilon_budget": 1000, "max_rounds": 10_000, "max_local_steps": 10_000}
    locations = {"name": name[:100], "source": "", "store": store.uri, "ledger": Path()}
    policy = locations | limits | {"privacy_unit": "group", "allow_no_privacy": True, "image_capacity": None}
    groups = index_by_group(samples)
    site_store = _SimulatedSiteStore(store)
    roster = SiteManifest(
        unit="group",
        taxonomy=dataset.taxonomy.compute_fingerprint(),
        not_assessed=tuple(sorted(set.intersection(*(set(sample.not_assessed) for sample in samples)))),
        synthetic=dataset.synthetic,
        pictures={group: tuple(group_samples) for group, group_samples in groups.items()},
        splits={group: group_samples[0].split for group, group_samples in groups.items()},
        groups={},
    )
    site_store.write(SITE_MANIFEST_KEY, roster.to_json())
    return Site(SitePolicy.from_values({**policy, **peers}, f"site {name}"), store=site_store, ledger=ledger)


class _NullLedger:
    """A `RunLedger` that admits every run and records nothing, so a study has no privacy guarantee."""

    def __init__(self, units: frozenset[str]) -> None:
        self.key = secrets.token_bytes(32)
        self._units = units

    def quote_run(self, request: RunRequest, limit: float, *, request_approval: bool = False) -> LedgerQuote:
        return LedgerQuote(spent_after=0)

    def admit_run(self, request: RunRequest, limit: float, units: Collection[str] | None = None) -> LedgerRun:
        return LedgerRun(
            request.name, "", request.terms, request.cost, frozenset(), assumption=request.assumption
        )

    def get_participants(self, run: str) -> frozenset[str]:
        return self._units

    def release_step(
        self,
        run: str,
        step: str,
        request: bytes,
        compute: Callable[[], bytes],
        get_cost: StepCost | None = None,
    ) -> bytes:
        return compute()

    def close_run(self, run: str, terms: str | None = None, get_cost: StepCost | None = None) -> None:
        pass

    def get_spent_cost(self) -> float:
        return 0

    def get_next_opening(self) -> None:
        return None

    def get_head(self) -> str:
        return _LEDGER_HEAD

    def require_head(self, head: str) -> None:
        pass


class _SimulatedSiteStore:
    """An in-memory store that reads only images and features from `store`, and no real site's state."""

    def __init__(self, store: Store) -> None:
        self.uri = store.uri
        self._store = store
        self._objects: dict[str, bytes] = {}

    def read(self, key: str, limit: int = -1) -> bytes:
        if key in self._objects:
            return self._objects[key][: limit if limit >= 0 else None]
        if key.startswith(("images/", "features/")):
            return self._store.read(key, limit)
        raise FileNotFoundError(key)

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        self._objects[key] = data

    def exists(self, key: str) -> bool:
        return key in self._objects

    def keys(self, directory: str = "") -> list[str]:
        return sorted(key for key in self._objects if not directory or key.startswith(f"{directory}/"))

    def delete(self, key: str) -> None:
        for deleted_key in (key, *self.keys(key)):
            self._objects.pop(deleted_key, None)

    def lock(self, name: str) -> AbstractContextManager[object]:
        return nullcontext()
