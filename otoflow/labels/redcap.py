"""REDCap's CSV exports: checkbox columns, form statuses, repeating instruments and the data dictionary."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from otoflow.config.taxonomy import fold_name
from otoflow.errors import OtoflowError

DICTIONARY_NAME = re.compile(r".*data_?dictionary.*\.csv", re.IGNORECASE)

Codebook = Mapping[str, Mapping[str, str]]
"""The text of each choice, by field name and code."""

_LABELLED_CHECKBOX = re.compile(r"(.*?)\s*\(choice=(.*)\)", re.DOTALL | re.IGNORECASE)
_RAW_CHECKBOX = re.compile(r"([A-Za-z]\w*?)___(\w+)")


class Checkbox(NamedTuple):
    field: str
    choice: str


def parse_checkbox(header: str) -> Checkbox | None:
    """Parse `Findings (choice=Earwax)` of a labelled export, or `findings___2` of a raw one."""
    if match := _LABELLED_CHECKBOX.fullmatch(header):
        return Checkbox(match[1], match[2].strip("'\" "))
    if match := _RAW_CHECKBOX.fullmatch(header):
        return Checkbox(match[1], re.sub("^_", "-", match[2]))
    return None


def is_form_status(header: str) -> bool:
    return re.fullmatch(r"complete\?(\.\d+)?|\w+_complete", header.casefold()) is not None


def is_form_filled(status: str) -> bool:
    """Return whether `status` is Unverified or Complete. A form that was never opened is Incomplete."""
    return fold_name(status.removesuffix(".0")) in ("1", "2", "unverified", "complete")


def is_raw_export(header: Sequence[str]) -> bool:
    return any(_RAW_CHECKBOX.fullmatch(name) or re.fullmatch(r"\w+_complete", name) for name in header)


def has_repeating_instruments(header: Sequence[str]) -> bool:
    """Return whether a record has several rows, of which only one has fields such as the patient id."""
    names = {fold_name(name).removeprefix("redcap") for name in header}
    return "repeatinstrument" in names or ("eventname" in names and any(map(is_form_status, header)))


def read_codebook(data: bytes, name: str) -> Codebook:
    """Read a data dictionary, whose columns 1, 4 and 6 are a field's name, type and `code, text | ...`."""
    try:
        rows = list(csv.reader(io.StringIO(data.decode("utf-8-sig"), newline="")))
    except (UnicodeDecodeError, csv.Error) as error:
        raise OtoflowError(f"{name} is not a REDCap data dictionary in UTF-8 CSV: {error}") from None
    return {
        row[0]: {
            code.strip().casefold(): text.strip()
            for code, _, text in (choice.partition(",") for choice in row[5].split("|"))
        }
        for row in rows
        if len(row) > 5 and row[3] in ("checkbox", "radio", "dropdown")
    }


def decode_header(header: str, codebook: Codebook) -> str:
    """Return the labelled form of a raw checkbox header, and any other header unchanged."""
    checkbox = parse_checkbox(header)
    if checkbox and (text := codebook.get(checkbox.field, {}).get(checkbox.choice)):
        return f"{checkbox.field} (choice={text})"
    return header
