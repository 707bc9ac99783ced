"""The steps that central and site ingestion share: load the labels, import the images and audit them.

The caller assigns groups and splits between the import and the audit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import Sample
from otoflow.data.sources import RejectedFile, Source
from otoflow.ingestion.audit_checks import Audit, audit_samples
from otoflow.ingestion.audit_report import write_audit_page
from otoflow.ingestion.image_import import ImportedImages, import_images
from otoflow.labels.loader import Entry, label_sources
from otoflow.labels.report import Reporter
from otoflow.storage.store import Store


class LoadedLabels(NamedTuple):
    entries: list[Entry]
    rejected: list[RejectedFile]
    notes: list[str]


@dataclass(frozen=True)
class SourceImport:
    """The imported images of some sources, with the rejections and notes of every step so far."""

    store: Store
    images: ImportedImages
    rejected: list[RejectedFile]
    """The caller appends the files that it rejects during split assignment."""
    notes: list[str]

    def write_audit(self, name: str, taxonomy: Taxonomy, samples: Sequence[Sample]) -> tuple[Audit, str]:
        """Audit `samples` and store the page under `name`. Return the findings and the page's key."""
        audit = audit_samples(self.store, taxonomy, samples, self.images.files)
        return audit, write_audit_page(self.store, name, audit, self.images, self.rejected, self.notes)


def load_source_labels(
    sources: Sequence[Source],
    label_file: str | Mapping[str, str] | None,
    taxonomy: Taxonomy,
    mapping: str,
    rater: str,
    *,
    corrections_file: str | None = None,
    isolate_patients: bool = False,
    report: Reporter = lambda _: None,
) -> LoadedLabels:
    """Return the result of `label_sources`, which documents the parameters, together with its notes."""
    notes: list[str] = []
    entries, rejected = label_sources(
        sources,
        label_file,
        taxonomy,
        mapping,
        rater,
        notes.append,
        corrections_file=corrections_file,
        isolate_patients=isolate_patients,
        report=report,
    )
    return LoadedLabels(entries, rejected, notes)


def import_sources(store: Store, labels: LoadedLabels) -> SourceImport:
    """Import the labelled files into `store`. The caller must hold the ingestion lock."""
    images = import_images(store, labels.entries)
    return SourceImport(store, images, labels.rejected + images.rejected, labels.notes + images.notes)
