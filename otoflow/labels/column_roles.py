"""Resolution of the columns that a header leaves unknown. One that may hold labels is never skipped."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from otoflow.config.taxonomy import fold_name
from otoflow.data.dataset import Ear
from otoflow.errors import OtoflowError
from otoflow.labels import label_studio
from otoflow.labels.file_readers import Sheet
from otoflow.labels.headers import FALLBACK_IMAGE_HEADERS, FLAG, FORM_STATUS, Column
from otoflow.labels.name_resolver import IGNORE, Vocabulary, split_side
from otoflow.labels.path_matching import get_image_suffix, normalize_image_name
from otoflow.labels.symbols import SymbolKind, classify_symbol

NoteCallback = Callable[[str], None]
"""Receives a message about anything that was skipped or assumed."""

_METADATA = re.compile(
    r"(?!.*yes)(.*[\W_])?(id|index|idx|no|nr|num|number|instance|time|sex|gender|male|female|age|years|months"
    r"|visit|frame|fold|page|batch|version|width|height|notes?|remarks?|comments?)\W*"
    r"|#|unnamed: \d+|(record|annotation|study|task)id",
    re.IGNORECASE,
)
"""Headers of columns that can hold only 0, 1, F or T without describing a finding."""
_RESULT = re.compile(r"results?|answer|response|outcome|status")
"""Folded headers of columns in which a single symbol may negate the row's finding."""
_REJECTION = re.compile(r"reject(ed)?|incorrect|wrong", re.IGNORECASE)
_DESCRIPTION = re.compile(
    r"severity|size|location|quadrant|date|_at$|^[xywh]$|^[xy]_?(min|max|\d)$|box", re.IGNORECASE
)
"""Headers of columns that describe a finding or its region, and cannot negate it."""
_MAX_VALUE_WORDS = 3
_CONFIDENCE = re.compile(r"confidence|probability|likelihood|score", re.IGNORECASE)
_FRACTION_BELOW_HALF = re.compile(r"0?[.,][0-4]\d*")


class NoLabelColumnError(OtoflowError):
    """A file names images, but has no column of labels."""


@dataclass(frozen=True)
class Layout:
    """The columns that describe one image of a row. A file with left and right columns has two layouts."""

    side: Ear | None
    images: list[Column]
    lists: dict[str, list[Column]]
    """The columns that list findings, by rater; under "" if the header names none."""
    flags: list[Column]
    roles: dict[str, Column]
    form_statuses: list[Column]


def resolve_columns(
    sheet: Sheet, columns: Sequence[Column], vocabulary: Vocabulary, is_image_name: Callable[[str], bool]
) -> list[Column]:
    """Return `columns` with the image and label columns among the unknown ones identified by their cells."""
    has_lists = any(column.role == "labels" for column in columns)
    values = {
        column.index: Counter(cell for line in sheet.lines if (cell := line.cells[column.index]))
        for column in columns
        if column.role in (None, "value")
    }
    columns = list(columns)
    if not any(column.role == "image" for column in columns):
        for column in _find_image_columns(sheet, columns, values, is_image_name):
            columns[column.index] = replace(column, role="image")
    elif file_column := _find_file_name_column(sheet, columns, is_image_name):
        columns[file_column.index] = replace(file_column, role="image")
    for column in _find_list_columns(sheet, columns, values, vocabulary):
        columns[column.index] = column
        has_lists = True
    columns = [
        replace(column, role=None) if column.role == "value" and not has_lists else column
        for column in columns
    ]
    has_flags = any(column.role == FLAG for column in columns)
    for column in columns:
        if column.role is None:
            _check_unknown_column(sheet, column, values[column.index], vocabulary, has_lists, has_flags)
            if has_lists and _is_value_in_other_words(sheet, column, columns, values[column.index]):
                name = column.header
                raise OtoflowError(
                    f'{sheet.header_location}: "{name}" may state whether the finding in its row is present; '
                    f'give it a line "{name}: value" and map its words to present or absent, or give it a '
                    f'line "{name}: {IGNORE}", in a mapping file (--mapping)'
                )
    vocabulary.raise_unknown_names()
    if not has_lists and not has_flags:
        raise NoLabelColumnError(
            f'{sheet.header_location}: no column holds labels; name one "labels", give each finding a 0/1 '
            'column, or give a name a line "NAME: labels" in a mapping file (--mapping)'
        )
    return columns


