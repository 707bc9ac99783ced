from kfp import dsl

from otoflow_components.definition import component


@component
def evaluate(
    dataset: dsl.Input[dsl.Dataset],
    trained: dsl.Input[dsl.Model],
    model: dsl.Output[dsl.Model],
    metrics: dsl.Output[dsl.Metrics],
    report: dsl.Output[dsl.HTML],
) -> None:
    """Score the test split, beside the champion.

    Args:
        dataset: The data set's manifest.
        trained: The trained model.
        model: The finished model, with its evidence and card.
        metrics: The headline figures.
        report: The evaluation report.
    """
    from pathlib import Path

    from otoflow.data.dataset import DataSet
    from otoflow.evaluation.champion import find_baseline_model
    from otoflow.evaluation.evaluate import evaluate_trained_model
    from otoflow.model.directory import ModelDirectory
    from otoflow.networks.devices import use_gpus
    from otoflow.storage.store import open_store
    from otoflow_components.task import log_task, publish_results

    with log_task(), use_gpus(0):
        store, loaded_dataset = open_store(), DataSet.from_file(Path(dataset.path))
        baseline_model = find_baseline_model(store, loaded_dataset.synthetic)
        evaluated_model = evaluate_trained_model(
            store, loaded_dataset, ModelDirectory.open(Path(trained.path)), Path(model.path), baseline_model
        )
        publish_results(evaluated_model, metrics, report)
