"""A real kube-apiserver with the schemas of KServe, Kubeflow and the Prometheus operator.

It validates, admits and authorises as a cluster does. No controller runs, so nothing starts a pod.
"""

import gzip
import json
import secrets
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec


@dataclass(frozen=True)
class ApiServer:
    """A client of the server, authenticated as the administrator unless `as_service_account` created it."""

    url: str
    ca_file: Path
    token: str
    directory: Path

    @property
    def kubeconfig(self):
        path = self.directory / f"kubeconfig-{hash(self.token):x}"
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        if not path.exists():
            path.write_text(json.dumps(config))
        return path

    def run_kubectl(self, *arguments, stdin=None, status=0):
        """Run kubectl and return the process. `status` is the expected exit status, or None for any."""
        options = ["--kubeconfig", self.kubeconfig, "--cache-dir", self.directory / "cache"]
        command = list(map(str, ["kubectl", *options, *arguments]))
        process = subprocess.run(command, input=stdin, capture_output=True, text=True)
        assert status in (None, process.returncode), process.stdout + process.stderr
        return process

    def apply(self, documents, *options, status=0):
        """Apply YAML text or a list of objects. An unknown field is an error, and so is any warning."""
        text = documents if isinstance(documents, str) else yaml.safe_dump_all(documents)
        strict_options = ["--server-side", "--validate=strict", "--warnings-as-errors"]
        return self.run_kubectl("apply", *strict_options, *options, "-f", "-", stdin=text, status=status)

    def request(self, path, body=None):
        """Return the status and JSON response of a GET, or of a POST of `body`."""
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers)
        context = ssl.create_default_context(cafile=self.ca_file)
        try:
            with urllib.request.urlopen(request, timeout=60, context=context) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def as_service_account(self, namespace, name):
        """Return a client that is authenticated as an existing service account."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
        status, response = self.request(path, {"spec": {}})
        assert status == 201, response
        return replace(self, token=response["status"]["token"])


@pytest.fixture(scope="session")
def kube_apiserver(find_program, assets, find_free_port, run_server_process, tmp_path_factory):
    """The `ApiServer`, shared by the whole session. Each test must use its own namespaces."""
    etcd, apiserver, _ = map(find_program, ("etcd", "kube-apiserver", "kubectl"))
    directory = tmp_path_factory.mktemp("kube")
    etcd_url = f"http://127.0.0.1:{find_free_port()}"
    etcd_peer_url = f"http://127.0.0.1:{find_free_port()}"
    port = find_free_port()
    server = ApiServer(
        f"https://127.0.0.1:{port}", directory / "apiserver.crt", secrets.token_hex(), directory
    )
    (directory / "tokens.csv").write_text(f"{server.token},admin,admin,system:masters\n")
    (directory / "accounts.key").write_bytes(
        ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    etcd_options = {
        "data-dir": directory / "etcd",
        "listen-client-urls": etcd_url,
        "advertise-client-urls": etcd_url,
        "listen-peer-urls": etcd_peer_url,
    }
    server_options = {
        "etcd-servers": etcd_url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": directory,
        "token-auth-file": directory / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-key-file": directory / "accounts.key",
        "service-account-signing-key-file": directory / "accounts.key",
        "service-account-issuer": server.url,
        "service-cluster-ip-range": "10.96.0.0/16",
    }
    with ExitStack() as stack:
        log = stack.enter_context((directory / "log").open("w"))
        stack.enter_context(
            run_server_process([etcd, *_format_flags(etcd_options)], f"{etcd_url}/health", stderr=log)
        )
        process = stack.enter_context(
            subprocess.Popen([apiserver, *_format_flags(server_options)], stderr=log)
        )
        stack.callback(process.kill)

        def retry_kubectl(*arguments):
            deadline = time.monotonic() + 300
            while server.run_kubectl(*arguments, status=None).returncode:
                assert process.poll() is None and time.monotonic() < deadline, f"see {log.name}"
                time.sleep(0.5)

        retry_kubectl("get", "--raw=/readyz")
        schemas = (gzip.decompress(path.read_bytes()).decode() for path in assets.glob("crds/*.yaml.gz"))
        server.run_kubectl("create", "-f", "-", stdin="\n---\n".join(schemas))
        retry_kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield server


def _format_flags(options):
    return [f"--{name}={value}" for name, value in options.items()]
