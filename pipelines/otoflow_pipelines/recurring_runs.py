"""Moves recurring runs to this release's pipelines and images.

A recurring run embeds its pipeline, and Kubeflow's API cannot edit it, so it is replaced with a new one.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from otoflow.errors import OtoflowError
from otoflow_pipelines.compile import PIPELINES_BY_NAME
from otoflow_pipelines.submit import KubeflowClient
from otoflow_pipelines.task_images import TaskImages


def upgrade_recurring_runs(kubeflow: KubeflowClient) -> list[str]:
    """Replace each outdated recurring run of an otoflow pipeline in the namespace.

    The name, experiment, schedule, arguments and enabled state are kept. An interrupted call can be repeated.

    Returns:
        The URL of each new recurring run.
    """
    urls = []
    with kubeflow.connect() as client:
        kubeflow.get_experiment_id(client)  # Otherwise a login page would pass for an empty list.
        recurring_runs = list(_list_recurring_runs(client, kubeflow.namespace))
        for old_run in recurring_runs:
            old_specs = _get_specs(client, old_run)
            pipeline = PIPELINES_BY_NAME.get(old_specs[0].get("pipelineInfo", {}).get("name"))
            if pipeline is None:
                continue
            with kubeflow.compile_package(pipeline) as package_path:
                new_specs = list(yaml.safe_load_all(Path(package_path).read_bytes()))
                if _get_pod_settings(old_specs) == _get_pod_settings(new_specs):
                    continue
                _check_registry_is_known(kubeflow, old_run, old_specs[0])
                # The marker identifies the replacement that an interrupted call created.
                marker = f"Replaces {old_run.recurring_run_id}."
                new_run = next((run for run in recurring_runs if marker in (run.description or "")), None)
                if new_run is None:
                    new_run = client.create_recurring_run(
                        pipeline_package_path=package_path,
                        params=_convert_arguments(old_run, new_specs[0]),
                        description=f"{old_run.description or ''} {marker}".lstrip(),
                        **_get_unchanged_options(old_run),
                    )
            client.delete_recurring_run(old_run.recurring_run_id)
            urls.append(kubeflow.get_recurring_run_url(new_run))
    return urls


def _list_recurring_runs(client: Any, namespace: str) -> Iterator[Any]:
    page_token = ""
    while True:
        page = client.list_recurring_runs(page_token, page_size=100, namespace=namespace)
        yield from page.recurring_runs or ()
        page_token = page.next_page_token
        if not page_token:
            return


def _get_specs(client: Any, recurring_run: Any) -> list[dict[str, Any]]:
    """Return the pipeline spec and platform spec of `recurring_run`, which are empty if it has no fixed ones.

    A recurring run that was created in the UI references an uploaded version, or follows the latest one.
    """
    document = recurring_run.pipeline_spec
    reference = recurring_run.pipeline_version_reference
    if reference and reference.pipeline_version_id:
        document = client.get_pipeline_version(
            reference.pipeline_id, reference.pipeline_version_id
        ).pipeline_spec
    document = document or {}
    return [document.get("pipeline_spec", document), document.get("platform_spec", {})]


def _get_pod_settings(specs: list[dict[str, Any]]) -> tuple[object, object]:
    """Return the parts of a pipeline that define its pods: images, commands, resources and pull secrets."""
    pipeline_spec, platform_spec = specs
    return pipeline_spec.get("deploymentSpec"), platform_spec


def _check_registry_is_known(
    kubeflow: KubeflowClient, recurring_run: Any, pipeline_spec: dict[str, Any]
) -> None:
    """Raise OtoflowError if a missing option would move `recurring_run` from a registry to local images."""
    for executor in pipeline_spec["deploymentSpec"]["executors"].values():
        image = executor["container"]["image"]
        if kubeflow.task_images.has_default_name and not TaskImages(image).has_default_name:
            raise OtoflowError(
                f'the recurring run "{recurring_run.display_name}" uses {image}, and no registry is known '
                "for this release's images; set OTOFLOW_CLUSTER, or give --images"
            )


def _convert_arguments(recurring_run: Any, pipeline_spec: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `recurring_run` in the types of the parameters of `pipeline_spec`."""
    parameters = pipeline_spec["root"]["inputDefinitions"]["parameters"]
    arguments = dict(getattr(recurring_run.runtime_config, "parameters", None) or {})
    for name, value in arguments.items():
        if name not in parameters:
            raise OtoflowError(
                f'the recurring run "{recurring_run.display_name}" sets the parameter {name}, which this '
                "release lacks; delete it in Kubeflow's UI, and submit it again"
            )
        if parameters[name]["parameterType"] == "STRING" and isinstance(value, int | float):
            arguments[name] = f"{value:g}"  # accelerator_count was an integer up to release 0.2.0.
    return arguments


def _get_unchanged_options(recurring_run: Any) -> dict[str, Any]:
    """Return the arguments of `create_recurring_run` that reproduce the settings of `recurring_run`."""
    schedule = recurring_run.trigger.cron_schedule or recurring_run.trigger.periodic_schedule
    start_time = schedule.start_time
    if start_time and start_time < datetime.now(UTC):  # Kubeflow would repeat the runs since then.
        start_time = None
    return {
        "job_name": recurring_run.display_name,
        "experiment_id": recurring_run.experiment_id,
        "cron_expression": getattr(schedule, "cron", None),
        "interval_second": getattr(schedule, "interval_second", None),
        "start_time": start_time,
        "end_time": schedule.end_time,
        "max_concurrency": recurring_run.max_concurrency,
        "no_catchup": recurring_run.no_catchup,
        "enabled": recurring_run.status != "DISABLED",
        "service_account": recurring_run.service_account,
        "pipeline_root": getattr(recurring_run.runtime_config, "pipeline_root", None),
    }
