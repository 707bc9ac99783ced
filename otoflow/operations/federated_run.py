"""A federated run through a live server: planned, recorded in MLflow, and resumed after an interruption."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from otoflow import progress
from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.errors import OtoflowError
from otoflow.evaluation.champion import find_baseline_model
from otoflow.federation.protocol.plan import RUN_NAME_PATTERN, FederationSettings, Plan
from otoflow.federation.protocol.policy import BudgetStatus
from otoflow.federation.protocol.recipe_support import find_ignored_settings
from otoflow.federation.server.checkpoint import FederatedCheckpoint, get_run_prefix
from otoflow.federation.server.coordinator import SiteQuote, close_run, coordinate_run, request_quotes
from otoflow.federation.server.rounds import RoundResult
from otoflow.federation.server.site_connection import SiteConnection
from otoflow.flare.certificates import Kit, check_site_name
from otoflow.flare.lifetime import exit_with_owner
from otoflow.flare.transport import FlareTransport
from otoflow.model.directory import SPEC_FILE, ModelDirectory
from otoflow.monitoring.federation_status import FederationStatusWriter
from otoflow.operations import federated_tracking
from otoflow.registry.ancestry import record_first_model
from otoflow.registry.client import open_registry
from otoflow.registry.lookup import open_model
from otoflow.serialization import ImmutableModel, compute_sha256
from otoflow.storage.store import open_store

UNNAMED_RUN = "unnamed"
_CONNECT_TIMEOUT_SECONDS = 240


def parse_settings(
    text: str | bytes, defaults: Mapping[str, object] = {}, overrides: Mapping[str, object] = {}
) -> FederationSettings:
    """Return the settings in the YAML `text`, which take precedence over `defaults` but not `overrides`."""
    explicit_settings = FederationSettings.from_yaml(text, "settings").model_dump(exclude_unset=True)
    return FederationSettings.from_values({**defaults, **explicit_settings, **overrides}, "settings")


def create_plan(
    sites: Sequence[str],
    recipe: Recipe,
    taxonomy: Taxonomy,
    settings: FederationSettings,
    first_model: str = "",
    new_cohorts_only: bool = False,
) -> Plan:
    """Return the plan of a run that has no id yet.

    Args:
        first_model: The version or directory that training starts from, or "" for none.
        new_cohorts_only: Train only on cohorts that no training run has used.
    """
    initial_model = _open_initial_model(first_model)
    site_names = normalize_site_names(sites)
    initial_spec = initial_model.spec if initial_model else None
    plan = Plan.create_training(
        UNNAMED_RUN, site_names, recipe, taxonomy, settings, initial_spec, new_cohorts_only
    )
    ignored_keys = find_ignored_settings(plan.recipe)
    # A run that is already charged can resume with the recipe that it began with.
    if ignored_keys and not _find_unfinished_run(plan, first_model):
        raise OtoflowError(
            f"a federated run ignores the recipe's {', '.join(ignored_keys)}; remove these settings, and set "
            "rounds, local_steps or learning_rate with --settings instead"
        )
    return plan


def normalize_site_names(sites: Iterable[str]) -> list[str]:
    return sorted(map(check_site_name, sites))


def set_requester(plan: Plan, requester: str, purpose: str) -> Plan:
    """Return `plan` with the `requester` and `purpose` that each site records."""
    return Plan.from_values(dict(plan) | {"requester": requester, "purpose": purpose}, "the run")


def assign_run_id(plan: Plan, first_model: str = "", start_over: bool = False) -> Plan:
    """Return and store `plan` with an MLflow run's id.

    Unless `start_over` is set, an unfinished and already charged run on the same terms is reused.
    """
    terms = _compute_terms_hash(plan, first_model)
    with open_registry() as client:
        run = None if start_over else federated_tracking.find_unfinished_run(client, terms)
        plan = plan.replace(run=run or federated_tracking.create_run(client, terms, plan))
        if first_model:
            record_first_model(client, open_store(), plan.run, first_model)
    open_store().write(_get_plan_key(plan.run), plan.to_json())
    return plan


def load_plan(run: str) -> Plan:
    """Return the plan of the named `run`."""
    store = open_store()
    if re.fullmatch(RUN_NAME_PATTERN, run):
        checkpoint = FederatedCheckpoint.load(store, run)
        if checkpoint:
            return checkpoint.plan
        key = _get_plan_key(run)
        if store.exists(key):
            return Plan.from_json(store.read(key), key)
    raise OtoflowError(f'there is no federated run "{run}"; give its full id, as `otoflow privacy` lists it')


def estimate_run_cost(
    plan: Plan, admin_kit: Path, first_model: str = "", start_over: bool = False
) -> dict[str, SiteQuote]:
    """Return each site's decision on the run and the privacy cost, without charging anything."""
    run = None if start_over else _find_unfinished_run(plan, first_model)
    with _connect_to_sites(plan, admin_kit) as transport:
        return request_quotes(plan.replace(run=run or plan.run), transport, open_store())


