"""An adaptation's evidence as tables and notes, for the terminal, the model card and the HTML report."""

from collections.abc import Sequence
from dataclasses import dataclass

from otoflow.model.adaptation import Adaptation, AnswerCounts
from otoflow.model.card import escape_markdown, format_table
from otoflow.model.evaluation_results import EvaluationResult, LabelResult
from otoflow.model.spec import MIN_LABEL_GROUP_COUNT, ModelSpec
from otoflow.model.verdicts import VERDICT_METHOD, Proportion, compute_verdict
from otoflow.reporting.html import render_template

_CARD_HEADING = "\n## Site adaptations\n"


@dataclass(frozen=True)
class AdaptationTable:
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class AdaptationSummary:
    site: str
    headline: str
    tables: list[AdaptationTable]
    notes: list[str]


def summarise_adaptation(base_spec: ModelSpec, adaptation: Adaptation) -> AdaptationSummary:
    """Return the headline, tables and notes that describe `adaptation`."""
    result = adaptation.evidence.overall
    return AdaptationSummary(
        site=adaptation.site,
        headline=f"{result.images:.0f} images of {result.groups:.0f} patients or groups, cross-validated.",
        tables=[_tabulate_answers(adaptation), _tabulate_labels(base_spec, adaptation)],
        notes=_list_notes(base_spec, adaptation),
    )


def render_report(base_spec: ModelSpec, adaptations: Sequence[Adaptation]) -> str:
    """Return the HTML report of `adaptations`."""
    return render_template(
        "adaptations.html",
        summaries=[summarise_adaptation(base_spec, adaptation) for adaptation in adaptations],
        method=_describe_method(adaptations[0]),
    )


def render_card(base_card: str, base_spec: ModelSpec, adaptations: Sequence[Adaptation]) -> str:
    """Return `base_card` with its section on adaptations added or replaced."""
    paragraphs = ["The sections above describe the base model, which answers every other site."]
    for adaptation in adaptations:
        summary = summarise_adaptation(base_spec, adaptation)
        paragraphs += [f"### {escape_markdown(summary.site)}", summary.headline]
        paragraphs += [format_table(table.header, table.rows) for table in summary.tables]
        paragraphs.append("\n".join(f"- {escape_markdown(note)}" for note in summary.notes))
    paragraphs.append(_describe_method(adaptations[0]))
    return f"{base_card.partition(_CARD_HEADING)[0]}{_CARD_HEADING}\n" + "\n\n".join(paragraphs) + "\n"


def _describe_method(adaptation: Adaptation) -> str:
    return (
        f"{adaptation.evidence.method} Recall and specificity count patients or groups. Before adapting they "
        "are those of the base model's decisions as if no image needed review; after, those of the served "
        f"answers, in which a review counts as a miss. {VERDICT_METHOD}"
    )


def _tabulate_answers(adaptation: Adaptation) -> AdaptationTable:
    def format_column(counts: AnswerCounts, result: EvaluationResult) -> list[str]:
        return [
            f"{counts.abnormal_reported_normal}/{counts.abnormal_images}",
            f"{counts.needs_review}/{counts.images}",
            str(result.metrics.get("samples_jaccard", "–")),
            f"{counts.unlabelable_reviewed}/{counts.unlabelable_images}",
        ]

    names = [
        "Abnormal ears reported normal",
        "Ears sent for review",
        "Samples Jaccard, ignoring review",
        "Unlabelable images sent for review",
    ]
    before = format_column(adaptation.answers_before, adaptation.before)
    after = format_column(adaptation.answers_after, adaptation.evidence.overall)
    rows = [list(row) for row in zip(names, before, after, strict=True)]
    return AdaptationTable(
        ["", "Before", "After"], rows if adaptation.answers_after.unlabelable_images else rows[:-1]
    )


def _tabulate_labels(base_spec: ModelSpec, adaptation: Adaptation) -> AdaptationTable:
    rows = []
    for label, after in adaptation.evidence.overall.labels.items():
        finding, before = base_spec.taxonomy[label], adaptation.before.labels[label]
        if label not in adaptation.heads:
            decided_by = "base"
        elif label in base_spec.labels:
            decided_by = "adapted"
        else:
            decided_by = "new"
        changes = zip(_format_proportions(before), _format_proportions(after), strict=True)
        rows.append(
            [
                finding.title + (" (serious)" if finding.serious else ""),
                decided_by,
                *(f"{old} → {new}" if new else "–" for old, new in changes),
                compute_verdict(after.counts, finding.serious).value,
            ]
        )
    return AdaptationTable(["Finding", "Decision", "Recall", "Specificity", "Verdict"], rows)


def _format_proportions(result: LabelResult) -> list[str]:
    """Return recall and specificity as counts, or an empty string for one that has no unit."""

    def format_proportion(proportion: Proportion) -> str:
        return f"{proportion.successes:.0f}/{proportion.total:.0f}" if proportion.total else ""

    if result.counts is None:
        return ["", ""]
    return [format_proportion(result.counts.recall), format_proportion(result.counts.specificity)]


def _list_notes(base_spec: ModelSpec, adaptation: Adaptation) -> list[str]:
    notes = ["The adaptation is not differentially private."]
    if base_spec.privacy:
        notes[0] += " The base model's ε does not cover it: keep this directory at the site."
    if adaptation.synthetic:
        notes.append("Synthetic: it was fitted on generated images. Its figures say nothing about real ears.")
    if adaptation.reused_image_count:
        notes.append(
            f"The version had been fitted on {adaptation.reused_image_count} of these images before. If they "
            "trained the base model, the figures are too high."
        )
    assessed, unlabelable = adaptation.evidence.overall.labels, base_spec.taxonomy.find_finding("unlabelable")
    if unlabelable and unlabelable.id not in adaptation.positive_group_counts:
        notes.append(
            "No image was labelled unlabelable, so an obstructed view from the site's cameras can get a "
            f"finding. Add at least {MIN_LABEL_GROUP_COUNT} such images."
        )
    for label, group_count in adaptation.positive_group_counts.items():
        finding = base_spec.taxonomy[label]
        is_learnt = adaptation.unlabelable is not None if finding == unlabelable else label in assessed
        if is_learnt:
            continue
        cause = "its head was no better than chance, or too few ears lack it"
        if group_count < MIN_LABEL_GROUP_COUNT:
            cause = f"{group_count} patients or groups have it, and a head needs {MIN_LABEL_GROUP_COUNT}"
        notes.append(f"{finding.title} occurs at the site and was not learnt: {cause}. Label more examples.")
    return notes
