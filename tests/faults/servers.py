"""PostgreSQL, the S3 store and MLflow, started as the manifests start them, on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch
from urllib.request import urlopen

import psutil
import pytest
import yaml
from minio import MinioAdmin
from minio.credentials import StaticProvider

from otoflow.cluster.kustomize import MANIFESTS_DIRECTORY
from otoflow.cluster.object_store.accounts import read_access_key, read_accounts
from otoflow.storage.s3 import BucketStore


def read_container_spec(manifest):
    deployment = list(yaml.safe_load_all((MANIFESTS_DIRECTORY / manifest).read_text()))[-1]
    return deployment["spec"]["template"]["spec"]["containers"][0]


class RestartableServer:
    """A server process that can be killed and restarted with the same data and port."""

    def __init__(self, directory, port, command, environment, **options):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._process = None
        self._command = list(map(str, command))
        self._options = options
        self.environment = os.environ | {"HOME": str(directory), "TMPDIR": str(directory)} | environment

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def pids(self):
        return [self._process.pid, *(child.pid for child in psutil.Process(self._process.pid).children(True))]

    def start(self):
        with (self.directory / "log").open("a") as log:
            self._process = subprocess.Popen(
                self._command,
                env=self.environment,
                cwd=self.directory,
                stdout=log,
                stderr=log,
                **self._options,
            )
        deadline = time.monotonic() + 300
        while not self.is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                pytest.fail((self.directory / "log").read_text())
            time.sleep(0.1)

    def kill(self):
        if self._process.poll() is None:
            for pid in self.pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self._process.wait()

    def is_ready(self):
        with suppress(OSError), urlopen(self.url + self.HEALTH_PATH, timeout=10):
            return True
        return False


class S3Server(RestartableServer):
    """A store with the accounts of `role`, "platform" or "site", and the keys in `key_directory`."""

    def __init__(self, directory, port, role, key_directory):
        self.accounts_path = MANIFESTS_DIRECTORY / role / "accounts.yaml"
        self.key_directory = key_directory
        super().__init__(directory, port, *self.build_command(directory, port))

    def get_credentials(self, user):
        return {"AWS_ENDPOINT_URL": self.url} | read_access_key(self.key_directory, user).to_environment()

    def create_client(self, user):
        return read_access_key(self.key_directory, user).create_client(f"127.0.0.1:{self.port}")

    def open_store(self, user, location):
        return BucketStore(f"s3://{location}", self.get_credentials(user))


class BundledStore(S3Server):
    """The entry point of the image object-store. Its startup is mostly SeaweedFS's idle warm-up of 15 s."""

    HEALTH_PATH = "/healthz"

    def build_command(self, directory, port):
        path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
        for name in ("weed", "haproxy"):
            if not shutil.which(name, path=path):
                pytest.skip(f"{name} is not on PATH")
        arguments = [directory, self.accounts_path, self.key_directory, f"--port={port}"]
        return [sys.executable, "-m", "otoflow.cluster.object_store", *arguments], {"PATH": path}


class MinioServer(S3Server):
    """An external S3 service with the policies that otoflow writes for one, and the store of 0.2.0."""

    HEALTH_PATH = "/minio/health/cluster"

    def build_command(self, directory, port):
        root_key = read_access_key(self.key_directory, "root")
        environment = {"MINIO_ROOT_USER": root_key.key_id, "MINIO_ROOT_PASSWORD": root_key.secret}
        environment |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off"}
        command = ["minio", "server", directory / "objects", "--quiet", f"--address=127.0.0.1:{port}"]
        return command, environment

    def start(self):
        super().start()
        client = self.create_client("root")
        credentials = StaticProvider(*read_access_key(self.key_directory, "root"))
        admin = MinioAdmin(endpoint=f"127.0.0.1:{self.port}", credentials=credentials, secure=False)
        for name, account in read_accounts(self.accounts_path).items():
            for bucket in account.list_buckets():
                if not client.bucket_exists(bucket):
                    client.make_bucket(bucket)
            key = read_access_key(self.key_directory, name)
            admin.user_add(*key)
            admin.policy_add(name, policy=account.build_policy())
            admin.policy_set(name, user=key.key_id)


