"""Progress reporting. The library reports progress; the caller's listeners decide how to display it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

ProgressListener = Callable[[str, int, int], None]
"""Called with the task's description, the number of completed steps and the total number of steps."""

_listeners: list[ProgressListener] = []


def report_progress(task: str, completed_count: int, total: int) -> None:
    for listener in _listeners:
        listener(task, completed_count, total)


def track_progress[T](items: Iterable[T], task: str, total: int) -> Iterator[T]:
    """Yield `items`, and report the progress of `task` about 100 times at most."""
    if total:
        report_progress(task, 0, total)
    for completed_count, item in enumerate(items, 1):
        yield item
        if completed_count == total or completed_count % (total // 100 + 1) == 0:
            report_progress(task, completed_count, total)


@contextmanager
def report_step(task: str) -> Iterator[None]:
    """Report the block as a task of one step."""
    report_progress(task, 0, 1)
    yield
    report_progress(task, 1, 1)


@contextmanager
def listening(listener: ProgressListener) -> Iterator[None]:
    """Send progress reports to `listener` until the block ends."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def suppress_progress() -> Iterator[None]:
    """Discard progress reports until the block ends, for work that is one step of a larger task."""
    listeners = _listeners.copy()
    _listeners.clear()
    try:
        yield
    finally:
        _listeners.extend(listeners)
