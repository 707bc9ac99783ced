"""Combining a label file's rows with a source's files into labelled entries."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from otoflow.config.taxonomy import fold_name
from otoflow.data.dataset import Ear, Rating, Split
from otoflow.data.sources import RejectedFile, Source
from otoflow.errors import OtoflowError
from otoflow.labels.class_directories import SPLITS_BY_DIRECTORY_NAME, find_supplied_split
from otoflow.labels.consensus import (
    canonicalize_rater_names,
    collect_ratings,
    compute_consensus,
    create_rating,
)
from otoflow.labels.path_matching import ImageIndex, Match
from otoflow.labels.row_parser import LabelRow

NO_LABEL_REASON = "the label file gives it no label"
MISSING_IMAGE_REASON = "there is no such image"


@dataclass(frozen=True, slots=True)
class Entry:
    """One labelled file."""

    source: Source
    path: str
    present: frozenset[str]
    not_assessed: frozenset[str]
    patient: str | None = None
    ear: Ear | None = None
    site: str | None = None
    ratings: tuple[Rating, ...] = ()
    contradicted: frozenset[str] = frozenset()
    """Labels that are present in one of its rows and absent in another."""
    supplied_split: Split | None = None
    """The publisher's split. Only the audit uses it."""
    is_corrected: bool = False
    """Whether a corrections file has a row for it."""
    is_checked: bool = False
    """Whether someone has confirmed its labels, so that the audit no longer doubts them."""

    @property
    def origin(self) -> str:
        return self.site or self.source.name

    @property
    def location(self) -> str:
        return self.source.get_file_uri(self.path)


@dataclass(frozen=True)
class SourceSettings:
    rater: str | None
    """Whose labels count, or None for the consensus."""
    not_assessed: frozenset[str]


@dataclass
class EntryBatch:
    entries: list[Entry] = field(default_factory=list)
    rejected: list[RejectedFile] = field(default_factory=list)
    file_indexes: set[int] = field(default_factory=set)
    """The files that are in either list."""


def create_entries(
    rows: Sequence[LabelRow],
    index: ImageIndex,
    settings: Mapping[Source, SourceSettings],
    ids: frozenset[str],
) -> EntryBatch:
    """Return an entry or a rejection for each file that `rows` name. Raise if they are ambiguous."""
    rows_by_file, missing = _match_rows(rows, index)
    batch = EntryBatch(file_indexes=set(rows_by_file))
    batch.rejected = [
        RejectedFile(
            path=row.image, reason=f"{row.location} names it, but {MISSING_IMAGE_REASON}", patient=row.patient
        )
        for row in sorted(missing, key=lambda row: row.image)
    ]
    raters = canonicalize_rater_names(rows)
    has_several_raters = len(set(raters.values())) > 1
    sites = {site.casefold(): site for site in sorted({row.site for row in rows if row.site}, reverse=True)}
    for file_index, file_rows in sorted(rows_by_file.items()):
        source, path = index.files[file_index]
        chosen_rater, not_assessed = settings[source].rater, settings[source].not_assessed
        ratings, contradicted = collect_ratings(file_rows, raters, ids)
        if not_assessed:
            ratings = [_add_not_assessed(item, not_assessed) for item in ratings]
        selected_ratings = [
            item for item in ratings if not chosen_rater or item.rater.casefold() == chosen_rater.casefold()
        ]
        patient = _get_common_value(file_rows, "patient")
        if not selected_ratings:
            names = (name for name in raters.values() if name.casefold() == str(chosen_rater).casefold())
            reason = f"{next(names, chosen_rater)} did not rate it" if ratings else NO_LABEL_REASON
            details = {"ear": file_rows[0].ear, "site": file_rows[0].site}
            batch.rejected.append(source.create_rejection(path, reason, patient).model_copy(update=details))
            continue
        labels = compute_consensus(selected_ratings)
        site = _get_common_value(file_rows, "site")
        entry = Entry(
            source,
            path,
            frozenset(labels.present),
            frozenset(labels.not_assessed),
            patient=patient,
            ear=_get_common_value(file_rows, "ear"),
            site=site and sites[site.casefold()],
            ratings=tuple(ratings) if has_several_raters else (),
            contradicted=contradicted,
            supplied_split=SPLITS_BY_DIRECTORY_NAME.get(fold_name(file_rows[0].split or ""))
            or find_supplied_split(path),
            is_checked=any(row.is_checked for row in file_rows),
        )
        batch.entries.append(entry)
    return batch


def _match_rows(
    rows: Iterable[LabelRow], index: ImageIndex
) -> tuple[dict[int, list[LabelRow]], list[LabelRow]]:
    """Return the rows of each file, and the first row for each name that matches no file."""
    rows_by_name: dict[tuple[str, str | None], list[LabelRow]] = defaultdict(list)
    for row in rows:
        rows_by_name[row.image, row.patient].append(row)
    matches: dict[int, dict[str | None, list[Match]]] = defaultdict(lambda: defaultdict(list))
    for (name, patient), (row, *_) in rows_by_name.items():
        if match := index.find_match(name, row.location, patient, row.upload_name):
            matches[match.file_index][patient].append(match)

    rows_by_file: dict[int, list[LabelRow]] = defaultdict(list)
    for file_index, matches_by_patient in matches.items():
        selected = [
            (match, patient)
            for patient, patient_matches in matches_by_patient.items()
            for match in index.select_matches(patient_matches)
        ]
        # One patient's row never overrules another's: their competing names are an error.
        best = index.select_matches([match for match, _ in selected])
        for match, patient in selected:
            if match not in best:
                raise index.create_conflict_error(match, best[0])
            rows_by_file[file_index] += rows_by_name.pop((match.name, patient))
    return rows_by_file, [name_rows[0] for name_rows in rows_by_name.values()]


def _add_not_assessed(original: Rating, labels: frozenset[str]) -> Rating:
    not_assessed = labels.union(original.not_assessed).difference(original.present)
    return create_rating(original.rater, original.present, not_assessed)


def _get_common_value(rows: Sequence[LabelRow], column: str) -> Any:
    """Return the value that the rows about one image have in `column`, if any. Raise if they differ."""
    filled = [(getattr(row, column), row) for row in rows if getattr(row, column)]
    if not filled:
        return None
    first_value, first_row = filled[0]
    for value, row in filled[1:]:
        if value.casefold() != first_value.casefold():
            raise OtoflowError(
                f'{row.location}: "{row.image}" has another {column} than in {first_row.location}; correct '
                "one"
            )
    return first_value
