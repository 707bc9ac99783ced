"""`otoflow cluster check`, against a real kube-apiserver. Each test deletes the objects that it creates."""

import json
import shlex
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import yaml
from kubernetes.utils import parse_quantity

from otoflow.cluster.checks import capacity, prerequisites
from otoflow.cluster.checks.image_pulls import check_pull_secrets
from otoflow.cluster.checks.prometheus import check_prometheus_selectors, matches_selector
from otoflow.cluster.checks.reader import ClusterReader
from otoflow.cluster.checks.retry_policy import CONFIG_MAP_NAME, check_retry_policy
from otoflow.cluster.checks.run import run_checks
from otoflow.cluster.installation import InstallationOptions
from otoflow.cluster.kustomize import MANIFESTS_DIRECTORY
from otoflow.cluster.task_resources import TASK_CPU_REQUEST
from otoflow.errors import OtoflowError

NAMESPACE = "checks"
GPU = "nvidia.com/gpu"


def create_manifest(api_version, kind, name, namespace=None, **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {}) | fields.pop("metadata", {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


@pytest.fixture(scope="module")
def server(kube_apiserver):
    """The server, with a namespace for these tests and a schemaless definition of the kind Prometheus."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "Prometheus", "plural": "prometheuses"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    name = "prometheuses.monitoring.coreos.com"
    kube_apiserver.apply(
        [
            create_manifest("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, spec=definition),
            create_manifest("v1", "Namespace", NAMESPACE),
            create_manifest("v1", "ServiceAccount", "default", NAMESPACE),
        ]
    )
    kube_apiserver.run_kubectl("wait", "--for=condition=Established", f"crd/{name}")
    return kube_apiserver


@pytest.fixture
def create_objects(server):
    manifests = []

    def create_manifests(*new_manifests):
        manifests.extend(new_manifests)
        server.run_kubectl("create", "--validate=false", "-f", "-", stdin=yaml.safe_dump_all(new_manifests))

    yield create_manifests
    if manifests:
        options = ["--force", "--grace-period=0", "--wait=false"]
        server.run_kubectl("delete", *options, "-f", "-", stdin=yaml.safe_dump_all(manifests))


@pytest.fixture
def run_check(server):
    """`run_check(check, *arguments)` returns the check's results for the cluster's current state."""
    return lambda check, *arguments: list(check(ClusterReader(server.kubeconfig), *arguments))


def list_statuses(results):
    return [result.status for result in results]


def run_fix(server, result):
    program, *arguments = shlex.split(result.fix)
    assert program == "kubectl"
    server.run_kubectl(*arguments)


def test_only_the_missing_resource_definition_is_reported(run_check):
    results = run_check(prerequisites.check_resource_definitions)
    assert [(result.detail, result.fix) for result in results if result.status != "ok"] == [
        ("missing: Workflow (argoproj.io/v1alpha1)", "Install Kubeflow Pipelines.")
    ]


def test_every_custom_resource_of_an_installation_is_checked(cluster_objects):
    checked_kinds = {
        (api_version, kind)
        for kinds_by_version in prerequisites.REQUIRED_KINDS.values()
        for api_version, kinds in kinds_by_version.items()
        for kind in kinds
    }
    for manifest in cluster_objects:
        group = manifest["apiVersion"].rpartition("/")[0]
        if "." in group and not group.endswith(".k8s.io"):
            assert (manifest["apiVersion"], manifest["kind"]) in checked_kinds


@pytest.mark.parametrize(
    ("pipelines_tag", "kserve_tag", "expected_statuses"),
    [
        (":2.15.0", ":v0.20.1@sha256:" + 64 * "0", ["ok", "ok"]),
        (":2.5.0", ":v0.21.0", ["error", "warning"]),
        (":master", ":v0.15.2", ["warning", "error"]),
    ],
)
def test_versions_are_read_from_image_tags(
    create_objects, run_check, pipelines_tag, kserve_tag, expected_statuses
):
    def create_deployment(name, tag):
        pod = {"containers": [{"name": "manager", "image": f"registry.example:5000/{name}{tag}"}]}
        template = {"metadata": {"labels": {"app": name}}, "spec": pod}
        spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
        return create_manifest("apps/v1", "Deployment", name, NAMESPACE, spec=spec)

    create_objects(
        create_deployment("ml-pipeline", pipelines_tag),
        create_deployment("kserve-controller-manager", kserve_tag),
    )
    assert list_statuses(run_check(prerequisites.check_versions)) == ["ok", *expected_statuses]


def test_the_fix_makes_a_storage_class_the_default(server, create_objects, run_check):
    assert list_statuses(run_check(prerequisites.check_storage_class)) == ["error"]
    create_objects(create_manifest("storage.k8s.io/v1", "StorageClass", "local", provisioner="example/local"))
    (result,) = run_check(prerequisites.check_storage_class)
    run_fix(server, result)
    assert list_statuses(run_check(prerequisites.check_storage_class)) == ["ok"]


def test_cpu_and_gpus_count_only_what_can_be_scheduled(server, create_objects, run_check):
    def set_taints(*keys):
        patch = {"spec": {"taints": [{"key": key, "effect": "NoSchedule"} for key in keys]}}
        server.run_kubectl("patch", "node", "worker", "--type=merge", "-p", json.dumps(patch))

    def check_capacity(overlay="small"):
        return run_check(capacity.check_cpu, overlay) + run_check(capacity.check_gpus, GPU)

    assert list_statuses(check_capacity()) == ["error", "warning"]
    status = {
        "allocatable": {"cpu": "2", "memory": "8Gi", GPU: "2"},
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    create_objects(create_manifest("v1", "Node", "worker", status=status))
    set_taints("dedicated")
    assert check_capacity()[1].detail.endswith("do not tolerate: dedicated")
    set_taints(GPU)
    assert list_statuses(check_capacity()) == ["error", "ok"]
    set_taints()
    assert list_statuses(check_capacity()) == ["ok", "ok"]
    assert "--overlay small" in check_capacity("production")[0].fix

    resources = {"requests": {"cpu": "1200m"}, "limits": {GPU: "1"}}
    pod = {"nodeName": "worker", "containers": [{"name": "main", "image": "any", "resources": resources}]}
    create_objects(create_manifest("v1", "Pod", "other", NAMESPACE, spec=pod))
    cpu_result, gpu_result = check_capacity()
    assert (cpu_result.status, cpu_result.fix) == ("error", "Add 0.20 cores.")
    assert gpu_result.detail.startswith("1 of 2")


def test_a_pods_request_is_the_peak_of_its_simultaneous_containers():
    def create_container(cpu, **fields):
        return {"resources": {"requests": {"cpu": cpu}}, **fields}

    init_containers = [create_container(1, restartPolicy="Always"), create_container(4)]
    for cpu, expected_request in ((2, 5), (6, 7)):
        pod = {"initContainers": init_containers, "containers": [create_container(cpu), {}]}
        assert capacity.compute_pod_request(pod, "cpu") == expected_request


@pytest.mark.parametrize("overlay", capacity.PLATFORM_CPU_REQUESTS)
def test_an_overlay_requests_no_more_cpu_than_the_check_assumes(overlay, build_kustomization):
    total_request = 0
    for manifest in build_kustomization(MANIFESTS_DIRECTORY / "overlays" / overlay):
        if manifest["kind"] == "Deployment":
            pod_request = capacity.compute_pod_request(manifest["spec"]["template"]["spec"], "cpu")
            total_request += manifest["spec"].get("replicas", 1) * pod_request
        elif "inferenceservice.yaml" in manifest.get("data", {}):
            predictor = yaml.safe_load(manifest["data"]["inferenceservice.yaml"])["spec"]["predictor"]
            pod_request = parse_quantity(predictor["model"]["resources"]["requests"]["cpu"])
            total_request += predictor["minReplicas"] * pod_request
    assumed_request = capacity.PLATFORM_CPU_REQUESTS[overlay]
    assert assumed_request / 2 < total_request <= assumed_request


def test_the_small_overlay_and_a_task_leave_one_of_two_cores_to_kubernetes():
    assert capacity.PLATFORM_CPU_REQUESTS["small"] + parse_quantity(TASK_CPU_REQUEST) <= 1


def test_a_missing_or_mistyped_pull_secret_and_a_failed_pull_are_reported(
    server, create_objects, run_check, monkeypatch
):
    monkeypatch.setattr("otoflow.cluster.checks.image_pulls._NAMESPACES", (NAMESPACE, "not-applied"))

    def check_secret(name):
        return run_check(
            check_pull_secrets, InstallationOptions(images="registry.example/ent", pull_secret=name)
        )

    registry_fields = {"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": "{}"}}
    create_objects(
        create_manifest("v1", "Secret", "registry", NAMESPACE, **registry_fields),
        create_manifest("v1", "Secret", "opaque", NAMESPACE),
        create_manifest(
            "v1", "Pod", "task", NAMESPACE, spec={"containers": [{"name": "main", "image": "a:1"}]}
        ),
    )
    assert list_statuses(check_secret("registry")) == ["ok", "warning"]
    assert "has the type Opaque" in check_secret("opaque")[0].detail
    assert check_secret("missing")[0].fix.startswith(
        f"kubectl -n {NAMESPACE} create secret docker-registry missing"
    )
    assert list_statuses(run_check(check_pull_secrets, InstallationOptions())) == ["warning"]

    container_status = {"name": "main", "image": "a:1", "state": {"waiting": {"reason": "ImagePullBackOff"}}}
    patch = json.dumps({"status": {"containerStatuses": [container_status]}})
    server.run_kubectl("patch", "-n", NAMESPACE, "pod", "task", "--subresource=status", "-p", patch)
    assert check_secret("")[-1].detail == "pods cannot pull a:1"


def test_a_sites_failed_pull_is_reported_and_another_tenants_is_not():
    def create_pod(namespace):
        status = {"image": f"{namespace}:1", "state": {"waiting": {"reason": "ErrImagePull"}}}
        return {"metadata": {"namespace": namespace}, "status": {"initContainerStatuses": [status]}}

    cluster = SimpleNamespace(active_pods=[create_pod("otoflow-site-north"), create_pod("other")])
    *_, result = check_pull_secrets(cluster, InstallationOptions())
    assert (result.status, result.detail) == ("error", "pods cannot pull otoflow-site-north:1")


def format_workflow_defaults(**retry_strategy):
    spec = {
        "ttlStrategy": {"secondsAfterCompletion": 3600},
        "templateDefaults": {"retryStrategy": retry_strategy},
    }
    return json.dumps({"spec": spec})


@pytest.mark.parametrize(
    ("data", "expected_detail"),
    [
        ({"executor": "imagePullPolicy: IfNotPresent"}, "does not retry a preempted"),
        (
            {"workflowDefaults": format_workflow_defaults(limit="2", retryPolicy="OnError")},
            "does not retry a crashed",
        ),
        ({"workflowDefaults": format_workflow_defaults(limit=2, retryPolicy="Always")}, "multiplies"),
        ({"config": f"workflowDefaults: {format_workflow_defaults(retryPolicy='Always')}"}, "indefinitely"),
    ],
)
def test_the_fix_corrects_argos_retry_policy_and_keeps_other_settings(
    server, create_objects, run_check, data, expected_detail
):
    """The first two cases follow kubeflow/pipelines, manifests/kustomize/third-party/argo/base/
    workflow-controller-configmap-patch.yaml, before and after it gained `workflowDefaults`. The policies and
    the merge follow argoproj/argo-workflows, workflow/controller/operator.go (`processNodeRetries`,
    `mergedTemplateDefaultsInto`), and the key "config" follows config/controller.go.
    """
    create_objects(create_manifest("v1", "ConfigMap", CONFIG_MAP_NAME, NAMESPACE, data=data))
    (result,) = run_check(check_retry_policy)
    assert expected_detail in result.detail
    run_fix(server, result)
    assert list_statuses(run_check(check_retry_policy)) == ["ok"]
    new_data = server.request(f"/api/v1/namespaces/{NAMESPACE}/configmaps/{CONFIG_MAP_NAME}")[1]["data"]
    assert set(data) <= set(new_data) and ("ttlStrategy" in str(new_data)) == ("ttlStrategy" in str(data))


@pytest.mark.parametrize(
    ("selectors", "expected_fixes"),
    [
        (
            {"podMonitorSelector": {}, "podMonitorNamespaceSelector": {}, "ruleSelector": {}},
            ["", "ruleNamespaceSelector"],
        ),
        (
            {
                "podMonitorSelector": {"matchLabels": {"release": "other"}},
                "podMonitorNamespaceSelector": {},
                "ruleNamespaceSelector": {},
            },
            ["--prometheus-label release=other", "spec.ruleSelector"],
        ),
    ],
)
def test_prometheus_selectors_are_evaluated(create_objects, run_check, selectors, expected_fixes):
    """prometheus-operator, pkg/apis/monitoring/v1/prometheus_types.go: an empty selector matches everything.
    A null object selector matches nothing, and a null namespace selector only the server's own namespace.
    """
    create_objects(
        create_manifest("monitoring.coreos.com/v1", "Prometheus", "main", NAMESPACE, spec=selectors)
    )
    results = run_check(check_prometheus_selectors, {"release": "ours"})
    for result, expected_fix in zip(results, expected_fixes, strict=True):
        assert expected_fix in result.fix and (result.status == "ok") == (not expected_fix)


@pytest.mark.parametrize(
    ("operator", "expected_matches"),
    [
        ("In", [True, False, False]),
        ("NotIn", [False, True, True]),
        ("Exists", [True, True, False]),
        ("DoesNotExist", [False, False, True]),
    ],
)
def test_selector_expressions(operator, expected_matches):
    selector = {"matchExpressions": [{"key": "team", "operator": operator, "values": ["a"]}]}
    assert [
        matches_selector(selector, labels) for labels in ({"team": "a"}, {"team": "b"}, {})
    ] == expected_matches


def test_a_recurring_run_with_an_old_image_is_reported(create_objects, run_check, monkeypatch):
    monkeypatch.setattr(prerequisites, "PIPELINES_NAMESPACE", NAMESPACE)

    def create_schedule(name, tag):
        workflow = {"spec": json.dumps({"image": f"registry.example/ent/components:{tag}"})}
        create_objects(
            create_manifest(
                "kubeflow.org/v1beta1",
                "ScheduledWorkflow",
                name,
                NAMESPACE,
                spec={"workflow": workflow},
                status={},
            )
        )

    create_schedule("current", f"{version('otoflow')}-cuda")
    assert list_statuses(run_check(prerequisites.check_recurring_runs)) == ["ok"]
    create_schedule("old", "0.2.0")
    (result,) = run_check(prerequisites.check_recurring_runs)
    assert "0.2.0" in result.detail and result.fix == "otoflow submit --upgrade-schedules"


def test_a_forbidden_resource_fails_only_its_own_check(server):
    cluster = ClusterReader(server.as_service_account(NAMESPACE, "default").kubeconfig)
    results = dict(run_checks(cluster, InstallationOptions(), GPU))
    assert results["CPU"].status == "error" and 'cannot list resource "nodes"' in results["CPU"].detail
    assert results["resource definitions"].status == "ok"


def test_an_unusable_kubeconfig_is_an_error(server, tmp_path):
    path = tmp_path / "kubeconfig"
    for text, cause in [
        ("token: [secret", "it is not a kubeconfig"),
        ("", "cannot be used"),
        (server.kubeconfig.read_text().replace(server.token, "wrong"), "401"),
    ]:
        path.write_text(text)
        with pytest.raises(OtoflowError, match=cause):
            list(run_checks(ClusterReader(path), InstallationOptions(), GPU))


def test_the_command_needs_only_read_access_and_a_named_kubeconfig(cli, server, create_objects):
    api_version = "rbac.authorization.k8s.io/v1"
    rules = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}]
    subjects = [{"kind": "ServiceAccount", "name": "reader", "namespace": NAMESPACE}]
    create_objects(
        create_manifest("v1", "ServiceAccount", "reader", NAMESPACE),
        create_manifest(api_version, "ClusterRole", "reader", rules=rules),
        create_manifest(
            api_version,
            "ClusterRoleBinding",
            "reader",
            roleRef={"kind": "ClusterRole", "name": "reader"},
            subjects=subjects,
        ),
    )
    kubeconfig = server.as_service_account(NAMESPACE, "reader").kubeconfig
    assert "--kubeconfig" in cli("cluster", "check", status=2, KUBECONFIG=kubeconfig).stderr
    results = json.loads(cli("cluster", "check", "--kubeconfig", kubeconfig, "--json", status=1).stdout)
    assert len({result["check"] for result in results}) == 10
    for result in results:
        assert bool(result["fix"]) == (result["status"] != "ok") and "not checked" not in result["detail"]
