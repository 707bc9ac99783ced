"""Runs long operations in a process that is dedicated to otoflow.

Kubeflow, MLflow and NVIDIA FLARE modify standard output, logging and the environment, and use much
memory. A command runs them in its own process, and a script or notebook in a worker subprocess.
"""

import functools
import inspect
import logging
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, KeysView, ValuesView
from contextlib import suppress
from typing import Any

from otoflow import progress
from otoflow.errors import OtoflowError, convert_to_otoflow_errors

log = logging.getLogger("otoflow_api")
_is_dedicated_process = False


def dedicate_process(show_warning: Callable[[str], None]) -> None:
    """Declare that this process exists only to run otoflow. `show_warning` receives each warning's text."""
    global _is_dedicated_process
    _is_dedicated_process = True
    os.environ["KERAS_BACKEND"] = "tensorflow"
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Clean up as on Ctrl-C.

    class WarningHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show_warning(record.getMessage())

    log.addHandler(WarningHandler(logging.WARNING))
    log.propagate = False


def run_in_dedicated_process[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` to run in this process if it is dedicated, and otherwise in a worker."""

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> R:
        if _is_dedicated_process:
            with convert_to_otoflow_errors():
                return function(*arguments, **options)
        bound_arguments = inspect.signature(function).bind(*arguments, **options).arguments
        return _call_in_worker(
            wrapper, {name: _to_picklable(value) for name, value in bound_arguments.items()}
        )

    return wrapper


def _to_picklable(value: object) -> object:
    """Return `value`, as a list if it is an iterator or a dictionary view, which cannot be pickled."""
    return list(value) if isinstance(value, Iterator | KeysView | ValuesView) else value


def _call_in_worker[R](function: Callable[..., R], arguments: dict[str, Any]) -> R:
    """Call `function` in a worker that, unlike `multiprocessing`'s, neither forks nor reruns the script."""
    from multiprocessing import Pipe

    connection, worker_connection = Pipe()
    with worker_connection:
        code = f"from {__name__} import run_worker; run_worker({worker_connection.fileno()})"
        worker = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[worker_connection.fileno()],
            start_new_session=True,  # Ctrl-C reaches it once, through the pipe.
        )

    def receive_messages() -> Iterator[tuple[str, Any]]:
        try:
            connection.send((function, arguments))
            while True:
                yield connection.recv()
        except EOFError, ConnectionError:
            return

    try:
        for message in receive_messages():
            match message:
                case "progress", report:
                    progress.report_progress(*report)
                case "warning", text:
                    log.warning(text)
                case "error", error:
                    raise error
                case "result", result:
                    return result
        raise OtoflowError(
            f"otoflow's worker stopped with status {worker.wait()}, possibly out of memory; call it again"
        )
    finally:
        connection.close()
        worker.wait()


def run_worker(descriptor: int) -> None:
    """Execute one call from the connection `descriptor`. Stop early if the caller disconnects or dies."""
    from multiprocessing.connection import Connection

    from otoflow_api.home import maintain_home

    os.set_inheritable(descriptor, False)
    caller = Connection(descriptor)
    send_lock = threading.Lock()
    call_finished = threading.Event()

    def send_message(kind: str, value: object) -> None:
        with send_lock, suppress(ConnectionError):
            caller.send((kind, value))

    def stop_with_caller() -> None:
        caller.poll(None)
        if not call_finished.is_set():
            os.kill(os.getpid(), signal.SIGTERM)

    dedicate_process(functools.partial(send_message, "warning"))
    function, arguments = caller.recv()
    threading.Thread(target=stop_with_caller, daemon=True).start()
    try:
        with progress.listening(lambda *report: send_message("progress", report)):
            maintain_home()
            outcome = "result", function(**arguments)
    except OtoflowError as error:
        outcome = "error", OtoflowError(str(error))
    except Exception:
        outcome = "error", RuntimeError(f"otoflow's worker failed:\n{traceback.format_exc()}")
    call_finished.set()
    send_message(*outcome)
