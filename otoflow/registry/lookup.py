"""Resolving the value of `--model`. MLflow is imported only if it is needed."""

from contextlib import suppress
from pathlib import Path

from otoflow.model.directory import SPEC_FILE, ModelDirectory
from otoflow.registry.direct_reader import (
    CHAMPION,
    STATUS_TAG,
    ClientRequiredError,
    create_missing_model_error,
    read_version_info,
)


def is_model_path(name: str) -> bool:
    """Return whether `name` is a model directory's path, rather than an alias or a number."""
    return "/" in name or (Path(name) / SPEC_FILE).is_file()


def open_model(name: str) -> ModelDirectory:
    """Return the model at the path `name`, or else the registered version with that alias or number."""
    return ModelDirectory.open(Path(name)) if is_model_path(name) else load_version(name)[1]


def load_version(name: str) -> tuple[str, ModelDirectory]:
    """Return the number and model of the alias or number `name`. Raise OtoflowError if there is none."""
    if numbered_model := find_registered_model(name):
        return numbered_model
    raise create_missing_model_error(name)


def find_registered_model(name: str) -> tuple[str, ModelDirectory] | None:
    """Return the number and model of the alias or number `name`. `champion` is the one that the gate
    passed.
    """
    with suppress(ClientRequiredError):
        version = read_version_info(name)
        if version is None:
            return None
        if name != CHAMPION or version.tags.get(STATUS_TAG) == CHAMPION:
            return version.number, version.open_model()
    from otoflow.registry.client import open_registry
    from otoflow.registry.versions import fetch_model, find_gated_champion, find_version

    with open_registry() as client:
        registered_version = find_gated_champion(client) if name == CHAMPION else find_version(client, name)
        return (
            (str(registered_version.version), fetch_model(client, registered_version))
            if registered_version
            else None
        )
