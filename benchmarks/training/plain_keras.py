"""Method A's recipe as one would write it in Keras: python plain_keras.py TABLE WEIGHTS OUT [HEAD ALL]

TABLE is JSON: for each of train, validation and test, `paths` and their 0/1 `targets`. The script trains for
HEAD and ALL epochs, saves the model in OUT, and prints the test logits and the seconds of each epoch.
It imports nothing of otoflow's.
"""

import json
import sys
import time
from pathlib import Path

import keras
import keras_hub
import numpy as np
import tensorflow as tf
from keras import layers

IMAGE_SIZE = 128
BATCH_SIZE = 32

table, weights, output_directory = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2], Path(sys.argv[3])
head_epochs, all_epochs = map(int, sys.argv[4:] or (5, 10))
keras.utils.set_random_seed(0)


def load_image(path, targets):
    image = tf.io.decode_image(tf.io.read_file(path), 3, expand_animations=False)
    return tf.image.resize(image, (IMAGE_SIZE, IMAGE_SIZE), antialias=True), targets


def load_split(split):
    rows = table[split]["paths"], np.array(table[split]["targets"], np.float32)
    return tf.data.Dataset.from_tensor_slices(rows).map(load_image, tf.data.AUTOTUNE).cache()


augment = keras.Sequential(
    [
        layers.RandomFlip("horizontal"),
        layers.RandomZoom(0.15),
        layers.RandomContrast(0.2),
        layers.RandomBrightness(0.1),
    ]
)
training = (
    load_split("train")
    .shuffle(10_000)
    .batch(BATCH_SIZE)
    .map(lambda x, y: (augment(x, training=True), y), tf.data.AUTOTUNE)
    .prefetch(tf.data.AUTOTUNE)
)
validation, test = load_split("validation").batch(BATCH_SIZE), load_split("test").batch(BATCH_SIZE)

present = np.mean(table["train"]["targets"], 0, np.float32)
backbone = keras_hub.models.Backbone.from_preset(weights)
model = keras.Sequential(
    [
        keras.Input((IMAGE_SIZE, IMAGE_SIZE, 3)),
        layers.Rescaling(1 / 255),
        layers.Normalization(mean=(0.485, 0.456, 0.406), variance=np.square((0.229, 0.224, 0.225))),
        backbone,
        layers.GlobalAveragePooling2D(),
        layers.Dense(256, "relu"),
        layers.Dropout(0.5),
        layers.Dense(len(present)),
    ]
)


def compute_weighted_loss(targets, logits):
    weight = targets * 0.5 / present + (1 - targets) * 0.5 / (1 - present)
    return tf.reduce_mean(weight * tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), -1)


def fit_model(learning_rate, epochs):
    """Train, and return each epoch's seconds, including its validation."""
    timestamps = [time.monotonic()]
    timing_callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: timestamps.append(time.monotonic())
    )
    early_stopping = keras.callbacks.EarlyStopping(
        "val_binary_crossentropy", patience=epochs, mode="min", restore_best_weights=True
    )
    unweighted_loss = keras.metrics.BinaryCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(learning_rate), compute_weighted_loss, metrics=[unweighted_loss])
    model.fit(
        training,
        validation_data=validation,
        epochs=epochs,
        callbacks=[timing_callback, early_stopping],
        verbose=0,
    )
    return np.diff(timestamps).tolist()


backbone.trainable = False
head_seconds = fit_model(1e-3, head_epochs)
backbone.trainable = True
for layer in backbone.layers:
    layer.trainable = not isinstance(layer, layers.BatchNormalization)
all_seconds = fit_model(1e-5, all_epochs)
model.save(output_directory / "model.keras")
scores = model.predict(test, verbose=0)
print(json.dumps({"scores": scores.tolist(), "head_seconds": head_seconds, "all_seconds": all_seconds}))
