"""An exam's record as a DICOM Comprehensive SR (PS3.3 A.35.3), in the study of its source images."""

import io
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timezone, tzinfo
from importlib.metadata import version
from typing import Any

from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ComprehensiveSRStorage, ExplicitVRLittleEndian, generate_uid
from pydicom.valuerep import format_number_as_ds

from otoflow.config.taxonomy import Finding
from otoflow.records.exam_record import REPORT_TITLE, ExamRecord
from otoflow.records.source import MAX_IDENTIFIER_LENGTH, InvalidRecordError, RecordSource

MEDIA_TYPE = "application/dicom"
LOCAL_SCHEME = "99OTOFLOW"
"""DICOM reserves designators that start with 99 for local coding schemes."""
_MAX_CODE_VALUE_LENGTH = 16
_SERIES_NUMBER = 900
_REQUIRED_STUDY_KEYWORDS = (
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
)
"""Type 2 attributes: they are present even if empty."""
_OPTIONAL_STUDY_KEYWORDS = ("IssuerOfPatientID", "StudyDescription")
_INSTANCE_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")


def encode_dicom_report(record: ExamRecord, source: RecordSource) -> bytes:
    """Return the SR file. If the source has no study, the SR starts one for `source.patient_id`."""
    study_header = next((header for header in source.headers if header.get("StudyInstanceUID")), None)
    if study_header is None and not source.patient_id:
        raise InvalidRecordError(
            "the exam has no DICOM study or patient id, so an archive could not file its report; "
            "give the patient's id (patient), or ask for FHIR"
        )
    header = study_header or next(iter(source.headers), Dataset())
    instances = [header for header in source.headers if all(map(header.get, _INSTANCE_KEYWORDS))]
    report = _create_dataset(PatientID=source.patient_id)
    for keyword in (*_REQUIRED_STUDY_KEYWORDS, *filter(header.get, _OPTIONAL_STUDY_KEYWORDS)):
        setattr(report, keyword, str(header.get(keyword) or ""))
    report.StudyInstanceUID = header.get("StudyInstanceUID") or generate_uid(None)
    issued = record.issued.astimezone(_parse_time_zone(header))
    if study_header is None and not report.StudyDate:
        report.StudyDate, report.StudyTime = f"{issued:%Y%m%d}", f"{issued:%H%M%S}"
    report.update(_describe_document(record, issued))
    if instances:
        report.CurrentRequestedProcedureEvidenceSequence = _build_evidence(instances)
    report.ContentSequence = _build_content(record, instances)
    if not all(str(element.value).isascii() for element in report.iterall() if element.VR != "SQ"):
        report.SpecificCharacterSet = "ISO_IR 192"  # UTF-8, which not every archive supports.
    report.file_meta = FileMetaDataset()
    report.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    buffer = io.BytesIO()
    report.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def _parse_time_zone(header: Dataset) -> tzinfo:
    """Return the source's UTC offset, or UTC if it has none."""
    try:
        offset = datetime.strptime(str(header.get("TimezoneOffsetFromUTC")), "%z").utcoffset()
    except ValueError:
        return UTC
    return timezone(offset) if offset else UTC


def _describe_document(record: ExamRecord, issued: datetime) -> Dataset:
    """Return the attributes of the series, the equipment, the document's state and the root container."""
    verdict = record.verdict
    document = _create_dataset(
        SOPClassUID=ComprehensiveSRStorage,
        SOPInstanceUID=generate_uid(None),
        SeriesInstanceUID=generate_uid(None),
        Modality="SR",
        SeriesNumber=_SERIES_NUMBER,
        SeriesDescription=f"{REPORT_TITLE}, {'final' if verdict else 'preliminary'}",
        InstanceNumber=1,
        Manufacturer="otoflow",
        SoftwareVersions=version("otoflow"),
        ContentDate=f"{issued:%Y%m%d}",
        ContentTime=f"{issued:%H%M%S}",
        TimezoneOffsetFromUTC=f"{issued:%z}",
        ReferencedPerformedProcedureStepSequence=[],
        PerformedProcedureCodeSequence=[],
        CodingSchemeIdentificationSequence=[
            _create_dataset(CodingSchemeDesignator=LOCAL_SCHEME, CodingSchemeName="otoflow local codes")
        ],
        PreliminaryFlag="FINAL" if verdict else "PRELIMINARY",
        CompletionFlag="COMPLETE" if verdict else "PARTIAL",
        VerificationFlag="VERIFIED" if verdict else "UNVERIFIED",
        ValueType="CONTAINER",
        ConceptNameCodeSequence=[_create_concept(REPORT_TITLE)],
        ContinuityOfContent="SEPARATE",
    )
    if verdict:
        observer = _create_dataset(
            VerifyingObserverName=_to_long_string(verdict.clinician),
            VerifyingOrganization=_to_long_string(record.site or "Not given"),
            VerificationDateTime=f"{verdict.time:%Y%m%d%H%M%S%z}",
            VerifyingObserverIdentificationCodeSequence=[],
        )
        document.VerifyingObserverSequence = [observer]
    return document


