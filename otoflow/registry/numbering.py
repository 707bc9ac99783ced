"""Writing a version's number into its files, which are stored before MLflow assigns it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from otoflow.model.directory import REPORT_FILE, ModelDirectory
from otoflow.model.version_stamp import copy_with_version
from otoflow.registry.client import set_tag_or_alias
from otoflow.registry.direct_reader import MODEL_SUBDIRECTORY, SPEC_CHECKSUM_TAG
from otoflow.registry.versions import list_all_versions


@contextmanager
def copy_with_next_number(client: MlflowClient, model: ModelDirectory) -> Iterator[ModelDirectory]:
    """Yield a temporary copy of `model` whose report has the number that MLflow is expected to assign."""
    number = 1 + max((int(version.version) for version in list_all_versions(client)), default=0)
    with tempfile.TemporaryDirectory() as directory:
        yield copy_with_version(model, number, Path(directory))


def correct_number(client: MlflowClient, model: ModelDirectory, version: ModelVersion, model_id: str) -> None:
    """Store the files again if a concurrent registration or a deleted version took the expected number."""
    with tempfile.TemporaryDirectory() as directory:
        corrected = copy_with_version(model, int(version.version), Path(directory, MODEL_SUBDIRECTORY))
        checksum = corrected.compute_spec_checksum()
        if checksum == version.tags[SPEC_CHECKSUM_TAG]:
            return
        client.log_artifact(version.run_id, str(corrected.path / REPORT_FILE))
        for name, file_checksum in model.spec.files.items():
            if corrected.spec.files[name] == file_checksum:
                (corrected.path / name).unlink()
        client.log_model_artifacts(model_id, directory)
        set_tag_or_alias(client.set_model_version_tag, str(version.version), SPEC_CHECKSUM_TAG, checksum)
