"""A study's plots, in the style of the evaluation report."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from otoflow.evaluation.plots import PRIMARY_COLOUR, create_axes, encode_figure_uri
from otoflow.metrics import classification
from otoflow.model.evaluation_results import Estimate
from otoflow.study.arm_metrics import STUDY_METRIC_NAMES, Arm

Plot = dict[str, str]
"""Images as data URIs by title. Each plot function returns one entry, to be merged with `|`."""


def plot_per_arm(draw: Callable[[str, Arm], Plot], arms: Mapping[str, Arm], subtitle: str) -> Plot:
    """Return the plots that `draw` makes of each arm, titled with the arm's name and `subtitle`."""
    return {
        title: uri for name, arm in arms.items() for title, uri in draw(f"{name}: {subtitle}", arm).items()
    }


def plot_intervals(title: str, values: Mapping[str, Estimate | None], quantity: str) -> Plot:
    """Return a plot of each estimate in `values` with its 95% interval. `quantity` labels the axis."""
    axes = create_axes(title)
    for row, estimate in enumerate(values.values()):
        if estimate:
            axes.plot(
                [estimate.low, estimate.high], [row, row], color=PRIMARY_COLOUR, alpha=0.35, linewidth=4
            )
            axes.plot(estimate.value, row, "o", color=PRIMARY_COLOUR)
    axes.set_yticks(range(len(values)), list(values))
    axes.set(ylim=(len(values) - 0.4, -0.6), xlabel=f"{quantity}, with its 95% interval")
    axes.grid(axis="x", alpha=0.25)
    return _render_plot(axes)


def plot_ranking(arms: Mapping[str, Arm], name: str) -> Plot:
    """Return a plot of the metric `name` in each arm, with its interval."""
    return plot_intervals(
        STUDY_METRIC_NAMES[name],
        {title: arm.overall_metrics.get(name) for title, arm in arms.items()},
        STUDY_METRIC_NAMES[name],
    )


def plot_sweep(title: str, arms: Mapping[str, Arm], quantity: str) -> Plot:
    """Return a plot of the first two primary metrics of `arms`, equally spaced along the axis `quantity`."""
    axes = create_axes(title)
    for name in next(iter(arms.values())).scorer.primary_metrics[:2]:
        values, low, high = (
            [getattr(arm.overall_metrics.get(name), part, np.nan) for arm in arms.values()]
            for part in ("value", "low", "high")
        )
        [line] = axes.plot(values, "o-", label=STUDY_METRIC_NAMES[name])
        axes.fill_between(range(len(arms)), low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    axes.set_xticks(range(len(arms)), list(arms))
    axes.set(xlabel=quantity, ylabel="With 95% intervals")
    axes.grid(axis="y", alpha=0.25)
    axes.legend()
    return _render_plot(axes)


def plot_metric_against_latency(arms: Mapping[str, Arm], name: str) -> Plot:
    """Return a scatter plot of each arm's metric `name` against its latency."""
    axes = create_axes(f"{STUDY_METRIC_NAMES[name]} against cost")
    for (title, arm), marker in zip(arms.items(), "osD^vP*X<>ph" * len(arms), strict=False):
        profile = arm.outcomes[0].probe
        if profile and name in arm.overall_metrics:
            axes.plot(
                profile.milliseconds, arm.overall_metrics[name].value, marker, markersize=7, label=title
            )
    axes.set(xlabel="Milliseconds an image, on one core", ylabel=STUDY_METRIC_NAMES[name], xlim=(0, None))
    axes.grid(alpha=0.25)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return _render_plot(axes)


def plot_learning_curves(title: str, arm: Arm) -> Plot:
    """Return a plot of each fold's training and validation loss by epoch."""
    axes = create_axes(title)
    for fold, result in enumerate(arm.outcomes):
        for name, colour, split in (
            ("loss", PRIMARY_COLOUR, "training"),
            ("validation_loss", "#d9822b", "validation"),
        ):
            values = result.history.curves.get(name, ())
            label = None if fold else split
            axes.plot(
                range(1, len(values) + 1), values, ".-", color=colour, alpha=0.6, markersize=3, label=label
            )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Epoch (a line a fold)", ylabel="Cross-entropy", ylim=(0, None))
    axes.legend()
    return _render_plot(axes)


def plot_round_losses(title: str, arms: Mapping[str, Arm]) -> Plot:
    """Return a plot of each federated arm's mean training loss by round."""
    axes = create_axes(title)
    for name, arm in arms.items():
        losses = np.mean([result.history.curves["loss"] for result in arm.outcomes], 0)
        axes.plot(range(1, len(losses) + 1), losses, label=name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Round", ylabel="Training loss that the sites report")
    axes.legend()
    return _render_plot(axes)


def plot_confusion_matrix(title: str, arm: Arm) -> Plot:
    """Return the arm's confusion matrix, shaded by each count's fraction of its label's images."""
    axes = create_axes(title)
    cohort = arm.scorer.cohort
    counts = arm.compute_confusion_matrix()
    fractions = counts / np.maximum((arm.targets == 1).sum(0), 1)[:, None]
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    font_size = min(9, 80 / len(counts))
    for (row, column), count in np.ndenumerate(counts):
        if count:
            colour = "white" if fractions[row, column] > 0.55 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=font_size)
    names = list(map(cohort.get_label_title, cohort.labels))
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right", fontsize=min(font_size, 8))
    axes.set_yticks(range(len(names)), names, fontsize=min(font_size, 8))
    axes.set(xlabel="Highest score" if cohort.exclusive else "Reported", ylabel="Truth")
    return _render_plot(axes)


def plot_abnormal_roc(title: str, arms: Mapping[str, Arm], normal_index: int) -> Plot:
    """Return each arm's ROC curve for abnormal against the label at `normal_index`."""
    axes = create_axes(title)
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for name, arm in arms.items():
        ones = np.ones((1, len(arm.rows)))
        _, abnormal_counts, normal_counts = classification.sum_weights_by_score(
            1 - arm.targets[:, normal_index], -arm.scores[:, normal_index], ones
        )
        if abnormal_counts.sum() and normal_counts.sum():
            axes.plot(
                *(
                    np.append(0, counts.cumsum() / counts.sum())
                    for counts in (normal_counts, abnormal_counts)
                ),
                label=name,
            )
    axes.set(xlabel="Normal ears called abnormal", ylabel="Abnormal ears found")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right")
    return _render_plot(axes)


def plot_label_distribution(title: str, counts: np.ndarray, labels: Sequence[str]) -> Plot:
    """Return a stacked bar chart of each client's images by label, from `counts` [clients, labels]."""
    axes = create_axes(title)
    for column, label in enumerate(labels):
        axes.bar(range(1, len(counts) + 1), counts[:, column], bottom=counts[:, :column].sum(1), label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Client", ylabel="Images with each finding", xlim=(0.3, len(counts) + 0.7))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7)
    return _render_plot(axes)


def _render_plot(axes: Axes) -> Plot:
    return {axes.get_title("left"): encode_figure_uri(axes)}
