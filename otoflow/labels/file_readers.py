"""Parsing of CSV files and workbooks into a header and lines of cells."""

import csv
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from otoflow.config.taxonomy import fold_name
from otoflow.errors import OtoflowError
from otoflow.labels.headers import FALLBACK_IMAGE_HEADERS, FLAG, classify_column
from otoflow.labels.name_resolver import Vocabulary
from otoflow.labels.path_matching import get_image_suffix

MAX_BYTES = 256 * 2**20
"""The limit for a file, and for a workbook after decompression."""
MAX_CELLS = 50_000_000
MAX_HEADER_SEARCH_ROWS = 50
"""Empty rows do not count."""
MAX_LINES_PER_ROW = 200

_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}


class SheetLine(NamedTuple):
    location: str
    cells: list[str]
    """One cell for each column of the header."""
    error: str | None = None
    """Why the line is malformed. Its cells are then unreliable."""
    missing_keys: frozenset[str] = frozenset()
    """The headers that this record lacks and others have. It is read as if those columns did not exist."""


@dataclass(frozen=True)
class Sheet:
    name: str
    format: str
    header: list[str]
    header_location: str
    lines: Sequence[SheetLine]
    is_records: bool = False
    """Whether the header is the union of the records' keys, as for JSON and XML."""


class _RawLine(NamedTuple):
    number: int
    cells: list[str]
    error: str | None = None


class _Candidate(NamedTuple):
    rank: tuple[int, int]
    header: _RawLine
    lines: Iterable[_RawLine]


def read_delimited_text(text: str, name: str, vocabulary: Vocabulary) -> Sheet:
    """Return the sheet in `text`, split at the separator that gives the best header."""
    text_lines = io.StringIO(text, newline="").readlines()
    candidates = {}
    for separator in _SEPARATOR_NAMES:
        if candidate := _find_header(_split_rows(text_lines, separator), name, vocabulary):
            candidates[separator] = candidate
    if not candidates:
        raise _create_header_error(name)
    separator = max(candidates, key=lambda separator: candidates[separator].rank)
    return _create_sheet(candidates[separator], name, f"CSV with {_SEPARATOR_NAMES[separator]}", vocabulary)


def _split_rows(text_lines: Sequence[str], separator: str) -> Iterator[_RawLine]:
    """Yield each row. One with an unclosed quote gets an error, and does not consume the rows after it."""
    start = 0
    for number in itertools.count(1):
        if start >= len(text_lines):
            return
        line_count, error = 1, None
        try:
            reader = csv.reader([text_lines[start], ""], delimiter=separator, skipinitialspace=True)
            cells = next(reader)
            if reader.line_num > 1:
                if row := _read_multiline_row(text_lines[start : start + MAX_LINES_PER_ROW], separator):
                    cells, line_count = row
                else:
                    cells = text_lines[start].replace('"', "").split(separator)
                    error = "a quote is left open; close it"
        except csv.Error:
            cells, error = ["(unreadable)"], f"a cell is longer than {csv.field_size_limit():,} characters"
        yield _RawLine(number, cells, error)
        start += line_count


def _read_multiline_row(text_lines: Sequence[str], separator: str) -> tuple[list[str], int] | None:
    """Return the cells and line count of a row with line breaks in quotes, or None if it is malformed."""
    reader = csv.reader(text_lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return None
    inner_lines = [line for cell in cells for line in cell.splitlines()[1:] if separator in line]
    if any(get_image_suffix(part.strip()) for line in inner_lines for part in line.split(separator)):
        return None  # Two stray quotes enclose other images' rows.
    return cells, reader.line_num


def read_workbook(data: bytes, name: str, vocabulary: Vocabulary) -> Sheet:
    """Return the one worksheet of an .xlsx file that lists images. `name` is used in messages."""
    from openpyxl import load_workbook

    warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions that it skips.
    candidates = {}
    try:
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).filelist) > MAX_BYTES:
            raise OtoflowError(
                f"{name} unpacks to over the limit of {MAX_BYTES // 2**20} MiB; save it as CSV"
            )
        for worksheet in load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
            worksheet.reset_dimensions()  # The size that a sheet states is often wrong.
            lines = list(_drop_empty_lines(_read_unmerged_rows(worksheet), name))
            if candidate := _find_header(lines, name, vocabulary):
                candidates[worksheet.title] = candidate
    except OtoflowError:
        raise
    except Exception as error:  # openpyxl raises many types on damaged files.
        raise OtoflowError(f"{name} cannot be read as an .xlsx workbook ({error}); save it again") from None
    titles = [title for title, candidate in candidates.items() if candidate.rank[0] > 0] or list(candidates)
    if len(titles) > 1:
        raise OtoflowError(
            f"{name} has several sheets that list images ({', '.join(titles)}); put the labels on one, "
            'with a "rater" or "site" column if that is how they differ'
        )
    if not titles:
        raise _create_header_error(name)
    return _create_sheet(candidates[titles[0]], name, f'workbook, sheet "{titles[0]}"', vocabulary)


