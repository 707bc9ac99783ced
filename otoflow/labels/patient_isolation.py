"""Reading a label file one patient at a time, so that no row can affect another patient's labels."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from otoflow.config.taxonomy import fold_name
from otoflow.data.patient_ids import normalize_patient_id
from otoflow.data.sources import RejectedFile, Source
from otoflow.errors import OtoflowError
from otoflow.labels import label_studio
from otoflow.labels.entries import EntryBatch, SourceSettings, create_entries
from otoflow.labels.file_readers import Sheet, SheetLine
from otoflow.labels.headers import (
    FALLBACK_IMAGE_HEADERS,
    FLAG,
    Column,
    classify_column,
    classify_columns,
    create_patient_or_site_error,
)
from otoflow.labels.name_resolver import IGNORE, Vocabulary
from otoflow.labels.path_matching import ImageIndex, get_image_suffix, normalize_image_name
from otoflow.labels.site_names import MIN_LONG_ID_DIGITS, count_digits
from otoflow.labels.symbols import SymbolUsage
from otoflow.labels.table_parser import LabelTable, parse_table


def read_patients_separately(
    sheet: Sheet,
    vocabulary: Vocabulary,
    index: ImageIndex,
    create_settings: Callable[[Sequence[Column]], Mapping[Source, SourceSettings]],
) -> tuple[LabelTable, EntryBatch]:
    """Parse each patient's lines as a file of their own. An error rejects that patient's files only.

    Lines without a patient id are grouped by image. The returned table is for reporting.
    """
    classifier = _ColumnClassifier(sheet, vocabulary)
    unchecked = [classify_column(number, name, vocabulary) for number, name in enumerate(sheet.header)]
    table = LabelTable([], unchecked if sheet.is_records else list(classifier.get_columns([])), SymbolUsage())
    create_settings(table.columns)  # An error in a source's declaration must raise, not reject a patient.
    batch, failures = EntryBatch(), []
    for patient, lines in _group_lines(sheet.lines, classifier):
        try:
            columns = classifier.get_columns(lines)
            patient_sheet = replace(sheet, lines=lines)
            patient_table = parse_table(
                patient_sheet, columns, vocabulary, index.has_name, is_whole_file=False
            )
            _check_site_names(patient_table)
            patient_batch = create_entries(
                patient_table.rows, index, create_settings(columns), vocabulary.ids
            )
        except OtoflowError as error:
            reason = " ".join(str(error).splitlines())
            for file_index, path in dict.fromkeys(_find_files(lines, unchecked, index, patient)):
                failures.append(RejectedFile(path=path, reason=reason, patient=patient))
                if file_index is not None:
                    batch.file_indexes.add(file_index)
            continue
        batch.entries += patient_batch.entries
        batch.rejected += patient_batch.rejected
        batch.file_indexes |= patient_batch.file_indexes
        table.rows.extend(patient_table.rows)
        table.usage.merge_usage(patient_table.usage)
        for column in patient_table.columns:
            if table.columns[column.index].role is None and column.role != IGNORE:
                table.columns[column.index] = column
    batch.rejected = failures + batch.rejected
    batch.entries.sort(key=lambda entry: entry.location)
    return table, batch


def _check_site_names(table: LabelTable) -> None:
    """Raise for a long number in an undeclared site column. One patient's rows cannot show more."""
    for column in table.columns:
        if column.role == "site" and not column.is_declared:
            for row in table.rows:
                if count_digits(row.site or "") >= MIN_LONG_ID_DIGITS:
                    raise create_patient_or_site_error(column.header, row.location)


class _ColumnClassifier:
    """Classifies the header for some lines. Records have no shared header: only their own keys count."""

    def __init__(self, sheet: Sheet, vocabulary: Vocabulary) -> None:
        self._optional_columns = [
            classify_column(index, key, vocabulary)
            for index, key in enumerate(sheet.header)
            if sheet.is_records and not vocabulary.find_declared(key)
        ]
        self._classify_columns = cache(
            partial(classify_columns, sheet.header, sheet.header_location, vocabulary)
        )

    def get_columns(self, lines: Sequence[SheetLine]) -> Sequence[Column]:
        unused = (
            column.index
            for column in self._optional_columns
            if all(
                column.header in line.missing_keys if column.role == FLAG else not line.cells[column.index]
                for line in lines
            )
        )
        return self._classify_columns(frozenset(unused))


def _group_lines(
    lines: Sequence[SheetLine], classifier: _ColumnClassifier
) -> Iterator[tuple[str | None, list[SheetLine]]]:
    groups: dict[tuple[str | None, object], list[SheetLine]] = defaultdict(list)
    for number, line in enumerate(lines):
        key: tuple[str | None, object] = None, number
        # A malformed line is a group of its own, since its shifted cells may show another patient's id.
        with suppress(OtoflowError):
            columns = [] if line.error else classifier.get_columns([line])
            cell = next((line.cells[column.index] for column in columns if column.role == "patient"), "")
            if patient := normalize_patient_id(cell):
                key = patient, None
            elif columns and (names := _list_image_cells(line, columns)):
                key = None, tuple(map(normalize_image_name, names))
        groups[key].append(line)
    return ((patient, group) for (patient, _), group in groups.items())


def _list_image_cells(line: SheetLine, columns: Sequence[Column]) -> list[str]:
    return (
        [cell for column in columns if column.role == "image" and (cell := line.cells[column.index])]
        or list(filter(get_image_suffix, line.cells))
        or [
            line.cells[column.index]
            for column in columns
            if fold_name(column.header) in FALLBACK_IMAGE_HEADERS
        ]
    )


def _find_files(
    lines: Sequence[SheetLine], columns: Sequence[Column], index: ImageIndex, patient: str | None
) -> Iterator[tuple[int | None, str]]:
    """Yield the index and location of each file that `lines` name, or None and the best description."""
    for line in lines:
        cells = _list_image_cells(line, columns)
        for cell in list(filter(get_image_suffix, cells)) or cells[:1] or [line.location]:
            name, upload_name = label_studio.parse_address(cell)
            match = None
            with suppress(OtoflowError):
                match = index.find_match(name, line.location, patient, upload_name)
            yield (match.file_index, index.locate_file(match.file_index)) if match else (None, name)
