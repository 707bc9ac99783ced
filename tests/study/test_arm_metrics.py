import numpy as np
import pytest
from sklearn import metrics

from otoflow.study.arm_metrics import ArmScorer
from otoflow.study.trials import TrialResult


def generate_trial_results(scorer, seed, skill=0.4):
    rng = np.random.default_rng(seed)
    for rows in np.array_split(np.random.default_rng(0).permutation(len(scorer.targets)), 3):
        scores = rng.random(scorer.targets[rows].shape) * (1 - skill) + skill * np.nan_to_num(
            scorer.targets[rows]
        )
        yield TrialResult(rows=rows.tolist(), scores=scores.tolist(), found=(scores > 0.5).tolist())


def test_exclusive_metrics_match_scikit_learn(create_cohort):
    scorer = ArmScorer(create_cohort(80))
    arm = scorer.create_arm(list(generate_trial_results(scorer, 1, 0.2)))
    target_labels, top_labels = arm.targets.argmax(1), arm.scores.argmax(1)
    assert arm.overall_metrics["top_accuracy"].value == pytest.approx(
        metrics.accuracy_score(target_labels, top_labels)
    )
    assert arm.overall_metrics["top_macro_f1"].value == pytest.approx(
        metrics.f1_score(target_labels, top_labels, average="macro")
    )
    assert (
        arm.compute_confusion_matrix().tolist()
        == metrics.confusion_matrix(target_labels, top_labels).tolist()
    )
    north = arm.select_hospital("north")
    assert 0 < north.image_count < arm.image_count
    assert north.metrics_by_label["normal"]["auroc"].value == pytest.approx(
        metrics.roc_auc_score(1 - north.targets[:, 0], 1 - north.scores[:, 0])
    )


def test_multilabel_metrics_by_fold_match_scikit_learn(create_cohort):
    scorer = ArmScorer(create_cohort(80, exclusive=False))
    arm = scorer.create_arm(folds := list(generate_trial_results(scorer, 1)))
    assert "top_accuracy" not in arm.overall_metrics
    assert arm.metrics_by_trial["samples_jaccard"] == pytest.approx(
        [
            metrics.jaccard_score(
                scorer.targets[list(fold.rows)], np.array(fold.found), average="samples", zero_division=1
            )
            for fold in folds
        ]
    )
    assert arm.estimate_label_mean("auroc", scorer.cohort.labels[:2]).value == pytest.approx(
        metrics.roc_auc_score(arm.targets[:, :2], arm.scores[:, :2])
    )


def test_an_uncertain_image_is_excluded_from_accuracy(create_cohort):
    cohort = create_cohort(30)
    uncertain_samples = [
        sample.replace(present=(), not_assessed=("normal", "earwax_plug")) for sample in cohort.samples[:9]
    ]
    scorer = ArmScorer(
        cohort.replace(dataset=cohort.dataset.replace(samples=[*uncertain_samples, *cohort.samples[9:]]))
    )
    assert (
        scorer.create_arm(list(generate_trial_results(scorer, 1, 0.9))).overall_metrics["top_accuracy"].value
        == 1
    )


def test_differences_are_paired_and_repeats_do_not_narrow_an_interval(create_cohort):
    scorer = ArmScorer(create_cohort(80))
    folds = list(generate_trial_results(scorer, 1, 0.2))
    single_arm, repeated_arm = scorer.create_arm(folds), scorer.create_arm(folds * 3)
    assert dict(repeated_arm.overall_metrics["top_accuracy"]) == pytest.approx(
        dict(single_arm.overall_metrics["top_accuracy"])
    )
    assert dict(repeated_arm.estimate_difference(single_arm, "top_accuracy")) == pytest.approx(
        {"value": 0, "low": 0, "high": 0}
    )
    assert repeated_arm.count_support("normal") == single_arm.count_support("normal")
