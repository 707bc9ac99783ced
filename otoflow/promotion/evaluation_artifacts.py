"""Evaluation records as artifacts of a version's MLflow run, where every gate on the registry finds them."""

import tempfile
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from otoflow.promotion.evaluations import EvaluationRecord
from otoflow.registry.direct_reader import RegistryUnavailableError

ARTIFACT_DIRECTORY = "evaluations"


def save_evaluation_record(
    client: MlflowClient, version: ModelVersion, name: str, record: EvaluationRecord
) -> None:
    """Store `record`, in place of any earlier one with this `name`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"{name}.json")
        path.write_bytes(record.to_json())
        client.log_artifact(version.run_id, str(path), ARTIFACT_DIRECTORY)


def load_evaluation_records(client: MlflowClient, version: ModelVersion) -> list[EvaluationRecord]:
    """Return every evaluation record that is stored with `version`."""
    if not version.run_id:
        return []
    with tempfile.TemporaryDirectory() as directory:
        try:
            documents = {}
            for artifact in client.list_artifacts(version.run_id, ARTIFACT_DIRECTORY):
                if artifact.path.endswith(".json"):
                    local_path = client.download_artifacts(version.run_id, artifact.path, directory)
                    documents[artifact.path] = Path(local_path).read_bytes()
        except Exception as error:  # Each kind of storage raises its own library's errors.
            if getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST":
                return []
            raise RegistryUnavailableError(
                f"the evaluations of version {version.version} could not be downloaded: {error!s:.300}"
            ) from error
    return [
        EvaluationRecord.from_json(data, f"the artifact {path} of version {version.version}")
        for path, data in documents.items()
    ]
