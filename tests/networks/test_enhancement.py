import keras
import numpy as np
import pytest
from scipy import ndimage

from otoflow.model.onnx_session import create_onnx_session
from otoflow.networks.enhancement import Enhancement
from otoflow.networks.export import export_graph

IMAGE_SIZE = 64


@pytest.fixture(scope="module")
def enhance():
    """A function that applies the layer, and asserts that its export agrees with Keras on each image."""
    pixels = keras.Input((IMAGE_SIZE, IMAGE_SIZE, 3), dtype="uint8")
    network = keras.Model(pixels, Enhancement()(pixels))
    pooled_network = keras.Model(pixels, keras.layers.GlobalAveragePooling2D()(network.output))
    session = create_onnx_session(export_graph(pooled_network, ["mean"]))

    def enhance_images(*images):
        batch = np.stack(images).astype(np.uint8)
        enhanced = np.asarray(network(batch))
        np.testing.assert_allclose(session.run(None, {"pixels": batch})[0], enhanced.mean((1, 2)), atol=0.01)
        return enhanced

    return enhance_images


def test_enhancement_smooths_and_moves_half_way_to_the_target_mean_and_stddev(enhance):
    image = np.random.default_rng(0).integers(40, 100, (IMAGE_SIZE, IMAGE_SIZE, 1)).repeat(3, -1)
    image[:, : IMAGE_SIZE // 2] += 20
    smoothed = ndimage.convolve(image / 16, np.outer([1, 2, 1], [1, 2, 1])[..., None], mode="mirror")
    [enhanced] = enhance(image)
    assert np.corrcoef(enhanced.ravel(), smoothed.ravel())[0, 1] > 0.99999
    assert enhanced.mean() == pytest.approx((smoothed.mean() + 128) / 2, abs=0.01)
    assert enhanced.std() == pytest.approx((smoothed.std() * 51) ** 0.5, abs=0.01)


def test_the_background_stays_black_and_images_in_a_batch_are_independent(enhance):
    ear, black = np.zeros((2, IMAGE_SIZE, IMAGE_SIZE, 3))
    ear[16:48, 16:48] = 60
    enhanced_batch = enhance(ear, black, black + 255)
    assert enhanced_batch[0, :14].max() == 0 and enhanced_batch[0, 32, 32, 0] > 90
    assert not enhanced_batch[1].any() and np.isfinite(enhanced_batch).all()
    np.testing.assert_allclose(enhanced_batch[0], enhance(ear)[0], atol=1e-3)
