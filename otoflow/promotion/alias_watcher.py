"""Watching a registry alias from inside a server.

The server reads the registry directly. Whatever needs MLflow's client, whose import costs seconds and 150 MB,
runs in a subprocess: downloading a version, gating one that was aliased manually, and reverting.
"""

import json
import logging
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from otoflow.errors import OtoflowError
from otoflow.model.directory import ModelDirectory
from otoflow.promotion.events import STATUS
from otoflow.registry.direct_reader import (
    CHAMPION,
    ClientRequiredError,
    RegistryUnavailableError,
    VersionInfo,
    create_missing_model_error,
    read_version_info,
)

log = logging.getLogger(__name__)

SwapCallback = Callable[[ModelDirectory, str], None]
BACKOFF_FACTOR = 20
"""Multiplies the poll interval after a subprocess call that changed nothing."""
WORKER_TIMEOUT_SECONDS = 900


class AliasWatcher:
    """Polls the registry, and passes each new version of an alias to a callback."""

    def __init__(self, name: str, interval: float = 1) -> None:
        """`name` is an alias or a fixed version number. Only the champion is gated."""
        self._name, self._interval = name, interval
        self._served_version = self._unservable_version = ""

    def load_initial_version(self) -> tuple[str, ModelDirectory]:
        """Return the number and the model of the version to serve first."""
        self._served_version, model = self._resolve_version(self._read_version_info())
        return self._served_version, model

    def watch_alias(self, swap_model: SwapCallback, stop: threading.Event) -> None:
        """Call `swap_model` with each new version until `stop` is set. On failure the served model stays."""
        delay, last_error = self._interval, ""
        while not (self._name.isdecimal() or stop.wait(delay)):
            delay = self._interval
            try:
                version_info = self._read_version_info()
                if not version_info or version_info.number not in (
                    self._served_version,
                    self._unservable_version,
                ):
                    delay *= BACKOFF_FACTOR
                    self._switch_version(version_info, swap_model)
                    if version_info:
                        delay = self._interval
                last_error = ""
            except Exception as error:
                if str(error) != last_error:
                    last_error = str(error)
                    log.warning("Still serving version %s: %s", self._served_version, last_error)

    def _read_version_info(self) -> VersionInfo | None:
        """Return the alias's version, or None if resolving it requires the MLflow client."""
        with suppress(ClientRequiredError):
            if version_info := read_version_info(self._name):
                return version_info
            raise create_missing_model_error(self._name)
        return None

    def _resolve_version(self, version_info: VersionInfo | None) -> tuple[str, ModelDirectory]:
        if version_info and (self._name != CHAMPION or version_info.tags.get(STATUS) == CHAMPION):
            with suppress(ClientRequiredError):
                return version_info.number, version_info.open_model()
        response = _run_registry_worker(name=self._name)
        return response["version"], ModelDirectory.open(Path(response["directory"]))

    def _switch_version(self, version_info: VersionInfo | None, swap_model: SwapCallback) -> None:
        number = version_info.number if version_info else ""
        try:
            number, model = self._resolve_version(version_info)
            if number == self._served_version:
                if version_info:
                    log.warning("The gate refused version %s; see `otoflow versions`", version_info.number)
            elif number != self._unservable_version:
                swap_model(model, number)
                self._served_version, self._unservable_version = number, ""
                log.info("Serving version %s", number)
        except RegistryUnavailableError:
            raise
        except OtoflowError as error:
            log.error(
                "Still serving version %s, as version %s failed: %s", self._served_version, number, error
            )
            if self._name == CHAMPION:
                _run_registry_worker(
                    name=CHAMPION, failed=number, served=self._served_version, problem=str(error)
                )
            else:
                self._unservable_version = number


def _run_registry_worker(**request: str) -> dict[str, str]:
    """Run `registry_worker` in a subprocess with `request`, and return its response."""
    completed = subprocess.run(
        [sys.executable, "-P", "-m", "otoflow.promotion.registry_worker"],
        input=json.dumps(request),
        capture_output=True,
        text=True,
        timeout=WORKER_TIMEOUT_SECONDS,
    )
    if completed.returncode:
        last_line = completed.stderr.strip().rpartition("\n")[2]
        raise RegistryUnavailableError(f"the registry could not be read: {last_line}")
    response = json.loads(completed.stdout.splitlines()[-1])
    if "error" in response:
        raise OtoflowError(response["error"])
    return response
