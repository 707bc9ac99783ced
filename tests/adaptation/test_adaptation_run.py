"""Adapting the generated model to a generated third hospital."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest

from otoflow.adaptation.fitting import MAX_IMAGE_COUNT, InsufficientDataError, check_samples, fit_adaptation
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import Sample
from otoflow.data.synthetic import CAMERAS, render_ear_image
from otoflow.errors import OtoflowError
from otoflow.model.adaptation import (
    ADAPTATION_REPORT_FILE,
    Adaptations,
    LocalAdaptationError,
    SiteModel,
    read_adaptations,
)
from otoflow.model.directory import ADAPTATIONS_FILE, CARD_FILE, ModelDirectory
from otoflow.model.evaluation_results import compute_base_fingerprint, compute_model_fingerprint
from otoflow.model.heat_maps import HeatMapGenerator
from otoflow.model.input_filter import ReviewReason
from otoflow.model.predictor import Predictor
from otoflow.model.spec import PrivacyGuarantee
from otoflow.monitoring.drift_monitor import DriftMonitor
from otoflow.monitoring.federation_status import BUDGETS_PREFIX, SiteBudget
from otoflow.operations.adaptation_run import AdaptationRequest, adapt_model, write_adapted_model

NEW_LABEL = "serous_otitis_media"
FINDINGS = [["normal"], [NEW_LABEL], ["acute_otitis_media"], ["tympanic_perforation"]]


@pytest.fixture(scope="module")
def base_predictor(model):
    return Predictor(model)


@pytest.fixture(scope="module")
def adapted_predictor(adaptation_result):
    return Predictor(adaptation_result.model)


def read_image(predictor, data):
    return predictor.run_inference(predictor.decode_image(data))


def create_sample(index, *labels):
    return Sample(image=str(index), source="east", present=labels, group=str(index), split="train")


@pytest.fixture(scope="module")
def unseen_ears(base_predictor):
    """24 pairs of labels and inference output, from the new site's camera."""
    return [
        (labels, read_image(base_predictor, render_ear_image(labels, 5000 + index, camera=CAMERAS["east"])))
        for index, labels in enumerate(FINDINGS * 6)
    ]


@pytest.fixture(scope="module")
def training_ears(base_predictor, east_source):
    """The samples and inference outputs of the source `east_source`."""
    rows = list(csv.DictReader((east_source / "labels.csv").read_text().splitlines()))
    samples = [create_sample(index, *row["labels"].split(";")) for index, row in enumerate(rows)]
    return samples, [read_image(base_predictor, (east_source / row["image"]).read_bytes()) for row in rows]


def test_the_site_gets_correct_answers_with_its_new_finding_where_it_got_reviews(
    base_predictor, adapted_predictor, unseen_ears
):
    before = [base_predictor.postprocess_output(output, "east") for _, output in unseen_ears]
    assert {(prediction.review_reason, prediction.site_validated) for prediction in before} == {
        (ReviewReason.UNFAMILIAR, False)
    }
    assert NEW_LABEL in before[0].not_assessed

    after = [adapted_predictor.postprocess_output(output, "EAST") for _, output in unseen_ears]
    assert (
        sum(prediction.labels == labels for prediction, (labels, _) in zip(after, unseen_ears, strict=True))
        >= 21
    )
    assert after[0].site_validated and NEW_LABEL not in after[0].not_assessed


@pytest.mark.parametrize("site", [None, "north", "unknown"])
def test_other_sites_answers_do_not_change(base_predictor, adapted_predictor, unseen_ears, jpeg, site):
    for output in (read_image(base_predictor, jpeg), unseen_ears[1][1]):
        assert adapted_predictor.postprocess_output(output, site) == base_predictor.postprocess_output(
            output, site
        )


def test_a_label_without_a_head_keeps_its_score_and_threshold(
    base_predictor, adapted_predictor, adaptation_result, unseen_ears
):
    unchanged_labels = set(base_predictor.spec.labels) - {
        *adaptation_result.adaptation.heads,
        *adaptation_result.adaptation.score_shifts,
    }
    _, output = unseen_ears[3]
    assert "tympanic_perforation" in unchanged_labels
    for label in unchanged_labels:
        assert (
            adapted_predictor.postprocess_output(output, "east").scores[label]
            == base_predictor.postprocess_output(output).scores[label]
        )
        assert adapted_predictor.get_spec("east").decisions[label] == base_predictor.spec.decisions[label]


@pytest.mark.parametrize("shift", [-6, 3])
def test_a_score_shift_changes_no_decision(base_predictor, adaptation_result, shift):
    shifts = dict.fromkeys(base_predictor.spec.labels, shift)
    site_model = SiteModel(
        base_predictor.spec, adaptation_result.adaptation.replace(heads={}, score_shifts=shifts)
    )
    logits = np.random.default_rng(0).normal(-2, 6, (500, len(shifts)))
    scores, base_scores = (
        site_model.compute_scores(logits, np.zeros((500, 1))),
        base_predictor.spec.compute_scores(logits),
    )
    assert np.sign(scores.mean() - base_scores.mean()) == np.sign(shift)
    np.testing.assert_array_equal(
        site_model.spec.select_findings(scores), base_predictor.spec.select_findings(base_scores)
    )


