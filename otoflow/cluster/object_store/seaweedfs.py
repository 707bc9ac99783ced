"""A single-node SeaweedFS whose ports are all on loopback, because only its S3 port authenticates."""

import array
import fcntl
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import urllib3
from minio import Minio

from otoflow.cluster.object_store.accounts import ROOT, AccessKey, Account
from otoflow.cluster.object_store.processes import PRIVATE_LOOPBACK, reserve_ports, run_server
from otoflow.errors import OtoflowError

logger = logging.getLogger(__name__)

_COMPONENTS = ("master", "volume", "filer", "s3")
_OPTIONS = (
    f"-ip={PRIVATE_LOOPBACK}",
    f"-ip.bind={PRIVATE_LOOPBACK}",
    "-master.telemetry=false",
    # Deleted bytes stay in a volume file until the periodic vacuum rewrites it. So that an erasure
    # removes them, every volume with a deletion is rewritten, and volumes are small.
    "-master.garbageThreshold=1e-12",
    "-master.volumeSizeLimitMB=256",
    "-volume.max=100000",
    "-volume.preStopSeconds=0",
    "-s3",
    "-s3.iam=false",
    "-s3.port.iceberg=0",
)
_ENVIRONMENT = {
    "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1",
    # The filer's change log names deleted objects, and an interrupted upload keeps its parts.
    "WEED_MASTER_MAINTENANCE_SCRIPTS": "fs.log.purge -daysAgo=1\ns3.clean.uploads -timeAgo=24h",
}
_UPLOAD_BUCKET = "images"

# From linux/fs.h.
_FS_IOC_GETFLAGS = 0x80086601
_FS_IOC_SETFLAGS = 0x40086602
_FS_SYNC_FL = 0x8


@dataclass(frozen=True)
class SeaweedServer:
    s3_address: str
    filer_address: str
    root_client: Minio

    def create_bucket(self, bucket: str) -> None:
        """Create `bucket` unless it exists, and disable the removal of its empty directories.

        That removal can delete an object that is written concurrently (seaweedfs/seaweedfs#10779). It stays
        enabled for uploaded images, whose directory names can identify a patient who was erased.
        """
        if not self.root_client.bucket_exists(bucket):
            self.root_client.make_bucket(bucket)
        if bucket != _UPLOAD_BUCKET:
            url = f"http://{self.filer_address}/buckets/{bucket}?tagging"
            response = urllib3.request("PUT", url, headers={"Seaweed-X-Amz-Allow-Empty-Folders": "true"})
            if response.status != 202:
                raise OtoflowError(f"configuring the bucket {bucket} returned HTTP status {response.status}")


@contextmanager
def run_seaweedfs(
    data_directory: Path,
    runtime_directory: Path,
    accounts: Mapping[str, Account],
    keys: Mapping[str, AccessKey],
) -> Iterator[SeaweedServer]:
    """Run the server on `data_directory`. `keys` has an entry for each of `accounts` and for root."""
    data_directory.mkdir(parents=True, exist_ok=True)
    _enable_synchronous_writes(data_directory)
    identities_path = runtime_directory / "identities.json"
    identities_path.write_text(json.dumps(_build_identities(accounts, keys)))
    port_options = [f"{component}.{option}" for component in _COMPONENTS for option in ("port", "port.grpc")]
    # SeaweedFS also listens on localhost, unless the port is already bound there.
    with reserve_ports(len(port_options)) as port_numbers:
        ports = dict(zip(port_options, port_numbers, strict=True))
        command = [
            *("weed", "-logtostderr", "server", *_OPTIONS),
            *(f"-{option}={port}" for option, port in ports.items()),
            f"-dir={data_directory}",
            f"-master.dir={runtime_directory}",
            f"-s3.config={identities_path}",
        ]
        s3_address = f"{PRIVATE_LOOPBACK}:{ports['s3.port']}"
        # The filer's database maps keys to bytes. By default it is in the master's temporary directory.
        environment = _ENVIRONMENT | {"WEED_LEVELDB2_DIR": str(data_directory / "filer")}
        # For its first 15 s, a master that has a volume refuses writes. The first assignment creates one.
        assign_url = f"http://{PRIVATE_LOOPBACK}:{ports['master.port']}/dir/assign"
        health_urls = [f"http://{s3_address}/healthz", assign_url, assign_url]
        with run_server(command, health_urls, runtime_directory, environment):
            filer_address = f"{PRIVATE_LOOPBACK}:{ports['filer.port']}"
            yield SeaweedServer(s3_address, filer_address, keys[ROOT].create_client(s3_address))


def _build_identities(accounts: Mapping[str, Account], keys: Mapping[str, AccessKey]) -> dict[str, Any]:
    """Return the contents of the `-s3.config` file."""
    identities = [
        {"name": name, "credentials": [{"accessKey": key.key_id, "secretKey": key.secret}]}
        | ({"actions": ["Admin"]} if name == ROOT else {"policyNames": [name]})
        for name, key in keys.items()
    ]
    policies = [
        {"name": name, "content": json.dumps(account.build_seaweedfs_policy())}
        for name, account in accounts.items()
    ]
    return {"identities": identities, "policies": policies}


def _enable_synchronous_writes(directory: Path) -> None:
    """Do `chattr +S directory`, which new files inherit. SeaweedFS acknowledges a write without fsync."""
    descriptor = os.open(directory, os.O_RDONLY)
    flags = array.array("i", [0, 0])
    try:
        fcntl.ioctl(descriptor, _FS_IOC_GETFLAGS, flags)
        flags[0] |= _FS_SYNC_FL
        fcntl.ioctl(descriptor, _FS_IOC_SETFLAGS, flags)
    except OSError as error:
        logger.warning(
            f"{directory} does not support synchronous writes ({error.strerror}), so a power failure can "
            "lose the latest ones; use an ext4 or XFS volume, or the mount option sync"
        )
    finally:
        os.close(descriptor)
