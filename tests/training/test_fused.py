import keras
import numpy as np
from keras import layers

from otoflow.training.fused import fold_batch_norms
from otoflow.training.fused_adam import FusedAdam

RNG = np.random.default_rng(0)


def build_test_model():
    """Return a model with three batch norms: one follows a shared convolution, and one is trainable."""
    keras.utils.set_random_seed(0)
    image = keras.Input((8, 8, 3))
    x = layers.ReLU()(layers.BatchNormalization(trainable=False)(layers.Conv2D(4, 3, 2)(image)))
    shared = layers.Conv2D(4, 1)(x)
    x = layers.Add()([shared, layers.BatchNormalization(trainable=False)(shared)])
    x = layers.BatchNormalization()(layers.Conv2D(2, 1, use_bias=False)(x))
    outer = keras.Input((8, 8, 3))
    model = keras.Model(outer, keras.Model(image, layers.GlobalAveragePooling2D()(x))(outer))
    rng = np.random.default_rng(1)
    model.set_weights([weight + rng.uniform(0, 0.2, weight.shape) for weight in model.get_weights()])
    return model


def test_folding_and_the_fused_step_train_as_keras_does():
    images, targets = RNG.normal(size=(6, 8, 8, 3)), RNG.normal(size=(6, 2))
    reference_model, shared = build_test_model(), build_test_model()
    fused_model = fold_batch_norms(shared)
    assert sum(isinstance(layer, layers.BatchNormalization) for layer in fused_model.layers[-1].layers) == 2
    for model, optimizer in ((reference_model, keras.optimizers.Adam), (fused_model, FusedAdam)):
        model.compile(optimizer(0.01, epsilon=1e-3), "mse", run_eagerly=True)
        for _ in range(3):
            model.train_on_batch(images, targets)
    for actual, expected, initial in zip(
        shared.get_weights(), reference_model.get_weights(), build_test_model().get_weights(), strict=True
    ):
        np.testing.assert_allclose(actual - initial, expected - initial, atol=1e-4)
