from kfp import dsl

from otoflow_components.definition import component


@component
def federate_plan(
    sites: list[str],
    epsilon: float,
    delta: float,
    strategy: str,
    settings: str,
    recipe: str,
    taxonomy: str,
    first_model: str,
    start_over: bool,
    plan: dsl.Output[dsl.Artifact],
    new_cohorts_only: bool = False,
    requester: str = "",
    purpose: str = "",
) -> None:
    """Calibrate a federated run's noise to its privacy target, and open its run in MLflow.

    Args:
        sites: The sites' names.
        epsilon: The most that the run may cost each patient.
        delta: The probability with which that bound may fail.
        strategy: fedsgd, fedavg, fedprox or otofl.
        settings: Further federation settings as YAML. They override the three above.
        recipe: A preset's name, or a recipe as YAML.
        taxonomy: A taxonomy as YAML, or empty for the built-in one.
        first_model: A registered version to start from, or empty.
        start_over: Whether to begin a new run even if an unfinished one has the same settings.
        plan: Every release that the run will ask for, with its noise.
        new_cohorts_only: Whether to use only cohorts that no training run has used.
        requester: Who asks for the run, for each site's ledger.
        purpose: Why, for each site's ledger.
    """
    from pathlib import Path

    from otoflow.config.recipe import Recipe
    from otoflow.config.taxonomy import Taxonomy
    from otoflow.operations.federated_run import assign_run_id, create_plan, parse_settings, set_requester
    from otoflow_components.task import log_task

    with log_task():
        federation_settings = parse_settings(
            settings, {"epsilon": epsilon, "delta": delta, "strategy": strategy}
        )
        draft_plan = create_plan(
            sites,
            Recipe.parse(recipe),
            Taxonomy.load(taxonomy),
            federation_settings,
            first_model,
            new_cohorts_only,
        )
        run_plan = assign_run_id(set_requester(draft_plan, requester, purpose), first_model, start_over)
        Path(plan.path).write_bytes(run_plan.to_json())
        plan.metadata.update(run=run_plan.run, rounds=run_plan.rounds, epsilon=f"{run_plan.epsilon:.4g}")
