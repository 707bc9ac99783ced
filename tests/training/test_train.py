import json
import subprocess
import sys

import keras
import numpy as np
import pytest

from otoflow import progress
from otoflow.config.recipe import Recipe
from otoflow.data.dataset import get_image_key
from otoflow.errors import OtoflowError
from otoflow.evaluation.evaluate import evaluate_trained_model
from otoflow.features.extraction import compute_embedding
from otoflow.model.directory import WEIGHTS_FILE, ModelDirectory
from otoflow.model.evaluation_results import TrainingHistory
from otoflow.model.predictor import Predictor
from otoflow.networks.devices import select_gpu_devices
from otoflow.networks.encoder_identity import compute_encoder_id
from otoflow.training.fine_tuning import fine_tune_network
from otoflow.training.label_selection import create_draft_spec
from otoflow.training.train import train_model
from otoflow.training.views import prepare_views

SMALL_RECIPE_PREFIX = (
    "{encoder: {backbone: resnet18, image_size: 32, pool: last_stage}, augmentation: {views: 1}, "
)


def test_method_a_changes_the_backbone_and_serves_what_keras_computes(store_and_dataset, tmp_path, jpeg):
    published = Recipe.load("method-a")
    recipe = published.replace(
        encoder=published.encoder.replace(image_size=32),
        stages=[stage.replace(epochs=1) for stage in published.stages],
    )
    model = train_model(*store_and_dataset, recipe, tmp_path)
    predictor = Predictor(model)
    output = predictor.run_inference(predictor.decode_image(jpeg))
    assert len(TrainingHistory.from_model(model).curves["loss"]) == 2
    assert not np.allclose(output.embedding, compute_embedding(recipe.encoder, output.pixels), atol=1e-5)
    logits, _ = keras.saving.load_model(tmp_path / WEIGHTS_FILE)(output.pixels[None])
    np.testing.assert_allclose(output.logits, logits[0], atol=1e-3)


def test_fenet5_learns_its_statistics_and_caches_no_features(store_and_dataset, tmp_path):
    store, dataset = store_and_dataset
    recipe = Recipe.parse("{encoder: {backbone: fenet5, image_size: 32}, stages: [{train: all, epochs: 3}]}")
    prepare_views(store, dataset, recipe)
    loss = TrainingHistory.from_model(train_model(store, dataset, recipe, tmp_path)).curves["loss"]
    assert loss[-1] < loss[0]
    backbone = keras.saving.load_model(tmp_path / WEIGHTS_FILE).get_layer("encoder").get_layer("backbone")
    assert np.asarray(backbone.get_layer("block1_norm").moving_mean).all()
    assert not [key for key in store.keys("features") if compute_encoder_id(recipe.encoder) in key]


