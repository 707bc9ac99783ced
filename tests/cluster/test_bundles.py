"""Installing, and adding, renewing and removing sites."""

import shutil

import pytest
import yaml

from otoflow.cluster.bundles import SiteBundleOptions, add_site, remove_site, renew_site
from otoflow.cluster.installation import Installation
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.flare.certificates import Kit
from otoflow_cli.commands.cluster import create_operator_token


def add_test_site(installation, name, **choices):
    return add_site(
        installation, SiteBundleOptions(name=name, **{"epsilon_budget": 8} | choices), create_operator_token
    )


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and not path.name.endswith(".lock"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def find_changed_files(before, after):
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def read_expiry_rules(installation):
    manifest = yaml.safe_load((installation.directory / "generated/expiries.yaml").read_bytes())
    (group,) = manifest["spec"]["groups"]
    return {rule["labels"]["member"]: rule["expr"] for rule in group["rules"]}


def test_installing_again_keeps_every_secret_and_edit(installation, production_installation):
    add_test_site(installation, "north")
    with (installation.directory / "kustomization.yaml").open("a") as file:
        file.write("commonAnnotations: {team: ent}\n")
    before = read_files(installation.directory)
    installation.write(create_operator_token)
    assert read_files(installation.directory) == before
    installation.write(create_operator_token, overlay="production")
    assert find_changed_files(before, read_files(installation.directory)) == {
        "choices.json",
        "generated/kustomization.yaml",
    }
    assert before["passwords/minio/root"] != (production_installation / "passwords/minio/root").read_bytes()
    assert installation.directory.stat().st_mode & 0o077 == 0


def test_a_directory_with_other_files_is_refused_and_unchanged(tmp_path):
    (tmp_path / "kustomization.yaml").write_text("mine")
    with pytest.raises(OtoflowError, match="holds other files"):
        Installation(tmp_path).write(create_operator_token)
    assert read_files(tmp_path) == {"kustomization.yaml": b"mine"}


def test_adding_and_removing_a_site_changes_no_other_site(installation):
    north = add_test_site(installation, "north")
    before, platform = read_files(north), read_files(installation.directory / "generated")
    south = add_test_site(installation, "south")
    assert find_changed_files(platform, read_files(installation.directory / "generated")) == {"expiries.yaml"}
    assert (
        read_expiry_rules(installation)["site south"]
        == f"vector({Kit.open(south / 'kit').read_expiry_time().timestamp():.0f})"
    )
    south_files = read_files(south)
    remove_site(installation, "south")
    assert (read_files(north), read_files(south)) == (before, south_files)
    assert Kit.open(installation.directory / "generated/server-kit").removed_sites == ("south",)
    assert set(read_expiry_rules(installation)) == {"site north", "the server", "the coordinator"}
    with pytest.raises(OtoflowError, match="was removed"):
        add_test_site(installation, "south")


def test_renewal_changes_the_certificate_alone_and_restarts_the_site(installation, build_kustomization):
    bundle = add_test_site(installation, "north", address="192.0.2.7:8002")
    before, built = read_files(bundle), build_kustomization(bundle)
    assert renew_site(installation, "north").address == "192.0.2.7:8002"
    assert find_changed_files(before, read_files(bundle)) == {"kit/cert.pem", "kit/key.pem"}
    assert sorted(manifest["kind"] for manifest in build_kustomization(bundle) if manifest not in built) == [
        "Deployment",
        "Secret",
    ]


def test_a_leaked_kit_is_revoked_and_the_ledger_is_kept(installation, build_kustomization):
    def list_storage_objects(bundle):
        return [
            manifest
            for manifest in build_kustomization(bundle) + build_kustomization(bundle / "storage")
            if manifest["kind"] == "PersistentVolumeClaim" or "minio" in manifest["metadata"]["name"]
        ]

    before = list_storage_objects(add_test_site(installation, "north", epsilon_budget=3))
    bundle = renew_site(installation, "north", "north-2").directory.parent
    policy = SitePolicy.load(bundle / "policy.yaml")
    assert (policy.name, policy.epsilon_budget, list_storage_objects(bundle)) == ("north-2", 3, before)
    assert Kit.open(installation.directory / "generated/server-kit").removed_sites == ("north",)


def test_deleting_a_bundle_leaves_the_ledger_and_its_replica(installation, kube_apiserver):
    bundle = add_test_site(installation, "deleted")
    for directory in (bundle / "storage", bundle):
        kube_apiserver.run_kubectl("apply", "--server-side", "-k", directory)
    kube_apiserver.run_kubectl("delete", "--wait=false", "-k", bundle)
    namespace = "otoflow-site-deleted"
    listing = kube_apiserver.run_kubectl("get", "deployments,pvc", "-n", namespace, "-o", "yaml").stdout
    remaining = [
        *yaml.safe_load(listing)["items"],
        kube_apiserver.request(f"/api/v1/namespaces/{namespace}")[1],
    ]
    assert [item["metadata"]["name"] for item in remaining] == ["ledger", "minio", namespace]
    assert not any("deletionTimestamp" in item["metadata"] for item in remaining)


def test_renewal_recreates_the_storage_kustomization_of_a_renamed_bundle(installation, build_kustomization):
    storage = build_kustomization(add_test_site(installation, "north") / "storage")
    bundle = renew_site(installation, "north", "north-2").directory.parent
    shutil.rmtree(bundle / "storage")
    renew_site(installation, "north-2")
    assert build_kustomization(bundle / "storage") == storage


def test_a_new_sites_policy_lists_secure_aggregation_as_refused(installation):
    policy = yaml.safe_load((add_test_site(installation, "north") / "policy.yaml").read_text())
    assert (policy["peer_keys"], policy["min_honest_sites"]) == ({}, None)


def test_a_new_site_asks_for_approval_of_every_run(installation):
    assert SitePolicy.load(add_test_site(installation, "north") / "policy.yaml").auto_approve_epsilon == 0


def test_platform_renewal_changes_no_site_certificate(installation):
    add_test_site(installation, "north")
    before = read_files(installation.directory)
    installation.renew_certificates()
    certificates = {
        "generated/server-kit/cert.pem",
        "generated/admin-kit/cert.pem",
        "generated/admin-kit/key.pem",
    }
    assert (
        find_changed_files(before, read_files(installation.directory)) - {"generated/expiries.yaml"}
        == certificates
    )


def test_a_bundle_builds_outside_the_installation(production_installation, build_kustomization, tmp_path):
    moved = shutil.copytree(production_installation / "sites/south", tmp_path / "at the hospital")
    built = build_kustomization(moved) + build_kustomization(moved / "storage")
    assert {manifest["metadata"].get("namespace", manifest["metadata"]["name"]) for manifest in built} == {
        "otoflow-site-south"
    }
    assert "'nvidia.com/gpu': 1" in str(built)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("../North", {}, "cannot name a site"),
        ("north", {}, "already exists"),
        ("south", {"epsilon_budget": 0}, "epsilon_budget"),
        ("south", {"address": "flare.example"}, "HOST:PORT"),
        ("south", {"address": "flare.example:8002"}, "--network"),
        ("south", {"networks": ["192.0.2.7/32"]}, "--address"),
    ],
)
def test_an_invalid_option_is_reported_and_changes_nothing(installation, name, options, message):
    add_test_site(installation, "north")
    before = read_files(installation.directory)
    with pytest.raises(OtoflowError, match=message):
        add_test_site(installation, name, **options)
    assert read_files(installation.directory) == before


def test_the_commands_need_no_setting(cli, home):
    applied = [line.split()[-1] for line in cli("site", "add", "north", "--budget", 8).stdout.splitlines()]
    assert applied[:2] == [f"{home}/cluster/sites/north/storage", f"{home}/cluster/sites/north"]
    assert "the sites are north" in cli("site", "renew", "nord", status=1).stderr
    cli("site", "remove", "north")
    assert Installation(home / "cluster").authority.sites == ()
