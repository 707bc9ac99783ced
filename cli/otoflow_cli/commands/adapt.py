from pathlib import Path
from typing import Annotated

import typer

from otoflow_api import adaptation
from otoflow_cli.commands.ingest import MappingFileOption, RaterOption, print_label_reports
from otoflow_cli.commands.predict import ModelOption
from otoflow_cli.options import Corrections, Labels, Sources
from otoflow_cli.terminal import escape_control_characters, print_note, print_table, show_progress_bars


def adapt(
    sources: Sources,
    site: Annotated[str, typer.Option(metavar="NAME", help="The site's name, as in its token.")],
    labels: Labels = None,
    corrections: Corrections = None,
    model: ModelOption = "champion",
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIRECTORY", help="Write the adapted model here, and register nothing."),
    ] = None,
    mapping: MappingFileOption = None,
    rater: RaterOption = "",
) -> None:
    """Adapt a version to one site from about 50 labelled ears, and register it as challenger."""
    with show_progress_bars(), print_label_reports():
        adapted = adaptation.adapt(
            sources,
            site=site,
            labels=labels,
            corrections=corrections,
            model=model,
            output=output,
            mapping=mapping,
            rater=rater,
        )

    from otoflow.adaptation.report import summarise_adaptation
    from otoflow.model.directory import ModelDirectory

    for line in adapted.notes:
        print_note(line)
    for rejected in adapted.rejected:
        print_note(f"Set aside {rejected.path}: {rejected.reason}")
    summary = summarise_adaptation(ModelDirectory.open(adapted.directory).spec, adapted.adaptation)
    print(f"Site {summary.site}: {summary.headline}")
    for table in summary.tables:
        print()
        print_table(table.header, table.rows)
    print(escape_control_characters("\n" + "\n".join(summary.notes) + "\n"))
    if adapted.number is None:
        print(
            escape_control_characters(
                f"Wrote {adapted.directory}. Give it to `predict`, `evaluate` or `serve` as --model."
            )
        )
    else:
        print(f"Registered version {adapted.number} as challenger.")
    print(escape_control_characters(f"Report: {adapted.report}"))
