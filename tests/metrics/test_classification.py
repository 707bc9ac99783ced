import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from otoflow.metrics import classification
from otoflow.metrics.bootstrap import compute_bootstrap_estimate, draw_bootstrap_weights

SEEDS = st.integers(0, 2**32 - 1)


def draw_case(seed, image_count=30, label_count=3):
    """Return targets with both values in every column, scores with ties, predictions and integer weights."""
    rng = np.random.default_rng(seed)
    targets = (rng.random((image_count, label_count)) < 0.35).astype(np.float32)
    targets[0], targets[1] = 1, 0
    scores = (0.3 * targets + 0.7 * rng.random(targets.shape)).round(1)
    return targets, scores, scores >= 0.5, rng.integers(1, 4, (1, image_count)).astype(float)


@given(SEEDS)
def test_each_label_agrees_with_scikit_learn_on_its_assessed_cells(seed):
    targets, scores, predicted, weights = draw_case(seed)
    targets[2:][np.random.default_rng(seed).random(targets[2:].shape) < 0.1] = np.nan
    actual = classification.compute_label_metrics(targets, scores, predicted, weights)
    for label, is_assessed in enumerate(~np.isnan(targets.T)):
        label_targets, weight_arguments = (
            targets[is_assessed, label],
            {"sample_weight": weights[0, is_assessed]},
        )
        expected = {
            "precision": sk.precision_score(
                label_targets, predicted[is_assessed, label], zero_division=np.nan, **weight_arguments
            ),
            "recall": sk.recall_score(label_targets, predicted[is_assessed, label], **weight_arguments),
            "f1": sk.f1_score(label_targets, predicted[is_assessed, label], **weight_arguments),
            "accuracy": sk.accuracy_score(label_targets, predicted[is_assessed, label], **weight_arguments),
            "auroc": sk.roc_auc_score(label_targets, scores[is_assessed, label], **weight_arguments),
            "average_precision": sk.average_precision_score(
                label_targets, scores[is_assessed, label], **weight_arguments
            ),
        }
        assert {name: values[0, label] for name, values in actual.items()} == pytest.approx(
            expected, nan_ok=True
        )


@given(SEEDS)
def test_averages_agree_with_scikit_learn(seed):
    targets, scores, predicted, weights = draw_case(seed)
    actual = classification.compute_overall_metrics(
        targets, predicted, classification.compute_label_metrics(targets, scores, predicted, weights), weights
    )
    weight_arguments = {"sample_weight": weights[0]}
    assert {name: values[0] for name, values in actual.items()} == pytest.approx(
        {
            "samples_jaccard": sk.jaccard_score(
                targets, predicted, average="samples", zero_division=1, **weight_arguments
            ),
            "samples_f1": sk.f1_score(
                targets, predicted, average="samples", zero_division=1, **weight_arguments
            ),
            "exact_match": sk.accuracy_score(targets, predicted, **weight_arguments),
            "micro_f1": sk.f1_score(targets, predicted, average="micro", **weight_arguments),
            "macro_f1": sk.f1_score(targets, predicted, average="macro", **weight_arguments),
            "macro_auroc": sk.roc_auc_score(targets, scores, **weight_arguments),
            "macro_average_precision": sk.average_precision_score(targets, scores, **weight_arguments),
        }
    )


def test_cells_that_were_not_assessed_are_ignored():
    targets = np.array([[1, np.nan], [np.nan, np.nan]], np.float32)
    jaccard = classification.compute_image_metrics(targets, np.ones((2, 2), bool))["samples_jaccard"]
    np.testing.assert_equal(jaccard, [1, np.nan])


def test_copies_of_an_ear_do_not_narrow_the_interval():
    is_correct = np.arange(40) % 4 > 0

    def estimate_accuracy(copy_count):
        weights = draw_bootstrap_weights(np.repeat(np.arange(40), copy_count).tolist())
        return compute_bootstrap_estimate(weights @ np.repeat(is_correct, copy_count) / weights.sum(1))

    assert estimate_accuracy(10) == estimate_accuracy(1)
    assert estimate_accuracy(1).high - estimate_accuracy(1).low == pytest.approx(
        2 * 1.96 * (0.75 * 0.25 / 40) ** 0.5, abs=0.03
    )


def test_a_perfect_score_on_a_few_groups_gets_the_exact_binomial_interval():
    assert compute_bootstrap_estimate(np.ones(1001), groups=5).low == pytest.approx(0.025 ** (1 / 5))


def test_calibration_error_weighs_each_bins_gap_by_its_images():
    scores, targets = np.array([0.1, 0.1, 0.9, 0.9, 1, 0.5]), np.array([0, 1, 1, 1, 1, np.nan])
    error = classification.compute_calibration_error(targets, scores, np.ones((1, 6)))
    assert error == pytest.approx([2 / 5 * (0.5 - 0.1) + 3 / 5 * (1 - 2.8 / 3)])
