import importlib
import json
import re
from pathlib import Path

import pytest

from otoflow.errors import OtoflowError
from otoflow.serialization import VersionedDocument

ROOT = Path(__file__).parents[2]
FORMAT_ASSIGNMENT = re.compile(r"(?m)^ +FORMAT\b[^=\n]*=")
"""Matches the class attribute that every document class defines."""


@pytest.fixture(scope="session")
def document_classes():
    """Every class of stored document, by the name of its format."""
    for package in (ROOT / "otoflow", ROOT / "serving/otoflow_serving"):
        for path in package.rglob("*.py"):
            if FORMAT_ASSIGNMENT.search(path.read_text()):
                importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
    return {
        cls.FORMAT: cls for cls in VersionedDocument.__subclasses__() if cls.__module__.startswith("otoflow")
    }


def find_lost_paths(old, new, path=""):
    """Return the paths in `old` whose values `new` lacks. `new` may have more keys, and sets in any order."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [lost for key in old for lost in find_lost_paths(old[key], new.get(key, ...), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        if path.endswith(("images", "patients")):
            old, new = sorted(old, key=str), sorted(new, key=str)
        return [lost for pair in zip(old, new, strict=True) for lost in find_lost_paths(*pair, path)]
    return [] if old == new else [path]


@pytest.fixture(scope="session")
def check_document(document_classes):
    """`check_document(data)` asserts that the JSON opens with every value, and a newer version is refused."""

    def assert_document_opens(data):
        written = json.loads(data)
        cls = document_classes[written["format"]]
        reopened = json.loads(cls.from_json(data, cls.FORMAT).to_json())
        assert find_lost_paths(written, reopened | {"format_version": written["format_version"]}) == []
        newer = written | {"format_version": cls.VERSION + 1, "a new field": 1}
        with pytest.raises(OtoflowError, match=f"{cls.FORMAT} format version {cls.VERSION + 1}.*upgrade"):
            cls.from_json(json.dumps(newer).encode(), cls.FORMAT)

    return assert_document_opens
