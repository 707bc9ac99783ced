"""Thread pool that runs queued images in micro-batches, with no batching delay."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from otoflow.model.predictor import MICRO_BATCH_SIZE
from otoflow.parallel import get_core_count

type StagedJob[T] = Generator[None, None, T]
"""A job that yields between its stages, and returns its result."""


class MicroBatcher:
    """One thread per core. Each advances a few queued jobs through their stages together."""

    def __init__(self) -> None:
        self._thread_count = get_core_count()
        self._pool = ThreadPoolExecutor(self._thread_count, "answer")
        self._queued_jobs: deque[tuple[StagedJob[Any], asyncio.Future[Any]]] = deque()
        self._idle_thread_count = self._thread_count
        self._lock = threading.Lock()

    async def run_jobs[T](self, jobs: Iterable[StagedJob[T]]) -> list[T]:
        """Return each job's result, in order.

        Only a bounded number of `jobs` is queued at a time, so a large batch does not delay a single
        image.
        """
        results: list[T] = []
        pending: deque[asyncio.Future[T]] = deque()
        try:
            for job in jobs:
                pending.append(self._submit_job(job))
                if len(pending) == 2 * MICRO_BATCH_SIZE * self._thread_count:
                    results.append(await pending[0])
                    pending.popleft()
            return results + [await future for future in pending]
        finally:
            for future in pending:
                future.cancel()
            if any(future.cancelled() for future in pending):
                self._discard_cancelled()

    def _discard_cancelled(self) -> None:
        """Free the images of cancelled jobs now, since they no longer count towards any limit."""
        with self._lock:
            self._queued_jobs = deque(
                (job, future) for job, future in self._queued_jobs if not future.cancelled()
            )

    def _submit_job[T](self, job: StagedJob[T]) -> asyncio.Future[T]:
        future = asyncio.get_running_loop().create_future()
        with self._lock:
            self._queued_jobs.append((job, future))
            if self._idle_thread_count:
                self._idle_thread_count -= 1
                self._pool.submit(self._process_queue)
        return future

    def _process_queue(self) -> None:
        while running := self._dequeue_batch():
            completed: list[tuple[asyncio.Future[Any], Any]] = []
            while running:
                job, future = running.popleft()
                try:
                    if not future.cancelled():
                        next(job)
                        running.append((job, future))
                except StopIteration as stop:
                    completed.append((future, stop.value))
                except Exception as error:
                    completed.append((future, error))
            for future, outcome in completed:
                with suppress(RuntimeError):  # The server has stopped.
                    future.get_loop().call_soon_threadsafe(_resolve_future, future, outcome)

    def _dequeue_batch(self) -> deque[tuple[StagedJob[Any], asyncio.Future[Any]]]:
        """Dequeue this thread's share of the jobs. If there is none, mark the thread as idle."""
        with self._lock:
            batch_size = min(MICRO_BATCH_SIZE, math.ceil(len(self._queued_jobs) / self._thread_count))
            if not batch_size:
                self._idle_thread_count += 1
            return deque(self._queued_jobs.popleft() for _ in range(batch_size))


def _resolve_future(future: asyncio.Future[Any], outcome: object) -> None:
    if future.cancelled():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
