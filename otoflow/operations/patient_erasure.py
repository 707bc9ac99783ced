"""Withdrawn consent: blocklisting a patient, and erasing them from the central and the sites' stores."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass

from otoflow.data.feedback import FeedbackStore, hash_patient_id
from otoflow.data.patient_ids import normalize_patient_id
from otoflow.data.provenance import (
    DataUse,
    ProvenanceBatch,
    ProvenanceRecord,
    Withdrawals,
    compute_pseudonym,
    get_or_create_pseudonym_key,
    list_pseudonyms,
    read_pseudonym_key,
)
from otoflow.data.site_manifest import SiteManifest
from otoflow.data.union_find import UnionFind
from otoflow.data.withdrawals import REGISTRATION_LOCK
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.ingestion.image_erasure import ErasureLog, erase_from_store, find_datasets_with_images
from otoflow.ingestion.ingest import INGESTION_LOCK
from otoflow.storage.store import Store, open_store


@dataclass(frozen=True)
class PatientErasure:
    image_count: int
    page_count: int
    """The number of deleted audit and preview pages."""
    sources: list[str]
    uses: frozenset[DataUse]
    """The data sets and runs that contained the patient, including those found by an earlier erasure."""
    problems: tuple[str, ...] = ()
    """Each location that may still hold the patient's data, with the cause."""
    feedback_count: int = 0
    """The number of deleted verdicts."""
    other_feedback_sites: tuple[str, ...] = ()
    """The sites, other than the named source, whose feedback still has the id."""


@dataclass(frozen=True)
class _PatientRecords:
    """What the central store, or a site's store, has recorded under one patient id."""

    store: Store
    policy: SitePolicy | None
    aliases: Set[str]
    provenance_records: Sequence[ProvenanceRecord]
    withdrawals: Withdrawals

    @classmethod
    def read(cls, store: Store, policy: SitePolicy | None, patient: str) -> _PatientRecords:
        key = read_pseudonym_key(store)
        aliases = list_pseudonyms(key, patient) if key else set()
        provenance_records = [
            provenance
            for provenance in ProvenanceBatch.read_all_records(store)
            if not aliases.isdisjoint(provenance.patients)
        ]
        return cls(store, policy, aliases, provenance_records, Withdrawals.read(store))

    @property
    def is_blocklisted(self) -> bool:
        return not self.aliases.isdisjoint(self.withdrawals.uses)

    def get_earlier_uses(self) -> set[DataUse]:
        return {use for alias in self.aliases for use in self.withdrawals.uses.get(alias, ())}

    def get_blocklisted_sources(self) -> set[str | None]:
        return {source for alias, source in self.withdrawals.patients if alias in self.aliases}


