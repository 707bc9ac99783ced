"""A store's provenance records, which link images to patients, and its blocklist of withdrawn patients."""

import hmac
import secrets
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self

from pydantic import Field

from otoflow import settings
from otoflow.data.dataset import Split
from otoflow.data.feedback import Feedback
from otoflow.data.patient_ids import list_spellings
from otoflow.data.withdrawal_replicas import PSEUDONYM_KEY, WITHDRAWALS_KEY, get_replica_path
from otoflow.errors import OtoflowError
from otoflow.serialization import VersionedDocument, compute_sha256
from otoflow.storage.store import Store, open_store, write_atomically

CORRECTED_SUFFIX = ".corrected.json"


def compute_pseudonym(key: bytes, patient: str) -> str:
    """Return the keyed hash of an image hash, a group id or one spelling of a patient id."""
    normalized = unicodedata.normalize("NFKC", patient).strip().casefold()
    if normalized.isdecimal():  # A spreadsheet turns 0012 into 12.
        normalized = normalized.lstrip("0")
    return hmac.digest(key, normalized.encode(errors="replace"), "sha256").hex()[:32]


def list_pseudonyms(key: bytes, patient: str) -> set[str]:
    """Return every pseudonym under which this or an earlier release may have stored the patient id."""
    return {compute_pseudonym(key, spelling) for spelling in list_spellings(patient)}


def read_pseudonym_key(store: Store) -> bytes | None:
    """Return the store's key, or None if nothing was ever ingested or blocklisted. Nothing is created."""
    has_pseudonyms = not store.exists(PSEUDONYM_KEY) and (
        store.exists(WITHDRAWALS_KEY) or store.keys("receipts")
    )
    if store.exists(PSEUDONYM_KEY):  # Checked again, since a concurrent ingestion may have created it.
        return store.read(PSEUDONYM_KEY)
    if has_pseudonyms:
        raise OtoflowError(
            f"{store.uri}/{PSEUDONYM_KEY} is missing, and the store's patients cannot be identified without "
            "it; restore that file from a backup"
        )
    return None


def get_or_create_pseudonym_key(store: Store) -> bytes:
    """Return the secret that turns patient ids into pseudonyms, creating it in a new store."""
    with store.lock("keys"):
        key = read_pseudonym_key(store)
        if key is None:
            key = secrets.token_bytes(32)
            store.write(PSEUDONYM_KEY, key)
        return key


class ProvenanceRecord(NamedTuple):
    """The origin of a stored image. It is written first, so every image can be traced to its patient."""

    file: str
    """The hash of the original file, which avoids decoding it again."""
    image: str
    frames: int
    source: str
    patients: tuple[str, ...]
    """Pseudonyms of the id in the label file and of the id in the image file."""


