"""Finding a registered version and fetching its model directory."""

import logging
import shutil
from functools import partial
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts, list_artifacts
from mlflow.entities.model_registry import ModelVersion

from otoflow.errors import OtoflowError
from otoflow.model.directory import ModelDirectory
from otoflow.registry.client import suppress_mlflow_errors
from otoflow.registry.direct_reader import (
    CHAMPION,
    MODEL_SUBDIRECTORY,
    NOT_FOUND_CODES,
    STATUS_TAG,
    RegistryUnavailableError,
    check_registered_checksum,
    create_missing_model_error,
    find_downloaded_model,
    get_local_model_path,
    is_local_source,
    is_version_number,
)
from otoflow.settings import MODEL_NAME
from otoflow.storage.store import create_directory_atomically


def find_version(client: MlflowClient, name: str) -> ModelVersion | None:
    """Return the version with the alias or number `name`, or None."""
    with suppress_mlflow_errors(*NOT_FOUND_CODES):
        if not name.isdecimal():
            return client.get_model_version_by_alias(MODEL_NAME, name)
        if is_version_number(name):
            return client.get_model_version(MODEL_NAME, name)
    return None


def find_gated_champion(client: MlflowClient) -> ModelVersion | None:
    """Return the champion that the gate passed, even if the alias has since been moved manually."""
    aliased = find_version(client, CHAMPION)
    if aliased is None or aliased.tags.get(STATUS_TAG) == CHAMPION:
        return aliased
    problem = (
        f"the alias champion is on version {aliased.version}, which the gate has not passed; run "
        f"`otoflow promote {aliased.version}`, or name the version with --model"
    )
    gated = [version for version in list_all_versions(client) if version.tags.get(STATUS_TAG) == CHAMPION]
    if not gated:
        raise OtoflowError(problem)
    logging.getLogger(__name__).warning("Using version %s: %s", gated[-1].version, problem)
    return gated[-1]


def get_version(client: MlflowClient, name: str) -> ModelVersion:
    """Return the version with the alias or number `name`. Raise OtoflowError if there is none."""
    if version := find_version(client, name):
        return version
    raise create_missing_model_error(name)


def list_all_versions(client: MlflowClient) -> list[ModelVersion]:
    """Return every version, oldest first. MLflow's search omits their aliases."""
    search = partial(client.search_model_versions, f"name = '{MODEL_NAME}'")
    page = search()
    versions = list(page)
    while page.token:
        page = search(page_token=page.token)
        versions += page
    return sorted(versions, key=lambda version: int(version.version))


def get_model_directory_uri(client: MlflowClient, version: ModelVersion) -> str:
    """Return the immutable URI of the version's model directory."""
    download_uri = client.get_model_version_download_uri(MODEL_NAME, version.version)
    return f"{download_uri.rstrip('/')}/{MODEL_SUBDIRECTORY}"


def fetch_model(client: MlflowClient, version: ModelVersion) -> ModelDirectory:
    """Return the version's model, downloaded once if it is remote. No code in it is run."""
    return check_registered_checksum(_open_or_download(client, version), version.tags)


def _open_or_download(client: MlflowClient, version: ModelVersion) -> ModelDirectory:
    uri = get_model_directory_uri(client, version)
    if is_local_source(uri):
        return ModelDirectory.open(get_local_model_path(uri.removesuffix(MODEL_SUBDIRECTORY)))
    directory = get_local_model_path(version.source)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if cached_model := find_downloaded_model(version.source):
            return cached_model
        shutil.rmtree(directory, ignore_errors=True)
        with create_directory_atomically(directory) as staging_directory:
            download_directory = _download_model(client, uri, str(staging_directory))
            try:
                ModelDirectory.open(download_directory).verify_checksums()
            except OtoflowError as error:
                raise OtoflowError(str(error).replace(str(download_directory), uri)) from None
            for file in list(download_directory.iterdir()):
                file.rename(staging_directory / file.name)
            download_directory.rmdir()
    return ModelDirectory.open(directory)


def _download_model(client: MlflowClient, uri: str, destination: str) -> Path:
    try:
        if list_artifacts(uri, tracking_uri=client.tracking_uri):
            return Path(download_artifacts(uri, dst_path=destination, tracking_uri=client.tracking_uri))
    except Exception as error:  # Each kind of storage raises its own library's errors.
        raise RegistryUnavailableError(f"{uri} could not be downloaded: {error!s:.300}") from error
    raise OtoflowError(f"{uri} is not an otoflow model: there is nothing there")
