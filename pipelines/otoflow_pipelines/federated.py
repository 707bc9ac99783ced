"""The federated pipeline: from sites that keep their images to a registered challenger."""

from kfp import dsl, kubernetes

from otoflow_components.federate_evaluate import federate_evaluate
from otoflow_components.federate_plan import federate_plan
from otoflow_components.federate_rounds import federate_rounds
from otoflow_components.register import register
from otoflow_pipelines.cluster import configure_pod

ADMIN_KIT_SECRET = "otoflow-admin-kit"
ADMIN_KIT_DIRECTORY = "/var/run/otoflow/admin-kit"


@dsl.pipeline(name="otoflow-federated")
def federated(
    sites: list[str],
    epsilon: float = 8.0,
    delta: float = 1e-5,
    strategy: str = "fedsgd",
    settings: str = "",
    recipe: str = "default",
    taxonomy: str = "",
    first_model: str = "",
    start_over: bool = False,
    admin_kit: str = ADMIN_KIT_DIRECTORY,
    new_cohorts_only: bool = False,
    requester: str = "",
    purpose: str = "",
) -> str:
    """Train and test at the sites with differential privacy, and register the model in MLflow as challenger.

    Args:
        sites: The sites' names, such as ["north", "south"].
        epsilon: The most that the run may cost each patient. Every site charges it to its own budget.
        delta: The probability with which that bound may fail.
        strategy: fedsgd, fedavg, fedprox or otofl.
        settings: Further federation settings as YAML, such as {rounds: 50, quorum: 2}.
        recipe: A preset's name, such as default, or a recipe as YAML.
        taxonomy: A taxonomy as YAML. Leave it empty for the built-in one.
        first_model: A registered version's number to start from. Leave it empty to start afresh.
        start_over: Begin a new run, at a new cost, even if an unfinished one has the same settings.
        admin_kit: Where the admin kit is. On a cluster, leave it as it is.
        new_cohorts_only: Use only cohorts that no training run has used, so first_model's ε does not add.
        requester: Your name or team. Each site's administrator sees it, and its ledger records it.
        purpose: Why the run is needed. Each site's administrator sees it, and its ledger records it.

    Returns:
        The number of the registered version.
    """
    planning = federate_plan(
        sites=sites,
        epsilon=epsilon,
        delta=delta,
        strategy=strategy,
        settings=settings,
        recipe=recipe,
        taxonomy=taxonomy,
        first_model=first_model,
        start_over=start_over,
        new_cohorts_only=new_cohorts_only,
        requester=requester,
        purpose=purpose,
    )
    rounds = federate_rounds(
        plan=configure_pod(planning).outputs["plan"], admin_kit=admin_kit, first_model=first_model
    )
    configure_pod(rounds, retries=5)  # A retry resumes from the last round, and spends no privacy budget.
    kubernetes.use_secret_as_volume(rounds, ADMIN_KIT_SECRET, ADMIN_KIT_DIRECTORY)
    model = configure_pod(federate_evaluate(run_id=rounds.output)).outputs["model"]
    return configure_pod(register(model=model, run_id=rounds.output)).output
