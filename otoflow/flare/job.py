"""The definition of the only NVFlare job. It names two installed classes and takes no arguments."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

RELAY_CLASS = "otoflow.flare.relay.Relay"
EXECUTOR_CLASS = "otoflow.flare.executor.SiteExecutor"
REQUEST_TOPIC = "otoflow.request"
PING_TOPIC = "otoflow.ping"
COMMAND_TOPIC = "otoflow"
# Between coordinator and server, a message is sent as base64 text in commands, in chunks of this size.
CHUNK_BYTES = 8 << 20
MAX_MESSAGE_BYTES = 1 << 30

APP_DOCUMENTS: dict[str, Any] = {
    "config/config_fed_server.json": {
        "format_version": 2,
        "workflows": [{"id": "relay", "path": RELAY_CLASS, "args": {}}],
    },
    "config/config_fed_client.json": {
        "format_version": 2,
        "executors": [{"tasks": ["none"], "executor": {"path": EXECUTOR_CLASS, "args": {}}}],
    },
}


def write_job(directory: Path, sites: Collection[str]) -> Path:
    """Write a job that starts as soon as any of `sites` is connected, and return `directory`."""
    metadata = {"name": "otoflow", "min_clients": 1, "deploy_map": {"app": ["server", *sorted(sites)]}}
    write_documents(directory, {"meta.json": metadata})
    write_documents(directory / "app", APP_DOCUMENTS)
    return directory


def write_documents(directory: Path, documents: Mapping[str, object]) -> None:
    """Write each of `documents` as JSON. Its key is its path relative to `directory`."""
    for relative_path, document in documents.items():
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).write_text(json.dumps(document, indent=2))
