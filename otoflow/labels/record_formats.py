"""Conversion of JSON, JSON Lines, COCO and CVAT files to a sheet with a row for each record."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain
from typing import Any
from xml.etree import ElementTree

from otoflow.errors import OtoflowError
from otoflow.labels import label_studio
from otoflow.labels.file_readers import MAX_CELLS, Sheet, SheetLine
from otoflow.labels.name_resolver import IGNORE, Vocabulary, parse_ear

Record = tuple[str, Mapping[str, str] | OtoflowError]
"""The location of a record, and its cells by header or the reason why it is malformed."""
Annotation = tuple[str, Mapping[str, Any]]
"""The label and attributes of a tag or shape."""

_MALFORMED = (AttributeError, TypeError, LookupError, ValueError, RecursionError)
_GEOMETRY_ATTRIBUTES = {"occluded", "rotation", "truncated", "difficult", "keyframe", "track_id", "iscrowd"}


def read_json(text: str, name: str, vocabulary: Vocabulary) -> Sheet:
    """Read COCO, a Label Studio export, a list of records, or one record a line."""
    text_lines = text.split("\n")
    try:
        document = parse_json(text)
    except ValueError as error:
        is_json_lines = name.lower().endswith((".jsonl", ".ndjson")) or "Extra data" in str(error)
        if not is_json_lines:
            raise OtoflowError(f"{name} is not valid JSON: {error}") from None
    else:
        if isinstance(document, list):
            records = (
                record
                for number, item in enumerate(document, 1)
                for record in _convert_item(item, f"{name} entry {number}", vocabulary)
            )
            return _create_sheet(name, "JSON", records)
        if isinstance(document, dict) and {"images", "annotations", "categories"} <= document.keys():
            return _create_sheet(name, "COCO", _convert_coco(document, name, vocabulary))
        if not (isinstance(document, dict) and any(isinstance(value, str) for value in document.values())):
            raise OtoflowError(f"{name} is not a Label Studio export, a list of records or a COCO file")
        text_lines = [text]
    return _create_sheet(name, "JSON Lines", _convert_lines(text_lines, name, vocabulary))


def parse_json(text: str) -> Any:
    """Parse `text`, raising ValueError also for a repeated key or excessive nesting."""

    def create_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        if len(values) < len(pairs):
            repeated_key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            raise ValueError(f"the key {repeated_key!r} is repeated")
        return values

    try:
        return json.loads(text, object_pairs_hook=create_object)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _convert_lines(text_lines: Iterable[str], name: str, vocabulary: Vocabulary) -> Iterator[Record]:
    for number, line in enumerate(text_lines, 1):
        location = f"{name} line {number}"
        try:
            if line.strip():
                yield from _convert_item(parse_json(line), location, vocabulary)
        except ValueError as error:
            yield location, OtoflowError(f"{location} is not valid JSON: {error}")


def _convert_item(item: Any, location: str, vocabulary: Vocabulary) -> list[Record]:
    try:
        records = label_studio.convert_task(item, vocabulary) if "data" in item else [item]
        return [(location, dict(_flatten_record(record, vocabulary))) for record in records]
    except _MALFORMED:
        return [
            (
                location,
                OtoflowError(f"{location} is not a Label Studio task or a flat record; export it again"),
            )
        ]


def _flatten_record(record: Mapping[str, Any], vocabulary: Vocabulary) -> Iterator[tuple[str, str]]:
    """Yield cells. A list has one name a line, and `{"Earwax": true}` becomes a column of its own."""
    for key, value in record.items():
        role = vocabulary.parse_header(key).role
        if isinstance(value, dict) and not label_studio.list_choices(value) and role != IGNORE:
            nested = {name: item for name, item in value.items() if not isinstance(item, dict | list)}
            if role in ("labels", "image") or any(map(vocabulary.find_labels, nested)):
                yield from _flatten_record(nested, vocabulary)
            else:
                for name, item in _flatten_record(nested, vocabulary):
                    is_patient_id = role == "patient" and name.casefold() == "id"
                    if is_patient_id or vocabulary.parse_header(name).role == "patient":
                        yield f"{key} {name}" if is_patient_id else name, item
        elif value == [] and role == "labels":
            yield key, "[]"
        else:
            if role == "labels" and isinstance(value, list):
                value = list(map(_unwrap_label_object, value))
            names = label_studio.list_choices(value)
            is_multi_hot = set(names) <= {"0", "1"} and len(set(names)) < len(names)
            if role == "labels" and is_multi_hot:
                yield key, f"multi-hot vector {' '.join(names)}"  # Reported as unknown: these are not codes.
            else:
                yield key, "\n".join(names)


def _unwrap_label_object(item: Any) -> Any:
    """Return the name in `{"name": "Earwax"}`. Any other object becomes text, and so an unknown label."""
    if not isinstance(item, dict) or label_studio.list_choices(item):
        return item
    keys = list(item.keys() - {"id"})
    return item[keys[0]] if keys in (["name"], ["label"]) else " ".join(map(str, chain(*item.items())))


def _convert_coco(document: Mapping[str, Any], name: str, vocabulary: Vocabulary) -> list[Record]:
    try:
        categories = {str(category["id"]): str(category["name"]) for category in document["categories"]}
        image_ids = Counter(str(image["id"]) for image in document["images"])
        if len(categories) < len(document["categories"]) or len(image_ids) < len(document["images"]):
            raise ValueError("an id is repeated")
        annotations: dict[str, list[Annotation]] = defaultdict(list)
        for annotation in document["annotations"]:
            if float(annotation.get("score", 1)) < 0.5:
                raise OtoflowError(
                    f"{name}: an annotation of image {annotation['image_id']} has a score below 0.5, so its "
                    "finding may be absent; remove such annotations, or their scores to keep them all"
                )
            category_id = str(annotation["category_id"])
            label = categories.get(category_id, f"undefined category {category_id}")
            annotations[str(annotation["image_id"])].append((label, dict(annotation.get("attributes") or {})))
        records: list[Record] = []
        for image in document["images"]:
            metadata = {
                key: value
                for key, value in image.items()
                if key not in ("id", "file_name") and not key.endswith("url") and isinstance(value, str | int)
                if key not in ("license", "date_captured")
            }
            record = metadata | {"image": image["file_name"]}
            record |= _merge_annotations(annotations[str(image["id"])], vocabulary)
            records.append((f"{name} image {image['id']}", dict(_flatten_record(record, vocabulary))))
    except _MALFORMED as error:
        raise OtoflowError(f"{name} is not a valid COCO file ({error!r:.100}); export it again") from None
    return records


def read_cvat(text: str, name: str, vocabulary: Vocabulary) -> Sheet:
    """Read the tags and shapes of "CVAT for images 1.1"."""
    if "<!DOCTYPE" in text:
        raise OtoflowError(f"{name} has a DOCTYPE, which a CVAT export does not; export it again")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise OtoflowError(f"{name} is not valid XML: {error}") from None
    if root.tag != "annotations" or root.find("image") is None:
        raise OtoflowError(f'{name} has no <image> in <annotations>; export it as "CVAT for images 1.1"')
    records: list[Record] = []
    for image in root.iterfind("image"):
        annotations = [
            (shape.attrib["label"], {item.get("name", ""): item.text for item in shape.iterfind("attribute")})
            for shape in image.iterfind("*[@label]")
        ]
        record = {"image": image.get("name")}
        if subset := image.get("subset"):
            record["split"] = subset
        record |= _merge_annotations(annotations, vocabulary)
        records.append((f"{name} image {image.get('id', '')}", dict(_flatten_record(record, vocabulary))))
    return _create_sheet(name, "CVAT", records)


def _merge_annotations(annotations: Iterable[Annotation], vocabulary: Vocabulary) -> dict[str, str]:
    """Return the cells for one image. Attributes become columns, and `present` applies to its own label."""
    cells: dict[str, dict[str, None]] = defaultdict(dict, labels={})
    for label, attributes in annotations:
        is_listed = vocabulary.parse_header(label).role in (None, IGNORE)
        for key, value in attributes.items():
            meaning = vocabulary.parse_header(key)
            if key in _GEOMETRY_ATTRIBUTES or value in (None, ""):
                continue
            cells[label if meaning.role == "value" else key][str(value)] = None
            is_container = meaning.labels or meaning.role == "labels"
            if meaning.role == "value" or (is_container and vocabulary.find_labels(label) is None):
                is_listed = False
        if parse_ear(label) and vocabulary.find_labels(label) is None:
            cells["ear"][label] = None
        elif is_listed:
            cells["labels"][label] = None
    return {key: "\n".join(values) for key, values in cells.items()}


def _create_sheet(name: str, file_format: str, records: Iterable[Record]) -> Sheet:
    records = list(records)
    keys = list(dict.fromkeys(key for _, cells in records if isinstance(cells, Mapping) for key in cells))
    if len(keys) * len(records) > MAX_CELLS:
        raise OtoflowError(f"{name} is over the limit of {MAX_CELLS:,} cells for a label file")

    @cache
    def find_missing_keys(record_keys: tuple[str, ...]) -> frozenset[str]:
        return frozenset(map(_clean_text, set(keys).difference(record_keys)))

    lines = []
    for location, cells in records:
        if isinstance(cells, Mapping):
            values = [_clean_text(cells.get(key, "")) for key in keys]
            lines.append(SheetLine(_clean_text(location), values, None, find_missing_keys(tuple(cells))))
        else:
            lines.append(
                SheetLine(
                    _clean_text(location), [""] * len(keys), _clean_text(str(cells)), find_missing_keys(())
                )
            )
    return Sheet(name, file_format, list(map(_clean_text, keys)), name, lines, is_records=True)


def _clean_text(text: str) -> str:
    """Strip `text`, and replace the lone surrogates and NULs that JSON escapes can produce."""
    return re.sub("[\0\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text).strip()
