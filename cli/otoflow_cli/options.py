"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

Labels = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A label file. Without it: class directories, or a labels.csv."),
]
Corrections = Annotated[
    str | None, typer.Option(metavar="FILE", help="A label file that overlays the sources' own labels.")
]
StoredDataset = Annotated[
    str | None, typer.Option(metavar="ID", help="Train on this stored data set, instead of on sources.")
]
TaxonomyFile = Annotated[
    Path | None,
    typer.Option("--taxonomy", metavar="FILE", help="Your own labels, as YAML.", exists=True, dir_okay=False),
]
Sources = Annotated[
    list[str], typer.Argument(metavar="SOURCE...", help="Directories, zip archives or s3://bucket/prefix.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def create_panel_option(help_text: str, panel: str, *names: str, **option_settings: Any) -> Any:
    """Return an option that is listed under the help heading `panel`. `help_text` must state any default."""
    return typer.Option(*names, help=help_text, rich_help_panel=panel, show_default=False, **option_settings)
