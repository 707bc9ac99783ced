"""The bundled store: `python -m otoflow.cluster.object_store VOLUME ACCOUNTS_FILE KEY_DIRECTORY`."""

import argparse
import logging
import os
import signal
import socket
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from otoflow.cluster.object_store.accounts import ROOT, read_access_key, read_accounts
from otoflow.cluster.object_store.migration import StoreVolume
from otoflow.cluster.object_store.processes import LOOPBACK, run_server
from otoflow.cluster.object_store.seaweedfs import run_seaweedfs
from otoflow.errors import OtoflowError


def serve_store(volume_path: Path, accounts_path: Path, key_directory: Path, host: str, port: int) -> None:
    """Migrate, create the buckets, and then open the gateway's port. Raise when either process exits."""
    accounts = read_accounts(accounts_path)
    keys = {name: read_access_key(key_directory, name) for name in (ROOT, *accounts)}
    volume = StoreVolume(volume_path.resolve())
    with (
        volume.prepare_migration(),
        TemporaryDirectory() as runtime_path,
        run_seaweedfs(volume.seaweedfs_directory, Path(runtime_path), accounts, keys) as server,
    ):
        volume.migrate_buckets(server, Path(runtime_path))
        for bucket in {bucket for account in accounts.values() for bucket in account.list_buckets()}:
            server.create_bucket(bucket)
        command = ["haproxy", "-db", "-f", str(Path(__file__).with_name("gateway.cfg"))]
        environment = {"LISTEN_ADDRESS": f"{host}:{port}", "S3_ADDRESS": server.s3_address}
        with run_server(command, [f"http://{LOOPBACK}:{port}/healthz"], Path(runtime_path), environment):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            raise OtoflowError("SeaweedFS or its gateway exited")


def main() -> None:
    parser = argparse.ArgumentParser("python -m otoflow.cluster.object_store")
    for name in ("volume", "accounts_file", "key_directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--port", type=int, default=9000)
    parser.add_argument("--public", action="store_true", help="listen on every interface, not on loopback")
    arguments = parser.parse_args()
    any_address = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    host = any_address if arguments.public else LOOPBACK
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        serve_store(arguments.volume, arguments.accounts_file, arguments.key_directory, host, arguments.port)
    except (OtoflowError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
