"""Child processes that serve HTTP on loopback."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import urllib3

from otoflow.errors import OtoflowError

LOOPBACK = "127.0.0.1"
PRIVATE_LOOPBACK = "127.0.0.2"
"""Unlike LOOPBACK, it cannot be reached with `kubectl port-forward`, which connects to a pod's localhost."""


@contextmanager
def reserve_ports(count: int) -> Iterator[list[int]]:
    """Yield `count` distinct TCP ports, on which nothing can listen at LOOPBACK until the block ends."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for reserved_socket in sockets:
            reserved_socket.bind((LOOPBACK, 0))
        yield [reserved_socket.getsockname()[1] for reserved_socket in sockets]


@contextmanager
def run_server(
    command: Sequence[str],
    health_urls: Sequence[str],
    working_directory: Path,
    environment: Mapping[str, str],
) -> Iterator[None]:
    """Start `command`, wait until each of `health_urls` in turn returns 200, and terminate it on exit.

    The process inherits only PATH, since SeaweedFS would make an administrator of any AWS_* variables.
    """
    variables = {"PATH": os.environ["PATH"], "HOME": str(working_directory), **environment}
    with subprocess.Popen(command, cwd=working_directory, env=variables) as process:
        try:
            for url in health_urls:
                while not _is_healthy(url):
                    if process.poll() is not None:
                        raise OtoflowError(f"{command[0]} exited with status {process.returncode} at startup")
                    time.sleep(0.2)
            yield
        except OtoflowError:
            process.kill()  # SeaweedFS takes 20 s to stop, which would delay the error message.
            raise
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    try:
        return urllib3.request("GET", url, timeout=10, retries=False).status == 200
    except urllib3.exceptions.HTTPError:
        return False
