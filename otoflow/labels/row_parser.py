"""Parsing lines into answers: a list of findings, a 0/1 column for each, or a row for each."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from otoflow.config.taxonomy import fold_name
from otoflow.data.dataset import Ear
from otoflow.data.patient_ids import normalize_patient_id
from otoflow.errors import OtoflowError
from otoflow.labels import label_studio, redcap
from otoflow.labels.column_roles import Layout
from otoflow.labels.file_readers import Sheet, SheetLine
from otoflow.labels.headers import FORM_STATUS, UNLABELLED, Column
from otoflow.labels.name_resolver import Mark, Vocabulary, parse_ear, strip_float_suffix
from otoflow.labels.path_matching import get_image_suffix
from otoflow.labels.record_formats import parse_json
from otoflow.labels.symbols import SymbolKind, SymbolRow, SymbolUsage, classify_symbol, read_symbols

_TEXT_MARKER = re.compile(r"^'(?=[=+\-@])")
"""The apostrophe that stops a spreadsheet from evaluating a cell."""
_UNCHECKED_SYMBOLS = (SymbolKind.EMPTY, SymbolKind.NO, SymbolKind.MINUS, SymbolKind.UNKNOWN)


@dataclass(frozen=True)
class LabelAnswer:
    """The labels that some cells state. If it is `complete`, labels that it does not mention are absent."""

    present: frozenset[str] = frozenset()
    absent: frozenset[str] = frozenset()
    queried: frozenset[str] = frozenset()
    complete: bool = False

    def __or__(self, other: LabelAnswer) -> LabelAnswer:
        return LabelAnswer(
            self.present | other.present,
            self.absent | other.absent,
            self.queried | other.queried,
            self.complete or other.complete,
        )


@dataclass(frozen=True, slots=True)
class LabelRow:
    location: str
    image: str
    answer: LabelAnswer
    rater: str = ""
    patient: str | None = None
    ear: Ear | None = None
    site: str | None = None
    split: str | None = None
    upload_name: str | None = None
    """The name that Label Studio gave the file on upload, which may differ from the original's."""
    is_checked: bool = False


