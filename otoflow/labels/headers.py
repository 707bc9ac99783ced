"""Classification of a label file's columns by their headers and the mapping alone."""

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from otoflow.config.taxonomy import fold_name, normalize_name
from otoflow.data.dataset import Ear
from otoflow.errors import OtoflowError
from otoflow.labels import redcap
from otoflow.labels.name_resolver import IGNORE, Meaning, Vocabulary, is_no_finding

FLAG = "flag"
"""The role of a 0/1 column for one finding."""
FORM_STATUS = "form status"
UNLABELLED = "unlabelled"
FALLBACK_IMAGE_HEADERS = ("id", "name")
"""Headers that mean the image only where no other column does."""

_PATIENT_OR_SITE = re.compile(r"(hosp|hospital|clinic)(?:record)?(id|no|nr|num|number)")


@dataclass(frozen=True)
class Column:
    index: int
    header: str
    role: str | None = None
    """A key of `name_resolver.ROLES`, IGNORE or a role of this module. None if the header is unknown."""
    labels: tuple[str, ...] = ()
    side: Ear | None = None
    rater: str = ""
    checkbox: redcap.Checkbox | None = None
    is_declared: bool = False

    @property
    def is_id(self) -> bool:
        """Whether the header is like `image_id`, which need not hold a file name."""
        return fold_name(self.header).endswith(("id", "index"))


def classify_column(index: int, header: str, vocabulary: Vocabulary) -> Column:
    """Return the column at `index` with the role, labels and side that `header` gives it."""
    declared = vocabulary.find_declared(header)
    is_declared = bool(declared and not declared.mark)
    meaning = vocabulary.parse_header(header)
    role = FLAG if meaning.labels else meaning.role
    if checkbox := redcap.parse_checkbox(header):
        field = vocabulary.parse_header(checkbox.field)
        meaning = (
            replace(meaning, side=meaning.side or field.side) if is_declared else Meaning(side=field.side)
        )
        if not is_declared:
            meaning, role = _classify_choice(checkbox, field, vocabulary)
            is_declared = vocabulary.find_declared(checkbox.choice) is not None
    elif role == "site" and not is_declared and _match_patient_or_site(header):
        role = None
    elif role is None and is_no_finding(header):
        role = FLAG
    elif role is None and redcap.is_form_status(header):
        role = FORM_STATUS
    elif role is None and fold_name(header) in ("unlabeled", "unlabelled"):  # Roboflow adds this column.
        role = UNLABELLED
    return Column(
        index, header, role, meaning.labels, meaning.side, checkbox=checkbox, is_declared=is_declared
    )


def _classify_choice(
    checkbox: redcap.Checkbox, field: Meaning, vocabulary: Vocabulary
) -> tuple[Meaning, str | None]:
    if field.role not in (None, "labels"):
        return Meaning(), IGNORE
    # Every field has a code 1, so a mapped code applies only to a field of findings.
    is_foreign_code = checkbox.choice.lstrip("-_").isdecimal() and field.role is None
    choice = Meaning() if is_foreign_code else vocabulary.parse_header(checkbox.choice)
    if choice.role == IGNORE:
        return Meaning(), IGNORE
    if field.labels:  # "Perforation (choice=Central)": the choice can be a subtype or a negation.
        return Meaning(side=field.side), None
    is_flag = choice.labels or is_no_finding(checkbox.choice)
    return Meaning(choice.labels, side=field.side or choice.side), FLAG if is_flag else None


def classify_columns(
    header: Sequence[str], location: str, vocabulary: Vocabulary, ignored_indexes: Container[int] = ()
) -> list[Column]:
    """Return a column for each header. Raise if the header is ambiguous."""
    columns = [
        Column(index, name, IGNORE) if index in ignored_indexes else classify_column(index, name, vocabulary)
        for index, name in enumerate(header)
    ]
    _check_hospital_id(columns, location)
    _check_checkbox_fields(columns, location, vocabulary)
    _check_repeated_columns(columns, location)
    for role in ("patient", "ear", "site", "rater", "split"):
        candidates = [column for column in columns if column.role == role]
        # Beside "Patient ID", the column "Patient" has names.
        preferred = (
            [column for column in candidates if column.is_declared]
            or [column for column in candidates if fold_name(column.header) != role]
            or candidates
        )
        if role == "patient" and len(preferred) > 1:
            raise OtoflowError(
                f'{location}: "{preferred[0].header}" and "{preferred[1].header}" could both be the patient '
                'id; give one a line "NAME: ignore" in a mapping file (--mapping)'
            )
        for column in candidates:
            if column is not preferred[0]:
                columns[column.index] = replace(column, role=None)
    return columns


def _match_patient_or_site(header: str) -> re.Match[str] | None:
    return _PATIENT_OR_SITE.fullmatch(fold_name(header.replace("#", "no")))


def _check_hospital_id(columns: Sequence[Column], location: str) -> None:
    """Raise for "Hospital ID", which is the patient's number in many hospitals and a site code in others."""
    has_patient = any(column.role == "patient" for column in columns)
    for column in columns:
        match = column.role is None and _match_patient_or_site(column.header)
        if match and (match[2] == "id" or not has_patient):
            raise create_patient_or_site_error(column.header, location)


def create_patient_or_site_error(name: str, location: str) -> OtoflowError:
    return OtoflowError(
        f'{location}: "{name}" can identify the patient or the site; give it a line "{name}: patient", '
        f'"{name}: site" or "{name}: ignore" in a mapping file (--mapping)'
    )


def _check_checkbox_fields(columns: Sequence[Column], location: str, vocabulary: Vocabulary) -> None:
    """Raise if a second checkbox field offers findings, as a patient's history does."""
    fields: dict[Ear | None, dict[str, None]] = defaultdict(dict)
    for column in columns:
        if column.checkbox and column.labels and not vocabulary.find_declared(column.header):
            fields[column.side][column.checkbox.field] = None
    for names in fields.values():
        for name in names if len(names) > 1 else ():
            if vocabulary.parse_header(name).role != "labels":
                raise OtoflowError(
                    f'{location}: several checkbox fields offer findings; give "{name}" a line '
                    f'"{name}: labels" or "{name}: ignore" in a mapping file (--mapping)'
                )


def _check_repeated_columns(columns: Sequence[Column], location: str) -> None:
    """Raise if two columns answer one question, unless the mapping merges differently named ones."""
    first_columns: dict[tuple[Ear | None, str | None, str], Column] = {}
    for column in columns:
        name = normalize_name(re.sub(r"\.\d+$", "", column.header))  # pandas renames a repeat to NAME.1.
        keys_by_role = {"labels": [name], "image": [name], "value": [""], FLAG: column.labels}
        for key in keys_by_role.get(column.role or "", []):
            first = first_columns.setdefault((column.side, column.role, key), column)
            is_merge = column.role == FLAG and (first.is_declared or column.is_declared)
            if first is not column and not (is_merge and first.header != column.header):
                raise OtoflowError(
                    f'{location}: columns {first.index + 1} ("{first.header}") and {column.index + 1} '
                    f'("{column.header}") repeat each other; put several raters in rows with a "rater" '
                    'column, number several findings as "label 1" and "label 2", or map a distinct header '
                    "to its label or to ignore in a mapping file (--mapping)"
                )
