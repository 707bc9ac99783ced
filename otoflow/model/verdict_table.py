"""The verdict of each finding at each site, for reports, the model card and the terminal."""

from collections.abc import Mapping
from dataclasses import dataclass

from otoflow.config.taxonomy import Finding, Taxonomy
from otoflow.model.evaluation_results import TOO_NOISY_TEXT, EvaluationResult, Evidence
from otoflow.model.verdicts import ConfusionCounts, Verdict, compute_verdict, get_recall_target

POOLED_COLUMN_TITLE = "All sites"


@dataclass(frozen=True)
class VerdictCell:
    finding: Finding
    counts: ConfusionCounts | None

    @property
    def verdict(self) -> Verdict:
        return compute_verdict(self.counts, self.finding.serious)

    @property
    def has_low_recall(self) -> bool:
        """Whether a serious finding's observed recall is below its target, on however few units."""
        recall = self.counts.recall.value if self.counts else None
        return self.finding.serious and recall is not None and recall < get_recall_target(serious=True) - 1e-9

    @property
    def recall_text(self) -> str:
        """The true positive units out of the positive units, as text."""
        if self.counts is None:
            return "no counts"
        if self.counts.recall.value is None:
            return TOO_NOISY_TEXT if any(self.counts.noise_stddev) else "no case"
        return str(self.counts.recall)

    @property
    def basis(self) -> str:
        """The recall and specificity on which the verdict rests, as text."""
        if self.counts is None:
            return self.recall_text
        recall_text = self.recall_text if self.counts.recall.value is None else f"found {self.recall_text}"
        specificity = self.counts.specificity.value
        return recall_text if specificity is None else f"{recall_text}, specificity {specificity:.2f}"


@dataclass(frozen=True)
class VerdictTable:
    sites: list[str]
    rows: list[tuple[Finding, list[VerdictCell]]]

    def to_text(self, brief: bool = False) -> tuple[list[str], list[list[str]]]:
        """Return the header and the rows as plain text. `brief` omits the specificity, to fit a terminal."""
        rows = [
            [
                f"{finding.title}{' (serious)' * finding.serious}",
                *(f"{cell.verdict}: {cell.recall_text if brief else cell.basis}" for cell in cells),
            ]
            for finding, cells in self.rows
        ]
        return ["Finding", *self.sites], rows


def build_verdict_table(
    taxonomy: Taxonomy,
    pooled: Mapping[str, ConfusionCounts | None],
    by_site: Mapping[str, Mapping[str, ConfusionCounts | None]],
) -> VerdictTable:
    """Return a row for each label of `pooled`, serious ones first. One site has no pooled column."""
    columns = [*by_site.items()] if len(by_site) == 1 else [(POOLED_COLUMN_TITLE, pooled), *by_site.items()]
    findings = sorted((taxonomy[label] for label in pooled), key=lambda finding: not finding.serious)
    rows = [
        (finding, [VerdictCell(finding, counts.get(finding.id)) for _, counts in columns])
        for finding in findings
    ]
    return VerdictTable([site for site, _ in columns], rows)


def tabulate_evidence(taxonomy: Taxonomy, evidence: Evidence) -> VerdictTable:
    """Return the verdicts of `evidence`, pooled and by source."""

    def get_counts(result: EvaluationResult) -> dict[str, ConfusionCounts | None]:
        return {label: label_result.counts for label, label_result in result.labels.items()}

    by_site = {site: get_counts(result) for site, result in evidence.sources.items()}
    return build_verdict_table(taxonomy, get_counts(evidence.overall), by_site)
