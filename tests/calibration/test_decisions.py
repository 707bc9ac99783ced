from itertools import product

import numpy as np
import pytest
from scipy.special import expit, logit, softmax
from sklearn.metrics import f1_score

from otoflow.calibration.decisions import fit_decisions
from otoflow.calibration.probabilities import fit_calibration
from otoflow.calibration.thresholds import tune_threshold
from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import DataSet, Sample
from otoflow.model.spec import penalise_normal_logit
from otoflow.training.label_selection import create_draft_spec


def create_groups(count):
    return [str(number) for number in range(count)]


@pytest.mark.parametrize("output", ["sigmoid", "softmax"])
def test_calibration_recovers_the_true_probabilities(output):
    rng = np.random.default_rng(0)
    true_logits = rng.normal([0, -1, -2], 2, (5000, 3))
    activation = expit if output == "sigmoid" else lambda values: softmax(values, axis=1)
    probabilities = activation(true_logits)
    targets = (
        rng.random(probabilities.shape) < probabilities
        if output == "sigmoid"
        else rng.multinomial(1, probabilities)
    )
    distorted = 2.5 * true_logits + [1, 2, 4]
    calibration = fit_calibration(
        distorted, targets.astype(np.float32), create_groups(5000), targets.mean(0), output, np.zeros(3, bool)
    )
    assert np.abs(activation(distorted) - probabilities).mean() > 0.1
    assert np.abs(activation(calibration(distorted)) - probabilities).mean() < 0.015


def test_a_label_missing_from_validation_is_not_pushed_to_zero():
    rng = np.random.default_rng(0)
    targets = np.column_stack([rng.random(100) < 0.5, np.zeros(100)]).astype(np.float32)
    logits = rng.normal(6 * targets - [3, 5])
    calibration = fit_calibration(
        logits, targets, create_groups(100), np.array([0.5, 0.02]), "sigmoid", np.zeros(2, bool)
    )
    assert expit(calibration(np.array([0, 4])))[1] > 0.5


def test_cells_that_were_not_assessed_do_not_move_calibration():
    rng = np.random.default_rng(0)
    targets = (rng.random((200, 2)) < 0.3).astype(np.float32)
    logits = rng.normal(targets)
    targets[:100, 1] = np.nan
    altered = np.where(np.isnan(targets), 9, logits)
    first, second = (
        fit_calibration(values, targets, create_groups(200), np.full(2, 0.3), "sigmoid", np.zeros(2, bool))
        for values in (logits, altered)
    )
    np.testing.assert_allclose(first(logits), second(logits))


def test_the_normal_penalty_lowers_only_the_normal_logit():
    logits = np.random.default_rng(0).normal(0, 8, (50, 4))
    penalised = penalise_normal_logit(logits, np.arange(4) == 1, 1)
    np.testing.assert_array_equal(penalised[:, [0, 2, 3]], logits[:, [0, 2, 3]])
    np.testing.assert_allclose(penalised[:, 1], logits[:, 1] - np.log1p(np.exp(logits[:, [0, 2, 3]]).sum(1)))


def fit_spec(mixed_split=None, recipe="default"):
    """Return a spec fitted to single-label ears, and one in the split `mixed_split` that is normal with
    wax.
    """
    labels = ["normal", "earwax_plug", "tympanic_perforation"]
    samples = [
        Sample(image=f"{index:064x}", source="a", present=(label,), group=str(index), split=split)
        for index, (split, label) in enumerate(product(["train", "validation"], labels * 20))
    ]
    if mixed_split:
        first = next(row for row, sample in enumerate(samples) if sample.split == mixed_split)
        samples[first] = samples[first].replace(present=tuple(labels[:2]))
    dataset = DataSet(taxonomy=Taxonomy.load(), samples=samples)
    spec = create_draft_spec(dataset, Recipe.load(recipe), ["train"])
    return fit_decisions(spec, dataset, np.tile(6 * np.eye(3) - 3, (20, 1)))


def test_a_finding_counts_against_normal_unless_an_ear_had_both():
    score_alone, score_with_finding = fit_spec().compute_scores(np.array([[1.0, -3, -3], [1, 3, -3]]))[:, 0]
    assert score_alone > 0.5 > score_with_finding
    assert fit_spec("train").suspicion == fit_spec("validation").suspicion == 0
    assert fit_spec(recipe="output: softmax").suspicion == 0


def test_a_model_that_never_saw_two_findings_in_one_ear_still_reports_both():
    spec = fit_spec()
    assert spec.select_findings(spec.compute_scores(np.array([-3.0, 9, 2]))).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("seen_together", "finding", "keeps_normal"),
    [
        (None, "earwax_plug", False),
        ((), "earwax_plug", False),
        ((("earwax_plug", "tympanic_perforation"),), "earwax_plug", False),
        ((("earwax_plug", "normal"),), "earwax_plug", True),
        ((("normal", "tympanic_perforation"),), "tympanic_perforation", False),
        (None, "normal", True),
    ],
)
def test_normal_is_reported_only_beside_a_benign_finding_seen_with_it(seen_together, finding, keeps_normal):
    spec = fit_spec().replace(seen_together=seen_together)
    scores = np.isin(spec.labels, ["normal", finding]) * 0.99
    expected = {finding, "normal"} if keeps_normal else {finding}
    assert set(np.array(spec.labels)[spec.select_findings(scores)]) == expected
    assert spec.select_findings(np.stack([scores, [0.99, 0, 0]])).tolist() == [
        spec.select_findings(scores).tolist(),
        [True, False, False],
    ]


@pytest.mark.parametrize("recipe", ["default", "output: softmax"])
@pytest.mark.parametrize(("group_count", "is_assessed"), [(1, False), (4, False), (5, True)])
def test_a_label_needs_five_groups_however_many_frames_show_it(recipe, group_count, is_assessed):
    rows = [(label, f"{label}-{index}") for label in ("normal", "earwax_plug") for index in range(10)]
    rows += [("foreign_body", f"rare-{index % group_count}") for index in range(20)]
    samples = [
        Sample(image=f"{index:064x}", source="a", present=(label,), group=group, split="train")
        for index, (label, group) in enumerate(rows)
    ]
    spec = create_draft_spec(
        DataSet(taxonomy=Taxonomy.load(), samples=samples), Recipe.load(recipe), ["train"]
    )
    assert ("foreign_body" not in spec.not_assessed) == is_assessed


def draw_biased_label(seed, count, prevalence):
    rng = np.random.default_rng(seed)
    targets = (rng.random(count) < prevalence).astype(np.float32)
    return rng.normal(3 * targets + logit(0.6)), targets


def test_a_common_label_gets_a_threshold_that_does_better_on_new_images():
    threshold = tune_threshold(*draw_biased_label(0, 300, 0.3), create_groups(300))
    logits, targets = draw_biased_label(1, 5000, 0.3)
    assert f1_score(targets, logits >= threshold) > f1_score(targets, logits >= 0) + 0.2


def test_a_rare_label_keeps_its_threshold_however_many_frames_show_it():
    logits, targets = draw_biased_label(0, 300, 0.3)
    groups = [f"ill-{row % 9}" if is_positive else f"well-{row}" for row, is_positive in enumerate(targets)]
    assert tune_threshold(logits, targets, groups) is None


def test_an_optimal_default_threshold_is_not_tuned():
    targets = (np.arange(100) % 2).astype(np.float32)
    assert (
        tune_threshold(np.random.default_rng(0).normal(12 * targets - 6), targets, create_groups(100)) is None
    )
