"""Matching normalised patient ids to the pseudonyms that a store already holds.

Release 0.2.0 hashed an id as its file spelled it. A patient's group, split, privacy unit and ledger cohort
all follow from that hash, so a known patient is still hashed under the stored spelling.
"""

from collections import defaultdict
from collections.abc import Iterable, Set
from functools import cache

from otoflow.data.patient_ids import PatientId, list_spellings
from otoflow.data.provenance import compute_pseudonym


class SpellingResolver:
    def __init__(self, key: bytes, stored_pseudonyms: Set[str]) -> None:
        self._key = key
        self._stored_pseudonyms = stored_pseudonyms
        self._find_grouping = cache(self._search_groupings)

    def resolve_all(self, patient_ids: Iterable[str | None]) -> dict[str | None, str]:
        """Return the spelling to hash for each normalised id. It depends on that patient's own ids alone."""
        spellings: dict[str, set[str]] = defaultdict(set)
        for patient_id in patient_ids:
            if isinstance(patient_id, PatientId):
                spellings[patient_id].add(patient_id.spelling)
        return {
            patient_id: self._resolve_spelling(patient_id, spellings[patient_id]) for patient_id in spellings
        }

    def compute_pseudonyms(self, patient_ids: Iterable[PatientId]) -> tuple[str, ...]:
        """Return the pseudonyms for a provenance record. Any spelling of one of the ids matches one of
        them.
        """
        spellings = set()
        for patient_id in patient_ids:
            spelling = self._resolve_spelling(patient_id, [patient_id.spelling])
            spellings.add(spelling)
            if not self._find_grouping(str(patient_id)):
                spellings.add(patient_id)
        return tuple(sorted({compute_pseudonym(self._key, spelling) for spelling in spellings}))

    def _resolve_spelling(self, canonical: str, spellings: Iterable[str]) -> str:
        """Prefer a stored spelling that the files use, then any stored one, then the canonical form."""
        stored = sorted(filter(self._is_stored, spellings), key=lambda text: (text == canonical, text))
        return stored[0] if stored else self._find_grouping(str(canonical)) or str(canonical)

    def _search_groupings(self, canonical: str) -> str | None:
        if not self._stored_pseudonyms:
            return None
        if self._is_stored(canonical):
            return canonical
        return next(filter(self._is_stored, list_spellings(canonical)), None)

    def _is_stored(self, spelling: str) -> bool:
        return compute_pseudonym(self._key, spelling) in self._stored_pseudonyms
