from kfp import dsl

from otoflow_components.definition import component


@component
def federate_rounds(plan: dsl.Input[dsl.Artifact], admin_kit: str, first_model: str) -> str:
    """Coordinate the rounds and the tests at the sites, resuming from a checkpoint if there is one.

    Args:
        plan: The run's plan.
        admin_kit: The directory with the certificate that the federation server accepts jobs from.
        first_model: The registered version that the plan starts from, or empty.

    Returns:
        The run's id, in MLflow and in the sites' ledgers.
    """
    from pathlib import Path

    from otoflow.federation.protocol.plan import Plan
    from otoflow.operations.federated_run import execute_plan
    from otoflow_components.task import log_task

    with log_task():
        run_plan = Plan.from_file(Path(plan.path))
        execute_plan(run_plan, Path(admin_kit), first_model)
        return run_plan.run
