"""The manifests, against a real kube-apiserver with the real schemas."""

import base64
from importlib.metadata import version

import pytest
import yaml

from otoflow.cluster import alerts
from otoflow.cluster.kustomize import MANIFESTS_DIRECTORY

OVERLAYS = sorted(directory.name for directory in (MANIFESTS_DIRECTORY / "overlays").iterdir())


@pytest.fixture(scope="module")
def cluster(kube_apiserver, cluster_objects):
    """Pod Security warns of a Deployment whose pods it would refuse, and here a warning is an error."""
    kube_apiserver.apply(cluster_objects)
    return kube_apiserver


def list_containers(template):
    return template["spec"].get("initContainers", []) + template["spec"]["containers"]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_is_accepted_and_holds_no_secret(overlay, build_kustomization, cluster):
    manifests = build_kustomization(MANIFESTS_DIRECTORY / "overlays" / overlay)
    for manifest in manifests:
        if manifest["kind"] == "PersistentVolumeClaim":  # Those that the fixture made cannot be resized.
            manifest["metadata"]["name"] += "-again"
    cluster.apply(manifests, "--dry-run=server")
    kinds = {manifest["kind"] for manifest in manifests}
    assert {"ServingRuntime", "PodMonitor", "PrometheusRule", "Profile"} <= kinds and "Secret" not in kinds


def test_the_inference_service_and_the_pipelines_are_accepted(
    cluster, production_installation, build_kustomization
):
    template = (MANIFESTS_DIRECTORY / "serving/inferenceservice.yaml").read_text()
    cluster.apply(template, "--dry-run=server", "--namespace=otoflow-serving")
    pipelines = build_kustomization(production_installation / "pipelines/objects")
    cluster.apply(pipelines)
    assert f"images.example:5000/ent/components:{version('otoflow')}" in str(pipelines)
    assert (
        "otoflow/components"
        not in str(pipelines) + (production_installation / "pipelines/central.yaml").read_text()
    )


def test_the_server_rejects_a_misspelt_field_and_a_privileged_pod(cluster, cluster_objects):
    runtime = next(manifest for manifest in cluster_objects if manifest["kind"] == "ServingRuntime")
    misspelt = runtime | {"spec": runtime["spec"] | {"protocolVersion": "v2"}}
    assert "protocolVersion" in cluster.apply([misspelt], "--dry-run=server", status=1).stderr
    for namespace in ("otoflow", "otoflow-serving", "otoflow-site-north"):
        pod = {"containers": [{"name": "root", "image": "any"}]}
        cluster.run_kubectl("create", "serviceaccount", "default", "-n", namespace)
        status, response = cluster.request(
            f"/api/v1/namespaces/{namespace}/pods", {"metadata": {"name": "root"}, "spec": pod}
        )
        assert status == 403 and 'PodSecurity "restricted' in response["message"]


def test_every_container_has_a_current_image_resource_limits_and_a_read_only_root(pod_templates):
    images = set()
    for name, template in pod_templates.items():
        for container in list_containers(template):
            images.add(container["image"])
            assert container["securityContext"]["readOnlyRootFilesystem"], name
            assert {"cpu", "memory"} <= set(container["resources"]["requests"]), name
            assert "memory" in container["resources"]["limits"], name
        if name != "otoflow-serving/deployer":  # Nothing connects to it.
            assert all(
                "readinessProbe" in main_container for main_container in template["spec"]["containers"]
            ), name
    otoflow_images = [f"{name}:{version('otoflow')}" for name in ("mlflow", "object-store", "server", "site")]
    expected = {f"images.example:5000/ent/{name}" for name in (*otoflow_images, f"{otoflow_images[-1]}-cuda")}
    assert images == expected | {"postgres:15-bookworm"}


def test_every_object_that_a_pod_references_exists(cluster_objects, pod_templates):
    data_by_object = {
        "{kind} {namespace}/{name}".format(kind=manifest["kind"], **manifest["metadata"]): manifest.get(
            "data", {}
        )
        for manifest in cluster_objects
        if "namespace" in manifest["metadata"]
    }
    kinds = {"secret": "Secret", "configMap": "ConfigMap", "persistentVolumeClaim": "PersistentVolumeClaim"}
    for name, template in pod_templates.items():
        namespace = name.partition("/")[0]
        for volume in template["spec"]["volumes"]:
            for field in kinds.keys() & volume.keys():
                (target,) = (value for key, value in volume[field].items() if key.lower().endswith("name"))
                assert f"{kinds[field]} {namespace}/{target}" in data_by_object
            for source in volume.get("projected", {}).get("sources", []):
                assert f"Secret {namespace}/{source['secret']['name']}" in data_by_object
        for container in list_containers(template):
            for source in container.get("envFrom", []):
                assert f"Secret {namespace}/{source['secretRef']['name']}" in data_by_object
            for variable in container.get("env", []):
                if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
                    assert reference["key"] in data_by_object[f"Secret {namespace}/{reference['name']}"]


