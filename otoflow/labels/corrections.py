"""A corrections file, which overlays the labels that the sources give their own files."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from otoflow.config.label_exclusion import find_exclusive_label
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.patient_ids import normalize_patient_id
from otoflow.data.sources import RejectedFile, Source
from otoflow.errors import OtoflowError
from otoflow.labels.class_directories import find_supplied_split
from otoflow.labels.column_roles import NoteCallback
from otoflow.labels.entries import MISSING_IMAGE_REASON, Entry
from otoflow.labels.label_file import resolve_label_file_uri


def index_all_images(
    sources: Sequence[Source], entries: Iterable[Entry], rejected: Iterable[RejectedFile], taxonomy: Taxonomy
) -> dict[str, Entry]:
    """Return an entry for every image, by location. One without labels has none assessed."""
    rejections = {file.path: file for file in rejected}
    label_ids = frozenset(taxonomy.ids)
    entries_by_location = {}
    for source in sources:
        for path in source.images:
            entry = Entry(source, path, frozenset(), label_ids, supplied_split=find_supplied_split(path))
            rejection = rejections.get(entry.location)
            if rejection:
                entry = replace(entry, patient=rejection.patient, ear=rejection.ear, site=rejection.site)
            entries_by_location[entry.location] = entry
    return entries_by_location | {entry.location: entry for entry in entries}


def overlay_labels(entry: Entry, correction: Entry, taxonomy: Taxonomy) -> Entry:
    """Return `entry` with the labels that `correction` assesses replaced.

    A remaining label that may contradict a new one, as `normal` does a finding, becomes not assessed.
    """
    _check_identity(entry, correction)
    remaining = entry.present & correction.not_assessed
    superseded = {
        label
        for label in remaining
        if any(find_exclusive_label(taxonomy, (label, added)) for added in correction.present - entry.present)
    }
    return replace(
        entry,
        present=correction.present | (remaining - superseded),
        not_assessed=(entry.not_assessed & correction.not_assessed) | superseded,
        contradicted=(entry.contradicted & correction.not_assessed) | correction.contradicted,
        patient=entry.patient or correction.patient,
        ear=entry.ear or correction.ear,
        site=entry.site or correction.site,
        is_corrected=True,
        is_checked=entry.is_checked or correction.is_checked,
    )


def apply_corrections(
    sources: Sequence[Source],
    original: tuple[list[Entry], list[RejectedFile]],
    corrected: tuple[list[Entry], list[RejectedFile]],
    corrections_file: str,
    taxonomy: Taxonomy,
    note: NoteCallback,
) -> tuple[list[Entry], list[RejectedFile]]:
    """Return the entries and rejections of `original`, overlaid by those read from `corrections_file`."""
    entries, rejected = original
    corrections, correction_rejections = corrected
    missing = [file for file in correction_rejections if file.reason.endswith(MISSING_IMAGE_REASON)]
    if not corrections:
        example = f"; {missing[0].path}: {missing[0].reason}" if missing else ""
        raise OtoflowError(f"{corrections_file} has labels for none of the sources' images{example}")
    all_images = index_all_images(sources, entries, rejected, taxonomy)
    overlaid = {
        correction.location: overlay_labels(all_images[correction.location], correction, taxonomy)
        for correction in corrections
    }
    note(f"{corrections_file} overlays the labels of {len(overlaid)} files.")
    superseded = [
        location for location, entry in overlaid.items() if all_images[location].present & entry.not_assessed
    ]
    if superseded:
        note(
            f"{corrections_file} makes a label not assessed, since it conflicts with a new one (files: "
            f"{len(superseded)}, such as {superseded[0]}). To keep it, give it a 1 in that file."
        )
    used_locations = {*overlaid, resolve_label_file_uri(corrections_file)}
    return (
        list(({entry.location: entry for entry in entries} | overlaid).values()),
        [file for file in rejected if file.path not in used_locations] + missing,
    )


def _check_identity(entry: Entry, correction: Entry) -> None:
    """Raise if `correction` names another patient, ear or site, and so probably means another image."""
    values_by_name: dict[str, list[str | None]] = {
        "patient id": [normalize_patient_id(item.patient or "") for item in (entry, correction)],
        "ear": [entry.ear, correction.ear],
        "site": [entry.site, correction.site],
    }
    for name, values in values_by_name.items():
        if len({value.casefold() for value in values if value}) > 1:
            raise OtoflowError(
                f"the corrections file gives {entry.location} another {name} than its own labels do; correct "
                f"the image's name in the corrections file, or the {name} in the source's labels"
            )
