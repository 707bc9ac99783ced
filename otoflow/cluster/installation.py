"""The operator's directory: the platform's manifests, its secrets, and the sites' certificate authority.

This module never contacts a cluster. The operator applies the directory with kubectl.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

from filelock import FileLock
from pydantic import Field

from otoflow.cluster import kustomize
from otoflow.cluster.alerts import build_expiry_rules
from otoflow.cluster.monitoring_patches import (
    DEFAULT_PROMETHEUS_LABELS,
    LabelKey,
    LabelValue,
    NamespaceName,
    build_monitoring_patches,
)
from otoflow.cluster.object_store.accounts import KEY_IDS_SECRET, ROOT, index_key_ids, read_accounts
from otoflow.cluster.object_store.external import PLATFORM_ENDPOINT, ExternalStore, check_same_buckets
from otoflow.cluster.pull_secrets import SECRET_NAME_PATTERN, create_pull_secret_patches
from otoflow.errors import OtoflowError
from otoflow.flare.certificates import KIT_FILE, CertificateAuthority, Kit
from otoflow.serialization import VersionedDocument
from otoflow.storage.store import write_atomically

PLATFORM_NAMESPACE = "otoflow"
SERVING_NAMESPACE = "otoflow-serving"
PIPELINES_NAMESPACE = "otoflow-pipelines"
SERVER_ADDRESS = f"flare.{PLATFORM_NAMESPACE}.svc:8002"

TokenFactory = Callable[[Path, str], str]
"""Adds a named operator's token to a predictor's token file, and returns its secret."""

_BASE_MANIFESTS = (
    "common",
    "isolated",
    "monitoring",
    "object-store",
    "pipelines",
    "platform",
    "serving",
)
_ACCOUNTS_PATH = kustomize.MANIFESTS_DIRECTORY / "platform/accounts.yaml"


class InstallationOptions(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.installation"
    VERSION: ClassVar[int] = 1

    overlay: Literal["small", "production"] = "small"
    images: str = Field("otoflow", pattern=r"^[a-z0-9][a-z0-9.:_-]*(/[a-z0-9][a-z0-9._-]*)*$")
    """The prefix of each container image's name: a registry and a path in it."""
    owner: str = Field("user@example.com", min_length=1, max_length=254)
    """The Kubeflow user who owns the Profile. The default is a new Kubeflow's only user."""
    external_store: ExternalStore | None = Field(None, exclude_if=lambda store: store is None)
    """The S3 service that replaces the bundled store."""
    pull_secret: str = Field("", pattern=SECRET_NAME_PATTERN, exclude_if=lambda name: not name)
    """The Secret, in each namespace, with the credentials of the images' registry."""
    prometheus_labels: dict[LabelKey, LabelValue] = Field(
        DEFAULT_PROMETHEUS_LABELS, exclude_if=lambda labels: labels == DEFAULT_PROMETHEUS_LABELS
    )
    """The labels by which Prometheus selects PodMonitors and PrometheusRules."""
    grafana_namespace: NamespaceName | None = Field(None, exclude_if=lambda name: name is None)
    """The namespace of the dashboards' ConfigMaps, if it is not SERVING_NAMESPACE."""


