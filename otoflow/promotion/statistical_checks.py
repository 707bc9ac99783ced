"""The gate's statistical tests. `benchmarks/promotion/gate.py` measures their error rates."""

import math
from collections.abc import Iterator

from otoflow.model.evaluation_results import Comparison, Gain
from otoflow.model.verdicts import (
    SIGNIFICANCE_LEVEL,
    ConfusionCounts,
    Proportion,
    compute_critical_value,
    format_count,
)
from otoflow.promotion.checks import Check, CheckResult, create_check

PRIOR_SIGNIFICANCE_LEVEL = 0.1
"""The probability that a model as good as the label prior is taken to beat it."""
FALSE_REJECTION_RATES = {"overall": 0.05, "site": 0.025, "recall": 0.05, "site recall": 0.025}
"""The probability that each family of checks fails a challenger that is as good as the champion."""
NEGLIGIBLE_LOSS = 0.02
"""A loss that never fails, however significant."""
MAX_OVERALL_LOSS = 0.15
"""An overall loss in Jaccard that fails, however insignificant."""
MARGINS = {"overall": MAX_OVERALL_LOSS, "site": 0.3, "recall": 0.3, "site recall": 0.5}
"""The non-inferiority margins: a check is inconclusive unless it excludes a loss of this size."""
ZERO_RECALL_SIGNIFICANCE_LEVEL = 0.01
"""The probability that privacy noise alone is taken for true positives."""
DETECTION_SIGNIFICANCE_LEVEL = 0.03
"""The same probability without a champion, where every serious finding rests on this test alone."""
MIN_RECALL = 0.5
"""Without a champion to compare with, a serious finding fails if its recall is shown to be below this."""


def check_prior(name: str, gain: Gain) -> Check:
    """Return a check that passes if `gain` over the label prior is significantly positive."""
    required = compute_critical_value(PRIOR_SIGNIFICANCE_LEVEL) * gain.error
    detail = (
        f"Jaccard {gain.value:+.3f} over always giving the commonest findings{_describe_units(gain)}; "
        f"needs more than {required:+.3f}"
    )
    return create_check(name, gain.value > required, detail)


def check_minimum_recall(name: str, recall: Proportion) -> Check:
    """Check a serious finding that no champion reports. It is inconclusive without a true positive."""
    noise_bound = compute_critical_value(DETECTION_SIGNIFICANCE_LEVEL) * recall.success_noise_stddev
    result: CheckResult
    if recall.is_below(MIN_RECALL):
        result, conclusion = "fail", f"recall is below {MIN_RECALL}"
    elif recall.successes <= noise_bound:
        result, conclusion = "inconclusive", "it is not shown to find any case"
    elif recall.is_above(MIN_RECALL):
        result, conclusion = "pass", f"recall is above {MIN_RECALL}"
    else:
        result, conclusion = "pass", f"it finds cases, but too few to show a recall above {MIN_RECALL}"
    return Check(name=name, result=result, detail=f"found {recall} units; {conclusion}", serious=True)


def check_jaccard(
    name: str, family: str, gain: Gain, family_size: int = 1, baseline: str = "the champion"
) -> Check:
    """Return the non-inferiority check of a Jaccard `gain`, one of `family_size` checks in `family`."""
    tolerance = _compute_tolerance(gain, family, family_size)
    if family == "overall":
        tolerance = min(tolerance, MAX_OVERALL_LOSS)
    detail = f"Jaccard {gain.value:+.3f} against {baseline}{_describe_units(gain)}"
    if gain.value < -tolerance:
        return create_check(name, False, f"{detail}; may fall to {-tolerance:+.3f}")
    if not excludes_loss(gain, MARGINS[family]):
        detail += f"; a loss of {MARGINS[family]} is not excluded"
        return Check(name=name, result="inconclusive", detail=detail)
    return create_check(name, True, detail)


def check_recall(name: str, family: str, gain: Gain, family_size: int, detects_finding: bool = True) -> Check:
    """Compare one serious finding's recall. `detects_finding` is False without a sure true positive."""
    result: CheckResult
    if gain.value < -_compute_tolerance(gain, family, family_size):
        result, conclusion = "fail", "the loss is significant"
    elif not excludes_loss(gain, MARGINS[family]):
        result, conclusion = "inconclusive", f"a loss of {MARGINS[family]} is not excluded"
    elif not detects_finding:
        result, conclusion = "inconclusive", "the challenger is not shown to find any case"
    else:
        result, conclusion = "pass", f"a loss of {MARGINS[family]} is excluded"
    return Check(name=name, result=result, detail=f"{_describe_recall(gain)}; {conclusion}", serious=True)


