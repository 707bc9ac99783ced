"""Substitutes for a cluster's volumes, schemas, KServe controller, task pods and Prometheus."""

import gzip
import json
import secrets
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import yaml

from otoflow.cluster.installation import PIPELINES_NAMESPACE, SERVING_NAMESPACE
from otoflow.cluster.object_store.accounts import AccessKey
from otoflow.storage.s3 import BucketStore
from tests.cluster.end_to_end.kserve_controller import build_predictor_objects
from tests.cluster.end_to_end.kubectl import RESTRICTED_SECURITY_CONTEXT, require_condition, wait_until

PROMETHEUS_NAME = "otoflow-prometheus"


def install_schemas(kubectl, directory):
    for file in sorted(Path(directory).glob("*.yaml*")):
        text = gzip.decompress(file.read_bytes()).decode() if file.suffix == ".gz" else file.read_text()
        kubectl("apply", "--server-side", "-f", "-", stdin=text)
    wait_until(
        "the schemas", lambda: kubectl("wait", "--for=condition=Established", "crd", "--all", check=False)
    )


def create_volumes(kubectl, directory, count):
    """Create `count` hostPath volumes, for a node that is this machine and has no storage class."""
    for index in range(count):
        path = directory.resolve() / f"volume-{index}"
        path.mkdir(parents=True)
        path.chmod(0o777)
        spec = {
            "capacity": {"storage": "20Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": str(path)},
        }
        metadata = {"name": f"otoflow-{index}"}
        kubectl.apply([{"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}])


@contextmanager
def run_minio(kubectl, namespace, bucket):
    """Start MinIO with the Deployment name and volume of release 0.2.0, and yield a new bucket in it."""
    key = AccessKey("root", secrets.token_hex(20))
    manifest = Path(__file__).with_name("minio.yaml").read_text()
    manifest = manifest.replace("VERSION", version("otoflow")).replace("ROOT_SECRET", key.secret)
    kubectl("apply", "--server-side", "-n", namespace, "-f", "-", stdin=manifest)
    kubectl.wait_until_ready(namespace, "minio")
    with kubectl.forward_port(namespace, "deployment/minio", 9000) as url:
        key.create_client(url.removeprefix("http://")).make_bucket(bucket)
        yield BucketStore(f"s3://{bucket}", key.to_environment() | {"AWS_ENDPOINT_URL": url})


def simulate_kserve_controller(kubectl, service):
    kubectl.apply(
        build_predictor_objects(service, lambda kind, name: kubectl.get(SERVING_NAMESPACE, kind, name))
    )
    kubectl.wait_until_ready(SERVING_NAMESPACE, "otoflow-predictor")
    status = {"status": {"conditions": [{"type": "PredictorReady", "status": "True"}]}}
    patch = ["--subresource=status", "--type=merge", "-p", json.dumps(status)]
    kubectl("patch", "-n", SERVING_NAMESPACE, "inferenceservice/otoflow", *patch)


def start_task(kubectl, name, command):
    """Start a pod with what Kubeflow gives a task: the components' image, its settings and the admin kit."""
    container = {
        "name": "task",
        "image": f"otoflow/components:{version('otoflow')}",
        "command": ["sh", "-c", f"{command} || {{ tail -n 40 /tmp/otoflow/runs/*/run.log; exit 1; }}"],
        "envFrom": [
            {"configMapRef": {"name": "otoflow-pipeline"}},
            {"secretRef": {"name": "otoflow-pipeline"}},
        ],
        "securityContext": RESTRICTED_SECURITY_CONTEXT,
        "volumeMounts": [{"name": "kit", "mountPath": "/kit"}, {"name": "tmp", "mountPath": "/tmp"}],
    }
    volumes = [
        {"name": "kit", "secret": {"secretName": "otoflow-admin-kit"}},
        {"name": "tmp", "emptyDir": {}},
    ]
    kubectl("delete", "pod", "-n", PIPELINES_NAMESPACE, name, "--ignore-not-found", "--grace-period=1")
    spec = {"restartPolicy": "Never", "containers": [container], "volumes": volumes}
    kubectl.apply(
        [
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": name, "namespace": PIPELINES_NAMESPACE},
                "spec": spec,
            }
        ]
    )


def read_task_log(kubectl, name, expected_phase="Succeeded"):
    """Return the task's log, or None while it runs."""
    phase = kubectl.get(PIPELINES_NAMESPACE, "pod", name)["status"]["phase"]
    if phase in ("Pending", "Running"):
        return None
    output = kubectl("logs", "-n", PIPELINES_NAMESPACE, name)
    require_condition(phase == expected_phase, f"the task {name} {phase.lower()}:\n{output}")
    return output


def run_task(kubectl, name, command):
    start_task(kubectl, name, command)
    return wait_until(f"the task {name}", lambda: read_task_log(kubectl, name))


def start_prometheus(kubectl):
    """Start a Prometheus that scrapes the PodMonitor's pods and evaluates the PrometheusRules."""
    monitor = kubectl.get(SERVING_NAMESPACE, "podmonitor", "otoflow")["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    credentials = endpoint["authorization"]["credentials"]
    selector = monitor["selector"]["matchLabels"]
    # A headless Service lists the pods' addresses in DNS, so a replaced pod is scraped too.
    metadata = {"name": "metrics-targets", "namespace": SERVING_NAMESPACE}
    spec = {"clusterIP": "None", "selector": selector}
    kubectl.apply([{"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}])
    labels = ",".join(f"{name}={value}" for name, value in selector.items())
    container = kubectl.get(SERVING_NAMESPACE, "pods", "-l", labels)["items"][0]["spec"]["containers"][0]
    (port,) = (port["containerPort"] for port in container["ports"] if port["name"] == endpoint["port"])
    discovery = {"names": [f"metrics-targets.{SERVING_NAMESPACE}.svc.cluster.local"], "port": port}
    job = {
        "job_name": f"{SERVING_NAMESPACE}/otoflow",
        "metrics_path": endpoint["path"],
        "authorization": {"credentials_file": f"/token/{credentials['key']}"},
        "dns_sd_configs": [discovery | {"type": "A", "refresh_interval": "2s"}],
    }
    groups = [
        group
        for rule in kubectl.get(SERVING_NAMESPACE, "prometheusrules")["items"]
        for group in rule["spec"]["groups"]
    ]
    intervals = {"scrape_interval": "5s", "evaluation_interval": "5s"}
    files = {
        "config.yaml": {"global": intervals, "rule_files": ["rules.yaml"], "scrape_configs": [job]},
        "rules.yaml": {"groups": groups},
    }
    literals = [f"--from-literal={name}={yaml.safe_dump(content)}" for name, content in files.items()]
    kubectl("delete", "-n", SERVING_NAMESPACE, "configmap,deployment", PROMETHEUS_NAME, "--ignore-not-found")
    kubectl("create", "-n", SERVING_NAMESPACE, "configmap", PROMETHEUS_NAME, *literals)
    manifest = (
        Path(__file__).with_name("prometheus.yaml").read_text().replace("TOKEN_SECRET", credentials["name"])
    )
    kubectl("apply", "-n", SERVING_NAMESPACE, "-f", "-", stdin=manifest)
    kubectl.wait_until_ready(SERVING_NAMESPACE, PROMETHEUS_NAME)