def _find_image_columns(
    sheet: Sheet,
    columns: Sequence[Column],
    values: dict[int, Counter[str]],
    is_image_name: Callable[[str], bool],
) -> list[Column]:
    unknown = [column for column in columns if column.role is None]
    candidates = (
        [column for column in unknown if any(map(get_image_suffix, values[column.index]))]
        or [column for column in unknown if fold_name(column.header) in FALLBACK_IMAGE_HEADERS]
        or [column for column in unknown if _is_majority(values[column.index], is_image_name)]
    )
    if not candidates or len({column.side for column in candidates}) < len(candidates):
        names = " and ".join(f'"{column.header}"' for column in candidates)
        problem = f"{names} could each name" if names else "no column names"
        raise OtoflowError(
            f"{sheet.header_location}: {problem} the images; "
            'call one "image", or give its name a line "NAME: image" in a mapping file (--mapping)'
        )
    return candidates


def _find_file_name_column(
    sheet: Sheet, columns: Sequence[Column], is_image_name: Callable[[str], bool]
) -> Column | None:
    """Return an unknown column of file names, where the only image column is an id such as `image_id`."""
    id_column, *others = [column for column in columns if column.role == "image"]
    if others or id_column.is_declared or not id_column.is_id:
        return None
    for column in columns:
        if column.role is not None:
            continue
        pairs = [(line.cells[id_column.index], line.cells[column.index]) for line in sheet.lines]
        pairs = [
            (image_id, cell)
            for image_id, cell in pairs
            if get_image_suffix(cell) and not get_image_suffix(image_id)
        ]
        if any(cell.startswith(label_studio.ADDRESS_PREFIXES) for _, cell in pairs):
            return column
        pairs = [(image_id, cell) for image_id, cell in pairs if is_image_name(cell)]
        if any(
            is_image_name(id_cell) and normalize_image_name(id_cell)[-1] != normalize_image_name(cell)[-1]
            for id_cell, cell in pairs
        ):
            raise OtoflowError(
                f'{sheet.header_location}: "{id_column.header}" and "{column.header}" could each name the '
                'images; give one a line "NAME: image" in a mapping file (--mapping)'
            )
        if pairs:
            return column
    return None


def _find_list_columns(
    sheet: Sheet, columns: Sequence[Column], values: dict[int, Counter[str]], vocabulary: Vocabulary
) -> list[Column]:
    """Return the unknown columns that list findings, where no header names a label column."""
    has_label_header = any(column.role in ("labels", FLAG) for column in columns)

    def is_list(cell: str) -> bool:
        if classify_symbol(cell) or cell.isdecimal():  # A mapped code such as 1 also occurs in other columns.
            return False
        return vocabulary.contains_label(cell) or bool(vocabulary.taxonomy.suggest_title(cell))

    list_columns = []
    for column in columns:
        if column.role is not None:
            continue
        is_majority = _is_majority(values[column.index], is_list)
        if is_majority and not has_label_header and column.header:
            list_columns.append(column)
        elif is_majority or (not has_label_header and any(map(is_list, values[column.index]))):
            name = column.header
            raise OtoflowError(
                f'{sheet.header_location}: the column "{name}" holds labels too; give it a line '
                f'"{name}: labels" or "{name}: ignore" in a mapping file (--mapping)'
            )
    has_rater_column = any(column.role == "rater" for column in columns)
    return [
        replace(column, role="labels", rater="" if has_rater_column else _parse_rater(column.header))
        for column in list_columns
    ]


def _check_unknown_column(
    sheet: Sheet,
    column: Column,
    values: Counter[str],
    vocabulary: Vocabulary,
    has_lists: bool,
    has_flags: bool,
) -> None:
    """Raise, or collect an unknown name, if the column may state that a finding is present or absent."""
    name = column.header
    if column.checkbox:
        raise OtoflowError(
            f'{sheet.header_location}: unknown label "{name}"; give it a line "{name}: LABEL" or '
            f'"{name}: {IGNORE}" in a mapping file (--mapping), or skip its whole field with '
            f'"{column.checkbox.field}: {IGNORE}". The codes of a raw REDCap export are also read from a '
            "data dictionary in the same directory"
        )
    if has_lists and _CONFIDENCE.search(name) and any(map(_FRACTION_BELOW_HALF.fullmatch, values)):
        raise OtoflowError(
            f'{sheet.header_location}: "{name}" has values below 0.5, so the findings in those rows may be '
            f'absent; remove them, or give it a line "{name}: {IGNORE}" in a mapping file (--mapping) to '
            "keep them"
        )
    is_binary = _is_binary_column(column, values)
    is_misspelt = (has_flags or is_binary) and vocabulary.has_similar_name(split_side(name)[1])
    if is_misspelt or (is_binary and not has_lists):
        vocabulary.add_unknown_name(name, sheet.header_location)
    elif is_binary:
        raise OtoflowError(
            f'{sheet.header_location}: the 0/1 column "{name}" may state whether a finding is present; give '
            f'it a line "{name}: value" if it applies to the finding in its row, "{name}: LABEL" or '
            f'"{name}: {IGNORE}" in a mapping file (--mapping)'
        )