def check_comparison(comparison: Comparison, counts: dict[str, ConfusionCounts]) -> Iterator[Check]:
    """Yield a check for each gain. `counts` are those of the challenger's served answers, where known."""
    if comparison.overall:
        yield check_jaccard("overall", "overall", comparison.overall)
    for label, gain in comparison.recall.items():
        detects_finding = _has_true_positives(gain, counts.get(label))
        yield check_recall(f"recall {label}", "recall", gain, len(comparison.recall), detects_finding)
    for site, gain in comparison.sources.items():
        yield check_jaccard(f"site {site}", "site", gain, len(comparison.sources))
    family_size = sum(map(len, comparison.site_recall.values()))
    for site, gains in comparison.site_recall.items():
        for label, gain in gains.items():
            check = check_recall(name_site_recall(label, site), "site recall", gain, family_size)
            # A noised count this small may be zero: the site may have no such case at all.
            if check.result == "fail" or (gain.unit_count or 0) > 3 * gain.count_noise_stddev:
                yield check


def name_site_recall(label: str, site: str) -> str:
    return f"recall {label} at {site}"


def excludes_loss(gain: Gain, margin: float) -> bool:
    """Return whether the true gain is above `-margin` at SIGNIFICANCE_LEVEL.

    This is the score test for paired proportions of Tango (Statistics in Medicine 17, 1998), plus the
    variance of the privacy noise. Its variance is that under the null hypothesis, so it is not zero when two
    models agree on a few units.
    """
    if not gain.unit_count:
        return False
    unit_count, total = gain.unit_count, gain.value * gain.unit_count
    discordant = max((gain.error * unit_count) ** 2 - gain.noise_stddev**2, abs(total))
    wins = (discordant + total) / 2
    # The maximum likelihood estimate of P(win) given P(loss) = P(win) + margin is a root of a quadratic.
    linear = margin * (2 * unit_count - total) - discordant
    win_rate = (math.sqrt(linear**2 + 8 * unit_count * wins * margin * (1 - margin)) - linear) / (
        4 * unit_count
    )
    variance = unit_count * (2 * win_rate + margin * (1 - margin))
    variance += gain.noise_stddev**2 + (margin * gain.count_noise_stddev) ** 2
    return total + margin * unit_count > compute_critical_value(SIGNIFICANCE_LEVEL) * math.sqrt(variance)


def drop_insignificant_overall_loss(comparison: Comparison) -> Comparison:
    """Keep a supplementary evaluation of a few units from failing a version by MAX_OVERALL_LOSS alone."""
    gain = comparison.overall
    if gain and -_compute_tolerance(gain, "overall", 1) <= gain.value < -MAX_OVERALL_LOSS:
        return comparison.replace(overall=None)
    return comparison


def _compute_tolerance(gain: Gain, family: str, family_size: int) -> float:
    """Return the largest loss that chance explains, with Bonferroni's correction within the family."""
    return max(
        compute_critical_value(FALSE_REJECTION_RATES[family] / family_size) * gain.error, NEGLIGIBLE_LOSS
    )


def _has_true_positives(gain: Gain, counts: ConfusionCounts | None) -> bool:
    if counts is None:
        return bool(gain.challenger_total)
    critical_value = compute_critical_value(ZERO_RECALL_SIGNIFICANCE_LEVEL)
    return gain.challenger_total != 0 and counts.true_positives > critical_value * counts.noise_stddev[0]


def _describe_units(gain: Gain) -> str:
    if gain.unit_count is None:
        return ""
    if gain.count_noise_stddev:
        return f" on {gain.unit_count:.0f} ± {gain.count_noise_stddev:.0f} units"
    return f" on {gain.unit_count:.0f} unit{'s' * (round(gain.unit_count) != 1)}"


def _describe_recall(gain: Gain) -> str:
    if gain.unit_count is None:
        return f"recall {gain.value:+.3f} against the champion, stored without counts"
    difference = gain.value * gain.unit_count
    if gain.challenger_total is None:
        noise = f" ± {gain.noise_stddev:.1f}" if gain.noise_stddev else ""
        return f"found {difference:+.1f}{noise} against the champion{_describe_units(gain)}"
    challenger, champion, unit_count = map(
        format_count, (gain.challenger_total, gain.challenger_total - difference, gain.unit_count)
    )
    return f"found {challenger}/{unit_count} units, the champion {champion}/{unit_count}"
