"""Federated training, in which images stay at their sites."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from otoflow.errors import OtoflowError
from otoflow_api.federation_arguments import (
    Settings,
    Sites,
    SiteSelection,
    get_default_requester,
    merge_settings,
)
from otoflow_api.paths import Address, to_optional_path
from otoflow_api.process import log, run_in_dedicated_process
from otoflow_api.results import Cost, Version

if TYPE_CHECKING:
    from otoflow.data.site_manifest import Unit
    from otoflow.federation.protocol.plan import Plan, Strategy
    from otoflow.federation.protocol.policy import BudgetStatus


@overload
def federate(sites: Sites, *, dry_run: Literal[False] = False, **options: Any) -> Version: ...
@overload
def federate(sites: Sites, *, dry_run: Literal[True], **options: Any) -> Cost: ...
@overload
def federate(sites: Sites, *, dry_run: bool, **options: Any) -> Version | Cost: ...
@run_in_dedicated_process  # type: ignore[misc]
def federate(
    sites: Sites,
    *,
    labels: Mapping[str, Address] | None = None,
    budget: float | None = None,
    privacy_unit: "Unit | None" = None,
    admin_kit: Address | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    no_privacy: bool = False,
    secure_aggregation: bool = False,
    dry_run: bool = False,
    strategy: "Strategy | None" = None,
    rounds: int | None = None,
    quorum: int | None = None,
    settings: Settings = None,
    first_model: Address | int = "",
    new_cohorts_only: bool = False,
    start_over: bool = False,
    requester: str = "",
    purpose: str = "",
    recipe: Address = "default",
    taxonomy: Address | None = None,
) -> Version | Cost:
    """Train across sites with differential privacy, and register the model as challenger.

    Args:
        sites: Each site's name and its images. With `admin_kit`, only the names.
        labels: The label file of each site that has no labels.csv.
        budget: The lifetime ε of a site that this call creates. Required for a new site.
        privacy_unit: What a new site protects. Default: patient.
        admin_kit: The directory of a running server's admin kit, to use its sites instead of local ones.
        epsilon: The run's cost to each patient. Default: 8.
        delta: The probability with which that bound may fail. Default: 1e-5.
        no_privacy: Add no noise. Every site's policy must allow it.
        secure_aggregation: Mask the sites' sums and share the noise among them. Every site's policy must
            allow it, as that of a site that this call creates does.
        dry_run: Return the `Cost`, and charge nothing.
        strategy: Default: fedsgd.
        rounds: Default: what suits the strategy.
        quorum: Sites that must answer. Default: the run pauses when a site misses over 10% of its rounds.
        settings: Further settings, or a YAML file of them. The arguments above override them.
        first_model: A version to start from.
        new_cohorts_only: Use only cohorts that no training run has used, so that the first model's ε does
            not add to the run's. Implied if the first model's ε is `epsilon` or more.
        start_over: Do not resume an unfinished run with the same settings.
        requester: Who asks for the run, for each site's ledger. Default: the login name.
        purpose: Why the run is needed, for each site's ledger.
        recipe: A preset's name, a YAML file, or YAML.
        taxonomy: A YAML file of your own labels.
    """
    from otoflow.config.recipe import Recipe
    from otoflow.config.taxonomy import Taxonomy
    from otoflow.operations.federated_run import create_plan, estimate_run_cost, set_requester

    selection = SiteSelection.parse(sites, labels, budget, privacy_unit, admin_kit, taxonomy)
    federation_settings = merge_settings(
        settings,
        no_privacy,
        {},
        epsilon=epsilon,
        delta=delta,
        strategy=strategy,
        rounds=rounds,
        quorum=quorum,
        secure_aggregation=secure_aggregation or None,
    )
    initial_model = str(first_model)
    requested_recipe = Recipe.load(os.fspath(recipe))
    run_taxonomy = Taxonomy.from_file(to_optional_path(taxonomy))
    plan = create_plan(
        list(selection.choices),
        requested_recipe,
        run_taxonomy,
        federation_settings,
        initial_model,
        new_cohorts_only,
    )
    plan = set_requester(plan, requester or get_default_requester(), purpose)
    if plan.recipe.encoder.backbone != requested_recipe.encoder.backbone:
        log.warning(
            "Batch normalisation mixes patients, so a private run trains %s, the group-normalised %s.",
            plan.recipe.encoder.backbone,
            requested_recipe.encoder.backbone,
        )
    if plan.new_cohorts_only and not new_cohorts_only:
        log.warning("The first model's ε leaves nothing of the run's, so the run uses new cohorts only.")
    with selection.start_sites(plan, dry_run) as kit_directory:
        if dry_run:
            quotes = estimate_run_cost(plan, kit_directory, initial_model, start_over)
            return Cost(
                plan.epsilon, federation_settings.delta, federation_settings.strategy, plan.rounds, quotes
            )
        version_number = _run_pipeline(plan, kit_directory, initial_model, start_over)
    return Version.from_registry(version_number)


@run_in_dedicated_process
def close_run(run: str, *, admin_kit: Address | None = None) -> "dict[str, BudgetStatus]":
    """End an unfinished federated run for good, so that its sites charge only what it released.

    Args:
        run: The run's id.
        admin_kit: The directory of a running server's admin kit, if the run's sites are not local.

    Returns:
        Each site's spent ε and budget afterwards.
    """
    from otoflow.operations import local_sites
    from otoflow.operations.federated_run import close_run_at_sites, load_plan

    plan = load_plan(run)
    choices = {}
    if not admin_kit:
        remote_sites = sorted(set(plan.sites) - set(local_sites.list_site_names()))
        if remote_sites:
            raise OtoflowError(
                f"run {run} has sites that are not local ({', '.join(remote_sites)}); add --admin-kit"
            )
        choices = {
            name: local_sites.LocalSiteOptions(local_sites.load_local_policy(name).source)
            for name in plan.sites
        }
    with SiteSelection(choices, to_optional_path(admin_kit)).start_sites(plan) as kit_directory:
        return close_run_at_sites(plan, kit_directory)


def _run_pipeline(plan: "Plan", admin_kit: Path, first_model: str, start_over: bool) -> str:
    from otoflow_pipelines.federated import federated
    from otoflow_pipelines.local import run_pipeline_locally

    return run_pipeline_locally(
        federated,
        sites=list(plan.sites),
        settings=plan.federation.to_yaml(),
        recipe=plan.recipe.to_yaml(),
        taxonomy=plan.taxonomy.to_yaml(),
        first_model=first_model,
        start_over=start_over,
        admin_kit=str(admin_kit),
        new_cohorts_only=plan.new_cohorts_only,
        requester=plan.requester,
        purpose=plan.purpose,
    ).output
