import subprocess
import sys

import keras
import numpy as np
import onnx

from otoflow.config.recipe import Encoder, Recipe
from otoflow.features.extraction import compute_embedding
from otoflow.model.directory import GRAPH_FILE, WEIGHTS_FILE
from otoflow.model.heat_maps import HEAT_MAPS_FILE
from otoflow.model.onnx_session import create_onnx_session
from otoflow.model.parameters import NetworkParameters
from otoflow.networks.head_export import extract_encoder_graph, get_template_files, save_frozen_network

RECIPE = "{encoder: {backbone: resnet18, image_size: 32, pool: last_stage}}"
SECOND_EXPORT_SCRIPT = f"""
import pathlib, sys
import otoflow.evaluation.evaluate, otoflow.training.train
from otoflow.config.recipe import Recipe
from otoflow.model.parameters import NetworkParameters
from otoflow.networks.head_export import save_frozen_network
recipe = Recipe.parse("{RECIPE}")
save_frozen_network(recipe, NetworkParameters.create_untrained(recipe, 512, 2), pathlib.Path(sys.argv[1]))
sys.exit("tensorflow" in sys.modules)
"""


def test_every_file_holds_the_head_and_a_second_model_needs_no_tensorflow(tmp_path):
    rng, recipe = np.random.default_rng(0), Recipe.parse(RECIPE)
    network = NetworkParameters(
        rng.uniform(0.1, 1, 512), *(rng.normal(size=shape) for shape in (512, (512, 3), 3))
    )
    save_frozen_network(recipe, network, tmp_path)
    pixels = rng.integers(0, 256, (1, 32, 32, 3), np.uint8)
    expected = network.compute_logits(compute_embedding(recipe.encoder, pixels[0])[None])

    onnx.checker.check_model(tmp_path / GRAPH_FILE, full_check=True)
    graph = (tmp_path / GRAPH_FILE).read_bytes() + (tmp_path / HEAT_MAPS_FILE).read_bytes()
    logits, jacobian = create_onnx_session(graph).run(["logits", "slopes"], {"pixels": pixels})
    np.testing.assert_allclose(logits, expected, atol=1e-3)
    np.testing.assert_allclose(jacobian, network.kernel.T * network.scale, atol=1e-5)
    np.testing.assert_allclose(
        keras.saving.load_model(tmp_path / WEIGHTS_FILE)(pixels)[0], expected, atol=1e-3
    )

    subprocess.run([sys.executable, "-c", SECOND_EXPORT_SCRIPT, tmp_path / "again"], check=True)


def test_the_default_encoder_graph_is_the_template_without_its_head():
    encoder = Encoder()
    pixels = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8)
    [expected] = create_onnx_session(get_template_files(encoder)[GRAPH_FILE]).run(
        ["embedding"], {"pixels": pixels}
    )

    session = create_onnx_session(extract_encoder_graph(encoder))
    assert [(output.name, output.shape[1]) for output in session.get_outputs()] == [("embedding", 10_240)]
    np.testing.assert_array_equal(session.run(None, {"pixels": pixels})[0], expected)
