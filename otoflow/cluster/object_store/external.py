"""An existing S3 service in place of the bundled store."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, IPvAnyNetwork

from otoflow.cluster.object_store.accounts import Account
from otoflow.errors import OtoflowError
from otoflow.serialization import ImmutableModel
from otoflow.storage.store import write_atomically

PLATFORM_ENDPOINT = "http://minio.otoflow.svc:9000"
_BUNDLED_ENDPOINTS = (PLATFORM_ENDPOINT, "http://minio:9000")


class ExternalStore(ImmutableModel):
    endpoint: str = Field(pattern=r"^https?://[A-Za-z0-9][A-Za-z0-9.-]*(:[1-9][0-9]{0,3}|:[1-5][0-9]{4})?$")
    networks: tuple[IPvAnyNetwork, ...] = Field(min_length=1)
    """The addresses of `endpoint`. A NetworkPolicy cannot name a host."""
    bucket_prefix: str = Field("", pattern=r"^([a-z0-9][a-z0-9-]{0,47})?$")
    """Prepended to each bucket's name, since names are shared by all of a service's users."""

    def rewrite_manifests(self, directory: Path) -> None:
        """Replace the bundled store's endpoint and bucket names in the copy of the manifests."""
        for path in directory.rglob("*.yaml"):
            text = path.read_text().replace("s3://", f"s3://{self.bucket_prefix}")
            for bundled_endpoint in _BUNDLED_ENDPOINTS:
                text = text.replace(bundled_endpoint, self.endpoint)
            path.write_text(text)

    def write_policies(self, directory: Path, accounts: Mapping[str, Account]) -> None:
        """Write each account's IAM policy to `directory/s3-policies`, for the service's administrator."""
        for name, account in accounts.items():
            policy = account.build_policy(self.bucket_prefix)
            write_atomically(directory / f"s3-policies/{name}.json", json.dumps(policy, indent=2).encode())

    def build_patches(self) -> list[dict[str, Any]]:
        """Return the Kustomize patches that remove the bundled store and let its clients reach this one."""
        url = urlsplit(self.endpoint)
        rule = {
            "to": [{"ipBlock": {"cidr": str(network)}} for network in self.networks],
            "ports": [{"port": url.port or {"http": 80, "https": 443}[url.scheme]}],
        }
        egress_patch = {
            "target": {"kind": "NetworkPolicy", "name": "mlflow|predictor|site"},
            "patch": json.dumps([{"op": "add", "path": "/spec/egress/-", "value": rule}]),
        }
        return [build_removal_patch(), egress_patch]


def check_same_buckets(current: ExternalStore | None, requested: ExternalStore | None) -> None:
    """Raise OtoflowError if `requested` names other buckets than `current`. None is the bundled store."""
    current_location, requested_location = (
        f"{store.endpoint}/{store.bucket_prefix}*" if store else "the bundled store"
        for store in (current, requested)
    )
    if current_location != requested_location:
        raise OtoflowError(
            f"this installation's data is in {current_location}, and {requested_location} would start "
            "without it; copy the buckets as in docs/backup.md, then add --buckets-copied"
        )


def build_removal_patch() -> dict[str, Any]:
    """Return the Kustomize patch that removes the bundled store's objects, which are all named minio."""
    patch = {"$patch": "delete", "kind": "Service", "metadata": {"name": "minio"}}
    return {"target": {"name": "minio"}, "patch": json.dumps(patch)}
