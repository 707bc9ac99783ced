"""Checks that Argo retries a task after a crash, an eviction or a preemption.

Argo merges `templateDefaults` into every template, and a template's own fields win. KFP sets a task's retry
limit but not its policy, so the default policy applies. The default limit applies to the enclosing DAGs,
whose retries would multiply the task's, and no limit means unlimited retries. So the default limit must be 0.
"""

import json
import shlex
from collections.abc import Iterator

from otoflow.cluster.checks.reader import ClusterReader, Manifest
from otoflow.cluster.checks.result import CheckResult
from otoflow.serialization import load_yaml

CONFIG_MAP_NAME = "workflow-controller-configmap"
RETRY_STRATEGY = {"limit": "0", "retryPolicy": "Always"}
_UNRETRIED_FAILURES = {
    "OnFailure": "a preempted or deleted pod",
    "OnError": "a crashed or evicted pod",
    "OnTransientError": "a crashed, evicted or preempted pod",
}


def check_retry_policy(cluster: ClusterReader) -> Iterator[CheckResult]:
    config_maps = cluster.find_config_maps(CONFIG_MAP_NAME)
    # Another installation of Argo may exist beside the one in Kubeflow's namespace.
    api_servers = cluster.list_objects("apps/v1", "deployments", "metadata.name=ml-pipeline")
    namespaces = {deployment["metadata"]["namespace"] for deployment in api_servers}
    config_maps = [item for item in config_maps if item["metadata"]["namespace"] in namespaces] or config_maps
    if not config_maps:
        yield CheckResult(
            "error",
            f"no ConfigMap is named {CONFIG_MAP_NAME}",
            "Install Kubeflow Pipelines, which includes Argo.",
        )
    for config_map in config_maps:
        yield _check_config_map(config_map["metadata"]["namespace"], config_map.get("data", {}))


def _check_config_map(namespace: str, data: dict[str, str]) -> CheckResult:
    # Argo reads either one key per setting, or all settings from the key "config".
    key = "config" if "config" in data else "workflowDefaults"
    document = load_yaml(data.get(key, ""), f"the key {key} of {namespace}/{CONFIG_MAP_NAME}") or {}
    defaults = _get_or_create_mapping(document, "workflowDefaults") if key == "config" else document
    template_defaults = _get_or_create_mapping(_get_or_create_mapping(defaults, "spec"), "templateDefaults")
    strategy = _get_or_create_mapping(template_defaults, "retryStrategy")

    # The fix changes only the retry strategy.
    template_defaults["retryStrategy"] = RETRY_STRATEGY
    patch = json.dumps({"data": {key: json.dumps(document, default=str)}})
    fix = f"kubectl -n {namespace} patch configmap {CONFIG_MAP_NAME} --type merge -p {shlex.quote(patch)}"

    expression = strategy.get("expression")
    policy = strategy.get("retryPolicy") or ("Always" if expression else "OnFailure")
    if policy != "Always":
        failures = _UNRETRIED_FAILURES.get(policy, "any pod")
        return CheckResult("error", f"the policy {policy} does not retry {failures}", fix)
    if strategy.get("limit") is None:
        return CheckResult("error", "there is no default limit, so a failed run is retried indefinitely", fix)
    if str(strategy["limit"]) != "0":
        detail = (
            f"the default limit {strategy['limit']} also retries each DAG, which multiplies tasks' retries"
        )
        return CheckResult("warning", detail, fix)
    if expression:
        return CheckResult("warning", f"tasks are retried only if {expression}", fix)
    return CheckResult("ok", "Argo retries crashed, evicted and preempted tasks")


def _get_or_create_mapping(parent: Manifest, key: str) -> Manifest:
    parent[key] = parent.get(key) or {}
    return parent[key]