class RowParser:
    """Parses the lines of `sheet` through one of its `layouts`, and records their symbols in `usage`."""

    def __init__(
        self,
        sheet: Sheet,
        layout: Layout,
        layouts: Sequence[Layout],
        vocabulary: Vocabulary,
        usage: SymbolUsage,
    ) -> None:
        self._sheet = sheet
        self._layout = layout
        self._vocabulary = vocabulary
        self._usage = usage
        self._other_layouts = [other for other in layouts if other is not layout]
        self._flags = [column for column in layout.flags if not column.checkbox]
        self._checkbox_fields: dict[str, list[Column]] = defaultdict(list)
        for column in layout.flags:
            if column.checkbox:
                self._checkbox_fields[column.checkbox.field].append(column)
        # Where software wrote the file, an empty cell is a question that was not answered.
        self._can_imply_absent = not (
            sheet.is_records or self._checkbox_fields or FORM_STATUS in layout.roles
        )
        self._flag_answers: dict[tuple[tuple[str, ...], frozenset[str]], tuple[LabelAnswer, SymbolRow]] = {}
        self._list_answers: dict[str, LabelAnswer] = {}

    def parse_rows(self) -> Iterator[LabelRow]:
        lines = [line for line in self._sheet.lines if self._is_relevant(line)]
        for line, value in zip(lines, self._read_values(lines), strict=True):
            is_unlabelled = classify_symbol(self._get_cell(line, UNLABELLED)) is SymbolKind.YES
            flag_answer = LabelAnswer() if is_unlabelled else self._read_flags(line)
            image = _select_image(line, self._layout.images)
            for rater, list_columns in self._layout.lists.items() or [("", [])]:
                answer = flag_answer
                for column in () if is_unlabelled else list_columns:
                    answer |= self._read_list(line, column, value)
                if image:
                    yield self._create_row(line, image, answer, rater)
                elif not self._layout.side and (answer.present or (answer.absent and self._can_imply_absent)):
                    raise OtoflowError(f"{line.location} has labels but names no image; fill in the cell")

    def _get_cell(self, line: SheetLine, role: str) -> str:
        column = self._layout.roles.get(role)
        return _TEXT_MARKER.sub("", line.cells[column.index]) if column else ""

    def _is_relevant(self, line: SheetLine) -> bool:
        """Return False for a row of totals, and for a row whose single image shows the other ear."""
        if fold_name(_select_image(line, self._layout.images)) in ("total", "totals", "sum"):
            return False
        if not self._layout.side or self._layout.images[0].side:
            return True
        if ear := parse_ear(self._get_cell(line, "ear")):
            return ear == self._layout.side
        is_filled = _has_label_cells(line, self._layout)
        if is_filled and any(_has_label_cells(line, other) for other in self._other_layouts):
            raise OtoflowError(
                f'{line.location} has findings for both ears and one image; add an "ear" column, or the '
                'columns "left image" and "right image"'
            )
        return is_filled

    def _read_values(self, lines: Sequence[SheetLine]) -> list[Mark | None]:
        """Return the mark in each line's `value` cell. The lines of one image and rater are read together."""
        marks: list[Mark | None] = [None] * len(lines)
        column = self._layout.roles.get("value")
        if not column:
            return marks
        groups = defaultdict(list)
        for index, line in enumerate(lines):
            if column.header in line.missing_keys and _has_label_cells(line, self._layout):
                raise OtoflowError(
                    f'{line.location} lacks the key "{column.header}" of other records; add it'
                )
            rater_and_patient = (self._get_cell(line, "rater"), self._get_cell(line, "patient"))
            groups[_select_image(line, self._layout.images), *rater_and_patient].append(index)
        for indexes in groups.values():
            cells = [
                (lines[index].cells[column.index], column.header, lines[index].location) for index in indexes
            ]
            symbols = read_symbols(cells, self._vocabulary, self._can_imply_absent)
            self._usage.add_row(symbols, lines[indexes[0]].location)
            for index, symbol in zip(indexes, symbols, strict=True):
                marks[index] = symbol.mark
        return marks

    def _read_list(self, line: SheetLine, column: Column, value: Mark | None) -> LabelAnswer:
        cell = line.cells[column.index]
        if cell not in self._list_answers:
            listed = self._vocabulary.read_list(_unwrap_json(cell), line.location)
            answer = (
                LabelAnswer(listed.present, queried=listed.queried, complete=True)
                if listed
                else LabelAnswer()
            )
            self._list_answers[cell] = answer
        answer = self._list_answers[cell]
        if value is None or not answer.complete:
            return answer
        is_complete = self._vocabulary.find_declared_mark("") == "absent"
        return _create_answer(answer.present, value) | LabelAnswer(
            queried=answer.queried, complete=is_complete
        )

    def _read_flags(self, line: SheetLine) -> LabelAnswer:
        key_columns = [*self._layout.flags, *self._layout.form_statuses]
        key = tuple(line.cells[column.index] for column in key_columns), line.missing_keys
        if key not in self._flag_answers:
            flags = [item for item in self._flags if item.is_declared or item.header not in line.missing_keys]
            cells = [(line.cells[column.index], column.header, line.location) for column in flags]
            symbols = read_symbols(cells, self._vocabulary, self._can_imply_absent)
            if {symbol.text.casefold() for symbol in symbols if symbol.kind} == {"unchecked"}:
                symbols = self._clear_unfilled_form(line, flags, symbols)  # REDCap checkboxes, renamed.
            answer = LabelAnswer()
            for column, symbol in zip(flags, symbols, strict=True):
                answer |= _create_answer(frozenset(column.labels), symbol.mark)
            for columns in self._checkbox_fields.values():
                field_answer, field_symbols = self._read_checkboxes(line, columns)
                answer, symbols = answer | field_answer, symbols + field_symbols
            # The mapping can merge columns into one label, which is present if any of them is.
            absent = answer.absent - answer.present - answer.queried
            self._flag_answers[key] = LabelAnswer(answer.present, absent, answer.queried), symbols
        answer, symbols = self._flag_answers[key]
        self._usage.add_row(symbols, line.location)
        return answer

    def _read_checkboxes(self, line: SheetLine, columns: Sequence[Column]) -> tuple[LabelAnswer, SymbolRow]:
        """Read one REDCap field."""
        cells = []
        for column in columns:
            text = line.cells[column.index] or "Unchecked"
            is_choice = column.checkbox and text == column.checkbox.choice
            cells.append(("Checked" if is_choice else text, column.header, line.location))
        symbols = read_symbols(cells, self._vocabulary, can_imply_absent=False)
        symbols = self._clear_unfilled_form(line, columns, symbols)
        answer = LabelAnswer()
        for column, symbol in zip(columns, symbols, strict=True):
            answer |= _create_answer(frozenset(column.labels), symbol.mark)
        return answer, symbols

    def _clear_unfilled_form(
        self, line: SheetLine, columns: Sequence[Column], symbols: SymbolRow
    ) -> SymbolRow:
        """Mark all as not assessed if the form was never filled in, for which REDCap exports Unchecked."""
        statuses = (item for item in self._layout.form_statuses if item.index > columns[0].index)
        status = next((line.cells[column.index] for column in statuses), "")
        if redcap.is_form_filled(status) or any(symbol.mark == "present" for symbol in symbols):
            return symbols
        return tuple(symbol._replace(mark="not assessed") for symbol in symbols)

    def _create_row(self, line: SheetLine, image: str, answer: LabelAnswer, rater: str) -> LabelRow:
        patient = self._get_cell(line, "patient")
        if re.fullmatch(r"(?i)\d([.,]\d+)?e\+\d+", patient):
            raise OtoflowError(
                f'{line.location}: a spreadsheet rounded the patient id to "{patient}"; save that column as '
                "text"
            )
        path, upload_name = label_studio.parse_address(image)
        return LabelRow(
            location=line.location,
            image=strip_float_suffix(path),
            answer=answer,
            rater=rater or strip_float_suffix(self._get_cell(line, "rater")),
            patient=normalize_patient_id(patient) if patient else None,
            ear=self._layout.side or parse_ear(self._get_cell(line, "ear")),
            site=strip_float_suffix(self._get_cell(line, "site")) or None,
            split=self._get_cell(line, "split") or None,
            upload_name=upload_name,
            is_checked=classify_symbol(self._get_cell(line, "checked")) not in _UNCHECKED_SYMBOLS,
        )


