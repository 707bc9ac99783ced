"""Kustomize patches that make an existing Prometheus and Grafana find otoflow's monitoring objects."""

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import StringConstraints

from otoflow.errors import OtoflowError

DEFAULT_PROMETHEUS_LABELS = {"release": "kube-prometheus-stack"}
"""The kube-prometheus-stack chart selects objects whose `release` label is its Helm release's name."""

_LABEL_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
LabelKey = Annotated[str, StringConstraints(pattern=rf"^([a-z0-9][-a-z0-9.]{{0,252}}/)?{_LABEL_NAME}$")]
LabelValue = Annotated[str, StringConstraints(pattern=rf"^({_LABEL_NAME})?$")]
NamespaceName = Annotated[str, StringConstraints(pattern=r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$")]


def parse_labels(assignments: Iterable[str]) -> dict[str, str]:
    """Return the labels that `assignments` give as KEY=VALUE."""
    labels = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise OtoflowError(f'the label "{assignment}" must be KEY=VALUE, such as release=prometheus')
        labels[key] = value
    return labels


def build_monitoring_patches(
    prometheus_labels: Mapping[str, str], grafana_namespace: str | None
) -> list[dict[str, Any]]:
    """Return patches that label the PodMonitor and rules, and move Grafana's ConfigMaps to its namespace."""
    patches = [_build_patch({"group": "monitoring.coreos.com"}, "/metadata/labels", dict(prometheus_labels))]
    if grafana_namespace:  # A pod can mount only the ConfigMaps of its own namespace.
        target = {"kind": "ConfigMap", "name": "otoflow-(dashboards|grafana-provisioning)"}
        patches.append(_build_patch(target, "/metadata/namespace", grafana_namespace))
    return patches


def _build_patch(target: dict[str, str], path: str, value: object) -> dict[str, Any]:
    return {"target": target, "patch": json.dumps([{"op": "add", "path": path, "value": value}])}
