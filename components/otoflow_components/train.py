from kfp import dsl

from otoflow_components.definition import component


@component
def train(
    dataset: dsl.Input[dsl.Dataset],
    views: dsl.Input[dsl.Dataset],
    recipe: str,
    model: dsl.Output[dsl.Model],
    accelerators: str = "0",
) -> None:
    """Train a network on the views, resuming from a checkpoint if there is one, and export its graph.

    Args:
        dataset: The data set's manifest.
        views: The views to train on.
        recipe: A preset's name, or a recipe as YAML.
        model: The trained model, with its calibration and thresholds.
        accelerators: How many GPUs to fine-tune on. A recipe that trains only a head uses none.
    """
    from pathlib import Path

    from otoflow.config.recipe import Recipe
    from otoflow.data.dataset import DataSet
    from otoflow.networks.devices import use_gpus
    from otoflow.storage.store import open_store
    from otoflow.training.gpu_allocation import count_training_gpus, parse_gpu_count
    from otoflow.training.train import train_model
    from otoflow.training.views import ViewManifest
    from otoflow_components.task import log_task

    with log_task():
        effective_recipe = Recipe.parse(recipe).replace(**dict(ViewManifest.from_file(Path(views.path))))
        loaded_dataset = DataSet.from_file(Path(dataset.path))
        with use_gpus(count_training_gpus(effective_recipe, parse_gpu_count(accelerators))) as devices:
            train_model(open_store(), loaded_dataset, effective_recipe, Path(model.path), devices)
        model.framework = "keras"
