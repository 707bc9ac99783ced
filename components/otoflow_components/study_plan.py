from kfp import dsl

from otoflow_components.definition import component


@component
def study_plan(
    name: str,
    sources: list[str],
    sites: dict,
    labels: str,
    site_labels: dict,
    recipe: str,
    taxonomy: str,
    mapping: str,
    rater: str,
    settings: str,
    tasks: int,
    plan: dsl.OutputPath(str),  # type: ignore[valid-type]
    extraction_gpus: dsl.OutputPath(str),  # type: ignore[valid-type]
    accelerators: str = "0",
) -> list[str]:
    """Ingest the images, check every cell of a study, and distribute the cells among tasks.

    Args:
        name: backbones, federation, privacy, transfer or leakage.
        sources: Directories, zip archives or s3://bucket/prefix addresses.
        sites: Further sources, by their hospitals' names.
        labels: The address of one label file for all images, or empty.
        site_labels: Label files' addresses, by their hospitals' names.
        recipe: A preset's name, a recipe as YAML, or empty for the study's own.
        taxonomy: A taxonomy as YAML, or empty for the built-in one.
        mapping: What unknown names in the labels mean, as YAML.
        rater: Whose labels to use, or empty for the consensus.
        settings: The study's settings as YAML.
        tasks: The maximum number of tasks that the cells are distributed among.
        plan: The plan's key in the store.
        extraction_gpus: 1 if a GPU is to compute the cells' features, otherwise 0.
        accelerators: The maximum number of GPUs for one of the later tasks.

    Returns:
        For each task, the plan's key and its cells' indices. kfp.local loops only over an unnamed output,
        and passes no other output to a loop.
    """
    from pathlib import Path

    from otoflow.networks.devices import use_gpus
    from otoflow.storage.store import open_store
    from otoflow.study.plan import Study, StudyRequest
    from otoflow.study.run import cache_features, list_study_feature_requests
    from otoflow.training.gpu_allocation import count_extraction_gpus, parse_gpu_count
    from otoflow_components.task import log_task

    with log_task(), use_gpus(0):
        gpu_limit = parse_gpu_count(accelerators)
        request_values = {
            "name": name,
            "sources": sources,
            "sites": sites,
            "labels": labels,
            "recipe": recipe,
            "site_labels": site_labels,
            "taxonomy": taxonomy,
            "mapping": mapping,
            "rater": rater,
            "settings": settings,
        }
        store = open_store()
        study = Study.from_request(store, StudyRequest.from_values(request_values, "the study"))
        shards = study.partition_trials(tasks)
        recipes = {cell.recipe for cell in study.trials}
        gpu_count = count_extraction_gpus(store, list_study_feature_requests(study, recipes), gpu_limit)
        Path(extraction_gpus).write_text(str(gpu_count))
        if len(recipes) == 1 and not gpu_count:  # Otherwise each task would compute the same features.
            cache_features(store, study, recipes.pop())
        plan_key = study.save(store)
        Path(plan).write_text(plan_key)
        return [" ".join(map(str, (plan_key, *cell_indices))) for cell_indices in shards]
