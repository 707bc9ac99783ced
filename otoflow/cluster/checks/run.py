"""Runs every check against one cluster."""

from collections.abc import Iterator

from otoflow.cluster.checks import capacity, prerequisites
from otoflow.cluster.checks.image_pulls import check_pull_secrets
from otoflow.cluster.checks.prometheus import check_prometheus_selectors
from otoflow.cluster.checks.reader import ClusterReader, ForbiddenError
from otoflow.cluster.checks.result import CheckResult
from otoflow.cluster.checks.retry_policy import check_retry_policy
from otoflow.cluster.installation import InstallationOptions


def run_checks(
    cluster: ClusterReader, options: InstallationOptions, gpu_resource_name: str
) -> Iterator[tuple[str, CheckResult]]:
    """Yield each check's name with each of its results, for an installation with `options`."""
    generators = {
        "versions": prerequisites.check_versions(cluster),
        "resource definitions": prerequisites.check_resource_definitions(cluster),
        "storage class": prerequisites.check_storage_class(cluster),
        "CPU": capacity.check_cpu(cluster, options.overlay),
        "GPUs": capacity.check_gpus(cluster, gpu_resource_name),
        "pull secrets": check_pull_secrets(cluster, options),
        "retry policy": check_retry_policy(cluster),
        "Prometheus selectors": check_prometheus_selectors(cluster, options.prometheus_labels),
        "autoscaling": prerequisites.check_metrics_api(cluster),
        "recurring runs": prerequisites.check_recurring_runs(cluster),
    }
    for name, results in generators.items():
        try:
            for result in results:
                yield name, result
        except ForbiddenError as error:
            yield (
                name,
                CheckResult("error", f"not checked: {error}", "Use a kubeconfig whose user may read that."),
            )
