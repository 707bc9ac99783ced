"""Clinicians' verdicts on served answers, and the keyed digests that link them to the uploaded files.

Every key is below `feedback/`, the only such prefix that a predictor may write.
"""

import hashlib
import hmac
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from datetime import datetime
from functools import cached_property
from typing import ClassVar

from otoflow.data.patient_ids import normalize_patient_id
from otoflow.parallel import map_in_threads
from otoflow.serialization import VersionedDocument
from otoflow.storage.store import Store, open_store

HASH_PREFIX_BYTES = 12
"""How much of a file's SHA-256 an answer id carries, and a digest is computed from."""
ISSUERS_PREFIX = "feedback/issuers"
_ANSWERS_PREFIX = "feedback/answers"
_ERASED_PREFIX = "feedback/erased"
_DIGEST_KEY = "feedback/digest-key"
_MAX_KEY_ID_LENGTH = 200
"""An exam's id can exceed the limit of a file name. Its random nonce is within this length."""


class Feedback(VersionedDocument):
    """A clinician's confirmation or correction of one answer."""

    FORMAT: ClassVar[str] = "otoflow.feedback"
    VERSION: ClassVar[int] = 2

    id: str
    site: str
    token: str | None
    time: datetime
    model_version: str
    predicted: tuple[str, ...]
    labels: tuple[str, ...]
    """Every finding that the clinician sees in the image."""
    assessed: tuple[str, ...] = ()
    """The labels that the clinician judged, including `labels`. Empty in version 1."""
    digests: tuple[str, ...] = ()
    """The keyed digest of each uploaded file. Empty for an answer of release 0.2.0 or earlier."""
    reference: str | None = None
    """The caller's own identifier, such as a patient id or an accession number."""
    patient_digest: str | None = None
    """The keyed digest of the DICOM files' patient id at this site."""
    contradiction: str | None = None
    """The label that contradicts another of `labels`, until the clinician corrects or confirms them."""
    unused_digests: tuple[str, ...] = ()
    """Those of `digests` whose files had no usable frame, if another file had one. They get no labels."""


class FeedbackStore:
    """The feedback in a store. Iteration yields every record, in no particular order."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __iter__(self) -> Iterator[Feedback]:
        return map_in_threads(self._read_feedback, self.list_keys())

    def list_keys(self) -> list[str]:
        return self._store.keys(_ANSWERS_PREFIX)

    def has_served_answers(self) -> bool:
        """Return whether an endpoint has used this store. If not, no feedback can exist or arrive."""
        return bool(self._store.keys(ISSUERS_PREFIX))

    def compute_digest(self, file_hash: str) -> str:
        """Return the keyed digest of the file whose hexadecimal SHA-256 starts with `file_hash`."""
        return self._compute_hmac(bytes.fromhex(file_hash)[:HASH_PREFIX_BYTES])

    def compute_patient_digest(self, site: str, patient_hash: bytes) -> str | None:
        """Return the keyed digest of a `hash_patient_id` result at `site`, or None if it is empty."""
        return self._compute_hmac(patient_hash + site.casefold().encode()) if patient_hash else None

    def list_patient_digests(self, feedback: Feedback) -> list[str]:
        """Return the digests of the ids that `feedback` has: its files' patient id and its reference."""
        reference_digest = self.compute_patient_digest(
            feedback.site, hash_patient_id(feedback.reference or "")
        )
        return list(filter(None, (feedback.patient_digest, reference_digest)))

    def load_feedback(self, answer_id: str) -> Feedback | None:
        """Return the feedback on `answer_id`, which the caller has validated, or None."""
        key = _get_answer_key(answer_id)
        return self._read_feedback(key) if self._store.exists(key) else None

    def save_feedback(self, feedback: Feedback) -> bool:
        """Store `feedback`, replacing any earlier one on its answer. Return whether it is the first."""
        key = _get_answer_key(feedback.id)
        # Two replicas could both find no earlier feedback. A random character of the id selects the lock.
        with self._acquire_lock(f"answers-{feedback.id[-2]}"):
            is_first = not self._store.exists(key)
            self._store.write(key, feedback.to_json())
        return is_first

    def is_erased(self, feedback: Feedback) -> bool:
        """Return whether a file or a patient id of `feedback` belongs to an erased patient."""
        digests = [*feedback.digests, *self.list_patient_digests(feedback)]
        return any(self._store.exists(f"{_ERASED_PREFIX}/{digest}") for digest in digests)

    def block_digests(self, digests: Iterable[str]) -> set[str]:
        """Mark `digests` as those of an erased patient. Return all the digests that are marked."""
        erased_digests = {key.rpartition("/")[2] for key in self._store.keys(_ERASED_PREFIX)}
        new_digests = set(digests) - erased_digests
        for digest in new_digests:
            self._store.write(f"{_ERASED_PREFIX}/{digest}", b"")
        return erased_digests | new_digests

    def erase_feedback(self, file_hashes: Iterable[str], is_withdrawn: Callable[[Feedback], bool]) -> None:
        """Delete the feedback on `file_hashes` and any that `is_withdrawn`, and block more on those files."""
        self.block_digests(map(self.compute_digest, file_hashes))
        records = list(self)
        withdrawn_records = list(filter(is_withdrawn, records))
        erased_digests = self.block_digests(
            digest for record in withdrawn_records for digest in record.digests
        )
        for record in records:
            if record in withdrawn_records or not erased_digests.isdisjoint(record.digests):
                self._store.delete(_get_answer_key(record.id))

    @cached_property
    def _digest_key(self) -> bytes:
        if not self._store.exists(_DIGEST_KEY):
            with self._acquire_lock("digest-key"):
                if not self._store.exists(_DIGEST_KEY):
                    self._store.write(_DIGEST_KEY, secrets.token_bytes(32))
        return self._store.read(_DIGEST_KEY)

    def _compute_hmac(self, message: bytes) -> str:
        return hmac.digest(self._digest_key, message, "sha256")[:16].hex()

    def _acquire_lock(self, name: str) -> AbstractContextManager[object]:
        return open_store(f"{self._store.uri}/feedback").lock(name)

    def _read_feedback(self, key: str) -> Feedback:
        return Feedback.from_json(self._store.read(key), key)


def hash_patient_id(patient: str) -> bytes:
    """Return the hash prefix of the normalised id, or no bytes for a placeholder."""
    patient_id = normalize_patient_id(patient)
    return hashlib.sha256(patient_id.encode()).digest()[:HASH_PREFIX_BYTES] if patient_id else b""


def _get_answer_key(answer_id: str) -> str:
    return f"{_ANSWERS_PREFIX}/{answer_id[:_MAX_KEY_ID_LENGTH]}.json"
