"""Complete runs, up to a model directory that the predictor serves."""

import keras
import numpy as np
import pytest

from otoflow.config.recipe import Recipe, TrainingStage
from otoflow.data.dataset import get_image_key
from otoflow.data.site_manifest import SITE_MANIFEST_KEY, SiteManifest
from otoflow.errors import OtoflowError
from otoflow.federation.client.dataset import SiteDataset
from otoflow.federation.protocol.plan import FederationSettings, Plan
from otoflow.federation.server.coordinator import coordinate_run, run_training_rounds
from otoflow.federation.server.initialization import find_training_sites
from otoflow.federation.server.model_export import write_version
from otoflow.federation.server.queries import query_evaluation
from otoflow.federation.server.site_connection import SiteConnection
from otoflow.model.directory import CARD_FILE
from otoflow.model.evaluation_results import Evidence, TrainingHistory, compute_model_fingerprint
from otoflow.model.predictor import Predictor
from otoflow.model.spec import PrivacyGuarantee
from otoflow.networks.build import build_encoder
from otoflow.networks.keras_conversion import read_network
from otoflow.privacy.gradients import flatten_variables
from otoflow.storage.store import open_store


def test_a_private_version_is_served_then_used_as_initial_model_and_champion(
    plan, transport, policies, store, tmp_path, jpeg
):
    network = coordinate_run(plan(), transport, store).network
    model = write_version(store, "run", tmp_path / "model")
    model.verify_checksums()
    assert model.spec.privacy == PrivacyGuarantee(epsilon=8, delta=1e-5, unit="patient")
    assert model.spec.dataset is None and model.spec.seen_together is None and model.spec.synthetic
    assert "ε = 8" in model.read(CARD_FILE).decode()
    assert len(TrainingHistory.from_model(model).curves["loss"]) == 3
    evidence = Evidence.from_model(model)
    assert list(evidence.sources) == ["north", "south"] and evidence.over_prior.overall.error > 0

    predictor = Predictor(model)
    inference_output = predictor.run_inference(predictor.decode_image(jpeg))
    np.testing.assert_allclose(
        inference_output.logits, network.compute_logits(inference_output.embedding), atol=2e-3
    )
    manifest = SiteManifest.read(open_store(policies["north"].store))
    private_identifiers = [
        *manifest.pictures,
        *(entry.image for unit_images in manifest.pictures.values() for entry in unit_images),
        "patient-0",
    ]
    exported_bytes = b"".join(
        model.read(name) for name in model.spec.files if not name.endswith((".onnx", ".keras"))
    )
    exported_bytes += b"".join(map(store.read, store.keys("federation")))
    assert not [entry for entry in private_identifiers if entry.encode() in exported_bytes]

    assert (
        evidence.site_rounds == {"north": (3, 3), "south": (3, 3)}
        and "3 of 3" in model.read(CARD_FILE).decode()
    )

    # With steps too short to matter, a run that starts from the model ends at the model.
    continued_plan = plan(
        run="again", first=model.spec, epsilon=20, learning_rate=1e-6, labels=model.spec.labels[::-1]
    )
    with pytest.raises(OtoflowError, match="not the one that the run was planned with"):
        coordinate_run(continued_plan, transport, store)
    continued = coordinate_run(continued_plan, transport, store, initial_model=model, champion=model).network
    np.testing.assert_allclose(
        continued.compute_logits(inference_output.embedding)[::-1], inference_output.logits, atol=0.02
    )
    second_model = write_version(store, "again", tmp_path / "second")
    assert (
        second_model.spec.privacy.epsilon
        == policies["north"].get_budget_status().epsilon_spent
        == pytest.approx(20)
    )
    comparison = Evidence.from_model(second_model).over_champion
    assert comparison.rival == compute_model_fingerprint(model.spec) and comparison.held_out


@pytest.fixture
def north_model(plan, transport, store, tmp_path):
    """A private version that only north has trained."""
    coordinate_run(plan(sites=["north"], labels=["normal", "earwax_plug"]), transport, store)
    return write_version(store, "run", tmp_path / "model")


def test_a_version_is_evaluated_on_held_out_patients_of_its_site_and_all_of_another(
    north_model, transport, policies, store
):
    spec, predictor = north_model.spec, Predictor(north_model)
    query = Plan.create_query(
        "evaluation", "query", list(policies), spec.recipe, spec.taxonomy, FederationSettings(epsilon=None)
    )
    results = query_evaluation(SiteConnection(query, transport, store), north_model).sources
    north, south = (SiteManifest.read(open_store(policy.store)) for policy in policies.values())
    assert results["north"].groups == pytest.approx(list(north.splits.values()).count("test"))
    assert results["south"].groups == pytest.approx(60)

    south_store = open_store(policies["south"].store)

    def is_earwax_reported(labelled_image):
        inference_output = predictor.run_inference(
            predictor.decode_image(south_store.read(get_image_key(labelled_image.image)))
        )
        return spec.select_findings(spec.compute_scores(inference_output.logits))[1]

    positive_units = [
        unit_images for unit_images in south.pictures.values() if "earwax_plug" in unit_images[0].present
    ]
    expected = sum(np.mean(list(map(is_earwax_reported, unit_images))) for unit_images in positive_units)
    assert results["south"].labels["earwax_plug"].counts.true_positives == pytest.approx(expected, abs=0.51)


