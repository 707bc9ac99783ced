import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import f1_score, jaccard_score, recall_score, roc_auc_score

from otoflow.config.taxonomy import Taxonomy
from otoflow.federation.statistics import evaluation_statistics
from otoflow.metrics.classification import compute_calibration_error
from otoflow.model.spec import Decision, ModelSpec

LABELS = ("normal", "earwax_plug", "otorrhea")
PREVALENCE = np.array([0.5, 0.25, 0.1])


def generate_patients(patient_count, rng):
    """Return logits, targets and unit sizes. Positive and negative logits are normal, with means 2.5
    apart.
    """
    targets = (rng.random((patient_count, 3)) < PREVALENCE).astype(np.float32)
    return rng.normal(2.5 * targets - 1.5), targets, np.ones(patient_count, int)


@pytest.fixture
def spec(recipe):
    return ModelSpec(recipe=recipe, taxonomy=Taxonomy.load(), decisions=dict.fromkeys(LABELS, Decision()))


def simulate_evaluation(plan, spec, patient_count, rng):
    logits, targets, unit_sizes = generate_patients(patient_count, rng)
    sums = evaluation_statistics.measure_sums(spec, expit(logits), targets, unit_sizes, plan.private)
    released = {
        name: rng.normal(clipped_sum.total, plan.statistic_noise[name] * clipped_sum.clip_norm)
        for name, clipped_sum in sums.items()
    }
    return (
        evaluation_statistics.compute_evaluation_results(plan, LABELS, {"north": released}, {"north": ()}),
        logits,
        targets,
    )


def test_without_noise_the_metrics_match_scikit_learn(plan, spec):
    result, logits, targets = simulate_evaluation(plan(epsilon=None), spec, 500, np.random.default_rng(0))
    metrics, predicted = result.overall.metrics, spec.select_findings(expit(logits))
    assert metrics["macro_f1"].value == pytest.approx(f1_score(targets, predicted, average="macro"))
    assert metrics["micro_f1"].value == pytest.approx(f1_score(targets, predicted, average="micro"))
    jaccard = jaccard_score(targets, predicted, average="samples", zero_division=1)
    assert metrics["samples_jaccard"].value == pytest.approx(jaccard)
    assert metrics["macro_auroc"].value == pytest.approx(roc_auc_score(targets, logits), abs=0.005)
    assert "No test figures arrived from south" in result.method


@pytest.mark.parametrize("epsilon", [1, 8])
def test_intervals_cover_the_true_values_under_noise(plan, spec, epsilon, monkeypatch):
    monkeypatch.setattr(evaluation_statistics, "SAMPLE_COUNT", 300)
    rng = np.random.default_rng(0)
    logits, targets, _ = generate_patients(50_000, rng)
    predicted = spec.select_findings(expit(logits))
    true_values = [
        f1_score(targets, predicted, average="macro"),
        (predicted == targets).all(1).mean(),
        roc_auc_score(targets, logits),
        recall_score(targets[:, 2], predicted[:, 2]),
    ]
    covered, run_plan = [], plan(epsilon=epsilon)
    for _ in range(60):
        result = simulate_evaluation(run_plan, spec, 100, rng)[0].overall
        estimates = [result.metrics.get(name) for name in ("macro_f1", "exact_match", "macro_auroc")]
        estimates.append(result.labels["otorrhea"].metrics.get("recall"))
        covered.append(
            [
                not estimate or estimate.low <= true_value <= estimate.high
                for estimate, true_value in zip(estimates, true_values, strict=True)
            ]
        )
    assert np.mean(covered, 0).min() >= 0.88


def test_noise_widens_the_intervals(plan, spec):
    widths = []
    for epsilon in (None, 8, 1):
        result = simulate_evaluation(plan(epsilon=epsilon), spec, 200, np.random.default_rng(0))[0]
        micro_f1 = result.overall.metrics["micro_f1"]
        widths.append(micro_f1.high - micro_f1.low)
    assert widths == sorted(widths) and widths[2] > 2 * widths[0]


def test_the_calibration_error_is_exact_without_noise_and_covered_with_it(plan, spec):
    exact, logits, targets = simulate_evaluation(plan(epsilon=None), spec, 4000, np.random.default_rng(0))
    noised = simulate_evaluation(plan(), spec, 4000, np.random.default_rng(0))[0]
    for column, label in enumerate(LABELS):
        [expected] = compute_calibration_error(
            targets[:, column], expit(logits[:, column]), np.ones((1, 4000))
        )
        assert exact.overall.labels[label].calibration_error.value == pytest.approx(expected, abs=0.005)
        estimate = noised.overall.labels[label].calibration_error
        assert estimate.low <= expected <= estimate.high < estimate.low + 0.08


def test_confusion_counts_report_their_noise_stddev(plan, spec):
    result, logits, targets = simulate_evaluation(plan(), spec, 500, np.random.default_rng(0))
    counts = result.overall.labels["otorrhea"].counts
    assert counts.noise_stddev[0] == pytest.approx(1.5 * plan().statistic_noise["outcomes"])
    assert counts.true_positives == pytest.approx(targets[logits[:, 2] >= 0, 2].sum(), abs=6)
