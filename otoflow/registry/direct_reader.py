"""Reading one version from the registry without importing MLflow, which takes seconds.

Nothing is cached: each call queries MLflow's REST API or its SQLite file. A query that cannot be answered
with certainty raises ClientRequiredError, and the caller falls back to MLflow's client.
"""

import base64
import json
import os
import sqlite3
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlencode, urlsplit

from otoflow import settings
from otoflow.errors import OtoflowError
from otoflow.model.directory import ModelDirectory
from otoflow.serialization import compute_sha256
from otoflow.settings import MODEL_NAME

CHAMPION, CHALLENGER = "champion", "challenger"
STATUS_TAG = "status"
"""Its value is CHAMPION on the version that the gate last passed or restored."""
SPEC_CHECKSUM_TAG = "model_checksum"
"""The checksum of `model.json`, held outside the version's files."""
RUN_TAG = "history_run"
"""The registered model's tag that names the run whose parameters are the promotion history."""
MODEL_FILTER = "workspace = 'default' AND name = :model"
"""The SQL condition that selects the registered model's rows."""
MODEL_SUBDIRECTORY = "data/model"
"""The model directory's path within the MLflow model."""
NOT_FOUND_CODES = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
"""MLflow's error codes for a missing model or version, and for a missing alias."""
TIMEOUT_SECONDS = 5
"""Seconds to wait for the server's response or the database's lock."""


class RegistryUnavailableError(OtoflowError):
    """The registry, or the storage behind it, did not answer. This says nothing about any version."""


class ClientRequiredError(Exception):
    """The query cannot be answered without the MLflow client."""


@dataclass(frozen=True)
class VersionInfo:
    """A registered version's number, source URI and tags."""

    number: str
    source: str
    tags: dict[str, str]

    def open_model(self) -> ModelDirectory:
        """Return the version's model. Raise ClientRequiredError if it has yet to be downloaded."""
        if is_local_source(self.source):
            return check_registered_checksum(
                ModelDirectory.open(get_local_model_path(self.source)), self.tags
            )
        if model := find_downloaded_model(self.source):
            return check_registered_checksum(model, self.tags)
        raise ClientRequiredError


def check_registered_checksum(model: ModelDirectory, tags: Mapping[str, str]) -> ModelDirectory:
    """Return `model`, unless its `model.json` differs from the one that the version's `tags` record."""
    if SPEC_CHECKSUM_TAG in tags:
        model.check_spec_checksum(tags[SPEC_CHECKSUM_TAG])
    return model


def find_downloaded_model(source: str) -> ModelDirectory | None:
    """Return the local copy of the version at `source`, or None if there is no intact one."""
    try:
        model = ModelDirectory.open(get_local_model_path(source))
        model.verify_checksums()
    except OtoflowError:
        return None
    return model


def is_version_number(name: str) -> bool:
    """Return whether `name` is a version number that MLflow's database can hold."""
    return name.isascii() and name.isdecimal() and len(name) < 10


def is_local_source(source: str) -> bool:
    return source.startswith(("file:", "/"))


def get_local_model_path(source: str) -> Path:
    """Return the local model directory of the version at `source`, which may not be downloaded yet."""
    if is_local_source(source):
        return Path(
            unquote(urlsplit(source).path) if source.startswith("file:") else source, MODEL_SUBDIRECTORY
        )
    return settings.get_home_directory() / "models" / compute_sha256(source.encode())[:16]


def get_database_path() -> Path:
    """Return the path of the local registry's SQLite file."""
    home = settings.get_home_directory()
    if "?" in str(home) or unquote(str(home)) != str(home):
        raise OtoflowError(
            f"MLflow reads the ? or % in {home} as part of an address; set OTOFLOW_HOME elsewhere"
        )
    return home / "mlflow.db"


def get_artifact_root() -> str:
    return (settings.get_home_directory() / "mlartifacts").as_uri()


def describe_registry() -> str:
    """Return the registry's address for messages, without any credentials."""
    if server := settings.get_tracking_server_uri():
        address = urlsplit(server)
        return server.replace(address.netloc, address.netloc.rpartition("@")[2])
    return str(settings.get_home_directory())


def read_version_info(name: str) -> VersionInfo | None:
    """Return the version with the alias or number `name`, or None if there is none.

    Raises:
        ClientRequiredError: Only the MLflow client can resolve `name`.
        RegistryUnavailableError: The registry did not answer.
    """
    if os.environ.get("MLFLOW_WORKSPACE") or name.lower() == "latest":
        raise ClientRequiredError
    if name.isdecimal() and not is_version_number(name):
        return None
    server = settings.get_tracking_server_uri()
    if not server:
        return _read_from_database(name) if get_database_path().exists() else None
    if urlsplit(server).scheme not in ("http", "https") or "@" in server:
        raise ClientRequiredError
    return _read_from_server(server, name)


