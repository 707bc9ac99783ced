"""What Kubeflow's backend requires of the compiled YAML. Each test cites its upstream source."""

import json
import re
from pathlib import Path

import pytest
import yaml
from kfp import dsl
from kubernetes.utils import parse_quantity

from otoflow.cluster.task_resources import TASK_CPU_REQUEST, TRAINING_MEMORY_REQUEST
from otoflow_pipelines.cluster import request_accelerators

PIPELINE_PATHS = sorted((Path(__file__).parents[2] / "pipelines").glob("*.yaml"))
PLACEHOLDER_PATTERN = re.compile(r"\{\{\$\.inputs\.parameters\['(.+?)'\]\}\}")


@pytest.fixture(scope="module", params=PIPELINE_PATHS, ids=lambda path: path.stem)
def spec(request):
    return next(yaml.load_all(request.param.read_bytes(), yaml.CSafeLoader))


def list_container_tasks(spec):
    """Return (DAG component, task, container) for each task that runs a container, also inside loops."""
    tasks = []
    for dag in (spec["root"], *spec["components"].values()):
        for task in dag.get("dag", {}).get("tasks", {}).values():
            executor_name = spec["components"][task["componentRef"]["name"]].get("executorLabel")
            if executor_name:
                tasks.append((dag, task, spec["deploymentSpec"]["executors"][executor_name]["container"]))
    assert tasks
    return tasks


def get_input_type(spec, dag, task, input_name):
    source = task["inputs"]["parameters"][input_name]
    if "componentInputParameter" in source:
        return dag["inputDefinitions"]["parameters"][source["componentInputParameter"]]["parameterType"]
    output = source["taskOutputParameter"]
    producer = spec["components"][dag["dag"]["tasks"][output["producerTask"]]["componentRef"]["name"]]
    return producer["outputDefinitions"]["parameters"][output["outputParameterKey"]]["parameterType"]


def test_every_resource_placeholder_names_a_string_input_of_its_task(spec):
    """kubeflow/pipelines, backend/src/v2/driver/resolve.go: `resolvePodSpecInputRuntimeParameter` looks the
    name up in the task's inputs and returns `GetStringValue()`, which is "" for a number. `initPodSpecPatch`
    in driver.go then sets no limit.
    """
    input_types = [
        get_input_type(spec, dag, task, input_name)
        for dag, task, container in list_container_tasks(spec)
        for input_name in PLACEHOLDER_PATTERN.findall(
            json.dumps([container["resources"], container["image"]])
        )
    ]
    assert set(input_types) <= {"STRING"}
    assert input_types or not spec["pipelineInfo"]["name"].endswith("-gpu")


@pytest.mark.parametrize("name", ["central", "central-gpu"])
def test_node_selectors_and_tolerations_name_inputs_of_the_enclosing_dag(name):
    """kubeflow/pipelines, backend/src/v2/driver/k8s.go: `extendPodSpecPatch` resolves both as JSON
    parameters, from the inputs of the task's DAG. A selector must be an object.
    """
    path = PIPELINE_PATHS[0].with_stem(name)
    spec, platform = yaml.load_all(path.read_bytes(), yaml.CSafeLoader)
    pods = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    input_types = {}
    for dag, task, _ in list_container_tasks(spec):
        pod = pods[spec["components"][task["componentRef"]["name"]]["executorLabel"]]
        if "nodeSelector" in pod:
            sources = (pod["nodeSelector"]["nodeSelectorJson"], pod["tolerations"][0]["tolerationJson"])
            inputs = dag["inputDefinitions"]["parameters"]
            input_types[task["taskInfo"]["name"]] = [
                inputs[source["componentInputParameter"]]["parameterType"] for source in sources
            ]
    expected_tasks = ["augment", "train"] if name == "central-gpu" else ["train"]
    assert input_types == {task_name: ["STRUCT", "LIST"] for task_name in expected_tasks}


def test_an_integer_accelerator_count_is_rejected_when_the_pipeline_is_defined():
    @dsl.container_component
    def run_nothing():
        return dsl.ContainerSpec("any")

    with pytest.raises(TypeError, match="count is Integer"):

        @dsl.pipeline
        def pipeline(count: int, resource_name: str):
            request_accelerators(run_nothing(), count, resource_name)


def test_retries_outlast_any_run(spec):
    """argoproj/argo-workflows, workflow/controller/operator.go: `processNodeRetries` adds `maxDuration` to
    the first attempt's start, and makes that the retried pod's deadline. KFP's SDK defaults it to one hour.
    The deadline becomes `activeDeadlineSeconds`, which Kubernetes limits to 32 bits.
    """
    for _, task, _ in list_container_tasks(spec):
        assert task["retryPolicy"]["maxRetryCount"] >= 2
        assert 180 * 86400 < int(task["retryPolicy"]["backoffMaxDuration"].removesuffix("s")) < 2**31


def test_the_retry_policy_has_only_fields_that_the_backend_knows(spec):
    """kubeflow/pipelines, api/v2alpha1/pipeline_spec.proto: `RetryPolicy.policy` is newer than the backends
    that otoflow supports, and they reject unknown fields.
    """
    for _, task, _ in list_container_tasks(spec):
        assert set(task["retryPolicy"]) == {
            "maxRetryCount",
            "backoffDuration",
            "backoffFactor",
            "backoffMaxDuration",
        }


def test_requests_are_within_what_cluster_check_assumes_and_cpu_is_limited(spec):
    """kubeflow/pipelines, backend/src/v2/driver/driver.go: `getPodResource` prefers the `resource*` fields.
    Without a CPU limit, a task's cgroup has no quota, and its thread pools count the node's cores.
    """
    for _, _, container in list_container_tasks(spec):
        resources = container["resources"]
        assert parse_quantity(resources["resourceCpuRequest"]) <= parse_quantity(TASK_CPU_REQUEST)
        assert parse_quantity(resources["resourceMemoryRequest"]) <= parse_quantity(TRAINING_MEMORY_REQUEST)
        assert parse_quantity(resources["resourceCpuLimit"]) >= 2
