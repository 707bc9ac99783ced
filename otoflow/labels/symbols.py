"""The mark that each symbol in a 0/1 column stands for, decided by the mapping and the symbol's own row."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from otoflow.config.taxonomy import fold_case
from otoflow.errors import OtoflowError
from otoflow.labels.name_resolver import EMPTY_CELLS, Mark, Vocabulary


class SymbolKind(Enum):
    """Classes of symbol, with the pattern of their case-folded text."""

    EMPTY = ""
    YES = (
        r"1([.,]0+)?(e\+0+)?|yes|y|true|t|present|positive|pos|checked|detected|confirmed|seen"
        r"|ja|oui|s[iíì]|sim|evet|var|wahr|vrai|verdadero|doğru|po[sz]iti(v[oa]?|f)|pr[eé]sente?|vorhanden"
    )
    NO = (
        r"0([.,]0+)?(e\+0+)?|no|n|false|f|absent|negative|neg|unchecked|excluded"
        r"|not[ _](present|detected|seen)|ruled[ _]out|nein|non|hayir|yok|falsch|faux|falso|yanliş|☐"
        r"|não|nee|n[eé]gati(v[oa]?|f)|a[us]sente|nicht[ _]vorhanden"
    )
    CHECK = "[✓✔✅☑√🗸🗹]"
    CROSS = "[x×☒✕✖]"
    BALLOT_X = "[✗✘❌❎]"
    PLUS = r"\+"
    MINUS = "[-–—\u2212]"
    MINUS_ONE = r"[-\u2212]1([.,]0+)?(e\+0+)?"
    UNKNOWN = r"#?n/?a|nan|null|\?|unknown|uncertain|unsure|not[ _]assessed"


class Symbol(NamedTuple):
    text: str
    kind: SymbolKind | None
    """None if a mapping declares the mark."""
    mark: Mark


SymbolRow = tuple[Symbol, ...]

_FIXED_MARKS: dict[SymbolKind, Mark] = {
    **dict.fromkeys([SymbolKind.YES, SymbolKind.CHECK, SymbolKind.PLUS], "present"),
    **dict.fromkeys([SymbolKind.NO, SymbolKind.BALLOT_X], "absent"),
    **dict.fromkeys([SymbolKind.MINUS_ONE, SymbolKind.UNKNOWN], "not assessed"),
}


@lru_cache(4096)
def classify_symbol(cell: str) -> SymbolKind | None:
    text = fold_case(cell).strip("\ufe0e\ufe0f")  # Emoji variation selectors.
    return next((kind for kind in SymbolKind if re.fullmatch(kind.value, text)), None)


def read_symbols(
    cells: Sequence[tuple[str, str, str]], vocabulary: Vocabulary, can_imply_absent: bool
) -> SymbolRow:
    """Resolve the symbols that describe one image.

    Args:
        cells: The text, column header and location of each cell.
        vocabulary: Has the declared marks, which take priority.
        can_imply_absent: Whether an empty cell is absent in a row that has a present mark and no absent one.
    """
    declared = [vocabulary.find_declared_mark(text) for text, _, _ in cells]
    kinds = [None if mark else classify_symbol(cell[0]) for cell, mark in zip(cells, declared, strict=True)]
    row_marks = dict(_FIXED_MARKS)
    if SymbolKind.CHECK in kinds:
        row_marks[SymbolKind.CROSS] = "absent"
    elif SymbolKind.YES not in kinds and SymbolKind.PLUS not in kinds and "present" not in declared:
        row_marks[SymbolKind.CROSS] = "present"
    if SymbolKind.PLUS in kinds:
        row_marks[SymbolKind.MINUS] = "absent"
    stated = {*declared, *(row_marks.get(kind) for kind in kinds if kind)}
    implies_absent = can_imply_absent and "present" in stated and "absent" not in stated
    row_marks[SymbolKind.EMPTY] = "absent" if implies_absent else "not assessed"

    symbols = []
    for (text, header, location), kind, declared_mark in zip(cells, kinds, declared, strict=True):
        mark = row_marks.get(kind) if kind else declared_mark
        if not mark:
            raise OtoflowError(
                f'{location}: "{text:.100}" under "{header}" is not 1 (present), 0 (absent) or empty; '
                f"correct it, or {describe_declaration(text)}"
            )
        symbols.append(Symbol(text, kind, mark))
    return tuple(symbols)


def describe_declaration(key: str) -> str:
    """Return the remedy for an ambiguous symbol: how to declare `key` in a mapping file."""
    return f'map "{key:.100}" to present, absent or not assessed in a mapping file (--mapping)'


class SymbolUsage:
    """The symbol rows of a file or patient. It can show that they are ambiguous, and never changes a mark."""

    def __init__(self) -> None:
        self._row_counts: Counter[SymbolRow] = Counter()
        self._first_locations: dict[SymbolRow, str] = {}

    def add_row(self, row: SymbolRow, location: str, count: int = 1) -> None:
        self._row_counts[row] += count
        self._first_locations.setdefault(row, location)

    def merge_usage(self, other: SymbolUsage) -> None:
        for row, count in other._row_counts.items():
            self.add_row(row, other._first_locations[row], count)

    def count_symbols(self) -> Counter[Symbol]:
        counts: Counter[Symbol] = Counter()
        for row, row_count in self._row_counts.items():
            for symbol in row:
                counts[symbol] += row_count
        return counts

    def _select_rows(self, kinds: set[SymbolKind], mark: Mark) -> list[SymbolRow]:
        return [
            row
            for row in self._row_counts
            if any(symbol.kind in kinds and symbol.mark == mark for symbol in row)
        ]

    def _count_rows(self, rows: Sequence[SymbolRow]) -> int:
        return sum(self._row_counts[row] for row in rows)

    def _describe_cross(self, row: SymbolRow, kind: SymbolKind) -> str:
        text = next(symbol.text for symbol in row if symbol.kind is kind)
        return f'{self._first_locations[row]}: "{text}" can mean yes or no; {describe_declaration(text)}'

    def find_ambiguity(self, is_whole_file: bool) -> str | None:
        """Return an error message if the rows mix conventions, so that a row alone is not conclusive."""
        crossed_rows = self._select_rows({SymbolKind.CROSS}, "present")
        if not self._select_rows({SymbolKind.CHECK, SymbolKind.YES, SymbolKind.PLUS}, "present"):
            # Without other patients' rows, nothing shows whether a row of only crosses means all or none.
            crossed_rows = [
                row
                for row in crossed_rows
                if not is_whole_file
                and len(row) > 1
                and all(symbol.kind is SymbolKind.CROSS for symbol in row)
            ]
        if crossed_rows:
            return self._describe_cross(crossed_rows[0], SymbolKind.CROSS)
        if not any(symbol.mark == "present" for row in self._row_counts for symbol in row):
            # A ballot X among empty cells can be the sheet's mark for a present finding.
            for row in self._select_rows({SymbolKind.BALLOT_X}, "absent"):
                if any(symbol.kind is SymbolKind.EMPTY for symbol in row):
                    return self._describe_cross(row, SymbolKind.BALLOT_X)

        implied_rows = self._select_rows({SymbolKind.EMPTY}, "absent")
        explicit_rows = self._select_rows(set(SymbolKind) - {SymbolKind.EMPTY}, "absent")
        if 0 < self._count_rows(implied_rows) <= self._count_rows(explicit_rows):
            return (
                f"{self._first_locations[implied_rows[0]]}: an empty cell can mean absent or not assessed, "
                f"since {self._first_locations[explicit_rows[0]]} states what is absent and this row does "
                f"not; {describe_declaration(EMPTY_CELLS)}"
            )
        minus_rows = self._select_rows({SymbolKind.MINUS_ONE}, "not assessed")
        if is_whole_file and minus_rows and not implied_rows and not explicit_rows:
            return (
                f"{self._first_locations[minus_rows[0]]}: -1 can mean absent in a file that has no 0; "
                f"{describe_declaration('-1')}"
            )
        return None

    def describe_stray_zeros(self) -> str | None:
        """Return a note on rows whose empty cells are not assessed, where those of other rows are absent."""
        explicit_rows = set(self._select_rows(set(SymbolKind) - {SymbolKind.EMPTY}, "absent"))
        rows = [row for row in self._select_rows({SymbolKind.EMPTY}, "not assessed") if row in explicit_rows]
        if not rows or not self._select_rows({SymbolKind.EMPTY}, "absent"):
            return None
        return (
            f"Rows whose empty cells count as not assessed because the row also has a 0: "
            f"{self._count_rows(rows)}, such as {self._first_locations[rows[0]]}. "
            "In other rows they are absent."
        )