class ProvenanceBatch(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.receipts"
    VERSION: ClassVar[int] = 1

    receipts: tuple[ProvenanceRecord, ...]

    @classmethod
    def store_records(
        cls, store: Store, records: Iterable[ProvenanceRecord], *, is_corrected: bool = False
    ) -> None:
        """Store `records` as one batch, unless there are none.

        `is_corrected` records that their stored copies have the colour and field-of-view corrections.
        """
        if batch := tuple(records):
            data = cls(receipts=batch).to_json()
            store.write(
                f"receipts/{compute_sha256(data)[:32]}{CORRECTED_SUFFIX if is_corrected else '.json'}", data
            )

    @classmethod
    def read_batches(cls, store: Store) -> Iterator[tuple[str, tuple[ProvenanceRecord, ...]]]:
        """Yield the store key and the records of each batch."""
        for key in store.keys("receipts"):
            yield key, cls.from_json(store.read(key), key).receipts

    @classmethod
    def read_all_records(cls, store: Store) -> set[ProvenanceRecord]:
        return {receipt for _, batch in cls.read_batches(store) for receipt in batch}


class DataUse(NamedTuple):
    kind: Literal["data set", "run"]
    name: str
    split: Split


class Withdrawals(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.withdrawals"
    VERSION: ClassVar[int] = 1

    patients: frozenset[tuple[str, str | None]] = frozenset()
    """A pseudonym, and the source whose patient it is, or None for every source."""
    images: frozenset[str] = frozenset()
    """Pseudonyms of image hashes, which block an image that is imported again under another id or none."""
    uses: dict[str, tuple[DataUse, ...]] = Field(default_factory=dict)
    """The data sets and runs that had each pseudonym's images. No other record remains after erasure."""

    @classmethod
    def read(cls, store: Store) -> Self:
        """Return the store's withdrawals, and any later ones that a restored backup lacks."""
        withdrawals, replica = cls.read_stored(store), _find_replica_path(store)
        return withdrawals.merge(cls.from_file(replica)) if replica and replica.exists() else withdrawals

    @classmethod
    def read_stored(cls, store: Store) -> Self:
        return (
            cls.from_json(store.read(WITHDRAWALS_KEY), WITHDRAWALS_KEY)
            if store.exists(WITHDRAWALS_KEY)
            else cls()
        )

    def merge(self, other: Self) -> Self:
        """Return the union of both sets of withdrawals."""
        uses = {
            alias: tuple(sorted({*self.uses.get(alias, ()), *other.uses.get(alias, ())}))
            for alias in self.uses | other.uses
        }
        return self.replace(
            patients=self.patients | other.patients, images=self.images | other.images, uses=uses
        )

    def save(self, store: Store) -> None:
        store.write(WITHDRAWALS_KEY, self.to_json())

    def save_replica(self, store: Store) -> None:
        """Write a copy to the state directory, which restoring a backup does not roll back."""
        if replica := _find_replica_path(store):
            write_atomically(replica, self.to_json(), private=True)


def has_pending_erasures(store: Store) -> bool:
    """Return whether the state directory records a withdrawal that `store` lacks."""
    return Withdrawals.read(store) != Withdrawals.read_stored(store)


def _find_replica_path(store: Store) -> Path | None:
    return get_replica_path(store.read(PSEUDONYM_KEY)) if store.exists(PSEUDONYM_KEY) else None


class Blocklist:
    """The blocklist of a store. A local site also applies that of the home's store, which may be older."""

    def __init__(self, store: Store) -> None:
        is_local_site = Path(store.uri).is_relative_to(settings.get_home_directory() / "sites")
        self._keyed_withdrawals: list[tuple[bytes, Withdrawals]] = []
        for source_store in [store, open_store()] if is_local_site else [store]:
            withdrawals = Withdrawals.read(source_store)
            if withdrawals != Withdrawals() and (key := read_pseudonym_key(source_store)):
                self._keyed_withdrawals.append((key, withdrawals))
        self._sources_by_patient: dict[str, set[str | None]] = {}

    def contains_patient(self, patient: str) -> bool:
        """Return whether the patient id is blocklisted in any source."""
        return bool(self._find_sources(patient))

    def contains_image(self, image: str, source: str, patients: Sequence[str]) -> bool:
        """Return whether the hash `image` is blocklisted, or one of `patients` is in `source`."""
        if any(
            compute_pseudonym(key, image) in withdrawals.images
            for key, withdrawals in self._keyed_withdrawals
        ):
            return True
        return any(not self._find_sources(patient).isdisjoint((None, source)) for patient in patients)

    def contains_feedback(self, feedback: Feedback) -> bool:
        """Return whether its files' patient, or its reference, is blocklisted everywhere or at its site."""
        if feedback.patient_digest and self.contains_image(feedback.patient_digest, "", ()):
            return True
        sources = self._find_sources(feedback.reference) if feedback.reference else ()
        return any(source is None or source.casefold() == feedback.site.casefold() for source in sources)

    def _find_sources(self, patient: str) -> set[str | None]:
        """Return the sources in which the id is blocklisted. None stands for every source."""
        spelling = getattr(patient, "spelling", patient)
        if spelling not in self._sources_by_patient:
            sources: set[str | None] = set()
            for key, withdrawals in self._keyed_withdrawals:
                aliases = list_pseudonyms(key, patient)
                sources.update(source for alias, source in withdrawals.patients if alias in aliases)
            self._sources_by_patient[spelling] = sources
        return self._sources_by_patient[spelling]