def test_pipeline_tasks_find_every_setting_that_they_name(cluster_objects, production_installation):
    data_by_object = {
        (entry["kind"], entry["metadata"]["name"]): entry["data"]
        for entry in cluster_objects
        if entry["metadata"].get("namespace") == "otoflow-pipelines"
    }
    for file in production_installation.glob("pipelines/*.yaml"):
        _, platform = yaml.load_all(file.read_bytes(), yaml.CSafeLoader)
        for task in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values():
            for kind, field in {"ConfigMap": "configMap", "Secret": "secret"}.items():
                for source in task[f"{field}AsEnv"]:
                    keys = {entry[f"{field}Key"] for entry in source["keyToEnv"]}
                    assert keys <= set(data_by_object[kind, source[f"{field}Name"]])
            for volume in task.get("secretAsVolume", []):
                assert ("Secret", volume["secretName"]) in data_by_object


def test_the_profile_and_its_namespace_have_one_owner(cluster_objects):
    objects_by_kind = {
        manifest["kind"]: manifest
        for manifest in cluster_objects
        if manifest["metadata"]["name"] == "otoflow-pipelines"
    }
    assert objects_by_kind["Profile"]["spec"]["owner"]["name"] == 'o"neil: {x}'
    assert objects_by_kind["Namespace"]["metadata"]["annotations"]["owner"] == 'o"neil: {x}'


def test_a_sites_account_can_read_nothing_of_any_namespace(cluster):
    north = cluster.as_service_account("otoflow-site-north", "site")
    kinds = ["api/v1 secrets", "api/v1 configmaps", "api/v1 pods", "api/v1 persistentvolumeclaims"]
    kinds += ["apis/apps/v1 deployments", "apis/serving.kserve.io/v1beta1 inferenceservices"]
    for namespace in ("otoflow-site-south", "otoflow", "otoflow-serving", "otoflow-pipelines"):
        for group, resource in map(str.split, kinds):
            path = f"/{group}/namespaces/{namespace}/{resource}"
            assert (cluster.request(path)[0], north.request(path)[0]) == (200, 403)
        assert list_granted_permissions(north, namespace) == set()


def test_the_deployer_can_access_one_inference_service_and_no_secret(cluster):
    deployer = cluster.as_service_account("otoflow-serving", "deployer")
    assert list_granted_permissions(deployer, "otoflow-serving") == {
        ("inferenceservices", "otoflow", "get create patch"),
        ("servingruntimes", "otoflow", "get"),
        ("deployments", "otoflow-predictor", "get"),
    }
    assert (
        list_granted_permissions(deployer, "otoflow")
        == list_granted_permissions(deployer, "otoflow-site-north")
        == set()
    )


def list_granted_permissions(account, namespace):
    """Return the permissions of `account` in `namespace`, except for self-subject reviews."""
    path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
    rules = account.request(path, {"spec": {"namespace": namespace}})[1]["status"]["resourceRules"]
    return {
        (resource, " ".join(rule.get("resourceNames", [])), " ".join(rule["verbs"]))
        for rule in rules
        for resource in rule["resources"]
        if not resource.startswith("selfsubject")
    }


def test_no_secret_of_the_platform_or_another_site_is_in_a_sites_namespace(cluster_objects):
    def list_secret_values(namespace):
        return {
            base64.b64decode(value)
            for manifest in cluster_objects
            if manifest["kind"] == "Secret" and namespace(manifest["metadata"]["namespace"])
            for key, value in manifest["data"].items()
            if key != "ca.pem"
        }

    north = list_secret_values(lambda name: name == "otoflow-site-north")
    assert len(north) == 11 and not north & list_secret_values(lambda name: name != "otoflow-site-north")


def test_the_committed_alert_rules_are_current():
    assert yaml.safe_load(alerts.COMMITTED_RULE_PATH.read_bytes()) == alerts.build_alert_rules(), (
        "run python -m otoflow.cluster.alerts"
    )


def test_every_dashboard_is_provisioned(cluster_objects):
    (dashboards,) = (
        manifest
        for manifest in cluster_objects
        if "grafana_dashboard" in manifest["metadata"].get("labels", {})
    )
    assert set(dashboards["data"]) == {
        file.name for file in MANIFESTS_DIRECTORY.glob("monitoring/dashboards/*")
    }


def test_only_a_site_that_reserves_a_gpu_is_told_to_use_one(pod_templates):
    containers = [
        template["spec"]["containers"][0]
        for name, template in pod_templates.items()
        if name.endswith("/site")
    ]
    assert {
        ("nvidia.com/gpu" in container["resources"]["limits"], "--gpu" in container["args"])
        for container in containers
    } == {(True, True), (False, False)}
