"""Training every layer: fine-tuning a pretrained encoder, or learning one from scratch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import keras
import numpy as np
from numpy.typing import NDArray

from otoflow import progress
from otoflow.config.recipe import Recipe, TrainingStage
from otoflow.data.dataset import DataSet, Sample, build_target_matrix, get_image_key
from otoflow.features.extraction import create_disk_backed_array
from otoflow.images.augment import create_augmented_view
from otoflow.images.decode import Pixels, decode_image
from otoflow.model.evaluation_results import TrainingHistory
from otoflow.model.parameters import NetworkParameters
from otoflow.model.spec import ModelSpec
from otoflow.networks.build import build_encoder, build_network
from otoflow.networks.devices import enter_device_scope
from otoflow.networks.encoder_identity import compute_encoder_id
from otoflow.networks.keras_conversion import build_keras_head
from otoflow.parallel import map_in_threads
from otoflow.storage.store import Store
from otoflow.training.checkpoint import CheckpointFile, get_checkpoint_prefix
from otoflow.training.early_stopping import LossCurves
from otoflow.training.fused import fold_batch_norms
from otoflow.training.loss import compute_cross_entropy
from otoflow.training.precision import (
    FULL_PRECISION,
    is_gradient_accurate,
    is_loss_accurate,
    select_precision,
    use_precision,
)
from otoflow.training.stage import BatchDataset, TrainingExamples, fit_stage

GRADIENT_CHECK_IMAGE_COUNT = 8


def fine_tune_network(
    store: Store,
    dataset: DataSet,
    spec: ModelSpec,
    initial_head: NetworkParameters | None,
    history: TrainingHistory,
    devices: Sequence[str],
) -> tuple[keras.Model, TrainingHistory]:
    """Run the recipe's `train: all` stages, and return the network and the extended `history`.

    Training starts from `initial_head`, or from an untrained head if that is None. It runs on
    `devices`, or on the CPU if there are none.
    """
    recipe = spec.recipe
    training = _load_examples(store, dataset.get_split("train"), spec, augment=recipe.augmentation.views > 0)
    validation = _load_examples(store, dataset.get_split("validation"), spec, augment=False)
    with enter_device_scope(devices):
        keras.utils.set_random_seed(recipe.seed)
        encoder = build_encoder(recipe.encoder, recipe.seed)
        head = build_keras_head(
            recipe,
            initial_head
            or NetworkParameters.create_untrained(recipe, encoder.output.shape[1], len(spec.labels)),
        )
        # A separate model over the shared layers is compiled, so the saved network references no loss.
        fused_encoder = fold_batch_norms(encoder)
        model = keras.Model(fused_encoder.input, head(fused_encoder.output))
        tuner = _FineTuner(
            recipe, model, fused_encoder, encoder.get_layer("backbone"), training, validation, store, devices
        )
        precision = select_precision(recipe, tuner.backbone, devices)
        for stage_index, stage in enumerate(recipe.stages):
            if stage.train == "all":
                key = (
                    f"{get_checkpoint_prefix(spec)}/{compute_encoder_id(recipe.encoder)}/stage-{stage_index}"
                )
                history = tuner.run_checked_stage(stage, precision, key).extend_history(history)
    return build_network(encoder, head), history


@dataclass(frozen=True)
class _FineTuner:
    recipe: Recipe
    model: keras.Model
    encoder: keras.Model
    backbone: keras.Model
    training: TrainingExamples
    validation: TrainingExamples
    store: Store
    devices: Sequence[str]

    def run_checked_stage(self, stage: TrainingStage, precision: str, key: str) -> LossCurves:
        """Run `stage` in `precision` if it passes the checks before and after, and otherwise in float32."""
        if precision != FULL_PRECISION:
            initial_weights = self.model.get_weights()
            image_count = len(self.training.targets)
            pixels = self.training.get_inputs(
                np.linspace(0, image_count - 1, GRADIENT_CHECK_IMAGE_COUNT, dtype=int), 0
            )
            if is_gradient_accurate(precision, self.encoder, self.backbone, pixels):
                curves = self._run_stage(stage, precision, key)
                if is_loss_accurate(min(curves.validation_loss), self._compute_validation_loss(stage)):
                    return curves
                self.model.set_weights(initial_weights)
            logging.getLogger(__name__).warning(
                "%s failed its accuracy check, so %s is used", precision, FULL_PRECISION
            )
        return self._run_stage(stage, FULL_PRECISION, key)

    def _run_stage(self, stage: TrainingStage, precision: str, key: str) -> LossCurves:
        file = CheckpointFile(self.store, f"{key}-{precision}.npz")
        with use_precision(precision, self.backbone):
            return fit_stage(
                self.model, self.recipe, stage, self.training, self.validation, file, precision, self.devices
            )

    def _compute_validation_loss(self, stage: TrainingStage) -> float:
        batches = BatchDataset(self.validation, stage.batch_size)
        logits = np.concatenate([self.model(batches[index][0]) for index in range(len(batches))])
        return float(compute_cross_entropy(self.validation.targets, logits, self.recipe.output)[0].mean())


def _load_examples(
    store: Store, samples: Sequence[Sample], spec: ModelSpec, augment: bool
) -> TrainingExamples:
    """Return examples that yield a new view of each image per epoch. Images are decoded once, to disk."""
    size = spec.recipe.encoder.image_size
    augmentation = spec.recipe.augmentation
    pixels = create_disk_backed_array((len(samples), size, size, 3), np.uint8)
    decoded = map_in_threads(
        lambda sample: decode_image(store.read(get_image_key(sample.image)), size), samples
    )
    for row, image_pixels in enumerate(
        progress.track_progress(decoded, f"Decoding {samples[0].split} images", len(samples))
    ):
        pixels[row] = image_pixels

    def get_inputs(rows: NDArray[np.integer], epoch: int) -> Pixels:
        view_index = epoch + 1 if augment else 0
        views = map_in_threads(
            lambda row: create_augmented_view(pixels[row], samples[row].image, view_index, augmentation), rows
        )
        return np.stack(list(views))

    return TrainingExamples(build_target_matrix(samples, spec.labels), get_inputs)
