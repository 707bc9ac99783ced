"""A consistent view of the local registry, read from its SQLite file without importing MLflow."""

import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass

from otoflow import settings
from otoflow.registry.direct_reader import (
    MODEL_FILTER,
    RUN_TAG,
    ClientRequiredError,
    check_source_in_home,
    connect_read_only,
)


@dataclass(frozen=True)
class RegistrySnapshot:
    """The registered model's versions, aliases and promotion log."""

    creation_timestamps: dict[str, int]
    """Milliseconds since the epoch by version number, oldest first."""
    tags: dict[str, dict[str, str]]
    """By version number."""
    aliases: dict[str, str]
    """The version number of each alias."""
    log_entries: dict[str, str]


def read_local_snapshot() -> RegistrySnapshot:
    """Return the snapshot. Raise ClientRequiredError for a server, or if any query fails."""
    if settings.get_tracking_server_uri() or os.environ.get("MLFLOW_WORKSPACE"):
        raise ClientRequiredError
    try:
        with closing(connect_read_only()) as connection:

            def select_rows(columns: str, table: str, clauses: str = "") -> list[tuple]:
                query = f"SELECT {columns} FROM {table} WHERE {MODEL_FILTER} {clauses}"
                return connection.execute(query, {"model": settings.MODEL_NAME}).fetchall()

            connection.execute("BEGIN")
            version_rows = select_rows(
                "version, creation_time, source",
                "model_versions",
                "AND current_stage != 'Deleted_Internal' ORDER BY version",
            )
            tag_rows = select_rows("version, key, value", "model_version_tags")
            alias_rows = select_rows("alias, version", "registered_model_aliases")
            run_id = dict(select_rows("key, value", "registered_model_tags")).get(RUN_TAG)
            log_rows = connection.execute("SELECT key, value FROM params WHERE run_uuid = ?", [run_id])
            log_entries = dict(log_rows.fetchall())
            has_log = connection.execute("SELECT 1 FROM runs WHERE run_uuid = ?", [run_id]).fetchone()
    except sqlite3.Error:
        raise ClientRequiredError from None
    if run_id and not has_log:  # The client reports the missing history.
        raise ClientRequiredError
    for *_, source in version_rows:
        check_source_in_home(source)
    tags: dict[str, dict[str, str]] = {str(number): {} for number, *_ in version_rows}
    for number, key, value in tag_rows:
        if str(number) in tags:  # A deleted version keeps its tags.
            tags[str(number)][key] = value
    return RegistrySnapshot(
        creation_timestamps={str(number): timestamp for number, timestamp, _ in version_rows},
        tags=tags,
        aliases={alias: str(number) for alias, number in alias_rows},
        log_entries=log_entries,
    )
