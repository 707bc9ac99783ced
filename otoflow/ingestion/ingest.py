"""Central ingestion: from sources to a stored data set version and its audit."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import DataSet, LabelledImage, Rating
from otoflow.data.provenance import get_or_create_pseudonym_key
from otoflow.data.sources import RejectedFile, Source, open_sources
from otoflow.errors import OtoflowError
from otoflow.grouping.split_registry import register_images
from otoflow.ingestion.audit_checks import Audit
from otoflow.ingestion.image_import import merge_copies
from otoflow.ingestion.source_import import LoadedLabels, import_sources, load_source_labels
from otoflow.labels.entries import MISSING_IMAGE_REASON
from otoflow.labels.loader import Entry
from otoflow.labels.report import Reporter, log_report
from otoflow.labels.source_reader import get_declared_not_assessed
from otoflow.storage.store import Store

CROSS_SPLIT_REASON = "it would join groups that are in different splits"
INGESTION_LOCK = "ingestion"
"""Held while images are imported into the store, and while a patient's images are erased."""


@dataclass(frozen=True)
class IngestionResult:
    dataset: DataSet
    rejected: list[RejectedFile]
    paths: dict[str, list[str]]
    """The files that contain each image of the data set, by image id. A data set stores no file names."""
    notes: list[str]
    audit: Audit
    audit_key: str
    """The audit page's key in the store."""
    audit_uri: str
    """The audit page's URI."""

    def to_summary(self) -> dict[str, Any]:
        """Return the JSON document that `otoflow ingest --json` prints."""
        samples = self.dataset.samples
        return {
            "dataset": self.dataset.id,
            "images": len(samples),
            "groups": len({sample.group for sample in samples}),
            "splits": dict(Counter(sample.split for sample in samples)),
            "label_counts": self.dataset.count_labels(),
            "raters": sorted({rating.rater for sample in samples for rating in sample.ratings}),
            "copies": sum(len(paths) - 1 for paths in self.paths.values()),
            "conflicts": [self.paths[image] for image in self.audit.conflicts],
            "rejected": [rejection.model_dump() for rejection in self.rejected],
            "notes": self.notes,
            "audit": self.audit_uri,
            "findings": self.audit.summarize_findings(),
        }


def read_labels(
    uris: Sequence[str],
    taxonomy: Taxonomy,
    label_file: str | Mapping[str, str] | None = None,
    mapping: str = "",
    rater: str = "",
    report: Reporter = log_report,
    *,
    corrections_file: str | None = None,
) -> LoadedLabels:
    """Return the labels of the sources' files, as `ingest_sources` reads them. No image is decoded."""
    _, labels = _open_labelled_sources(uris, taxonomy, label_file, mapping, rater, report, corrections_file)
    return labels


