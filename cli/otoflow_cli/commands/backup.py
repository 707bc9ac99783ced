from pathlib import Path
from typing import Annotated

import typer

from otoflow import settings
from otoflow_cli.terminal import print_note


def backup(
    folder: Annotated[Path, typer.Argument(help="A new directory, preferably on another disk.")],
) -> None:
    """Copy this machine's registry, store, sites and keys, even while they are in use."""
    from otoflow.operations.backup import create_backup

    create_backup(folder)
    for location in (settings.get_store_uri(), settings.get_tracking_server_uri()):
        if location and not Path(location).is_relative_to(settings.get_home_directory()):
            print_note("The backup lacks what OTOFLOW_STORE or MLFLOW_TRACKING_URI puts outside the home.")
            break
    print_note(
        f"Backed up {settings.get_home_directory()} to {folder}. It holds patients' images and "
        "keys: keep it private."
    )
