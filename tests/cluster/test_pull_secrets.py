import shutil

import pytest
import yaml

from otoflow.cluster.bundles import SiteBundleOptions, add_site, renew_site
from otoflow.cluster.installation import InstallationOptions
from otoflow.errors import OtoflowError
from otoflow_cli.commands.cluster import create_operator_token

EXPECTED_REFERENCES = [{"name": "registry"}]


def test_every_pod_of_the_platform_and_its_sites_has_the_pull_secret(cluster_objects, pod_templates):
    """kubernetes/kubernetes, plugin/pkg/admission/serviceaccount/admission.go: a pod without pull secrets
    inherits those of its service account.
    """
    accounts = {
        "{namespace}/{name}".format(**manifest["metadata"]): manifest
        for manifest in cluster_objects
        if manifest["kind"] == "ServiceAccount"
    }
    for name, template in pod_templates.items():
        account_name = f"{name.partition('/')[0]}/{template['spec'].get('serviceAccountName')}"
        references = template["spec"].get("imagePullSecrets") or accounts[account_name]["imagePullSecrets"]
        assert references == EXPECTED_REFERENCES, name


def test_every_task_of_the_installations_pipelines_has_the_pull_secret(production_installation):
    """kubeflow/pipelines, backend/src/v2/driver/k8s.go: `extendPodSpecPatch` reads `imagePullSecret`."""
    paths = list(production_installation.glob("pipelines/*.yaml"))
    assert paths
    for path in paths:
        spec, platform = yaml.load_all(path.read_bytes(), yaml.CSafeLoader)
        pod_settings = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
        for name in spec["deploymentSpec"]["executors"]:
            assert pod_settings[name]["imagePullSecret"] == [{"secretName": "registry"}]


def test_renewed_manifests_bring_the_pull_secret_to_an_existing_site(
    installation, build_kustomization, tmp_path
):
    site = SiteBundleOptions(name="north", epsilon_budget=8, predictor=True)
    bundle = add_site(installation, site, create_operator_token)
    hospital_copy = shutil.copytree(bundle, tmp_path / "hospital")
    installation.write(create_operator_token, pull_secret="registry")
    renew_site(installation, "north")
    shutil.copytree(bundle / "manifests", hospital_copy / "manifests", dirs_exist_ok=True)
    references = {
        manifest["metadata"]["name"]: manifest["spec"]["template"]["spec"].get("imagePullSecrets")
        for manifest in build_kustomization(hospital_copy)
        if manifest["kind"] == "Deployment"
    }
    assert references == dict.fromkeys(["minio", "predictor", "site"], EXPECTED_REFERENCES)


def test_an_invalid_secret_name_is_rejected():
    with pytest.raises(OtoflowError, match="pull_secret"):
        InstallationOptions.from_values({"pull_secret": "My secret"}, "the options")