def _select_image(line: SheetLine, columns: Sequence[Column]) -> str:
    """Return the line's best name for its image: a declared column's, then a file name, and last an id."""

    def rank_column(column: Column) -> tuple[bool, bool, bool]:
        return column.is_declared, bool(get_image_suffix(line.cells[column.index])), not column.is_id

    column = columns[0] if len(columns) == 1 else max(columns, key=rank_column)
    return line.cells[column.index]


def _has_label_cells(line: SheetLine, layout: Layout) -> bool:
    if any(line.cells[column.index] for columns in layout.lists.values() for column in columns):
        return True
    return any(
        classify_symbol(line.cells[column.index])
        not in (SymbolKind.EMPTY, SymbolKind.NO if column.checkbox else None)
        for column in layout.flags
    )


def _unwrap_json(cell: str) -> str:
    """Return the names in a cell that holds a Label Studio result as JSON, and any other cell unchanged."""
    if cell.startswith(("{", "[{")):
        with suppress(ValueError, TypeError, LookupError):
            return "\n".join(label_studio.list_choices(parse_json(cell))) or cell
    return cell


def _create_answer(labels: frozenset[str], mark: Mark) -> LabelAnswer:
    if mark == "not assessed":
        return LabelAnswer(queried=labels)
    return LabelAnswer(present=labels) if mark == "present" else LabelAnswer(absent=labels)
