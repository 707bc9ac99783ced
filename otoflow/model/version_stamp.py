"""The version number in a model's report, which is unknown until the model is registered."""

import shutil
from pathlib import Path

from otoflow.model.directory import REPORT_FILE, ModelDirectory

VERSION_PLACEHOLDER = '<b id="version">Not yet registered</b>'


def copy_with_version(model: ModelDirectory, number: int, directory: Path) -> ModelDirectory:
    """Return a checksummed copy of `model` in `directory`, with `number` in its report if that has none."""
    report = model.read(REPORT_FILE).replace(
        VERSION_PLACEHOLDER.encode(), b'<b id="version">Version %d</b>' % number, 1
    )
    shutil.copytree(model.path, directory, dirs_exist_ok=True)
    (directory / REPORT_FILE).write_bytes(report)
    return ModelDirectory.write_manifest(directory, model.spec)
