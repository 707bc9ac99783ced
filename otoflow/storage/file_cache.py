"""A machine-wide cache of files that are derived from no patient data."""

from collections.abc import Callable
from contextlib import suppress

from otoflow import settings
from otoflow.storage.store import write_atomically


def get_or_create_cached_file(name: str, create_data: Callable[[], bytes]) -> bytes:
    """Return the cached file `name`. On a cache miss, store and return `create_data()`."""
    path = settings.get_cache_directory() / name
    if path.exists():
        return path.read_bytes()
    data = create_data()
    with suppress(OSError):  # A container's cache is read-only.
        write_atomically(path, data)
    return data
