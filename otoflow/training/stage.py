"""One stage of fine-tuning: epochs with early stopping, and a checkpoint to resume from."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from otoflow import progress
from otoflow.config.recipe import Recipe, TrainingStage
from otoflow.data.dataset import Targets
from otoflow.networks.devices import should_compile_with_xla
from otoflow.training.checkpoint import CheckpointFile, TrainingCheckpoint
from otoflow.training.early_stopping import LossCurves
from otoflow.training.loss import compute_class_weights, create_weighted_loss

CHECKPOINT_TIME_FRACTION = 0.02
"""The fraction of its time that a stage may spend on checkpoints. The first and last epochs always save."""


@dataclass(frozen=True)
class TrainingExamples:
    targets: Targets
    get_inputs: Callable[[NDArray[np.integer], int], NDArray[Any]]
    """(rows, epoch) -> the batch."""


class BatchDataset(keras.utils.PyDataset):
    """(inputs, targets) batches of `examples`, in an order that depends only on `seed` and the epoch."""

    def __init__(self, examples: TrainingExamples, batch_size: int, seed: int | None = None) -> None:
        super().__init__()
        self._examples = examples
        self._batch_size = batch_size
        self._seed = seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Select the order and the views of `epoch`."""
        order = np.arange(len(self._examples.targets))
        if self._seed is not None:
            np.random.default_rng([self._seed, epoch]).shuffle(order)
        self._epoch, self._order = epoch, order

    def __len__(self) -> int:
        return -(-len(self._order) // self._batch_size)

    def __getitem__(self, index: int) -> tuple[NDArray[Any], Targets]:
        rows = self._order[index * self._batch_size : (index + 1) * self._batch_size]
        return self._examples.get_inputs(rows, self._epoch), self._examples.targets[rows]


def create_optimizer(learning_rate: Any, precision: str, devices: Sequence[str]) -> keras.Optimizer:
    """Return Adam, with loss scaling for float16. Without `devices`, TensorFlow uses a fused CPU kernel."""
    if devices or keras.backend.backend() != "tensorflow":
        optimizer = keras.optimizers.Adam(learning_rate)
    else:
        from otoflow.training.fused_adam import FusedAdam

        optimizer = FusedAdam(learning_rate)
    return keras.optimizers.LossScaleOptimizer(optimizer) if precision == "mixed_float16" else optimizer


def fit_stage(
    model: keras.Model,
    recipe: Recipe,
    stage: TrainingStage,
    training: TrainingExamples,
    validation: TrainingExamples,
    checkpoints: CheckpointFile,
    precision: str,
    devices: Sequence[str] = (),
) -> LossCurves:
    """Train `model`, which computes in `precision`, and leave it at its lowest unweighted validation loss."""
    batches = BatchDataset(training, stage.batch_size, recipe.seed)
    learning_rate = recipe.get_learning_rate(stage)
    if stage.decay:
        learning_rate = keras.optimizers.schedules.CosineDecay(learning_rate, len(batches) * stage.epochs)
    optimizer = create_optimizer(learning_rate, precision, devices)
    weights = compute_class_weights(
        (training.targets == 1).sum(0), (training.targets == 0).sum(0), recipe.output
    )
    loss = create_weighted_loss(weights, recipe.output)
    unweighted_loss = create_weighted_loss(np.ones_like(weights), recipe.output)
    model.compile(optimizer, loss, metrics=[unweighted_loss], jit_compile=should_compile_with_xla())
    model.optimizer.build(model.trainable_variables)
    callback = _CheckpointCallback(
        model, stage, checkpoints, f"Training every layer in {precision.removeprefix('mixed_')}"
    )
    if not callback.state.is_complete(stage):
        # The epoch comes from the callback, because Keras also calls a data set's hooks when it resets it.
        epoch_callback = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: batches.set_epoch(epoch)
        )
        model.fit(
            batches,
            validation_data=BatchDataset(validation, stage.batch_size),
            initial_epoch=callback.state.epoch_count,
            epochs=stage.epochs,
            callbacks=[epoch_callback, callback],
            shuffle=False,
            verbose=0,
        )
    model.set_weights(callback.state.best_weights)
    return callback.state


class _CheckpointCallback(keras.callbacks.Callback):
    """Early stopping and checkpointing together, since Keras's callbacks lose the best epoch on resuming."""

    def __init__(
        self, model: keras.Model, stage: TrainingStage, checkpoints: CheckpointFile, task_name: str
    ) -> None:
        super().__init__()
        self._stage = stage
        self._checkpoints = checkpoints
        self._task_name = task_name
        self._variables = [*model.variables, *model.optimizer.variables]
        self._next_checkpoint_time = time.monotonic()
        self.state = checkpoints.load() or TrainingCheckpoint()
        for variable, value in zip(self._variables, self.state.latest_variables, strict=False):
            variable.assign(value)

    def on_train_begin(self, logs: object = None) -> None:
        self._report_progress(self.state.epoch_count)

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self._report_progress(self.state.epoch_count, batch)

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        state = self.state
        if state.record_epoch(logs["cross_entropy"], logs["val_cross_entropy"]):
            state.best_weights = self.model.get_weights()
        is_finished = state.is_complete(self._stage)
        self.model.stop_training = is_finished
        start = time.monotonic()
        if start >= self._next_checkpoint_time or is_finished:
            state.latest_variables = [] if is_finished else [variable.numpy() for variable in self._variables]
            self._checkpoints.save(state)
            state.latest_variables = []
            self._next_checkpoint_time = start + (time.monotonic() - start) / CHECKPOINT_TIME_FRACTION
        self._report_progress(self._stage.epochs if is_finished else state.epoch_count)

    def _report_progress(self, epoch_count: int, batch_count: int = 0) -> None:
        steps_per_epoch = self.params["steps"]
        progress.report_progress(
            self._task_name, epoch_count * steps_per_epoch + batch_count, self._stage.epochs * steps_per_epoch
        )
