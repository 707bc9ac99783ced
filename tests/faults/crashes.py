"""Fault injection: run a function in a child process, and send SIGKILL at a chosen crash point.

A crash point is the instant before a side effect: a file written, renamed or removed, a change in
SQLite, or an HTTP request. Counting side effects instead of seconds makes a failure reproducible on any
machine.
"""

import itertools
import multiprocessing
import os
import random
import signal
import sqlite3
import sys
import traceback
from dataclasses import dataclass

import pytest

from otoflow.errors import OtoflowError, convert_to_otoflow_errors

SEED = os.environ.get("OTOFLOW_FAULT_SEED", "")
requires_fault_sweep = pytest.mark.skipif(not SEED, reason="part of the slow sweep: run `make faults`")

_SIDE_EFFECT_EVENTS = {"os.rename", "os.remove", "os.chmod", "os.rmdir"}
_WRITE_STATEMENTS = ("INSERT", "UPDATE", "DELETE", "CREATE", "ALTER", "DROP", "COMMIT")
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.faults.preloaded"])


@dataclass(frozen=True)
class ChildResult:
    killed: bool
    effect_count: int = 0
    value: object = None
    message: str = ""
    """The message of the OtoflowError, if one was raised."""


def sample_crash_points(effect_count, quick_count, thorough_count):
    """Return seeded crash points, one from each equal interval of `effect_count` side effects.

    There are `thorough_count` of them when OTOFLOW_FAULT_SEED is set, and `quick_count` otherwise.
    """
    count = min(thorough_count if SEED else quick_count, effect_count)
    rng = random.Random(SEED)
    return [
        rng.randrange(index * effect_count // count, (index + 1) * effect_count // count)
        for index in range(count)
    ]


class CrashableChild:
    """Runs `function(*arguments)` in a child. At `crash_point`, kills `target_pids` or the child."""

    def __init__(self, function, *arguments, crash_point=None, target_pids=()):
        self._pipe, sender = _context.Pipe(duplex=False)
        task = (sender, dict(os.environ), function, arguments, crash_point, target_pids)
        self._process = _context.Process(target=_run_child, args=task, daemon=True)
        self._process.start()
        sender.close()

    def wait_for_result(self):
        """Wait for the process and return its result. An exception other than OtoflowError fails the test."""
        assert self._pipe.poll(600), "the process did not finish within 600 s"
        try:
            result = self._pipe.recv()
        except EOFError:
            result = ChildResult(killed=True)
        self._process.join()
        assert isinstance(result, ChildResult), result
        assert self._process.exitcode == (-signal.SIGKILL if result.killed else 0)
        return result


def run_in_child(function, *arguments, **fault_options):
    return CrashableChild(function, *arguments, **fault_options).wait_for_result()


def run_to_completion(function, *arguments):
    result = run_in_child(function, *arguments)
    assert (result.killed, result.message) == (False, ""), result
    return result


def _run_child(pipe, environment, function, arguments, crash_point, target_pids):
    os.environ.clear()
    os.environ.update(environment)
    count, connect = itertools.count(), sqlite3.connect

    def count_side_effect():
        if next(count) == crash_point:
            for pid in target_pids or [os.getpid()]:
                os.kill(pid, signal.SIGKILL)

    def handle_audit_event(event, details):
        is_write = (
            event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR) and ".pyc" not in str(details[0])
        )
        if is_write or event in _SIDE_EFFECT_EVENTS or event == "http.client.send":
            count_side_effect()

    def connect_with_tracing(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(
            lambda sql: sql.lstrip().upper().startswith(_WRITE_STATEMENTS) and count_side_effect()
        )
        return connection

    sqlite3.connect = sqlite3.dbapi2.connect = connect_with_tracing
    sys.addaudithook(handle_audit_event)
    try:
        with convert_to_otoflow_errors():
            value = function(*arguments)
        crash_point = None
        pipe.send(ChildResult(False, next(count), value))
    except OtoflowError as error:
        pipe.send(ChildResult(False, message=str(error)))
    except Exception:
        pipe.send(traceback.format_exc())