def _read_unmerged_rows(worksheet: Any) -> Iterator[_RawLine]:
    """Yield the rows as text. A vertically merged cell, such as a patient id, fills each of its rows."""
    from openpyxl.utils import column_index_from_string

    with worksheet._get_source() as source:  # A read-only sheet has no public access to its merged cells.
        merges = re.findall(rb'mergeCell ref="([A-Z]+)(\d+):\1(\d+)"', source.read())
    last_rows: dict[int, dict[int, int]] = {}
    for letters, top, bottom in merges:
        last_rows.setdefault(int(top), {})[column_index_from_string(letters.decode()) - 1] = int(bottom)
    active_merges: dict[int, tuple[str, int]] = {}
    for number, row in enumerate(worksheet.iter_rows(values_only=True), 1):
        cells = ["" if cell is None else str(cell) for cell in row]
        if any(cells):
            active_merges = {column: merge for column, merge in active_merges.items() if number <= merge[1]}
            cells += [""] * (max(active_merges, default=0) + 1 - len(cells))
            for column, (value, _) in active_merges.items():
                cells[column] = value
            active_merges |= {
                index: (cells[index], end)
                for index, end in last_rows.get(number, {}).items()
                if index < len(cells)
            }
        yield _RawLine(number, cells)


def _drop_empty_lines(lines: Iterable[_RawLine], name: str) -> Iterator[_RawLine]:
    cell_count = 0
    for line in lines:
        cell_count += len(line.cells) + 1
        if cell_count > MAX_CELLS:
            raise OtoflowError(f"{name} is over the limit of {MAX_CELLS:,} cells for a label file")
        if any(cells := [cell.strip() for cell in line.cells]):
            yield _RawLine(line.number, cells, line.error)


def _find_header(lines: Iterable[_RawLine], name: str, vocabulary: Vocabulary) -> _Candidate | None:
    """Return the first line with the highest header rank, among the first MAX_HEADER_SEARCH_ROWS."""
    filled = _drop_empty_lines(lines, name)
    leading_lines = list(itertools.islice(filled, MAX_HEADER_SEARCH_ROWS))
    first_image_index = next(
        (index for index, line in enumerate(leading_lines) if any(map(get_image_suffix, line.cells))), None
    )
    ranks = [_rank_header(line.cells, vocabulary, first_image_index is not None) for line in leading_lines]
    if first_image_index is not None:
        # Below a file name, only a line that names an image column can be the header.
        ranks[first_image_index:] = [rank if rank[0] else (0, 0) for rank in ranks[first_image_index:]]
    if not any(rank > (0, 0) for rank in ranks):
        return None
    index = ranks.index(max(ranks))
    return _Candidate(ranks[index], leading_lines[index], itertools.chain(leading_lines[index + 1 :], filled))


def _rank_header(cells: Sequence[str], vocabulary: Vocabulary, precedes_images: bool) -> tuple[int, int]:
    """Return (1, recognised cells) for a line that names an image column, and (0, n) for a weaker header."""
    filled_count = sum(map(bool, cells))
    if filled_count < 2:
        return 0, 0
    roles = [
        classify_column(0, cell, vocabulary).role
        or ("image" if fold_name(cell) in FALLBACK_IMAGE_HEADERS else None)
        for cell in cells
    ]
    if "image" in roles:
        return 1, sum(map(bool, roles))
    return 0, filled_count if precedes_images or "labels" in roles or FLAG in roles else 0


def _create_sheet(candidate: _Candidate, name: str, file_format: str, vocabulary: Vocabulary) -> Sheet:
    """Fit each line to the header's width. A list in the last column may continue over further cells."""
    number, header, header_error = candidate.header
    if header_error:
        raise OtoflowError(f"{name} row {number}: {header_error}")
    width = max(index for index, cell in enumerate(header, 1) if cell)
    ends_with_list = vocabulary.parse_header(header[width - 1]).role == "labels"
    lines = []
    for line_number, cells, error in candidate.lines:
        # Concatenated files repeat their header.
        if cells == header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        location = f"{name} row {line_number}"
        message = error and f"{location}: {error}"
        if any(cells[width:]) and ends_with_list:
            cells[width - 1] = ",".join(cells[width - 1 :])
        elif any(cells[width:]):
            message = (
                message or f"{location} has more cells than the header; put a list of findings in quotes"
            )
        lines.append(SheetLine(location, cells[:width] + [""] * (width - len(cells)), message))
    return Sheet(name, file_format, header[:width], f"{name} row {number}", lines)


def _create_header_error(name: str) -> OtoflowError:
    return OtoflowError(
        f'{name}: found no header with a column named "image", "file" or "path" beside the labels; add one, '
        'or give its name a line "NAME: image" in a mapping file (--mapping)'
    )
