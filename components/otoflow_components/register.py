from kfp import dsl

from otoflow_components.definition import component


@component
def register(model: dsl.Input[dsl.Model], run_id: str = "") -> str:
    """Record the model in MLflow as the next version, aliased challenger.

    Args:
        model: The finished model.
        run_id: An MLflow run to finish with it, or empty for a new one.

    Returns:
        The version's number.
    """
    from pathlib import Path

    from otoflow.data.withdrawals import guard_registration
    from otoflow.model.adaptation import read_adaptations
    from otoflow.model.directory import ModelDirectory
    from otoflow.registry.register import register_version
    from otoflow.storage.store import open_store
    from otoflow.training.checkpoint import get_checkpoint_prefix
    from otoflow_components.task import log_task

    with log_task():
        store, model_directory = open_store(), ModelDirectory.open(Path(model.path))
        dataset_ids = [adaptation.dataset for adaptation in read_adaptations(model_directory).values()]
        # A federated version names no data set. It has spent its ε, so it is registered and left to the gate.
        with guard_registration(store, [model_directory.spec.dataset, *dataset_ids]):
            version = register_version(model_directory, run_id or None)
        store.delete(get_checkpoint_prefix(model_directory.spec))
        return version
