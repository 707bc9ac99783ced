"""Finding a source's label files and class directories, and reading them into entries."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.sources import DECLARATION_FILE, RejectedFile, Source
from otoflow.errors import OtoflowError
from otoflow.labels import file_readers, redcap
from otoflow.labels.class_directories import find_supplied_split, list_directory_names, read_class_directory
from otoflow.labels.column_roles import NoLabelColumnError, NoteCallback
from otoflow.labels.consensus import canonicalize_rater_names
from otoflow.labels.entries import NO_LABEL_REASON, Entry, SourceSettings, create_entries
from otoflow.labels.headers import Column, classify_columns
from otoflow.labels.label_file import add_empty_label_column, read_sheet
from otoflow.labels.name_resolver import FindingList, Vocabulary
from otoflow.labels.path_matching import ImageIndex, SourceFile
from otoflow.labels.patient_isolation import read_patients_separately
from otoflow.labels.report import Reporter
from otoflow.labels.report_builder import create_directory_report, create_file_report
from otoflow.labels.site_names import find_patient_like_names
from otoflow.labels.table_parser import LabelTable, find_ambiguity, list_notes, parse_table
from otoflow.storage.store import open_store

_LABEL_FILE = re.compile(
    r"labels\.(csv|tsv|xlsx|jsonl?)|_classes\.csv|_annotations\.coco\.json", re.IGNORECASE
)
_FALLBACK_LABEL_FILE = re.compile(r"metadata\.(csv|jsonl)|annotations\.xml", re.IGNORECASE)
"""Used only in a source without class directories, beside which such a file need not hold labels."""
_LABEL_FILE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".xml")


def get_declared_not_assessed(source: Source, taxonomy: Taxonomy) -> frozenset[str]:
    """Return the ids of the labels that the source's `otoflow.yaml` declares as not assessed."""
    return frozenset(
        taxonomy.resolve_label(name, source.get_file_uri(DECLARATION_FILE))
        for name in source.declaration.not_assessed
    )


class SourceLabelReader:
    def __init__(
        self,
        vocabulary: Vocabulary,
        rater: str,
        note: NoteCallback,
        report: Reporter,
        isolate_patients: bool,
        allow_unlabelled: bool,
    ) -> None:
        self._vocabulary = vocabulary
        self._rater = rater
        self._note = note
        self._report = report
        self._isolate_patients = isolate_patients
        self._allow_unlabelled = allow_unlabelled
        self.entries: list[Entry] = []
        self.rejected: list[RejectedFile] = []
        self.has_raters = False

    def read_source(self, source: Source) -> list[str]:
        """Label each image by the nearest label file above it, or else its directory. Return those files."""
        tables = self._find_label_files(source)
        images_by_table: dict[str | None, list[str]] = defaultdict(list)
        for path in source.images:
            directory = posixpath.dirname(path)
            while directory and directory not in tables:
                directory = posixpath.dirname(directory)
            images_by_table[tables.get(directory)].append(path)
        if len(tables) == 1 and None in images_by_table:
            ((directory, table),) = tables.items()
            is_label_directory = posixpath.basename(directory).lower() in ("annotations", "labels")
            if len(images_by_table) == 1 or is_label_directory:
                images_by_table[table] += images_by_table.pop(None)
        for table_path, paths in images_by_table.items():
            if table_path is None:
                self._read_directories(source, paths, is_whole_source=len(images_by_table) == 1)
                continue
            directory, name = posixpath.dirname(table_path), source.get_file_uri(table_path)
            siblings = [path for path in source.paths if posixpath.dirname(path) == directory]
            self.read_file(
                source.files.read(table_path, file_readers.MAX_BYTES + 1),
                name,
                posixpath.dirname(name),
                [(source, path) for path in paths],
                partial(_load_codebook, siblings, source.files.read),
            )
        return [table_path for table_path in images_by_table if table_path]

    def _find_label_files(self, source: Source) -> dict[str, str]:
        """Return the path of the label file in each directory that has one."""
        paths = [path for path in source.paths if _LABEL_FILE.fullmatch(posixpath.basename(path))]
        if not paths and not self._isolate_patients:
            vocabulary = self._create_vocabulary([source])
            directories = set(map(posixpath.dirname, source.images))
            names = {
                name for directory in directories for name in list_directory_names(directory, vocabulary)
            }
            if not any(map(vocabulary.contains_label, names)):
                paths = [
                    path for path in source.paths if _FALLBACK_LABEL_FILE.fullmatch(posixpath.basename(path))
                ]
        tables: dict[str, str] = {}
        for path in paths:
            directory, name = posixpath.split(path)
            if tables.setdefault(directory, path) != path:
                raise OtoflowError(
                    f"{source.get_file_uri(tables[directory])} and {name} both hold labels; "
                    "choose with --labels"
                )
        return tables

    def _create_vocabulary(self, sources: Iterable[Source]) -> Vocabulary:
        vocabulary = self._vocabulary
        for source in sources:
            vocabulary = vocabulary.add_mapping(
                source.declaration.mapping, source.get_file_uri(DECLARATION_FILE)
            )
        return vocabulary

    def _read_directories(self, source: Source, paths: Sequence[str], is_whole_source: bool) -> None:
        vocabulary = self._create_vocabulary([source])
        not_assessed = get_declared_not_assessed(source, vocabulary.taxonomy)
        labels_by_directory: dict[str, FindingList] = {}
        reasons: dict[str, str] = {}
        for directory in dict.fromkeys(map(posixpath.dirname, paths)):
            try:
                listed = read_class_directory(directory, source, vocabulary)
                if self._isolate_patients:
                    vocabulary.raise_unknown_names()
            except OtoflowError as error:
                if not self._isolate_patients:
                    raise
                reasons[directory] = " ".join(str(error).splitlines())
            else:
                if listed:
                    labels_by_directory[directory] = listed
        vocabulary.raise_unknown_names()
        if is_whole_source and not (labels_by_directory or reasons or self._allow_unlabelled):
            tables = [path for path in source.paths if path.lower().endswith(_LABEL_FILE_SUFFIXES)]
            raise OtoflowError(
                f"{source.files.uri} has no labels; put its images in one directory per finding, "
                f"or give --labels {source.get_file_uri(tables[0]) if tables else 'FILE'}"
            )
        for path in paths:
            directory = posixpath.dirname(path)
            if listed := labels_by_directory.get(directory):
                unassessed_labels = (not_assessed | listed.queried) - listed.present
                split = find_supplied_split(path)
                self.entries.append(
                    Entry(source, path, listed.present, unassessed_labels, supplied_split=split)
                )
            else:
                self.rejected.append(
                    source.create_rejection(path, reasons.get(directory, "not in a class folder"))
                )
        classes = {
            name: listed
            for directory, listed in labels_by_directory.items()
            for name in filter(vocabulary.contains_label, list_directory_names(directory, vocabulary))
        }
        if classes:
            self._report(create_directory_report(source.get_file_uri("").rstrip("/"), classes))

    def read_file(
        self,
        data: bytes,
        name: str,
        directory: str,
        files: Sequence[SourceFile],
        load_codebook: Callable[[], redcap.Codebook],
    ) -> None:
        """Label `files` from the label file `name` in `directory`, whose content is `data`."""
        sources = list(dict.fromkeys(source for source, _ in files))
        vocabulary = self._create_vocabulary(sources)
        sheet = read_sheet(data, name, vocabulary, load_codebook)
        index = ImageIndex(files, directory, vocabulary)
        if self._isolate_patients:
            table, batch = read_patients_separately(
                sheet, vocabulary, index, partial(self._create_settings, sources)
            )
            if ambiguity := find_ambiguity(table, vocabulary, is_whole_file=True):
                self._note(ambiguity)
        else:
            try:
                table = _parse_sheet(sheet, vocabulary, index)
            except NoLabelColumnError:
                if not self._allow_unlabelled:
                    raise
                sheet = add_empty_label_column(sheet)
                table = _parse_sheet(sheet, vocabulary, index)
            settings = self._create_settings(sources, table.columns)
            _check_raters(name, table, settings.values())
            _check_site_names(sheet.header_location, table)
            batch = create_entries(table.rows, index, settings, vocabulary.ids)
        self._report(create_file_report(sheet, table, vocabulary))
        for message in list_notes(sheet, table):
            self._note(message)
        self.entries += batch.entries
        self.rejected += batch.rejected
        self.rejected += [
            source.create_rejection(path, NO_LABEL_REASON)
            for file_index, (source, path) in enumerate(files)
            if file_index not in batch.file_indexes
        ]

    def _create_settings(
        self, sources: Iterable[Source], columns: Sequence[Column]
    ) -> dict[Source, SourceSettings]:
        """A chosen rater applies unless the header has named label columns and no rater column."""
        has_rater_column = any(column.role == "rater" or column.rater for column in columns)
        has_label_column = any(column.role == "labels" or column.labels for column in columns)
        has_raters = has_rater_column or not has_label_column
        self.has_raters |= has_raters
        return {
            source: SourceSettings(
                (self._rater or str(source.declaration.rater or "")) if has_raters else None,
                get_declared_not_assessed(source, self._vocabulary.taxonomy),
            )
            for source in sources
        }