def execute_plan(plan: Plan, admin_kit: Path, first_model: str = "") -> None:
    """Run the remaining rounds of a plan that has a run id. The result is its checkpoint in the store."""
    exit_with_owner(admin_kit)
    store = open_store()
    initial_model = _open_initial_model(first_model)
    reported_absent_sites: set[str] = set()
    with (
        federated_tracking.track_run_status(plan.run) as client,
        FederationStatusWriter(store, plan.run) as log,
    ):

        def record_round(round_result: RoundResult) -> None:
            for site in set(round_result.absent_sites) - reported_absent_sites:
                reported_absent_sites.add(site)
                for completed_count in (0, 1):
                    progress.report_progress(
                        f"Site {site} missed round {round_result.number}; the run goes on", completed_count, 1
                    )
            log.record_round(round_result)
            federated_tracking.log_round(client, plan.run, round_result)

        baseline = find_baseline_model(store, synthetic=True)
        with _connect_to_sites(plan, admin_kit) as transport:
            coordinate_run(
                plan, transport, store, record_round, initial_model, baseline.model if baseline else None
            )


def run_query[Outcome: ImmutableModel](
    plan: Plan, admin_kit: Path, query: Callable[[SiteConnection], Outcome]
) -> Outcome:
    """Return the result of `query` for a statistics or evaluation plan, and log it in MLflow."""
    store = open_store()
    with (
        federated_tracking.track_run_status(plan.run) as client,
        _connect_to_sites(plan, admin_kit) as transport,
    ):
        connection = SiteConnection(plan, transport, store)
        outcome = query(connection)
        client.log_dict(plan.run, outcome.model_dump(mode="json"), f"{plan.kind}.json")
        federated_tracking.mark_closed(client, plan.run, "FINISHED")
        close_run(connection, store)
    return outcome


def close_run_at_sites(plan: Plan, admin_kit: Path) -> dict[str, BudgetStatus]:
    """Close the run at its sites, and return each site's budget status afterwards."""
    store = open_store()
    plan = plan.replace(federation=plan.federation.replace(quorum=1))
    with store.lock(f"federation-{plan.run}"), _connect_to_sites(plan, admin_kit, "Closing") as transport:
        connection = SiteConnection(plan, transport, store)
        closed_sites = close_run(connection, store)
        checkpoint = FederatedCheckpoint.load(store, plan.run)
    if not (checkpoint and checkpoint.metadata.finished):
        with open_registry() as client:
            is_finished = client.get_run(plan.run).info.status == "FINISHED"
            federated_tracking.mark_closed(client, plan.run, "FINISHED" if is_finished else "KILLED")
    reasons = [connection.describe_failure(site) for site in plan.sites if site not in closed_sites]
    if reasons:
        raise OtoflowError(
            f"run {plan.run} was closed at {len(closed_sites)} of {len(plan.sites)} sites: "
            f"{'; '.join(reasons)}. Repeat the command to close it at the others"
        )
    return {site: connection.profiles[site].standing for site in closed_sites}


@contextmanager
def _connect_to_sites(plan: Plan, admin_kit: Path, action: str = "Resuming") -> Iterator[FlareTransport]:
    # Unless a quorum was asked for, a run begins only with all its sites: a mistyped name must not leave the
    # others to spend their budgets alone.
    has_started = FederatedCheckpoint.load(open_store(), plan.run) is not None
    description = f"{action} run {plan.run}" if has_started else "Connecting to the sites"
    quorum = plan.quorum if has_started else plan.federation.quorum
    with FlareTransport(Kit.open(admin_kit, "admin"), plan.quorum) as transport:
        with progress.report_step(description):
            transport.connect(plan.sites, _CONNECT_TIMEOUT_SECONDS, quorum)
        yield transport


def _find_unfinished_run(plan: Plan, model: str) -> str | None:
    with open_registry() as client:
        return federated_tracking.find_unfinished_run(client, _compute_terms_hash(plan, model))


def _get_plan_key(run: str) -> str:
    return f"{get_run_prefix(run)}/plan.json"


def _open_initial_model(name: str) -> ModelDirectory | None:
    return open_model(name) if name else None


def _compute_terms_hash(plan: Plan, first_model: str) -> str:
    """Return the hash that identifies a resumable run: the plan's terms and the initial model's spec."""
    initial_model = _open_initial_model(first_model)
    spec_bytes = (initial_model.path / SPEC_FILE).read_bytes() if initial_model else b""
    return compute_sha256(plan.get_terms().to_json() + spec_bytes)
