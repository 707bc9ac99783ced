"""The sections and tables of a report, and the tables that several studies share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from otoflow.model.evaluation_results import LABEL_METRICS, METRIC_NAMES, Estimate
from otoflow.study.arm_metrics import STUDY_METRIC_NAMES, Arm

TableValue = str | int | Estimate | None


@dataclass(frozen=True)
class StudyTable:
    header: Sequence[str]
    rows: Sequence[Sequence[TableValue]]
    title: str = ""
    """If set, the table is collapsed under this title."""


@dataclass(frozen=True)
class StudySection:
    title: str
    text: str = ""
    tables: Sequence[StudyTable] = ()
    plots: Mapping[str, str] = field(default_factory=dict)
    """Images as data URIs, by title."""
    strips: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Named rows of thumbnails, each a data URI by its caption."""


def create_overview_table(
    arms: Mapping[str, Arm], first_heading: str, columns: Mapping[str, Sequence[TableValue]]
) -> StudyTable:
    """Return a table of each arm's primary metrics, followed by `columns`, which are keyed by heading."""
    metric_names = next(iter(arms.values())).scorer.primary_metrics
    return StudyTable(
        [first_heading, *(STUDY_METRIC_NAMES[name] for name in metric_names), *columns],
        [
            [
                title,
                *map(arm.overall_metrics.get, metric_names),
                *(column[row] for column in columns.values()),
            ]
            for row, (title, arm) in enumerate(arms.items())
        ],
    )


def create_label_table(arm: Arm, title: str = "", labels: Sequence[str] | None = None) -> StudyTable:
    """Return a table of the metrics of each of `labels`, by default of every label in `arm`."""
    return StudyTable(
        ["Finding", "Support", *(METRIC_NAMES[name] for name in LABEL_METRICS)],
        [
            [
                arm.scorer.cohort.get_label_title(label),
                arm.count_support(label),
                *map(metrics.get, LABEL_METRICS),
            ]
            for label, metrics in arm.metrics_by_label.items()
            if labels is None or label in labels
        ],
        title,
    )


def create_findings_section(arms: Mapping[str, Arm]) -> StudySection:
    """Return a section with each arm's F1 by label, followed by each arm's full table."""
    cohort = next(iter(arms.values())).scorer.cohort
    f1_table = StudyTable(
        ["F1", *map(cohort.get_label_title, cohort.labels)],
        [
            [title, *(arm.metrics_by_label.get(label, {}).get("f1") for label in cohort.labels)]
            for title, arm in arms.items()
        ],
    )
    return StudySection(
        "By finding",
        "As the model reports findings, each by its own threshold or, with a softmax, the likeliest.",
        [f1_table, *(create_label_table(arm, title) for title, arm in arms.items())],
    )