def _build_content(record: ExamRecord, instances: Sequence[Dataset]) -> list[Dataset]:
    items = [
        _create_text_item("Conclusion", record.build_conclusion()),
        _create_code_item("Review state", _create_concept(record.review_state.value)),
    ]
    if record.laterality:
        items.append(_create_code_item("Laterality", _create_concept(record.laterality)))
    items += [_create_code_item("Finding", _create_finding_code(finding)) for finding in record.findings]
    items += [
        _create_code_item("Not assessed", _create_finding_code(finding)) for finding in record.not_assessed
    ]
    model_items = _build_model_content(record)
    items.append(
        _create_item("CONTAINER", "Model answer", ContinuityOfContent="SEPARATE", ContentSequence=model_items)
    )
    items += [
        _create_item("IMAGE", "Source image", ReferencedSOPSequence=[_create_reference(instance)])
        for instance in instances
    ]
    return items


def _build_model_content(record: ExamRecord) -> list[Dataset]:
    items = [_create_text_item("Model version", record.model_version)]
    if record.answer_id:
        items.append(_create_text_item("Answer id", record.answer_id))
    for label in record.model_labels:
        items.append(_create_code_item("Model finding", _create_finding_code(record.taxonomy[label])))
    for label, score in record.scores.items():
        item = _create_code_item("Scored label", _create_finding_code(record.taxonomy[label]))
        item.ContentSequence = [
            _create_number_property("Score", score),
            _create_number_property("Threshold", record.thresholds[label]),
        ]
        items.append(item)
    return items


def _build_evidence(instances: Sequence[Dataset]) -> list[Dataset]:
    """Return references to `instances`, nested by study and series."""
    studies: dict[str, dict[str, dict[str, Dataset]]] = {}
    for instance in instances:
        series = studies.setdefault(instance.StudyInstanceUID, {}).setdefault(instance.SeriesInstanceUID, {})
        series[instance.SOPInstanceUID] = _create_reference(instance)
    return [
        _create_dataset(
            StudyInstanceUID=study_uid,
            ReferencedSeriesSequence=[
                _create_dataset(SeriesInstanceUID=series_uid, ReferencedSOPSequence=list(references.values()))
                for series_uid, references in series_by_uid.items()
            ],
        )
        for study_uid, series_by_uid in studies.items()
    ]


def _create_dataset(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def _create_reference(instance: Dataset) -> Dataset:
    return _create_dataset(
        ReferencedSOPClassUID=instance.SOPClassUID, ReferencedSOPInstanceUID=instance.SOPInstanceUID
    )


def _create_item(value_type: str, name: str, relationship: str = "CONTAINS", **attributes: Any) -> Dataset:
    return _create_dataset(
        RelationshipType=relationship,
        ValueType=value_type,
        ConceptNameCodeSequence=[_create_concept(name)],
        **attributes,
    )


def _create_text_item(name: str, text: str) -> Dataset:
    return _create_item("TEXT", name, TextValue=re.sub(r"[\x00-\x1f\x7f]", " ", text))


def _create_code_item(name: str, code: Dataset) -> Dataset:
    return _create_item("CODE", name, ConceptCodeSequence=[code])


def _create_number_property(name: str, value: float) -> Dataset:
    measurement = _create_dataset(
        NumericValue=format_number_as_ds(round(float(value), 6)),
        MeasurementUnitsCodeSequence=[_create_code("1", "UCUM", "no units")],
    )
    return _create_item("NUM", name, "HAS PROPERTIES", MeasuredValueSequence=[measurement])


def _create_concept(name: str) -> Dataset:
    """Return the local code of a report's concept. Its `:` keeps it distinct from every finding's id."""
    return _create_code(f"r:{name.lower().replace(' ', '-')}", LOCAL_SCHEME, name)


def _create_finding_code(finding: Finding) -> Dataset:
    """Return the taxonomy's first code that has a DICOM designator, or else the finding's local code."""
    for code in finding.codes:
        if code.designator:
            return _create_code(code.code, code.designator, code.display or finding.title)
    return _create_code(finding.id, LOCAL_SCHEME, finding.title)


def _create_code(value: str, designator: str, meaning: str) -> Dataset:
    keyword = "CodeValue" if len(value.encode()) <= _MAX_CODE_VALUE_LENGTH else "LongCodeValue"
    return _create_dataset(
        CodingSchemeDesignator=designator, CodeMeaning=_to_long_string(meaning), **{keyword: value}
    )


def _to_long_string(text: str) -> str:
    """Return `text` within the limits of the value representation LO."""
    encoded = re.sub(r"[\x00-\x1f\x7f\\]", " ", text).encode()
    return encoded[:MAX_IDENTIFIER_LENGTH].decode(errors="ignore")