def test_the_evidence_counts_answers_before_and_after(adaptation_result, training_ears):
    samples, adaptation = training_ears[0], adaptation_result.adaptation
    before, after = adaptation.answers_before, adaptation.answers_after
    assert before.images == before.needs_review == after.images == 40
    assert after.abnormal_images == sum(sample.present != ("normal",) for sample in samples)
    assert after.needs_review <= 4
    counts = adaptation.evidence.overall.labels[NEW_LABEL].counts
    assert counts.recall.total == sum(NEW_LABEL in sample.present for sample in samples)
    assert adaptation.before.labels[NEW_LABEL].counts.false_negatives == counts.recall.total
    for name in (CARD_FILE, ADAPTATION_REPORT_FILE):
        assert "40/40" in adaptation_result.model.read(name).decode()


def test_shuffled_labels_show_no_gain_in_cross_validation(base_predictor, training_ears):
    samples, outputs = training_ears
    order = np.random.default_rng(0).permutation(len(samples))
    adaptation = fit_adaptation(base_predictor, "east", [samples[index] for index in order], outputs)
    assert adaptation.evidence.overall.metrics["samples_jaccard"].value < 0.35
    assert NEW_LABEL not in adaptation.heads


def test_images_like_the_unlabelable_ones_are_sent_for_review(base_predictor, training_ears, unseen_ears):
    def read_obstructed_ear(index):
        pixels = base_predictor.decode_image(
            render_ear_image(FINDINGS[index % 4], 7000 + index, camera=CAMERAS["east"])
        ).copy()
        pixels[:, 90 + index : 98 + index] = 60
        return base_predictor.run_inference(pixels)

    samples, outputs = training_ears
    samples = samples + [create_sample(100 + index, "unlabelable") for index in range(8)]
    adaptation = fit_adaptation(
        base_predictor, "east", samples, outputs + list(map(read_obstructed_ear, range(8)))
    )
    site_model = SiteModel(base_predictor.spec, adaptation)
    reasons = {
        base_predictor.apply_site_model(read_obstructed_ear(index), site_model).review_reason
        for index in range(8, 12)
    }
    assert reasons == {ReviewReason.UNLABELABLE}
    assert (
        sum(base_predictor.apply_site_model(output, site_model).needs_review for _, output in unseen_ears)
        <= 3
    )
    assert "unlabelable" not in site_model.spec.labels
    assert (adaptation.answers_after.images, adaptation.answers_after.unlabelable_reviewed) == (40, 8)


def test_an_adapted_heat_map_averages_to_the_logit_of_its_head(
    adapted_predictor, adaptation_result, unseen_ears
):
    site_model, (_, output) = adapted_predictor.get_site_model("east"), unseen_ears[1]
    heat_maps = HeatMapGenerator(adaptation_result.model)
    maps = dict(
        zip(site_model.spec.labels, heat_maps.compute_heat_maps(output.pixels, site_model), strict=True)
    )
    score = adapted_predictor.postprocess_output(output, "east").scores[NEW_LABEL]
    expected = np.log(score / (1 - score)) - adaptation_result.adaptation.heads[NEW_LABEL].bias
    assert maps[NEW_LABEL].mean() == pytest.approx(expected, abs=0.01)
    index = adapted_predictor.spec.labels.index("tympanic_perforation")
    np.testing.assert_allclose(
        maps["tympanic_perforation"], heat_maps.compute_heat_maps(output.pixels)[index], atol=1e-3
    )


def test_drift_uses_the_adaptation_as_the_sites_reference(
    base_predictor, adapted_predictor, training_ears, store
):
    reports = []
    for predictor in (base_predictor, adapted_predictor):
        monitor = DriftMonitor(store)
        monitor.set_model(predictor.spec, predictor.reference)
        for output in training_ears[1]:
            monitor.observe_image("east", predictor.spec, output)
        reports.append(monitor.compute_reports()["east"])
    before, after = reports
    assert (after.reference, after.status) == ("East", "steady")
    assert after.signals["embedding"].score < before.signals["embedding"].score / 2


def test_a_softmax_base_model_still_reports_one_class(
    base_predictor, training_ears, unseen_ears, monkeypatch
):
    monkeypatch.setattr(
        base_predictor,
        "spec",
        base_predictor.spec.replace(recipe=base_predictor.spec.recipe.replace(output="softmax"), suspicion=0),
    )
    site_model = SiteModel(base_predictor.spec, fit_adaptation(base_predictor, "east", *training_ears))
    predictions = [base_predictor.apply_site_model(output, site_model) for _, output in unseen_ears[:8]]
    assert [sum(prediction.scores.values()) for prediction in predictions] == pytest.approx([1] * 8)
    assert {len(prediction.labels) for prediction in predictions if not prediction.needs_review} == {1}
    assert NEW_LABEL in predictions[0].scores


