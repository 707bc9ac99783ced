"""The findings of each image of a source, from its class directories or from a label file."""

import posixpath
from collections.abc import Mapping, Sequence
from functools import partial

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.sources import RejectedFile, Source
from otoflow.errors import OtoflowError
from otoflow.labels.column_roles import NoteCallback
from otoflow.labels.corrections import apply_corrections
from otoflow.labels.entries import Entry
from otoflow.labels.label_file import read_label_file
from otoflow.labels.name_resolver import Vocabulary
from otoflow.labels.report import Reporter
from otoflow.labels.source_reader import SourceLabelReader, load_adjacent_codebook

__all__ = ["Entry", "label_sources"]


def label_sources(
    sources: Sequence[Source],
    label_file: str | Mapping[str, str] | None,
    taxonomy: Taxonomy,
    mapping: str = "",
    rater: str = "",
    note: NoteCallback = lambda _: None,
    *,
    corrections_file: str | None = None,
    allow_unlabelled: bool = False,
    isolate_patients: bool = False,
    report: Reporter = lambda _: None,
) -> tuple[list[Entry], list[RejectedFile]]:
    """Return every file of `sources` as an entry or a rejection.

    Args:
        sources: The opened sources.
        label_file: One file for all sources, or individual sources' files by their `files.uri`.
        taxonomy: The labels that names resolve to.
        mapping: YAML that declares the meaning of names, columns and symbols.
        rater: Whose labels to use, instead of the consensus.
        note: Receives a message about anything that was skipped or assumed.
        corrections_file: A label file that overlays the labels, for the images and labels that it assesses.
        allow_unlabelled: Reject the images of a source without any labels, instead of raising.
        isolate_patients: Read each patient's rows separately, and reject that patient's files on a bad row
            instead of raising. A fault in the header, the mapping or the file's encoding still raises.
        report: Receives how the columns and symbols of each label file were read.
    """
    if corrections_file:
        original = label_sources(
            sources, label_file, taxonomy, mapping, rater, note, allow_unlabelled=True, report=report
        )
        corrected = label_sources(sources, corrections_file, taxonomy, mapping, report=report)
        return apply_corrections(sources, original, corrected, corrections_file, taxonomy, note)
    reader = SourceLabelReader(
        Vocabulary.from_mapping_text(taxonomy, mapping),
        rater,
        note,
        report,
        isolate_patients,
        allow_unlabelled,
    )
    label_files = {
        source: label_file.get(source.files.uri) if isinstance(label_file, Mapping) else label_file
        for source in sources
    }
    locations = set()
    for name in dict.fromkeys(filter(None, label_files.values())):
        data, location = read_label_file(name)
        locations.add(location)
        files = [
            (source, path) for source in sources if label_files[source] == name for path in source.images
        ]
        directory = posixpath.dirname(location)
        reader.read_file(data, name, directory, files, partial(load_adjacent_codebook, directory))
    for source in sources:
        used_paths = {*source.images, *([] if label_files[source] else reader.read_source(source))}
        reader.rejected += [
            source.create_rejection(path, reason) for path, reason in source.files.rejected_paths
        ]
        reader.rejected += [
            source.create_rejection(path, "not an image file by its name")
            for path in source.paths
            if path not in used_paths and source.get_file_uri(path) not in locations
        ]
    if rater and not reader.has_raters:
        raise OtoflowError(f'there is no rater "{rater}": no label file here has a "rater" column')
    return reader.entries, reader.rejected
