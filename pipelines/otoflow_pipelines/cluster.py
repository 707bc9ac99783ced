"""The pod settings of a task. A local run ignores all of them."""

from typing import Any

from kfp import dsl, kubernetes

from otoflow.cluster.task_resources import TASK_CPU_LIMIT, TASK_CPU_REQUEST

SETTINGS_RESOURCE_NAME = "otoflow-pipeline"
"""The name of both the ConfigMap and the Secret, in the Profile's namespace."""
_CONFIG_MAP_VARIABLES = ("OTOFLOW_STORE", "AWS_ENDPOINT_URL", "MLFLOW_TRACKING_URI")
_SECRET_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "MLFLOW_TRACKING_USERNAME",
    "MLFLOW_TRACKING_PASSWORD",
)
_RETRY_DEADLINE = "52w"
"""Argo kills a retried pod this long after the first attempt started. KFP has no value for "never"."""


def configure_pod(task: dsl.PipelineTask, memory: str = "2Gi", retries: int = 2) -> dsl.PipelineTask:
    """Set the environment, resources and retries of `task`, and return it.

    Kubeflow's cache is disabled. It is keyed on a task's arguments, so it would miss new images
    under the same address, or a new champion. The artifact store caches by content instead.
    """
    kubernetes.use_config_map_as_env(
        task, SETTINGS_RESOURCE_NAME, {name: name for name in _CONFIG_MAP_VARIABLES}
    )
    kubernetes.use_secret_as_env(task, SETTINGS_RESOURCE_NAME, {name: name for name in _SECRET_VARIABLES})
    task.set_cpu_request(TASK_CPU_REQUEST).set_cpu_limit(TASK_CPU_LIMIT).set_memory_request(memory)
    task.set_caching_options(False)
    # No `policy`: the backends up to 2.17 reject that field, so it is set in Argo's configuration.
    return task.set_retry(retries, backoff_duration="30s", backoff_max_duration=_RETRY_DEADLINE)


def request_accelerators(
    task: dsl.PipelineTask, count: Any, resource_name: Any, node_selector: Any = None, tolerations: Any = None
) -> dsl.PipelineTask:
    """Reserve accelerators for `task`, and return it. Every argument is a pipeline parameter or task output.

    Args:
        task: The task, which must not yet be part of a compiled pipeline.
        count: The number of accelerators, as a string. "0" reserves none.
        resource_name: Their Kubernetes resource name, as a string.
        node_selector: The labels of the nodes that may run the task, as a dictionary.
        tolerations: The task's tolerations, as a list.

    Raises:
        TypeError: `count` or `resource_name` is not a string. KFP's driver would read it as "", and
            reserve nothing.
    """
    for parameter in (count, resource_name):
        if parameter.channel_type != "String":
            raise TypeError(f"the parameter {parameter.name} is {parameter.channel_type}; declare it as str")
    task.set_accelerator_type(resource_name).set_accelerator_limit(count)
    if node_selector is not None:
        kubernetes.add_node_selector_json(task, node_selector)
    if tolerations is not None:
        kubernetes.add_toleration_json(task, tolerations)
    return task
