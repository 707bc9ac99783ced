from otoflow_components.definition import component


@component
def study_allocate_gpus(share: str, accelerators: str) -> str:
    """Decide how many GPUs the task that runs some of a study's cells reserves.

    Args:
        share: The plan's key in the store and the cells' indices, separated by spaces.
        accelerators: The maximum number of GPUs for that task.

    Returns:
        The number of GPUs, which is 0 unless an unfinished cell fine-tunes.
    """
    from otoflow.storage.store import open_store
    from otoflow.study.run import count_trial_gpus, load_shard
    from otoflow.training.gpu_allocation import parse_gpu_count
    from otoflow_components.task import log_task

    with log_task():
        store = open_store()
        study, trials = load_shard(store, share)
        return str(count_trial_gpus(store, study, trials, parse_gpu_count(accelerators)))
