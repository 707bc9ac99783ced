"""The connection to MLflow: a server if one is named, or else SQLite and files in the home."""

import logging
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from otoflow import settings
from otoflow.registry.direct_reader import (
    RegistryUnavailableError,
    check_registry,
    describe_registry,
    get_artifact_root,
    get_database_path,
)
from otoflow.storage.store import write_atomically

EXPERIMENT_NAME = "otoflow"
_URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)

for _logger_name in ("mlflow", "alembic"):
    logging.getLogger(_logger_name).setLevel(logging.ERROR)
# By default MLflow retries an unreachable server for over four minutes.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
# Standard output is for results.
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")


def get_tracking_uri() -> str:
    """Return the configured server's URI, or else that of the SQLite database in the home."""
    return settings.get_tracking_server_uri() or f"sqlite:///{get_database_path()}"


@contextmanager
def open_registry() -> Iterator[MlflowClient]:
    """Yield an MLflow client. MLflow and SQLite errors in the block become RegistryUnavailableError."""
    uri = get_tracking_uri()
    check_registry()
    try:
        if settings.get_tracking_server_uri():
            client = MlflowClient(uri, uri)
        else:
            settings.get_home_directory().mkdir(parents=True, exist_ok=True)
            with FileLock(settings.get_home_directory() / "mlflow.lock"):
                if not get_database_path().exists():
                    write_atomically(get_database_path(), _create_empty_database())
                client = MlflowClient(uri, uri)
                _rewrite_artifact_uris(client.get_experiment(get_experiment_id(client)).artifact_location)
        yield client
    except MlflowException as error:
        if "Failed to establish a new connection" in error.message:
            raise RegistryUnavailableError(
                f"MLflow at {describe_registry()} stopped answering; run the command again once it is back"
            ) from error
        raise RegistryUnavailableError(f"MLflow at {describe_registry()}: {error.message:.500}") from error
    except sqlite3.Error as error:
        raise RegistryUnavailableError(
            f"the registry {get_database_path()} cannot be written: {error}"
        ) from error


@cache
def _create_empty_database() -> bytes:
    """Return a new database, created in memory: MLflow cannot open or finish a partly created schema."""
    name = "file::memory:?cache=shared"
    with closing(sqlite3.connect(name, uri=True)) as connection:
        uri = f"sqlite:///{name}&uri=true"
        MlflowClient(uri, uri)
        return connection.serialize()


def get_experiment_id(client: MlflowClient) -> str:
    """Return the id of otoflow's experiment, which is created if necessary."""
    if experiment := client.get_experiment_by_name(EXPERIMENT_NAME):
        return experiment.experiment_id
    artifacts = None if settings.get_tracking_server_uri() else get_artifact_root()
    with suppress_mlflow_errors("RESOURCE_ALREADY_EXISTS"):
        client.create_experiment(EXPERIMENT_NAME, artifacts)
    return client.get_experiment_by_name(EXPERIMENT_NAME).experiment_id


def _rewrite_artifact_uris(stored_root: str) -> None:
    """Rewrite the absolute URIs that MLflow stores, if the home was moved or copied from `stored_root`."""
    if stored_root == get_artifact_root():
        return
    with closing(sqlite3.connect(get_database_path())) as connection, connection:
        for table, column in _URI_COLUMNS:
            connection.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE instr({column}, :old) = 1",
                {"old": stored_root, "new": get_artifact_root()},
            )


def set_tag_or_alias(setter: Callable[..., None], *arguments: str) -> None:
    """Set one of the model's tags or aliases, which another command may be setting too.

    MLflow selects the row and then inserts it, so the slower of two first writers fails. Its retry finds the
    row.
    """
    try:
        setter(settings.MODEL_NAME, *arguments)
    except MlflowException as error:
        if error.error_code != "BAD_REQUEST":
            raise
        setter(settings.MODEL_NAME, *arguments)


@contextmanager
def suppress_mlflow_errors(*codes: str) -> Iterator[None]:
    """Suppress MLflow errors whose code is one of `codes`."""
    try:
        yield
    except MlflowException as error:
        if error.error_code not in codes:
            raise
