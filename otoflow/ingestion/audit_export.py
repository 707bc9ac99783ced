"""The audit's likely label errors, as a corrections file for a clinician to edit."""

from pathlib import Path

from otoflow.ingestion.audit_checks import Audit, SuspectedMislabel
from otoflow.labels.export import build_label_table, write_label_table
from otoflow.labels.loader import Entry


def export_suspects(audit: Audit, path: Path) -> None:
    """Write each suspect and its copies with their current labels, so that an unedited row changes nothing.

    The rows of the corrections in use follow, so that the new file can replace the old one.
    """
    copy_sets = {image: images for images in audit.near_copies for image in images}
    rows: dict[str, tuple[Entry, str]] = {}
    for suspect in audit.suspects:
        first_file = audit.files[suspect.image][0]
        for image in (suspect.image, *copy_sets.get(suspect.image, ())):
            for entry in audit.files[image]:
                note = _describe_suspect(suspect) if entry is first_file else f"Copy of {first_file.path}"
                rows.setdefault(entry.location, (entry, note))
    all_entries = [entry for copies in audit.files.values() for entry in copies]
    for entry in all_entries:
        if entry.is_corrected:
            rows.setdefault(entry.location, (entry, ""))
    entries = [entry for entry, _ in rows.values()]
    extra_columns = {
        "note": [note for _, note in rows.values()],
        "audit_checked": ["yes" if entry.is_checked else "" for entry in entries],
    }
    has_several_sources = len({entry.source for entry in all_entries}) > 1
    table = build_label_table(entries, audit.taxonomy, extra_columns, use_full_paths=has_several_sources)
    write_label_table(table, path)


def _describe_suspect(suspect: SuspectedMislabel) -> str:
    clauses = {"shows no sign of": suspect.spurious_label, "looks like": suspect.missing_label}
    return "It " + " and ".join(f"{verb} {label}" for verb, label in clauses.items() if label)