def erase_patient(
    patient: str,
    central_store: Store | None,
    sites: Sequence[SitePolicy] = (),
    source: str | None = None,
    everywhere: bool = False,
    in_advance: bool = False,
    endpoint_store: Store | None = None,
) -> PatientErasure:
    """Erase the patient from the stores and blocklist them. No ledger is written, so no ε is refunded.

    Two hospitals may use one id for two people. If the id occurs in sources that share no image, the caller
    must name the `source` or pass `everywhere`. An id that was never ingested is refused as a probable typing
    error, unless `in_advance` is set. A refusal creates neither a store nor a key.

    Feedback is in `endpoint_store`, by default the central store. It is matched by file and by patient id.
    """
    if normalize_patient_id(patient) is None and (in_advance or not (source or everywhere)):
        raise OtoflowError(
            f'"{patient}" is a placeholder, not a patient id, so nothing was erased; to erase every image '
            "that an earlier release stored under it, give --source NAME or --everywhere"
        )
    stores: list[tuple[Store, SitePolicy | None]] = [(central_store, None)] if central_store else []
    stores += [(open_store(policy.store), policy) for policy in sites]
    endpoint_store = endpoint_store or central_store or stores[0][0]
    feedback_store, log = FeedbackStore(endpoint_store), ErasureLog()
    feedback_sites = _find_feedback_sites(endpoint_store, patient, log)
    if len(feedback_sites) > 1 and not (source or everywhere):
        raise _create_ambiguous_id_error(patient, f"the feedback of {', '.join(feedback_sites)}")
    # An id that only feedback has is known, and is blocklisted like one that is not ingested yet.
    patient_digests = {
        digest for site, digest in feedback_sites.items() if not source or source.casefold() == site
    }
    in_advance = in_advance or bool(patient_digests)
    if not (in_advance or any(read_pseudonym_key(store) for store, _ in stores)):
        raise _create_unknown_patient_error(patient, stores)

    with ExitStack() as locks:
        for store in {store.uri: store for store, _ in stores}.values():
            locks.enter_context(store.lock(INGESTION_LOCK))
        records = [_PatientRecords.read(store, policy, patient) for store, policy in stores]
        if not (in_advance or any(record.provenance_records or record.is_blocklisted for record in records)):
            raise _create_unknown_patient_error(patient, stores)
        images_by_source = _select_sources(patient, records, source, everywhere, in_advance)
        images = {image for source_images in images_by_source.values() for image in source_images}
        uses = {use for record in records for use in record.get_earlier_uses()}
        uses.update(use for record in records for use in _find_uses(record, patient, images))

        feedback_keys = set(feedback_store.list_keys())
        if central_store:  # A version is either registered before this point, and listed, or refused.
            locks.enter_context(central_store.lock(REGISTRATION_LOCK))
        blocklisted_sources: list[str | None] = [*images_by_source] if source else [None]
        for record in records:
            _blocklist_patient(record, patient, blocklisted_sources, images, patient_digests, uses, log)
        if patient_digests:
            with log.record_failure(f"{endpoint_store.uri}/feedback"):
                feedback_store.block_digests(patient_digests)
        for record in records:
            with log.record_failure(record.store.uri):
                erase_from_store(record.store, log, endpoint_store)
                if record.policy:
                    remove_rejected_list(record.policy)
    return PatientErasure(
        len(images),
        log.page_count,
        sorted(images_by_source),
        frozenset(uses),
        tuple(log.problems),
        len(feedback_keys.difference(feedback_store.list_keys())),
        tuple(_find_feedback_sites(endpoint_store, patient, ErasureLog())),
    )


def _find_feedback_sites(endpoint_store: Store, patient: str, log: ErasureLog) -> dict[str, str]:
    """Return the digest of the patient's id at each site, in lower case, whose feedback has that id."""
    feedback_store, patient_hash = FeedbackStore(endpoint_store), hash_patient_id(patient)
    digests_by_site = {}
    with log.record_failure(f"{endpoint_store.uri}/feedback"):
        for feedback in feedback_store if feedback_store.has_served_answers() else ():
            digest = feedback_store.compute_patient_digest(feedback.site, patient_hash)
            if digest and digest in feedback_store.list_patient_digests(feedback):
                digests_by_site[feedback.site.casefold()] = digest
    return dict(sorted(digests_by_site.items()))


def _create_ambiguous_id_error(patient: str, listing: str) -> OtoflowError:
    return OtoflowError(
        f'the id "{patient}" occurs in {listing}, and may mean different people, so nothing was erased; '
        "name one with --source NAME, or erase them all with --everywhere"
    )


def remove_rejected_list(policy: SitePolicy) -> None:
    """Delete the site's list of rejected files, whose names may identify a patient."""
    policy.ledger.with_name("set-aside.txt").unlink(missing_ok=True)


def _create_unknown_patient_error(patient: str, stores: Sequence[tuple[Store, object]]) -> OtoflowError:
    return OtoflowError(
        f'no patient "{patient}" was ever ingested into {", ".join(store.uri for store, _ in stores)}, so '
        "nothing was erased; give the id as the label file or the DICOM files spell it, or blocklist it with "
        "--in-advance. If release 0.2.0 read the ids from a Hospital ID column, run `otoflow leaks` first"
    )