def _parse_sheet(sheet: file_readers.Sheet, vocabulary: Vocabulary, index: ImageIndex) -> LabelTable:
    columns = classify_columns(sheet.header, sheet.header_location, vocabulary)
    return parse_table(sheet, columns, vocabulary, index.has_name)


def _check_raters(name: str, table: LabelTable, settings: Iterable[SourceSettings]) -> None:
    raters = sorted(set(canonicalize_rater_names(table.rows).values()))
    for chosen in filter(None, (item.rater for item in settings)):
        if chosen.casefold() not in map(str.casefold, raters):
            raise OtoflowError(f'{name} has no rater "{chosen}"; choose one of {", ".join(raters)}')


def _check_site_names(location: str, table: LabelTable) -> None:
    """Raise if the site column appears to hold patient ids, since site names are stored as text."""
    members = defaultdict(set)
    for row in table.rows:
        if row.site:
            members[row.site].add(row.patient or row.image)
    if find_patient_like_names({site: len(site_members) for site, site_members in members.items()}):
        name = next(column.header for column in table.columns if column.role == "site")
        raise OtoflowError(
            f'{location}: "{name}" appears to hold patient ids, which a site column would put into every '
            f'model; give it a line "{name}: patient" or "{name}: ignore" in a mapping file (--mapping), or '
            "name the sites in words"
        )


def load_adjacent_codebook(directory: str) -> redcap.Codebook:
    store = open_store(directory)
    if "://" in directory:
        names = [key for key in store.keys() if "/" not in key]  # noqa: SIM118
    else:
        names = [path.name for path in Path(directory).iterdir()]
    return _load_codebook(names, store.read)


def _load_codebook(paths: Iterable[str], read: Callable[[str, int], bytes]) -> redcap.Codebook:
    """Return the choices in the REDCap data dictionary among `paths`, which are beside the label file."""
    matches = sorted(path for path in paths if redcap.DICTIONARY_NAME.fullmatch(posixpath.basename(path)))
    if len(matches) > 1:
        raise OtoflowError(f"{matches[0]} and {matches[1]} are both REDCap data dictionaries; keep one")
    return redcap.read_codebook(read(matches[0], file_readers.MAX_BYTES), matches[0]) if matches else {}
