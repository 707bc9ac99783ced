"""A stage's losses by epoch, and its early-stopping rule."""

from dataclasses import dataclass, field

import numpy as np

from otoflow.config.recipe import TrainingStage
from otoflow.errors import OtoflowError
from otoflow.model.evaluation_results import TrainingHistory


@dataclass
class LossCurves:
    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)

    @property
    def epoch_count(self) -> int:
        return len(self.loss)

    def record_epoch(self, loss: float, validation_loss: float | np.floating) -> bool:
        """Record an epoch's losses, and return whether its validation loss is the lowest so far."""
        if not np.isfinite(loss + validation_loss):
            raise OtoflowError(
                f"training diverged in epoch {self.epoch_count + 1}; lower the recipe's learning_rate"
            )
        self.loss.append(float(loss))
        self.validation_loss.append(float(validation_loss))
        return self._count_epochs_since_best() == 0

    def is_complete(self, stage: TrainingStage) -> bool:
        """Return whether `stage` has reached its epoch limit or should stop early."""
        if self.epoch_count >= stage.epochs:
            return True
        return self.epoch_count > 0 and self._count_epochs_since_best() >= stage.patience

    def extend_history(self, history: TrainingHistory) -> TrainingHistory:
        """Return `history` extended by these curves."""
        curves = {"loss": self.loss, "validation_loss": self.validation_loss}
        return TrainingHistory(
            curves={name: (*history.curves.get(name, ()), *losses) for name, losses in curves.items()}
        )

    def _count_epochs_since_best(self) -> int:
        return self.epoch_count - 1 - int(np.argmin(self.validation_loss))
