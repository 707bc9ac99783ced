"""Readiness polling. The containers of a pod start concurrently, so one may have to wait for another."""

import time
from contextlib import suppress
from urllib.request import urlopen


def wait_for_url(url: str) -> None:
    """Block until a GET of `url` succeeds. There is no timeout."""
    while True:
        with suppress(OSError), urlopen(url, timeout=10):
            return
        time.sleep(0.5)
