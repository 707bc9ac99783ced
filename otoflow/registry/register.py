"""Recording a finished model in MLflow as the next version."""

import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.models import ModelSignature
from mlflow.models.model import ModelInfo
from mlflow.types import ParamSchema, ParamSpec

import otoflow
from otoflow import progress, settings
from otoflow.data.withdrawals import ERASED_PATIENT_TAG
from otoflow.errors import OtoflowError
from otoflow.model.adaptation import ADAPTATION_REPORT_FILE, BASE_RUN_TAG, check_registrable, read_adaptations
from otoflow.model.directory import CARD_FILE, REPORT_FILE, ModelDirectory
from otoflow.model.evaluation_results import (
    Evidence,
    TrainingHistory,
    compute_base_fingerprint,
    compute_model_fingerprint,
)
from otoflow.model.spec import ModelSpec
from otoflow.registry.append_only_log import AppendOnlyLog
from otoflow.registry.client import get_experiment_id, open_registry, set_tag_or_alias
from otoflow.registry.direct_reader import CHALLENGER, SPEC_CHECKSUM_TAG
from otoflow.registry.numbering import copy_with_next_number, correct_number
from otoflow.registry.versions import fetch_model, list_all_versions
from otoflow.settings import MODEL_NAME

_RUNTIME_PACKAGES = (
    "av",
    "filelock",
    "imagecodecs",
    "numpy",
    "onnxruntime",
    "pandas",
    "pillow",
    "pillow-heif",
    "pydantic",
    "pydicom",
    "pyyaml",
)
"""The packages that the pyfunc imports. otoflow's own code is stored inside the version."""


def register_version(model: ModelDirectory, run_id: str | None = None) -> str:
    """Register `model` as the next version, alias it `challenger`, and return its number.

    It is logged in a new MLflow run, or completes the run `run_id`. The version is created only after
    all its files are stored, so an interruption leaves no partial version.
    """
    model.verify_checksums()
    spec, evidence = model.spec, Evidence.from_model(model)
    tags = {"recipe": spec.recipe.name, "synthetic": str(spec.synthetic).lower()}
    if spec.dataset:
        tags["dataset"] = spec.dataset
    if jaccard := evidence.overall.metrics.get("samples_jaccard"):
        tags["samples_jaccard"] = f"{jaccard.value:.4f}"
    if spec.privacy:
        privacy = spec.privacy.model_dump()
        privacy |= privacy.pop("shared_noise", {})
        tags |= {name: str(value) for name, value in privacy.items() if name != "sites"}
    if adaptations := read_adaptations(model).values():
        check_registrable(spec, adaptations)
        tags["adapted_sites"] = ",".join(adaptation.site for adaptation in adaptations)
        tags["adaptation_datasets"] = ",".join(str(adaptation.dataset) for adaptation in adaptations)

    with (
        progress.report_step("Registering"),
        open_registry() as client,
        _use_tracking_uri(client.tracking_uri),
    ):
        if adaptations and not spec.dataset:
            tags |= _get_federated_base_tags(client, spec)
        with (
            copy_with_next_number(client, model) as numbered_model,
            mlflow.start_run(
                run_id, experiment_id=None if run_id else get_experiment_id(client), tags=tags
            ) as run,
        ):
            # An existing run has already logged its curves during training.
            curves = [] if run_id else list(_list_curve_metrics(TrainingHistory.from_model(model)))
            test_metrics = [
                _create_metric(f"test_{name}", estimate.value)
                for name, estimate in evidence.overall.metrics.items()
            ]
            params = [
                Param(name, str(value))
                for name, value in _flatten_values(spec.recipe.model_dump(mode="json"))
            ]
            client.log_batch(run.info.run_id, [*test_metrics, *curves], params)
            for name in (REPORT_FILE, CARD_FILE, *([ADAPTATION_REPORT_FILE] if adaptations else [])):
                client.log_artifact(run.info.run_id, str(numbered_model.path / name))
            model_info = _log_model(numbered_model)
            tags[SPEC_CHECKSUM_TAG] = numbered_model.compute_spec_checksum()
        AppendOnlyLog.open(client)  # The first call also creates the registered model.
        version = client.create_model_version(
            MODEL_NAME,
            model_info.artifact_path,
            run.info.run_id,
            tags,
            description=model.read(CARD_FILE).decode().partition("## Results")[0][:5000],
            model_id=model_info.model_id,
        )
        correct_number(client, model, version, model_info.model_id)
        set_tag_or_alias(client.set_registered_model_alias, CHALLENGER, version.version)
    return str(version.version)


def _get_federated_base_tags(client: MlflowClient, spec: ModelSpec) -> dict[str, str]:
    """Return the tags that tie an adapted version to its base's federated run, by which `forget` finds it."""
    for version in list_all_versions(client):
        if {"dataset", "epsilon", "adapted_sites"}.isdisjoint(version.tags):
            with suppress(OtoflowError):  # Another version's files may be damaged or deleted.
                if compute_model_fingerprint(fetch_model(client, version).spec) == compute_base_fingerprint(
                    spec
                ):
                    inherited = {name: version.tags[name] for name in {ERASED_PATIENT_TAG} & {*version.tags}}
                    return inherited | {BASE_RUN_TAG: version.run_id}
    return {}


@contextmanager
def _use_tracking_uri(uri: str) -> Iterator[None]:
    """Set MLflow's tracking URI temporarily. It is kept in the environment, where it would look user-set."""
    previous_uri = settings.get_tracking_server_uri()
    mlflow.set_tracking_uri(uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(previous_uri)


def _log_model(model: ModelDirectory) -> ModelInfo:
    with tempfile.TemporaryDirectory() as temporary_directory, warnings.catch_warnings():
        # The signature only declares the `site` parameter, so there is no input schema to validate.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        ignore = shutil.ignore_patterns("__pycache__", "manifests")
        code_directory = shutil.copytree(
            Path(otoflow.__file__).parent, Path(temporary_directory, "otoflow"), ignore=ignore
        )
        return mlflow.pyfunc.log_model(
            name=MODEL_NAME,
            loader_module="otoflow.registry.pyfunc",
            data_path=str(shutil.copytree(model.path, Path(temporary_directory, "model"))),
            signature=ModelSignature(params=ParamSchema([ParamSpec("site", "string", "")])),
            code_paths=[str(code_directory)],
            pip_requirements=[f"{name}=={metadata.version(name)}" for name in _RUNTIME_PACKAGES],
        )


def _create_metric(name: str, value: float, step: int = 0) -> Metric:
    return Metric(name, value, int(time.time() * 1000), step)


def _list_curve_metrics(history: TrainingHistory) -> Iterator[Metric]:
    for name, values in history.curves.items():
        yield from (_create_metric(name, value, step) for step, value in enumerate(values, 1))


def _flatten_values(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten_values(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            yield from _flatten_values(dict(enumerate(value, 1)), f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
