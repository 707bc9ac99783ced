"""Parsing a whole sheet, or one patient's lines of it, with the checks that need several rows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from otoflow.errors import OtoflowError
from otoflow.labels.column_roles import NoteCallback, build_layouts, resolve_columns
from otoflow.labels.file_readers import Sheet
from otoflow.labels.headers import FLAG, Column, classify_columns
from otoflow.labels.label_file import read_sheet
from otoflow.labels.name_resolver import EMPTY_CELLS, IGNORE, Vocabulary, parse_ear
from otoflow.labels.row_parser import LabelRow, RowParser
from otoflow.labels.symbols import SymbolUsage, describe_declaration


@dataclass(frozen=True)
class LabelTable:
    rows: list[LabelRow]
    columns: list[Column]
    usage: SymbolUsage


def read_table(
    data: bytes, name: str, vocabulary: Vocabulary, note: NoteCallback = lambda _: None
) -> list[LabelRow]:
    """Return the rows of a whole label file, without reference to any image."""
    sheet = read_sheet(data, name, vocabulary)
    table = parse_table(sheet, classify_columns(sheet.header, sheet.header_location, vocabulary), vocabulary)
    for message in list_notes(sheet, table):
        note(message)
    return table.rows


def parse_table(
    sheet: Sheet,
    columns: Sequence[Column],
    vocabulary: Vocabulary,
    is_image_name: Callable[[str], bool] = lambda _: False,
    is_whole_file: bool = True,
) -> LabelTable:
    """Parse the lines of `sheet`, which are a whole file's or one patient's. Raise on any bad line."""
    for line in sheet.lines:
        if line.error:
            raise OtoflowError(line.error)
    try:
        columns = resolve_columns(sheet, columns, vocabulary, is_image_name)
        _check_unquoted_lists(sheet, columns, vocabulary)
        layouts = build_layouts(columns, sheet.header_location)
        usage = SymbolUsage()
        rows = [
            row
            for layout in layouts
            for row in RowParser(sheet, layout, layouts, vocabulary, usage).parse_rows()
        ]
    finally:
        vocabulary.raise_unknown_names()
    table = LabelTable(rows, list(columns), usage)
    if ambiguity := find_ambiguity(table, vocabulary, is_whole_file):
        raise OtoflowError(ambiguity)
    return table


def find_ambiguity(table: LabelTable, vocabulary: Vocabulary, is_whole_file: bool) -> str | None:
    """Return an error message if the rows together make a symbol or an empty cell ambiguous."""
    has_values = any(column.role == "value" for column in table.columns)
    if (
        is_whole_file
        and has_values
        and not any(row.answer.absent or row.answer.complete for row in table.rows)
    ):
        present: dict[str, frozenset[str]] = defaultdict(frozenset)
        for row in table.rows:
            present[row.image] |= row.answer.present
        if len(set(present.values())) > 1 and not vocabulary.find_declared_mark(""):
            return (
                f"{table.rows[0].location}: no row states that a finding is absent; for the findings without "
                f"a row, {describe_declaration(EMPTY_CELLS)}"
            )
    return table.usage.find_ambiguity(is_whole_file)


def list_notes(sheet: Sheet, table: LabelTable) -> Iterator[str]:
    """Yield a message for each part of the file that was skipped, or that deserves a check."""
    unused = [
        f'"{column.header}"'
        for column in table.columns
        if column.role is None and column.header and any(line.cells[column.index] for line in sheet.lines)
    ]
    if unused:
        yield (
            f"{sheet.header_location}: not used: {', '.join(unused)}. A mapping can give a column a meaning."
        )
    has_lists = any(column.role == "labels" for column in table.columns)
    for key in (column.header for column in table.columns if column.labels and not column.is_declared):
        location = (
            next((line.location for line in sheet.lines if key in line.missing_keys), "") if has_lists else ""
        )
        if location:
            yield (
                f'{location} lacks the key "{key}", so its list of findings decides. To read a missing key '
                f'as not assessed, map "{key}" to its label.'
            )
    if message := table.usage.describe_stray_zeros():
        yield message
    for column in table.columns:
        cells = {line.cells[column.index] for line in sheet.lines} if column.role == "ear" else ()
        if invalid := [cell for cell in cells if cell and not parse_ear(cell)]:
            yield f'{sheet.name}: an ear such as "{min(invalid)}" is not left or right, and was not used.'
    anonymous = [row for row in table.rows if not row.patient]
    if 0 < len(anonymous) < len(table.rows):
        yield (
            f"Rows without a patient id: {len(anonymous)} of {len(table.rows)}, such as "
            f"{anonymous[0].location}. Unless the image file has the id, as DICOM does, it stands alone and "
            "`forget` cannot find it."
        )


def _check_unquoted_lists(sheet: Sheet, columns: Sequence[Column], vocabulary: Vocabulary) -> None:
    """Raise if an unquoted list overflows into the next column, in a row that lacks its last cell."""
    for previous, column in pairwise(columns):
        if sheet.is_records or previous.role != "labels" or column.role in ("labels", FLAG, IGNORE):
            continue
        for line in sheet.lines:
            cell = line.cells[column.index]
            if not line.cells[previous.index] or cell.isdecimal():
                continue
            overflow_labels = vocabulary.find_labels(cell)
            if not overflow_labels:
                continue
            listed = vocabulary.read_list(line.cells[previous.index], line.location)
            if not (listed and listed.present.issuperset(overflow_labels)):
                raise OtoflowError(
                    f'{line.location}: "{cell}" under "{column.header}" is a label; put a list in quotes, '
                    "or have a mapping file (--mapping) ignore the column"
                )
