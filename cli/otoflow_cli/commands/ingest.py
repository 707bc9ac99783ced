import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import otoflow_api
from otoflow.errors import OtoflowError
from otoflow.labels.report import label_log
from otoflow_api.central import IngestPreview, preview_ingest
from otoflow_cli.options import Corrections, Json, Labels, Sources, TaxonomyFile
from otoflow_cli.terminal import escape_control_characters, print_note, print_table, show_progress_bars

MappingFileOption = Annotated[
    Path | None,
    typer.Option(
        "--mapping", metavar="FILE", help="What unknown names mean, as YAML.", exists=True, dir_okay=False
    ),
]
RaterOption = Annotated[str, typer.Option(metavar="NAME", help="Use this rater's labels, not the consensus.")]

_MAX_PRINTED_REJECTIONS = 20


def ingest(
    sources: Sources,
    labels: Labels = None,
    corrections: Corrections = None,
    taxonomy: TaxonomyFile = None,
    mapping: MappingFileOption = None,
    rater: RaterOption = "",
    export_suspects: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the likely label errors as a .csv or .xlsx corrections file."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show how the labels are read, and store nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check images and labels, store them as a data set, and audit it."""
    if dry_run and export_suspects:
        raise OtoflowError("--dry-run makes no audit, so it cannot be combined with --export-suspects")
    if dry_run:
        preview = preview_ingest(
            sources, labels=labels, corrections=corrections, taxonomy=taxonomy, mapping=mapping, rater=rater
        )
        if as_json:
            print(json.dumps(asdict(preview)))
        else:
            _show_preview(preview)
        return
    with show_progress_bars(), print_label_reports():
        result = otoflow_api.ingest(
            sources,
            labels=labels,
            corrections=corrections,
            taxonomy=taxonomy,
            mapping=mapping,
            rater=rater,
            export_suspects=export_suspects,
        )
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        show_ingestion(result)
        print()
        print_table(["Label", "Images"], result.label_counts.items())


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_note(record.getMessage())


@contextmanager
def print_label_reports() -> Iterator[None]:
    """Print how each label file is read to standard error, as soon as it has been read."""
    handler = _NoteHandler()
    label_log.setLevel(logging.INFO)
    label_log.propagate = False
    label_log.addHandler(handler)
    try:
        yield
    finally:
        label_log.removeHandler(handler)


def _show_preview(preview: IngestPreview) -> None:
    for report in preview.label_reports:
        print(escape_control_characters(report.format_text()))
    _show_notes(preview)
    print()
    print_table(["Label", "Files"], preview.label_counts.items())
    print(f"\nDry run: {preview.images} files have labels. No image was decoded, and nothing was stored.")


def _show_notes(data: otoflow_api.Ingested | IngestPreview) -> None:
    for line in data.notes:
        print_note(line)
    for rejected in data.rejected[:_MAX_PRINTED_REJECTIONS]:
        print_note(f"Rejected {rejected.path}: {rejected.reason}")
    if omitted := data.rejected[_MAX_PRINTED_REJECTIONS:]:
        print_note(f"Rejected {len(omitted)} more, which `otoflow ingest --json` lists.")


def show_ingestion(data: otoflow_api.Ingested) -> None:
    """Print the notes, the rejected files, the data set's size and the audit's counts."""
    _show_notes(data)
    splits = ", ".join(f"{data.splits.get(name, 0)} {name}" for name in ("train", "validation", "test"))
    print(f"Data set {data.dataset}: {data.images} images in {data.groups} groups ({splits})")
    findings = data.findings
    leaks = Counter(leak["kind"] == "exact" for leak in findings["across_supplied_split"])
    counts = {
        "Files that copy another, and count once": data.copies,
        "Held-out files that copy one in an earlier split": leaks[True],
        "Held-out files that share an ear or patient with one": leaks[False],
        "Images with conflicting labels, which count as not assessed": len(data.conflicts),
        "Likely label errors": len(findings["likely_label_errors"]),
        "Dark, blank, blurred or not otoscopic": sum(
            len(findings[defect]) for defect in ("dark", "blank", "blurred", "not_otoscopic")
        ),
        "Labels too rare to evaluate": len(findings["too_rare"]),
    }
    for description, count in counts.items():
        if count:
            print(f"  {description}: {count}")
    print(f"Audit: {data.audit}")
