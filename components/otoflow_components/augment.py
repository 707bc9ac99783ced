from kfp import dsl

from otoflow_components.definition import component


@component
def augment(
    dataset: dsl.Input[dsl.Dataset],
    recipe: str,
    views: dsl.Output[dsl.Dataset],
    preview: dsl.Output[dsl.HTML],
    accelerators: str = "0",
) -> None:
    """Make seeded views of the training images, and cache their features in the artifact store.

    Args:
        dataset: The data set's manifest.
        recipe: A preset's name, or a recipe as YAML.
        views: Which views were cached.
        preview: A sheet of example views.
        accelerators: The maximum number of GPUs. At most one is used.
    """
    from pathlib import Path

    from otoflow.config.recipe import Recipe
    from otoflow.data.dataset import DataSet
    from otoflow.storage.store import open_store
    from otoflow.training.gpu_allocation import parse_gpu_count
    from otoflow.training.views import prepare_views, render_view_preview
    from otoflow_components.task import log_task

    with log_task():
        store, loaded_dataset = open_store(), DataSet.from_file(Path(dataset.path))
        view_manifest = prepare_views(
            store, loaded_dataset, Recipe.parse(recipe), parse_gpu_count(accelerators)
        )
        Path(views.path).write_bytes(view_manifest.to_json())
        Path(preview.path).write_text(render_view_preview(store, loaded_dataset, view_manifest), "utf-8")
