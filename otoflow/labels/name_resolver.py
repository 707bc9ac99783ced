"""Resolution of the names in a label file or directory path, through a taxonomy and the user's mapping."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Self

from otoflow.config.taxonomy import Taxonomy, fold_case, fold_name, normalize_name
from otoflow.data.dataset import Ear
from otoflow.errors import OtoflowError
from otoflow.serialization import load_yaml

Mark = Literal["present", "absent", "not assessed"]

IGNORE = "ignore"
EMPTY_CELLS = "empty cells"
"""The mapping key that declares the mark of an empty cell."""
ROLES = {
    "image": r"(original)?(image|img|photo|picture|file)s?(file)?(name|path|id|url|index)?|path|fname",
    "labels": r"(primary|secondary|tertiary|main|other|additional|first|second|third)?"
    r"(label|finding|diagnos[ie]|class|classe|tag|choice|condition|dx)s?(name|list|label)?s?\d*",
    "patient": r"(patient|subject|participant|pat)(id|no|nr|number|code|identifier)?|mrn|pid",
    "ear": r"ear|side|earside|laterality",
    "site": r"(site|centre|center)(id|name)?|(hospital|clinic)(name)?",
    "rater": r"(rater|annotator|reader|grader|labell?er|observer|expert|reviewer)(id|name)?",
    "split": r"split|subset|set",
    "value": r"value|present|presence",
    "checked": r"auditchecked",
}
"""Each role of a column, and the pattern of the folded headers that have it."""

_MARKS: dict[str, Mark] = {"present": "present", "absent": "absent", "notassessed": "not assessed"}
_SIDES: dict[str, Ear] = {
    **dict.fromkeys(["left", "l", "lt", "as", "links", "gauche", "izquierdo", "sol"], "left"),
    **dict.fromkeys(["linkes", "izquierda", "esquerdo", "esquerda", "sinistro", "sinistra"], "left"),
    **dict.fromkeys(["right", "r", "rt", "ad", "rechts", "droite", "derecho", "sağ", "sag"], "right"),
    **dict.fromkeys(["rechtes", "droit", "derecha", "direito", "direita", "destro", "destra"], "right"),
}
_NO_FINDING = {"none", "nofinding", "nofindings", "noneoftheabove"}
_UNANSWERED = {"na", "nan", "null", "notassessed", "unlabeled", "unlabelled"}
_NEGATED = re.compile(r"^\W*[-–\u2212]|[-–\u2212]\W*$")
_AFFIRMING_SYMBOLS = re.compile("[✓✔✅☑]")
_QUESTION_WORDS = re.compile(r"^(has|is)[ _]|[ _](present|seen)\??$", re.IGNORECASE)
_MAX_REPORTED_NAMES = 10


@dataclass(frozen=True)
class Meaning:
    """What a name stands for: labels, a column's role or a cell's mark."""

    labels: tuple[str, ...] = ()
    role: str | None = None
    side: Ear | None = None
    mark: Mark | None = None


@dataclass(frozen=True)
class FindingList:
    """The content of a list of findings. Every other label is absent."""

    present: frozenset[str]
    queried: frozenset[str]
    """Written with a question mark, and therefore not assessed."""


class _MappingTable:
    """One mapping. Keys that normalise to one name but differ in meaning match only their exact spelling."""

    def __init__(self, meanings: Mapping[str, Meaning]) -> None:
        self._exact = {name.strip(): meaning for name, meaning in meanings.items()}
        self._normalized: dict[str, set[Meaning]] = defaultdict(set)
        for name, meaning in meanings.items():
            self._normalized[normalize_name(name) or name].add(meaning)

    def find_meaning(self, name: str) -> Meaning | None:
        meanings = self._normalized.get(normalize_name(name), set())
        return self._exact.get(name.strip()) or (next(iter(meanings)) if len(meanings) == 1 else None)


class Vocabulary:
    """A taxonomy and the user's mappings onto it. Unknown names are collected for one error message."""

    def __init__(self, taxonomy: Taxonomy, tables: Sequence[_MappingTable] = ()) -> None:
        self.taxonomy = taxonomy
        self.ids = frozenset(taxonomy.ids)
        self.has_similar_name = lru_cache(1024)(taxonomy.has_similar_name)
        self._tables = tables
        self._unknown: dict[str, str] = {}

    @classmethod
    def from_mapping_text(cls, taxonomy: Taxonomy, text: str) -> Self:
        """Return a vocabulary with the mapping in the YAML `text`."""
        mapping = load_yaml(text, "the mapping", scalars_as_text=True) or {}
        if not isinstance(mapping, dict):
            raise OtoflowError(
                'the mapping needs one line for each name, such as "Cholestatoma: cholesteatoma"'
            )
        return cls(taxonomy).add_mapping(mapping, "the mapping")

    def add_mapping(self, mapping: Mapping, origin: str) -> Self:
        """Return a vocabulary that also has `mapping`, at a lower priority than the existing ones."""
        meanings = {
            str(name): self._parse_target(target, f'{origin}, "{name}"') for name, target in mapping.items()
        }
        return type(self)(
            self.taxonomy, [*self._tables, _MappingTable(meanings)] if meanings else self._tables
        )

    def _parse_target(self, target: object, location: str) -> Meaning:
        names = target if isinstance(target, list) else [target]
        if not all(isinstance(name, str) and name for name in names):
            raise OtoflowError(f"{location}: give a label, a list of labels, or {IGNORE}")
        if target in (IGNORE, []):
            return Meaning(role=IGNORE)
        if isinstance(target, str) and not self.taxonomy.find_finding(target):
            side, name = split_side(target)
            if fold_name(target) in _MARKS:
                return Meaning(mark=_MARKS[fold_name(target)])
            if name in ROLES:
                return Meaning(role=name, side=side)
            if finding := self.taxonomy.find_finding(name):
                return Meaning((finding.id,), side=side)
        return Meaning(tuple(self.taxonomy.resolve_label(str(name), location) for name in names))

    def find_declared(self, name: str) -> Meaning | None:
        """Return what a mapping declares for `name`. The number 1.0 also matches the key 1."""
        for table in self._tables:
            if meaning := table.find_meaning(name) or table.find_meaning(strip_float_suffix(name)):
                return meaning
        return None

    def find_declared_mark(self, symbol: str) -> Mark | None:
        meaning = self.find_declared(symbol or EMPTY_CELLS)
        return meaning.mark if meaning else None

    def find_labels(self, name: str) -> tuple[str, ...] | None:
        """Return the ids that one name stands for: () if it is ignored, and None if it is unknown."""
        for spelling in (name, _AFFIRMING_SYMBOLS.sub("", name).replace("?", "")):
            meaning = self.find_declared(spelling)
            if meaning and (meaning.labels or meaning.role == IGNORE):
                return meaning.labels
            if finding := self.taxonomy.find_finding(spelling):
                return (finding.id,)
        return None

    def parse_header(self, header: str) -> Meaning:
        """Return the role or labels of a column, and its side. Neither is set for an unknown header."""
        side, remainder = split_side(header)
        for name, name_side in ((header, None), (remainder, side)):
            declared = self.find_declared(name)
            if declared and not declared.mark:
                is_sided = declared.labels or declared.role in ("image", "labels", "value")
                return Meaning(declared.labels, declared.role, (declared.side or side) if is_sided else None)
            if labels := self.find_labels(name) or self.find_labels(_QUESTION_WORDS.sub("", name)):
                return Meaning(labels, side=name_side)
            for role, pattern in ROLES.items():
                if re.fullmatch(pattern, fold_name(name)):
                    return Meaning(role=role, side=name_side)
        return Meaning(side=side)

    def contains_label(self, cell: str) -> bool:
        """Return whether `cell` is a list with at least one label."""
        return any(map(self.find_labels, self.split_names(cell)))

    def read_list(self, cell: str, location: str) -> FindingList | None:
        """Return None if the cell has no answer. Unknown names are collected for `raise_unknown_names`."""
        present: set[str] = set()
        queried: set[str] = set()
        is_answered = cell == "[]"
        for name in self.split_names(cell):
            if (labels := self.find_labels(name)) is not None:
                is_queried = "?" in name and not self.find_declared(name)
                (queried if is_queried else present).update(labels)
                is_answered |= bool(labels)
            elif is_no_finding(name):
                is_answered = True
            elif _NEGATED.search(name) and self.taxonomy.find_finding(fold_name(name)):
                raise OtoflowError(
                    f'{location}: "{name}" may mean that it is absent; list only what is present'
                )
            elif fold_name(name) not in _UNANSWERED and normalize_name(name).strip("-?"):
                self.add_unknown_name(name, location)
        return FindingList(frozenset(present), frozenset(queried - present)) if is_answered else None

    def split_names(self, text: str, separators: Sequence[str] = (r"[\t\r\n]", "[;|]", ",")) -> list[str]:
        """Split at each separator in turn, but never within a known name such as `Wax, impacted`."""
        text = text.strip(" \xa0[]{}\"'")
        is_list_of_codes = re.fullmatch(r"[\d\s]+[,;|][\d\s,;|]+", text)
        if not is_list_of_codes and self.find_labels(text) is not None:
            return [text]
        if separators:
            pieces = re.split(separators[0], text)
            return [name for piece in pieces for name in self.split_names(piece, separators[1:])]
        words = text.split()
        if self.ids.issuperset(words):  # Only ids: "chronic effusion" is not two findings.
            return words
        names = re.split(r"[/+&]| and ", text)
        return names if all(map(self.find_labels, names)) else [text]

    def add_unknown_name(self, name: str, location: str) -> None:
        self._unknown.setdefault(name, location)

    def raise_unknown_names(self) -> None:
        """Raise if any unknown name was collected since the last call."""
        unknown, self._unknown = self._unknown, {}
        if not unknown:
            return
        lines = []
        for name, location in list(unknown.items())[:_MAX_REPORTED_NAMES]:
            title = self.taxonomy.suggest_title(name)
            hint = f'; did you mean "{title}"?' if title else ""
            if self.taxonomy.find_finding(fold_name(name)):
                hint = "; its symbols may change the meaning of the name"
            lines.append(f'{location}: unknown label "{name:.100}"{hint}')
        if len(unknown) > _MAX_REPORTED_NAMES:
            lines.append(f"and {len(unknown) - _MAX_REPORTED_NAMES} more.")
        remedy = (
            f'Correct it, give it a line "NAME: LABEL" or "NAME: {IGNORE}" in a mapping file (--mapping), '
            "or use your own labels (--taxonomy)."
        )
        raise OtoflowError("\n".join([*lines, remedy]))


