"""Small charged runs that train nothing: statistics of the sites, and evaluation at the sites."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from otoflow.errors import OtoflowError
from otoflow_api.federation_arguments import (
    Settings,
    Sites,
    SiteSelection,
    get_default_requester,
    merge_settings,
)
from otoflow_api.paths import Address, to_optional_path
from otoflow_api.process import run_in_dedicated_process
from otoflow_api.results import Cost

if TYPE_CHECKING:
    from otoflow.data.site_manifest import Unit
    from otoflow.federation.protocol.plan import FederationSettings, Plan
    from otoflow.federation.server.site_connection import SiteConnection
    from otoflow.federation.statistics.count_statistics import CountStatistics
    from otoflow.model.evaluation_results import Evidence
    from otoflow.model.spec import ModelSpec
    from otoflow.serialization import ImmutableModel

STATISTICS_EPSILON = 1
EVALUATION_EPSILON = 2
_QUERY_SETTINGS = {"epsilon", "delta", "quorum", "timeout", "approval_timeout"}


@dataclass(frozen=True)
class FederatedStatistics:
    """Noised counts of the sites' patients, images and labels."""

    cost: Cost
    statistics: "CountStatistics | None"
    """None in a dry run."""


@dataclass(frozen=True)
class FederatedEvaluation:
    """A version's noised metrics at the sites."""

    cost: Cost
    spec: "ModelSpec" = field(repr=False)
    evidence: "Evidence | None" = field(repr=False)
    """None in a dry run."""


@run_in_dedicated_process
def collect_statistics(
    sites: Sites,
    *,
    labels: Mapping[str, Address] | None = None,
    budget: float | None = None,
    privacy_unit: "Unit | None" = None,
    admin_kit: Address | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    no_privacy: bool = False,
    dry_run: bool = False,
    quorum: int | None = None,
    settings: Settings = None,
    requester: str = "",
    purpose: str = "",
    recipe: Address = "default",
    taxonomy: Address | None = None,
) -> FederatedStatistics:
    """Count each site's patients, images and labels with differential privacy, to plan a run.

    The arguments are those of `federate`. `epsilon` defaults to 1, and `recipe` is that of the planned run,
    whose backbone each site checks.
    """
    from otoflow.config.recipe import Recipe
    from otoflow.config.taxonomy import Taxonomy
    from otoflow.federation.protocol.plan import Plan
    from otoflow.federation.server.queries import query_statistics
    from otoflow.operations.federated_run import UNNAMED_RUN, normalize_site_names, set_requester

    selection = SiteSelection.parse(sites, labels, budget, privacy_unit, admin_kit, taxonomy)
    defaults = {"epsilon": STATISTICS_EPSILON}
    federation = merge_settings(settings, no_privacy, defaults, epsilon=epsilon, delta=delta, quorum=quorum)
    _check_query_settings(federation)
    plan = Plan.create_query(
        "statistics",
        UNNAMED_RUN,
        normalize_site_names(selection.choices),
        Recipe.load(str(recipe)),
        Taxonomy.from_file(to_optional_path(taxonomy)),
        federation,
    )
    plan = set_requester(plan, requester or get_default_requester(), purpose)
    return FederatedStatistics(*_run_query(plan, selection, "", dry_run, query_statistics))


@run_in_dedicated_process
def evaluate_at_sites(
    sites: Sites,
    *,
    model: Address | int = "champion",
    labels: Mapping[str, Address] | None = None,
    budget: float | None = None,
    privacy_unit: "Unit | None" = None,
    admin_kit: Address | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    no_privacy: bool = False,
    dry_run: bool = False,
    quorum: int | None = None,
    settings: Settings = None,
    requester: str = "",
    purpose: str = "",
    taxonomy: Address | None = None,
) -> FederatedEvaluation:
    """Score a version at sites that did or did not train it, with differential privacy.

    `model` is an alias, a version's number or an export's directory. The other arguments are those of
    `federate`, and `epsilon` defaults to 2.
    """
    from otoflow.config.taxonomy import Taxonomy
    from otoflow.federation.protocol.plan import Plan
    from otoflow.federation.server.queries import check_evaluable, query_evaluation
    from otoflow.operations.federated_run import UNNAMED_RUN, normalize_site_names, set_requester
    from otoflow.registry.lookup import open_model

    selection = SiteSelection.parse(sites, labels, budget, privacy_unit, admin_kit, taxonomy)
    defaults = {"epsilon": EVALUATION_EPSILON}
    federation = merge_settings(settings, no_privacy, defaults, epsilon=epsilon, delta=delta, quorum=quorum)
    _check_query_settings(federation)
    version = open_model(str(model))
    site_taxonomy = Taxonomy.from_file(to_optional_path(taxonomy))
    check_evaluable(version.spec, site_taxonomy)
    site_names = normalize_site_names(selection.choices)
    plan = Plan.create_query(
        "evaluation", UNNAMED_RUN, site_names, version.spec.recipe, site_taxonomy, federation
    )
    plan = set_requester(plan, requester or get_default_requester(), purpose)
    query = partial(query_evaluation, model=version)
    cost, evidence = _run_query(plan, selection, str(model), dry_run, query)
    return FederatedEvaluation(cost, version.spec, evidence)


def _check_query_settings(federation: "FederationSettings") -> None:
    ignored_settings = sorted(federation.model_dump(exclude_defaults=True).keys() - _QUERY_SETTINGS)
    if ignored_settings:
        raise OtoflowError(
            f"this run trains nothing, so it ignores {', '.join(ignored_settings)}; remove them"
        )


def _run_query[ResultT: ImmutableModel](
    plan: "Plan",
    selection: SiteSelection,
    model: str,
    dry_run: bool,
    query: "Callable[[SiteConnection], ResultT]",
) -> tuple[Cost, ResultT | None]:
    from otoflow.operations.federated_run import assign_run_id, estimate_run_cost, run_query

    with selection.start_sites(plan, dry_run) as admin_kit:
        quotes = estimate_run_cost(plan, admin_kit, model) if dry_run else {}
        result = None if dry_run else run_query(assign_run_id(plan, model), admin_kit, query)
    return Cost(plan.epsilon, plan.federation.delta, plan.kind, plan.rounds, quotes), result