def _is_value_in_other_words(
    sheet: Sheet, column: Column, columns: Sequence[Column], values: Counter[str]
) -> bool:
    """Return whether a column of a few distinct words differs between the findings of one image and rater."""
    if not 2 <= len(values) <= _MAX_VALUE_WORDS or _METADATA.fullmatch(column.header):
        return False
    if _DESCRIPTION.search(column.header) or any(other.role == "value" for other in columns):
        return False
    key_indexes = [other.index for other in columns if other.role in ("image", "rater", "patient")]
    list_indexes = [other.index for other in columns if other.role == "labels"]
    findings: dict[tuple[str, ...], set[tuple[str, ...]]] = defaultdict(set)
    words: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for line in sheet.lines:
        if word := line.cells[column.index]:
            key = tuple(line.cells[index] for index in key_indexes)
            findings[key].add(tuple(line.cells[index] for index in list_indexes))
            words[key].add(word)
    return any(len(words[key]) > 1 and len(findings[key]) > 1 for key in words)


def _is_binary_column(column: Column, values: Counter[str]) -> bool:
    kinds = set(map(classify_symbol, values))
    if _RESULT.fullmatch(fold_name(column.header)):
        return bool(kinds - {None, SymbolKind.UNKNOWN}) or any(map(_REJECTION.fullmatch, values))
    is_row_index = not column.header and column.index == 0
    is_counter = SymbolKind.NO not in kinds and any(re.fullmatch(r"[2-9]|\d\d+", cell) for cell in values)
    if is_row_index or is_counter or _METADATA.fullmatch(column.header):
        return False
    answers = {
        cell: count
        for cell, count in values.items()
        if classify_symbol(cell) not in (SymbolKind.MINUS, SymbolKind.UNKNOWN)
    }
    return _is_majority(Counter(answers), lambda cell: classify_symbol(cell) is not None)


def build_layouts(columns: Sequence[Column], location: str) -> list[Layout]:
    """Return a layout for each ear that the columns name, or one layout if they name none."""
    images = [column for column in columns if column.role == "image"]
    label_columns = [column for column in columns if column.role in ("labels", FLAG)]
    image_sides = {column.side for column in images if column.side}
    label_sides = {column.side for column in label_columns if column.side}
    for column in label_columns:
        if column.side is None and (len(image_sides) > 1 or label_sides):
            raise OtoflowError(
                f'{location}: "{column.header}" does not say which ear it describes; put "left" or "right" '
                f'in its header, or give it a line "{column.header}: {IGNORE}" in a mapping file (--mapping)'
            )
    sides: Sequence[Ear | None] = sorted(image_sides | label_sides) or [None]
    layouts = []
    for side in sides:
        side_columns = [column for column in columns if column.side in (None, side)]
        lists = defaultdict(list)
        for column in side_columns:
            if column.role == "labels":
                lists[column.rater].append(column)
        side_images = [column for column in images if column.side == side or not image_sides]
        if not side_images:
            raise OtoflowError(
                f'{location}: no column names the images of the {side} ear; add "{side} image"'
            )
        layouts.append(
            Layout(
                side,
                side_images,
                dict(lists),
                flags=[column for column in side_columns if column.role == FLAG],
                roles={column.role: column for column in side_columns if column.role},
                form_statuses=[column for column in columns if column.role == FORM_STATUS],
            )
        )
    return layouts


def _is_majority(values: Counter[str], predicate: Callable[[str], bool]) -> bool:
    """Return whether over half of the cells satisfy `predicate`, among the 1,000 most frequent values."""
    frequent = values.most_common(1000)
    return 2 * sum(count for cell, count in frequent if predicate(cell)) > sum(count for _, count in frequent)


def _parse_rater(header: str) -> str:
    """Return `E1` for `labels_E1`, `E1 left` or `E1 diagnosis 2`, and "" for `Left ear`."""
    pattern = r"(?i)[\W_]*(labels?|findings?|diagnos[ie]s)([\W_]*\d+$)?[\W_]*"
    return re.sub(pattern, "", split_side(header)[1]).strip("()[] ")
