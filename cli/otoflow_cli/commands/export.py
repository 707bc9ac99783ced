import shlex
from pathlib import Path
from typing import Annotated

import typer

from otoflow_cli.terminal import escape_control_characters


def export(
    directory: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty directory.")],
    model: Annotated[str, typer.Option(help="champion, challenger or a version's number.")] = "champion",
) -> None:
    """Write a version to a directory that `serve` and `predict` run without MLflow."""
    from otoflow.registry.export import export_version

    version = export_version(model, directory)
    command = f"otoflow serve --model {shlex.quote(str(directory.resolve()))}"
    print(escape_control_characters(f"Exported version {version}. Serve it with: {command}"))
