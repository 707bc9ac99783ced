import json

import pytest

from otoflow.config.backbones import CONFIG_FILE, TENSORS_FILE, find_weights_directory
from otoflow.config.recipe import Recipe
from otoflow.errors import OtoflowError
from otoflow.serialization import compute_sha256

SCALING = {"mean": [0.5] * 3, "std": [0.5] * 3}


@pytest.fixture
def weights_directory(tmp_path, monkeypatch):
    """A weights directory, next to a recipe that references it."""
    monkeypatch.setenv("OTOFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("OTOFLOW_WEIGHTS", raising=False)
    (tmp_path / "recipe.yaml").write_text("encoder: {backbone: vgg19, weights: private/ours}")
    directory = tmp_path / "private" / "ours"
    directory.mkdir(parents=True)
    (directory / CONFIG_FILE).write_text(json.dumps({"architecture": "vgg19", "pretrained_cfg": SCALING}))
    (directory / TENSORS_FILE).write_bytes(b"tensors")
    return directory


def test_a_weights_directory_is_serialised_as_a_digest_that_another_machine_resolves(
    weights_directory, tmp_path, monkeypatch
):
    recipe = Recipe.load(str(tmp_path / "recipe.yaml"))
    weights = compute_sha256((weights_directory / CONFIG_FILE).read_bytes() + b"tensors")
    assert recipe.encoder.weights == weights and "private" not in recipe.to_yaml()
    assert Recipe.parse(recipe.to_yaml()) == recipe
    assert (find_weights_directory("vgg19", weights) / TENSORS_FILE).read_bytes() == b"tensors"

    monkeypatch.setenv("OTOFLOW_CACHE", str(tmp_path / "another machine's"))
    with pytest.raises(OtoflowError, match=f"{weights} are not on this machine.*OTOFLOW_WEIGHTS"):
        find_weights_directory("vgg19", weights)
    for search_path in (weights_directory, weights_directory.parent):
        monkeypatch.setenv("OTOFLOW_WEIGHTS", str(search_path))
        assert find_weights_directory("vgg19", weights) == weights_directory
        with pytest.raises(OtoflowError, match="not on this machine"):
            find_weights_directory("vgg19", compute_sha256(b"other weights"))
    (weights_directory / TENSORS_FILE).write_bytes(b"changed while a site runs")
    with pytest.raises(OtoflowError, match="not on this machine"):
        find_weights_directory("vgg19", weights)


def test_a_parsed_recipe_cannot_reference_a_directory(weights_directory, tmp_path):
    Recipe.load("default")
    with pytest.raises(OtoflowError, match="only a recipe on your own machine"):
        Recipe.parse(f"encoder: {{backbone: vgg19, weights: {weights_directory}}}")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "config.json is missing"),
        ({"architecture": "vgg16", "pretrained_cfg": SCALING}, "weights of vgg16.*backbone is vgg19"),
        ({"architecture": "vgg19", "pretrained_cfg": {"mean": [0.5] * 3}}, "pretrained_cfg.std"),
        ({"model_type": "resnet"}, "not in timm's layout"),
    ],
)
def test_a_directory_with_a_missing_or_mismatched_config_is_rejected(
    weights_directory, tmp_path, config, cause
):
    (weights_directory / CONFIG_FILE).unlink()
    if config:
        (weights_directory / CONFIG_FILE).write_text(json.dumps(config))
    with pytest.raises(OtoflowError, match=cause):
        Recipe.load(str(tmp_path / "recipe.yaml"))


def test_weights_that_cannot_be_downloaded_are_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(OtoflowError, match=r"resnet152 could not be downloaded.*encoder\.weights"):
        find_weights_directory("resnet152")


def test_an_invalid_recipe_copies_no_weights(weights_directory, tmp_path):
    with pytest.raises(OtoflowError, match="seed"):
        Recipe.load(f"{{encoder: {{backbone: vgg19, weights: {weights_directory}}}, seed: -1}}")
    assert not (tmp_path / "cache").exists()
