"""The clipped sums, against slow oracles that take one image at a time in NumPy or by finite differences."""

from functools import partial

import keras
import numpy as np
import pytest
from scipy.special import expit, softmax

from otoflow.config.recipe import Encoder
from otoflow.federation.client.gradient_factory import compute_loss_and_gradient, create_training_loss
from otoflow.networks.build import build_encoder
from otoflow.privacy import clipping
from otoflow.privacy.gradients import (
    NetworkGradients,
    assign_variables,
    compute_flat_gradient,
    flatten_variables,
)
from otoflow.privacy.linear import LinearGradients

UNIT_SIZES = np.array([1, 3, 1, 9, 2, 4, 1])
UNIT_ROWS = np.split(np.arange(UNIT_SIZES.sum()), UNIT_SIZES.cumsum()[:-1])
ALL_UNITS_MASK = np.ones(len(UNIT_SIZES), bool)
LABEL_COUNT, FEATURE_WIDTH = 3, 6


def generate_examples():
    rng = np.random.default_rng(0)
    targets = np.eye(LABEL_COUNT, dtype=np.float32)[rng.integers(LABEL_COUNT - 1, size=UNIT_SIZES.sum())]
    targets[::3, -1] = np.nan
    return (
        rng.normal(size=(UNIT_SIZES.sum(), FEATURE_WIDTH)),
        targets,
        rng.normal(size=LABEL_COUNT * FEATURE_WIDTH),
    )


def compute_expected_clipped_sum(patient_gradients, clip_norm):
    return sum(gradient * min(1, clip_norm / np.linalg.norm(gradient)) for gradient in patient_gradients)


@pytest.mark.parametrize("output", ["sigmoid", "softmax"])
def test_the_linear_head_sum_matches_the_oracle(output):
    inputs, targets, weights = generate_examples()

    def compute_image_gradient(row):
        logits, assessed = weights.reshape(LABEL_COUNT, FEATURE_WIDTH) @ inputs[row], ~np.isnan(targets[row])
        scores = expit(logits) if output == "sigmoid" else softmax(np.where(assessed, logits, -np.inf))
        return np.outer(np.nan_to_num(scores - targets[row]), inputs[row]).ravel()

    expected_gradients = np.array(
        [sum(map(compute_image_gradient, rows)) / np.sqrt(len(rows)) for rows in UNIT_ROWS]
    )
    clip_norm = float(np.median(np.linalg.norm(expected_gradients, axis=1)))
    compute_sum = LinearGradients(inputs, UNIT_SIZES, partial(compute_loss_and_gradient, targets, output))
    for sample_mask in (ALL_UNITS_MASK, np.arange(len(UNIT_SIZES)) % 2 == 0):
        np.testing.assert_allclose(
            compute_sum(weights, sample_mask, clip_norm).total[:-1],
            compute_expected_clipped_sum(expected_gradients[sample_mask], clip_norm),
            atol=1e-5,
        )


@pytest.mark.parametrize("scale", [1, 1e20, 1e300, np.inf])
def test_a_patient_changes_the_sum_by_at_most_the_clip_norm_even_on_overflow(scale):
    inputs, targets, weights = generate_examples()
    inputs[UNIT_ROWS[3]] *= scale
    compute_sum = LinearGradients(inputs, UNIT_SIZES, partial(compute_loss_and_gradient, targets, "sigmoid"))
    full_sum = compute_sum(weights, ALL_UNITS_MASK, 0.5)
    assert np.isfinite(full_sum.total).all()
    changes = [
        full_sum.total - compute_sum(weights, np.arange(len(UNIT_SIZES)) != removed_index, 0.5).total
        for removed_index in range(len(UNIT_SIZES))
    ]
    assert 0.9 * full_sum.clip_norm < np.linalg.norm(changes, axis=1).max() <= full_sum.clip_norm * (1 + 1e-5)


def test_nan_weights_do_not_reveal_a_patient():
    inputs, targets, weights = generate_examples()
    compute_sum = LinearGradients(inputs, UNIT_SIZES, partial(compute_loss_and_gradient, targets, "sigmoid"))
    result = compute_sum(weights * np.nan, np.arange(len(UNIT_SIZES)) == 0, 0.5)
    assert np.linalg.norm(result.total) <= result.clip_norm


def test_no_patients_give_a_zero_sum():
    _, _, weights = generate_examples()
    empty = LinearGradients(
        np.zeros((0, FEATURE_WIDTH)),
        np.zeros(0, int),
        partial(compute_loss_and_gradient, np.zeros((0, LABEL_COUNT)), "sigmoid"),
    )
    assert empty(weights, np.zeros(0, bool), 1).total.tolist() == [0] * (weights.size + 1)


def build_network(normalisation):
    keras.utils.set_random_seed(0)
    block = keras.Sequential([keras.layers.Conv2D(2, 2, activation="tanh"), normalisation])
    layers = [keras.Input((3, 3, 1)), block, keras.layers.Flatten(), keras.layers.Dense(LABEL_COUNT)]
    return keras.Sequential(layers)


def compute_patient_gradients(model, views, targets):
    return partial(
        NetworkGradients(model, create_training_loss("sigmoid", LABEL_COUNT), views.shape[1]),
        lambda unit: zip(views[UNIT_ROWS[unit]], targets[UNIT_ROWS[unit]], strict=True),
    )


