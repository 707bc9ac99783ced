"""A site's bundle: two kustomizations, its storage and its workloads, that make a hospital's namespace."""

import json
import re
from contextlib import suppress
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from pydantic import IPvAnyNetwork

from otoflow.cluster import kustomize
from otoflow.cluster.installation import Installation, TokenFactory
from otoflow.cluster.object_store.accounts import (
    KEY_IDS_SECRET,
    ROOT,
    AccessKey,
    index_key_ids,
    read_accounts,
)
from otoflow.cluster.object_store.external import ExternalStore, build_removal_patch
from otoflow.cluster.pull_secrets import add_pull_secret
from otoflow.data.site_manifest import Unit
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.flare.certificates import Kit, check_site_name, split_address
from otoflow.serialization import ImmutableModel, load_yaml
from otoflow.storage.store import write_atomically

STORAGE_DIRECTORY = "storage"
"""The bundle's subdirectory with the namespace and the volumes."""
_BASE_MANIFESTS = ("common", "isolated", "object-store", "site")
_ACCOUNTS_PATH = kustomize.MANIFESTS_DIRECTORY / "site/accounts.yaml"
_EXTERNAL_STORE_FILE = "external-store.yaml"


class SiteBundleOptions(ImmutableModel):
    name: str
    epsilon_budget: float
    privacy_unit: Unit = "patient"
    gpu: bool = False
    predictor: bool = False
    address: str | None = None
    """The federation server's HOST:PORT, for a site in another cluster."""
    networks: tuple[IPvAnyNetwork, ...] = ()
    """The networks that contain that host. A NetworkPolicy can name IP ranges, but not host names."""
    external_store: ExternalStore | None = None


def get_site_namespace(site: str) -> str:
    return f"otoflow-site-{site}"


def get_bundle_directory(installation: Installation, site: str) -> Path:
    return installation.directory / "sites" / check_site_name(site)


def add_site(installation: Installation, site: SiteBundleOptions, create_token: TokenFactory) -> Path:
    """Write a new site's bundle, and return its directory. No other kit is changed."""
    bundle = get_bundle_directory(installation, site.name)
    policy = _build_site_policy(site)
    egress_patches = _build_egress_patches(site)
    with installation.edit_site_expiries() as expiries:
        _check_name_unused(site.name, expiries)
        kit = installation.authority.issue_site(site.name, bundle / "kit", site.address)
        kustomize.create_secrets_directory(bundle)
        if site.external_store:
            write_atomically(bundle / _EXTERNAL_STORE_FILE, site.external_store.to_yaml().encode())
            site.external_store.write_policies(bundle, read_accounts(_ACCOUNTS_PATH))
        _write_manifests(bundle, installation.options.pull_secret)
        kustomize.write_yaml(
            bundle / "policy.yaml", "The hospital's own decisions: see docs/hospital.md.", policy
        )
        keys = _get_or_create_access_keys(bundle)
        secret_generators: list[dict[str, Any]] = [
            {"name": "kit", "files": kustomize.list_kit_files("kit")},
            {"name": "minio-passwords", "files": [f"passwords/{name}" for name in keys]},
            {"name": KEY_IDS_SECRET, "files": [f"passwords/{filename}" for filename in index_key_ids(keys)]},
        ]
        resources = ["manifests/site"]
        if site.predictor:
            token = create_token(bundle / "tokens.json", "operator")
            write_atomically(bundle / "passwords/operator", token.encode())
            secret_generators.append(
                {"name": "tokens", "files": ["tokens.json"], "options": kustomize.NO_NAME_SUFFIX_HASH}
            )
            resources.append("manifests/site/predictor")
        kustomize.write_kustomization(
            bundle,
            f"The hospital's to edit. Apply {STORAGE_DIRECTORY}/ first; deleting this one "
            "leaves the storage.",
            namespace=get_site_namespace(site.name),
            resources=resources,
            components=["manifests/site/gpu"] if site.gpu else [],
            images=kustomize.build_image_overrides(installation.options.images),
            patches=[
                *egress_patches,
                *(site.external_store.build_patches() if site.external_store else []),
            ],
            configMapGenerator=[{"name": "policy", "files": ["policy.yaml"]}],
            secretGenerator=secret_generators,
        )
        _write_storage(bundle)
        expiries[site.name] = kit.read_expiry_time()
    return bundle