@pytest.mark.parametrize(
    ("seed", "check", "limit", "attempted_precisions"),
    [(1, "MIN_GRADIENT_COSINE", 0.999_999, []), (2, "LOSS_TOLERANCE", -0.5, ["bfloat16"])],
)
def test_a_precision_that_fails_a_check_falls_back_to_float32(
    store_and_dataset, monkeypatch, seed, check, limit, attempted_precisions
):
    monkeypatch.setattr(f"otoflow.training.precision.{check}", limit)
    monkeypatch.setattr("otoflow.training.fine_tuning.build_encoder", lambda *_: build_tiny_encoder())
    settings = "{encoder: {backbone: fenet5, image_size: 32}, stages: [{train: all, epochs: 1}]}"
    recipe, tasks = Recipe.parse(settings).replace(seed=seed), {}

    def train_weights(precision):
        spec = create_draft_spec(store_and_dataset[1], recipe.replace(precision=precision))
        return fine_tune_network(*store_and_dataset, spec, None, TrainingHistory(), ())[0].get_weights()

    with progress.listening(lambda task, *_: tasks.setdefault(task)):
        fallback_weights = train_weights("mixed_bfloat16")
    assert [task.split()[-1] for task in tasks if "every layer" in task] == [*attempted_precisions, "float32"]
    for actual, expected in zip(fallback_weights, train_weights("float32"), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def build_tiny_encoder():
    layers, pixels = keras.layers, keras.Input((32, 32, 3), dtype="uint8")
    image = keras.Input((32, 32, 3))
    pooled = layers.GlobalAveragePooling2D()(layers.Conv2D(8, 3, activation="relu")(image))
    return keras.Model(pixels, keras.Model(image, pooled, name="backbone")(layers.Rescaling(1 / 255)(pixels)))


def test_softmax_mode_reports_exactly_one_class(store_and_dataset, tmp_path):
    store, dataset = store_and_dataset
    recipe = Recipe.parse(SMALL_RECIPE_PREFIX + "output: softmax}")
    with pytest.raises(OtoflowError, match="a softmax needs exclusive classes"):
        create_draft_spec(dataset, recipe)
    dataset = dataset.replace(
        samples=[
            sample.replace(
                present=("tympanosclerosis" if "tympanosclerosis" in sample.present else "normal",)
            )
            for sample in dataset.samples
        ]
    )
    healthy_unlabelled = [
        sample.replace(present=set(sample.present) - {"normal"}) for sample in dataset.samples
    ]
    with pytest.raises(OtoflowError, match="some images have none"):
        create_draft_spec(dataset.replace(samples=healthy_unlabelled), recipe)
    model = evaluate_trained_model(
        store, dataset, train_model(store, dataset, recipe, tmp_path / "trained"), tmp_path / "final"
    )
    predictor = Predictor(model)
    scores = model.spec.compute_scores(
        predictor.run_inference(
            predictor.decode_image(store.read(get_image_key(dataset.samples[0].image)))
        ).logits
    )
    assert scores.sum() == pytest.approx(1)
    assert model.spec.select_findings(scores).sum() == 1


def test_no_test_image_is_augmented(store_and_dataset):
    store, dataset = store_and_dataset
    recipe = Recipe.parse(SMALL_RECIPE_PREFIX + "}")
    prepare_views(store, dataset, recipe)
    augmented = {
        key.split("/")[1]
        for key in store.keys("features")
        if recipe.augmentation.compute_fingerprint() in key
    }
    assert augmented == {sample.image for sample in dataset.samples if sample.split != "test"}


def test_a_label_is_assessed_only_if_it_is_both_present_and_absent_in_training(store_and_dataset):
    _, dataset = store_and_dataset
    unassessed_samples = [
        sample if "tympanosclerosis" in sample.present else sample.replace(not_assessed=("tympanosclerosis",))
        for sample in dataset.samples
    ]
    assert "tympanosclerosis" in create_draft_spec(dataset, Recipe()).labels
    assert {"tympanosclerosis", "cholesteatoma"} <= set(
        create_draft_spec(dataset.replace(samples=unassessed_samples), Recipe()).not_assessed
    )


def test_too_few_ears_stop_the_run_before_training(store_and_dataset):
    with pytest.raises(OtoflowError, match="the validation split is empty"):
        create_draft_spec(
            store_and_dataset[1].replace(samples=store_and_dataset[1].get_split("train")), Recipe()
        )


def test_a_missing_gpu_is_an_error():
    with pytest.raises(OtoflowError, match="GPUs requested: 64"):
        select_gpu_devices(64)


TWO_DEVICE_SCRIPT = """
import json, sys
from pathlib import Path
from otoflow.data.dataset import DataSet
from otoflow.config.recipe import Recipe
from otoflow.storage.store import open_store
from otoflow.training.train import train_model
import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
store, version, recipe, directory = sys.argv[1:]
store = open_store(store)
from otoflow import progress
replicas = set()

def record_replica_count(task, done, total):
    if task == "Training every layer in float16":
        replicas.add(tf.distribute.get_strategy().num_replicas_in_sync)

with progress.listening(record_replica_count):
    dataset = DataSet.load(store, version)
    train_model(store, dataset, Recipe.parse(recipe), Path(directory), ["CPU:0", "CPU:1"])
print(json.dumps(sorted(replicas)))
"""


def test_two_devices_in_mixed_precision_learn_what_one_does_in_float32(store_and_dataset, tmp_path):
    store, dataset = store_and_dataset
    stages = "stages: [{epochs: 2, batch_size: 10}, {train: all, epochs: 1, batch_size: 16}]"
    arguments = [
        store.uri,
        dataset.id,
        SMALL_RECIPE_PREFIX + stages + ", precision: mixed_float16}",
        tmp_path / "two",
    ]
    result = subprocess.run(
        [sys.executable, "-c", TWO_DEVICE_SCRIPT, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [2]
    single_device_model = train_model(
        store, dataset, Recipe.parse(SMALL_RECIPE_PREFIX + stages + ", precision: float32}"), tmp_path / "one"
    )
    losses = [
        TrainingHistory.from_model(model).curves["validation_loss"]
        for model in (single_device_model, ModelDirectory.open(tmp_path / "two"))
    ]
    np.testing.assert_allclose(*losses, rtol=0.05)
