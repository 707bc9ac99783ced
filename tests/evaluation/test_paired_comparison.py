import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics import jaccard_score

from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import DataSet, LabelledImage, Sample, get_image_key
from otoflow.evaluation.champion import find_baseline_model
from otoflow.evaluation.evaluate import compare_on_samples, compare_with_champion
from otoflow.evaluation.paired_comparison import ModelPairing
from otoflow.model.evaluation_results import compute_model_fingerprint
from otoflow.model.spec import Decision, ModelSpec
from otoflow.promotion.promote import promote_version

pytest_plugins = ["tests.plugins.mlflow_registry"]

LABELS = np.array(["normal", "cholesteatoma", "foreign_body", "acute_otitis_media"])


def create_spec(labels):
    return ModelSpec(recipe=Recipe(), taxonomy=Taxonomy.load(), decisions=dict.fromkeys(labels, Decision()))


PAIRING = ModelPairing.with_champion(create_spec(LABELS), create_spec(LABELS))


def create_sample(name, present, group=None, split="test", **fields):
    return Sample(image=name, source="a", present=tuple(present), group=group or name, split=split, **fields)


def test_the_gain_is_the_difference_of_scikit_learns_jaccards_on_shared_labels():
    targets, challenger_predictions, champion_predictions = np.random.default_rng(0).random((3, 50, 4)) > 0.6
    labels = np.array(["earwax_plug", *LABELS[1:]])  # Other findings would suppress `normal`.
    samples = [create_sample(str(row), labels[mask]) for row, mask in enumerate(targets)]
    order = [2, 0, 1]
    pairing = ModelPairing.with_champion(create_spec(labels), create_spec(labels[order]))
    comparison = compare_on_samples(
        pairing, samples, challenger_predictions * 1.0, champion_predictions[:, order] * 1.0
    )
    challenger_jaccard = jaccard_score(
        targets[:, :3], challenger_predictions[:, :3], average="samples", zero_division=1
    )
    champion_jaccard = jaccard_score(
        targets[:, :3], champion_predictions[:, :3], average="samples", zero_division=1
    )
    assert comparison.overall.value == pytest.approx(challenger_jaccard - champion_jaccard)
    assert comparison.recall.keys() == {"cholesteatoma", "foreign_body"}

    is_positive = targets[:, 1]
    win_count, loss_count = (
        (challenger_predictions[is_positive, 1] > champion_predictions[is_positive, 1]).sum(),
        (challenger_predictions[is_positive, 1] < champion_predictions[is_positive, 1]).sum(),
    )
    recall = comparison.recall["cholesteatoma"]
    assert recall.value == pytest.approx((win_count - loss_count) / is_positive.sum())
    assert recall.value / recall.error == pytest.approx(
        (win_count - loss_count) / np.sqrt(win_count + loss_count)
    )  # McNemar's.


def test_frames_of_one_ear_count_once_and_cells_not_assessed_not_at_all():
    samples = [create_sample(str(row), ["normal"], "ear") for row in range(20)] + [
        create_sample("other", ["normal"])
    ]
    samples.append(create_sample("unjudged", [], not_assessed=tuple(LABELS)))
    champion_predictions = np.tile([1.0, 0, 0, 0], (22, 1))
    comparison = compare_on_samples(
        PAIRING, samples, champion_predictions * (np.arange(22) == 20)[:, None], champion_predictions
    )
    assert (comparison.overall.value, comparison.overall.error, comparison.recall) == (-0.5, 0.5, {})


@pytest.mark.parametrize(
    ("prevalence", "expected_labels"),
    [([0.2, 0.5, 0.2, 0.1], ["cholesteatoma"]), ([0.9, 0.1, 0.8, 0], LABELS[[0, 2]])],
)
def test_the_prior_gives_its_best_constant_answer(prevalence, expected_labels):
    assert ModelPairing.with_prior(create_spec(LABELS), np.array(prevalence)).prior_labels == tuple(
        expected_labels
    )


@given(arrays(bool, st.tuples(st.just(3), st.integers(1, 3), st.just(4))))
def test_no_unit_moves_a_private_sum_by_more_than_one(cells):
    targets, challenger_predictions, champion_predictions = cells
    unit = [LabelledImage(image="", source="", present=tuple(LABELS[row])) for row in targets]
    for pairing in (PAIRING, ModelPairing.with_prior(create_spec(LABELS), np.ones(4) / 4)):
        vector = pairing.compute_contribution(unit, challenger_predictions * 1.0, champion_predictions * 1.0)
        assert vector.shape == (pairing.size,) and np.linalg.norm(vector) <= 1 + 1e-12
        exact = pairing.compare_exact_sums(
            {"a": pairing.compute_unit_sums(unit, challenger_predictions * 1.0, champion_predictions * 1.0)}
        ).overall
        released = pairing.compare_noised_sums({"a": (vector, 0)}).overall
        assert dict(released) == pytest.approx(dict(exact) | {"challenger_total": None})


