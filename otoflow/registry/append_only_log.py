"""Write-once entries stored in MLflow, and so shared by every client of the registry.

Tags and aliases can be overwritten by anyone at any time. A run's parameters cannot: the database takes the
first value for a key and refuses any other. So the entries are the parameters of one run.
"""

from dataclasses import dataclass
from typing import Self

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from otoflow.errors import OtoflowError
from otoflow.registry.client import get_experiment_id, suppress_mlflow_errors
from otoflow.registry.direct_reader import NOT_FOUND_CODES, RUN_TAG
from otoflow.settings import MODEL_NAME

RUN_NAME = "Promotion history (do not delete)"


@dataclass(frozen=True)
class AppendOnlyLog:
    client: MlflowClient
    run_id: str

    @classmethod
    def open(cls, client: MlflowClient) -> Self:
        """Return the registered model's log. The first call creates both the model and the log."""
        if run_id := _get_run_id(client):
            return cls(client, run_id)
        new_run_id = client.create_run(get_experiment_id(client), run_name=RUN_NAME).info.run_id
        client.set_terminated(new_run_id)
        # The model and its tag are one insert, so only one of two concurrent first calls sets its run.
        with suppress_mlflow_errors("RESOURCE_ALREADY_EXISTS"):
            client.create_registered_model(MODEL_NAME, {RUN_TAG: new_run_id}, "Multilabel eardrum classifier")
        run_id = _get_run_id(client)
        if not run_id:
            run_id = new_run_id
            client.set_registered_model_tag(MODEL_NAME, RUN_TAG, run_id)
        if run_id != new_run_id:
            client.delete_run(new_run_id)
        return cls(client, run_id)

    def read(self) -> dict[str, str]:
        """Return every entry, by key."""
        return self._get_run().data.params

    def write(self, key: str, value: str) -> bool:
        """Store `value` under `key`. Return False if `key` already has another value."""
        if self._get_run().info.lifecycle_stage != "active":  # Deletion in the UI is a soft delete.
            self.client.restore_run(self.run_id)
        try:
            self.client.log_param(self.run_id, key, value, synchronous=True)
        except MlflowException:
            if (stored_value := self.read().get(key)) is None:
                raise
            return stored_value == value
        return True

    def _get_run(self) -> Run:
        with suppress_mlflow_errors(*NOT_FOUND_CODES):
            return self.client.get_run(self.run_id)
        raise OtoflowError(
            f"the promotion history (MLflow run {self.run_id}) is gone; restore MLflow's database, or "
            f"delete the registered model's tag {RUN_TAG} to begin a new history"
        )


def _get_run_id(client: MlflowClient) -> str | None:
    with suppress_mlflow_errors(*NOT_FOUND_CODES):
        return client.get_registered_model(MODEL_NAME).tags.get(RUN_TAG)
    return None
