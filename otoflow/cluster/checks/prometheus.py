"""Checks that a Prometheus of the Prometheus operator selects the platform's PodMonitor and rules."""

import shlex
from collections.abc import Iterator, Mapping

from otoflow.cluster.checks.reader import ClusterReader, Manifest
from otoflow.cluster.checks.result import CheckResult
from otoflow.cluster.installation import SERVING_NAMESPACE

_API_VERSION = "monitoring.coreos.com/v1"
_SELECTED_RESOURCES = (
    # The kind, its plural, and the prefix of its two selectors in a Prometheus object.
    ("PodMonitor", "podmonitors", "podMonitor"),
    ("PrometheusRule", "prometheusrules", "rule"),
)


def check_prometheus_selectors(
    cluster: ClusterReader, configured_labels: Mapping[str, str]
) -> Iterator[CheckResult]:
    """Yield a result for each kind. `configured_labels` are used for objects that are not applied yet."""
    servers = cluster.list_objects(_API_VERSION, "prometheuses")
    if not servers:
        yield CheckResult(
            "error", "no Prometheus object exists, so no alert can fire", "Install kube-prometheus-stack."
        )
        return
    namespace = cluster.get_namespace(SERVING_NAMESPACE)
    namespace_labels = (
        namespace["metadata"]["labels"] if namespace else {"kubernetes.io/metadata.name": SERVING_NAMESPACE}
    )
    for kind, plural, prefix in _SELECTED_RESOURCES:
        objects = cluster.list_objects(_API_VERSION, plural, f"metadata.namespace={SERVING_NAMESPACE}")
        label_sets = [item["metadata"].get("labels", {}) for item in objects] or [configured_labels]
        results = [_check_server(server, kind, prefix, label_sets, namespace_labels) for server in servers]
        yield next((result for result in results if result.status == "ok"), results[0])


def _check_server(
    server: Manifest,
    kind: str,
    prefix: str,
    label_sets: list[Mapping[str, str]],
    namespace_labels: Mapping[str, str],
) -> CheckResult:
    name = "{namespace}/{name}".format(**server["metadata"])
    namespace_field, object_field = f"{prefix}NamespaceSelector", f"{prefix}Selector"
    namespace_selector = server["spec"].get(namespace_field)
    object_selector = server["spec"].get(object_field)

    if namespace_selector is None:  # Only the server's own namespace.
        selects_namespace = server["metadata"]["namespace"] == SERVING_NAMESPACE
    else:
        selects_namespace = matches_selector(namespace_selector, namespace_labels)
    if not selects_namespace:
        return CheckResult(
            "error",
            f"the {namespace_field} of {name} excludes {SERVING_NAMESPACE}",
            f"Make spec.{namespace_field} of {name} match {SERVING_NAMESPACE}; {{}} matches every namespace.",
        )
    if object_selector is not None and all(
        matches_selector(object_selector, labels) for labels in label_sets
    ):
        return CheckResult("ok", f"{name} selects each {kind}")

    fix = f"Make spec.{object_field} of {name} match the labels of otoflow's {kind}; {{}} matches any labels."
    required_labels = _derive_matching_labels(object_selector or {})
    if required_labels and matches_selector(object_selector, required_labels):
        options = [
            f"--prometheus-label {shlex.quote(f'{key}={value}')}" for key, value in required_labels.items()
        ]
        fix = f"Run `otoflow cluster init {' '.join(options)}`, and apply the installation."
    return CheckResult("error", f"the {object_field} of {name} ignores otoflow's {kind}", fix)


def matches_selector(selector: Manifest, labels: Mapping[str, str]) -> bool:
    """Return whether `labels` satisfy a Kubernetes label selector. An empty selector matches everything."""
    if not selector.get("matchLabels", {}).items() <= labels.items():
        return False
    for requirement in selector.get("matchExpressions", []):
        key, operator = requirement["key"], requirement["operator"]
        is_match = labels.get(key) in requirement["values"] if operator in ("In", "NotIn") else key in labels
        if is_match != (operator in ("In", "Exists")):
            return False
    return True


def _derive_matching_labels(selector: Manifest) -> dict[str, str]:
    """Return labels that satisfy the positive requirements of `selector`."""
    labels = {
        requirement["key"]: (requirement.get("values") or ["true"])[0]
        for requirement in selector.get("matchExpressions", [])
        if requirement["operator"] in ("In", "Exists")
    }
    return labels | selector.get("matchLabels", {})
