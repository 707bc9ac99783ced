"""The record of an earlier answer, from the content of its id and its stored feedback."""

from collections.abc import Sequence
from dataclasses import replace

from otoflow.records.exam_record import ClinicianVerdict, ExamRecord
from otoflow_serving.answer_ids import hash_files
from otoflow_serving.authentication import Caller
from otoflow_serving.feedback import FeedbackRepository
from otoflow_serving.limits import RequestError


def apply_earlier_answer(
    record: ExamRecord,
    files: Sequence[object],
    repository: FeedbackRepository,
    caller: Caller,
    answer_id: str,
) -> ExamRecord:
    """Return the record of the answer `answer_id`, given the `record` of a new answer to its `files`.

    An id holds no scores. They are taken from `record` if it has the same version and labels.

    Raises:
        RequestError: The id is not of the caller's site (404); or it is of other files or the other ear, or
            its verdict has an unconfirmed contradiction (409).
    """
    answer_id, issuer, content = repository.decrypt_id(caller, answer_id)
    if hash_files([data for data in files if isinstance(data, bytes)]) != content.hash_prefixes:
        raise RequestError("the id does not identify these files; send the files that got that answer", 409)
    if content.laterality and record.laterality not in (None, content.laterality):
        raise RequestError(
            f"that answer is of the {content.laterality} ear, not the {record.laterality}; check laterality",
            409,
        )
    laterality = content.laterality or record.laterality
    limitations = content.limitations.build_sentences(issuer.taxonomy)
    earlier_answer = issuer.model_version, set(content.findings), set(content.scored_labels)
    if earlier_answer == (record.model_version, set(record.model_labels), set(record.model_assessed)):
        record = replace(record, laterality=laterality, limitations=limitations)
    else:
        record = ExamRecord(
            taxonomy=issuer.taxonomy,
            model_version=issuer.model_version,
            model_labels=content.findings,
            model_assessed=content.scored_labels,
            laterality=laterality,
            site=record.site,
            limitations=(*limitations, "Another model is now in use, so this answer's scores are not given."),
        )
    feedback = repository.load_feedback(answer_id)
    if feedback is None:
        return replace(record, answer_id=answer_id)
    if feedback.contradiction:
        raise RequestError(
            f"{feedback.contradiction} contradicts another label of that answer's verdict; correct the "
            'feedback, or send it again with on_contradiction "accept"',
            409,
        )
    clinician = f"Clinician at {feedback.token or feedback.site}"
    verdict = ClinicianVerdict(feedback.labels, feedback.assessed, clinician, feedback.time)
    return replace(record, answer_id=answer_id, verdict=verdict)
