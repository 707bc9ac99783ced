"""The MLflow run of a federated run, which also records whether it can be resumed."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from otoflow.federation.protocol.plan import Plan
from otoflow.federation.server.admission import RunClosedError
from otoflow.federation.server.rounds import RoundResult
from otoflow.registry.client import get_experiment_id, open_registry

_TERMS_TAG = "federation.terms"
_CLOSED_TAG = "federation.closed"


def find_unfinished_run(client: MlflowClient, terms_hash: str) -> str | None:
    """Return the id of the latest run with `terms_hash`, or None if it is closed or has a version."""
    for run in client.search_runs(
        [get_experiment_id(client)], f"tags.`{_TERMS_TAG}` = '{terms_hash}'", max_results=1
    ):
        is_closed = _CLOSED_TAG in run.data.tags
        if not (is_closed or client.search_model_versions(f"run_id = '{run.info.run_id}'")):
            return run.info.run_id
    return None


def create_run(client: MlflowClient, terms_hash: str, plan: Plan) -> str:
    """Create an MLflow run with `terms_hash` and the settings of `plan`, and return its id."""
    settings = plan.federation.model_dump() | {"sites": ", ".join(plan.sites), "rounds": plan.rounds}
    settings |= plan.model_dump(include={"kind", "requester", "purpose", "new_cohorts_only"})
    run_id = client.create_run(get_experiment_id(client), tags={_TERMS_TAG: terms_hash}).info.run_id
    client.log_batch(
        run_id, params=[Param(f"federation.{name}", str(value)) for name, value in settings.items()]
    )
    return run_id


@contextmanager
def track_run_status(run: str) -> Iterator[MlflowClient]:
    """Mark the run as running, and as failed if the block raises. Registration marks it finished."""
    with open_registry() as client:
        client.update_run(run, "RUNNING")
        try:
            yield client
        except RunClosedError:
            mark_closed(client, run, "KILLED")
            raise
        except BaseException:
            client.set_terminated(run, "FAILED")
            raise


def mark_closed(client: MlflowClient, run: str, status: str) -> None:
    """End the run with `status`, so that the same settings start a new run."""
    client.set_tag(run, _CLOSED_TAG, "true")
    client.set_terminated(run, status)


def log_round(client: MlflowClient, run: str, round_result: RoundResult) -> None:
    values = {
        **round_result.metrics,
        "sites_present": len(round_result.sites),
        "epsilon": round_result.epsilon,
    }
    timestamp_ms = int(time.time() * 1000)
    client.log_batch(
        run,
        [
            Metric(name, value, timestamp_ms, round_result.number)
            for name, value in values.items()
            if math.isfinite(value)
        ],
    )
