"""An exam's record as a FHIR R4B transaction: a DiagnosticReport, and an Observation for each finding."""

import re
import uuid
from typing import Any

from fhir.resources.R4B.bundle import Bundle

from otoflow.config.taxonomy import Finding
from otoflow.records.exam_record import REPORT_TITLE, ExamRecord, ReviewState
from otoflow.records.source import InvalidRecordError, RecordSource

MEDIA_TYPE = "application/fhir+json"
FINDING_SYSTEM = "urn:otoflow:finding"
REPORT_SYSTEM = "urn:otoflow:report"
_ABSENT_REASON_SYSTEM = "http://terminology.hl7.org/CodeSystem/data-absent-reason"
_SUBJECT_PATTERN = r"Patient/[A-Za-z0-9.-]{1,64}"

type Element = dict[str, Any]


def encode_fhir_report(record: ExamRecord, source: RecordSource, subject: str | None = None) -> bytes:
    """Return the Bundle as JSON. `subject` is the patient's reference on the FHIR server."""
    if subject is not None and not re.fullmatch(_SUBJECT_PATTERN, subject):
        raise InvalidRecordError(f"subject must be a FHIR reference such as Patient/123, not {subject!r:.80}")
    patient: Element = {"reference": subject} if subject else {}
    if source.patient_id:
        patient["identifier"] = {"value": source.patient_id}
        issuer = next(filter(None, (header.get("IssuerOfPatientID") for header in source.headers)), None)
        if issuer:
            patient["identifier"]["assigner"] = {"display": str(issuer)}
    common: Element = {"status": "final" if record.verdict else "preliminary", "issued": record.issued}
    if patient:
        common["subject"] = patient
    if record.verdict:
        common["performer"] = [{"display": record.verdict.clinician}]
    observations = [
        _create_entry(common | _build_observation(record, finding)) for finding in record.taxonomy.labels
    ]
    report = common | _build_report(record, source)
    report["result"] = [{"reference": entry["fullUrl"]} for entry in observations]
    bundle = Bundle.model_validate({"type": "transaction", "entry": [_create_entry(report), *observations]})
    return bundle.model_dump_json().encode()


def _build_report(record: ExamRecord, source: RecordSource) -> Element:
    report: Element = {
        "resourceType": "DiagnosticReport",
        "extension": [
            {"url": "urn:otoflow:model-version", "valueString": record.model_version},
            {"url": "urn:otoflow:review-state", "valueCode": record.review_state.value},
        ],
        "code": _create_concept(REPORT_TITLE),
        "conclusion": record.build_conclusion(),
    }
    if record.answer_id:
        report["identifier"] = [{"system": "urn:otoflow:answer", "value": record.answer_id}]
    if record.findings:
        report["conclusionCode"] = list(map(_create_finding_concept, record.findings))
    study_uids = dict.fromkeys(filter(None, (header.get("StudyInstanceUID") for header in source.headers)))
    if study_uids:
        report["imagingStudy"] = [
            {"identifier": {"system": "urn:dicom:uid", "value": f"urn:oid:{uid}"}} for uid in study_uids
        ]
    return report


def _build_observation(record: ExamRecord, finding: Finding) -> Element:
    """Return whether `finding` is present, or why that is unknown. The model's result is in components."""
    observation: Element = {"resourceType": "Observation", "code": _create_finding_concept(finding)}
    if finding in record.not_assessed:
        observation["dataAbsentReason"] = _create_absent_reason("not-performed", "Not assessed")
    elif record.review_state is ReviewState.NEEDS_REVIEW:
        observation["dataAbsentReason"] = _create_absent_reason("unknown", "Needs review")
    else:
        observation["valueBoolean"] = finding in record.findings
    if record.laterality:
        observation["bodySite"] = _create_concept(f"{record.laterality.title()} ear")
    components: list[Element] = []
    if finding.id in record.model_assessed:
        observation["device"] = {"display": f"otoflow model version {record.model_version}"}
        if record.model_labels:
            is_reported = finding.id in record.model_labels
            components.append({"code": _create_concept("Model finding"), "valueBoolean": is_reported})
    for name, values in (("Score", record.scores), ("Threshold", record.thresholds)):
        if finding.id in values:
            quantity = {"value": round(values[finding.id], 6)}
            components.append({"code": _create_concept(name), "valueQuantity": quantity})
    if finding.id in record.model_assessed and record.limitations:  # A viewer may show an Observation alone.
        components.append(
            {"code": _create_concept("Limitations"), "valueString": " ".join(record.limitations)}
        )
    if components:
        observation["component"] = components
    return observation


def _create_entry(resource: Element) -> Element:
    request = {"method": "POST", "url": resource["resourceType"]}
    return {"fullUrl": uuid.uuid4().urn, "resource": resource, "request": request}


def _create_concept(name: str) -> Element:
    return {"coding": [{"system": REPORT_SYSTEM, "code": name.lower().replace(" ", "-")}], "text": name}


def _create_absent_reason(code: str, text: str) -> Element:
    return {"coding": [{"system": _ABSENT_REASON_SYSTEM, "code": code}], "text": text}


def _create_finding_concept(finding: Finding) -> Element:
    local_coding = {"system": FINDING_SYSTEM, "code": finding.id, "display": finding.title}
    codings = [code.model_dump(exclude={"designator"}, exclude_none=True) for code in finding.codes]
    return {"coding": [local_coding, *codings], "text": finding.title}
