"""The InferenceService, and the rollout stages of each deployment mode.

The service's status does not show which version is ready: just after a change it still describes the
old version, and its `observedGeneration` is copied from the workload. Readiness is therefore read from
the workload that runs the version.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from otoflow.errors import OtoflowError
from otoflow.serialization import load_yaml
from otoflow_serving.deployer.namespace import ClusterError, JsonObject, NamespaceClient
from otoflow_serving.deployer.storage_initializer import add_storage_initializer

API_VERSION = "serving.kserve.io/v1beta1"
RESOURCE_PLURAL = "inferenceservices"
VERSION_VARIABLE = "OTOFLOW_MODEL_VERSION"
RUNTIME_ANNOTATION = "otoflow/runtime-generation"
"""Identifies the state of the ServingRuntime from which the storage initializer was built."""


@dataclass(frozen=True)
class ModelRelease:
    """A model version, and the storage URI from which KServe downloads it."""

    version: str
    uri: str

    @property
    def version_variable(self) -> JsonObject:
        return {"name": VERSION_VARIABLE, "value": self.version}


@dataclass(frozen=True)
class RolloutStage:
    """One step of a rollout."""

    manifest: JsonObject
    """The whole InferenceService, so that applying it removes what an earlier stage added."""
    is_ready: Callable[[JsonObject], bool]
    """Takes the live InferenceService, and returns whether the stage is ready."""
    is_canary: bool = False
    """Whether the stage must then stay ready for the canary period."""


@dataclass(frozen=True)
class InferenceServiceClient:
    """Reads and updates the InferenceService that `template` describes."""

    namespace: NamespaceClient
    template: JsonObject

    @classmethod
    def from_template(cls, namespace: NamespaceClient, path: Path) -> Self:
        template = load_yaml(path.read_bytes(), str(path))
        try:
            if (
                template["apiVersion"] == API_VERSION
                and template["metadata"]["name"]
                and _get_model_spec(template)
            ):
                return cls(namespace, template)
        except KeyError, TypeError, AttributeError:
            pass
        raise OtoflowError(
            f"{path} must hold one {API_VERSION} InferenceService with a name and spec.predictor.model"
        )

    @property
    def name(self) -> str:
        return self.template["metadata"]["name"]

    def read(self) -> JsonObject:
        """Return the live InferenceService, or an empty dict if it does not exist."""
        return self.namespace.get(API_VERSION, RESOURCE_PLURAL, self.name)

    def is_current(self, service: JsonObject, release: ModelRelease) -> bool:
        """Return whether the spec of `service` has `release`, the present ServingRuntime and no canary."""
        path = ("metadata", "annotations", RUNTIME_ANNOTATION)
        return (
            specifies_release(service, release)
            and not has_canary(service)
            and _get_nested_value(service, *path) == _get_nested_value(self._build_manifest(release), *path)
        )

    def apply_stage(self, stage: RolloutStage) -> None:
        self.namespace.apply(RESOURCE_PLURAL, stage.manifest)

    def plan_stages(
        self, release: ModelRelease, served_release: ModelRelease | None = None, canary_percent: int = 0
    ) -> list[RolloutStage]:
        """Return the stages that roll out `release`.

        If `served_release` and `canary_percent` are set, a canary first takes that share of the traffic.
        """
        service = self.read()
        declared_mode = _get_nested_value(
            self.template, "metadata", "annotations", "serving.kserve.io/deploymentMode"
        )
        if (_get_nested_value(service, "status", "deploymentMode") or declared_mode) in (
            "Knative",
            "Serverless",
        ):
            return self._plan_knative_stages(
                release, canary_percent if served_release else 0, has_canary(service)
            )
        final_stage = RolloutStage(
            self._build_manifest(release), lambda live_service: self._is_rolled_out(live_service, release)
        )
        if served_release and canary_percent and specifies_release(service, served_release):
            return [*self._plan_standard_canary(release, served_release, canary_percent), final_stage]
        return [final_stage]

    def _build_manifest(self, release: ModelRelease, **fields: Any) -> JsonObject:
        model, spec = _get_model_spec(self.template), self.template["spec"]
        variables = [variable for variable in model.get("env", ()) if variable["name"] != VERSION_VARIABLE]
        model = model | {"storageUri": release.uri, "env": [*variables, release.version_variable]}
        predictor = spec["predictor"] | fields | {"model": model}
        metadata = self.template["metadata"]
        if release.uri.startswith("s3://") and "runtime" in model:  # KServe downloads any other URI.
            runtime = self._read_runtime(model["runtime"])
            predictor = add_storage_initializer(predictor, runtime)
            annotation = {RUNTIME_ANNOTATION: "{uid}/{generation}".format(**runtime["metadata"])}
            metadata = metadata | {"annotations": metadata.get("annotations", {}) | annotation}
        return self.template | {"metadata": metadata, "spec": spec | {"predictor": predictor}}

    def _read_runtime(self, name: str) -> JsonObject:
        runtime = self.namespace.get("serving.kserve.io/v1alpha1", "servingruntimes", name)
        if not runtime:
            raise ClusterError(
                f"namespace {self.namespace.name} has no ServingRuntime {name}; install KServe and apply "
                "the installation's directory"
            )
        return runtime

    def _plan_standard_canary(
        self, release: ModelRelease, served_release: ModelRelease, percent: int
    ) -> list[RolloutStage]:
        """Return Standard mode's canary stages. The first has no traffic, as KServe can route to an
        unready canary.
        """
        name = f"v{release.version}"
        release_predictor = self._build_manifest(release)["spec"]["predictor"]
        # The schema requires a container name only in a canary.
        model = {"name": "kserve-container"} | release_predictor["model"]
        predictor = {"name": name, "minReplicas": 1, "model": model}
        if "initContainers" in release_predictor:  # The inherited ones would download `served_release`.
            predictor["initContainers"] = release_predictor["initContainers"]

        def build_manifest(traffic_percent: int) -> JsonObject:
            stable = self._build_manifest(served_release)
            stable["spec"]["canary"] = [{"trafficPercent": traffic_percent, "predictor": predictor}]
            return stable

        def is_ready(live_service: JsonObject) -> bool:
            statuses = _get_nested_value(live_service, "status", "canaryStatuses") or ()
            return any(status["name"] == name and status.get("ready") for status in statuses)

        try:
            self.namespace.apply(RESOURCE_PLURAL, build_manifest(percent), dry_run=True)
        except ClusterError as error:
            if error.is_refusal:
                # KServe before 0.20, or a predictor for which it allows no canary.
                logging.getLogger(__name__).warning("Going on without a canary. %s", error)
                return []
            raise
        return [
            RolloutStage(build_manifest(0), is_ready),
            RolloutStage(build_manifest(percent), is_ready, is_canary=True),
        ]

    def _is_rolled_out(self, service: JsonObject, release: ModelRelease) -> bool:
        deployment = self.namespace.get("apps/v1", "deployments", f"{self.name}-predictor")
        status = deployment.get("status", {})
        if not _runs_release(_get_nested_value(deployment, "spec", "template", "spec"), release):
            return False
        if status.get("observedGeneration", 0) < deployment["metadata"]["generation"]:
            return False
        replica_counts = {
            status.get(field, 0) for field in ("replicas", "updatedReplicas", "availableReplicas")
        }
        return (
            len(replica_counts) == 1
            and min(replica_counts) >= deployment["spec"]["replicas"]
            and _is_predictor_ready(service)
        )

    def _plan_knative_stages(self, release: ModelRelease, percent: int, split: bool) -> list[RolloutStage]:
        """Return Knative mode's stages. With no percentage, the last ready revision gets all traffic, even
        a failed canary.
        """

        def create_readiness_check(field: str) -> Callable[[JsonObject], bool]:
            def is_ready(live_service: JsonObject) -> bool:
                status = _get_nested_value(live_service, "status", "components", "predictor") or {}
                name = status.get("latestCreatedRevision")
                if not name or status.get(field) != name:
                    return False
                revision = self.namespace.get("serving.knative.dev/v1", "revisions", name)
                return _runs_release(revision.get("spec"), release) and _is_predictor_ready(live_service)

            return is_ready

        final_stage = RolloutStage(
            self._build_manifest(release), create_readiness_check("latestRolledoutRevision")
        )
        if not (percent or split):
            return [final_stage]
        manifest = self._build_manifest(release, canaryTrafficPercent=percent)
        return [
            RolloutStage(manifest, create_readiness_check("latestReadyRevision"), is_canary=percent > 0),
            final_stage,
        ]


def specifies_release(service: JsonObject, release: ModelRelease) -> bool:
    """Return whether the spec of `service` names `release`."""
    model = _get_model_spec(service)
    return model.get("storageUri") == release.uri and release.version_variable in model.get("env", ())


def has_canary(service: JsonObject) -> bool:
    percent = _get_nested_value(service, "spec", "predictor", "canaryTrafficPercent")
    return percent is not None or bool(_get_nested_value(service, "spec", "canary"))


def get_failure_message(service: JsonObject) -> str:
    """Return the failure messages in the status of `service`."""
    status = service.get("status", {})
    parts = (*status.get("canaryStatuses", ()), status)
    failures = [_get_nested_value(part, "modelStatus", "lastFailureInfo") for part in parts]
    failures += [condition for condition in status.get("conditions", ()) if condition["status"] != "True"]
    messages = (failure.get("message") or failure.get("reason") for failure in failures if failure)
    return "; ".join(dict.fromkeys(filter(None, messages))) or "KServe names no cause"


def _get_model_spec(service: JsonObject) -> JsonObject:
    return _get_nested_value(service, "spec", "predictor", "model") or {}


def _runs_release(pod: JsonObject | None, release: ModelRelease) -> bool:
    return any(
        release.version_variable in container.get("env", ())
        for container in _get_nested_value(pod, "containers") or ()
    )


def _is_predictor_ready(service: JsonObject) -> bool:
    conditions = _get_nested_value(service, "status", "conditions") or ()
    return any(
        condition["type"] == "PredictorReady" and condition["status"] == "True" for condition in conditions
    )


def _get_nested_value(value: Any, *keys: str) -> Any:
    """Return the value at the path `keys`, or None if a key is missing."""
    for key in keys:
        value = (value or {}).get(key)
    return value
