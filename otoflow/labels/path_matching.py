"""Matching an image name in a label file to a file, from that name and the directory listing alone."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from otoflow.config.taxonomy import fold_case, fold_name
from otoflow.data.sources import Source
from otoflow.errors import OtoflowError
from otoflow.images.decode import SUFFIXES, VIDEO_SUFFIXES
from otoflow.labels.label_studio import TRUNCATED_UPLOAD, UPLOAD_PREFIX
from otoflow.labels.name_resolver import Vocabulary, parse_ear

SourceFile = tuple[Source, str]

_ROBOFLOW_SUFFIX = re.compile(r"_[a-z]{3,4}\.rf\.\w{20,32}$")
_PATIENT_WORDS = {"p", "pt", "pat", "patient", "subject", "sub", "mrn", "id"}
_DATE = re.compile(r"(19|20)\d\d([01]\d([0-3]\d)?)?")
_SPLIT_DIRECTORIES = {"train", "training", "val", "valid", "validation", "test", "testing"}


class Match(NamedTuple):
    name: str
    location: str
    file_index: int
    shared_length: int
    """The number of trailing path components that the name shares with the file."""
    is_consistent: bool
    """Whether no directory in the name differs from the file's directory within its source."""


class ImageIndex:
    """The image files that one label file can name. `label_directory` is that file's directory."""

    def __init__(self, files: Sequence[SourceFile], label_directory: str, vocabulary: Vocabulary) -> None:
        self.files = files
        self._label_directory = label_directory
        self._vocabulary = vocabulary
        self._components = [_split_path(f"{source.files.uri}/{path}") for source, path in files]
        self._by_ending: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for index, components in enumerate(self._components):
            for length in range(1, min(len(components), self._get_depth(index) + 2) + 1):
                self._by_ending[components[-length:]].append(index)

    def _get_depth(self, index: int) -> int:
        return self.files[index][1].count("/")

    @cached_property
    def _by_upload_key(self) -> dict[str, list[int]]:
        indexes: dict[str, list[int]] = defaultdict(list)
        for index, (_, path) in enumerate(self.files):
            stem = UPLOAD_PREFIX.sub("", normalize_image_name(path)[-1])
            # Label Studio applies Django's get_valid_filename. Roboflow writes a hyphen for other characters.
            # That drops the combining accents of a name in NFD, as macOS writes it.
            for spelling in {stem, UPLOAD_PREFIX.sub("", _get_stem(posixpath.basename(path)))}:
                same_key = indexes[fold_case(re.sub(r"[^-\w.]", "", spelling.replace(" ", "_")))]
                if index not in same_key:
                    same_key.append(index)
            indexes["roboflow:" + re.sub(r"[\W_]+", "-", stem).strip("-")].append(index)
        return indexes

    def has_name(self, name: str) -> bool:
        return _split_path(name)[-1:] in self._by_ending

    def find_match(
        self, name: str, location: str, patient: str | None = None, upload_name: str | None = None
    ) -> Match | None:
        """Return the file with which `name` shares the longest ending, or None. Raise if several tie.

        Where the directories before that ending differ, the name is from another machine and still matches,
        unless they are siblings such as `aom` and `normal`, or `P2` and `P1`.
        """
        if upload_name and upload_name != name and self.has_name(upload_name):
            components = _split_path(upload_name)
        else:
            components = _split_path(name)
        start = next(
            (index for index in range(len(components)) if components[index:] in self._by_ending), None
        )
        is_prefixed = components != _split_path(name)
        renamed = [] if is_prefixed else self._find_renamed(name, bool(upload_name), start is None)
        if renamed := self._select_for_patient(renamed, 1, patient):
            return self._create_match(
                name, location, self._select_by_suffix(name, renamed), 1, is_consistent=True
            )
        if start is None:
            return None
        length = len(components) - start
        candidates = self._select_for_patient(self._by_ending[components[start:]], length, patient)
        consistent = [index for index in candidates if start == 0 or length > self._get_depth(index) > 0]
        candidates = consistent or [
            index
            for index in candidates
            if length > self._get_depth(index)
            or not self._are_siblings(components[start - 1], self._components[index][-length - 1], patient)
        ]
        if not candidates:
            return None
        return self._create_match(
            name, location, self._narrow_candidates(name, candidates, patient), length, bool(consistent)
        )

    def _select_for_patient(self, indexes: list[int], length: int, patient: str | None) -> list[int]:
        """Drop the files in another patient's directory, unless the last `length` components name it."""
        return [
            index
            for index in indexes
            if not patient
            or self._is_in_patient_directory(index, patient)
            or not any(
                _names_other_patient(name, patient) for name in self.files[index][1].split("/")[:-length]
            )
        ]

    def _is_in_patient_directory(self, index: int, patient: str) -> bool:
        return any(_names_patient(name, patient) for name in self.files[index][1].split("/")[:-1])

    def _find_renamed(self, name: str, is_uploaded: bool, is_missing: bool) -> list[int]:
        """Return the files that an annotation tool would have renamed to `name` on upload."""
        stem = normalize_image_name(name)[-1]
        if is_uploaded:
            if stem not in self._by_upload_key and (match := TRUNCATED_UPLOAD.fullmatch(stem)):
                keys = [key for key in self._by_upload_key if key.startswith(match[1])]
                return sorted({index for key in keys for index in self._by_upload_key[key]})
            return self._by_upload_key.get(stem, [])
        if is_missing and UPLOAD_PREFIX.match(stem):
            return self._by_upload_key.get(UPLOAD_PREFIX.sub("", stem), [])
        if is_missing and _ROBOFLOW_SUFFIX.search(stem):
            key = re.sub(r"[\W_]+", "-", _ROBOFLOW_SUFFIX.sub("", stem)).strip("-")
            return self._by_upload_key.get(f"roboflow:{key}", [])
        return []

    def _are_siblings(self, named: str, actual: str, patient: str | None) -> bool:
        """Return whether two directory names are of one kind: two classes, patients, ears or splits."""
        predicates = (
            self._vocabulary.find_labels,
            parse_ear,
            _SPLIT_DIRECTORIES.__contains__,
            lambda directory: len(directory) == 1,
        )
        return (
            any(predicate(named) and predicate(actual) for predicate in predicates)
            or re.sub(r"\d+", "0", named) == re.sub(r"\d+", "0", actual)
            or (patient is not None and fold_name(named) == fold_name(patient))
        )

    def _select_by_suffix(self, name: str, indexes: list[int]) -> list[int]:
        """Return the files with the suffix of `name`, or else all but a video that has a still's stem."""
        paths = {index: self.files[index][1] for index in indexes}
        suffix = get_image_suffix(name)
        if matching := [index for index in indexes if get_image_suffix(paths[index]) == suffix]:
            return matching
        stills = [index for index in indexes if get_image_suffix(paths[index]) not in VIDEO_SUFFIXES]
        still_names = {normalize_image_name(paths[index]) for index in stills}
        return [
            index
            for index in indexes
            if index in stills or normalize_image_name(paths[index]) not in still_names
        ]

    def _narrow_candidates(self, name: str, indexes: list[int], patient: str | None) -> list[int]:
        if len(indexes) == 1:
            return indexes
        relative_name = name.replace("\\", "/").removeprefix("./")
        predicates = (
            lambda index: self._components[index] == _split_path(f"{self._label_directory}/{relative_name}"),
            lambda index: _split_path(self.files[index][1]) == _split_path(relative_name),
            lambda index: (
                _get_stem(posixpath.basename(self.files[index][1]))
                == _get_stem(posixpath.basename(relative_name))
            ),
            lambda index: (
                f"/{relative_name}".endswith(f"/{self.files[index][1]}") and "/" in self.files[index][1]
            ),
            lambda index: patient and self._is_in_patient_directory(index, patient),
        )
        indexes = self._select_by_suffix(name, indexes)
        for predicate in predicates:
            indexes = list(filter(predicate, indexes)) or indexes
        return indexes

    def _create_match(
        self, name: str, location: str, indexes: list[int], length: int, is_consistent: bool
    ) -> Match:
        if len(indexes) > 1:
            first, second = map(self.locate_file, indexes[:2])
            raise OtoflowError(
                f'{location}: "{name}" could be {first} or {second}; give its directory and extension'
            )
        return Match(name, location, indexes[0], length, is_consistent)

    def locate_file(self, index: int) -> str:
        source, path = self.files[index]
        return source.get_file_uri(path)

    def select_matches(self, matches: Sequence[Match]) -> list[Match]:
        """Return the best of one patient's matches to one file. The others name missing files."""
        if len(matches) == 1:
            return list(matches)
        path = self.files[matches[0].file_index][1]
        longest = max(match.shared_length for match in matches)
        best = [match for match in matches if match.is_consistent]
        best = best or [match for match in matches if match.shared_length == longest]
        best = [
            match for match in best if get_image_suffix(match.name) in ("", get_image_suffix(path))
        ] or best
        best = [
            match for match in best if normalize_image_name(match.name)[-1] == normalize_image_name(path)[-1]
        ] or best
        longest_match = max(best, key=lambda match: len(normalize_image_name(match.name)))
        for match in best:
            components = normalize_image_name(match.name)
            if components != normalize_image_name(longest_match.name)[-len(components) :]:
                raise self.create_conflict_error(match, longest_match)
        return best

    def create_conflict_error(self, first: Match, second: Match) -> OtoflowError:
        return OtoflowError(
            f'{first.location}: "{first.name}" and "{second.name}" could both be '
            f"{self.locate_file(first.file_index)}; correct one"
        )


