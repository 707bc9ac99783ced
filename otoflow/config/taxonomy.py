"""The findings that a model can be trained on, and their synonyms."""

import difflib
import re
import unicodedata
from functools import cached_property, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from otoflow.errors import OtoflowError
from otoflow.serialization import ImmutableModel

_INSIGNIFICANT_CHARACTERS = re.compile(
    r"""[\s_.,:;/\\|&*#@'"`‘’“”()\[\]{}\u0307\u200b-\u200f\ufe0e\ufe0f\ufeff]"""  # noqa: RUF001
)
_DASH = re.compile(r"[\u2010-\u2015\u2212]|_(?<=____)(?=\d)")
_JOINING_HYPHEN = re.compile(r"(?<=\w)(?:[\s-]*-[\s-]*(?=[^\W\d])|-(?=\d))")


def fold_case(text: str) -> str:
    """Return `text` in NFKC and without letter case, with the Turkish dotless and dotted i as `i`."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return folded.replace("\N{LATIN SMALL LETTER DOTLESS I}", "i").replace("i\N{COMBINING DOT ABOVE}", "i")


@lru_cache(4096)
def fold_name(name: str) -> str:
    """Return `name` without case, spacing or punctuation, so that `Ear-wax` and `earwax` compare equal."""
    return "".join(character for character in fold_case(name) if character.isalnum() or character == "+")


@lru_cache(4096)
def normalize_name(name: str) -> str:
    """Return `name` without case and word separators, but with any symbol that can change its meaning.

    `Ear-wax` equals `earwax`, while `-1` differs from `1`, `<50%` from `>50%` and `1.5` from `15`.
    REDCap's `field____1` is the code -1 of `field`.
    """
    text = _DASH.sub("-", fold_case(name))
    text = re.sub(r"(?<=\d)[\s_.,:;/|&-]+(?=\d)", "\N{MIDDLE DOT}", text)
    return _INSIGNIFICANT_CHARACTERS.sub("", _JOINING_HYPHEN.sub(_replace_hyphen, text))


def _replace_hyphen(match: re.Match[str]) -> str:
    return "-" if match.string.endswith("___", 0, match.start()) else ""


def _is_misspelling(name: str, known_name: str) -> bool:
    """Return whether folded `name` is one edit from `known_name`, or two if both have 12+ characters.

    Abbreviations, a changed first letter (`anormal`), other digits and `interna` for `externa`
    do not count.
    """
    length = min(len(name), len(known_name))
    if length < 5 or name[0] != known_name[0] or re.findall(r"\d", name) != re.findall(r"\d", known_name):
        return False
    max_distance = 2 if length >= 12 else 1
    if abs(len(name) - len(known_name)) > max_distance:
        return False
    operations = difflib.SequenceMatcher(None, name, known_name, autojunk=False).get_opcodes()
    edits = [max(i2 - i1, j2 - j1) for tag, i1, i2, j1, j2 in operations if tag != "equal"]
    is_transposition = any(
        name[:index] + name[index + 1] + name[index] + name[index + 2 :] == known_name
        for index in range(len(name) - 1)
    )
    return is_transposition or (set(edits) == {1} and len(edits) <= max_distance)


class StandardCode(ImmutableModel):
    """A finding's code in a standard terminology, for patients' records."""

    system: str = Field(pattern=r"^[a-z]+:[!-~]+$", max_length=200)
    """The terminology's URI in FHIR."""
    code: str = Field(pattern=r"^[^\s\\]+$", max_length=100)
    display: str | None = Field(None, pattern=r"\S", max_length=1000)
    designator: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]{1,16}$")
    """The terminology's coding scheme designator in DICOM. Without one, an SR uses the local code."""


class Finding(ImmutableModel):
    id: str = Field(pattern=r"^\w[\w.-]*$", max_length=100)
    name: str = Field("", max_length=1000)
    synonyms: tuple[Annotated[str, Field(max_length=1000)], ...] = ()
    serious: bool = False
    codes: tuple[StandardCode, ...] = Field((), exclude_if=lambda codes: not codes)

    @property
    def title(self) -> str:
        return self.name or self.id


class Taxonomy(ImmutableModel):
    labels: tuple[Finding, ...] = Field(min_length=1)

    @classmethod
    def load(cls, text: str = "") -> Self:
        """Return the taxonomy in the YAML `text`, or the built-in one if `text` is empty."""
        return cls.from_yaml(text or (files("otoflow") / "taxonomy.yaml").read_bytes(), "taxonomy")

    @classmethod
    def from_file(cls, path: Path | None) -> Self:
        """Return the taxonomy in the YAML file `path`, or the built-in one if `path` is None."""
        return cls.from_yaml(path.read_bytes(), str(path)) if path else cls.load()

    @model_validator(mode="after")
    def _check_names_are_unambiguous(self) -> Self:
        findings_by_name: dict[str, Finding] = {}
        for finding in self.labels:
            for name in (finding.id, finding.title, *finding.synonyms):
                first_finding = findings_by_name.setdefault(normalize_name(name), finding)
                if first_finding is not finding:
                    raise ValueError(f'"{name}" names both {first_finding.id} and {finding.id}')
        return self

    @cached_property
    def _by_folded_name(self) -> dict[str, Finding]:
        return {
            fold_name(name): finding
            for finding in self.labels
            for name in (finding.id, finding.title, *finding.synonyms)
        }

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(finding.id for finding in self.labels)

    @cached_property
    def _by_normalized_name(self) -> dict[str, Finding]:
        return {
            normalize_name(name): finding
            for finding in self.labels
            for name in (finding.id, finding.title, *finding.synonyms)
        }

    def find_finding(self, name: str) -> Finding | None:
        """Return the finding that has `name` as its id, title or synonym, or None."""
        return self._by_normalized_name.get(normalize_name(name))

    def __getitem__(self, label: str) -> Finding:
        return self._by_normalized_name[normalize_name(label)]

    def has_similar_name(self, name: str) -> bool:
        """Return whether `name` resembles a label's name too closely to be skipped as unrelated text."""
        return bool(difflib.get_close_matches(fold_name(name)[:200], self._by_folded_name, n=1, cutoff=0.85))

    def suggest_title(self, name: str) -> str | None:
        """Return the title of the only finding of which `name` is a misspelling, or None."""
        folded = fold_name(name)
        titles = {
            finding.title
            for known_name, finding in self._by_folded_name.items()
            if _is_misspelling(folded, known_name)
        }
        return titles.pop() if len(titles) == 1 and folded not in self._by_folded_name else None

    def resolve_label(self, name: str, location: str) -> str:
        """Return the label id for `name`, or raise an error that starts with `location`.

        A misspelling is suggested in the error, never accepted.
        """
        if finding := self.find_finding(name):
            return finding.id
        title = self.suggest_title(name)
        hint = f'did you mean "{title}"? Correct' if title else "correct"
        raise OtoflowError(
            f'{location}: unknown label "{name}"; {hint} it, or add it to a taxonomy file (--taxonomy)'
        )
