"""A process-wide limit on the memory that concurrent decodes may hold."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class MemoryBudget:
    """A semaphore weighted by bytes. Waiters are admitted one at a time, so a large one does not starve."""

    def __init__(self, capacity_bytes: int, exempt_bytes: int) -> None:
        """Reservations of at most `exempt_bytes` are not counted and never wait."""
        self.capacity_bytes = capacity_bytes
        self._exempt_bytes = exempt_bytes
        self._available_bytes = capacity_bytes
        self._admission_lock = threading.Lock()
        self._released = threading.Condition()

    @contextmanager
    def reserve(self, byte_count: int) -> Iterator[None]:
        """Block until `byte_count`, at most `capacity_bytes`, is available. Not reentrant."""
        if byte_count <= self._exempt_bytes:
            yield
            return
        with self._admission_lock, self._released:
            self._released.wait_for(lambda: self._available_bytes >= byte_count)
            self._available_bytes -= byte_count
        try:
            yield
        finally:
            with self._released:
                self._available_bytes += byte_count
                self._released.notify()
