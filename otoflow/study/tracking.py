"""Logging a study to MLflow: one parent run with its files, and one child run per arm."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from otoflow.registry.client import get_experiment_id, open_registry
from otoflow.serialization import compute_sha256


def log_study(results: Mapping[str, Any], report_directory: Path) -> str:
    """Log `results` and the files in `report_directory`, and return the parent run's id.

    Identical results are logged once, and an interrupted run is replaced.
    """
    results_digest = compute_sha256(json.dumps(results).encode())[:16]
    tags = {
        "study": results["study"],
        "study_id": results["id"],
        "study_results": results_digest,
        "synthetic": str(results["data"]["synthetic"]).lower(),
    }
    with open_registry() as client:
        experiment = get_experiment_id(client)
        existing_runs = client.search_runs([experiment], f"tags.study_results = '{results_digest}'")
        for run in existing_runs:
            if run.info.status == "FINISHED" and "mlflow.parentRunId" not in run.data.tags:
                return str(run.info.run_id)
        for run in existing_runs:
            client.delete_run(run.info.run_id)

        parent_run_id = client.create_run(
            experiment, tags=tags, run_name=f"study {results['study']}"
        ).info.run_id
        parameters = results["settings"] | {
            "recipe": results["recipe"],
            "dataset": results["data"]["dataset"],
        }
        client.log_batch(parent_run_id, params=_create_mlflow_params(parameters))
        for name, arm in results["arms"].items():
            child_tags = tags | {"mlflow.parentRunId": parent_run_id}
            _log_arm(client, client.create_run(experiment, tags=child_tags, run_name=name).info.run_id, arm)
        client.log_artifacts(parent_run_id, str(report_directory))
        client.set_terminated(parent_run_id)
        return str(parent_run_id)


def _create_mlflow_params(parameters: Mapping[str, Any]) -> list[Param]:
    return [Param(name, json.dumps(value, ensure_ascii=False)[:6000]) for name, value in parameters.items()]


def _log_arm(client: MlflowClient, run: str, arm: Mapping[str, Any]) -> None:
    metric_values = {name: estimate["value"] for name, estimate in arm["metrics"].items()} | arm["figures"]
    metric_values |= {name: arm[name] for name in ("epsilon", "seconds_a_cell") if arm[name] is not None}
    if "cost" in arm:
        metric_values["milliseconds"] = arm["cost"]["milliseconds"]
    curves = {name: [value] for name, value in metric_values.items()}
    curves["samples_jaccard_by_cell"] = arm["by_cell"].get("samples_jaccard", [])
    timestamp_ms = int(time.time() * 1000)
    points = [(name, step, value) for name, values in curves.items() for step, value in enumerate(values)]
    metrics = [Metric(name, value, timestamp_ms, step) for name, step, value in points if value is not None]
    client.log_batch(run, metrics, _create_mlflow_params({"recipe": arm["recipe"]}))
    client.set_terminated(run)
