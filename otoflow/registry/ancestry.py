"""Linking a federated run to its initial model, so that an erasure also marks the run's version."""

from mlflow import MlflowClient

from otoflow.data.withdrawals import record_ancestors
from otoflow.model.adaptation import BASE_RUN_TAG
from otoflow.registry.lookup import is_model_path, load_version, open_model
from otoflow.registry.versions import get_version
from otoflow.storage.store import Store


def record_first_model(client: MlflowClient, store: Store, run: str, first_model: str) -> None:
    """Record the data set of `first_model` and, if it is an alias or a number, its version's run."""
    names = [open_model(first_model).spec.dataset]
    if not is_model_path(first_model):
        version = get_version(client, load_version(first_model)[0])
        names += [version.run_id, version.tags.get(BASE_RUN_TAG)]
    record_ancestors(store, run, names)