class PostgresServer(RestartableServer):
    """`directory` must be accessible to the user `nobody`, because PostgreSQL refuses to run as root."""

    def __init__(self, directory, port, password):
        debian_directories = map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))
        path = os.pathsep.join([*debian_directories, os.environ["PATH"]])
        if not shutil.which("initdb", path=path):
            pytest.skip("PostgreSQL's initdb is not on PATH")
        container_spec = read_container_spec("platform/postgres.yaml")
        script = container_spec["args"][0].replace("-h '*' -k /tmp", '-h 127.0.0.1 -k "$PGHOST"')
        command = [
            *container_spec["command"],
            script.replace("/data/", "./").replace("initdb", "initdb --no-sync"),
        ]
        environment = {"PATH": path, "PASSWORD": password, "PGHOST": str(directory), "PGPORT": str(port)}
        super().__init__(directory, port, command, environment, user="nobody" if os.getuid() == 0 else None)
        directory.chmod(0o777)

    def __exit__(self, *_):
        self._process.send_signal(signal.SIGQUIT)  # It frees its shared memory.
        self._process.wait()

    def is_ready(self):
        return subprocess.run(["pg_isready", "-q", "-U", "mlflow"], env=self.environment).returncode == 0


class MlflowServer(RestartableServer):
    HEALTH_PATH = "/health"

    def __init__(self, directory, port, passwords, postgres, s3):
        def rewrite_addresses(text):
            return text.replace("@postgres/", f"@127.0.0.1:{postgres.port}/").replace("0.0.0.0", "127.0.0.1")

        container_spec = read_container_spec("platform/mlflow.yaml")
        environment = {
            variable["name"]: variable["value"] for variable in container_spec["env"] if "value" in variable
        }
        environment |= s3.get_credentials("mlflow") | {
            "MLFLOW_AUTH_CONFIG_PATH": str(directory / "auth.ini"),
            "MLFLOW_AUTH_ADMIN_PASSWORD": (passwords / "mlflow/admin").read_text(),
            "MLFLOW_FLASK_SERVER_SECRET_KEY": (passwords / "mlflow-sessions").read_text(),
            "MLFLOW_S3_ENDPOINT_URL": s3.url,
            "PGPASSWORD": (passwords / "postgres").read_text(),
        }
        command = [
            sys.executable,
            "-m",
            *container_spec["command"],
            *map(rewrite_addresses, container_spec["args"]),
            f"--port={port}",
        ]
        super().__init__(directory, port, command, environment)
        (directory / "auth.ini").write_text(
            rewrite_addresses((MANIFESTS_DIRECTORY / "platform/auth.ini").read_text())
        )


@dataclass(frozen=True)
class PlatformServers:
    postgres: PostgresServer
    s3: BundledStore
    mlflow: MlflowServer


@contextmanager
def run_platform(directory, installation, find_free_port):
    """Yield new, empty servers with the installation's passwords. The test starts MLflow."""
    passwords = installation.directory / "passwords"
    with (
        tempfile.TemporaryDirectory() as postgres_directory,
        PostgresServer(
            Path(postgres_directory), find_free_port(), (passwords / "postgres").read_text()
        ) as postgres,
        BundledStore(directory / "s3", find_free_port(), "platform", passwords / "minio") as s3,
    ):
        mlflow = MlflowServer(directory / "mlflow", find_free_port(), passwords, postgres, s3)
        environment = s3.get_credentials("pipeline") | {
            "OTOFLOW_HOME": str(directory / "home"),
            "OTOFLOW_STORE": "s3://store",
            "MLFLOW_TRACKING_URI": mlflow.url,
            "MLFLOW_TRACKING_USERNAME": "admin",
            "MLFLOW_TRACKING_PASSWORD": (passwords / "mlflow/admin").read_text(),
        }
        with patch.dict(os.environ, environment):
            yield PlatformServers(postgres, s3, mlflow)