class _CertificateExpiries(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.site-expiries"
    VERSION: ClassVar[int] = 1

    sites: dict[str, datetime] = Field(default_factory=dict)


class Installation:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._generated_directory = directory / "generated"
        self._options_path = directory / "choices.json"
        self._expiries_path = directory / "expiries.json"

    @property
    def exists(self) -> bool:
        return (self.directory / "kustomization.yaml").exists()

    @property
    def options(self) -> InstallationOptions:
        return (
            InstallationOptions.from_file(self._options_path)
            if self._options_path.exists()
            else InstallationOptions()
        )

    @property
    def authority(self) -> CertificateAuthority:
        return CertificateAuthority(self.directory / "authority")

    @property
    def site_expiries(self) -> dict[str, datetime]:
        return (
            _CertificateExpiries.from_file(self._expiries_path).sites if self._expiries_path.exists() else {}
        )

    def write(self, create_token: TokenFactory, *, buckets_copied: bool = False, **changes: object) -> None:
        """Create the directory, or upgrade it to this release.

        Secrets, kits and the operator's edits are kept. `changes` overrides the stored options, but changes
        the store only with `buckets_copied`.
        """
        options = InstallationOptions.from_values(dict(self.options) | changes, "the installation")
        if self.exists and not buckets_copied:
            check_same_buckets(self.options.external_store, options.external_store)
        if not self._options_path.exists() and any(self.directory.glob("[!.]*")):
            raise OtoflowError(f"{self.directory} holds other files; name a new or empty directory")
        with FileLock(kustomize.create_secrets_directory(self.directory) / ".lock"):
            self._write_missing_files(options, create_token)

    def _write_missing_files(self, options: InstallationOptions, create_token: TokenFactory) -> None:
        """Write missing files. Each condition tests a step's last file, to repeat a partial step."""
        write_atomically(self._options_path, options.to_json())
        if not self.exists and not (self.directory / "authority/authority.json").exists():
            CertificateAuthority.create(self.directory / "authority", SERVER_ADDRESS)
        if not (self._generated_directory / "admin-kit" / KIT_FILE).exists():
            self._issue_platform_kits()
        token_path = self.directory / "passwords/prometheus"
        if not token_path.exists():
            write_atomically(token_path, create_token(self.directory / "tokens.json", "prometheus").encode())
        overlays = ("overlays/small", "overlays/production")
        kustomize.copy_manifests(self._generated_directory / "manifests", _BASE_MANIFESTS + overlays)
        if options.external_store:
            options.external_store.rewrite_manifests(self._generated_directory / "manifests")
            options.external_store.write_policies(self.directory, read_accounts(_ACCOUNTS_PATH))
        self._write_generated_manifests(options)
        self._write_expiries(self.site_expiries)
        if not self.exists:
            tokens = {"name": "tokens", "namespace": SERVING_NAMESPACE, "files": ["tokens.json"]}
            kustomize.write_kustomization(
                self.directory,
                "Yours to add patches to. otoflow rewrites generated/, but never this file.",
                resources=["generated"],
                secretGenerator=[tokens | {"options": kustomize.NO_NAME_SUFFIX_HASH}],
            )

    @contextmanager
    def edit_site_expiries(self) -> Iterator[dict[str, datetime]]:
        """Lock the directory and yield the sites' certificate expiry times, which are saved afterwards."""
        if not self.exists:
            raise OtoflowError(
                f"{self.directory} holds no installation; name the directory of `otoflow cluster init`"
            )
        with FileLock(self.directory / ".lock"):
            expiries = self.site_expiries
            yield expiries
            self._write_expiries(expiries)

    def renew_certificates(self) -> datetime:
        """Reissue the server's and coordinator's certificates only, and return their expiry."""
        with self.edit_site_expiries():
            return self._issue_platform_kits().read_expiry_time()

    def revoke_site(self, site: str) -> None:
        """Revoke `site`, and reissue the server's kit with the new revocation list."""
        self.authority.remove_site(site)
        self.authority.issue_server(self._generated_directory / "server-kit")

    def _issue_platform_kits(self) -> Kit:
        self.authority.issue_server(self._generated_directory / "server-kit")
        return self.authority.issue_admin(self._generated_directory / "admin-kit")

    def _write_expiries(self, sites: dict[str, datetime]) -> None:
        members = {f"site {name}": expiry for name, expiry in sorted(sites.items())}
        for member, kit in {"the server": "server-kit", "the coordinator": "admin-kit"}.items():
            members[member] = Kit.open(self._generated_directory / kit).read_expiry_time()
        kustomize.write_yaml(
            self._generated_directory / "expiries.yaml", "Written by otoflow.", build_expiry_rules(members)
        )
        write_atomically(self._expiries_path, _CertificateExpiries(sites=sites).to_json())

    def _write_generated_manifests(self, options: InstallationOptions) -> None:
        owner_paths = {"Profile": "/spec/owner/name", "Namespace": "/metadata/annotations/owner"}
        kustomize.write_kustomization(
            self._generated_directory,
            "Written by `otoflow cluster init`. It holds passwords.",
            resources=[f"manifests/overlays/{options.overlay}", "expiries.yaml"],
            images=kustomize.build_image_overrides(options.images),
            patches=[
                {
                    "target": {"kind": kind, "name": PIPELINES_NAMESPACE},
                    "patch": json.dumps([{"op": "replace", "path": path, "value": options.owner}]),
                }
                for kind, path in owner_paths.items()
            ]
            + build_monitoring_patches(options.prometheus_labels, options.grafana_namespace)
            + create_pull_secret_patches(options.pull_secret)
            + (options.external_store.build_patches() if options.external_store else []),
            secretGenerator=self._build_secret_generators(options),
        )

    def _build_secret_generators(self, options: InstallationOptions) -> list[dict[str, Any]]:
        password_directory = self.directory / "passwords"
        keys = kustomize.get_or_create_access_keys(
            password_directory / "minio", [ROOT, *read_accounts(_ACCOUNTS_PATH)]
        )
        mlflow_passwords = kustomize.get_or_create_passwords(
            password_directory / "mlflow", ["admin", "pipeline", "deployer"]
        )
        service_passwords = kustomize.get_or_create_passwords(
            password_directory, ["postgres", "mlflow-sessions", "prometheus"]
        )

        def get_mlflow_credentials(user: str) -> dict[str, str]:
            return {"MLFLOW_TRACKING_USERNAME": user, "MLFLOW_TRACKING_PASSWORD": mlflow_passwords[user]}

        def create_secret(
            namespace: str, name: str, values: dict[str, str], **generator_options: object
        ) -> dict[str, Any]:
            return {
                "name": name,
                "namespace": namespace,
                "literals": kustomize.format_literals(values),
                "options": generator_options,
            }

        endpoint = urlsplit(options.external_store.endpoint if options.external_store else PLATFORM_ENDPOINT)
        s3_annotations = {
            "serving.kserve.io/s3-endpoint": endpoint.netloc,
            "serving.kserve.io/s3-usehttps": str(int(endpoint.scheme == "https")),
        }
        key_secrets = {name: key.secret for name, key in keys.items()}
        store_secrets = [
            create_secret(PLATFORM_NAMESPACE, "minio-passwords", key_secrets),
            create_secret(PLATFORM_NAMESPACE, KEY_IDS_SECRET, index_key_ids(keys)),
        ]
        session_key = {"MLFLOW_FLASK_SERVER_SECRET_KEY": service_passwords["mlflow-sessions"]}
        pipeline_credentials = keys["pipeline"].to_environment() | get_mlflow_credentials("pipeline")
        admin_kit = {
            "name": "otoflow-admin-kit",
            "namespace": PIPELINES_NAMESPACE,
            "options": kustomize.NO_NAME_SUFFIX_HASH,
        }
        return [
            *([] if options.external_store else store_secrets),
            create_secret(PLATFORM_NAMESPACE, "postgres", {"password": service_passwords["postgres"]}),
            create_secret(PLATFORM_NAMESPACE, "mlflow-passwords", mlflow_passwords),
            create_secret(PLATFORM_NAMESPACE, "mlflow", keys["mlflow"].to_environment() | session_key),
            create_secret(SERVING_NAMESPACE, "deployer", get_mlflow_credentials("deployer")),
            create_secret(
                SERVING_NAMESPACE,
                "predictor",
                keys["predictor"].to_environment(),
                annotations=s3_annotations,
                **kustomize.NO_NAME_SUFFIX_HASH,
            ),
            create_secret(
                SERVING_NAMESPACE,
                "prometheus",
                {"token": service_passwords["prometheus"]},
                **kustomize.NO_NAME_SUFFIX_HASH,
            ),
            create_secret(
                PIPELINES_NAMESPACE, "otoflow-pipeline", pipeline_credentials, **kustomize.NO_NAME_SUFFIX_HASH
            ),
            {
                "name": "server-kit",
                "namespace": PLATFORM_NAMESPACE,
                "files": kustomize.list_kit_files("server-kit"),
            },
            admin_kit | {"files": kustomize.list_kit_files("admin-kit")},
        ]
