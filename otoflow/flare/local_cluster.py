"""A federation on one machine: an NVFlare server and one process for each site, on the loopback interface."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from otoflow import progress
from otoflow.errors import OtoflowError
from otoflow.flare.certificates import CertificateAuthority
from otoflow.flare.lifetime import OWNER_FILE, kill_descendants

SERVER = "server"
MAX_SITES = 32
_MAX_RESTARTS = 5
_SERVER_START_SECONDS = 300
_ENTRY_POINT = ("-m", "otoflow.flare")


class LocalFederation:
    """Runs a server and its sites, and restarts any process that exits, as Kubernetes would.

    The processes, certificate authority and kits are removed on exit, even if this process is killed.

    Args:
        policies: Each site's policy file, by site name.
        logs: The directory for the processes' log files.
        site_options: Additional command-line options, by site name.
        site_entry_point: The interpreter arguments that select the program that a site runs.
    """

    def __init__(
        self,
        policy_files: Mapping[str, Path],
        log_directory: Path,
        site_options: Mapping[str, Sequence[str]] | None = None,
        site_entry_point: Sequence[str] = _ENTRY_POINT,
    ) -> None:
        if len(policy_files) > MAX_SITES:
            raise OtoflowError(f"one machine runs at most {MAX_SITES} sites, not {len(policy_files)}")
        self._log_directory = log_directory
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="otoflow-", ignore_cleanup_errors=True)
        self._directory = Path(self._temporary_directory.name)
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self.authority = CertificateAuthority.create(
            self._directory / "authority", f"127.0.0.1:{_find_free_port()}"
        )
        self.admin_kit = self.authority.issue_admin(self._directory / "admin")
        (self.admin_kit.directory / OWNER_FILE).write_text(str(os.getpid()))
        self.kits = {SERVER: self.authority.issue_server(self._directory / "kits" / SERVER)}
        self._arguments = {SERVER: [*_ENTRY_POINT, "server"]}
        for name, policy_file in policy_files.items():
            self.kits[name] = self.authority.issue_site(name, self._directory / "kits" / name)
            self._arguments[name] = [
                *site_entry_point,
                *("site", "--policy", str(policy_file), "--ready-file", str(self._get_ready_file(name))),
                *(site_options or {}).get(name, ()),
            ]

    def __enter__(self) -> Self:
        try:
            self._log_directory.mkdir(parents=True, exist_ok=True)
            for name in self.kits:
                self.get_log_file(name).write_bytes(b"")
                self.start_process(name)
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        threading.Thread(target=self._supervise_processes, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for name in list(self._processes):
            self.kill_process(name)
        self._temporary_directory.cleanup()

    def get_log_file(self, name: str) -> Path:
        return self._log_directory / f"{name}.log"

    def read_ingestion_summary(self, name: str) -> str:
        """Return the ingestion summary that site `name` wrote for its administrator."""
        return self._get_ready_file(name).read_text("utf-8")

    def get_pid(self, name: str) -> int:
        return self._processes[name].pid

    def start_process(self, name: str) -> None:
        """Start the process of `name`, which is a site or `SERVER`."""
        command = [sys.executable, "-P", *self._arguments[name]]
        command += ["--kit", str(self.kits[name].directory), "--parent", str(os.getpid())]
        command += ["--parent-scratch", str(self._directory)]
        with self._lock, self.get_log_file(name).open("ab") as log_file:
            self._processes[name] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env=os.environ | {"TMPDIR": str(self._directory)},
                start_new_session=True,
            )

    def kill_process(self, name: str) -> None:
        """Kill the process of `name` and its jobs. It is not restarted until `start` is called."""
        with self._lock:
            process = self._processes.pop(name)
            if process.poll() is None:
                kill_descendants(process.pid)
                process.kill()
            process.wait()

    def _get_ready_file(self, name: str) -> Path:
        return self._directory / f"{name}.ready"

    def _wait_until_ready(self) -> None:
        """Wait for the server and every site. Sites have no timeout, since ingestion time depends on the
        data.
        """
        task = "Starting the server; each site enrols its images"
        sites = self.kits.keys() - {SERVER}
        progress.report_progress(task, 0, 100)
        deadline = time.monotonic() + _SERVER_START_SECONDS
        is_serving = False
        while not (is_serving and all(self._get_ready_file(name).exists() for name in sites)):
            is_serving = is_serving or self._is_server_reachable()
            if not is_serving and time.monotonic() > deadline:
                raise OtoflowError(f"the federation server did not start; see {self.get_log_file(SERVER)}")
            for name, process in self._processes.items():
                if process.poll() is not None:
                    raise self._create_exit_error(name, process.returncode)
            progress.report_progress(
                task, 1 + int(98 * sum(map(self._read_ingestion_progress, sites)) / len(sites)), 100
            )
            time.sleep(0.1)
        progress.report_progress(task, 100, 100)

    def _read_ingestion_progress(self, name: str) -> float:
        progress_file = self._get_ready_file(name).with_suffix(".progress")
        return float(progress_file.read_text()) if progress_file.exists() else 0

    def _is_server_reachable(self) -> bool:
        with suppress(OtoflowError):
            self.admin_kit.perform_handshake()
            return True
        return False

    def _create_exit_error(self, name: str, status: int) -> OtoflowError:
        process_description = "the federation server" if name == SERVER else f"site {name}"
        if status == os.EX_CONFIG:
            reason = self.get_log_file(name).read_text(errors="replace").splitlines()[-1]
            error_file = self._get_ready_file(name).with_suffix(".error")
            if error_file.exists():
                reason = error_file.read_text("utf-8")
            return OtoflowError(
                reason if reason.startswith(process_description) else f"{process_description}: {reason}"
            )
        return OtoflowError(
            f"{process_description} stopped with status {status}; see {self.get_log_file(name)}"
        )

    def _supervise_processes(self) -> None:
        restart_counts: Counter[str] = Counter()
        while not self._closed.wait(0.5):
            with self._lock:
                for name, process in list(self._processes.items()):
                    if (
                        process.poll() is not None
                        and restart_counts[name] < _MAX_RESTARTS
                        and not self._closed.is_set()
                    ):
                        restart_counts[name] += 1
                        logging.getLogger(__name__).warning(
                            "%s; restarting it", self._create_exit_error(name, process.returncode)
                        )
                        self.start_process(name)


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
