import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from otoflow.config.taxonomy import Taxonomy
from otoflow.federation.statistics import calibration
from otoflow.metrics.classification import compute_calibration_error
from otoflow.model.spec import ModelSpec

LABELS = ("normal", "earwax_plug", "otorrhea")
CENTRAL_LOGITS = np.array([0, -1.5, -3])
NOISE_STDDEV = 4.2  # Two sites at ε = 8.


def fit_spec(recipe, logits, targets, sizes, rng, output="sigmoid"):
    sums = calibration.measure_residuals(logits, CENTRAL_LOGITS, targets, sizes, output, private=True)
    total = rng.normal(sums.total, NOISE_STDDEV * sums.clip_norm)
    decisions = calibration.fit_decisions(total, NOISE_STDDEV, CENTRAL_LOGITS, targets.mean(0), output)
    return ModelSpec(
        recipe=recipe.replace(output=output),
        taxonomy=Taxonomy.load(),
        decisions=dict(zip(LABELS, decisions, strict=True)),
    )


def compute_errors(targets, scores):
    weights = np.ones((1, len(targets)))
    return np.ravel(
        [compute_calibration_error(*pair, weights) for pair in zip(targets.T, scores.T, strict=True)]
    )


@pytest.mark.parametrize("unit_size", [1, 6])
@pytest.mark.parametrize("output", ["sigmoid", "softmax"])
def test_miscalibrated_logits_become_probabilities(recipe, output, unit_size):
    rng = np.random.default_rng(0)
    true_logits = rng.normal(CENTRAL_LOGITS, 2, (12_000, 3))
    if output == "sigmoid":
        targets, activation = (rng.random(true_logits.shape) < expit(true_logits)) * 1.0, expit
    else:
        targets = rng.multinomial(1, softmax(true_logits, 1)) * 1.0
        activation = lambda logits: softmax(logits, 1)  # noqa: E731
    logits = 0.7 * true_logits + [-0.6, 0.3, 0]
    spec = fit_spec(recipe, logits, targets, np.full(len(logits) // unit_size, unit_size), rng, output)
    assert compute_errors(targets, activation(logits)).max() > 0.08
    assert compute_errors(targets, spec.compute_scores(logits)).max() < 0.05


def test_rare_findings_are_favoured_by_threshold_and_rank_but_not_by_score(recipe):
    rng = np.random.default_rng(0)
    logits = rng.normal(CENTRAL_LOGITS, 1.5, (5000, 3))
    targets = (rng.random(logits.shape) < expit(logits)) * 1.0
    spec = fit_spec(recipe, logits, targets, np.ones(len(logits), int), rng)
    assert spec.compute_scores(logits).mean(0) == pytest.approx(targets.mean(0), abs=0.01)
    equal_scores = np.array([0.35, 0.35, 0.35])
    assert spec.compute_rank_keys(equal_scores).argsort().tolist() == [0, 1, 2]
    assert spec.select_findings(equal_scores).tolist() == [False, False, True]


@given(st.integers(1, 40), st.floats(-50, 50), st.sampled_from(["sigmoid", "softmax"]))
def test_one_unit_moves_the_sums_by_at_most_the_bound(image_count, logit, output):
    logits, targets = np.tile([logit, -logit, 0], (image_count, 1)), np.tile([0, 1, np.nan], (image_count, 1))
    sums = calibration.measure_residuals(
        logits, CENTRAL_LOGITS, targets, np.array([image_count]), output, True
    )
    assert np.linalg.norm(sums.total) <= sums.clip_norm * (1 + 1e-12)
    assert not sums.total[:, [2, 5]].any()


@pytest.mark.parametrize("noise_stddev", [0, 5, 500])
@pytest.mark.parametrize("output", ["sigmoid", "softmax"])
def test_sums_of_no_units_leave_the_decisions_near_their_prior(noise_stddev, output):
    rng, empty = np.random.default_rng(0), np.zeros((0, 3))
    sums = calibration.measure_residuals(empty, CENTRAL_LOGITS, empty, np.zeros(0, int), output, True)
    for _ in range(50):
        total = rng.normal(sums.total, noise_stddev)
        decisions = calibration.fit_decisions(
            total, noise_stddev, CENTRAL_LOGITS, expit(CENTRAL_LOGITS), output
        )
        assert [decision.shift for decision in decisions] == pytest.approx([-0.8, -0.3, 0.8], abs=1)
        assert all(0.7 < decision.scale < 1.4 and 0 < decision.threshold < 1 for decision in decisions)


@pytest.mark.parametrize(("private", "expected"), [(True, [-0.8, -0.3, 0.8]), (False, [0, 0, 0])])
def test_without_sums_only_a_private_head_is_shifted_towards_rare_labels(private, expected):
    settings = calibration.get_default_settings(private)
    decisions = calibration.fit_decisions(
        np.array([]), NOISE_STDDEV, CENTRAL_LOGITS, expit(CENTRAL_LOGITS), "sigmoid", settings
    )
    assert [decision.shift for decision in decisions] == pytest.approx(expected, abs=1e-6)


def test_a_site_without_large_units_adds_no_noise_from_that_stratum():
    site_sums = np.zeros((2, *calibration.get_shape(3)))
    site_sums[0, 1] = 20
    with_noise = site_sums.copy()
    with_noise[1, 1, :3] = 5
    expected, actual = (
        calibration.fit_decisions(sums, NOISE_STDDEV, CENTRAL_LOGITS, expit(CENTRAL_LOGITS), "sigmoid")
        for sums in (site_sums, with_noise)
    )
    assert actual == expected