def test_adapting_replaces_only_the_same_sites_adaptation(model, adaptation_result, tmp_path):
    west = adaptation_result.adaptation.replace(site="west", heads={})
    two_site_model = write_adapted_model(adaptation_result.model, west, [], tmp_path / "both")
    replaced = write_adapted_model(
        two_site_model, adaptation_result.adaptation.replace(site="WEST"), [], tmp_path / "replaced"
    )
    assert [adaptation.site for adaptation in read_adaptations(replaced).values()] == ["East", "WEST"]
    assert (
        read_adaptations(two_site_model)["east"].compute_fingerprint()
        == adaptation_result.adaptation.compute_fingerprint()
    )
    assert replaced.read(CARD_FILE).decode().count("## Site adaptations") == 1
    assert (
        len(
            {
                compute_model_fingerprint(version.spec)
                for version in (model, adaptation_result.model, two_site_model, replaced)
            }
        )
        == 4
    )
    assert compute_base_fingerprint(replaced.spec) == compute_model_fingerprint(model.spec)


def test_a_newer_format_and_a_head_of_the_wrong_width_are_refused(adaptation_result, tmp_path):
    document = json.loads(adaptation_result.model.read(ADAPTATIONS_FILE)) | {
        "format_version": Adaptations.VERSION + 1
    }
    with pytest.raises(OtoflowError, match="upgrade otoflow"):
        Adaptations.from_json(json.dumps(document).encode(), ADAPTATIONS_FILE)
    head = adaptation_result.adaptation.heads[NEW_LABEL]
    damaged = adaptation_result.adaptation.replace(
        heads={NEW_LABEL: head.replace(weights=head.weights.from_array([1, 2]))}
    )
    with pytest.raises(OtoflowError, match="cannot be run"):
        Predictor(write_adapted_model(adaptation_result.model, damaged, [], tmp_path))


@pytest.mark.parametrize(
    ("label_counts", "message"),
    [
        ({"normal": 10, "otorrhea": 9}, "at least 20 patients or groups, and there are 19"),
        ({"normal": 10, "unlabelable": 30}, "there are 10"),
        ({"normal": 46, "otorrhea": 4}, "no label is present in 5"),
    ],
)
def test_too_little_data_is_refused(label_counts, message):
    labels = [label for label, count in label_counts.items() for _ in range(count)]
    with pytest.raises(InsufficientDataError, match=message):
        check_samples([create_sample(*pair) for pair in enumerate(labels)], Taxonomy.load())


def test_too_many_images_are_refused():
    with pytest.raises(OtoflowError, match="otoflow run"):
        check_samples([create_sample(0, "normal")] * (MAX_IMAGE_COUNT + 1), Taxonomy.load())


@pytest.mark.parametrize("site", ["", "a b", "../east", "east\n", "x" * 64])
def test_an_invalid_site_name_is_refused(model, east_source, tmp_path, site):
    with pytest.raises(OtoflowError, match="is not a site name"):
        adapt_model(model, AdaptationRequest(site, [str(east_source)]), tmp_path)


def test_a_local_adaptation_stores_nothing(adaptation_result, adapted_home):
    assert adaptation_result.adaptation.dataset is None
    assert not adapted_home.exists()


def test_a_local_only_adaptation_is_refused_before_an_image_is_stored(
    model, adaptation_result, east_source, store, home, tmp_path
):
    def check_refusal(base_model, site, message):
        with pytest.raises(LocalAdaptationError, match=f"{message}.*--output"):
            adapt_model(base_model, AdaptationRequest(site, [str(east_source)]), tmp_path / "output")
        assert not store.keys("images")

    private = model.spec.replace(privacy=PrivacyGuarantee(epsilon=8, delta=1e-5, unit="patient"))
    check_refusal(replace(model, spec=private), "east", "the model is differentially private")
    check_refusal(adaptation_result.model, "west", "the adaptation to East was made with --output")
    store.write(
        f"{BUDGETS_PREFIX}/remote.json",
        SiteBudget(site="remote", epsilon_spent=3, epsilon_budget=8).to_json(),
    )
    check_refusal(model, "Remote", "remote is a private federated site")
    (home / "sites/clinic").mkdir(parents=True)
    policy = {
        "name": "clinic",
        "source": str(east_source),
        "store": "store",
        "ledger": "ledger.db",
        "epsilon_budget": 8,
    }
    (home / "sites/clinic/policy.yaml").write_text(json.dumps(policy))
    check_refusal(model, "another-name", "clinic is a private federated site")


def test_register_refuses_a_local_adaptation(adaptation_result, home):
    from otoflow.registry.register import register_version

    with pytest.raises(LocalAdaptationError):
        register_version(ModelDirectory.open(adaptation_result.model.path))
    assert not home.exists()
