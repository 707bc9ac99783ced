"""Entry point of a local task's process: it runs KFP's executor, and exits when the run does.

Usage: python -m otoflow_pipelines.task_process EXECUTOR_MODULE INTERPRETER LOCK_FILE SOURCE ARGUMENT...
"""

import fcntl
import gc
import os
import runpy
import sys
import tempfile
import threading
from pathlib import Path


def main() -> None:
    # Imports create no garbage, yet collections take a fifth of their time. `log_task` re-enables them.
    gc.disable()
    from otoflow_components.task import log_failures

    executor_module, interpreter, *arguments = sys.argv[1:]
    # SubprocessRunner replaces "python3" with the interpreter's path in every argument, even in a data path.
    lock_file, source, *executor_arguments = [text.replace(interpreter, "python3") for text in arguments]
    threading.Thread(target=_exit_when_unlocked, args=[Path(lock_file)], daemon=True).start()
    with log_failures(), tempfile.TemporaryDirectory() as directory:
        module_path = Path(directory, "ephemeral_component.py")
        module_path.write_text(source, "utf-8")
        sys.argv[1:] = ["--component_module_path", str(module_path), *executor_arguments]
        runpy.run_module(executor_module, run_name="__main__")
    gc.freeze()  # Skips the full collection at exit.


def _exit_when_unlocked(lock_file: Path) -> None:
    """Block until the run's process releases `lock_file`, which the kernel does if that process is killed."""
    try:
        with lock_file.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
