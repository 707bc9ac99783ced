"""Descriptions of parsed label files and class directories, for their LabelReport."""

from collections import Counter
from collections.abc import Iterable, Mapping

from otoflow.labels.file_readers import Sheet
from otoflow.labels.headers import FLAG, FORM_STATUS, UNLABELLED, Column
from otoflow.labels.name_resolver import IGNORE, FindingList, Vocabulary
from otoflow.labels.report import LabelReport
from otoflow.labels.table_parser import LabelTable

_ROLE_DESCRIPTIONS = {
    None: "not used",
    IGNORE: "ignored",
    "labels": "list of findings",
    "patient": "patient id, stored only as a pseudonym",
    "site": "site name, stored as text in data sets and models",
    "value": "whether the row's finding is present",
    "checked": "whether the audit accepts the row's labels",
    FORM_STATUS: "REDCap form status",
    UNLABELLED: "whether the image has no labels",
}


def create_file_report(sheet: Sheet, table: LabelTable, vocabulary: Vocabulary) -> LabelReport:
    symbol_counts: Counter[tuple[str, str]] = Counter()
    for symbol, count in table.usage.count_symbols().items():
        symbol_counts[_quote_text(symbol.text) if symbol.text else "(empty)", symbol.mark] += count
    list_columns = [column for column in table.columns if column.role == "labels"]
    cells = {line.cells[column.index] for column in list_columns for line in sheet.lines}
    names = {name for cell in cells for name in vocabulary.split_names(cell)}
    return LabelReport(
        sheet.name,
        sheet.format,
        [(_quote_text(column.header), _describe_column(column)) for column in table.columns],
        [(text, f"{mark} ({count:,})") for (text, mark), count in sorted(symbol_counts.items())],
        [
            (_quote_text(name), _describe_labels(labels, "?" in name and not vocabulary.find_declared(name)))
            for name in sorted(names)
            if (labels := vocabulary.find_labels(name)) is not None
        ],
    )


def create_directory_report(source: str, classes: Mapping[str, FindingList]) -> LabelReport:
    names = [
        (_quote_text(name), _describe_labels(sorted(listed.present or listed.queried), not listed.present))
        for name, listed in sorted(classes.items())
    ]
    return LabelReport(source, "class directories", [], [], names)


def _describe_column(column: Column) -> str:
    if column.role == FLAG:
        description = f"0/1 for {' + '.join(column.labels) or 'no finding'}"
    else:
        description = _ROLE_DESCRIPTIONS.get(column.role) or str(column.role)
    if column.side and column.role:
        description += f", {column.side} ear"
    return f"{description}, rater {column.rater}" if column.rater else description


def _describe_labels(labels: Iterable[str], is_queried: bool) -> str:
    return (" + ".join(labels) or "ignored") + (", not assessed" if is_queried else "")


def _quote_text(text: str) -> str:
    return f'"{text:.100}"'
