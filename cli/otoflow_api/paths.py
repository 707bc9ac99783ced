"""Normalisation of the path arguments of API functions."""

import os
from collections.abc import Iterable
from pathlib import Path

Address = str | os.PathLike[str]
"""A path or, where images and label files are meant, also `s3://bucket/prefix`."""


def to_address_list(sources: Address | Iterable[Address]) -> list[str]:
    """Return one address, or several, as a list of strings."""
    if isinstance(sources, str | os.PathLike):
        return [os.fspath(sources)]
    return [os.fspath(address) for address in sources]


def to_optional_address(address: Address | None) -> str | None:
    return os.fspath(address) if address else None


def to_optional_path(address: Address | None) -> Path | None:
    return Path(address).expanduser() if address else None


def to_model_reference(model: Address | int) -> str:
    """Return `model` as an alias, a version number or a directory. A path object is always a directory."""
    name = os.path.expanduser(model if isinstance(model, os.PathLike) else str(model))  # noqa: PTH111
    return str(Path(name).absolute()) if isinstance(model, os.PathLike) else name