def ingest_sources(
    store: Store,
    uris: Sequence[str],
    taxonomy: Taxonomy,
    label_file: str | Mapping[str, str] | None = None,
    mapping: str = "",
    rater: str = "",
    report: Reporter = log_report,
    *,
    corrections_file: str | None = None,
) -> IngestionResult:
    """Check, store and audit the sources. The version is written last, so it is complete or absent.

    Args:
        store: Receives the images, the audit and the data set.
        uris: Directories, zip archives or bucket prefixes.
        taxonomy: The labels that names resolve to.
        label_file: One file for all sources, or some sources' files by their URI.
        mapping: YAML that declares the meaning of names, columns and symbols.
        rater: Whose labels to use, instead of the consensus.
        report: Receives how each label file was read, before anything is stored.
        corrections_file: A label file that overlays the labels.
    """
    sources, labels = _open_labelled_sources(
        uris, taxonomy, label_file, mapping, rater, report, corrections_file
    )
    with store.lock(INGESTION_LOCK):
        imported = import_sources(store, labels)
        files, rejected = imported.images.files, imported.rejected
        _require_images(sources, chain.from_iterable(files.values()), imported.images.rejected + rejected)
        key = get_or_create_pseudonym_key(store)
        named_labels = {label for source in sources for label in get_declared_not_assessed(source, taxonomy)}
        named_labels.update(label for entry in labels.entries for label in entry.present | entry.contradicted)
        images = [merge_copies(image, copies, key) for image, copies in files.items()]
        samples, cross_split_images = register_images(
            store, _drop_unused_labels(images, named_labels), imported.images.clips
        )
        for labelled in cross_split_images:
            rejected.extend(
                RejectedFile(path=entry.location, reason=CROSS_SPLIT_REASON)
                for entry in files[labelled.image]
            )
        if not samples:
            raise OtoflowError(f"every image was rejected; {rejected[-1].path}: {CROSS_SPLIT_REASON}")

        dataset = DataSet(taxonomy=taxonomy, samples=tuple(samples), synthetic=imported.images.synthetic)
        audit, page_key = imported.write_audit(dataset.id, taxonomy, samples)
        dataset.save(store)
    paths = {sample.image: [entry.location for entry in files[sample.image]] for sample in samples}
    return IngestionResult(
        dataset, rejected, paths, imported.notes, audit, page_key, f"{store.uri}/{page_key}"
    )


def _open_labelled_sources(
    uris: Sequence[str],
    taxonomy: Taxonomy,
    label_file: str | Mapping[str, str] | None,
    mapping: str,
    rater: str,
    report: Reporter,
    corrections_file: str | None,
) -> tuple[list[Source], LoadedLabels]:
    if not uris:
        raise OtoflowError(
            "no sources were given; name at least one directory, zip archive or s3://bucket/prefix"
        )
    sources = open_sources(uris)
    labels = load_source_labels(
        sources, label_file, taxonomy, mapping, rater, corrections_file=corrections_file, report=report
    )
    _require_images(sources, labels.entries, labels.rejected)
    return sources, labels


def _require_images(
    sources: Sequence[Source], entries: Iterable[Entry], rejected: Sequence[RejectedFile]
) -> None:
    """Raise if a source has no entry, with examples from `rejected`."""
    usable_sources = {entry.source for entry in entries}
    for source in sources:
        if source not in usable_sources:
            in_source = [file for file in rejected if file.path.startswith(source.get_file_uri(""))]
            missing = [file for file in rejected if file.reason.endswith(MISSING_IMAGE_REASON)]
            examples = "; ".join(f"{file.path}: {file.reason}" for file in in_source[:1] + missing[:1])
            raise OtoflowError(f"{source.files.uri} has no usable image; {examples}")


def _drop_unused_labels(images: Sequence[LabelledImage], named_labels: set[str]) -> list[LabelledImage]:
    """Remove from `not_assessed` each label that no file has and that the image's source never assessed.

    A list of findings and a sheet with a column for just those findings thus give the same data set.
    """
    rated_labels = {label for image in images for rating in image.ratings for label in rating.present}
    patterns: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for image in images:
        patterns[image.source].add(image.not_assessed)
        patterns[image.source].update(rating.not_assessed for rating in image.ratings)
    unused_by_source = {
        source: frozenset.intersection(*map(frozenset, source_patterns)) - rated_labels - named_labels
        for source, source_patterns in patterns.items()
    }

    def drop_labels[Record: (LabelledImage, Rating)](record: Record, labels: frozenset[str]) -> Record:
        not_assessed = tuple(label for label in record.not_assessed if label not in labels)
        return record.model_copy(update={"not_assessed": not_assessed})

    def clean_image(image: LabelledImage) -> LabelledImage:
        unused_labels = unused_by_source[image.source]
        if not unused_labels:
            return image
        ratings = tuple(drop_labels(rating, unused_labels) for rating in image.ratings)
        return drop_labels(image, unused_labels).model_copy(update={"ratings": ratings})

    return list(map(clean_image, images))
