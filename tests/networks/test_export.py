import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from otoflow.config.recipe import Encoder, Head
from otoflow.errors import OtoflowError
from otoflow.images.decode import decode_image
from otoflow.model.directory import GRAPH_FILE, ModelDirectory
from otoflow.model.heat_maps import GRID_SIZE, HeatMapGenerator
from otoflow.model.onnx_session import create_onnx_session
from otoflow.networks.build import build_encoder, build_head, build_network
from otoflow.networks.export import check_graph, export_graph, save_network

IMAGE_SIZE = 70


def build_small_network(*stack):
    pixels = x = keras.Input((21, 21, 3), dtype="uint8")
    for layer in (layers.Rescaling(1 / 128, -1), *stack, layers.GlobalAveragePooling2D()):
        x = layer(x)
    return keras.Model(pixels, x)


def perturb_weights(weights, rng):
    for weight in weights:
        weight.assign(weight * rng.uniform(0.9, 1.1, weight.shape) + rng.uniform(0, 0.001, weight.shape))


@pytest.mark.parametrize(
    ("encoder", "hidden_units"),
    [
        (Encoder(image_size=IMAGE_SIZE), 0),
        (Encoder(backbone="resnet18", image_size=IMAGE_SIZE, pool="every_stage"), 16),
    ],
)
def test_a_fine_tuned_network_and_its_heat_maps_agree_with_keras(
    encoder, hidden_units, model, jpeg, tmp_path
):
    rng, pixels = np.random.default_rng(0), decode_image(jpeg, IMAGE_SIZE)
    keras_encoder = build_encoder(encoder)
    perturb_weights(keras_encoder.trainable_weights, rng)
    feature_count = keras_encoder.output.shape[1]
    mean = rng.uniform(0, 1, feature_count).astype(np.float32)
    head = build_head(
        Head(hidden_units=hidden_units), 3, mean, rng.uniform(0.5, 2, feature_count).astype(np.float32)
    )
    head.layers[-1].kernel.assign(rng.normal(0, 0.1, head.layers[-1].kernel.shape))
    save_network(build_network(keras_encoder, head), tmp_path)
    model_directory = ModelDirectory.write_manifest(tmp_path, model.spec)

    embedding = tf.constant(keras_encoder(pixels[None]))
    with tf.GradientTape() as tape:
        tape.watch(embedding)
        logits = head(embedding)
    jacobian = tape.batch_jacobian(logits, embedding)
    actual = create_onnx_session(model_directory.read(GRAPH_FILE)).run(None, {"pixels": pixels[None]})
    np.testing.assert_allclose(actual[0], logits, atol=1e-3)
    np.testing.assert_allclose(actual[1], embedding, atol=1e-3)
    evidence = HeatMapGenerator(model_directory).compute_heat_maps(pixels)
    assert evidence.shape == (3, GRID_SIZE, GRID_SIZE)
    np.testing.assert_allclose(
        evidence.mean((1, 2)), jacobian[0].numpy() @ (embedding[0].numpy() - mean), atol=2e-3
    )


@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: [layers.ZeroPadding2D(((0, 1), (2, 3))), layers.Conv2D(4, (3, 5), 2, activation="silu")],
        lambda: [
            layers.Conv2D(4, 4, 2, "same"),
            layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2),
        ],
        lambda: [layers.Conv2D(4, 3), layers.ZeroPadding2D(2), layers.MaxPooling2D(3, 2)],
        lambda: [layers.Conv2D(4, 3, activation="relu"), layers.BatchNormalization(), layers.Conv2D(4, 1)],
    ],
)
def test_layers_that_cannot_be_folded_export_correctly(create_layers):
    network, rng = build_small_network(*create_layers()), np.random.default_rng(0)
    perturb_weights(network.weights, rng)
    pixels = rng.integers(0, 256, (2, 21, 21, 3), np.uint8)
    [actual] = create_onnx_session(export_graph(network, ["embedding"])).run(None, {"pixels": pixels})
    np.testing.assert_allclose(actual, network(pixels), atol=1e-5)


def test_an_unknown_layer_and_a_wrong_graph_are_refused():
    with pytest.raises(OtoflowError, match="UpSampling2D"):
        export_graph(build_small_network(layers.UpSampling2D()), ["embedding"])
    network, other_network = (
        build_small_network(layers.Conv2D(4, 3)),
        build_small_network(layers.Conv2D(4, 3)),
    )
    with pytest.raises(OtoflowError, match="differ from Keras"):
        check_graph(export_graph(network, ["embedding"]), other_network, ["embedding"])
