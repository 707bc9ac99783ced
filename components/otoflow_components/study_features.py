from otoflow_components.definition import component


@component
def study_features(plan: str, accelerators: str) -> None:
    """Cache, on a GPU, the features that a study's cells share.

    Args:
        plan: The plan's key in the store.
        accelerators: 1, or 0 to leave the features to the tasks that run the cells.
    """
    from otoflow.storage.store import open_store
    from otoflow.study.plan import Study
    from otoflow.study.run import cache_features
    from otoflow.training.gpu_allocation import parse_gpu_count
    from otoflow_components.task import log_task

    with log_task():
        if gpu_count := parse_gpu_count(accelerators):
            store = open_store()
            study = Study.load(store, plan)
            for recipe in dict.fromkeys(trial.recipe for trial in study.trials):
                cache_features(store, study, recipe, gpu_count)
