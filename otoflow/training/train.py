"""Central training: a recipe's stages, from a data set to a model directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from otoflow.array_types import Floats
from otoflow.calibration.decisions import fit_decisions
from otoflow.config.recipe import Recipe
from otoflow.data.dataset import DataSet, Sample, build_target_matrix, compute_group_weights
from otoflow.evaluation.inference import compute_sample_logits
from otoflow.features.extraction import extract_image_features, extract_view_features
from otoflow.model.directory import HISTORY_FILE, ModelDirectory
from otoflow.model.evaluation_results import TrainingHistory
from otoflow.model.parameters import NetworkParameters
from otoflow.model.predictor import Predictor
from otoflow.model.spec import MIN_LABEL_GROUP_COUNT, ModelSpec
from otoflow.networks.head_export import save_frozen_network
from otoflow.storage.store import Store
from otoflow.training.head import EncodedImages, fit_head, refit_head
from otoflow.training.label_selection import create_draft_spec


@dataclass(frozen=True)
class FittedHead:
    """A head on the pretrained encoder."""

    store: Store
    spec: ModelSpec
    network: NetworkParameters
    history: TrainingHistory

    def compute_logits(self, samples: Sequence[Sample]) -> Floats:
        """Return the logits [N, L] of `samples`."""
        return self.network.compute_logits(
            extract_image_features(self.store, _get_image_digests(samples), self.spec.recipe.encoder)
        )


def fit_frozen_model(
    store: Store, dataset: DataSet, recipe: Recipe, min_label_groups: int = MIN_LABEL_GROUP_COUNT
) -> FittedHead:
    """Return the head after the recipe's head stages. It needs no test split and no TensorFlow.

    If nothing is fine-tuned afterwards, the head is calibrated on the validation split and then fitted
    again with that split included.
    """
    spec = create_draft_spec(dataset, recipe, ("train", "validation"), min_label_groups)
    samples = dataset.get_split("train") + dataset.get_split("validation")
    training_count = len(dataset.get_split("train"))
    augmentation = (
        recipe.augmentation if recipe.stages[0].train == "head" else recipe.augmentation.replace(views=0)
    )
    images = EncodedImages(
        extract_view_features(store, _get_image_digests(samples), recipe.encoder, augmentation),
        build_target_matrix(samples, spec.labels),
        compute_group_weights([sample.group for sample in samples]),
    )
    network, history, epoch_counts = fit_head(recipe, images[:training_count], images[training_count:])
    if not recipe.fine_tunes:
        spec = fit_decisions(spec, dataset, network.compute_logits(images.features[training_count:, 0]))
        network = refit_head(recipe, images, epoch_counts)
    return FittedHead(store, spec, network, history)


def train_model(
    store: Store,
    dataset: DataSet,
    recipe: Recipe,
    output_directory: Path,
    devices: Sequence[str] = (),
    min_label_groups: int = MIN_LABEL_GROUP_COUNT,
) -> ModelDirectory:
    """Train, calibrate and export a model into `output_directory`, and return it.

    After an interruption, fine-tuning resumes from its last checkpoint.
    """
    spec = create_draft_spec(dataset, recipe, min_label_groups=min_label_groups)
    fitted = fit_frozen_model(store, dataset, recipe, min_label_groups) if recipe.encoder.pretrained else None
    head, history = (fitted.network, fitted.history) if fitted else (None, TrainingHistory())
    if fitted and not recipe.fine_tunes:
        spec = fitted.spec
        save_frozen_network(recipe, fitted.network, output_directory)
    else:
        from otoflow.networks.export import save_network
        from otoflow.training.fine_tuning import fine_tune_network

        network, history = fine_tune_network(store, dataset, spec, head, history, devices)
        save_network(network, output_directory)
        uncalibrated_predictor = Predictor(ModelDirectory.write_manifest(output_directory, spec))
        spec = fit_decisions(
            spec,
            dataset,
            compute_sample_logits(store, uncalibrated_predictor, dataset.get_split("validation")),
        )
    (output_directory / HISTORY_FILE).write_bytes(history.to_json())
    return ModelDirectory.write_manifest(output_directory, spec)


def _get_image_digests(samples: Sequence[Sample]) -> list[str]:
    return [sample.image for sample in samples]
