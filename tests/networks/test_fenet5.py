import keras
import numpy as np
import pytest
from keras import layers

from otoflow.config.recipe import Encoder, Head
from otoflow.images.decode import decode_image
from otoflow.model.directory import GRAPH_FILE, WEIGHTS_FILE
from otoflow.model.onnx_session import create_onnx_session
from otoflow.networks.build import build_encoder, build_head, build_network, compute_feature_maps
from otoflow.networks.export import save_network

IMAGE_SIZE = 40


@pytest.mark.parametrize(
    ("backbone", "norm"), [("fenet5", layers.BatchNormalization), ("fenet5_gn", layers.GroupNormalization)]
)
def test_fenet5_matches_the_paper_and_exports_with_its_enhancement(backbone, norm, jpeg, tmp_path):
    settings, rng = Encoder(backbone=backbone, image_size=IMAGE_SIZE, enhance=True), np.random.default_rng(0)
    encoder, pixels = build_encoder(settings), decode_image(jpeg, IMAGE_SIZE)
    backbone_layers = encoder.get_layer("backbone").layers
    layer_types = [type(layer) for layer in backbone_layers]
    assert layer_types.count(layers.Conv2D) == layer_types.count(layers.PReLU) == 14
    assert [
        layer_types[index - 1]
        for index, layer_type in enumerate(layer_types)
        if layer_type is layers.MaxPooling2D
    ] == [norm] * 5
    assert all(layer.trainable for layer in backbone_layers)

    for weight in encoder.weights:
        if len(weight.shape) < 4:
            weight.assign(weight + rng.uniform(0, 0.2, weight.shape))
    feature_count = encoder.output.shape[1]
    save_network(
        build_network(encoder, build_head(Head(), 3, np.zeros(feature_count), np.ones(feature_count))),
        tmp_path,
    )
    _, [served] = create_onnx_session((tmp_path / GRAPH_FILE).read_bytes()).run(
        None, {"pixels": pixels[None]}
    )
    loaded_encoder = keras.saving.load_model(tmp_path / WEIGHTS_FILE).get_layer("encoder")
    maps = compute_feature_maps(settings, pixels, loaded_encoder)
    assert [len(feature_map) for feature_map in maps] == [20, 10, 5, 2, 1]
    np.testing.assert_allclose(served, maps[-1].mean((0, 1)), rtol=1e-3, atol=1e-3)


def test_initial_weights_depend_only_on_the_seed():
    def get_initial_weights(seed):
        return build_encoder(Encoder(backbone="fenet5_gn", image_size=IMAGE_SIZE), seed).get_weights()[0]

    first = get_initial_weights(1)
    assert np.array_equal(get_initial_weights(1), first) and not np.array_equal(get_initial_weights(2), first)