def renew_site(installation: Installation, name: str, new_name: str | None = None) -> Kit:
    """Issue and return a new kit, and copy this release's manifests into the bundle.

    The namespace, passwords, policy and ledger are unchanged. Certificates are revoked by site name, so
    a compromised kit is renewed under a `new_name`.
    """
    bundle = get_bundle_directory(installation, name)
    new_name = new_name or name
    with installation.edit_site_expiries() as expiries:
        if new_name == name and name not in expiries:
            raise OtoflowError(
                f"there is no site {name}; the sites are {', '.join(expiries) or 'none'} "
                "(a removed site comes back with --as NEW-NAME)"
            )
        if new_name != name:
            _check_name_unused(new_name, expiries)
        renamed_bundle = get_bundle_directory(installation, new_name)
        if renamed_bundle.exists() and not bundle.exists():  # An interrupted renewal got this far.
            bundle = renamed_bundle
        address = Kit.open(bundle / "kit", "site").address
        expiries[new_name] = installation.authority.issue_site(
            new_name, bundle / "kit", address
        ).read_expiry_time()
        _write_manifests(bundle, installation.options.pull_secret)
        if KEY_IDS_SECRET not in (bundle / "kustomization.yaml").read_text():
            _add_store_settings_to_base(bundle, installation.options.images)
        if not (bundle / STORAGE_DIRECTORY).exists():
            _write_storage(bundle)
        if new_name != name:
            policy = re.sub(
                r"(?m)^name:.*$", f"name: {json.dumps(new_name)}", (bundle / "policy.yaml").read_text()
            )
            write_atomically(bundle / "policy.yaml", policy.encode())
            installation.revoke_site(name)
            bundle.rename(renamed_bundle)
            expiries.pop(name, None)
    return Kit.open(renamed_bundle / "kit")


def remove_site(installation: Installation, name: str) -> None:
    """Revoke the site's certificate. Its bundle is kept, for the passwords of its storage."""
    with installation.edit_site_expiries() as expiries:
        installation.revoke_site(name)
        expiries.pop(name, None)


def _get_or_create_access_keys(bundle: Path) -> dict[str, AccessKey]:
    return kustomize.get_or_create_access_keys(bundle / "passwords", [ROOT, *read_accounts(_ACCOUNTS_PATH)])


def _write_manifests(bundle: Path, pull_secret: str) -> None:
    """Copy this release's manifests into `bundle`, for its external store if it has one."""
    kustomize.copy_manifests(bundle / "manifests", _BASE_MANIFESTS)
    store_path = bundle / _EXTERNAL_STORE_FILE
    if store_path.exists():
        external_store = ExternalStore.from_yaml(store_path.read_bytes(), str(store_path))
        external_store.rewrite_manifests(bundle / "manifests")
    add_pull_secret(bundle / "manifests", pull_secret)


def _add_store_settings_to_base(bundle: Path, image_prefix: str) -> None:
    """Add the access key ids and the store's image, which a kustomization of release 0.2.0 lacks.

    They go in `manifests/`, because a hospital keeps its own kustomization when it upgrades.
    """
    key_ids = index_key_ids(_get_or_create_access_keys(bundle))
    path = bundle / "manifests/site/kustomization.yaml"
    base = load_yaml(path.read_bytes(), str(path))
    base["secretGenerator"] = [{"name": KEY_IDS_SECRET, "literals": kustomize.format_literals(key_ids)}]
    base["images"] = [{"name": "otoflow/object-store", "newName": f"{image_prefix}/object-store"}]
    kustomize.write_yaml(path, "Written by `otoflow site renew`. It holds access key ids.", base)


def _write_storage(bundle: Path) -> None:
    """Write the storage kustomization, in the bundle's namespace, which a renamed site keeps."""
    path = bundle / "kustomization.yaml"
    kustomize.write_kustomization(
        bundle / STORAGE_DIRECTORY,
        "The namespace and its volumes. Deleting this kustomization deletes the ledger and its replica.",
        namespace=load_yaml(path.read_bytes(), str(path))["namespace"],
        resources=["../manifests/site/storage"],
        patches=[build_removal_patch()] if (bundle / _EXTERNAL_STORE_FILE).exists() else [],
    )


def _check_name_unused(name: str, sites: dict[str, Any]) -> None:
    if name in sites:
        raise OtoflowError(f"site {name} already exists; edit its bundle, or run `otoflow site renew {name}`")


def _build_site_policy(site: SiteBundleOptions) -> dict[str, Any]:
    """Return the site's policy with every setting explicit, so that the administrator sees each one."""
    prefix = site.external_store.bucket_prefix if site.external_store else ""
    locations = {
        "source": f"s3://{prefix}images",
        "store": f"s3://{prefix}store",
        "ledger": "/var/lib/otoflow/ledger.sqlite",
    }
    options = site.model_dump(include={"name", "epsilon_budget", "privacy_unit"})
    options["auto_approve_epsilon"] = 0
    return SitePolicy.from_values(locations | options, f"site {site.name}").model_dump(mode="json")


def _build_egress_patches(site: SiteBundleOptions) -> list[dict[str, Any]]:
    """Return the NetworkPolicy patches that let the site connect to a server outside its cluster."""
    if not site.address:
        if site.networks:
            raise OtoflowError("--network says where the server at --address is; give both or neither")
        return []
    host, port = split_address(site.address)
    networks = site.networks
    with suppress(ValueError):
        networks = networks or (ip_network(host),)
    if not networks:
        raise OtoflowError(
            f"a network policy cannot name the host {host}; add its address, as in --network 192.0.2.7/32"
        )
    rule = {"to": [{"ipBlock": {"cidr": str(network)}} for network in networks], "ports": [{"port": port}]}
    patch = [{"op": "add", "path": "/spec/egress/-", "value": rule}]
    return [{"target": {"kind": "NetworkPolicy", "name": "site"}, "patch": json.dumps(patch)}]
