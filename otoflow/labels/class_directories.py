"""The labels that a directory's path gives to the images in it."""

import re

from otoflow.config.taxonomy import fold_name
from otoflow.data.dataset import Split
from otoflow.data.sources import Source, strip_zip_suffix
from otoflow.errors import OtoflowError
from otoflow.labels.name_resolver import FindingList, Vocabulary

SPLITS_BY_DIRECTORY_NAME: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}

_QUALIFIERS = {"not", "non", "suspected", "unsure", "uncertain", "exclude", "excluded", "reject", "rejected"}
_ORDINAL = re.compile(r"(class[\s_-]*|[c#])?[(\[]?\d{1,4}(\.\d+)*[)\]]?[\s_.:-]*(?=[^\W\d])", re.IGNORECASE)


def find_supplied_split(path: str) -> Split | None:
    """Return the split that a directory in `path` names, such as `train` or `val`, or None."""
    return next(
        (
            SPLITS_BY_DIRECTORY_NAME[name]
            for name in path.lower().split("/")[:-1]
            if name in SPLITS_BY_DIRECTORY_NAME
        ),
        None,
    )


def list_directory_names(directory: str, vocabulary: Vocabulary) -> list[str]:
    """Return the names that could be classes, innermost first and without an ordinal such as `01_`."""
    names = []
    for name in map(strip_zip_suffix, reversed(directory.split("/"))):
        if fold_name(name) in (*SPLITS_BY_DIRECTORY_NAME, "images", ""):
            continue
        ordinal = _ORDINAL.match(name)
        if ordinal and vocabulary.find_labels(name) is None:
            remainder = name[ordinal.end() :]
            is_class = vocabulary.find_labels(remainder) is not None or vocabulary.contains_label(remainder)
            names.append(remainder if is_class or vocabulary.taxonomy.suggest_title(remainder) else name)
        else:
            names.append(name)
    return names


def read_class_directory(directory: str, source: Source, vocabulary: Vocabulary) -> FindingList | None:
    """Return the labels that the path names. If it names none, collect the innermost name as unknown."""
    location = source.get_file_uri(directory)
    names = list_directory_names(directory, vocabulary)
    if not names:
        return None
    classes = [name for name in names if vocabulary.contains_label(name)]
    for name in names[: names.index(classes[0])] if classes else names:
        if vocabulary.find_labels(name) == ():
            return None
        # "Cholestatoma" or "not wax" within a class directory must not be skipped as a patient's directory.
        words = re.findall(r"[^\W\d_]+", name.casefold())
        names_other_label = classes and any(
            vocabulary.find_labels(word) not in (None, vocabulary.find_labels(classes[0])) for word in words
        )
        if names_other_label or _QUALIFIERS.intersection(words) or vocabulary.has_similar_name(name):
            return vocabulary.read_list(name, location)
    listed = [vocabulary.read_list(name, location) for name in classes or names[:1]]
    if len(set(listed)) > 1:
        raise OtoflowError(
            f"{location} is in two class directories; if both apply, move it to "
            f'"{classes[-1]} + {classes[0]}", and if not, give a mapping file (--mapping) the line '
            f'"{classes[-1]}: ignore"'
        )
    return listed[0]
