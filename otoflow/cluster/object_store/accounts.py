"""The store's accounts: their permissions, as IAM policies, and their keys."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from minio import Minio

from otoflow.errors import OtoflowError
from otoflow.serialization import ImmutableModel, load_yaml

ROOT = "root"
"""The administrator of the bundled server."""
KEY_IDS_SECRET = "access-key-ids"

_READ_ACTIONS = ["s3:GetObject"]
_WRITE_ACTIONS = ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload", "s3:ListMultipartUploadParts"]
_SEAWEEDFS_MULTIPART_ACTIONS = ["s3:CreateMultipartUpload", "s3:UploadPart", "s3:CompleteMultipartUpload"]


class Account(ImmutableModel):
    """Each location is `bucket` or `bucket/prefix`. Write access includes read access."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()

    def list_buckets(self) -> set[str]:
        return {location.partition("/")[0] for location in self.read + self.write}

    def build_policy(self, bucket_prefix: str = "") -> dict[str, Any]:
        """Return the account's policy in AWS's IAM language, with `bucket_prefix` before each bucket name."""
        statements = []
        for location in self.read + self.write:
            bucket, _, prefix = f"{bucket_prefix}{location}".partition("/")
            condition = {"Condition": {"StringLike": {"s3:prefix": [f"{prefix}/*"]}}} if prefix else {}
            actions = _READ_ACTIONS + _WRITE_ACTIONS if location in self.write else _READ_ACTIONS
            statements += [
                _build_statement(["s3:GetBucketLocation"], bucket),
                _build_statement(["s3:ListBucket"], bucket) | condition,
                _build_statement(actions, f"{bucket_prefix}{location}/*"),
            ]
        return {"Version": "2012-10-17", "Statement": statements}

    def build_seaweedfs_policy(self) -> dict[str, Any]:
        """Return the same permissions in the dialect of SeaweedFS 4.18.

        It authorises a listing against `bucket/prefix` and DeleteObjects against `bucket`, and has its own
        actions for a multipart upload.
        """
        policy = self.build_policy()
        for location in self.read + self.write:
            policy["Statement"].append(_build_statement(["s3:ListBucket"], f"{location}/*"))
        for location in self.write:
            policy["Statement"].append(_build_statement(_SEAWEEDFS_MULTIPART_ACTIONS, f"{location}/*"))
            if "/" not in location:
                policy["Statement"].append(_build_statement(["s3:DeleteObject"], location))
        return policy


def _build_statement(actions: list[str], resource: str) -> dict[str, Any]:
    return {"Effect": "Allow", "Action": actions, "Resource": [f"arn:aws:s3:::{resource}"]}


def read_accounts(path: Path) -> dict[str, Account]:
    """Return the accounts in the YAML file at `path`, by name."""
    entries = load_yaml(path.read_bytes(), str(path))
    return {name: Account.from_values(entry, f"{path}: {name}") for name, entry in entries.items()}


class AccessKey(NamedTuple):
    key_id: str
    secret: str

    def to_environment(self) -> dict[str, str]:
        return {"AWS_ACCESS_KEY_ID": self.key_id, "AWS_SECRET_ACCESS_KEY": self.secret}

    def create_client(self, address: str) -> Minio:
        """Return a client of the plain-HTTP server at `address` (HOST:PORT)."""
        return Minio(address, access_key=self.key_id, secret_key=self.secret, secure=False)


def get_key_id_filename(account_name: str) -> str:
    return f"{account_name}.id"


def index_key_ids(keys: Mapping[str, AccessKey]) -> dict[str, str]:
    """Return the data of the Secret `KEY_IDS_SECRET`: each key's id by its file name."""
    return {get_key_id_filename(name): key.key_id for name, key in keys.items()}


def read_access_key(directory: Path, account_name: str) -> AccessKey:
    """Return the key whose id is in `directory/NAME.id` and whose secret is in `directory/NAME`."""
    values = []
    for path in (directory / get_key_id_filename(account_name), directory / account_name):
        value = path.read_text()
        if not re.fullmatch(r"\S{8,128}", value):
            raise OtoflowError(f"{path} must hold 8 to 128 characters, with no space or line break")
        values.append(value)
    return AccessKey(*values)
