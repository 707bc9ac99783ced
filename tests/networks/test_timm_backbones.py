"""Expected values are timm 1.0's own, for the same checkpoint and pixels."""

import json
import shutil
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image, ImageOps
from safetensors.numpy import load_file, save_file
from scipy.stats import norm

from otoflow.config.backbones import CONFIG_FILE, TENSORS_FILE, find_weights_directory
from otoflow.config.recipe import Encoder, Recipe
from otoflow.errors import OtoflowError
from otoflow.features.extraction import compute_embedding
from otoflow.networks.build import build_encoder, compute_feature_maps
from otoflow.networks.encoder_identity import compute_encoder_id


def load_flower():
    """Return the whole frame; `decode` would crop the flower from its dark background as a field of view."""
    with Image.open(files("sklearn.datasets.images") / "flower.jpg") as image:
        image.draft("RGB", (image.width // 4, image.height // 4))
        return np.asarray(ImageOps.fit(image, (96, 96), Image.Resampling.BILINEAR))


FLOWER = load_flower()


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [
        ("efficientnet_b0", {952: 6.05, 947: 5.951, 996: 5.59}),
        ("mobilenetv2", {947: 19.108, 992: 15.63, 988: 13.417}),
        ("densenet121", {947: 24.523, 992: 22.212, 949: 21.36}),
    ],
)
def test_the_pretrained_classifier_gives_timms_logits(backbone, expected):
    encoder = Encoder(backbone=backbone, image_size=len(FLOWER), pool="last_stage")
    tensors = load_file(find_weights_directory(backbone) / TENSORS_FILE)
    kernel, bias = tensors["classifier.weight"], tensors["classifier.bias"]
    logits = kernel @ np.asarray(build_encoder(encoder)(FLOWER[None]))[0, -kernel.shape[1] :] + bias
    top_classes = np.argsort(-logits)[: len(expected)]
    assert {int(index): logits[index] for index in top_classes} == pytest.approx(expected, abs=0.02)


def test_convnexts_exported_graph_gives_timms_features():
    encoder = Encoder(backbone="convnext_tiny", image_size=len(FLOWER), pool="every_block")
    assert compute_embedding(encoder, FLOWER)[-4:] == pytest.approx(
        [4.6726, -0.1559, 4.5739, 2.4474], abs=2e-3
    )


def test_stage_count_keeps_the_features_of_the_first_stages():
    encoder = Encoder(backbone="convnext_tiny", image_size=len(FLOWER), pool="every_block")
    truncated = compute_embedding(encoder.replace(stage_count=1), FLOWER)
    block_width = 3 * 384
    assert truncated.shape == (block_width + 96,)
    assert truncated[:block_width] == pytest.approx(
        compute_embedding(encoder, FLOWER)[:block_width], abs=1e-4
    )


def test_centred_blocks_are_gaussian_averages_of_the_later_maps():
    encoder = Encoder(image_size=len(FLOWER))
    centred, unweighted = (
        compute_embedding(encoder, FLOWER),
        compute_embedding(encoder.replace(pool="every_block"), FLOWER),
    )
    last = compute_feature_maps(encoder, FLOWER)[-1]
    gaussian = norm(0.5, 0.25).pdf([1 / 6, 3 / 6, 5 / 6])
    expected = np.average(last.reshape(9, -1), 0, np.outer(gaussian, gaussian).ravel())
    np.testing.assert_allclose(centred[-len(expected) :], expected, atol=1e-3)
    np.testing.assert_allclose(centred[:656], unweighted[:656], atol=1e-4)


@pytest.fixture
def create_custom_encoder(tmp_path, monkeypatch):
    """A factory for the encoder of a recipe that references a modified copy of MobileNetV2's weights."""
    monkeypatch.setenv("OTOFLOW_CACHE", str(tmp_path / "cache"))

    def create_encoder(change):
        directory = shutil.copytree(find_weights_directory("mobilenetv2"), tmp_path / "weights")
        tensors, config = (
            load_file(directory / TENSORS_FILE),
            json.loads((directory / CONFIG_FILE).read_text()),
        )
        change(tensors, config["pretrained_cfg"])
        save_file(tensors, directory / TENSORS_FILE)
        (directory / CONFIG_FILE).write_text(json.dumps(config))
        return Recipe.load(
            f"encoder: {{backbone: mobilenetv2, image_size: 96, weights: {directory}}}"
        ).encoder

    return create_encoder


def test_custom_weights_and_their_input_scaling_are_used(create_custom_encoder):
    def invert_input_weights(tensors, scaling):
        tensors["conv_stem.weight"] *= -1
        scaling["mean"] = [1 - mean for mean in scaling["mean"]]

    encoder = create_custom_encoder(invert_input_weights)
    published = encoder.replace(weights=None)
    assert compute_encoder_id(encoder) != compute_encoder_id(published)
    np.testing.assert_allclose(
        compute_embedding(encoder, 255 - FLOWER), build_encoder(published)(FLOWER[None])[0], atol=1e-3
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors, _: tensors.pop("bn1.bias"), "bn1.bias"),
        (lambda tensors, _: tensors.update({"bn1.bias": np.zeros(8, np.float32)}), "shape"),
        (
            lambda tensors, _: tensors.update({"blocks.7.weight": np.zeros(8, np.float32)}),
            "2,257,992 weights",
        ),
        (lambda tensors, _: tensors["bn1.bias"].fill(np.nan), "not finite"),
    ],
)
def test_weights_that_do_not_fit_are_refused(create_custom_encoder, change, cause):
    with pytest.raises(OtoflowError, match=f"does not hold timm's weights of mobilenetv2 .*{cause}"):
        build_encoder(create_custom_encoder(change))
