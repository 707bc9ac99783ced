import keras
import numpy as np
import pytest

from otoflow import progress
from otoflow.config.recipe import Head, Recipe, TrainingStage
from otoflow.errors import OtoflowError
from otoflow.networks.build import build_head
from otoflow.training.checkpoint import CheckpointFile
from otoflow.training.stage import TrainingExamples, create_optimizer, fit_stage

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(64, 8)).astype(np.float32)
TARGETS = (FEATURES[:, :2] > 0).astype(np.float32)


def run_stage(file, validation_targets=TARGETS, features=FEATURES, devices=(), **stage):
    settings = {"train": "all", "epochs": 6, "batch_size": 16, "learning_rate": 0.1} | stage
    recipe = Recipe(head=Head(dropout=0.3), stages=[TrainingStage(**settings)])
    keras.utils.set_random_seed(0)
    head = build_head(recipe.head, 2, np.zeros(8, np.float32), np.ones(8, np.float32))
    examples = (
        TrainingExamples(targets, lambda rows, _: features[rows]) for targets in (TARGETS, validation_targets)
    )
    state = fit_stage(head, recipe, recipe.stages[0], *examples, file, "float32", devices)
    return head(FEATURES).numpy(), state


@pytest.mark.parametrize(("devices", "tolerance"), [((), 1e-6), (["cpu:0"], 1e-3)])
def test_an_interrupted_stage_resumes_to_the_same_weights(store, monkeypatch, devices, tolerance):
    """With `devices`, as on a GPU, Keras's Adam resumes from the state of the CPU's fused Adam."""
    monkeypatch.setattr("otoflow.training.stage.CHECKPOINT_TIME_FRACTION", np.inf)
    expected, _ = run_stage(CheckpointFile(store, "checkpoints/whole"))

    def raise_interrupt(task, done, total):
        if done == total // 2:
            raise KeyboardInterrupt

    file, steps = CheckpointFile(store, "checkpoints/interrupted"), []
    with pytest.raises(KeyboardInterrupt), progress.listening(raise_interrupt):
        run_stage(file)
    with progress.listening(lambda task, done, total: steps.append(done / total)):
        resumed, state = run_stage(file, devices=devices)
    assert (steps[0], state.epoch_count) == (0.5, 6)
    np.testing.assert_allclose(resumed, expected, rtol=tolerance)


def test_only_the_cpu_gets_the_fused_optimizer():
    assert type(create_optimizer(0.1, "float32", ["gpu:0"])) is keras.optimizers.Adam
    assert type(create_optimizer(0.1, "float32", [])).__name__ == "FusedAdam"


def test_a_stage_stops_early_and_restores_the_best_epoch(store):
    logits, state = run_stage(
        CheckpointFile(store, "checkpoints/key"), validation_targets=1 - TARGETS, patience=2
    )
    assert state.epoch_count == 3
    loss = np.mean(np.logaddexp(0, logits) - (1 - TARGETS) * logits)
    assert loss == pytest.approx(min(state.validation_loss), rel=1e-4)


def test_a_non_finite_loss_is_an_error(store):
    with pytest.raises(OtoflowError, match="diverged in epoch 1"):
        run_stage(CheckpointFile(store, "checkpoints/key"), features=FEATURES * np.inf)
