from kfp import dsl

from otoflow_components.definition import component


@component
def allocate_gpus(
    dataset: dsl.Input[dsl.Dataset],
    recipe: str,
    accelerators: str,
    extraction_gpus: dsl.OutputPath(str),  # type: ignore[valid-type]
    training_gpus: dsl.OutputPath(str),  # type: ignore[valid-type]
) -> None:
    """Decide how many GPUs each task reserves, so that none reserves a GPU that it would not use.

    Args:
        dataset: The data set's manifest.
        recipe: A preset's name, or a recipe as YAML.
        accelerators: The maximum number of GPUs for one task.
        extraction_gpus: 1 if the recipe needs features that are not cached, otherwise 0.
        training_gpus: All of them if the recipe fine-tunes, otherwise 0.
    """
    from pathlib import Path

    from otoflow.config.recipe import Recipe
    from otoflow.data.dataset import DataSet
    from otoflow.storage.store import open_store
    from otoflow.training.gpu_allocation import count_extraction_gpus, count_training_gpus, parse_gpu_count
    from otoflow.training.views import list_feature_requests
    from otoflow_components.task import log_task

    with log_task():
        gpu_limit, loaded_recipe = parse_gpu_count(accelerators), Recipe.parse(recipe)
        requests = list_feature_requests(DataSet.from_file(Path(dataset.path)), loaded_recipe)
        Path(extraction_gpus).write_text(str(count_extraction_gpus(open_store(), requests, gpu_limit)))
        Path(training_gpus).write_text(str(count_training_gpus(loaded_recipe, gpu_limit)))