def test_a_private_version_continues_at_the_same_epsilon_on_new_cohorts_only(
    north_model, plan, transport, policies, store, tmp_path
):
    with pytest.raises(OtoflowError, match=r"north refused \(no_new_cohort\)"):
        coordinate_run(
            plan(run="refused", first=north_model.spec), transport, store, initial_model=north_model
        )
    coordinate_run(
        plan(run="again", sites=["south"], first=north_model.spec),
        transport,
        store,
        initial_model=north_model,
    )
    continued = write_version(store, "again", tmp_path / "continued")
    assert continued.spec.privacy.epsilon == 8
    assert [policy.get_budget_status().epsilon_spent for policy in policies.values()] == [8, 8]
    assert set(north_model.spec.labels) <= set(continued.spec.labels)
    assert find_training_sites(continued) == {"north", "south"}


def test_a_version_with_no_significant_label_counts_assesses_only_normal(
    plan, transport, store, tmp_path, jpeg
):
    coordinate_run(plan(epsilon=0.1), transport, store)
    assert list(Predictor(write_version(store, "run", tmp_path / "model")).predict(jpeg).scores) == ["normal"]


def test_the_whole_network_trains_with_its_statistics_frozen(
    plan, transport, policies, store, recipe, tmp_path, jpeg
):
    site_store = open_store(policies["north"].store)
    manifest = SiteManifest.read(site_store)
    site_store.write(
        SITE_MANIFEST_KEY, manifest.replace(pictures=dict(list(manifest.pictures.items())[:8])).to_json()
    )
    fine_tuning_recipe = recipe.replace(stages=[TrainingStage(), TrainingStage(train="all")])
    run_plan = plan(
        recipe=fine_tuning_recipe,
        sites=["north"],
        rounds=2,
        sample_rate=0.5,
        labels=["normal", "earwax_plug"],
    )
    network = run_training_rounds(
        run_plan, SiteConnection(run_plan, transport, store), store, lambda _: None
    ).network
    pretrained = flatten_variables(build_encoder(fine_tuning_recipe.encoder).trainable_variables)
    assert np.std(network.encoder - pretrained) == pytest.approx(1e-3, rel=0.2)

    coordinate_run(run_plan, transport, store)
    model = write_version(store, "run", tmp_path / "model")
    np.testing.assert_array_equal(read_network(model).encoder, network.encoder)
    assert set(Predictor(model).predict(jpeg).scores) == {"normal", "earwax_plug"}


@pytest.fixture
def method_b():
    published_recipe = Recipe.parse("method-b")
    return published_recipe.replace(encoder=published_recipe.encoder.replace(image_size=32), output="sigmoid")


def test_a_private_fenet5_is_group_normalised_and_initialises_a_later_run(
    plan, transport, store, method_b, tmp_path, jpeg
):
    settings = {"recipe": method_b, "sites": ["north"], "labels": ["normal", "earwax_plug"], "rounds": 2}
    network = coordinate_run(plan(strategy="otofl", sample_rate=0.2, **settings), transport, store).network
    model = write_version(store, "run", tmp_path / "model")
    assert model.spec.recipe.encoder.backbone == "fenet5_gn" and model.spec.privacy.epsilon <= 8
    predictor = Predictor(model)
    inference_output = predictor.run_inference(predictor.decode_image(jpeg))
    np.testing.assert_allclose(
        inference_output.logits, network.compute_logits(inference_output.embedding), atol=2e-3
    )

    continued_plan = plan(run="again", first=model.spec, epsilon=20, learning_rate=1e-7, **settings)
    continued = run_training_rounds(
        continued_plan, SiteConnection(continued_plan, transport, store), store, lambda _: None, model
    ).network
    np.testing.assert_allclose(continued.flatten_weights(None), network.flatten_weights(None), atol=1e-5)


def test_without_privacy_fenet5_serves_the_statistics_of_all_sites(
    plan, transport, policies, store, method_b, tmp_path
):
    unaugmented_recipe = method_b.replace(augmentation={"views": 0})
    run_plan = plan(recipe=unaugmented_recipe, epsilon=None, rounds=2, learning_rate=1e-9)
    network = coordinate_run(run_plan, transport, store).network
    model = write_version(store, "run", tmp_path / "model")
    np.testing.assert_array_equal(read_network(model).statistics, network.statistics)

    pixels = []
    for policy in policies.values():
        site_store = open_store(policy.store)
        manifest = SiteManifest.read(site_store)
        dataset = SiteDataset.select_units(site_store, manifest, manifest.pictures, ["train"])
        pixels += [dataset.load_pixels(row, unaugmented_recipe) for row in range(len(dataset.images))]
    *preprocessing, backbone = build_encoder(unaugmented_recipe.encoder).layers[1:]
    pre_normalisation_model = keras.Model(backbone.input, backbone.get_layer("block1_norm").input)
    feature_maps = (
        pre_normalisation_model(keras.Sequential(preprocessing)(np.stack(pixels))).numpy().astype(float)
    )
    expected = [feature_maps.mean((0, 1, 2)), feature_maps.var((0, 1, 2))]
    np.testing.assert_allclose(
        network.statistics[:, : feature_maps.shape[-1]], expected, rtol=1e-3, atol=1e-6
    )
