"""The GPU code paths, with the CPU standing in as the Keras backend's device."""

import os

import numpy as np
import pytest

from otoflow.config.recipe import Augmentation, Encoder, Recipe
from otoflow.data.dataset import get_image_key
from otoflow.errors import OtoflowError
from otoflow.features import extraction, gpu_extraction
from otoflow.features.gpu_extraction import FeatureRequest, cache_features_on_gpu
from otoflow.networks.devices import disable_tensor_float_32, use_gpus
from otoflow.storage.store import open_store
from otoflow.training.gpu_allocation import count_extraction_gpus, count_training_gpus, parse_gpu_count
from otoflow.training.views import list_feature_requests, prepare_views

RECIPE = Recipe.parse("encoder: {backbone: resnet18, image_size: 32, pool: last_stage}")


@pytest.fixture
def copy_images(store_and_dataset, tmp_path):
    """A function that returns a new store with the data set's images and no features."""
    source, dataset = store_and_dataset

    def create_store(name):
        store = open_store(tmp_path / name)
        for sample in dataset.samples:
            store.write(get_image_key(sample.image), source.read(get_image_key(sample.image)))
        return store

    return create_store


def test_batched_features_equal_the_cpus_and_leave_it_nothing_to_compute(
    store_and_dataset, copy_images, monkeypatch
):
    dataset, gpu_store, cpu_store = store_and_dataset[1], copy_images("gpu"), copy_images("cpu")
    requests = list_feature_requests(dataset, RECIPE)
    assert {image for request in requests for image in request.images} == {
        sample.image for sample in dataset.samples
    }

    def extract_features(store):
        return [
            extraction.extract_view_features(store, request.images, request.encoder, request.augmentation)
            for request in requests
        ]

    expected = extract_features(cpu_store)
    extraction.warm_feature_cache(gpu_store, requests[0].images[::5], RECIPE.encoder, Augmentation(views=0))
    assert [count_extraction_gpus(gpu_store, requests, limit) for limit in (0, 1, 4)] == [0, 1, 1]
    monkeypatch.setattr("otoflow.networks.devices.list_gpu_devices", lambda: ["gpu:0"])
    monkeypatch.setattr(extraction, "compute_embedding", lambda *_: pytest.fail("encoded on the CPU"))
    prepare_views(gpu_store, dataset, RECIPE, gpus=4)
    assert count_extraction_gpus(gpu_store, requests, 4) == 0
    assert set(gpu_store.keys("features")) == set(cpu_store.keys("features"))
    for actual_features, expected_features in zip(extract_features(gpu_store), expected, strict=True):
        np.testing.assert_allclose(actual_features, expected_features, rtol=2e-3, atol=1e-4)


def test_features_that_differ_from_the_cpus_are_not_cached(store_and_dataset, copy_images, monkeypatch):
    store = copy_images("gpu")
    monkeypatch.setattr(
        gpu_extraction,
        "compute_embedding",
        lambda *arguments: 1.001 * extraction.compute_embedding(*arguments),
    )
    with pytest.raises(OtoflowError, match=r"differ from the CPU's by 1\.0e-03"):
        cache_features_on_gpu(store, list_feature_requests(store_and_dataset[1], RECIPE)[0], "Encoding")
    assert not list(store.keys("features"))


def test_a_gpu_never_computes_the_features_that_grouping_reads(store):
    request = FeatureRequest(["0" * 64], Encoder(), Augmentation(views=2))
    assert list(request.find_uncached_views(store, "0" * 64).values()) == [range(1, 3)]


@pytest.mark.parametrize(
    ("recipe", "expected_counts"),
    [
        ("default", (1, 0)),
        ("{encoder: {image_size: 32}, stages: [{train: head}, {train: all}]}", (1, 3)),
        ("{encoder: {image_size: 32}, stages: [{train: all}]}", (1, 3)),
        ("method-b", (0, 3)),
    ],
)
def test_a_step_gets_only_the_gpus_that_it_can_use(store_and_dataset, store, recipe, expected_counts):
    recipe = Recipe.parse(recipe)
    requests = list_feature_requests(store_and_dataset[1], recipe)
    assert (count_extraction_gpus(store, requests, 3), count_training_gpus(recipe, 3)) == expected_counts
    assert (count_extraction_gpus(store, requests, 0), count_training_gpus(recipe, 0)) == (0, 0)


@pytest.mark.parametrize("text", ["", "-1", "1.5", "one"])
def test_a_count_that_is_not_a_whole_number_is_rejected(text):
    with pytest.raises(OtoflowError, match="give a whole number"):
        parse_gpu_count(text)


def test_zero_gpus_hides_every_gpu_within_the_context(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    with use_gpus(0) as devices:
        assert (devices, os.environ["CUDA_VISIBLE_DEVICES"]) == ([], "-1")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2,3"


def test_tensor_float_32_is_disabled_only_within_the_context():
    from tensorflow import config

    with disable_tensor_float_32():
        assert not config.experimental.tensor_float_32_execution_enabled()
    assert config.experimental.tensor_float_32_execution_enabled()


def test_beside_a_gpu_the_export_is_checked_against_a_copy_on_the_cpu(monkeypatch):
    from otoflow.networks import export
    from otoflow.networks.build import build_encoder

    encoder = build_encoder(Encoder(backbone="fenet5", image_size=32, enhance=True))
    encoder.set_weights([1.5 * weight for weight in encoder.get_weights()])
    graph = export.export_graph(encoder, ["embedding"])
    monkeypatch.setattr(export, "list_gpu_devices", lambda: ["gpu:0"])
    monkeypatch.setattr(encoder, "call", lambda *_, **__: pytest.fail("ran on the GPU's weights"))
    export.check_graph(graph, encoder, ["embedding"])
