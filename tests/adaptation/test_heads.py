"""Heads on Gaussian embeddings, in which it is known what can be learnt."""

import numpy as np
import pytest

from otoflow.adaptation.heads import fit_heads, fit_score_shift, fit_unlabelable_head
from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.model.spec import Decision, ModelSpec

LABEL = "earwax_plug"
SPEC = ModelSpec(recipe=Recipe(), taxonomy=Taxonomy.load(), decisions={LABEL: Decision()})


def draw_images(seed, separation, count=60):
    """Return embeddings, 0/1 targets and groups. The first 20 of 200 features depend on the target."""
    rng = np.random.default_rng(seed)
    targets = (np.arange(count) % 3 == 0).astype(np.float32)
    embeddings = rng.normal(size=(count, 200)).astype(np.float32)
    embeddings[:, :20] += separation * targets[:, None]
    return embeddings, targets, np.arange(count).astype(str)


def fit_one_label(label, embeddings, targets, groups, base_scores=None):
    base_scores = np.full(len(targets), 0.1) if base_scores is None else base_scores
    return fit_heads(SPEC, [label], embeddings, base_scores[:, None], targets[:, None], groups)


def test_a_label_that_the_base_model_decides_without_error_gets_no_head():
    embeddings, targets, groups = draw_images(0, separation=2)
    assert fit_one_label(LABEL, embeddings, targets, groups, 0.1 + 0.8 * targets) == {}
    assert list(fit_one_label(LABEL, embeddings, targets, groups)) == [LABEL]


def test_targets_that_are_noise_rarely_get_a_head():
    head_counts = [len(fit_one_label("otorrhea", *draw_images(seed, separation=0))) for seed in range(40)]
    assert sum(head_counts) <= 5


def test_frames_of_one_group_do_not_leak_into_held_out_predictions():
    head_counts = []
    for seed in range(20):
        frames = [np.repeat(values, 4, 0) for values in draw_images(seed, separation=0, count=30)]
        head_counts.append(len(fit_one_label("otorrhea", *frames)))
    assert sum(head_counts) <= 3


def test_scores_are_calibrated_on_new_images():
    head = fit_one_label("otorrhea", *draw_images(1, separation=0.7, count=120))["otorrhea"]
    embeddings, targets, _ = draw_images(2, separation=0.7, count=3000)
    scores = head.compute_scores(embeddings)
    for mask in (scores < 0.2, (scores >= 0.2) & (scores < 0.6), scores >= 0.6):
        assert scores[mask].mean() == pytest.approx(targets[mask].mean(), abs=0.12)


def test_images_on_which_a_label_was_not_assessed_do_not_change_its_head():
    embeddings, targets, groups = draw_images(3, separation=2, count=90)
    targets[60:] = np.nan
    expected = fit_one_label("otorrhea", embeddings[:60], targets[:60], groups[:60])
    assert expected and fit_one_label("otorrhea", embeddings, targets, groups) == expected


def test_normal_is_decided_on_few_abnormal_ears_where_the_two_are_hard_to_separate():
    rates = []
    for seed in range(10):
        embeddings, targets, groups = draw_images(seed, separation=0.5, count=90)
        head = fit_one_label("normal", embeddings, 1 - targets, groups)["normal"]
        embeddings, targets, _ = draw_images(100 + seed, separation=0.5, count=600)
        rates.append((head.compute_scores(embeddings[targets == 1]) >= head.threshold).mean())
    assert np.mean(rates) < 0.16


def test_only_miscalibrated_scores_are_shifted():
    groups, scores = np.arange(500).astype(str), np.full(500, 0.5)
    assert fit_score_shift(scores, np.arange(500) % 2 * 1.0, groups) == 0
    assert fit_score_shift(scores, np.full(500, np.nan), groups) == 0
    assert fit_score_shift(scores, (np.arange(500) % 5 == 0) * 1.0, groups) == pytest.approx(
        np.log(1 / 4), abs=0.02
    )


@pytest.mark.parametrize(("separation", "min_recall"), [(2, 0.95), (0, 0)])
def test_the_unlabelable_head_flags_few_other_images(separation, min_recall):
    embeddings, targets, groups = draw_images(4, separation)
    head = fit_unlabelable_head(embeddings, targets == 1, groups)
    embeddings, targets, _ = draw_images(5, separation, count=3000)
    is_flagged = head.compute_scores(embeddings) >= head.threshold
    assert is_flagged[targets == 0].mean() < 0.08
    assert is_flagged[targets == 1].mean() >= min_recall
