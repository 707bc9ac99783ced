"""The study pipeline: a plan, its cells fanned out over tasks, and a report."""

from typing import Any

from kfp import dsl, kubernetes

from otoflow.cluster.task_resources import TRAINING_MEMORY_REQUEST
from otoflow_components.definition import CUDA_IMAGE
from otoflow_components.study_allocate_gpus import study_allocate_gpus
from otoflow_components.study_cells import study_cells
from otoflow_components.study_features import study_features
from otoflow_components.study_plan import study_plan
from otoflow_components.study_report import study_report
from otoflow_pipelines.cluster import configure_pod, request_accelerators


def _create_study_pipeline(pipeline_name: str, *, use_gpu: bool) -> Any:
    default_gpu_count = "1" if use_gpu else "0"

    @dsl.pipeline(name=pipeline_name)
    def study(
        name: str,
        sources: list[str] = [],  # noqa: B006
        sites: dict = {},  # noqa: B006
        labels: str = "",
        site_labels: dict = {},  # noqa: B006
        recipe: str = "",
        taxonomy: str = "",
        mapping: str = "",
        rater: str = "",
        settings: str = "",
        tasks: int = 10,
        accelerator_count: str = default_gpu_count,
        accelerator_type: str = "nvidia.com/gpu",
    ) -> str:
        """Run a comparison on pooled images, and log its report to MLflow. It is not private.

        Args:
            name: backbones, federation, privacy, transfer or leakage.
            sources: Where the images are, such as ["s3://images/clinic"].
            sites: Further sources by their hospitals' names, such as {"north": "s3://images/north"}.
            labels: A label file's address. Leave it empty for class directories or each source's labels.csv.
            site_labels: Instead, each site's label file, such as {"north": "s3://images/north.csv"}.
            recipe: A preset's name, or a recipe as YAML. Leave it empty for the study's own.
            taxonomy: A taxonomy as YAML. Leave it empty for the built-in one.
            mapping: What unknown label names mean, as YAML, such as "Cholestatoma: cholesteatoma".
            rater: Whose labels to train on. Leave it empty for the consensus.
            settings: The study's settings as YAML, such as {folds: 10}.
            tasks: The maximum number of pods that the cells are distributed among.
            accelerator_count: GPUs for each of those pods that fine-tunes. One more pod first extracts
                features on one GPU. Only the pipeline otoflow-study-gpu reserves any.
            accelerator_type: The GPUs' Kubernetes resource name.

        Returns:
            The study's run in MLflow.
        """
        planning = study_plan(
            name=name,
            sources=sources,
            sites=sites,
            labels=labels,
            site_labels=site_labels,
            recipe=recipe,
            taxonomy=taxonomy,
            mapping=mapping,
            rater=rater,
            settings=settings,
            tasks=tasks,
            accelerators=accelerator_count,
        )
        plan = configure_pod(planning, memory=TRAINING_MEMORY_REQUEST).outputs["plan"]
        if use_gpu:
            extraction_gpus = planning.outputs["extraction_gpus"]
            extraction = study_features(plan=plan, accelerators=extraction_gpus)
            configure_pod(extraction, memory=TRAINING_MEMORY_REQUEST, retries=5)
            _configure_gpus(extraction, extraction_gpus, accelerator_type)
        with dsl.ParallelFor(planning.outputs["Output"]) as share:
            cell_gpus = accelerator_count
            if use_gpu:
                allocation = study_allocate_gpus(share=share, accelerators=accelerator_count)
                cell_gpus = configure_pod(allocation).after(extraction).output
            cells = study_cells(share=share, accelerators=cell_gpus, accelerator_type=accelerator_type)
            configure_pod(cells, memory=TRAINING_MEMORY_REQUEST, retries=5)  # A retry skips finished cells.
            if use_gpu:
                _configure_gpus(cells, cell_gpus, accelerator_type)
        return configure_pod(study_report(plan=plan)).after(cells).outputs["Output"]

    return study


def _configure_gpus(task: dsl.PipelineTask, count: Any, resource_name: Any) -> None:
    request_accelerators(task.set_container_image(CUDA_IMAGE), count, resource_name)
    kubernetes.add_toleration(task, key="nvidia.com/gpu", operator="Exists")


study = _create_study_pipeline("otoflow-study", use_gpu=False)
study_gpu = _create_study_pipeline("otoflow-study-gpu", use_gpu=True)
