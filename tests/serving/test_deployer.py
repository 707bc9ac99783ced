"""The deployer against a real API server with KServe's schemas. The test simulates KServe's controller."""

import json
import re
import subprocess
import sys
import time
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from minio import Minio

from otoflow.errors import OtoflowError
from otoflow.monitoring.drift_monitor import STORE_TIMEOUT_SECONDS
from otoflow.promotion.history import PromotionHistory
from otoflow.promotion.promote import promote_version, roll_back_champion
from otoflow_serving.deployer import rollout
from otoflow_serving.deployer.namespace import ClusterError, NamespaceClient
from otoflow_serving.deployer.rollout import Deployer, DeployerSettings
from otoflow_serving.deployer.service import API_VERSION, InferenceServiceClient
from otoflow_serving.server import SHUTDOWN_GRACE_SECONDS

pytest_plugins = ["tests.plugins.mlflow_registry"]

MANIFESTS = Path(__file__).parents[2] / "manifests" / "serving"
TEMPLATE_PATH = MANIFESTS / "inferenceservice.yaml"
SETTINGS = DeployerSettings(
    artifact_root="s3://otoflow-models/", interval=5, ready_timeout=20, canary_seconds=10
)
KNATIVE_API_VERSION = "serving.knative.dev/v1"
REVISION_CRD = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: revisions.serving.knative.dev}
spec:
  group: serving.knative.dev
  scope: Namespaced
  names: {kind: Revision, plural: revisions}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""
# The `attribute_map` keys in python/kserve/kserve/models/v1beta1_{predictor,model}_spec.py and
# v1alpha1_serving_runtime_spec.py that a pod may need. Every release from 0.16.0 to 0.20.0 has them.
PREDICTOR_FIELDS = """affinity annotations imagePullSecrets initContainers labels maxReplicas minReplicas
model nodeSelector scaleMetric scaleTarget securityContext serviceAccountName terminationGracePeriodSeconds
tolerations volumes"""
MODEL_FIELDS = "args env envFrom lifecycle modelFormat name resources runtime storageUri volumeMounts"
RUNTIME_FIELDS = "containers imagePullSecrets protocolVersions supportedModelFormats volumes"


def get_predictor_version(predictor):
    """Return the version that `predictor` reports, after checking that it downloads that version."""
    uri = predictor["model"]["storageUri"]
    downloaded_uris = [container["args"][0] for container in predictor.get("initContainers", ())]
    assert downloaded_uris == ([uri] if uri.startswith("s3://") else [])  # KServe downloads any other.
    return next(
        variable["value"]
        for variable in predictor["model"]["env"]
        if variable["name"] == "OTOFLOW_MODEL_VERSION"
    )


class SimulatedKillError(BaseException):
    pass


