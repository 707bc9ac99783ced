"""Exporting a version as a directory that can be served without MLflow."""

from pathlib import Path
from typing import ClassVar

from otoflow.errors import OtoflowError
from otoflow.model.directory import GRAPH_FILE, ModelDirectory
from otoflow.model.leaked_ids import describe_patient_id_leak
from otoflow.registry.lookup import load_version
from otoflow.serialization import VersionedDocument
from otoflow.storage.store import create_directory_atomically, write_atomically

ORIGIN_FILE = "origin.json"


class ExportOrigin(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.origin"
    VERSION: ClassVar[int] = 1

    version: str


def export_version(name: str, destination: Path) -> str:
    """Copy the version with the alias or number `name` atomically to `destination`, and return its number."""
    number, model = load_version(name)
    if leak := describe_patient_id_leak(model):
        raise OtoflowError(f"version {number} cannot be exported: {leak}")
    with create_directory_atomically(destination) as staging_directory:
        for file_name in {GRAPH_FILE, *model.spec.files}:
            write_atomically(staging_directory / file_name, model.read(file_name))
        write_atomically(staging_directory / ORIGIN_FILE, ExportOrigin(version=number).to_json())
        ModelDirectory.write_manifest(staging_directory, model.spec)
    return number


def read_exported_version(model: ModelDirectory) -> str | None:
    """Return the number that an exported `model` had in its registry, or None if it is no export."""
    if ORIGIN_FILE not in model.spec.files:
        return None
    return model.read_document(ExportOrigin, ORIGIN_FILE).version


def get_model_version(model_directory: ModelDirectory) -> str:
    """Return the registry version of an exported model, or else the prefix of its fingerprint."""
    return read_exported_version(model_directory) or model_directory.spec.compute_fingerprint()[:12]
