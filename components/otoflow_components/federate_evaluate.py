from kfp import dsl

from otoflow_components.definition import component


@component
def federate_evaluate(
    run_id: str, model: dsl.Output[dsl.Model], metrics: dsl.Output[dsl.Metrics], report: dsl.Output[dsl.HTML]
) -> None:
    """Make the model and its report from what the sites released, at no further cost in privacy.

    Args:
        run_id: A run whose rounds are over.
        model: The finished model, with its evidence and card.
        metrics: The headline figures, which include the noise.
        report: The evaluation report.
    """
    from pathlib import Path

    from otoflow import progress
    from otoflow.federation.server.model_export import write_version
    from otoflow.storage.store import open_store
    from otoflow_components.task import log_task, publish_results

    with log_task(), progress.report_step("Building the model and its report"):
        publish_results(write_version(open_store(), run_id, Path(model.path)), metrics, report)
