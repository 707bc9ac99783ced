"""Fenet5 (Joy, 2024): five blocks, 14 convolutions with PReLU, and normalisation before each pooling."""

import keras
import numpy as np
from keras import layers

BLOCKS = ((2, 16), (2, 32), (3, 48), (3, 64), (4, 96))
"""Each block's convolutions and their width. The paper gives neither."""
NORM_GROUP_COUNT = 8
_PRELU_INITIAL_SLOPE = 0.25


def build_fenet5(x: keras.KerasTensor, use_group_norm: bool, seed: int) -> list[keras.KerasTensor]:
    """Return each block's output.

    `use_group_norm` normalises each image independently, as per-patient clipping requires.
    """
    rng = np.random.default_rng(seed)
    outputs = []
    for block, (convolution_count, width) in enumerate(BLOCKS, 1):
        for number in range(1, convolution_count + 1):
            # He et al. (2015): this variance preserves the activations' variance through a PReLU.
            initializer = keras.initializers.VarianceScaling(
                2 / (1 + _PRELU_INITIAL_SLOPE**2), seed=int(rng.integers(2**30))
            )
            x = layers.Conv2D(
                width, 3, padding="same", kernel_initializer=initializer, name=f"block{block}_conv{number}"
            )(x)
            x = layers.PReLU(
                keras.initializers.Constant(_PRELU_INITIAL_SLOPE),
                shared_axes=(1, 2),
                name=f"block{block}_prelu{number}",
            )(x)
        name = f"block{block}_norm"
        if use_group_norm:
            x = layers.GroupNormalization(NORM_GROUP_COUNT, name=name)(x)
        else:
            # An epoch is a few dozen batches; at Keras's 0.99 the statistics would lag by several epochs.
            x = layers.BatchNormalization(momentum=0.9, name=name)(x)
        x = layers.MaxPooling2D(2, name=f"block{block}_pool")(x)
        outputs.append(x)
    return outputs
