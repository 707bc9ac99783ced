"""Importing labelled files into the store, each distinct image once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from otoflow import progress
from otoflow.data.dataset import LabelledImage, Rating, get_image_key
from otoflow.data.patient_ids import PatientId, normalize_patient_id
from otoflow.data.provenance import (
    CORRECTED_SUFFIX,
    Blocklist,
    ProvenanceBatch,
    ProvenanceRecord,
    compute_pseudonym,
    get_or_create_pseudonym_key,
    has_pending_erasures,
)
from otoflow.data.pseudonyms import SpellingResolver
from otoflow.data.sources import SYNTHETIC_MARKER, RejectedFile
from otoflow.errors import OtoflowError
from otoflow.images.decode import is_dicom
from otoflow.images.limits import UnreadableImageError
from otoflow.ingestion.file_copies import FileCopies, extract_copies
from otoflow.ingestion.image_erasure import ErasureLog, apply_withdrawals
from otoflow.ingestion.stored_copies import replace_uncorrected_copies
from otoflow.labels.consensus import create_rating
from otoflow.labels.loader import Entry
from otoflow.parallel import map_in_threads
from otoflow.serialization import compute_sha256
from otoflow.storage.store import Store

WITHDRAWN_REASON = "its patient withdrew consent"
_MAX_BATCH_FILES = 1000
_MAX_BATCH_BYTES = 64 * 2**20


@dataclass(frozen=True)
class ImportedImages:
    files: dict[str, list[Entry]]
    """The files that contain each stored image, by image id. A DICOM file's entry has its patient id."""
    rejected: list[RejectedFile]
    synthetic: bool
    notes: list[str] = field(default_factory=list)
    clips: list[list[str]] = field(default_factory=list)
    """The image ids of each clip's frames, which belong in one group."""


@dataclass(frozen=True)
class _ScrubbedFile:
    entry: Entry
    records: list[ProvenanceRecord]
    synthetic: bool
    copies: FileCopies