def is_no_finding(name: str) -> bool:
    return normalize_name(name) in _NO_FINDING


def split_side(header: str) -> tuple[Ear | None, str]:
    """Return ("left", "findings") for `Left ear findings`, `findings_L` or `leftFindings`."""
    parts = re.split(
        r"([\s_.:()\[\]-]+|(?<=[a-z])(?=[A-Z])|(?<=^left)(?=[a-z])|(?<=^right)(?=[a-z]))", header
    )
    sides = {index: _SIDES[word] for index, part in enumerate(parts) if (word := fold_case(part)) in _SIDES}
    if len(sides) != 1:
        return None, header
    ((side_index, side),) = sides.items()
    other_parts = [
        part
        for index, part in enumerate(parts)
        if index != side_index and fold_name(part) not in ("ear", "side")
    ]
    remainder = "".join(other_parts).strip(" _.:")
    return side, remainder if _NEGATED.search(header) else remainder.strip(" -")


def parse_ear(cell: str) -> Ear | None:
    return _SIDES.get(fold_name(cell).removesuffix("ear"))


def strip_float_suffix(cell: str) -> str:
    """Return 12 for 12.0, which is how pandas writes an integer column that has a missing value."""
    return cell[:-2] if cell.endswith(".0") and cell[:-2].lstrip("-").isdecimal() else cell