class SimulatedCluster:
    """A simulated controller and clock, which advance only while the deployer sleeps. Until then, status
    is stale.
    """

    def __init__(self, kube, mode):
        name = f"deployer-{uuid.uuid4().hex[:8]}"
        account, role, binding, *_ = yaml.safe_load_all((MANIFESTS / "deployer.yaml").read_text())
        template = yaml.safe_load(TEMPLATE_PATH.read_text())
        template["metadata"]["annotations"]["serving.kserve.io/deploymentMode"] = mode
        if mode == "Knative":
            kube.apply(REVISION_CRD)
            kube.run_kubectl("wait", "--for=condition=Established", "crd/revisions.serving.knative.dev")
            role["rules"].append(
                {"apiGroups": ["serving.knative.dev"], "resources": ["revisions"], "verbs": ["get"]}
            )
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
        _, self.runtime = yaml.safe_load_all((MANIFESTS / "runtime.yaml").read_text())
        kube.apply([namespace, account, role, binding, self.runtime], "--namespace", name)
        self.kubeconfig = str(kube.as_service_account(name, "deployer").kubeconfig)
        self.admin = NamespaceClient.connect(name, str(kube.kubeconfig))
        service = InferenceServiceClient(NamespaceClient.connect(name, self.kubeconfig), template)
        self.deployer = Deployer(service, SETTINGS, lambda: self.now, self.sleep)
        self.mode = mode
        self.now = 0
        self.broken_versions = set()
        self.observed_requests = []
        self.on_sleep = lambda: None
        self.revisions = []
        self.status = {}

    def reconcile(self, **settings):
        """Reconcile once, and return each requested (version, percent or None, canary version or None)."""
        self.observed_requests = []
        replace(self.deployer, settings=SETTINGS.replace(**settings)).reconcile()
        self.run_controller_step()
        return self.observed_requests

    def sleep(self, seconds):
        self.now += seconds
        self.run_controller_step()
        self.on_sleep()

    @property
    def spec(self):
        return self.admin.get(API_VERSION, "inferenceservices", "otoflow").get("spec")

    def run_controller_step(self):
        spec = self.spec
        if not spec:
            return
        predictor = spec["predictor"]
        [canary] = spec.get("canary", [None])
        percent = canary["trafficPercent"] if canary else predictor.get("canaryTrafficPercent")
        requested = (
            get_predictor_version(predictor),
            percent,
            canary and get_predictor_version(canary["predictor"]),
        )
        if self.observed_requests[-1:] != [requested]:
            self.observed_requests.append(requested)
        is_healthy = requested[0] not in self.broken_versions
        status = (
            self.simulate_standard_mode(predictor, canary, is_healthy)
            if self.mode == "Standard"
            else self.simulate_knative_mode(predictor, is_healthy)
        )
        if self.broken_versions & {requested[0], requested[2]}:
            status["modelStatus"] = {"lastFailureInfo": {"reason": "ModelLoadFailed", "message": "OOMKilled"}}
        # As on a real cluster, the service stays ready for as long as old pods do.
        status |= {"deploymentMode": self.mode, "conditions": [{"type": "PredictorReady", "status": "True"}]}
        self.write_status(API_VERSION, "InferenceService", "otoflow", status)

    def simulate_standard_mode(self, predictor, canary, is_healthy):
        labels = {"app": "isvc.otoflow-predictor"}
        pod = {"metadata": {"labels": labels}, "spec": self.build_pod_spec(predictor)}
        self.write_object(
            "apps/v1",
            "Deployment",
            "otoflow-predictor",
            {"selector": {"matchLabels": labels}, "template": pod},
        )
        generation = self.admin.get("apps/v1", "deployments", "otoflow-predictor")["metadata"]["generation"]
        counts = {
            "replicas": 1 if is_healthy else 2,
            "updatedReplicas": 1,
            "readyReplicas": 1,
            "availableReplicas": 1,
        }
        self.write_status(
            "apps/v1", "Deployment", "otoflow-predictor", counts | {"observedGeneration": generation}
        )
        if not canary:
            return {}
        ready = get_predictor_version(canary["predictor"]) not in self.broken_versions
        entry = {
            "name": canary["predictor"]["name"],
            "ready": ready,
            "trafficPercent": canary["trafficPercent"],
        }
        return {"canaryStatuses": [entry]}

    def simulate_knative_mode(self, predictor, is_healthy):
        if self.revisions[-1:] != [predictor["model"]]:
            self.revisions.append(predictor["model"])
        name = self.status["latestCreatedRevision"] = f"otoflow-predictor-{len(self.revisions):05}"
        self.write_object(KNATIVE_API_VERSION, "Revision", name, self.build_pod_spec(predictor))
        if is_healthy:
            self.status["latestReadyRevision"] = name
            if "canaryTrafficPercent" not in predictor:
                self.status["latestRolledoutRevision"] = name
        elif self.status.get("latestReadyRevision") == name:
            self.status["latestReadyRevision"] = self.status["latestRolledoutRevision"]
        return {"components": {"predictor": self.status}}

    def build_pod_spec(self, predictor):
        return {
            "containers": [{"name": "kserve-container", "image": "otoflow", "env": predictor["model"]["env"]}]
        }

    def write_object(self, api, kind, name, spec):
        self.admin.apply(
            f"{kind.lower()}s", {"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": spec}
        )

    def write_status(self, api, kind, name, status):
        body = [{"op": "add", "path": "/status", "value": status}]
        request = {"body": body, "content_type": "application/json-patch+json"}
        self.admin._send_request("PATCH", api, f"{kind.lower()}s", f"{name}/status", **request)


@pytest.fixture
def proxied_artifacts(monkeypatch):
    """Give a SQLite registry's versions the URIs that an MLflow server would."""
    monkeypatch.setattr(
        rollout, "get_model_directory_uri", lambda _, version: f"mlflow-artifacts:/{version.version}/model"
    )


@pytest.fixture
def cluster(kube_apiserver, sqlite_registry, proxied_artifacts, request):
    """A cluster that serves version 1."""
    cluster = SimulatedCluster(kube_apiserver, getattr(request, "param", "Standard"))
    assert cluster.reconcile() == []
    promote_version(sqlite_registry.add_version())
    assert cluster.reconcile() == [("1", None, None)]
    return cluster


BOTH_MODES = pytest.mark.parametrize("cluster", ["Standard", "Knative"], indirect=True)


