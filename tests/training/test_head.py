import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from otoflow.config.recipe import Head, Recipe, TrainingStage
from otoflow.errors import OtoflowError
from otoflow.training.head import EncodedImages, fit_head, refit_head

RNG = np.random.default_rng(0)
LATENT_FEATURES = RNG.normal(size=(200, 1, 6))
FEATURES = (LATENT_FEATURES * [1, 10, 0.5, 1, 1, 1] + 5).astype(np.float32)
TARGETS = (LATENT_FEATURES[:, 0, :1] + LATENT_FEATURES[:, 0, 1:2] + RNG.normal(size=(200, 1)) > 1).astype(
    np.float32
)
SAMPLE_WEIGHTS = RNG.uniform(0.2, 1, 200).astype(np.float32)
IMAGES = EncodedImages(FEATURES, TARGETS, SAMPLE_WEIGHTS)


def fit_test_head(head, targets=TARGETS, validation_targets=None, **stage):
    recipe = Recipe(head=head, stages=[TrainingStage(**stage)])
    validation_targets = targets if validation_targets is None else validation_targets
    network, history, _ = fit_head(
        recipe,
        *(
            EncodedImages(FEATURES, split_targets, SAMPLE_WEIGHTS)
            for split_targets in (targets, validation_targets)
        ),
    )
    return network, network.compute_logits(FEATURES[:, 0]), history.curves["validation_loss"]


def test_a_linear_head_is_scikit_learns_balanced_logistic_regression():
    network, logits, _ = fit_test_head(Head(l2=1e-3), validation_targets=1 - TARGETS, epochs=400)
    inputs = FEATURES[:, 0] * network.scale + network.offset
    assert np.mean(inputs**2) * 6 == pytest.approx(1, rel=0.01)
    reference = LogisticRegression(C=1 / (2e-3 * SAMPLE_WEIGHTS.sum()), class_weight="balanced", tol=1e-8)
    reference.fit(inputs, TARGETS[:, 0], sample_weight=SAMPLE_WEIGHTS)
    np.testing.assert_allclose(logits[:, 0], reference.decision_function(inputs), atol=0.01)


def test_a_hidden_layer_learns_a_nonlinear_boundary():
    targets = (LATENT_FEATURES[:, 0, :1] * LATENT_FEATURES[:, 0, 1:2] > 0).astype(np.float32)
    _, logits, _ = fit_test_head(
        Head(hidden_units=64, dropout=0.2), targets, epochs=60, batch_size=20, learning_rate=0.02
    )
    assert np.mean((logits > 0) == targets) > 0.95


def test_head_training_stops_early_and_restores_the_best_epoch():
    _, logits, losses = fit_test_head(Head(l2=0), validation_targets=1 - TARGETS, patience=2)
    assert len(losses) == 3
    cell_losses = np.logaddexp(0, logits) - (1 - TARGETS) * logits
    assert np.average(cell_losses[:, 0], weights=SAMPLE_WEIGHTS) == pytest.approx(losses[0], rel=1e-4)


def test_a_refit_runs_for_the_best_epoch_count():
    recipe = Recipe(head=Head(l2=0))
    network, _, epochs = fit_head(recipe, IMAGES, EncodedImages(FEATURES, 1 - TARGETS, SAMPLE_WEIGHTS))
    assert epochs == [1]
    np.testing.assert_allclose(refit_head(recipe, IMAGES, epochs).kernel, network.kernel)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_non_finite_loss_is_an_error():
    with pytest.raises(OtoflowError, match="diverged in epoch 1"):
        fit_head(Recipe(), EncodedImages(FEATURES * np.inf, TARGETS, SAMPLE_WEIGHTS), IMAGES)
