"""Opening a label file of any supported format as a sheet."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from otoflow.data.sources import open_parent_store
from otoflow.errors import OtoflowError
from otoflow.labels import file_readers, record_formats, redcap
from otoflow.labels.file_readers import Sheet
from otoflow.labels.name_resolver import Vocabulary


def resolve_label_file_uri(uri: str) -> str:
    """Return the file's full address."""
    directory, name = open_parent_store(uri)
    return f"{directory.uri}/{name}"


def read_label_file(uri: str) -> tuple[bytes, str]:
    """Return the file's bytes and its full address."""
    directory, name = open_parent_store(uri)
    try:
        return directory.read(name, file_readers.MAX_BYTES + 1), resolve_label_file_uri(uri)
    except OSError as error:
        raise OtoflowError(f"{uri}: {error.strerror}") from None


def read_sheet(
    data: bytes, name: str, vocabulary: Vocabulary, load_codebook: Callable[[], redcap.Codebook] = dict
) -> Sheet:
    """Detect the format from the content. `load_codebook` is called only for a raw REDCap export."""
    if len(data) > file_readers.MAX_BYTES:
        raise OtoflowError(
            f"{name} is over the limit of {file_readers.MAX_BYTES // 2**20} MiB for a label file"
        )
    if data.startswith(b"PK\3\4"):
        sheet = file_readers.read_workbook(data, name, vocabulary)
    else:
        sheet = _read_text(data, name, vocabulary)
    if not sheet.lines:
        raise OtoflowError(f"{name} has no rows below its header")
    if redcap.is_raw_export(sheet.header):
        sheet = _decode_choices(sheet, load_codebook(), vocabulary)
    if redcap.has_repeating_instruments(sheet.header):
        _fill_patient_ids(sheet, vocabulary)
    return sheet


def add_empty_label_column(sheet: Sheet) -> Sheet:
    """Return `sheet` with a `labels` column in which no row has an answer."""
    lines = [line._replace(cells=[*line.cells, ""]) for line in sheet.lines]
    return replace(sheet, header=[*sheet.header, "labels"], lines=lines)


def _read_text(data: bytes, name: str, vocabulary: Vocabulary) -> Sheet:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise OtoflowError(f'{name} is not UTF-8 text; save it as "CSV UTF-8" or as an .xlsx workbook')
    if name.lower().endswith((".json", ".jsonl", ".ndjson")) or re.match(r"\s*(\[\s*)?\{", text):
        return record_formats.read_json(text, name, vocabulary)
    if name.lower().endswith(".xml") or re.match(r"\s*<(\?xml|annotations)", text):
        return record_formats.read_cvat(text, name, vocabulary)
    return file_readers.read_delimited_text(text, name, vocabulary)


def _decode_choices(sheet: Sheet, codebook: redcap.Codebook, vocabulary: Vocabulary) -> Sheet:
    """Replace raw REDCap codes by their text. A header that the mapping declares is kept."""
    for index, name in enumerate(sheet.header):
        for line in sheet.lines if name in codebook else ():
            line.cells[index] = codebook[name].get(line.cells[index].casefold(), line.cells[index])
    header = [
        name if vocabulary.find_declared(name) else redcap.decode_header(name, codebook)
        for name in sheet.header
    ]
    return replace(sheet, header=header)


def _fill_patient_ids(sheet: Sheet, vocabulary: Vocabulary) -> None:
    """Copy a REDCap record's patient id to its other rows. The first column is always the record id."""
    for index, name in enumerate(sheet.header):
        if vocabulary.parse_header(name).role != "patient":
            continue
        patient_ids: dict[str, set[str]] = defaultdict(set)
        for line in sheet.lines:
            if line.cells[0] and line.cells[index]:
                patient_ids[line.cells[0]].add(line.cells[index])
        for line in sheet.lines:
            if len(patient_ids[line.cells[0]]) == 1:
                (line.cells[index],) = patient_ids[line.cells[0]]
