"""Checks that nodes can pull the installation's container images."""

from collections.abc import Iterator

from otoflow.cluster.bundles import get_site_namespace
from otoflow.cluster.checks.reader import ClusterReader
from otoflow.cluster.checks.result import CheckResult
from otoflow.cluster.installation import (
    PIPELINES_NAMESPACE,
    PLATFORM_NAMESPACE,
    SERVING_NAMESPACE,
    InstallationOptions,
)

_NAMESPACES = (PLATFORM_NAMESPACE, SERVING_NAMESPACE, PIPELINES_NAMESPACE)
_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull"}
_PULL_SECRET_TYPES = {"kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg"}


def check_pull_secrets(cluster: ClusterReader, options: InstallationOptions) -> Iterator[CheckResult]:
    if options.pull_secret:
        for namespace in _NAMESPACES:
            yield _check_secret(cluster, namespace, options.pull_secret)
    elif options.images == InstallationOptions().images:
        yield CheckResult(
            "warning",
            "no registry is set, so the images must already be on every node",
            "Push them, and run `otoflow cluster init --images REGISTRY/PATH`.",
        )
    else:
        yield CheckResult("ok", f"none is set, so {options.images} must accept the nodes' own credentials")

    failed_images = {
        status["image"]
        for pod in cluster.active_pods
        if pod["metadata"]["namespace"] in _NAMESPACES
        or pod["metadata"]["namespace"].startswith(get_site_namespace(""))
        for field in ("initContainerStatuses", "containerStatuses")
        for status in pod["status"].get(field, [])
        if status["state"].get("waiting", {}).get("reason") in _PULL_FAILURES
    }
    if failed_images:
        yield CheckResult(
            "error",
            f"pods cannot pull {', '.join(sorted(failed_images))}",
            "Push those images, and run `otoflow cluster init --images REGISTRY/PATH --pull-secret NAME`. "
            "A site also needs `otoflow site renew SITE`, and that Secret in its namespace.",
        )


def _check_secret(cluster: ClusterReader, namespace: str, name: str) -> CheckResult:
    secret = cluster.get_secret(namespace, name)
    if secret.get("type") in _PULL_SECRET_TYPES:
        return CheckResult("ok", f"{namespace}/{name} exists")
    command = (
        f"kubectl -n {namespace} create secret docker-registry {name} "
        '--from-file=.dockerconfigjson="$HOME/.docker/config.json"'
    )
    if secret:
        detail = f"{namespace}/{name} has the type {secret['type']}, which the kubelet ignores"
        return CheckResult("error", detail, f"kubectl -n {namespace} delete secret {name} && {command}")
    if not cluster.get_namespace(namespace):
        detail = f"{namespace}/{name} must be created once the installation is applied"
        return CheckResult("warning", detail, command)
    return CheckResult("error", f"{namespace}/{name} does not exist", command)