def _select_sources(
    patient: str, records: Sequence[_PatientRecords], source: str | None, everywhere: bool, in_advance: bool
) -> dict[str, set[str]]:
    """Return the images to erase, by the name of each selected source or site."""
    images_by_source: dict[str, set[str]] = {}
    for record in records:
        for provenance in record.provenance_records:
            images_by_source.setdefault(provenance.source, set()).add(provenance.image)
            if record.policy:
                images_by_source.setdefault(record.policy.name, set()).add(provenance.image)
    if source and (in_advance or any(record.is_blocklisted for record in records)):
        images_by_source.setdefault(source, set())
    blocklisted_sources = {name for record in records for name in record.get_blocklisted_sources()}
    if blocklisted_sources and None not in blocklisted_sources and not (source or everywhere):
        listing = ", ".join(sorted(filter(None, blocklisted_sources)))
        raise OtoflowError(
            f'the patient "{patient}" of {listing} was erased before, '
            "and elsewhere the id may be someone else's; give --source NAME or --everywhere"
        )
    return {
        name: images_by_source[name]
        for name in _find_sources_of_person(patient, images_by_source, source, everywhere)
    }


def _find_sources_of_person(
    patient: str, images: Mapping[str, Set[str]], source: str | None, everywhere: bool
) -> list[str]:
    """Return the sources to erase from. Sources that share an image under the id refer to one person."""
    people = UnionFind()
    for name in images:
        for other_name in images:
            if not images[name].isdisjoint(images[other_name]):
                people.merge_sets(name, other_name)
    listing = ", ".join(f"{name} ({len(images[name])} images)" for name in sorted(images))
    if source:
        if source not in images:
            raise OtoflowError(f'source "{source}" has no patient "{patient}"; that id occurs in {listing}')
        return [name for name in images if people[name] == people[source]]
    if len({people[name] for name in images}) > 1 and not everywhere:
        raise _create_ambiguous_id_error(patient, listing)
    return list(images)


def _find_uses(record: _PatientRecords, patient: str, images: Set[str]) -> Iterator[DataUse]:
    for dataset in find_datasets_with_images(record.store, images):
        name = dataset.id
        yield from (
            DataUse("data set", name, sample.split) for sample in dataset.samples if sample.image in images
        )
    manifest = SiteManifest.read(record.store) if record.policy else None
    if not (record.policy and manifest):
        return
    units = {
        unit
        for unit, samples in manifest.pictures.items()
        if any(sample.image in images for sample in samples)
    }
    units |= {manifest.groups[image] for image in images if image in manifest.groups}
    has_patient = any(provenance.image in images for provenance in record.provenance_records)
    if not (units or has_patient):
        return
    ledger = record.policy.open_ledger()
    if has_patient:  # A unit whose files have left the source has no images in the manifest, but took part.
        units |= list_pseudonyms(ledger.key, patient) & manifest.splits.keys()
    for run in ledger.get_statement().runs:
        yield from (
            DataUse("run", run.name, manifest.splits[unit])
            for unit in units & ledger.get_participants(run.name)
        )


def _blocklist_patient(
    record: _PatientRecords,
    patient: str,
    sources: Sequence[str | None],
    images: Set[str],
    patient_digests: Set[str],
    uses: Set[DataUse],
    log: ErasureLog,
) -> None:
    key = get_or_create_pseudonym_key(record.store)
    aliases = {compute_pseudonym(key, normalize_patient_id(patient) or patient)}
    aliases.update(
        alias
        for provenance in record.provenance_records
        for alias in record.aliases & set(provenance.patients)
    )
    hashes = {
        *images,
        *patient_digests,
        *(provenance.file for provenance in record.provenance_records if provenance.image in images),
    }
    added = Withdrawals(
        patients=frozenset((alias, source) for alias in aliases for source in sources),
        images=frozenset(compute_pseudonym(key, content_hash) for content_hash in hashes),
        uses=dict.fromkeys(aliases, tuple(sorted(uses))),
    )
    withdrawals = record.withdrawals.merge(added)
    withdrawals.save(record.store)
    with log.record_failure("the record that prevents a backup from restoring the patient"):
        withdrawals.save_replica(record.store)
