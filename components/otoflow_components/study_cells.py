from otoflow_components.definition import component


@component
def study_cells(share: str, accelerators: str = "0", accelerator_type: str = "") -> int:
    """Train and test some of a study's cells, skipping those that are finished.

    Args:
        share: The plan's key in the store and the cells' indices, separated by spaces.
        accelerators: How many GPUs to fine-tune on.
        accelerator_type: Their resource name. KFP passes a loop only what a task in it takes as input.

    Returns:
        How many cells were not finished before.
    """
    from otoflow.networks.devices import use_gpus
    from otoflow.storage.store import open_store
    from otoflow.study.run import load_shard, run_trials
    from otoflow.training.gpu_allocation import parse_gpu_count
    from otoflow_components.task import log_task

    with log_task():
        store, gpu_count = open_store(), parse_gpu_count(accelerators)
        study, trials = load_shard(store, share)
        with use_gpus(gpu_count):
            return run_trials(store, study, trials, gpu_count)
