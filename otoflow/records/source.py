"""The patient and the DICOM instances that a record is about."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from otoflow.errors import OtoflowError
from otoflow.images.decode import is_dicom
from otoflow.model.prediction import Prediction

if TYPE_CHECKING:
    from pydicom import Dataset

MAX_IDENTIFIER_LENGTH = 64
"""The limit of DICOM's value representations LO and PN."""

_IDENTITY_KEYWORDS = ("StudyInstanceUID", "IssuerOfPatientID", "PatientName", "PatientBirthDate")


class InvalidRecordError(OtoflowError):
    """A record cannot be written from the given files or options."""


@dataclass(frozen=True)
class RecordSource:
    """The headers of an exam's DICOM files, and its patient id, which is empty if it is unknown."""

    headers: Sequence[Dataset]
    patient_id: str

    @classmethod
    def from_files(cls, files: Sequence[object], prediction: Prediction, patient_id: str | None) -> Self:
        """Return the source of `prediction`. Raise InvalidRecordError for two patients or studies."""
        unreadable = {entry["file"] for entry in prediction.exam["unreadable"]} if prediction.exam else set()
        headers = []
        for index, data in enumerate(files):
            if index not in unreadable and isinstance(data, bytes) and is_dicom(data):
                from otoflow.images.dicom import read_header

                headers.append(read_header(data))
        for keyword in _IDENTITY_KEYWORDS:
            if len({str(header.get(keyword) or "").strip(" ^") for header in headers} - {""}) > 1:
                raise InvalidRecordError(
                    f"the exam's DICOM files differ in {keyword}; send the files of one study of one patient"
                )
        patient_ids = {str(header.get("PatientID") or "").strip() for header in headers} - {""}
        if patient_id is not None:
            patient_ids.add(validate_identifier("patient", patient_id))
        if len(patient_ids) > 1:
            raise InvalidRecordError("patient differs from the DICOM file's PatientID; check both")
        return cls(headers, next(iter(patient_ids), ""))


def validate_identifier(name: str, value: str) -> str:
    """Return `value` stripped. Raise InvalidRecordError, naming `name`, unless DICOM can hold it."""
    value = value.strip()
    if not value.isprintable() or "\\" in value or not 0 < len(value.encode()) <= MAX_IDENTIFIER_LENGTH:
        raise InvalidRecordError(
            f"{name} must be 1 to {MAX_IDENTIFIER_LENGTH} bytes of printable text without a backslash"
        )
    return value
