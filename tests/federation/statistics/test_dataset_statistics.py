import numpy as np
import pytest

from otoflow.federation.statistics.dataset_statistics import SiteStatistics, choose_labels


def create_census(plan, counts, rng=None, declared_labels=(), not_assessed=()):
    positives = np.array([counts.get(label, 0.0) for label in plan.taxonomy.ids])
    if rng:
        positives = rng.normal(positives, plan.statistic_noise["labels"])
    return SiteStatistics.from_sums(
        plan, {"units": np.array([200.0]), "labels": positives}, not_assessed, declared_labels
    )


@pytest.mark.parametrize("epsilon", [0.5, 8])
def test_under_a_thousandth_of_runs_learn_a_label_that_no_site_has(plan, epsilon):
    run_plan, rng = plan(epsilon=epsilon), np.random.default_rng(0)
    counts = {"normal": 60, "earwax_plug": 20, "otorrhea": 15, "tympanosclerosis": 15}
    selections = [
        set(choose_labels(run_plan, [create_census(run_plan, counts, rng) for _ in range(2)]))
        for _ in range(4000)
    ]
    assert sum(bool(labels - counts.keys()) for labels in selections) <= 4
    if epsilon == 8:
        assert np.mean([labels == counts.keys() for labels in selections]) > 0.99


def test_declared_labels_are_learnt_whatever_their_counts(plan):
    run_plan = plan()
    north = create_census(run_plan, {"stenosis": 50}, declared_labels=("normal", "otorrhea"))
    south = create_census(run_plan, {"earwax_plug": 50, "osteomas": 6})
    assert set(choose_labels(run_plan, [north])) == {"normal", "otorrhea"}
    assert set(choose_labels(run_plan, [north, south])) == {"normal", "otorrhea", "earwax_plug"}


def test_a_continued_model_keeps_the_labels_that_a_site_assesses(plan):
    run_plan = plan()
    site = create_census(run_plan, {"normal": 50}, not_assessed=("stenosis",))
    assert set(choose_labels(run_plan, [site], ("otorrhea", "stenosis"))) == {"normal", "otorrhea"}


def test_an_exact_count_needs_five_units(plan):
    run_plan = plan(epsilon=None)
    site = create_census(run_plan, {"normal": 50, "otorrhea": 5, "stenosis": 4})
    assert set(choose_labels(run_plan, [site])) == {"normal", "otorrhea"}
