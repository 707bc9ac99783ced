"""Test evidence from noised sums, with intervals that cover both the noise and the sampling of patients."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from otoflow.data.dataset import Targets
from otoflow.evaluation.paired_comparison import ModelPairing
from otoflow.federation.protocol.plan import Plan
from otoflow.federation.statistics.dataset_statistics import UNBOUNDED_CLIP_NORM
from otoflow.metrics import classification
from otoflow.model.evaluation_results import (
    SCORE_BIN_COUNT,
    SCORE_BIN_EDGES,
    Estimate,
    EvaluationResult,
    Evidence,
    LabelResult,
)
from otoflow.model.spec import ModelSpec
from otoflow.model.verdicts import ConfusionCounts
from otoflow.privacy.clipping import Array, Arrays, ClippedSum, compute_clipped_sum, compute_unit_means

SAMPLE_COUNT = 2000
PRIVATE_BINS = (0, 22, 26, 29, 32)
"""The index of the fine score bin at which each coarse bin starts: scores of 0, 0.05, 0.16, 0.34 and 0.58."""
_PRIVATE_BIN_CENTRES = (18, 24, 27, 30, 35)
CLIP_NORMS = {"agreement": 1.0, "outcomes": math.sqrt(2.25), "scores": math.sqrt(2.5)}
_AGREEMENT_METRICS = ("exact_match", "samples_jaccard", "samples_f1")
"""Each is at most the next, so an image's increments from 0 through them to 1 are all non-negative."""


def _get_bin_edges(private: bool) -> Array:
    return SCORE_BIN_EDGES[[*PRIVATE_BINS, SCORE_BIN_COUNT]] if private else SCORE_BIN_EDGES


def measure_paired_comparison(
    challenger: ModelSpec, champion: ModelSpec | None, prevalence: Array
) -> ModelPairing:
    """Return the paired comparison of `challenger` with `champion`, or else with predicting `prevalence`."""
    if champion:
        return ModelPairing.with_champion(challenger, champion)
    return ModelPairing.with_prior(challenger, prevalence)


def _get_outcome_weights(labels: int) -> dict[str, Array]:
    """Return each cell's weight. Most labels are true negatives, which are scaled down to limit clipping."""
    negative_gain = labels**-0.5
    return {
        "agreement": np.ones(1),
        "outcomes": np.array([1, 1, 1, negative_gain / 2])[:, None],
        "scores": np.array([1, negative_gain, 0.7])[:, None, None],
    }


def get_shapes(labels: int, private: bool) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a site's sums."""
    return {
        "agreement": (len(_AGREEMENT_METRICS) + 1,),
        "outcomes": (4, labels),
        "scores": (3, labels, len(_get_bin_edges(private)) - 1),
    }


def measure_sums(
    spec: ModelSpec, scores: Array, targets: Targets, unit_sizes: np.ndarray, private: bool
) -> dict[str, ClippedSum]:
    """Return a site's sums, from calibrated `scores` [images, L] and each unit's image count `unit_sizes`.

    Each unit has weight 1, whatever its image count.
    """
    predicted = spec.select_findings(scores)
    edges = _get_bin_edges(private)
    per_image = classification.compute_image_metrics(targets, predicted)
    agreement = np.stack([per_image[name] for name in _AGREEMENT_METRICS], 1)
    in_bin = np.digitize(scores, edges[1:-1])[..., None] == np.arange(len(edges) - 1)
    binned_values = (targets == 1, targets == 0, np.nan_to_num(scores - targets))
    cells = {
        "agreement": np.nan_to_num(np.diff(agreement, prepend=0, append=1)),
        "outcomes": np.stack(classification.compute_confusion_masks(targets, predicted), 1),
        "scores": np.stack([in_bin * values[..., None] for values in binned_values], 1),
    }
    gains = _get_outcome_weights(len(spec.labels))
    return {
        name: compute_clipped_sum(
            compute_unit_means(cell_values, unit_sizes) * gains[name],
            CLIP_NORMS[name] if private else UNBOUNDED_CLIP_NORM,
        )
        for name, cell_values in cells.items()
    }


