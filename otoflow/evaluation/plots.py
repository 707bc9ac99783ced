"""The report's plots. They are drawn from score histograms, which a private run can release too."""

import io
from collections.abc import Iterator

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from otoflow.array_types import Floats
from otoflow.metrics.classification import divide_or_nan
from otoflow.model.card import get_support_unit
from otoflow.model.evaluation_results import SCORE_BIN_EDGES, EvaluationResult, TrainingHistory
from otoflow.model.spec import ModelSpec
from otoflow.reporting.html import encode_data_uri

PRIMARY_COLOUR = "#0b6477"
PLOT_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "text.parse_math": False,
}
MAX_CURVE_COUNT = 10


def render_report_plots(
    spec: ModelSpec, result: EvaluationResult, history: TrainingHistory
) -> dict[str, str]:
    """Return the report's plots as data URIs, by title."""
    draw_functions = {
        "F1 with its interval": _plot_f1,
        "Calibration, all findings together": _plot_calibration,
        "ROC": _plot_roc,
        "Precision and recall": _plot_precision_recall,
    }
    plots = {}
    with rc_context(PLOT_STYLE):  # type: ignore[arg-type]
        for title, draw in draw_functions.items():
            axes = create_axes(title)
            draw(axes, spec, result)
            plots[title] = encode_figure_uri(axes)
        for title, names in _group_curves(history).items():
            axes = create_axes(title)
            _plot_curves(axes, history, names)
            plots[title] = encode_figure_uri(axes)
    return plots


def create_axes(title: str) -> Axes:
    return Figure((5.2, 3.6), layout="constrained").add_subplot(title=title)


def encode_figure_uri(axes: Axes) -> str:
    """Return the figure of `axes` as an SVG data URI."""
    assert isinstance(axes.figure, Figure)
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return encode_data_uri(buffer.getvalue(), "image/svg+xml")


def _select_most_frequent_labels(result: EvaluationResult, max_count: int) -> list[str]:
    supported = [label for label, label_result in result.labels.items() if label_result.support >= 1]
    return sorted(supported, key=lambda label: -result.labels[label].support)[:max_count]


def _plot_f1(axes: Axes, spec: ModelSpec, result: EvaluationResult) -> None:
    labels = [
        label for label in _select_most_frequent_labels(result, 20) if "f1" in result.labels[label].metrics
    ]
    for row, label in enumerate(labels):
        f1 = result.labels[label].metrics["f1"]
        if f1.is_too_noisy:
            axes.text(0.5, row, str(f1), color="grey", ha="center", va="center")
            continue
        axes.plot([f1.low, f1.high], [row, row], color=PRIMARY_COLOUR, alpha=0.35, linewidth=4)
        axes.plot(f1.value, row, "o", color=PRIMARY_COLOUR)
    names = [f"{spec.taxonomy[label].title} ({result.labels[label].support:.0f})" for label in labels]
    axes.set_yticks(range(len(labels)), names)
    axes.set(xlim=(-0.02, 1.02), ylim=(len(labels), -1), xlabel=f"F1 ({get_support_unit(spec)} in brackets)")


def _plot_calibration(axes: Axes, spec: ModelSpec, result: EvaluationResult) -> None:
    positive_histogram = np.sum(
        [label_result.present_scores for label_result in result.labels.values()], 0
    ).clip(0)
    total_histogram = positive_histogram + np.sum(
        [label_result.absent_scores for label_result in result.labels.values()], 0
    ).clip(0)
    centres = (SCORE_BIN_EDGES[:-1] + SCORE_BIN_EDGES[1:]) / 2
    counts, positive_counts, score_sums = (
        np.histogram(centres, 5, (0, 1), weights=weights)[0]
        for weights in (total_histogram, positive_histogram, total_histogram * centres)
    )
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.plot(
        divide_or_nan(score_sums, counts), divide_or_nan(positive_counts, counts), "o-", color=PRIMARY_COLOUR
    )
    for x, y, count in zip(
        divide_or_nan(score_sums, counts), divide_or_nan(positive_counts, counts), counts, strict=True
    ):
        axes.annotate(f"{count:.0f}", (x, y), (7, -9), textcoords="offset points", color="grey")
    axes.set(xlabel="Score (number of scores beside each point)", ylabel="Share truly present")


def _sweep_thresholds(spec: ModelSpec, result: EvaluationResult) -> Iterator[tuple[str, Floats, Floats]]:
    """Yield each label's title, and its true and false positive counts as the threshold decreases."""
    for label in _select_most_frequent_labels(result, MAX_CURVE_COUNT):
        label_result = result.labels[label]
        true_positives = np.clip([0, *label_result.present_scores[::-1]], 0, None).cumsum()
        false_positives = np.clip([0, *label_result.absent_scores[::-1]], 0, None).cumsum()
        if true_positives[-1] and false_positives[-1]:
            yield spec.taxonomy[label].title, true_positives, false_positives


def _plot_roc(axes: Axes, spec: ModelSpec, result: EvaluationResult) -> None:
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for title, true_positives, false_positives in _sweep_thresholds(spec, result):
        axes.plot(false_positives / false_positives[-1], true_positives / true_positives[-1], label=title)
    axes.set(xlabel="False positive rate", ylabel="Recall")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right")


def _plot_precision_recall(axes: Axes, spec: ModelSpec, result: EvaluationResult) -> None:
    for _, true_positives, false_positives in _sweep_thresholds(spec, result):
        precision = divide_or_nan(true_positives, true_positives + false_positives)
        precision[np.isnan(precision)] = precision[~np.isnan(precision)][0]
        axes.step(true_positives / true_positives[-1], precision, where="pre")
    axes.set(
        xlabel="Recall (colours as in the ROC plot)", ylabel="Precision", xlim=(-0.02, 1.02), ylim=(0, 1.03)
    )


def _group_curves(history: TrainingHistory) -> dict[str, list[str]]:
    """Return curve names by plot title. Losses share a plot, as do curves named `quantity/part`."""
    groups: dict[str, list[str]] = {}
    for name in history.curves:
        quantity = "loss" if name.endswith("loss") else name.partition("/")[0]
        groups.setdefault(f"{quantity.replace('_', ' ').capitalize()} by {history.step}", []).append(name)
    return groups


def _plot_curves(axes: Axes, history: TrainingHistory, names: list[str]) -> None:
    for name in names[:MAX_CURVE_COUNT]:
        values = history.curves[name]
        axes.plot(range(1, len(values) + 1), values, ".-", label=name.rpartition("/")[2].replace("_", " "))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=history.step.capitalize())
    axes.legend()