def test_the_worst_case_unit_reaches_the_norm_bound():
    unit = [LabelledImage(image="", source="", present=tuple(LABELS[1:]))]
    vector = PAIRING.compute_contribution(unit, np.array([[0.0, 1, 1, 1]]), np.array([[1.0, 0, 0, 0]]))
    assert 0.95 < np.linalg.norm(vector) <= 1


def test_a_site_releases_true_positives_beside_the_gain_over_the_prior():
    pairing = ModelPairing.with_prior(create_spec(LABELS), np.array([0.7, 0.1, 0.1, 0.1]))
    cases = [("cholesteatoma", 1), ("cholesteatoma", 1), ("cholesteatoma", 0), ("normal", 2)]
    total = sum(
        pairing.compute_contribution([create_sample("", [label])], np.eye(4)[[answer]])
        for label, answer in cases
    )
    counts = pairing.compare_noised_sums({"a": (total, 1), "b": (total, 1)}).true_positives
    assert [count.value for count in counts.values()] == pytest.approx([4, 0, 0])
    assert counts["cholesteatoma"].noise_stddev == pytest.approx(2)

    legacy = pairing.compare_noised_sums({"a": (np.array([4, 1, 3]) * np.sqrt([0.15, 0.75, 0.1]), 1)})
    assert (legacy.overall.value, legacy.true_positives) == (pytest.approx(0.25), {})


def test_models_are_the_same_only_if_their_scores_and_thresholds_are():
    samples = [create_sample(str(row), ["normal"]) for row in range(5)]
    scores = np.random.default_rng(0).random((5, 4)) * [1, 1e-6, 1, 1]
    assert compare_on_samples(PAIRING, samples, scores, scores * (1 + 1e-5)).same_scores
    assert not compare_on_samples(PAIRING, samples, scores, scores * [1, 2, 1, 1]).same_scores
    zero_recall_spec = create_spec(LABELS).replace(
        decisions=create_spec(LABELS).decisions | {"cholesteatoma": Decision(threshold=1)}
    )
    assert not compare_on_samples(
        ModelPairing.with_champion(zero_recall_spec, create_spec(LABELS)), samples, scores, scores
    ).same_scores


def test_the_champion_is_scored_only_on_units_that_it_was_not_trained_on(sqlite_registry, store, jpeg):
    assert find_baseline_model(store, synthetic=False) is None
    champion_samples = [
        create_sample("a", [], split="train"),
        create_sample("b", [], split="validation", patients=("p",)),
        create_sample("c", []),
    ]
    dataset = DataSet(taxonomy=Taxonomy.load(), samples=tuple(champion_samples))
    dataset.save(store)
    promote_version(
        sqlite_registry.add_version(
            dataset=dataset.id, decisions=dict.fromkeys(LABELS[:3], Decision(threshold=1))
        )
    )
    baseline = find_baseline_model(store, synthetic=False)

    test_samples = [
        create_sample("a", ["normal"], "ear"),
        create_sample("a2", ["normal"], "ear"),
        create_sample("d", ["normal"], patients=("p",)),
    ]
    test_samples.append(create_sample("c", ["normal"]))
    store.write(get_image_key("c"), jpeg)  # Reading any other would fail.
    scores = np.zeros((4, 4))
    scores[3, 0] = 1
    comparison = compare_with_champion(store, baseline, create_spec(LABELS), test_samples, scores)
    assert (comparison.rival, comparison.overall.value) == (compute_model_fingerprint(baseline.model.spec), 1)
    assert comparison.held_out
    assert (
        compare_with_champion(store, baseline, create_spec(LABELS), test_samples[:3], scores[:3]).overall
        is None
    )

    store.delete("datasets")
    baseline_without_dataset = find_baseline_model(store, synthetic=False)
    assert not compare_with_champion(
        store, baseline_without_dataset, create_spec(LABELS), test_samples[3:], scores[3:]
    ).held_out


def test_a_synthetic_or_damaged_champion_is_not_a_baseline(sqlite_registry, store, tmp_path):
    promote_version(sqlite_registry.add_version(synthetic=True))
    assert find_baseline_model(store, synthetic=True) and not find_baseline_model(store, synthetic=False)
    sqlite_registry.overwrite_file("1", "model.onnx", b"cut short", tmp_path)
    assert not find_baseline_model(store, synthetic=True)
