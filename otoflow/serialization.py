"""Base classes for typed settings and versioned JSON documents, and strict YAML loading."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, ClassVar, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError
from yaml.composer import Composer

from otoflow.errors import OtoflowError, format_validation_error


def compute_sha256(data: bytes) -> str:
    """Return the SHA-256 of `data` in hexadecimal, which is its content address."""
    return hashlib.sha256(data).hexdigest()


def read_text(path: Path) -> str:
    """Return the contents of a user's UTF-8 file, without any byte order mark."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise OtoflowError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise OtoflowError(f"{path}: {error.strerror}") from None


def check_version(name: str, document_version: int, supported_version: int, origin: str) -> None:
    """Raise OtoflowError if the document at `origin` is newer than `supported_version`."""
    if document_version > supported_version:
        raise OtoflowError(
            f"{origin} is {name} format version {document_version}, and this release reads up to "
            f"version {supported_version}; upgrade otoflow to open it"
        )


class _UniqueKeyComposer(Composer):
    """Rejects a key that is repeated within one mapping, and tags every key but `<<` as a string."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        line_numbers: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            line_number = key.start_mark.line + 1
            if key.value in line_numbers:
                raise yaml.YAMLError(
                    f'the key "{key.value:.100}" is repeated, on lines {line_numbers[key.value]} and '
                    f"{line_number}; keep one"
                )
            line_numbers[key.value] = line_number
            if key.value != "<<":
                key.tag = "tag:yaml.org,2002:str"
        return node


class _TextLoader(yaml.BaseLoader, _UniqueKeyComposer):
    """Loads every scalar as a string."""


class _StrictLoader(yaml.SafeLoader, _UniqueKeyComposer):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Raise a YAML error for a value such as the date 2027-13-45, where PyYAML raises a built-in one."""
        try:
            if isinstance(node.value, str) and re.search("[\0\ud800-\udfff]", node.value):
                raise ValueError("an escape stands for no character")
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError) as error:
            raise yaml.MarkedYAMLError(
                None, None, f"cannot read the value ({error})", node.start_mark
            ) from None


def load_yaml(text: str | bytes, origin: str, *, scalars_as_text: bool = False) -> Any:
    """Parse one YAML document. A repeated key is an error, and every error names `origin`.

    Keys are always strings, so `no`, `01` and `1` stay distinct. With `scalars_as_text`, so are values.
    """
    try:
        return yaml.load(text, _TextLoader if scalars_as_text else _StrictLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise OtoflowError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None


class ImmutableModel(BaseModel):
    """An immutable pydantic model that is validated on construction and rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def from_values(cls, values: Any, origin: str) -> Self:
        """Return an instance with `values`. An error names `origin` and each invalid setting."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise OtoflowError(f"{origin}: {format_validation_error(error)}") from None

    @classmethod
    def from_yaml(cls, text: str | bytes, origin: str) -> Self:
        values = load_yaml(text, origin)
        return cls.from_values({} if values is None else values, origin)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, default_flow_style=None)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with the fields in `changes` replaced."""
        return type(self)(**{**dict(self), **changes})

    def compute_fingerprint(self) -> str:
        """Return a 16-character hash of the field values."""
        return compute_sha256(self.model_dump_json().encode())[:16]


class VersionedDocument(ImmutableModel):
    """A persistent JSON document, written with its format's name and version."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    def to_json(self) -> bytes:
        header = {"format": self.FORMAT, "format_version": self.VERSION}
        return json.dumps(header | self.model_dump(mode="json")).encode()

    @classmethod
    def from_file(cls, path: Path) -> Self:
        return cls.from_json(path.read_bytes(), str(path))

    @classmethod
    def from_json(cls, data: bytes, origin: str) -> Self:
        try:
            values = json.loads(data)
            name, version = values.pop("format"), int(values.pop("format_version"))
        except ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError:
            raise OtoflowError(f"{origin} is damaged: it is not an {cls.FORMAT} document") from None
        if name != cls.FORMAT:
            raise OtoflowError(f"{origin} holds {name}, not {cls.FORMAT}")
        check_version(name, version, cls.VERSION, origin)
        return cls.from_values(values, origin)
