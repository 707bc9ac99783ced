"""Which ear an exam shows, according to the caller and the DICOM headers."""

from typing import Literal

from otoflow.images.decode import check_decoding, is_dicom
from otoflow.images.limits import UnreadableImageError

Laterality = Literal["left", "right"]

_LATERALITY_BY_NAME: dict[str, Laterality] = {"left": "left", "l": "left", "right": "right", "r": "right"}


class InvalidExamError(UnreadableImageError):
    """An exam cannot be answered as a whole, for example because its files are of two ears."""


def parse_laterality(value: object) -> Laterality | None:
    """Return the side named by "left", "right", "L" or "R" in any letter case, or None for None and ""."""
    if value is None or value == "":
        return None
    if isinstance(value, str) and value.lower() in _LATERALITY_BY_NAME:
        return _LATERALITY_BY_NAME[value.lower()]
    raise InvalidExamError(f'laterality must be "left" or "right", not {value!r:.40}')


class EarIdentity:
    """Collects the laterality and patient id of an exam's files, and refuses those of a second ear."""

    def __init__(self, laterality: str | None) -> None:
        self.laterality = parse_laterality(laterality)
        self._patient_id = ""

    def add_file(self, data: bytes) -> None:
        """Raise InvalidExamError if the DICOM header of `data` contradicts the caller or an earlier file."""
        if not is_dicom(data):
            return
        from otoflow.images import dicom

        with check_decoding(data):
            header = dicom.read_header(data)
            laterality = _LATERALITY_BY_NAME.get(dicom.get_laterality_code(header).lower())
            patient_id = str(header.get("PatientID") or "").strip()
        if laterality and self.laterality not in (None, laterality):
            raise InvalidExamError(
                f"the exam is of the {self.laterality} ear, but a DICOM header says {laterality}; "
                "check the laterality, and send each ear as its own exam"
            )
        if patient_id and self._patient_id not in ("", patient_id):
            raise InvalidExamError(
                "the exam's DICOM files have different patient ids; send each ear as its own exam"
            )
        self.laterality = self.laterality or laterality
        self._patient_id = self._patient_id or patient_id


def find_laterality(data: bytes, declared: str | None) -> Laterality | None:
    """Return the laterality of one file. Raise InvalidExamError if its header contradicts `declared`."""
    identity = EarIdentity(declared)
    identity.add_file(data)
    return identity.laterality
