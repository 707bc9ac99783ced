"""The audit's HTML page. It shows patients' images and file names, so it is written only to their store."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from otoflow.data.dataset import get_image_key
from otoflow.data.sources import RejectedFile
from otoflow.images.decode import decode_image
from otoflow.ingestion import audit_checks
from otoflow.ingestion.audit_checks import Audit, Leak
from otoflow.ingestion.audit_storage import IMAGE_LIST_FILE, PAGE_FILE
from otoflow.ingestion.image_import import WITHDRAWN_REASON, ImportedImages, redact_withdrawn_paths
from otoflow.labels.loader import Entry
from otoflow.reporting.html import encode_thumbnail, render_template
from otoflow.storage.store import Store

_MAX_ILLUSTRATED_CASES = 6
_MAX_LISTED_CASES = 1000
_MAX_FIGURES_PER_CASE = 4
_THUMBNAIL_SIZE = 128


@dataclass(frozen=True)
class Figure:
    image: str
    file: str
    caption: str


@dataclass(frozen=True)
class Gallery:
    """The cases of one kind of finding. Each case is a list of figures."""

    count: int
    illustrated_cases: list[list[Figure]]
    listed_cases: list[list[Figure]]


def write_audit_page(
    store: Store,
    name: str,
    audit: Audit,
    imported: ImportedImages,
    rejected: Sequence[RejectedFile],
    notes: Sequence[str],
) -> str:
    """Write the page and a list of the images that it covers to `audits/{name}`. Return the page's key."""

    @cache
    def get_thumbnail_uri(image: str) -> str:
        return encode_thumbnail(
            decode_image(store.read(get_image_key(image)), _THUMBNAIL_SIZE), _THUMBNAIL_SIZE
        )

    rejected = redact_withdrawn_paths(store, rejected)
    page = render_template(
        "audit.html",
        name=name,
        audit=audit,
        synthetic=imported.synthetic,
        group_count=len({sample.group for sample in audit.samples.values()}),
        galleries=_create_galleries(audit),
        get_thumbnail_uri=get_thumbnail_uri,
        pairs=audit.list_label_pairs()[:30],
        max_figures=_MAX_FIGURES_PER_CASE,
        limits=audit_checks,
        notes=notes,
        rejected=[file for file in rejected if file.reason != WITHDRAWN_REASON],
        withdrawn_count=sum(file.reason == WITHDRAWN_REASON for file in rejected),
        max_listed=_MAX_LISTED_CASES,
    )
    store.write(f"audits/{name}/{IMAGE_LIST_FILE}", "\n".join(imported.files).encode())
    store.write(f"audits/{name}/{PAGE_FILE}", page.encode())
    return f"audits/{name}/{PAGE_FILE}"


def _create_galleries(audit: Audit) -> dict[str, Gallery]:
    def join_titles(labels: Iterable[str]) -> str:
        return ", ".join(audit.taxonomy[label].title for label in sorted(labels))

    def create_figure(image: str, entry: Entry | None = None, caption: str = "") -> Figure:
        entry = entry or audit.files[image][0]
        file = entry.source.name + entry.location.removeprefix(entry.source.files.uri)
        if not caption and entry.contradicted:
            caption = f"Both present and absent: {join_titles(entry.contradicted)}"
        return Figure(image, file, caption or join_titles(entry.present) or "No finding")

    def illustrate_copies(image: str) -> list[Figure]:
        return [create_figure(image, entry) for entry in audit.files[image]]

    def illustrate_set(images: Sequence[str]) -> list[Figure]:
        if len(images) == 1:
            return illustrate_copies(images[0])
        return [create_figure(image) for image in images]

    def illustrate_leak(leak: Leak) -> list[Figure]:
        sides = (leak.image, leak.file), (leak.duplicate_image, leak.duplicate_file)
        return [create_figure(image, entry, f"In {entry.supplied_split}") for image, entry in sides]

    def illustrate_label_error(error: audit_checks.SuspectedMislabel) -> list[Figure]:
        labelled_as = join_titles(audit.samples[error.image].present) or "no finding"
        if error.missing_label:
            prediction = f"looks like {join_titles([error.missing_label])}"
        else:
            prediction = f"no sign of {join_titles([error.spurious_label or ''])}"
        return [create_figure(error.image, caption=f"Labelled {labelled_as}; {prediction}")]

    def create_gallery(
        cases: Sequence,
        illustrate_case: Callable[[Any], list[Figure]],
        illustrated_count: int = _MAX_ILLUSTRATED_CASES,
    ) -> Gallery:
        rows = [illustrate_case(case) for case in cases[:_MAX_LISTED_CASES]]
        return Gallery(len(cases), rows[:illustrated_count], rows)

    galleries = {
        "exact": create_gallery(audit.exact_copies, illustrate_copies, 3),
        "near": create_gallery(audit.near_copies, illustrate_set, 4),
        "groups": create_gallery(audit.groups, illustrate_set, 4),
        "shared": create_gallery(audit.cross_patient_copies, illustrate_set),
        "leak_exact": create_gallery(audit.get_leaks("exact"), illustrate_leak, 4),
        "leak_near": create_gallery(audit.get_leaks("near"), illustrate_leak, 4),
        "leak_ear": create_gallery(audit.get_leaks("ear"), illustrate_leak, 4),
        "conflicts": create_gallery(audit.conflicts, illustrate_copies, 12),
        "near_conflicts": create_gallery(audit.near_conflicts, illustrate_set),
        "suspects": create_gallery(audit.suspects, illustrate_label_error, 14),
    }
    for defect, images in audit.quality_defects.items():
        galleries[defect] = create_gallery(images, lambda image: [create_figure(image)])
    return galleries
