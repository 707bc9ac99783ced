"""Process settings that reduce the start-up time and memory of serving and prediction."""

import ctypes
import gc
import os
import platform

# Parameter numbers of glibc's mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_MALLOC_OPTIONS = {_M_TRIM_THRESHOLD: 16 * 2**20, _M_MMAP_THRESHOLD: 4 * 2**20, _M_ARENA_MAX: 1}
"""With its defaults, glibc retains the memory of freed uploads, in one arena per thread."""


def begin_startup() -> None:
    """Configure OpenBLAS and malloc, and pause garbage collection. Call it before NumPy is imported."""
    # Idle OpenBLAS threads busy-wait, and each core already processes its own image.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def finish_startup() -> None:
    """Resume garbage collection, excluding the long-lived objects that start-up created."""
    gc.freeze()
    gc.enable()
