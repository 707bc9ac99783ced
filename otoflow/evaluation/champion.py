"""The champion as the baseline model that a run scores beside its challenger."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from otoflow.data.dataset import DataSet, LabelledImage
from otoflow.errors import OtoflowError
from otoflow.model.directory import ModelDirectory
from otoflow.model.predictor import Predictor
from otoflow.promotion.gate import is_comparison_baseline
from otoflow.registry.direct_reader import CHAMPION, RegistryUnavailableError
from otoflow.registry.lookup import find_registered_model
from otoflow.storage.store import Store


@dataclass(frozen=True)
class BaselineModel:
    model: ModelDirectory
    training_images: frozenset[str] | None = None
    """The images that it was trained or calibrated on, or None if its data set is not in this store."""
    training_patients: frozenset[str] = frozenset()
    samples: Mapping[str, LabelledImage] = field(default_factory=dict)
    """Its data set, by image hash."""

    def was_trained_on(self, image: LabelledImage) -> bool:
        """Return whether the model was trained or calibrated on `image` or on one of its patients."""
        return image.image in (self.training_images or ()) or not self.training_patients.isdisjoint(
            image.patients
        )


def find_baseline_model(store: Store, synthetic: bool) -> BaselineModel | None:
    """Return the champion if the gate will compare a challenger with it. `synthetic` is the challenger's."""
    try:
        _, model = find_registered_model(CHAMPION) or (None, None)
        if model is None or not is_comparison_baseline(model.spec, synthetic):
            return None
        Predictor(model)
    except RegistryUnavailableError:
        raise
    except OtoflowError as error:  # A damaged champion must not block the training of its successor.
        logging.getLogger(__name__).warning("The champion cannot be scored: %s", error)
        return None
    if model.spec.dataset:
        with suppress(FileNotFoundError):
            samples = {sample.image: sample for sample in DataSet.load(store, model.spec.dataset).samples}
            training_samples = [sample for sample in samples.values() if sample.split != "test"]
            patients = frozenset(patient for sample in training_samples for patient in sample.patients)
            return BaselineModel(
                model, frozenset(sample.image for sample in training_samples), patients, samples
            )
    return BaselineModel(model)