def connect_read_only() -> sqlite3.Connection:
    """Return a read-only connection to the local registry."""
    return sqlite3.connect(f"{get_database_path().as_uri()}?mode=ro", timeout=TIMEOUT_SECONDS, uri=True)


def check_source_in_home(source: str) -> None:
    """Raise ClientRequiredError if the home has moved, since opening the client rewrites the stored URIs."""
    if "/mlartifacts/" in source and not source.startswith(get_artifact_root()):
        raise ClientRequiredError


def _read_from_database(name: str) -> VersionInfo | None:
    alias_subquery = f"(SELECT version FROM registered_model_aliases WHERE {MODEL_FILTER} AND alias = :name)"
    query = f"""
        SELECT version, source, key, value
        FROM model_versions LEFT JOIN model_version_tags USING (workspace, name, version)
        WHERE {MODEL_FILTER} AND version = {":name" if name.isdecimal() else alias_subquery}
            AND current_stage != 'Deleted_Internal'
    """
    try:
        with closing(connect_read_only()) as connection:
            rows = connection.execute(query, {"model": MODEL_NAME, "name": name}).fetchall()
    except sqlite3.Error as error:
        if error.sqlite_errorname in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
            raise RegistryUnavailableError(
                f"the registry {get_database_path()} is damaged ({error}); restore it"
            ) from None
        raise ClientRequiredError from None
    if not rows:
        return None
    number, source, *_ = rows[0]
    check_source_in_home(source)
    return VersionInfo(str(number), source, {key: value for *_, key, value in rows if key})


def _read_from_server(server: str, name: str) -> VersionInfo | None:
    import http.client
    import ssl
    import urllib.error
    import urllib.request

    if name.isdecimal():
        route, field = "model-versions/get", "version"
    else:
        route, field = "registered-models/alias", "alias"
    query = urlencode({"name": MODEL_NAME, field: name})
    try:
        request = urllib.request.Request(f"{server.rstrip('/')}/api/2.0/mlflow/{route}?{query}")
        if authorization := _get_authorization():
            request.add_unredirected_header("Authorization", authorization)
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            version = json.load(response)["model_version"]
        tags = {tag["key"]: tag.get("value", "") for tag in version.get("tags", ())}
        return VersionInfo(version["version"], version["source"], tags)
    except urllib.error.HTTPError as error:
        if error.code >= 500:
            raise _create_unavailable_error(error) from None
        if error.code == 401 and os.environ.get("MLFLOW_TRACKING_PASSWORD"):
            raise RegistryUnavailableError(
                f"MLflow at {describe_registry()} refused the login; check MLFLOW_TRACKING_USERNAME and "
                "MLFLOW_TRACKING_PASSWORD"
            ) from None
        with suppress(ValueError, KeyError, TypeError, OSError):
            if json.load(error)["error_code"] in NOT_FOUND_CODES:
                return None
        raise ClientRequiredError from None
    except OSError as error:
        reason = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(reason, ssl.SSLError):  # MLflow has settings of its own for certificates.
            raise ClientRequiredError from None
        raise _create_unavailable_error(reason) from None
    except ValueError, KeyError, TypeError, http.client.HTTPException:
        raise ClientRequiredError from None


def _get_authorization() -> str | None:
    user = os.getenv("MLFLOW_TRACKING_USERNAME")
    password = os.getenv("MLFLOW_TRACKING_PASSWORD")
    token = os.getenv("MLFLOW_TRACKING_TOKEN")
    if user and password:
        return f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"
    return token and f"Bearer {token}"


def _create_unavailable_error(reason: object) -> RegistryUnavailableError:
    return RegistryUnavailableError(
        f"MLflow at {describe_registry()} does not answer ({reason}); start it, correct MLFLOW_TRACKING_URI, "
        "or unset that to use this machine's registry"
    )


def create_missing_model_error(name: str) -> OtoflowError:
    remedy = {
        CHAMPION: "promote one with `otoflow promote challenger`, or name another with --model",
        CHALLENGER: "train one with `otoflow run`",
    }.get(name, "name champion, challenger or a version's number (see `otoflow versions`)")
    return OtoflowError(f'the registry at {describe_registry()} has no model "{name}"; {remedy}')


def check_registry() -> None:
    """Raise RegistryUnavailableError within seconds during an outage. MLflow's client takes minutes."""
    with suppress(ClientRequiredError):
        read_version_info(CHAMPION)
