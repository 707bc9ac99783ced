"""Watchdogs that stop a federation's processes when the process that started them exits."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

OWNER_FILE = "owner.pid"


def run_periodically(action: Callable[[], object], interval_seconds: float) -> None:
    """Call `action` every `interval_seconds`, in a daemon thread."""

    def run_loop() -> None:
        while True:
            time.sleep(interval_seconds)
            action()

    threading.Thread(target=run_loop, daemon=True).start()


def kill_descendants(pid: int) -> None:
    """Kill every descendant of `pid`. A process group signal would miss NVFlare's jobs, which call setsid."""
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


def exit_with_parent(
    on_parent_exit: Callable[[], object] = lambda: os._exit(1), parent_pid: int | None = None
) -> None:
    """Call `on_parent_exit` when the parent process exits. `parent_pid` defaults to the current parent."""
    parent_pid = parent_pid or os.getppid()

    def check_parent() -> None:
        if os.getppid() != parent_pid:
            on_parent_exit()

    run_periodically(check_parent, 0.25)


def exit_with_owner(admin_kit_directory: Path) -> None:
    """Exit this process when the local federation that issued `admin_kit_directory` stops.

    A coordinator would otherwise wait for that federation while it holds its run's lock.
    """
    owner_file = admin_kit_directory / OWNER_FILE
    if not owner_file.exists():
        return
    owner_pid = int(owner_file.read_text())

    def check_owner() -> None:
        if not (owner_file.exists() and psutil.pid_exists(owner_pid)):
            os._exit(1)

    run_periodically(check_owner, 0.25)