def compute_evaluation_results(
    plan: Plan,
    labels: Sequence[str],
    sums: Mapping[str, Arrays],
    not_assessed: Mapping[str, Sequence[str]],
    scope: str = "",
) -> Evidence:
    """Return the evidence in each site's `sums`. `scope` says what was scored, if not a run's own model."""
    gains = _get_outcome_weights(len(labels))
    # Sums that were stored under release 0.2.0 lack the last row of `scores`, the residuals.
    row_count = min(len(released["scores"]) for released in sums.values())
    gains["scores"] = gains["scores"][:row_count]
    sums = {site: released | {"scores": released["scores"][:row_count]} for site, released in sums.items()}
    counts: dict[str, Arrays] = {}
    variances: dict[str, Arrays] = {}
    for site, released in sums.items():
        # The true counts of a label that the site does not assess are 0, so their noise is discarded.
        assessed = np.where(np.isin(labels, not_assessed[site]), 0.0, 1.0)
        masks: Arrays = {"agreement": np.ones(1), "outcomes": assessed, "scores": assessed[:, None]}
        counts[site] = {name: released[name] / gains[name] * mask for name, mask in masks.items()}
        variances[site] = {
            name: (plan.statistic_noise[name] * CLIP_NORMS[name] / gains[name] * mask) ** 2
            for name, mask in masks.items()
        }

    def sum_over_sites(by_site: Mapping[str, Arrays]) -> Arrays:
        return {name: np.sum([arrays[name] for arrays in by_site.values()], 0) for name in CLIP_NORMS}

    return Evidence(
        overall=estimate_metrics(labels, sum_over_sites(counts), sum_over_sites(variances)),
        sources={site: estimate_metrics(labels, counts[site], variances[site]) for site in sums},
        method=_describe_method(plan, sums, scope),
    )


def estimate_metrics(labels: Sequence[str], counts: Arrays, variances: Arrays) -> EvaluationResult:
    """Return metrics with intervals, from noised unit `counts` and their noise `variances`."""
    rng = np.random.default_rng(0)
    samples = {name: sample_counts(rng, counts[name], variances[name]) for name in CLIP_NORMS}
    present, absent = np.moveaxis(samples["scores"][:, :2, :, ::-1], 1, 0)
    by_label = classification.compute_count_metrics(*np.moveaxis(samples["outcomes"], 1, 0))
    by_label |= classification.compute_ranking_metrics(present, absent)
    support = np.maximum(counts["outcomes"][0] + counts["outcomes"][2], 0)
    support[(support < 0.5) & variances["outcomes"].any()] = 0
    for name in ("recall", "auroc", "average_precision"):
        by_label[name][0, support == 0] = np.nan
    # Negative counts can put precision or recall above 1. The reported F1 must match the clipped values.
    precision, recall = (by_label[name][0].clip(0, 1) for name in ("precision", "recall"))
    clipped_f1 = classification.divide_or_nan(2 * precision * recall, precision + recall)
    by_label["f1"][0] = np.where(np.isnan(clipped_f1), by_label["f1"][0], clipped_f1)
    results = {
        label: LabelResult(
            support=support[column],
            metrics=_compute_estimates({name: values[:, column] for name, values in by_label.items()}),
            present_scores=_expand_histogram(np.maximum(counts["scores"][0, column], 0)),
            absent_scores=_expand_histogram(np.maximum(counts["scores"][1, column], 0)),
            counts=_get_confusion_counts(counts["outcomes"][:, column], variances["outcomes"][:, column]),
            calibration_error=_estimate_calibration_error(
                counts["scores"][:, column], variances["scores"][:, column]
            ),
        )
        for column, label in enumerate(labels)
    }

    cumulative_counts = samples["agreement"].cumsum(-1)
    agreement_samples = np.sort(
        classification.divide_or_nan(cumulative_counts[:, :-1], cumulative_counts[:, -1:])
    )
    micro_f1 = classification.compute_count_metrics(*np.moveaxis(samples["outcomes"].sum(-1), 1, 0))["f1"]
    overall = _compute_estimates(
        dict(zip(_AGREEMENT_METRICS, agreement_samples.T, strict=True)) | {"micro_f1": micro_f1}
    )
    for name in ("f1", "auroc", "average_precision"):
        # Noise biases a rare label's metric towards the middle, and averaging does not cancel the bias. The
        # labels' interval endpoints are therefore averaged, instead of their samples.
        label_estimates = [
            result.metrics[name] for result in results.values() if result.support and name in result.metrics
        ]
        if label_estimates:
            intervals = [(estimate.value, estimate.low, estimate.high) for estimate in label_estimates]
            value, low, high = np.mean(intervals, 0)
            overall[f"macro_{name}"] = Estimate(value=value, low=low, high=high)
    unit_count = max(float(counts["agreement"].sum()), 0)
    return EvaluationResult(images=unit_count, groups=unit_count, metrics=overall, labels=results)


