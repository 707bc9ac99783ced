"""Storage locations from environment variables. A laptop needs none of them; a cluster sets them all."""

import os
from pathlib import Path

MODEL_NAME = "otoflow"


def get_home_directory() -> Path:
    """Return the directory for everything that runs on this machine produce."""
    return Path(os.environ.get("OTOFLOW_HOME") or ".otoflow").expanduser().resolve()


def get_cache_directory() -> Path:
    """Return the directory for backbones, which all homes share. It contains no patient data."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "otoflow"
    return Path(os.environ.get("OTOFLOW_CACHE") or default).expanduser()


def get_state_directory() -> Path:
    """Return the directory for records that must outlive any one home, its copies and its backups."""
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser().resolve() / "otoflow"


def get_store_uri() -> str:
    """Return the URI of the artifact store (images, data sets, features and checkpoints).

    It is a directory or `s3://bucket/prefix`.
    """
    return os.environ.get("OTOFLOW_STORE") or str(get_home_directory() / "store")


def get_tracking_server_uri() -> str | None:
    """Return the MLflow server's URI, or None if the registry is the SQLite file in the home."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None