@BOTH_MODES
def test_a_new_champion_goes_through_a_canary_and_a_rollback_does_not(cluster, sqlite_registry):
    sqlite_registry.set_alias(sqlite_registry.add_version("1"))
    canary = {"Standard": [("1", 0, "2"), ("1", 10, "2")], "Knative": [("2", 10, None)]}[cluster.mode]
    assert cluster.reconcile() == [*canary, ("2", None, None)]
    assert [sqlite_registry.get_tags(version)["deployment"] for version in "12"] == [
        "replaced by version 2",
        "serving",
    ]

    started_at = cluster.now
    sqlite_registry.set_alias(sqlite_registry.add_version("2", gain=-0.3))
    assert cluster.reconcile() == [("2", None, None)] and cluster.now == started_at
    assert (sqlite_registry.champion, sqlite_registry.get_tags("3")["status"]) == ("2", "refused")

    roll_back_champion()
    assert cluster.reconcile() == [("1", None, None)]


@BOTH_MODES
def test_a_version_that_never_becomes_ready_is_reverted(cluster, sqlite_registry):
    cluster.broken_versions = {"2", "3"}
    for number, percent in (("2", 10), ("3", 0)):
        promote_version(sqlite_registry.add_version("1"))
        assert cluster.reconcile(canary_percent=percent)[-1][::2] == ("1", None)
        assert cluster.reconcile()[-1] == ("1", None, None)
        event = PromotionHistory.read(sqlite_registry.client).events[-1]
        assert (event.action, event.version, sqlite_registry.champion) == ("reverted", number, "1")
        assert (
            sqlite_registry.get_tags(number)["deployment"]
            == event.problems
            == "not ready within 20 s: OOMKilled"
        )


@BOTH_MODES
def test_a_failed_canary_never_gets_all_the_traffic(cluster, sqlite_registry):
    promote_version(sqlite_registry.add_version("1"))
    cluster.on_sleep = lambda: (
        "canary" in sqlite_registry.get_tags("2")["deployment"] and cluster.broken_versions.add("2")
    )
    requested_states = cluster.reconcile()
    assert requested_states[-1] == {"Standard": ("1", None, None), "Knative": ("1", 0, None)}[cluster.mode]
    assert ("2", None, None) not in requested_states
    assert (
        sqlite_registry.champion == "1" and "stopped being ready" in sqlite_registry.get_tags("2")["outcome"]
    )


def test_a_rollback_aborts_a_rollout(cluster, sqlite_registry):
    promote_version(sqlite_registry.add_version("1"))
    cluster.on_sleep = lambda: sqlite_registry.champion == "2" and roll_back_champion()
    assert cluster.reconcile() == [("1", 0, "2")]
    assert cluster.reconcile() == [("1", None, None)]
    assert sqlite_registry.get_tags("2")["deployment"] == "abandoned for version 1"


def test_a_deployer_killed_during_a_rollout_still_reverts(cluster, sqlite_registry):
    def kill_deployer():
        raise SimulatedKillError

    promote_version(sqlite_registry.add_version("1"))
    cluster.broken_versions, cluster.on_sleep = {"2"}, kill_deployer
    with pytest.raises(SimulatedKillError):
        cluster.reconcile(canary_percent=0)
    cluster.on_sleep = lambda: None
    assert cluster.reconcile() == [("2", None, None), ("1", None, None)]
    assert sqlite_registry.champion == "1"


def test_a_canary_that_the_cluster_does_not_admit_is_skipped(cluster, sqlite_registry, kube_apiserver):
    group, name = "admissionregistration.k8s.io/v1", cluster.admin.name
    rule = {"apiGroups": ["serving.kserve.io"], "apiVersions": ["*"], "operations": ["UPDATE"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["inferenceservices"]}]},
        "validations": [{"expression": f"request.namespace != '{name}' || !has(object.spec.canary)"}],
    }
    parts = {"": policy, "Binding": {"policyName": name, "validationActions": ["Deny"]}}
    kube_apiserver.apply(
        [
            {
                "apiVersion": group,
                "kind": f"ValidatingAdmissionPolicy{suffix}",
                "metadata": {"name": name},
                "spec": spec,
            }
            for suffix, spec in parts.items()
        ]
    )
    promote_version(sqlite_registry.add_version("1"))
    served = cluster.deployer._get_served_release(sqlite_registry.client)
    deadline = time.monotonic() + 120
    while (
        len(cluster.deployer.service.plan_stages(served, served, 10)) > 1
    ):  # A policy takes a moment to apply.
        assert time.monotonic() < deadline
        time.sleep(0.2)
    assert cluster.reconcile() == [("2", None, None)]


def test_the_service_uses_only_fields_of_kserve_0_16(cluster):
    production_template = MANIFESTS.with_name("overlays") / "production/inferenceservice.yaml"
    for spec in (cluster.spec, yaml.safe_load(production_template.read_text())["spec"]):
        assert set(spec) == {"predictor"}
        assert set(spec["predictor"]) <= set(PREDICTOR_FIELDS.split())
        assert set(spec["predictor"]["model"]) <= set(MODEL_FIELDS.split())
    assert set(cluster.runtime["spec"]) <= set(RUNTIME_FIELDS.split())


