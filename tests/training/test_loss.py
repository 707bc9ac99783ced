import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, softmax
from sklearn.metrics import log_loss
from sklearn.utils.class_weight import compute_sample_weight

from otoflow.training.loss import compute_class_weights, compute_cross_entropy, create_weighted_loss

RNG = np.random.default_rng(0)
CLASSES = RNG.choice(3, 60, p=[0.7, 0.2, 0.1])
TARGETS = np.eye(3, dtype=np.float32)[CLASSES]
LOGITS = RNG.normal(size=TARGETS.shape).astype(np.float32)


def create_loss(output):
    return create_weighted_loss(compute_class_weights(TARGETS.sum(0), (1 - TARGETS).sum(0), output), output)


def test_sigmoid_loss_is_balanced_log_loss_averaged_over_labels():
    expected = [
        log_loss(
            label_targets, expit(label_logits), sample_weight=compute_sample_weight("balanced", label_targets)
        )
        for label_targets, label_logits in zip(TARGETS.T, LOGITS.T, strict=True)
    ]
    assert np.mean(create_loss("sigmoid")(TARGETS, LOGITS)) == pytest.approx(np.mean(expected), rel=1e-5)


def test_softmax_loss_is_balanced_log_loss():
    expected = log_loss(CLASSES, softmax(LOGITS, 1), sample_weight=compute_sample_weight("balanced", CLASSES))
    assert np.mean(create_loss("softmax")(TARGETS, LOGITS)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("output", ["sigmoid", "softmax"])
def test_a_cell_that_was_not_assessed_gets_no_gradient(output):
    targets = tf.constant([[1, 0, np.nan], [np.nan] * 3], tf.float32)
    logits = tf.Variable(LOGITS[:2])
    with tf.GradientTape() as tape:
        loss = create_loss(output)(targets, logits)
    assert np.isfinite(loss).all()
    assert np.array_equal(tape.gradient(loss, logits).numpy() != 0, ~np.isnan(targets))


@pytest.mark.parametrize("output", ["sigmoid", "softmax"])
def test_numpy_gives_tensorflows_loss_and_gradient(output):
    targets = np.where(RNG.random(TARGETS.shape) < 0.2, np.nan, TARGETS)
    logits = tf.Variable(LOGITS)
    with tf.GradientTape() as tape:
        expected = create_loss(output)(targets, logits)
    loss, gradient = compute_cross_entropy(
        targets, LOGITS, output, compute_class_weights(TARGETS.sum(0), (1 - TARGETS).sum(0), output)
    )
    np.testing.assert_allclose(loss, expected, atol=1e-5)
    np.testing.assert_allclose(gradient, tape.gradient(expected, logits), atol=1e-5)
