"""`otoflow evaluate`: a model's served answers on any labelled images. The base install suffices."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from pydantic import AwareDatetime, Field

from otoflow import settings
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import Sample
from otoflow.data.sources import RejectedFile
from otoflow.errors import OtoflowError
from otoflow.evaluation.answers import AnswerSummary, count_answers
from otoflow.evaluation.gate_evidence import record_for_gate
from otoflow.evaluation.labelled_images import LabelledImages, load_labelled_images
from otoflow.evaluation.local_comparison import count_changed_labels
from otoflow.evaluation.overlap import Overlap, find_overlap
from otoflow.model.card import INTENDED_USE
from otoflow.model.directory import ModelDirectory
from otoflow.model.evaluation_results import compute_model_fingerprint
from otoflow.model.predictor import Predictor
from otoflow.model.spec import ModelSpec
from otoflow.model.verdict_table import VerdictTable, build_verdict_table
from otoflow.model.verdicts import VERDICT_METHOD, ConfusionCounts
from otoflow.registry.export import read_exported_version
from otoflow.registry.lookup import is_model_path, load_version
from otoflow.reporting.html import render_template
from otoflow.storage.store import Store, write_atomically


class Evaluation(AnswerSummary):
    """The counts over all sites, and at each. The fields are the keys of `otoflow evaluate --json`."""

    sites: dict[str, AnswerSummary]
    trained_on: int
    """Images that were left out, because the model trained on them or on their patient or group."""
    copies: int
    """Files that repeat another file's image, and are not counted again."""
    rejected: list[RejectedFile]
    version: int | None
    """None for a model directory that no registry has numbered."""
    at: AwareDatetime
    synthetic: bool
    """Whether the model or any of the images were generated."""
    recorded: bool
    """Whether the gate will count the result as evidence."""
    notes: list[str]
    report: Path
    taxonomy: Taxonomy = Field(exclude=True, repr=False)

    def tabulate_verdicts(self) -> VerdictTable:
        """Return the verdict of each assessed label, pooled and by site."""

        def get_counts(summary: AnswerSummary) -> dict[str, ConfusionCounts]:
            return {label: answers.units for label, answers in summary.labels.items() if answers.assessed}

        by_site = {site: get_counts(summary) for site, summary in self.sites.items()}
        return build_verdict_table(self.taxonomy, get_counts(self), by_site)


def evaluate_sources(
    store: Store,
    model_name: str,
    uris: Sequence[str],
    *,
    label_file: str | None = None,
    corrections_file: str | None = None,
    mapping: str = "",
    rater: str = "",
    site: str | None = None,
    report: Path | None = None,
) -> Evaluation:
    """Score a version or a model directory, and write the report.

    Args:
        store: Read to find the model's training images and erased patients. It need not exist.
        model_name: An alias, a version's number or a model directory.
        site: The site whose answers to count. All images are then reported under this name.
        report: The HTML file to write, by default a new one in the home.
    """
    if site is not None and not site.strip():
        raise OtoflowError("site is empty; give the site's name, or omit it")
    if report and report.is_dir():
        raise OtoflowError(f"{report} is a directory; name an HTML file for the report")
    number: str | None
    if is_model_path(model_name):
        number, model = None, ModelDirectory.open(Path(model_name))
    else:
        number, model = load_version(model_name)
    predictor = Predictor(model)
    images = load_labelled_images(
        store, predictor, uris, label_file, mapping, rater, site, corrections_file=corrections_file
    )
    overlap = find_overlap(store, model, images.assignments)
    samples = [sample for sample in images.samples if sample.image not in overlap.trained_on]
    if not samples:
        raise OtoflowError(
            f"the model was trained on all {len(images.samples)} images, or on their patients or groups, so "
            "none is left to evaluate it on; give images that it has not seen"
        )
    if site:
        samples = [sample.replace(source=site) for sample in samples]
    unscored = [sample for sample in samples if sample.image not in images.predictions]
    predictions_by_image = dict(images.predictions)
    for sample, prediction in zip(unscored, images.predict(predictor, unscored, site), strict=True):
        predictions_by_image[sample.image] = prediction
    predictions = [predictions_by_image[sample.image] for sample in samples]

    spec = predictor.get_spec(site)
    sites = {}
    for name in sorted({sample.source for sample in samples}):
        site_samples = [sample for sample in samples if sample.source == name]
        sites[name] = count_answers(
            spec, site_samples, [predictions_by_image[sample.image] for sample in site_samples]
        )
    summary = count_answers(spec, samples, predictions)
    notes = _list_notes(spec, images, samples, overlap, summary)
    recorded = False
    if number:
        recorded, gate_note = record_for_gate(
            store, number, model, spec, images, overlap, samples, predictions, site
        )
        notes += filter(None, [gate_note])
    version = number or read_exported_version(model)
    now = datetime.now(UTC)
    file_name = f"{now:%Y%m%d-%H%M%S-%f}-{version or compute_model_fingerprint(model.spec)}.html"
    evaluation = Evaluation(
        **dict(summary),
        sites=sites,
        trained_on=len(images.samples) - len(samples),
        copies=sum(len(files) - 1 for files in images.files.values()),
        rejected=images.rejected,
        version=version,
        at=now,
        synthetic=spec.synthetic or images.synthetic,
        recorded=recorded,
        notes=notes,
        report=(report or settings.get_home_directory() / "evaluations" / file_name).absolute(),
        taxonomy=spec.taxonomy,
    )
    write_atomically(evaluation.report, render_evaluation(evaluation).encode(), private=report is None)
    return evaluation


def render_evaluation(evaluation: Evaluation) -> str:
    """Return the HTML report. It holds counts, and no image, file name or patient id."""
    return render_template(
        "evaluation.html",
        evaluation=evaluation,
        verdicts=evaluation.tabulate_verdicts(),
        verdict_method=VERDICT_METHOD,
        intended_use=INTENDED_USE,
    )


def _list_notes(
    spec: ModelSpec,
    images: LabelledImages,
    samples: Sequence[Sample],
    overlap: Overlap,
    summary: AnswerSummary,
) -> list[str]:
    notes = list(images.notes)
    if spec.synthetic or images.synthetic:
        notes.append(
            "Synthetic: the model or the images were generated. The counts say nothing about real ears."
        )
    if not overlap.is_complete:
        notes.append(
            "Some of the model's training images are not on record here, so they cannot be left out. If "
            "these images include any, the counts are optimistic."
        )
    unassessed = [
        f"{spec.taxonomy[label].title} ({answers.positives})"
        for label, answers in summary.labels.items()
        if not answers.assessed
    ]
    if unassessed:
        notes.append(f"The model does not assess findings that these images have: {', '.join(unassessed)}.")
    if changes := count_changed_labels(samples, overlap.samples):
        change_list = ", ".join(f"{label} on {count}" for label, count in changes.items())
        notes.append(f"Labels have changed since the version's data set: {change_list} of the images.")
    return notes
