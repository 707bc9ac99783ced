"""Writing entries as a label file, in which a spreadsheet evaluates no cell."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from otoflow.config.taxonomy import Taxonomy
from otoflow.errors import OtoflowError
from otoflow.labels.entries import Entry
from otoflow.labels.path_matching import get_image_suffix
from otoflow.storage.store import write_atomically

_FORMULA_START = re.compile(r"\s*[=+\-@]")
_REFORMATTED_NUMBER = re.compile(r"(?!\d{1,11}$)\d[\d\s.,:/%+\-Ee]*")
"""Text that a spreadsheet may round or turn into a date, such as `1-12`, `12E3` or a 16-digit id."""
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f]")

type Table = list[list[str]]


def build_label_table(
    entries: Sequence[Entry],
    taxonomy: Taxonomy,
    extra_columns: Mapping[str, Sequence[str]],
    *,
    use_full_paths: bool,
) -> Table:
    """Return a header and a row for each entry, with `1`, `0` or `?` for each label that any entry assesses.

    Args:
        entries: The rows.
        taxonomy: Orders the label columns.
        extra_columns: Each further column's cells, by header.
        use_full_paths: Name images by their full address, as several sources require.
    """
    identity_columns: dict[str, Sequence[str]] = {
        "patient": [getattr(entry.patient, "spelling", entry.patient) or "" for entry in entries],
        "ear": [entry.ear or "" for entry in entries],
        "site": [entry.site or "" for entry in entries],
    }
    columns: dict[str, Sequence[str]] = {
        "image": [_protect_path(entry.location if use_full_paths else entry.path) for entry in entries],
        **{header: cells for header, cells in identity_columns.items() if any(cells)},
        **extra_columns,
    }
    for label in taxonomy.ids:
        if any(label not in entry.not_assessed for entry in entries):
            columns[label] = [
                "?" if label in entry.not_assessed else str(int(label in entry.present)) for entry in entries
            ]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def format_csv(table: Table) -> str:
    """Return `table` as CSV. An apostrophe, which the label reader ignores, marks risky cells as text."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_protect_cell, row) for row in table)
    return text.getvalue()


def check_output_path(path: Path) -> None:
    """Raise unless `path` is a new .csv or .xlsx file, so that no edited label file is lost."""
    if path.suffix.lower() not in (".csv", ".xlsx"):
        raise OtoflowError(f"{path} must end in .csv or .xlsx")
    if path.exists():
        raise OtoflowError(f"{path} exists, and may hold someone's corrections; name a new file")


def write_label_table(table: Table, path: Path) -> None:
    """Write `table` to the new .csv or .xlsx file `path`, readable by its owner only."""
    check_output_path(path)
    is_workbook = path.suffix.lower() == ".xlsx"
    data = _format_workbook(table) if is_workbook else format_csv(table).encode("utf-8-sig", "replace")
    write_atomically(path, data, private=True)


def _format_workbook(table: Table) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    worksheet = workbook.create_sheet("Labels")
    for row in table:
        cells = [WriteOnlyCell(worksheet, _CONTROL_CHARACTERS.sub(" ", text)) for text in row]
        for cell in cells:
            cell.data_type, cell.number_format = "s", "@"
        worksheet.append(cells)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def _protect_path(path: str) -> str:
    is_text = path.startswith(("/", "s3://")) or (path[0].isalnum() and bool(get_image_suffix(path)))
    return path if is_text else f"./{path}"


def _protect_cell(text: str) -> str:
    return f"'{text}" if _FORMULA_START.match(text) or _REFORMATTED_NUMBER.fullmatch(text) else text
