"""Answer ids.

An answer is not stored. Its id contains its findings, side and limitations and its files' hashes, encrypted
and bound to the caller's site, under a key that the server stores when it loads a model. Any replica can
therefore accept feedback on any answer, also after a restart, and a logged id reveals nothing about a
patient.
"""

import base64
import hashlib
import itertools
import os
import struct
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.feedback import HASH_PREFIX_BYTES, hash_patient_id
from otoflow.images.decode import check_decoding, is_dicom
from otoflow.images.laterality import Laterality
from otoflow.images.limits import UnreadableImageError
from otoflow.model.spec import ModelSpec
from otoflow.records.limitations import Limitations
from otoflow.serialization import VersionedDocument

MAX_HASHED_FILES = 32
"""An id has at most this many hashes of files, which keeps it under 1,000 characters."""
ISSUER_BYTES = 6
_NONCE_BYTES = 12
_LATERALITIES: tuple[Laterality | None, ...] = (None, "left", "right")
_DETAILS = struct.Struct("!B???B?I")
"""The laterality's index, the three flags and the count of `Limitations`, whether a patient's hash follows,
and the bit mask of the unused files' hashes."""


class AnswerIdContent(NamedTuple):
    """What an id contains. One of release 0.2.0 or earlier has only `findings`."""

    findings: tuple[str, ...]
    scored_labels: tuple[str, ...] = ()
    hash_prefixes: tuple[bytes, ...] = ()
    laterality: Laterality | None = None
    limitations: Limitations = Limitations()
    patient_hash: bytes = b""
    """The hash of the DICOM files' patient id, if they have one."""
    unused_hash_prefixes: tuple[bytes, ...] = ()


class AnswerIdIssuer(VersionedDocument):
    """Creates and decrypts the answer ids of one model in one server."""

    FORMAT: ClassVar[str] = "otoflow.issuer"
    VERSION: ClassVar[int] = 2

    name: str
    key: str
    model_version: str
    labels: tuple[str, ...]
    taxonomy: Taxonomy

    @classmethod
    def generate(cls, version: str, spec: ModelSpec, *site_specs: ModelSpec) -> Self:
        """Return an issuer with a random key. `site_specs` are those of adapted sites, which can add
        labels.
        """
        name = os.urandom(ISSUER_BYTES).hex()
        key = os.urandom(32).hex()
        labels = tuple(dict.fromkeys(label for source in (spec, *site_specs) for label in source.labels))
        return cls(name=name, key=key, model_version=version, labels=labels, taxonomy=spec.taxonomy)

    @cached_property
    def _cipher(self) -> AESGCM:
        return AESGCM(bytes.fromhex(self.key))

    @property
    def _mask_bytes(self) -> int:
        return len(self.labels) // 8 + 1

    def issue_id(
        self,
        site: str,
        findings: Collection[str],
        scored_labels: Collection[str] = (),
        files: Sequence[bytes] = (),
        laterality: Laterality | None = None,
        limitations: Limitations | None = None,
        unused_files: Sequence[bytes] = (),
    ) -> str:
        """Return a unique id that contains the answer and the hashes of `files`, encrypted for `site`."""
        limitations = limitations or Limitations()
        patient_hash = _hash_embedded_patient_id(files)
        hashes = hash_files(files)
        unused_hashes = {file_hash for data in unused_files for file_hash in hash_files([data])}
        details = _DETAILS.pack(
            _LATERALITIES.index(laterality),
            limitations.is_synthetic,
            limitations.is_unvalidated,
            limitations.is_drifted,
            limitations.unreadable_count,
            bool(patient_hash),
            sum(1 << index for index, file_hash in enumerate(hashes) if file_hash in unused_hashes),
        )
        masks = map(self._encode_mask, (findings, scored_labels, limitations.unfit_labels))
        plaintext = b"".join([*masks, details, patient_hash, *hashes])
        nonce = os.urandom(_NONCE_BYTES)
        ciphertext = self._cipher.encrypt(nonce, plaintext, site.casefold().encode())
        return encode_id(bytes.fromhex(self.name) + nonce + ciphertext)

    def decrypt_content(self, site: str, payload: bytes) -> AnswerIdContent:
        """Return the content of `payload`, which is a nonce and a ciphertext. Raises InvalidTag."""
        nonce, ciphertext = payload[:_NONCE_BYTES], payload[_NONCE_BYTES:]
        try:
            plaintext = self._cipher.decrypt(nonce, ciphertext, site.casefold().encode())
        except InvalidTag:  # Releases up to 0.2.0 bound an id to the site as it was spelled.
            plaintext = self._cipher.decrypt(nonce, ciphertext, site.encode())
        size = self._mask_bytes
        if len(plaintext) == size:
            return AnswerIdContent(self._decode_mask(plaintext))
        findings, scored_labels, unfit_labels = (
            self._decode_mask(plaintext[start : start + size]) for start in (0, size, 2 * size)
        )
        (
            laterality_index,
            is_synthetic,
            is_unvalidated,
            is_drifted,
            unreadable_count,
            has_patient,
            unused_mask,
        ) = _DETAILS.unpack_from(plaintext, 3 * size)
        hash_bytes = plaintext[3 * size + _DETAILS.size :]
        hashes = list(map(bytes, itertools.batched(hash_bytes, HASH_PREFIX_BYTES, strict=True)))
        patient_hash = hashes.pop(0) if has_patient else b""
        limitations = Limitations(is_synthetic, is_unvalidated, is_drifted, unfit_labels, unreadable_count)
        return AnswerIdContent(
            findings,
            scored_labels,
            tuple(hashes),
            _LATERALITIES[laterality_index],
            limitations,
            patient_hash,
            tuple(file_hash for index, file_hash in enumerate(hashes) if unused_mask >> index & 1),
        )

    def _encode_mask(self, labels: Collection[str]) -> bytes:
        return sum(1 << self.labels.index(label) for label in labels).to_bytes(self._mask_bytes)

    def _decode_mask(self, mask: bytes) -> tuple[str, ...]:
        bits = int.from_bytes(mask)
        return tuple(label for index, label in enumerate(self.labels) if bits >> index & 1)


def hash_files(files: Sequence[bytes]) -> tuple[bytes, ...]:
    """Return hashes that identify `files` in any order. Past the limit, the last covers all the remaining."""
    hashes = sorted(hashlib.sha256(data).digest() for data in files)
    if len(hashes) > MAX_HASHED_FILES:
        hashes[MAX_HASHED_FILES - 1 :] = [hashlib.sha256(b"".join(hashes[MAX_HASHED_FILES - 1 :])).digest()]
    return tuple(file_hash[:HASH_PREFIX_BYTES] for file_hash in hashes)


def encode_id(data: bytes) -> str:
    """Return `data` in an id's canonical spelling."""
    return base64.b32encode(data).decode().rstrip("=").lower()


def _hash_embedded_patient_id(files: Sequence[bytes]) -> bytes:
    for data in filter(is_dicom, files):
        from otoflow.images.dicom import read_patient_id

        with suppress(UnreadableImageError), check_decoding(data):
            if patient_hash := hash_patient_id(read_patient_id(data)):
                return patient_hash
    return b""
