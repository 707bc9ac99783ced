"""A kubectl wrapper that is restricted to the cluster of one explicit kubeconfig."""

import json
import re
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

RESTRICTED_SECURITY_CONTEXT = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


class ScenarioError(Exception):
    pass


def wait_until(description, check, timeout=900, interval=2):
    """Poll `check` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        if time.monotonic() > deadline:
            raise ScenarioError(f"still waiting for {description} after {timeout} s")
        time.sleep(interval)
    return result


def require_condition(condition, message):
    if not condition:
        raise ScenarioError(message)


@dataclass(frozen=True)
class Kubectl:
    kubeconfig: Path
    scratch_directory: Path

    def build_command(self, *arguments):
        options = ["--kubeconfig", self.kubeconfig, "--cache-dir", self.scratch_directory / "kubectl"]
        return list(map(str, ["kubectl", *options, *arguments]))

    def __call__(self, *arguments, stdin=None, check=True):
        process = subprocess.run(self.build_command(*arguments), input=stdin, capture_output=True, text=True)
        require_condition(
            not (check and process.returncode), f"kubectl {arguments}: {process.stdout}{process.stderr}"
        )
        return process.stdout

    def get(self, namespace, *selectors):
        """Return the object or list, or None if it does not exist."""
        return json.loads(
            self("get", "-n", namespace, *selectors, "-o", "json", "--ignore-not-found") or "null"
        )

    def apply(self, objects):
        self("apply", "--server-side", "-f", "-", stdin=yaml.safe_dump_all(objects))

    def apply_directory(self, directory):
        self("apply", "--server-side", "-k", directory)

    def scale_deployment(self, namespace, name, replica_count):
        self("scale", "-n", namespace, f"deployment/{name}", f"--replicas={replica_count}")

    def wait_until_ready(self, namespace, *deployments):
        for name in deployments:
            self("rollout", "status", "-n", namespace, f"deployment/{name}", "--timeout=30m")

    @contextmanager
    def forward_port(self, namespace, target, port):
        """Forward `port` of `target` to a loopback port, and yield its URL."""
        command = self.build_command(
            "port-forward", "-n", namespace, target, f":{port}", "--address=127.0.0.1"
        )
        log = self.scratch_directory / f"forward-{time.monotonic_ns()}"
        with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
            try:
                match = wait_until(target, lambda: re.search(r"127\.0\.0\.1:\d+", log.read_text()), 120, 0.2)
                yield f"http://{match[0]}"
            finally:
                process.terminate()
