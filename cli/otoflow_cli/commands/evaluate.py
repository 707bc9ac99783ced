from pathlib import Path
from typing import Annotated

import typer

import otoflow_api
from otoflow_cli.commands.ingest import MappingFileOption, RaterOption, print_label_reports
from otoflow_cli.commands.predict import ModelOption
from otoflow_cli.options import Corrections, Json, Labels, Sources
from otoflow_cli.terminal import escape_control_characters, print_note, print_table, show_progress_bars

_MAX_REJECTED_LINES = 10


def evaluate(
    sources: Sources,
    labels: Labels = None,
    corrections: Corrections = None,
    model: ModelOption = "champion",
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="Count this site's answers, with its adaptation.")
    ] = None,
    mapping: MappingFileOption = None,
    rater: RaterOption = "",
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The HTML report.", show_default="in the home")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score a version or an export on labelled images, with a verdict for each finding at each site."""
    with show_progress_bars(), print_label_reports():
        evaluation = otoflow_api.evaluate(
            sources,
            labels=labels,
            corrections=corrections,
            model=model,
            site=site,
            mapping=mapping,
            rater=rater,
            report=report,
        )
    if as_json:
        print(evaluation.model_dump_json())
        return
    for rejected in evaluation.rejected[:_MAX_REJECTED_LINES]:
        print_note(f"Set aside {rejected.path}: {rejected.reason}")
    print(
        f"{evaluation.images} images of {evaluation.groups} patients or groups. Left out: "
        f"{evaluation.trained_on} trained on, {evaluation.copies} copies, "
        f"{len(evaluation.rejected)} unusable."
    )
    print(
        f"Abnormal ears reported normal: {evaluation.abnormal_reported_normal}/{evaluation.abnormal_images}"
    )
    print(f"Need review: {evaluation.needs_review}/{evaluation.images}")
    for reason, count in evaluation.review_reasons.items():
        print(f"  {count}: {reason}")
    print()
    print_table(*evaluation.tabulate_verdicts().to_text(brief=True))
    print()
    for line in (*evaluation.notes, f"Report: {evaluation.report}"):
        print(escape_control_characters(line))
