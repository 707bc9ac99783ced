"""Checks that the platform's pods and a training task can be scheduled."""

from collections.abc import Iterable, Iterator
from decimal import Decimal

from kubernetes.utils import parse_quantity

from otoflow.cluster.checks.reader import ClusterReader, Manifest
from otoflow.cluster.checks.result import CheckResult
from otoflow.cluster.installation import PLATFORM_NAMESPACE, SERVING_NAMESPACE
from otoflow.cluster.task_resources import TASK_CPU_REQUEST, TRAINING_MEMORY_REQUEST

PLATFORM_CPU_REQUESTS = {"small": Decimal("0.75"), "production": Decimal(4)}
"""An upper bound of each overlay's CPU requests, with its minimum number of predictors."""


def check_cpu(cluster: ClusterReader, overlay: str) -> Iterator[CheckResult]:
    nodes = [node for node in _list_schedulable_nodes(cluster) if not _list_blocking_taints(node)]
    if not nodes:
        yield CheckResult(
            "error",
            "no node is ready, uncordoned and free of taints",
            "Add a node, or use `kubectl uncordon` or `kubectl taint` on one.",
        )
        return

    task_cpu = parse_quantity(TASK_CPU_REQUEST)
    platform_pods = [
        pod
        for pod in cluster.active_pods
        if pod["metadata"]["namespace"] in (PLATFORM_NAMESPACE, SERVING_NAMESPACE)
        and pod["spec"].get("nodeName")
    ]
    unscheduled_cpu = max(PLATFORM_CPU_REQUESTS[overlay] - _sum_requests(platform_pods, "cpu"), Decimal(0))
    required_cpu = unscheduled_cpu + task_cpu
    free_cpu = sum(_get_free_quantity(cluster, node, "cpu") for node in nodes)
    detail = (
        f"{free_cpu:.2f} cores are unreserved, and the {overlay} overlay and one task need {required_cpu:.2f}"
    )
    if free_cpu < required_cpu:
        alternative = "" if overlay == "small" else ", or run `otoflow cluster init --overlay small`"
        yield CheckResult("error", detail, f"Add {required_cpu - free_cpu:.2f} cores{alternative}.")
    else:
        yield CheckResult("ok", detail)

    if not any(_fits_training_task(cluster, node) for node in nodes):
        yield CheckResult(
            "error",
            f"no node has {TASK_CPU_REQUEST} CPU and {TRAINING_MEMORY_REQUEST} of memory unreserved, "
            "so training stays Pending",
            "Add a larger node, or remove other workloads.",
        )


def check_gpus(cluster: ClusterReader, resource_name: str) -> Iterator[CheckResult]:
    gpu_nodes = [node for node in _list_schedulable_nodes(cluster) if _get_allocatable(node, resource_name)]
    if not gpu_nodes:
        yield CheckResult(
            "warning",
            f"no ready node offers {resource_name}, so only the CPU pipelines can run",
            "Add a GPU node with its device plugin (for NVIDIA, the GPU Operator), or give --gpu-type.",
        )
        return

    # The pipelines tolerate the taint that is named after the resource.
    taints_by_node = [(node, _list_blocking_taints(node) - {resource_name}) for node in gpu_nodes]
    usable_nodes = [node for node, taints in taints_by_node if not taints]
    if not usable_nodes:
        taint_keys = sorted({key for _, taints in taints_by_node for key in taints})
        yield CheckResult(
            "warning",
            f"every node with {resource_name} has taints that tasks do not tolerate: {', '.join(taint_keys)}",
            "Add it to the run's parameter tolerations, or remove it with `kubectl taint`.",
        )
        return

    total_count = sum(_get_allocatable(node, resource_name) for node in usable_nodes)
    free_count = sum(
        _get_free_quantity(cluster, node, resource_name)
        for node in usable_nodes
        if _fits_training_task(cluster, node)
    )
    detail = f"{free_count} of {total_count} {resource_name} can be scheduled now"
    if free_count:
        yield CheckResult("ok", detail)
    else:
        yield CheckResult("warning", detail, "Free a GPU, and the CPU and memory of its node, or add a node.")


def _list_schedulable_nodes(cluster: ClusterReader) -> list[Manifest]:
    return [node for node in cluster.nodes if _is_ready(node) and not node["spec"].get("unschedulable")]


def _is_ready(node: Manifest) -> bool:
    conditions = node["status"].get("conditions", [])
    return any((condition["type"], condition["status"]) == ("Ready", "True") for condition in conditions)


def _list_blocking_taints(node: Manifest) -> set[str]:
    return {taint["key"] for taint in node["spec"].get("taints", []) if taint["effect"] != "PreferNoSchedule"}


def _fits_training_task(cluster: ClusterReader, node: Manifest) -> bool:
    requests = {"cpu": TASK_CPU_REQUEST, "memory": TRAINING_MEMORY_REQUEST}
    return all(
        _get_free_quantity(cluster, node, resource_name) >= parse_quantity(request)
        for resource_name, request in requests.items()
    )


def _get_allocatable(node: Manifest, resource_name: str) -> Decimal:
    return parse_quantity(node["status"].get("allocatable", {}).get(resource_name, 0))


def _get_free_quantity(cluster: ClusterReader, node: Manifest, resource_name: str) -> Decimal:
    pods = [pod for pod in cluster.active_pods if pod["spec"].get("nodeName") == node["metadata"]["name"]]
    return max(_get_allocatable(node, resource_name) - _sum_requests(pods, resource_name), Decimal(0))


def _sum_requests(pods: Iterable[Manifest], resource_name: str) -> Decimal:
    return sum((compute_pod_request(pod["spec"], resource_name) for pod in pods), Decimal(0))


def compute_pod_request(pod_spec: Manifest, resource_name: str) -> Decimal:
    """Return what the scheduler reserves for a pod: the peak request of its simultaneous containers."""

    def get_request(container: Manifest) -> Decimal:
        return parse_quantity(container.get("resources", {}).get("requests", {}).get(resource_name, 0))

    sidecar_request = peak_init_request = Decimal(0)
    for container in pod_spec.get("initContainers", []):
        peak_init_request = max(peak_init_request, sidecar_request + get_request(container))
        if container.get("restartPolicy") == "Always":
            sidecar_request += get_request(container)
    return max(peak_init_request, sidecar_request + sum(map(get_request, pod_spec["containers"])))
