import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from otoflow.model.verdicts import ConfusionCounts, Proportion, Verdict, compute_verdict


def create_counts(true_positives, positives, false_positives=0, negatives=100, noise_stddev=0):
    return ConfusionCounts(
        true_positives=true_positives,
        false_positives=false_positives,
        false_negatives=positives - true_positives,
        true_negatives=negatives - false_positives,
        noise_stddev=(noise_stddev,) * 4,
    )


@pytest.mark.parametrize(
    ("counts", "serious", "expected"),
    [
        (create_counts(0, 0), True, "too little evidence"),
        (create_counts(1, 1), True, "too little evidence"),
        (create_counts(0, 1), True, "too little evidence"),
        (create_counts(9, 9), True, "too little evidence"),
        (create_counts(10, 10), True, "fit"),
        (create_counts(1, 5), True, "unfit"),
        (create_counts(27, 40), True, "unfit"),
        (create_counts(30, 40), True, "too little evidence"),
        (create_counts(30, 40), False, "fit"),
        (create_counts(40, 40, false_positives=25), True, "unfit"),
        (create_counts(40, 40, negatives=0), True, "too little evidence"),
        (create_counts(12, 12, noise_stddev=4), True, "too little evidence"),
        (create_counts(-3, 4, noise_stddev=4), True, "too little evidence"),
        (None, True, "too little evidence"),
    ],
)
def test_verdict_follows_the_counts(counts, serious, expected):
    assert compute_verdict(counts, serious) == expected


@pytest.mark.parametrize("threshold", [0.5, 0.7, 0.8, 0.9])
def test_a_proportion_at_its_threshold_is_rarely_called_below_or_above(threshold):
    for total in range(1, 60):
        proportions = [Proportion(successes=count, failures=total - count) for count in range(total + 1)]
        probabilities = binom.pmf(range(total + 1), total, threshold)
        assert probabilities @ [proportion.is_below(threshold) for proportion in proportions] < 0.06
        assert probabilities @ [proportion.is_above(threshold) for proportion in proportions] < 0.06


@given(st.integers(0, 60), st.integers(1, 60), st.booleans())
def test_finding_one_more_case_never_worsens_a_verdict(true_positives, false_negatives, serious):
    order = [Verdict.UNFIT, Verdict.INSUFFICIENT_EVIDENCE, Verdict.FIT]
    before, after = (
        compute_verdict(create_counts(count, true_positives + false_negatives), serious)
        for count in (true_positives, true_positives + 1)
    )
    assert order.index(before) <= order.index(after)


def test_a_group_counts_once_and_an_unassessed_image_not_at_all():
    targets = np.array([1, 1, 1, 1, 1, 0, np.nan])
    predicted = np.array([1, 1, 1, 0, 0, 1, 1], bool)
    counts = ConfusionCounts.from_predictions(targets, predicted, np.array(list("aaaabcd")))
    assert counts == create_counts(0.75, 2, false_positives=1, negatives=1)