@lru_cache(4096)
def _split_tokens(name: str) -> tuple[str, ...]:
    """Return the words and numbers of `name`, without letter case and leading zeros."""
    return tuple(token.lstrip("0") or "0" for token in re.findall(r"\d+|[^\W\d_]+", fold_case(name)))


def _names_patient(directory: str, patient: str) -> bool:
    """Return whether `directory` starts with the id, as `7`, `007_2024`, `P7` and `patient 7` do for 7."""
    tokens, expected = _split_tokens(directory), _split_tokens(patient)
    starts = (0, 1) if tokens and tokens[0] in _PATIENT_WORDS else (0,)
    return fold_name(directory) == fold_name(patient) or any(
        tokens[start : start + len(expected)] == expected for start in starts
    )


def _names_other_patient(directory: str, patient: str) -> bool:
    """Return whether `directory` has the form of `patient`'s id. A short number or a date can be a batch."""
    tokens, expected = _split_tokens(directory), _split_tokens(patient)
    if len(expected) == 1 and expected[0].isdecimal():
        is_long = len(tokens) == 1 and len(tokens[0]) == len(expected[0]) > 3 and tokens[0].isdecimal()
        has_prefix = len(tokens) == 2 and tokens[0] in _PATIENT_WORDS and tokens[1].isdecimal()
        return has_prefix or (is_long and not _DATE.fullmatch(tokens[0]))
    shapes = [["0" if token.isdecimal() else token for token in name] for name in (tokens, expected)]
    return shapes[0] == shapes[1] and not all(map(str.isdecimal, expected))


def normalize_image_name(name: str) -> tuple[str, ...]:
    """Return the directories and the stem of a path, normalised for letter case and separators."""
    parts = fold_case(name).replace("\\", "/").split("/")
    *directories, file_name = [part.strip() for part in parts if part not in ("", ".")] or [""]
    return (*directories, _get_stem(file_name))


def _split_path(path: str) -> tuple[str, ...]:
    *directories, stem = normalize_image_name(path)
    return (*directories, stem.lstrip("0") if stem.isdecimal() else stem)  # A spreadsheet turns 0012 into 12.


def get_image_suffix(path: str) -> str:
    suffix = posixpath.splitext(path)[1].lower()
    return suffix if suffix in SUFFIXES else ""


def _get_stem(name: str) -> str:
    return name[: len(name) - len(get_image_suffix(name))]