def _get_confusion_counts(outcomes: Array, variances: Array) -> ConfusionCounts:
    true_positives, false_positives, false_negatives, true_negatives = outcomes.tolist()
    return ConfusionCounts(
        true_positives=true_positives,
        false_positives=false_positives,
        false_negatives=false_negatives,
        true_negatives=true_negatives,
        noise_stddev=np.sqrt(variances).tolist(),
    )


def _estimate_calibration_error(histograms: Array, variances: Array) -> Estimate | None:
    """Return one label's error from `histograms` [3, bins] of present units, absent units and residuals.

    Noise inflates a sum of absolute values, so its variance is subtracted from each bin's squared residual.
    """
    unit_count = histograms[:2].sum()
    if len(histograms) < 3 or unit_count <= 0:
        return None
    present, absent, residuals = histograms
    noise_variances = np.broadcast_to(variances[2], residuals.shape)
    if len(residuals) == SCORE_BIN_COUNT:
        bin_centres = (SCORE_BIN_EDGES[:-1] + SCORE_BIN_EDGES[1:]) / 2
        bin_index = (bin_centres * classification.CALIBRATION_BIN_COUNT).astype(int)
        present, absent, residuals, noise_variances = (
            np.bincount(bin_index, values) for values in (present, absent, residuals, noise_variances)
        )
    present = np.maximum(present, 0) + 0.5
    absent = np.maximum(absent, 0) + 0.5
    stddevs = np.sqrt(noise_variances + present * absent / (present + absent))
    errors = stddevs * np.random.default_rng(0).standard_normal((SAMPLE_COUNT, len(stddevs)))
    total = np.abs(residuals).sum()
    value = np.sqrt(np.maximum(residuals**2 - noise_variances, 0)).sum()
    low = min(total - np.percentile(np.abs(errors).sum(1), 97.5), value)
    high = total + np.percentile(errors.sum(1), 97.5)
    value, low, high = (np.array([value, low, high]) / unit_count).clip(0, 1)
    return Estimate(value=value, low=low, high=high)


def sample_counts(rng: np.random.Generator, counts: Array, variances: Array) -> Array:
    """Return [1 + SAMPLE_COUNT, ...]: the released `counts`, then samples with new patients and noise.

    Patients are resampled from a gamma distribution, so a ratio of counts follows its posterior. A
    fractional
    pseudo-count in each cell gives a zero count some variance. Negative counts are kept, since clipping
    them
    to zero would bias every metric.
    """
    shape = (SAMPLE_COUNT, *counts.shape)
    prior = 0.5 if counts.ndim < 3 else 1 / counts.shape[-1]
    sampled = rng.gamma(np.maximum(counts, 0) + prior, size=shape) + np.minimum(counts, 0)
    return np.concatenate([counts[None], sampled + np.sqrt(variances) * rng.standard_normal(shape)])


def _compute_estimates(metric_samples: Mapping[str, Array]) -> dict[str, Estimate]:
    """Return each metric's value and interval. A sample that noise made undefined widens both ends."""

    def create_estimate(values: Array) -> Estimate:
        low = np.percentile(np.nan_to_num(values[1:], nan=0), 2.5)
        high = np.percentile(np.nan_to_num(values[1:], nan=1), 97.5)
        return Estimate(value=values[0], low=min(low, values[0]), high=max(high, values[0]))

    return {
        name: create_estimate(values.clip(0, 1))
        for name, values in metric_samples.items()
        if not np.isnan(values[0])
    }


def _expand_histogram(histogram: Array) -> tuple[float, ...]:
    """Return `histogram` on the fine score bins. Each coarse bin's count goes to a fine bin near its
    middle.
    """
    if len(histogram) == SCORE_BIN_COUNT:
        return tuple(histogram.tolist())
    return tuple(np.bincount(_PRIVATE_BIN_CENTRES, histogram, SCORE_BIN_COUNT).tolist())


def _describe_method(plan: Plan, sums: Mapping[str, Arrays], scope: str) -> str:
    calibration_source = (
        "noised sums of the training patients' scores" if plan.private else "the sites' validation splits"
    )
    scope = scope or f"Each site scored its own test split; calibration comes from {calibration_source}."
    if plan.new_cohorts_only:
        scope += " The run trained and tested only on cohorts that no earlier training run had used."
    noise_clause = (
        " and the privacy noise, and the ranking and calibration figures rest on five score bins"
        if plan.private
        else ""
    )
    absent_sites = [site for site in plan.sites if site not in sums]
    return (
        f"{scope} Counts are of patients or groups, not images, and each weighs the same. Intervals are 95% "
        f"and include the sampling of patients{noise_clause}."
        + (f" No test figures arrived from {', '.join(absent_sites)}." if absent_sites else "")
    )
