"""The monitoring objects, against the defaults of prometheus-community/helm-charts."""

import pytest

from otoflow.cluster.monitoring_patches import parse_labels
from otoflow.errors import OtoflowError
from otoflow_cli.commands.cluster import create_operator_token


def list_prometheus_labels(objects):
    return [
        manifest["metadata"].get("labels")
        for manifest in objects
        if manifest["kind"] in ("PodMonitor", "PrometheusRule")
    ]


def get_grafana_metadata(objects):
    names = ("otoflow-dashboards", "otoflow-grafana-provisioning")
    metadata_by_name = {manifest["metadata"]["name"]: manifest["metadata"] for manifest in objects}
    return [metadata_by_name[name] for name in names]


def test_a_default_kube_prometheus_stack_selects_every_object(cluster_objects):
    """In charts/kube-prometheus-stack, templates/prometheus/prometheus.yaml selects `release: RELEASE_NAME`
    in every namespace, and values.yaml has Grafana's sidecar read `grafana_dashboard: "1"` in all of them.
    """
    assert list_prometheus_labels(cluster_objects) == [{"release": "kube-prometheus-stack"}] * 3
    assert get_grafana_metadata(cluster_objects)[0]["labels"] == {"grafana_dashboard": "1"}


def test_other_labels_and_grafanas_namespace_are_applied_and_kept(installation, build_kustomization):
    labels = parse_labels(["example.org/team=1", "release=true"])
    installation.write(create_operator_token, prometheus_labels=labels, grafana_namespace="monitoring")
    installation.write(create_operator_token)
    objects = build_kustomization(installation.directory)
    assert list_prometheus_labels(objects) == [{"example.org/team": "1", "release": "true"}] * 3
    assert [metadata["namespace"] for metadata in get_grafana_metadata(objects)] == ["monitoring"] * 2


@pytest.mark.parametrize("assignment", ["release", "=x", "release=a b", "a/b/c=x"])
def test_an_invalid_label_is_refused(installation, assignment):
    with pytest.raises(OtoflowError, match="label"):
        installation.write(create_operator_token, prometheus_labels=parse_labels([assignment]))
