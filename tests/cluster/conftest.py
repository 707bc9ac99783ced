import subprocess

import pytest
import yaml

from otoflow.cluster.bundles import SiteBundleOptions, add_site
from otoflow.cluster.installation import Installation
from otoflow_cli.commands.cluster import create_operator_token
from otoflow_serving.deployer.storage_initializer import add_storage_initializer
from tests.cluster.end_to_end.kserve_controller import build_predictor_objects


@pytest.fixture(scope="session")
def build_kustomization(find_program):
    """`build_kustomization(directory)` returns the objects that Kustomize builds."""

    def run_kustomize(directory):
        process = subprocess.run(
            [find_program("kubectl"), "kustomize", directory], capture_output=True, text=True
        )
        assert (process.returncode, process.stderr) == (0, "")
        return list(yaml.load_all(process.stdout, yaml.CSafeLoader))

    return run_kustomize


@pytest.fixture(scope="session")
def production_installation(cli, tmp_path_factory):
    """A production installation with two sites. South has every option, and is for another cluster."""
    directory = tmp_path_factory.mktemp("installed") / "cluster"
    options = ["--overlay", "production", "--images", "images.example:5000/ent", "--owner", 'o"neil: {x}']
    options += ["--pull-secret", "registry"]
    cli("cluster", "init", "--folder", directory, *options)
    add_site(
        Installation(directory), SiteBundleOptions(name="north", epsilon_budget=8), create_operator_token
    )
    options = ["--gpu", "--predictor", "--address", "flare.example:443", "--network", "192.0.2.0/28"]
    cli("site", "add", "south", "--budget", 8, "--folder", directory, *options)
    return directory


@pytest.fixture(scope="session")
def cluster_objects(production_installation, build_kustomization):
    """Every object in the cluster after the directories are applied and a version is promoted."""
    directories = ("", "sites/north/storage", "sites/north", "sites/south/storage", "sites/south")
    manifests = [
        manifest for name in directories for manifest in build_kustomization(production_installation / name)
    ]

    def find_object(kind, name):
        return next(
            manifest
            for manifest in manifests
            if (manifest["kind"], manifest["metadata"]["name"][: len(name)]) == (kind, name)
            and manifest["metadata"].get("namespace") in (None, "otoflow-serving")
        )

    service = yaml.safe_load(find_object("ConfigMap", "inferenceservice")["data"]["inferenceservice.yaml"])
    service["metadata"]["namespace"] = "otoflow-serving"
    service["spec"]["predictor"]["model"]["storageUri"] = "s3://otoflow-models/1/data/model"
    runtime = find_object("ServingRuntime", "otoflow")
    service["spec"]["predictor"] = add_storage_initializer(service["spec"]["predictor"], runtime)
    return [*manifests, service, *build_predictor_objects(service, find_object)]


@pytest.fixture(scope="session")
def pod_templates(cluster_objects):
    """Each Deployment's pod template, by `namespace/name`."""
    return {
        "{namespace}/{name}".format(**manifest["metadata"]): manifest["spec"]["template"]
        for manifest in cluster_objects
        if manifest["kind"] == "Deployment"
    }


@pytest.fixture
def installation(tmp_path):
    """A new installation that a test may change."""
    new_installation = Installation(tmp_path / "cluster")
    new_installation.write(create_operator_token)
    return new_installation