@pytest.mark.parametrize("batch_normalised", [False, True])
def test_the_network_sum_matches_finite_differences(batch_normalised, monkeypatch):
    monkeypatch.setattr(clipping, "BLOCK_SIZE", 7)
    model = build_network(
        keras.layers.BatchNormalization() if batch_normalised else keras.layers.GroupNormalization(1)
    )
    _, targets, _ = generate_examples()
    views = np.random.default_rng(1).normal(size=(UNIT_SIZES.sum(), 2, 3, 3, 1)).astype(np.float32)
    weights = flatten_variables(model.trainable_variables)

    def compute_patient_losses(trial_weights):
        assign_variables(model.trainable_variables, trial_weights)
        logits = model.predict_on_batch(views.reshape(-1, 3, 3, 1)).reshape(-1, 2, LABEL_COUNT).astype(float)
        per_image = np.nansum(np.logaddexp(0, logits) - targets[:, None] * logits, -1).mean(1)
        return np.array([per_image[rows].sum() / np.sqrt(len(rows)) for rows in UNIT_ROWS])

    expected_gradients = np.array(
        [
            compute_patient_losses(weights + step) - compute_patient_losses(weights - step)
            for step in 2e-3 * np.eye(weights.size)
        ]
    ).T
    expected_gradients /= 4e-3
    clip_norm = float(np.median(np.linalg.norm(expected_gradients, axis=1)))
    compute_sum = compute_patient_gradients(model, views, targets)
    np.testing.assert_allclose(
        compute_sum(weights, ALL_UNITS_MASK, clip_norm).total[:-1],
        compute_expected_clipped_sum(expected_gradients, clip_norm),
        atol=5e-3,
    )


@pytest.mark.parametrize("scale", [1, 1e20, np.inf])
def test_a_patient_changes_the_network_sum_by_at_most_the_clip_norm_for_any_images(scale):
    model, (_, targets, _) = build_network(keras.layers.BatchNormalization()), generate_examples()
    views = np.random.default_rng(1).normal(size=(UNIT_SIZES.sum(), 1, 3, 3, 1)).astype(np.float32)
    views[UNIT_ROWS[3]] *= scale
    compute_sum, weights = (
        compute_patient_gradients(model, views, targets),
        flatten_variables(model.trainable_variables),
    )
    full_sum = compute_sum(weights, ALL_UNITS_MASK, 0.1)
    changes = [
        full_sum.total - compute_sum(weights, np.arange(len(UNIT_SIZES)) != removed_index, 0.1).total
        for removed_index in range(7)
    ]
    assert (
        0.9 * full_sum.clip_norm < np.linalg.norm(changes, axis=1).max() <= full_sum.clip_norm * (1 + 1e-12)
    )
    assert not compute_sum(weights, ~ALL_UNITS_MASK, 0.1).total.any()


@pytest.mark.parametrize("side", [6, 7])
def test_custom_max_pooling_gradients_match_those_of_keras_for_ties_and_odd_sides(side):
    layers = [keras.layers.Conv2D(2, 3, padding="same"), keras.layers.MaxPooling2D(2), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((side, side, 1)), *layers, keras.layers.Dense(LABEL_COUNT)])
    loss, targets = create_training_loss("sigmoid", LABEL_COUNT), generate_examples()[1]
    views = np.zeros((1, 1, side, side, 1), np.float32)
    views[0, 0, 0, :2, 0] = 1, -2  # Most windows are constant, like an otoscope's black surround.
    expected_gradient = compute_flat_gradient(model, loss, views[0], targets[:1], False)[0].numpy()
    actual_sum = compute_patient_gradients(model, views, targets)(
        flatten_variables(model.trainable_variables), np.arange(len(UNIT_SIZES)) == 0, 1e6
    )
    np.testing.assert_allclose(actual_sum.total[:-1], expected_gradient, atol=1e-5)


def test_custom_gradients_of_fenet5_match_those_of_keras():
    encoder = build_encoder(Encoder(backbone="fenet5_gn", image_size=32))
    model = keras.Model(encoder.input, keras.layers.Dense(LABEL_COUNT)(encoder.output))
    rng, loss, targets = (
        np.random.default_rng(0),
        create_training_loss("sigmoid", LABEL_COUNT),
        generate_examples()[1],
    )
    views = rng.integers(256, size=(UNIT_SIZES.sum(), 1, 32, 32, 3), dtype=np.uint8)
    weights = flatten_variables(model.trainable_variables)
    weights += rng.normal(0, 0.05, weights.size)
    assign_variables(model.trainable_variables, weights)

    def compute_image_gradient(row):
        return compute_flat_gradient(model, loss, views[row], targets[[row]], False)[0].numpy()

    expected_gradients = [
        sum(map(compute_image_gradient, rows)) / np.sqrt(len(rows)) for rows in UNIT_ROWS[:3]
    ]
    clip_norm = float(np.median(np.linalg.norm(expected_gradients, axis=1)))
    actual_sum = compute_patient_gradients(model, views, targets)(
        weights, np.arange(len(UNIT_SIZES)) < 3, clip_norm
    ).total[:-1]
    assert (
        np.linalg.norm(actual_sum - compute_expected_clipped_sum(expected_gradients, clip_norm))
        < 1e-3 * clip_norm
    )
