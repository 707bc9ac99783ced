"""Running a pipeline on this machine with `kfp.local`, one process per task."""

import fcntl
import io
import json
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from kfp import local

from otoflow import progress
from otoflow.data.withdrawals import PatientErasedError
from otoflow.errors import OtoflowError
from otoflow.operations.run_directories import RunDirectory
from otoflow.registry.direct_reader import check_registry
from otoflow.storage.store import open_store
from otoflow_components.task import FAILURE_PATTERN, PROGRESS_PATTERN
from otoflow_pipelines.local_spec import KILLED_PATTERN, create_local_pipeline

_CANCELLATION_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class LocalRun:
    directory: Path
    output: Any
    ingestion_summary: dict[str, Any] | None = None
    """Read before the run ends, because `otoflow forget` may delete the artifact afterwards."""

    def get_artifact_path(self, task: str, name: str) -> Path:
        """Return the path of the output artifact `name` of `task`."""
        return next(self.directory.glob(f"*/{task}/{name}"))


def run_pipeline_locally(pipeline: Any, **arguments: Any) -> LocalRun:
    """Run `pipeline` to completion, reporting progress and logging task output, and return the run.

    Raises PatientErasedError if `otoflow forget` erases one of the run's patients before registration.
    """
    check_registry()
    with RunDirectory.create() as run:
        try:
            output = _execute_pipeline(pipeline, run, arguments)
        except OtoflowError:
            _check_for_erasure(run)
            raise
        run.remove_models()
        summaries = [json.loads(path.read_bytes()) for path in run.path.glob("*/ingest/summary")]
        return LocalRun(run.path, output, summaries[0] if summaries else None)


def _check_for_erasure(run: RunDirectory) -> None:
    """If an erasure made the run fail, remove what its tasks have written since and report that cause."""
    is_erased = run.is_cancelled()
    with suppress(OtoflowError, OSError):  # An unreachable store must not hide the run's own error.
        is_erased = is_erased or run.uses_erased_patient(open_store())
    if is_erased:
        from otoflow.operations.erasure_workflow import erase_run_output

        if problems := erase_run_output(open_store()):
            raise OtoflowError(
                f"{PatientErasedError()}. First repeat `otoflow forget`: {'; '.join(problems)}"
            )
        raise PatientErasedError from None


def _execute_pipeline(pipeline: Any, run: RunDirectory, arguments: dict[str, Any]) -> Any:
    runner = local.SubprocessRunner(use_venv=False)
    local.init(runner, pipeline_root=str(run.path), workspace_root=str(run.path / "workspace"))
    log_path = run.path / "run.log"
    with (
        log_path.open("w", encoding="utf-8", buffering=1) as log,
        redirect_stdout(_TaskOutputParser(log)) as output_parser,
        warnings.catch_warnings(),
        ThreadPoolExecutor(1) as pool,  # KFP waits for a task even when interrupted, so this thread does not.
    ):
        warnings.filterwarnings("ignore", "You may be attemping to run a task")
        warnings.filterwarnings("ignore", ".*no effect in the current local runner")
        fcntl.flock(log, fcntl.LOCK_EX)  # Every task exits as soon as this lock is released.
        try:
            future = pool.submit(create_local_pipeline(pipeline, lock_file=log_path), **arguments)
            while not wait([future], _CANCELLATION_POLL_SECONDS).done:
                if run.is_cancelled():
                    raise PatientErasedError
            return future.result().output
        except RuntimeError as error:
            message = output_parser.error_message or output_parser.kill_message
            raise OtoflowError(message or f"the pipeline failed; its log is {log_path}") from error
        finally:
            fcntl.flock(log, fcntl.LOCK_UN)


class _TaskOutputParser(io.TextIOBase):
    """Text stream that writes the tasks' output to `log`, reports their progress and records failures."""

    def __init__(self, log: TextIO) -> None:
        self._log = log
        self.error_message: str | None = None
        self.kill_message: str | None = None

    def write(self, text: str) -> int:
        for line in text.splitlines():
            if match := PROGRESS_PATTERN.search(line):
                progress.report_progress(match["task"], int(match["done"]), int(match["total"]))
            elif match := FAILURE_PATTERN.search(line):
                self.error_message = json.loads(match["json"])
            elif match := KILLED_PATTERN.search(line):
                self.kill_message = (
                    f"the step {match['component']} was killed by signal {match['signal']}, "
                    "possibly out of memory; run the command again"
                )
        return self._log.write(text)
