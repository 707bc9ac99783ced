"""A task's log lines for progress and failures. Users read them in Kubeflow, and a local run parses them."""

import gc
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from kfp import dsl

from otoflow import progress
from otoflow.errors import OtoflowError, convert_to_otoflow_errors

if TYPE_CHECKING:
    from otoflow.model.directory import ModelDirectory

PROGRESS_PATTERN = re.compile(r"\[otoflow\] (?P<task>.+): (?P<done>\d+)/(?P<total>\d+)$")
FAILURE_PATTERN = re.compile(r"\[otoflow\] error: (?P<json>\".*\")$")


@contextmanager
def log_task() -> Iterator[None]:
    """Log the progress and failures of a component's body. Enter it after the component's imports."""
    if not gc.isenabled():  # A local task's process disables collection while it imports.
        gc.freeze()
        gc.enable()
    with (
        log_failures(),
        progress.listening(lambda name, done, total: print(f"[otoflow] {name}: {done}/{total}", flush=True)),
    ):
        yield


@contextmanager
def log_failures() -> Iterator[None]:
    """Log an OtoflowError as one line and exit with status 1, instead of printing a traceback."""
    try:
        with convert_to_otoflow_errors():
            yield
    except OtoflowError as error:
        print(f"[otoflow] error: {json.dumps(str(error))}", flush=True)
        raise SystemExit(1) from None


def publish_results(model: ModelDirectory, metrics: dsl.Metrics, report: dsl.HTML) -> None:
    """Write the metrics and report of `model` to the artifacts that the Kubeflow UI displays."""
    from otoflow.model.directory import REPORT_FILE
    from otoflow.model.evaluation_results import Evidence

    for name, estimate in Evidence.from_model(model).overall.metrics.items():
        metrics.log_metric(name, round(estimate.value, 4))
    Path(report.path).write_bytes(model.read(REPORT_FILE))
