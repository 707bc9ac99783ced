"""One federation at a time per home: sites that start concurrently cannot detect shared images."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from otoflow import progress, settings
from otoflow.storage.permissions import create_private_directory


@contextmanager
def hold_federation_lock() -> Iterator[None]:
    """Hold the lock on the home's sites, waiting for any other federation or backup to end."""
    path = settings.get_home_directory() / "sites" / ".lock"
    create_private_directory(path.parent)
    lock = FileLock(path)
    try:
        acquired_lock = lock.acquire(timeout=0)
    except Timeout:
        with progress.report_step("Waiting for another federation or a backup to end"):
            acquired_lock = lock.acquire()
    with acquired_lock:
        yield
