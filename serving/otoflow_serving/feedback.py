"""The confirmations and corrections that clinicians attach to an answer's id."""

import base64
import binascii
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal

from cryptography.exceptions import InvalidTag

from otoflow.config.label_exclusion import find_contradicting_label
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.feedback import ISSUERS_PREFIX, Feedback, FeedbackStore
from otoflow.storage.store import Store
from otoflow_serving.answer_ids import ISSUER_BYTES, AnswerIdContent, AnswerIdIssuer, encode_id
from otoflow_serving.authentication import Caller
from otoflow_serving.limits import RequestError

__all__ = ["ContradictionPolicy", "Feedback", "FeedbackRepository"]

ContradictionPolicy = Literal["flag", "reject", "accept"]


class FeedbackRepository(FeedbackStore):
    """A feedback store that also holds the issuers, whose keys decrypt answer ids."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._get_issuer = lru_cache(64)(self._read_issuer)

    def register_issuer(self, issuer: AnswerIdIssuer) -> None:
        self._store.write(f"{ISSUERS_PREFIX}/{issuer.name}.json", issuer.to_json())

    def create_feedback(
        self,
        caller: Caller,
        answer_id: str,
        labels: Collection[str],
        *,
        assessed: Collection[str] | None = None,
        reference: str | None = None,
        on_contradiction: ContradictionPolicy = "flag",
    ) -> Feedback:
        """Return unsaved feedback. `assessed` defaults to the labels that the answer scored.

        Without a `reference`, that of earlier feedback on the answer is kept, so that erasure still finds it.

        Raises:
            RequestError: The id is not the site's (404), a label is unknown (400), `labels` contradict each
                other and `on_contradiction` is "reject" (409), or the patient was erased (410).
        """
        canonical_id, issuer, content = self.decrypt_id(caller, answer_id)
        present = _resolve_labels(issuer.taxonomy, labels)
        shown = content.scored_labels if assessed is None else _resolve_labels(issuer.taxonomy, assessed)
        contradicting_label = find_contradicting_label(issuer.taxonomy, present)
        if contradicting_label and on_contradiction == "reject":
            raise RequestError(
                f"{contradicting_label} contradicts another label, so nothing was stored; correct the "
                'labels, or set on_contradiction to "accept"',
                409,
            )
        if reference is None and (earlier_feedback := self.load_feedback(canonical_id)):
            reference = earlier_feedback.reference
        feedback = Feedback(
            id=canonical_id,
            site=caller.site_key,
            token=caller.token_name,
            time=datetime.now(UTC),
            model_version=issuer.model_version,
            predicted=content.findings,
            labels=present,
            assessed=tuple(label for label in issuer.taxonomy.ids if label in shown or label in present),
            digests=tuple(
                dict.fromkeys(self.compute_digest(prefix.hex()) for prefix in content.hash_prefixes)
            ),
            reference=(reference or "").strip() or None,
            patient_digest=self.compute_patient_digest(caller.site_key, content.patient_hash),
            unused_digests=tuple(
                self.compute_digest(prefix.hex()) for prefix in content.unused_hash_prefixes
            ),
            contradiction=contradicting_label if on_contradiction == "flag" else None,
        )
        if self.is_erased(feedback):
            raise RequestError("this image's patient withdrew consent, so the feedback was not stored", 410)
        return feedback

    def decrypt_id(self, caller: Caller, answer_id: str) -> tuple[str, AnswerIdIssuer, AnswerIdContent]:
        """Return the id in its canonical spelling, its issuer and its content."""
        try:
            data = base64.b32decode(answer_id + "=" * (-len(answer_id) % 8), casefold=True)
            issuer = self._get_issuer(data[:ISSUER_BYTES].hex())
            return encode_id(data), issuer, issuer.decrypt_content(caller.site, data[ISSUER_BYTES:])
        except binascii.Error, ValueError, FileNotFoundError, InvalidTag:
            raise RequestError(
                f"site {caller.site} was given no answer with the id {answer_id!r:.80}", 404
            ) from None

    def _read_issuer(self, name: str) -> AnswerIdIssuer:
        key = f"{ISSUERS_PREFIX}/{name}.json"
        return AnswerIdIssuer.from_json(self._store.read(key), key)


def _resolve_labels(taxonomy: Taxonomy, names: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct ids of `names`. Raise RequestError for an unknown one."""
    label_ids = []
    for name in names:
        finding = taxonomy.find_finding(name)
        if not finding:
            raise RequestError(f"unknown label {name!r:.80}; choose from {', '.join(taxonomy.ids)}")
        label_ids.append(finding.id)
    return tuple(dict.fromkeys(label_ids))
