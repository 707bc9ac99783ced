"""Runs store operations on a background thread, so that a slow or failing store never blocks the caller."""

import logging
import math
import threading
import time
from collections.abc import Callable

from otoflow.errors import OtoflowError

_LOG_INTERVAL_SECONDS = 600
"""How often a continuing failure is logged."""


class BackgroundTask:
    """Calls `function` on request, one call at a time. Requests made during a call share the next one."""

    def __init__(self, function: Callable[[], object], failure_message: str) -> None:
        self._function = function
        self._failure_message = failure_message
        self._next_call_finished: threading.Event | None = None
        self._is_running = False
        self._logged_at = -math.inf
        self._lock = threading.Lock()
        self.last_error: str | None = None
        """The error of the latest call, or None if it succeeded."""

    def request_call(self) -> threading.Event:
        """Return an event that is set when a call that started after this request has finished."""
        with self._lock:
            self._next_call_finished = self._next_call_finished or threading.Event()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run_requested_calls, daemon=True).start()
            return self._next_call_finished

    def _run_requested_calls(self) -> None:
        while True:
            with self._lock:
                finished, self._next_call_finished = self._next_call_finished, None
                self._is_running = finished is not None
            if finished is None:
                return
            self._call_function()
            finished.set()

    def _call_function(self) -> None:
        try:
            self._function()
        except Exception as error:  # Any failure must leave the task able to run again.
            message = f"{self._failure_message}: {error}"
            if self.last_error is None or time.monotonic() - self._logged_at > _LOG_INTERVAL_SECONDS:
                self._logged_at = time.monotonic()
                is_unexpected = not isinstance(error, OtoflowError | OSError)
                logging.getLogger(__name__).warning("Monitoring: %s", message, exc_info=is_unexpected)
            self.last_error = message
        else:
            self.last_error = None
