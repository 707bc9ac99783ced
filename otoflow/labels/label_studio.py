"""Label Studio's exports: its tasks as flat records, and the file names behind its image addresses."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from otoflow.labels.name_resolver import Vocabulary
from otoflow.labels.symbols import classify_symbol

UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
"""Label Studio adds this to the name of each file that it receives or downloads."""
TRUNCATED_UPLOAD = re.compile(r"(.{50,})_[0-9a-z]{7}")
"""Django cuts an upload's path to 100 characters, of which the stem's last seven are random."""
ADDRESS_PREFIXES = ("/data/upload/", "/data/local-files")


def convert_task(task: dict[str, Any], vocabulary: Vocabulary) -> Iterator[dict[str, Any]]:
    """Yield a record for each annotation of a task in the full JSON export. Predictions are skipped."""
    metadata = {key: value for key, value in task["data"].items() if _is_metadata(key, value, vocabulary)}
    annotations = [item for item in task.get("annotations") or () if not item.get("was_cancelled")]
    for annotation in annotations or [{}]:
        answers: dict[str, list[str]] = defaultdict(list, labels=[])
        for result in annotation.get("result") or ():
            if names := list_choices(result["value"]):
                answers[_get_column(result.get("from_name", ""), names, vocabulary)] += names
        if not answers["labels"] and len(answers) > 1:
            del answers["labels"]
        rater = annotation.get("completed_by") or ""
        if isinstance(rater, dict):
            rater = rater.get("email") or rater["id"]
        record = metadata | {key: "\n".join(dict.fromkeys(names)) for key, names in answers.items()}
        yield record | {"rater": rater} if rater else record


def _is_metadata(key: str, value: Any, vocabulary: Vocabulary) -> bool:
    """Return whether a field of a task's data is a scalar that cannot be read as a label."""
    meaning = vocabulary.parse_header(key)
    if meaning.role in ("labels", "value") or meaning.labels or not isinstance(value, str | int | float):
        return False
    return bool(meaning.role) or not (classify_symbol(str(value)) or vocabulary.contains_label(str(value)))


def _get_column(control: str, names: list[str], vocabulary: Vocabulary) -> str:
    """Return the control's own name if it is a Yes/No question or has a role, and else a list's header."""
    meaning = vocabulary.parse_header(control)
    is_list = all(map(vocabulary.contains_label, names))
    if meaning.role not in (None, "labels", "image"):
        return control
    if not is_list and (meaning.labels or (not meaning.role and all(map(classify_symbol, names)))):
        return control
    return f"{meaning.side} labels" if meaning.side else "labels"


def list_choices(value: Any) -> list[str]:
    """Return the names chosen in a result's value. Of a path through a taxonomy control, only the last."""
    if isinstance(value, dict):
        chosen = [
            names for key, names in value.items() if key in ("choices", "taxonomy") or key.endswith("labels")
        ]
        return [name if isinstance(name, str) else name[-1] for names in chosen for name in names]
    if isinstance(value, list):
        return [name for item in value for name in list_choices(item)]
    return [] if value is None else [str(value)]


def parse_address(address: str) -> tuple[str, str | None]:
    """Return the path in an image's address, and the name under which it was uploaded, if it was."""
    if address.startswith("/data/upload/"):
        upload_name = unquote(address.rpartition("/")[2])
        return UPLOAD_PREFIX.sub("", upload_name), upload_name
    if re.match(r"/data/local-files|https?://[\w.:-]+/", address):
        url = urlsplit(address)
        if re.match("d=[^&]", url.query):
            return parse_qs(url.query)["d"][0], None
        if url.netloc:
            return parse_address(unquote(url.path))
    return address, None