def test_the_storage_initializer_is_complete_and_follows_the_runtime(cluster, kube_apiserver):
    """KServe adds no volume or credential to a pod that has a `storage-initializer`.

    See CommonStorageInitialization in pkg/webhook/admission/pod/storage_initializer_injector.go.
    """
    (server,) = cluster.runtime["spec"]["containers"]
    server["image"] = "images.example/server:next"
    kube_apiserver.apply([cluster.runtime], "--namespace", cluster.admin.name)
    cluster.reconcile()
    predictor = cluster.spec["predictor"]
    (initializer,) = predictor["initContainers"]
    assert initializer["name"] == "storage-initializer"
    assert initializer["args"] == ["s3://otoflow-models/1/model", "/mnt/models"]
    for field in ("image", "env", "envFrom", "securityContext"):
        assert initializer[field] == server[field]
    (volume,) = predictor["volumes"]
    mount = {"name": volume["name"], "mountPath": "/mnt/models"}
    assert initializer["volumeMounts"] == [mount]
    assert predictor["model"]["volumeMounts"] == [mount | {"readOnly": True}]


def test_the_grace_period_covers_the_pre_stop_pause_and_the_shutdown(cluster):
    program, seconds = cluster.runtime["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert program == "sleep"
    required_seconds = int(seconds) + SHUTDOWN_GRACE_SECONDS + STORE_TIMEOUT_SECONDS
    assert cluster.spec["predictor"]["terminationGracePeriodSeconds"] > required_seconds


def test_a_refused_rollout_is_written_on_the_version(cluster, sqlite_registry):
    """A field that the schema lacks gets the refusal that `storageContainerName` gets from KServe 0.16."""
    cluster.deployer.service.template["spec"]["predictor"]["unknownField"] = "value"
    promote_version(sqlite_registry.add_version("1"))
    assert cluster.reconcile() == [("1", None, None)]
    assert sqlite_registry.champion == "1"
    assert ".unknownField: field not declared in schema" in sqlite_registry.get_tags("2")["deployment"]


def test_a_refused_first_rollout_is_written_on_the_version_and_retried(
    kube_apiserver, sqlite_registry, proxied_artifacts
):
    cluster = SimulatedCluster(kube_apiserver, "Standard")
    predictor = cluster.deployer.service.template["spec"]["predictor"]
    predictor["minReplicas"] = "many"
    promote_version(sqlite_registry.add_version())
    with pytest.raises(ClusterError):
        cluster.reconcile()
    assert re.match("Kubernetes refused .*minReplicas", sqlite_registry.get_tags("1")["deployment"])
    predictor["minReplicas"] = 1
    assert cluster.reconcile() == [("1", None, None)]
    assert sqlite_registry.get_tags("1")["deployment"] == "serving"


def test_an_mlflow_outage_leaves_the_service_unchanged(cluster, find_free_port, monkeypatch):
    initial_spec = cluster.spec
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{find_free_port()}")
    with pytest.raises(OtoflowError, match="does not answer"):
        cluster.reconcile()
    assert cluster.spec == initial_spec


def test_the_role_reaches_no_other_service(cluster):
    service = cluster.deployer.service
    with pytest.raises(ClusterError, match="forbidden"):
        service.namespace.apply("inferenceservices", service.template | {"metadata": {"name": "other"}})


def test_the_program_gives_kserve_the_address_of_the_files_in_minio(
    kube_apiserver, server_registry, minio_server, tmp_path
):
    cluster = SimulatedCluster(kube_apiserver, "Standard")
    server_registry.set_alias(server_registry.add_version())
    with pytest.raises(OtoflowError, match="--artifact-root"):
        cluster.reconcile(artifact_root=None)

    command = [
        sys.executable,
        "-m",
        "otoflow_serving.deployer",
        "--template",
        TEMPLATE_PATH,
        "--interval",
        "0.2",
    ]
    command += ["--kubeconfig", cluster.kubeconfig, "--namespace", cluster.admin.name]
    command += ["--heartbeat", tmp_path / "heartbeat"]
    with subprocess.Popen([*command, "--artifact-root", SETTINGS.artifact_root]) as process:
        try:
            deadline = time.monotonic() + 180
            while (
                server_registry.get_tags("1").get("deployment") != "serving"
                or not (tmp_path / "heartbeat").exists()
            ):
                assert process.poll() is None and time.monotonic() < deadline
                cluster.run_controller_step()
                time.sleep(0.3)
        finally:
            process.terminate()
    assert process.returncode == 0

    bucket, _, prefix = cluster.spec["predictor"]["model"]["storageUri"].removeprefix("s3://").partition("/")
    address, user, password = minio_server.values()
    minio = Minio(address.removeprefix("http://"), access_key=user, secret_key=password, secure=False)
    assert json.load(minio.get_object(bucket, f"{prefix}/model.json"))["format"] == "otoflow.model"
