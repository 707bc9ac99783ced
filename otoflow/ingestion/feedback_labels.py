"""Joining feedback to a source's files by their keyed digests, to give a label file."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from otoflow import progress
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.feedback import Feedback, FeedbackStore
from otoflow.data.provenance import Blocklist
from otoflow.data.sources import Source, open_sources
from otoflow.errors import OtoflowError
from otoflow.ingestion.image_import import read_embedded_patient_id
from otoflow.labels.corrections import index_all_images, overlay_labels
from otoflow.labels.export import Table, build_label_table
from otoflow.labels.loader import Entry, label_sources
from otoflow.parallel import map_in_threads
from otoflow.serialization import compute_sha256
from otoflow.storage.store import Store


@dataclass(frozen=True)
class FeedbackLabels:
    table: Table
    """The header, and a row for each file that has feedback."""
    notes: list[str]


def join_feedback(
    store: Store, uris: Sequence[str], taxonomy: Taxonomy, label_file: str | None = None, mapping: str = ""
) -> FeedbackLabels:
    """Return the clinicians' labels for the sources' files. A later verdict overlays an earlier one.

    `label_file` and `mapping` select the sources' own labels, which give only patient ids, ears and sites.
    A file without a patient id gets its feedback's reference, so that `forget` finds it once it is ingested.
    Feedback that the join links to an erased patient is deleted: `forget` had no record of those files.
    """
    feedback_store, blocklist = FeedbackStore(store), Blocklist(store)
    records = sorted(feedback_store, key=lambda record: record.time)
    records_by_digest = defaultdict(list)
    for record in records:
        for digest in record.digests if record.assessed else ():
            records_by_digest[digest].append(record)
    if not records_by_digest:
        raise OtoflowError(
            f"{store.uri} has no feedback with a digest; set OTOFLOW_STORE to the endpoint's store"
        )
    sources = open_sources(uris)
    files = _list_files(sources, taxonomy, label_file, mapping)
    notes: list[str] = []
    withdrawn_hashes: list[str] = []
    identified_locations: set[str] = set()

    def find_records(entry: Entry) -> list[Feedback]:
        try:
            data = entry.source.files.read(entry.path)
        except OSError as error:
            notes.append(f"{entry.location} cannot be read: {error.strerror}")
            return []
        file_hash = compute_sha256(data)
        digest = feedback_store.compute_digest(file_hash)
        matches = records_by_digest.get(digest, [])
        if not matches:
            return []
        patients = list(filter(None, (entry.patient, read_embedded_patient_id(data))))
        if patients:
            identified_locations.add(entry.location)
        is_withdrawn = (
            blocklist.contains_image(file_hash, entry.origin, patients)
            or any(map(blocklist.contains_feedback, matches))
            or any(map(feedback_store.is_erased, matches))
        )
        if is_withdrawn:
            withdrawn_hashes.append(file_hash)
        return [] if is_withdrawn else [record for record in matches if digest not in record.unused_digests]

    results = progress.track_progress(map_in_threads(find_records, files), "Reading images", len(files))
    matched = [(entry, matches) for entry, matches in zip(files, results, strict=True) if matches]
    if withdrawn_hashes or any(map(blocklist.contains_feedback, records)):
        feedback_store.erase_feedback(withdrawn_hashes, blocklist.contains_feedback)
    if not matched:
        raise OtoflowError(
            f"no file of {', '.join(uris)} has feedback; only the exact files that were uploaded match"
        )
    entries, references = [], []
    for entry, matches in matched:
        reference = next((record.reference for record in reversed(matches) if record.reference), None)
        patient = entry.patient if entry.location in identified_locations else reference
        entries.append(_apply_verdicts(replace(entry, patient=patient), matches, taxonomy))
        references.append(reference or "")
        if contradiction := matches[-1].contradiction:
            notes.append(
                f"{entry.location}: {contradiction} contradicts another label, so it is `?`; check it."
            )
    extra_columns = {"reference_id": references} if any(references) else {}
    used_ids = {record.id for _, matches in matched for record in matches}
    notes.append(f"{len(entries)} of {len(files)} files have labels, from {len(used_ids)} verdicts.")
    if len(used_ids) < len(records):
        notes.append(
            f"Verdicts not used: {len(records) - len(used_ids)}. Their files are elsewhere or changed, their "
            "patients withdrew, or their answers came from release 0.2.0 or earlier."
        )
    table = build_label_table(entries, taxonomy, extra_columns, use_full_paths=len(sources) > 1)
    return FeedbackLabels(table, notes)


def _list_files(
    sources: Sequence[Source], taxonomy: Taxonomy, label_file: str | None, mapping: str
) -> list[Entry]:
    entries, rejected = label_sources(sources, label_file, taxonomy, mapping, allow_unlabelled=True)
    return list(index_all_images(sources, entries, rejected, taxonomy).values())


def _apply_verdicts(entry: Entry, records: Sequence[Feedback], taxonomy: Taxonomy) -> Entry:
    """Return `entry` with only the labels of `records`, which are in chronological order."""
    label_ids = frozenset(taxonomy.ids)
    entry = replace(entry, present=frozenset(), not_assessed=label_ids)
    for record in records:
        location = f"the feedback on {entry.location}"
        present = frozenset(taxonomy.resolve_label(name, location) for name in record.labels)
        assessed = {finding.id for finding in map(taxonomy.find_finding, record.assessed) if finding}
        if record.contradiction:
            doubtful_label = taxonomy.resolve_label(record.contradiction, location)
            present, assessed = present - {doubtful_label}, assessed - {doubtful_label}
            entry = replace(
                entry,
                present=entry.present - {doubtful_label},
                not_assessed=entry.not_assessed | {doubtful_label},
            )
        entry = overlay_labels(
            entry, replace(entry, present=present, not_assessed=label_ids - assessed), taxonomy
        )
    return entry
