"""The exception type for user-facing errors, and conversions to it."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from otoflow import settings

if TYPE_CHECKING:
    from pydantic import ValidationError


class OtoflowError(Exception):
    """An error that the user can fix. The message names the parameter, its value and the remedy."""


@contextmanager
def convert_to_otoflow_errors() -> Iterator[None]:
    """Convert an OSError, or the ModuleNotFoundError of a missing extra, to OtoflowError."""
    try:
        yield
    except OSError as error:
        disk_full = os.strerror(errno.ENOSPC)
        if disk_full in str(error):  # `copytree` raises only its files' messages, without an errno.
            path = (
                error.filename2
                or error.filename
                or f"{settings.get_home_directory()} or the temporary directory"
            )
            raise OtoflowError(f"{path}: {disk_full}; free disk space, and run the command again") from error
        if error.filename and error.strerror and not error.filename2:
            raise OtoflowError(f"{error.filename}: {error.strerror}") from error
        raise OtoflowError(str(error)) from error
    except ModuleNotFoundError as error:
        raise OtoflowError(
            f'this needs {error.name}; install otoflow with the extra "all", as its README shows'
        ) from error


def format_validation_error(error: ValidationError) -> str:
    """Return pydantic's first ten errors on one line, each with the setting's path and its value."""
    details = error.errors()
    parent_locations = {detail["loc"][:depth] for detail in details for depth in range(len(detail["loc"]))}
    messages = []
    for detail in details:
        if detail["type"] == "default_factory_not_called" or detail["loc"] in parent_locations:
            continue  # Only a consequence of another error.
        setting_path = ".".join(map(str, detail["loc"]))
        value = detail["input"]
        if detail["type"] == "extra_forbidden":
            message = "no such setting"
        else:
            message = detail["msg"].removeprefix("Value error, ")
            if setting_path and isinstance(value, str | int | float):
                message += f" (got {value!r:.80})"
        messages.append(f"{setting_path}: {message}" if setting_path else message)
    return "; ".join(messages[:10])
