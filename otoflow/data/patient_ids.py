"""Normalisation of patient ids, shared by the label readers, the DICOM reader and erasure."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import combinations, pairwise

_PLACEHOLDER = re.compile(
    r"|n[ad]|nan|null|nil|none|undefined|tb[acd]|todo|pending|missing|blank|empty|x{2,}|unk|unknown"
    r"|no(id|ne|data|mrn)|not(known|given|available|applicable|assigned|recorded|provided)|unassigned"
    r"|anon|anonymous|anonymi[sz]ed|deidentified|redacted|removed|tobe(determined|confirmed|assigned)"
    r"|desconocido|inconnu|unbekannt|bilinmiyor"
)
_SPREADSHEET_ERROR = re.compile(r"#[a-z/0]+[!?]")
_SPREADSHEET_TEXT = re.compile(r"""="(.*)"|'(\d.*)""")
_FLOAT = re.compile(r"(\d+)[.,]00?")
_THOUSANDS = re.compile(r"\d{1,3}(([, ]\d{3})+|(\.\d{3}){2,})(-[\dk])?")
_HYPHENATED_NUMBER = re.compile(r"(?=(-?\d){9})\d{3,}(-\d{3,})+|\d{3}-\d{2}-\d{4}|\d{7,}-[\dk]")
"""Layouts of long national ids. Elsewhere a hyphen is significant: 1-12 and 11-2 are two patients."""
_MIN_GROUPED_DIGITS = 6
"""In an id with fewer digits, a space between two of them is significant: 1 12 and 11 2 are two patients."""
_MAX_SEPARATORS = 3
_MAX_LEADING_ZEROS = 2
_MAX_GROUPED_LENGTH = 16


class PatientId(str):
    """A normalised id. It compares and hashes as its normalised text."""

    spelling: str
    """The id as its file spelled it, which is what release 0.2.0 hashed."""


def normalize_patient_id(text: str) -> PatientId | None:
    """Return the canonical form of `text`, or None if it is a placeholder such as `tbd`, `n/a` or `?`.

    Letter case, invisible characters, the script of digits and a spreadsheet's number formatting (`1001.0`,
    `1,001`, leading zeros) are insignificant. So is whitespace, except between the digits of a short id. The
    function is idempotent.
    """
    if isinstance(text, PatientId):
        return text
    characters = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    canonical = unicodedata.normalize("NFKC", _remove_spaces("".join(map(_normalize_character, characters))))
    while match := _SPREADSHEET_TEXT.fullmatch(canonical):
        canonical = match[1] or match[2] or ""
    alphanumeric = "".join(filter(str.isalnum, canonical))
    if _PLACEHOLDER.fullmatch(alphanumeric) or _SPREADSHEET_ERROR.fullmatch(canonical):
        return None
    patient_id = PatientId(_normalize_number(canonical))
    patient_id.spelling = text
    return patient_id


def list_spellings(text: str) -> list[str]:
    """Return the spellings under which a store may have hashed this id, the canonical form last.

    Release 0.2.0 hashed ids with their separators, and a hash cannot be inverted. The candidates are
    therefore the original spelling and the usual ways to group the canonical form.
    """
    patient_id = normalize_patient_id(text)
    if patient_id is None:
        return [text]
    candidates = {patient_id.spelling.strip(), *_generate_groupings(patient_id)}
    return [*sorted(candidates - {patient_id}), str(patient_id)]


def _normalize_character(character: str) -> str:
    category = unicodedata.category(character)
    if character.isspace():
        return " "
    if category in ("Cc", "Cf"):
        return ""
    if category == "Pd" or character == "\N{MINUS SIGN}":
        return "-"
    return str(unicodedata.decimal(character)) if category == "Nd" else character


def _remove_spaces(text: str) -> str:
    if sum(map(str.isdecimal, text)) >= _MIN_GROUPED_DIGITS:
        return text.replace(" ", "")
    return re.sub(r"(?<=\d)( ) *(?=\d)| +", r"\1", text)


def _normalize_number(text: str) -> str:
    if match := _FLOAT.fullmatch(text):
        text = match[1]
    if _THOUSANDS.fullmatch(text):
        text = re.sub("[., ]", "", text)
    if _HYPHENATED_NUMBER.fullmatch(text):
        text = text.replace("-", "")
    return (text.lstrip("0") or "0") if text.isdecimal() else text


def _generate_groupings(canonical: str) -> Iterator[str]:
    """Yield spellings with separators or a float suffix that normalise to `canonical`."""
    if not canonical.isdecimal():
        boundaries = [match.start() for match in re.finditer(r"(?<=\d)(?=\D)|(?<=\D)(?=\d)", canonical)]
        yield from (" ".join(groups) for groups in _split_at_subsets(canonical, boundaries[:8]))
        return
    yield from (canonical + suffix for suffix in (".0", ".00", ",0"))
    if len(canonical) > _MAX_GROUPED_LENGTH:
        return
    yield f"{int(canonical):,}"
    yield f"{int(canonical):,}".replace(",", " ")
    for zero_count in range(_MAX_LEADING_ZEROS + 1):
        digits = "0" * zero_count + canonical
        if len(digits) < _MIN_GROUPED_DIGITS:
            continue
        for groups in _split_at_subsets(digits, list(range(1, len(digits)))):
            if all(len(group) > 1 for group in groups[1:-1]):
                yield " ".join(groups)
                hyphenated = "-".join(groups)
                if _HYPHENATED_NUMBER.fullmatch(hyphenated):
                    yield hyphenated


def _split_at_subsets(text: str, offsets: list[int]) -> Iterator[list[str]]:
    for separator_count in range(1, _MAX_SEPARATORS + 1):
        for subset in combinations(offsets, separator_count):
            yield [text[start:end] for start, end in pairwise((0, *subset, len(text)))]
