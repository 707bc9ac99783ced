"""The state that the end-to-end steps share, and their access to the cluster's services."""

import base64
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from otoflow.cluster.bundles import get_site_namespace
from otoflow.cluster.installation import PLATFORM_NAMESPACE
from otoflow.cluster.object_store.accounts import read_access_key
from otoflow.data.synthetic import CAMERAS, generate_site
from otoflow.parallel import map_in_threads
from otoflow.storage.s3 import BucketStore
from otoflow.storage.store import create_directory_atomically, open_store
from tests.cluster.end_to_end.kubectl import Kubectl, require_condition

LEDGER_STATUS_SCRIPT = (
    "from pathlib import Path; from otoflow.federation.protocol.policy import SitePolicy;"
    "policy = SitePolicy.load(Path('/etc/otoflow/policy/policy.yaml'));"
    "print(policy.get_budget_status().epsilon_spent, len(policy.open_ledger().get_statement().runs))"
)


@dataclass(frozen=True)
class ClusterScenario:
    kubectl: Kubectl
    real_sources: tuple[Path, ...]
    """The two federated sites' images. If it is empty, they are generated."""

    @property
    def installation_directory(self):
        return self.kubectl.scratch_directory / "cluster"

    @property
    def sites(self):
        return [directory.name.lower() for directory in self.real_sources] or ["hospital-a", "hospital-b"]

    def get_bundle_directory(self, site):
        return self.installation_directory / "sites" / site

    def get_site_source(self, site):
        index = self.sites.index(site)
        if self.real_sources:
            return self.real_sources[index]
        return self.generate_source(("north", "south")[index], 200, seed=10 + index)

    def generate_source(self, camera, patient_count, seed, **options):
        """Return a directory of generated images, which a resumed run reuses."""
        directory = self.kubectl.scratch_directory / f"images/{camera}-{seed}"
        if not directory.exists():
            with create_directory_atomically(directory) as draft:
                generate_site(draft, patient_count, CAMERAS[camera], seed, **options)
        return directory

    def run_otoflow(self, *arguments, **variables):
        environment = os.environ | variables
        environment |= {
            "OTOFLOW_CLUSTER": str(self.installation_directory),
            "OTOFLOW_TOKENS": str(self.installation_directory / "tokens.json"),
            "OTOFLOW_HOME": str(self.kubectl.scratch_directory / "home"),
            "OTOFLOW_STORE": "",
            "XDG_STATE_HOME": str(self.kubectl.scratch_directory / "state"),
        }
        command = [sys.executable, "-m", "otoflow_cli", *map(str, arguments)]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        require_condition(not process.returncode, f"otoflow {arguments}: {process.stdout}{process.stderr}")
        return process.stdout

    def get_token(self, site):
        """Return the token of `site`, which is added to the installation's file on first use."""
        path = self.kubectl.scratch_directory / f"{site}.token"
        if not path.exists():
            path.write_text(self.run_otoflow("token", "add", site, "--site", site).strip())
        return path.read_text()

    @contextmanager
    def open_bucket(self, site, user, uri):
        """Yield a store in the object store of `site`, or in the platform's if `site` is None."""
        namespace, key_directory = PLATFORM_NAMESPACE, self.installation_directory / "passwords/minio"
        if site:
            namespace, key_directory = get_site_namespace(site), self.get_bundle_directory(site) / "passwords"
        with self.kubectl.forward_port(namespace, "service/minio", 9000) as url:
            key = read_access_key(key_directory, user)
            yield BucketStore(uri, key.to_environment() | {"AWS_ENDPOINT_URL": url})

    def upload_files(self, site, source, uri):
        with self.open_bucket(site, "upload", uri) as bucket:
            return copy_files(source, bucket)

    def run_in_site(self, site, *command):
        return self.kubectl(
            "exec", "-n", get_site_namespace(site), "deployment/site", "-c", "site", "--", *command
        )

    def list_requests(self, site):
        return json.loads(self.run_in_site(site, "otoflow", "site", "requests", "--json"))

    def read_ledger_status(self, site):
        spent, runs = self.run_in_site(site, "python", "-c", LEDGER_STATUS_SCRIPT).split()
        return float(spent), int(runs)

    def run_with_registry(self, *arguments):
        """Run an otoflow command as MLflow's administrator, and return its output."""
        with self.kubectl.forward_port(PLATFORM_NAMESPACE, "service/mlflow", 5000) as url:
            password = (self.installation_directory / "passwords/mlflow/admin").read_text()
            credentials = {"MLFLOW_TRACKING_USERNAME": "admin", "MLFLOW_TRACKING_PASSWORD": password}
            return self.run_otoflow(*arguments, MLFLOW_TRACKING_URI=url, **credentials)


def copy_files(source, bucket):
    """Write each file below the directory `source` to `bucket`, and return their number."""
    files = open_store(source)
    return len(list(map_in_threads(lambda key: bucket.write(key, files.read(key)), files.keys())))


def post_image(url, token, image):
    """Return the response of the endpoint at `url` for the file `image`. `token` may be None."""
    body = {"instances": [{"b64": base64.b64encode(image.read_bytes()).decode()}]}
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    address = f"{url}/v1/models/otoflow:predict"
    return httpx.post(address, json=body, headers=headers, timeout=120, trust_env=False)


def request_prediction(url, token, image):
    return post_image(url, token, image).raise_for_status().json()["predictions"][0]
