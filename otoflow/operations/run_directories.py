"""The directories of local pipeline runs, `runs/TIMESTAMP-ID` in the home. A running run holds a lock."""

import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from otoflow import settings
from otoflow.data.dataset import DataSet
from otoflow.data.withdrawals import find_erased_use
from otoflow.errors import OtoflowError
from otoflow.storage.locations import DATASET_ARTIFACT, EVALUATED_MODEL_ARTIFACT, PIPELINE_ARTIFACTS
from otoflow.storage.permissions import create_private_directory, restrict_permissions
from otoflow.storage.store import Store


def get_runs_root() -> Path:
    return settings.get_home_directory() / "runs"


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    @contextmanager
    def create(cls) -> Iterator[Self]:
        """Create a directory, and mark its run as running until the block ends."""
        run = cls(get_runs_root() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
        create_private_directory(run.path.parent)
        with FileLock(run._lock_path):
            try:
                create_private_directory(run.path)
                yield run
            finally:
                restrict_permissions(run.path)
                run._lock_path.unlink(missing_ok=True)

    @classmethod
    def list_all(cls) -> list[Self]:
        """Return the home's run directories, oldest first."""
        pattern = f"{'[0-9]' * 8}-{'[0-9]' * 6}-*/"
        return [cls(path) for path in sorted(get_runs_root().glob(pattern))]

    def wait_until_finished(self, timeout: float) -> bool:
        """Return whether the run has ended, or was killed, within `timeout` seconds."""
        if not self._lock_path.exists():
            return True
        with suppress(Timeout), FileLock(self._lock_path, timeout=timeout):
            self._lock_path.unlink(missing_ok=True)
            return True
        return False

    def uses_erased_patient(self, store: Store) -> bool:
        """Return whether the run's data set contains a patient whom `store` records as erased."""
        for path in self.path.glob(f"*/{DATASET_ARTIFACT.task}/{DATASET_ARTIFACT.name}"):
            try:
                dataset_id = DataSet.from_file(path).id
            except OtoflowError:  # The task is still writing it.
                return False
            return find_erased_use(store, [dataset_id]) is not None
        return False

    def request_cancellation(self) -> None:
        """Ask the run to stop, unless only registration is left, which makes its own check."""
        if not any(self.path.glob(f"*/{EVALUATED_MODEL_ARTIFACT.task}/executor_output.json")):
            (self.path / "cancelled").touch()

    def is_cancelled(self) -> bool:
        return (self.path / "cancelled").exists()

    def remove_models(self) -> None:
        """Delete the tasks' copies of the model, which make up nearly all of a run's size."""
        for artifact in PIPELINE_ARTIFACTS:
            if artifact.name == EVALUATED_MODEL_ARTIFACT.name:
                for path in self.path.glob(f"*/{artifact.task}/{artifact.name}/"):
                    shutil.rmtree(path)

    @property
    def _lock_path(self) -> Path:
        return self.path.with_name(f".{self.path.name}.lock")
