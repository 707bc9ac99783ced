"""The store's settings in an installation and in a bundle: keys, upgrades and an external service."""

import base64
import json
import shutil

import pytest
import yaml

from otoflow.cluster.bundles import SiteBundleOptions, add_site, renew_site
from otoflow.cluster.installation import Installation
from otoflow.errors import OtoflowError
from otoflow_cli.commands.cluster import create_operator_token
from otoflow_cli.commands.store_options import parse_store_options

EXTERNAL_STORE = parse_store_options("https://s3.example:9021/", ["192.0.2.0/28"], "ent-")
SITE = SiteBundleOptions(name="north", epsilon_budget=8, predictor=True)


def test_every_access_key_id_is_unique_and_private(production_installation):
    paths = list(production_installation.rglob("passwords/**/*.id"))
    assert len({path.read_text() for path in paths}) == len(paths) == 5 + 4 + 4
    assert not any(path.stat().st_mode & 0o077 for path in paths)


def test_a_bundle_of_0_2_0_is_upgraded_by_copying_the_renewed_manifests(
    installation, build_kustomization, tmp_path
):
    installation.write(create_operator_token, images="images.example/ent")
    bundle = add_site(installation, SITE, create_operator_token)
    kustomization = yaml.safe_load(
        (bundle / "kustomization.yaml").read_text().replace("object-store", "minio")
    )
    generators = kustomization["secretGenerator"]
    generators[:] = [generator for generator in generators if generator["name"] != "access-key-ids"]
    (bundle / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    for path in bundle.glob("passwords/*.id"):
        path.unlink()
    hospital_copy = shutil.copytree(bundle, tmp_path / "hospital")

    renew_site(installation, "north")
    shutil.copytree(bundle / "manifests", hospital_copy / "manifests", dirs_exist_ok=True)
    objects = {
        (entry["kind"], entry["metadata"]["name"]): entry for entry in build_kustomization(hospital_copy)
    }
    store_pod = objects["Deployment", "minio"]["spec"]["template"]["spec"]
    assert store_pod["containers"][0]["image"].startswith("images.example/ent/object-store:")
    assert store_pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "minio"}
    for name in ("site", "predictor"):
        variables = objects["Deployment", name]["spec"]["template"]["spec"]["containers"][0]["env"]
        (variable,) = (entry for entry in variables if entry["name"] == "AWS_ACCESS_KEY_ID")
        reference = variable["valueFrom"]["secretKeyRef"]
        key_id = base64.b64decode(objects["Secret", reference["name"]]["data"][reference["key"]])
        assert key_id == (bundle / f"passwords/{name}.id").read_bytes()


def test_an_external_store_replaces_the_bundled_one_everywhere(build_kustomization, tmp_path):
    installation = Installation(tmp_path / "cluster")
    installation.write(create_operator_token, overlay="production", external_store=EXTERNAL_STORE)
    installation.write(create_operator_token)
    bundle = add_site(installation, SITE.replace(external_store=EXTERNAL_STORE), create_operator_token)
    renew_site(installation, "north")

    directories = (installation.directory, bundle, bundle / "storage")
    objects = [entry for directory in directories for entry in build_kustomization(directory)]
    assert "minio" not in [entry["metadata"]["name"] for entry in objects]
    text = json.dumps(objects)
    assert "//minio" not in text and text.count("s3://") == text.count("s3://ent-") > 0
    rule = {"to": [{"ipBlock": {"cidr": "192.0.2.0/28"}}], "ports": [{"port": 9021}]}
    clients = [
        entry["metadata"]["name"] for entry in objects if rule in entry.get("spec", {}).get("egress", [])
    ]
    assert sorted(clients) == ["mlflow", "predictor", "predictor", "site"]
    policy = (installation.directory / "s3-policies/predictor.json").read_text()
    assert "arn:aws:s3:::ent-store/feedback/*" in policy


def test_an_installation_changes_its_store_only_after_the_buckets_were_copied(installation):
    with pytest.raises(OtoflowError, match=r"data is in the bundled store.*--buckets-copied"):
        installation.write(create_operator_token, external_store=EXTERNAL_STORE)
    assert installation.options.external_store is None
    installation.write(create_operator_token, buckets_copied=True, external_store=EXTERNAL_STORE)
    installation.write(
        create_operator_token, external_store=EXTERNAL_STORE.replace(networks=["192.0.2.16/28"])
    )
    with pytest.raises(OtoflowError, match="--buckets-copied"):
        installation.write(
            create_operator_token, external_store=EXTERNAL_STORE.replace(bucket_prefix="other-")
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("https://s3.example", None, None), "--s3-network"),
        ((None, None, "ent-"), "--s3-endpoint"),
        (('https://s3.example", x: "', ["192.0.2.7"], None), "endpoint"),
        (("https://s3.example", ["192.0.2.7"], "Ent/"), "bucket_prefix"),
    ],
)
def test_an_invalid_store_option_is_reported(options, message):
    with pytest.raises(OtoflowError, match=message):
        parse_store_options(*options)
