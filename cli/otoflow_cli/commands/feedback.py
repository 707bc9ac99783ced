from pathlib import Path
from typing import Annotated

import typer

from otoflow.errors import OtoflowError
from otoflow_api.feedback import export_feedback_labels
from otoflow_cli.commands.ingest import MappingFileOption
from otoflow_cli.options import TaxonomyFile
from otoflow_cli.terminal import print_note, show_progress_bars


def feedback(
    labels_for: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE", help="Print a label file for this source's images that have feedback."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write that label file to a new .csv or .xlsx file.")
    ] = None,
    labels: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The source's own label file, for patient ids and ears."),
    ] = None,
    taxonomy: TaxonomyFile = None,
    mapping: MappingFileOption = None,
) -> None:
    """Print what clinicians confirmed or corrected, as one JSON line per answer, oldest first."""
    from otoflow.data.feedback import FeedbackStore
    from otoflow.storage.store import open_store

    if labels_for:
        from otoflow.labels.export import format_csv

        with show_progress_bars():
            result = export_feedback_labels(
                labels_for, output=output, labels=labels, taxonomy=taxonomy, mapping=mapping
            )
        for note in result.notes:
            print_note(note)
        if not output:
            print(format_csv(result.table), end="")
    elif output or labels or taxonomy or mapping:
        raise OtoflowError("--output, --labels, --taxonomy and --mapping need --labels-for SOURCE")
    else:
        for record in sorted(FeedbackStore(open_store()), key=lambda record: record.time):
            print(record.model_dump_json())