def import_images(store: Store, entries: Sequence[Entry]) -> ImportedImages:
    """Store a scrubbed copy of each still, and of each clip's best frames.

    Unreadable and blocklisted files are rejected.
    """
    apply_pending_withdrawals(store)
    key = get_or_create_pseudonym_key(store)
    blocklist = Blocklist(store)
    batches = dict(ProvenanceBatch.read_batches(store))
    records = {record for batch in batches.values() for record in batch}
    corrected = {record for name in batches if name.endswith(CORRECTED_SUFFIX) for record in batches[name]}
    stored_images = {name.rpartition("/")[2] for name in store.keys("images")}
    records_by_file = defaultdict(list)
    for record in sorted(records):
        records_by_file[record.file].append(record)
    known_images = {record.image for record in records} | stored_images
    resolver = SpellingResolver(key, {alias for record in records for alias in record.patients})

    def find_stored_copies(file_records: Sequence[ProvenanceRecord]) -> FileCopies | None:
        """Return a file's images if all are stored. A multi-frame file with one may predate clips."""
        images = {record.image for record in file_records if record in corrected}
        if not images or not images <= stored_images or (len(images) == 1 and file_records[0].frames > 1):
            return None
        return FileCopies(dict.fromkeys(sorted(images), b""), max(record.frames for record in file_records))

    def scrub_file(entry: Entry) -> _ScrubbedFile | RejectedFile:
        try:
            original = entry.source.files.read(entry.path)
            file_hash = compute_sha256(original)
            earlier_records = records_by_file.get(file_hash, [])
            copies = find_stored_copies(earlier_records) or extract_copies(original, known_images)
        except (UnreadableImageError, OSError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            return entry.source.create_rejection(entry.path, reason, entry.patient)
        ids = list(
            filter(None, (normalize_patient_id(entry.patient or ""), read_embedded_patient_id(original)))
        )
        # Frames that are new to the store also belong to every patient that their file was imported under.
        owners = {(entry.origin, resolver.compute_pseudonyms(ids))}
        owners.update((record.source, record.patients) for record in earlier_records if record.frames > 1)
        file_records = [
            ProvenanceRecord(file_hash, image, copies.frame_count, *owner)
            for image in copies.data_by_image
            for owner in sorted(owners)
        ]
        hashes = [file_hash, *copies.data_by_image, *filter(None, [copies.omitted_first_frame])]
        if any(blocklist.contains_image(content_hash, entry.origin, ids) for content_hash in hashes):
            return entry.source.create_rejection(entry.path, WITHDRAWN_REASON)
        is_synthetic = entry.source.declaration.synthetic or SYNTHETIC_MARKER in original[:1024]
        return _ScrubbedFile(
            replace(entry, patient=ids[0] if ids else None), file_records, is_synthetic, copies
        )

    files = defaultdict(list)
    rejected = []
    clip_files: list[tuple[Entry, list[str]]] = []
    has_synthetic = False
    outcomes = progress.track_progress(map_in_threads(scrub_file, entries), "Reading images", len(entries))
    for batch in _split_into_batches(outcomes):
        rejected += [outcome for outcome in batch if isinstance(outcome, RejectedFile)]
        accepted = [outcome for outcome in batch if isinstance(outcome, _ScrubbedFile)]
        copies = {
            image: data for file in accepted for image, data in file.copies.data_by_image.items() if data
        }
        replace_uncorrected_copies(store, {image: copies[image] for image in copies.keys() & stored_images})
        new_records = (record for file in accepted for record in file.records if record not in corrected)
        ProvenanceBatch.store_records(store, new_records, is_corrected=True)
        new_images = {image: data for image, data in copies.items() if image not in stored_images}
        list(map_in_threads(lambda item: store.write(get_image_key(item[0]), item[1]), new_images.items()))
        stored_images |= new_images.keys()
        for file in accepted:
            for image in file.copies.data_by_image:
                files[image].append(file.entry)
            has_synthetic |= file.synthetic
            if file.copies.frame_count > 1:
                clip_files.append((file.entry, list(file.copies.data_by_image)))
    clips = [images for _, images in clip_files]
    notes = []
    if clips:
        notes.append(
            f"Frames were selected from clips (frames: {sum(map(len, clips))}; clips: {len(clips)}, such as "
            f"{clip_files[0][0].location}). Each frame has its clip's labels and group."
        )
    return ImportedImages(_resolve_patients(files, resolver), rejected, has_synthetic, notes, clips)


def apply_pending_withdrawals(store: Store) -> None:
    """Erase withdrawn patients that a store still has because it was restored from a backup."""
    if has_pending_erasures(store):
        log = ErasureLog()
        apply_withdrawals(store, log)
        if log.problems:
            raise OtoflowError(f"{store.uri} still holds erased patients: {'; '.join(log.problems)}")


def _resolve_patients(files: Mapping[str, list[Entry]], resolver: SpellingResolver) -> dict[str, list[Entry]]:
    """Give all entries of a patient one spelling, so that they keep the pseudonym that the store has."""
    spellings = resolver.resolve_all(entry.patient for copies in files.values() for entry in copies)
    return {
        image: [replace(entry, patient=spellings.get(entry.patient)) for entry in copies]
        for image, copies in sorted(files.items())
    }


def redact_withdrawn_paths(store: Store, rejected: Sequence[RejectedFile]) -> list[RejectedFile]:
    """Return `rejected` without the paths of withdrawn patients' files, which may contain their names."""
    blocklist = Blocklist(store)
    redacted = RejectedFile(path="(name withheld)", reason=WITHDRAWN_REASON)

    def is_withdrawn(file: RejectedFile) -> bool:
        return file.reason == WITHDRAWN_REASON or bool(
            file.patient and blocklist.contains_patient(file.patient)
        )

    return [redacted if is_withdrawn(file) else file for file in rejected]


def read_embedded_patient_id(data: bytes) -> PatientId | None:
    """Return the normalised patient id of a DICOM file, or None."""
    if not is_dicom(data):
        return None
    from otoflow.images import dicom

    return normalize_patient_id(dicom.read_patient_id(data))


def _split_into_batches(
    outcomes: Iterable[_ScrubbedFile | RejectedFile],
) -> Iterator[list[_ScrubbedFile | RejectedFile]]:
    batch, byte_count = [], 0
    for outcome in outcomes:
        batch.append(outcome)
        if isinstance(outcome, _ScrubbedFile):
            byte_count += sum(map(len, outcome.copies.data_by_image.values()))
        if len(batch) == _MAX_BATCH_FILES or byte_count > _MAX_BATCH_BYTES:
            yield batch
            batch, byte_count = [], 0
    yield batch


def find_disputed_labels(copies: Sequence[Entry | Rating | LabelledImage]) -> set[str]:
    """Return the labels that are present in one copy of an image and absent in another."""
    present = {label for copy in copies for label in copy.present}
    return {label for copy in copies for label in present.difference(copy.present, copy.not_assessed)}


def has_conflicting_copies(copies: Sequence[Entry]) -> bool:
    """Return whether one copy contradicts itself, or two copies disagree on a label."""
    return any(entry.contradicted for entry in copies) or (
        len(copies) > 1 and bool(find_disputed_labels(copies))
    )


def merge_copies(image: str, copies: Sequence[Entry], key: bytes) -> LabelledImage:
    """Return one labelled image for `copies`. A label on which they disagree is not assessed.

    `image` is the image id, and `key` is the secret that turns patient ids into pseudonyms.
    """
    ratings_by_rater = defaultdict(list)
    for entry in copies:
        for entry_rating in entry.ratings:
            ratings_by_rater[entry_rating.rater].append(entry_rating)
    present, not_assessed = _combine_labels(copies)
    ears = {entry.ear for entry in copies if entry.ear}
    return LabelledImage(
        image=image,
        source=min(entry.origin for entry in copies),
        present=tuple(sorted(present)),
        not_assessed=tuple(sorted(not_assessed)),
        patients=tuple(sorted({compute_pseudonym(key, entry.patient) for entry in copies if entry.patient})),
        ear=ears.pop() if len(ears) == 1 else None,
        ratings=tuple(
            create_rating(rater, *_combine_labels(ratings))
            for rater, ratings in sorted(ratings_by_rater.items())
        ),
    )


def _combine_labels(copies: Sequence[Entry | Rating]) -> tuple[Set[str], Set[str]]:
    """Return the labels that are present, and those that are not assessed."""
    conflicting = find_disputed_labels(copies)
    not_assessed = set(copies[0].not_assessed).intersection(*(copy.not_assessed for copy in copies))
    return {label for copy in copies for label in copy.present} - conflicting, not_assessed | conflicting
