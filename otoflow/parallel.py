"""The CPU allowance, and thread pools sized by it. Pillow, NumPy and ONNX Runtime release the GIL."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any


def get_core_count() -> int:
    """Return the number of CPU cores available to this process, within its container's CPU limit.

    Every thread pool is sized by this function.
    """
    return min([os.process_cpu_count() or 1, *read_cpu_limits(Path("/"))])


def read_cpu_limits(root: Path) -> list[int]:
    """Return the CPU limits of this process's cgroup and its ancestors, rounded up to whole cores.

    Args:
        root: The directory that contains `proc` and `sys`.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # Not Linux.
        return []
    limits = []
    for membership in memberships:
        _, controllers, cgroup = membership.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_names = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, file_names = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        relative_path = Path(cgroup.lstrip("/"))
        for directory in (relative_path, *relative_path.parents):
            # A container's own cgroup may be mounted as the root. No limit is "max" in v2, and -1 in v1.
            with suppress(OSError, ValueError):
                text = " ".join((mount / directory / name).read_text() for name in file_names)
                quota, period = map(int, text.split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return limits


def limit_native_thread_pools() -> None:
    """Size the thread pools of BLAS, OpenMP and TensorFlow by the CPU limit, unless the user has sized them.

    These libraries count the node's cores and read the variables when they load, so call this before then.
    """
    core_count = get_core_count()
    if core_count < (os.process_cpu_count() or 1):
        for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
            os.environ.setdefault(name, str(core_count))


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, on one thread per core, with up to four items per thread computed ahead."""
    worker_count = get_core_count()
    with ThreadPoolExecutor(worker_count) as pool:
        yield from pool.map(function, items, buffersize=4 * worker_count)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. Its threads busy-wait, which on loaded cores costs more than it saves."""
    with _get_thread_pool_controller().limit(limits=1, user_api="blas"):
        yield


@cache
def _get_thread_pool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
