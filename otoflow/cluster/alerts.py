"""PrometheusRule objects for the Prometheus operator. Running this module regenerates the committed one."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from otoflow.cluster.kustomize import MANIFESTS_DIRECTORY, write_yaml
from otoflow.serialization import load_yaml

COMMITTED_RULE_PATH = MANIFESTS_DIRECTORY / "monitoring/prometheus-rule.yaml"


def _build_prometheus_rule(name: str, groups: list[Any]) -> dict[str, Any]:
    return {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        "metadata": {"name": name, "namespace": "otoflow-serving"},
        "spec": {"groups": groups},
    }


def build_alert_rules() -> dict[str, Any]:
    """Return one PrometheusRule with the groups of every file in `manifests/monitoring/rules`."""
    groups = []
    for path in sorted(MANIFESTS_DIRECTORY.glob("monitoring/rules/*.yaml")):
        groups += load_yaml(path.read_bytes(), str(path))["groups"]
    return _build_prometheus_rule("otoflow", groups)


def build_expiry_rules(expiries: Mapping[str, datetime]) -> dict[str, Any]:
    """Return a PrometheusRule that records each certificate's expiry time as a constant.

    It needs no exporter, so it also covers sites in other clusters.
    """
    rules = [
        {
            "record": "otoflow_certificate_expiry_timestamp_seconds",
            "expr": f"vector({expiry.timestamp():.0f})",
            "labels": {"member": member},
        }
        for member, expiry in expiries.items()
    ]
    return _build_prometheus_rule(
        "otoflow-certificates", [{"name": "otoflow-certificate-dates", "rules": rules}]
    )


if __name__ == "__main__":
    write_yaml(
        COMMITTED_RULE_PATH, "Written from rules/ by `python -m otoflow.cluster.alerts`.", build_alert_rules()
    )
