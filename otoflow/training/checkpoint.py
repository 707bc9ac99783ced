"""The state of a fine-tuning stage, kept in the store so that it outlives the process."""

import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otoflow.model.spec import ModelSpec
from otoflow.serialization import check_version
from otoflow.storage.store import Store
from otoflow.training.early_stopping import LossCurves

FORMAT = "otoflow.checkpoint"
VERSION = 1


def get_checkpoint_prefix(spec: ModelSpec) -> str:
    """Return the store prefix that holds a run's checkpoints until its version is registered."""
    return f"checkpoints/{spec.dataset}/{spec.recipe.compute_fingerprint()}"


@dataclass
class TrainingCheckpoint(LossCurves):
    best_weights: list[NDArray[Any]] = field(default_factory=list)
    """The weights of the best epoch so far."""
    latest_variables: list[NDArray[Any]] = field(default_factory=list)
    """Weights, random state and optimiser state after the last epoch."""


@dataclass(frozen=True)
class CheckpointFile:
    store: Store
    key: str

    def save(self, state: TrainingCheckpoint) -> None:
        arrays: dict[str, Any] = {
            "version": VERSION,
            "loss": state.loss,
            "validation_loss": state.validation_loss,
        }
        arrays |= {f"best/{index}": array for index, array in enumerate(state.best_weights)}
        arrays |= {f"latest/{index}": array for index, array in enumerate(state.latest_variables)}
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        self.store.write(self.key, buffer.getvalue())

    def load(self) -> TrainingCheckpoint | None:
        """Return the saved checkpoint, or None if there is none."""
        if not self.store.exists(self.key):
            return None
        arrays = np.load(io.BytesIO(self.store.read(self.key)))
        check_version(FORMAT, int(arrays["version"]), VERSION, self.key)
        return TrainingCheckpoint(
            loss=arrays["loss"].tolist(),
            validation_loss=arrays["validation_loss"].tolist(),
            best_weights=[arrays[name] for name in arrays if name.startswith("best/")],
            latest_variables=[arrays[name] for name in arrays if name.startswith("latest/")],
        )
