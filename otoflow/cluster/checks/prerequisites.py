"""Checks of the software that the platform depends on."""

import json
import re
from collections.abc import Iterator
from importlib.metadata import version

from otoflow.cluster.checks.reader import ClusterReader
from otoflow.cluster.checks.result import CheckResult
from otoflow.cluster.installation import PIPELINES_NAMESPACE

REQUIRED_KINDS = {
    "Kubeflow's Profile controller": {"kubeflow.org/v1": ["Profile"]},
    "Kubeflow Pipelines": {
        "argoproj.io/v1alpha1": ["Workflow"],
        "kubeflow.org/v1beta1": ["ScheduledWorkflow"],
    },
    "KServe": {
        "serving.kserve.io/v1beta1": ["InferenceService"],
        "serving.kserve.io/v1alpha1": ["ServingRuntime"],
    },
    "the Prometheus operator": {"monitoring.coreos.com/v1": ["PodMonitor", "PrometheusRule"]},
}
"""The custom resources that the platform uses, by the project that defines them and by API version."""

_MINIMUM_KUBERNETES_VERSION = (1, 30)
_CONTROLLERS = (
    # The project, its Deployment, the Deployment's container, and the oldest and newest supported versions.
    ("Kubeflow Pipelines", "ml-pipeline", "ml-pipeline-api-server", (2, 15), (2, 17)),
    ("KServe", "kserve-controller-manager", "manager", (0, 16), (0, 20)),
)
_DEFAULT_CLASS_ANNOTATION = "storageclass.kubernetes.io/is-default-class"


def check_resource_definitions(cluster: ClusterReader) -> Iterator[CheckResult]:
    for project, kinds_by_version in REQUIRED_KINDS.items():
        missing_kinds = [
            f"{kind} ({api_version})"
            for api_version, kinds in kinds_by_version.items()
            for kind in sorted(set(kinds) - cluster.list_kinds(api_version))
        ]
        if missing_kinds:
            yield CheckResult("error", f"missing: {', '.join(missing_kinds)}", f"Install {project}.")
        else:
            yield CheckResult("ok", f"those of {project} exist")


def check_versions(cluster: ClusterReader) -> Iterator[CheckResult]:
    detail = f"Kubernetes {cluster.server_version}"
    if (_parse_version(cluster.server_version) or (0, 0)) < _MINIMUM_KUBERNETES_VERSION:
        yield CheckResult(
            "error", detail, f"Upgrade to {_format_version(_MINIMUM_KUBERNETES_VERSION)} or later."
        )
    else:
        yield CheckResult("ok", detail)

    for project, deployment_name, container_name, oldest, newest in _CONTROLLERS:
        fix = f"Install {project} {_format_version(oldest)} to {_format_version(newest)}."
        deployments = cluster.list_objects("apps/v1", "deployments", f"metadata.name={deployment_name}")
        if not deployments:
            yield CheckResult("error", f"{project}: no Deployment is named {deployment_name}", fix)
        for deployment in deployments:
            containers = deployment["spec"]["template"]["spec"]["containers"]
            images = {container["name"]: container["image"] for container in containers}
            image = images.get(container_name, containers[0]["image"])
            tag = image.partition("@")[0].rpartition("/")[2].partition(":")[2]
            installed_version = _parse_version(tag)
            if installed_version is None:
                yield CheckResult("warning", f"{project}: the image {image} names no version", fix)
            elif installed_version < oldest:
                yield CheckResult("error", f"{project} {tag} is too old", fix)
            elif installed_version > newest:
                yield CheckResult("warning", f"{project} {tag} is newer than this release supports", fix)
            else:
                yield CheckResult("ok", f"{project} {tag}")


def check_storage_class(cluster: ClusterReader) -> Iterator[CheckResult]:
    classes = [item["metadata"] for item in cluster.list_objects("storage.k8s.io/v1", "storageclasses")]
    default_names = [
        metadata["name"]
        for metadata in classes
        if metadata.get("annotations", {}).get(_DEFAULT_CLASS_ANNOTATION) == "true"
    ]
    if default_names:
        yield CheckResult("ok", f"the default is {', '.join(default_names)}")
    elif classes:
        names = [metadata["name"] for metadata in classes]
        yield CheckResult(
            "error",
            f"none of {', '.join(names)} is the default, so volume claims stay Pending",
            f"kubectl annotate --overwrite storageclass {names[0]} {_DEFAULT_CLASS_ANNOTATION}=true",
        )
    else:
        yield CheckResult(
            "error",
            "there is none, so volume claims stay Pending",
            "Install a volume provisioner, and make its StorageClass the default.",
        )


def check_metrics_api(cluster: ClusterReader) -> Iterator[CheckResult]:
    if cluster.list_kinds("metrics.k8s.io/v1beta1"):
        yield CheckResult("ok", "metrics.k8s.io is served")
    else:
        yield CheckResult(
            "warning", "metrics.k8s.io is not served, so predictors do not scale", "Install metrics-server."
        )


def check_recurring_runs(cluster: ClusterReader) -> Iterator[CheckResult]:
    release = version("otoflow")
    selector = f"metadata.namespace={PIPELINES_NAMESPACE}"
    tags: set[str] = set()
    for schedule in cluster.list_objects("kubeflow.org/v1beta1", "scheduledworkflows", selector):
        # The compiled workflow is a JSON string, in which each container is a JSON string again.
        tags.update(re.findall(r"/components:(\d+(?:\.\w+)+)", json.dumps(schedule["spec"])))
    outdated_tags = sorted(tags - {release})
    if outdated_tags:
        yield CheckResult(
            "warning",
            f"some use the images of {', '.join(outdated_tags)}, and this release is {release}",
            "otoflow submit --upgrade-schedules",
        )
    else:
        yield CheckResult("ok", "none embeds another release's images")


def _parse_version(text: str) -> tuple[int, int] | None:
    """Return the major and minor version in a tag such as "v0.16.0", or None if it has none."""
    match = re.match(r"v?(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None


def _format_version(major_and_minor: tuple[int, int]) -> str:
    return "{}.{}".format(*major_and_minor)
