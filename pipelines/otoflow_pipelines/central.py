"""The central pipeline: from labelled images to a registered challenger."""

from typing import Any

from kfp import dsl, kubernetes

from otoflow.cluster.task_resources import TRAINING_MEMORY_REQUEST
from otoflow_components.allocate_gpus import allocate_gpus
from otoflow_components.augment import augment
from otoflow_components.definition import CUDA_IMAGE
from otoflow_components.evaluate import evaluate
from otoflow_components.ingest import ingest
from otoflow_components.register import register
from otoflow_components.train import train
from otoflow_pipelines.cluster import configure_pod, request_accelerators


def create_central_pipeline(*, use_gpu: bool = False) -> Any:
    """Return the pipeline otoflow-central, or with `use_gpu` otoflow-central-gpu.

    The image is fixed when the pipeline is compiled, since DockerRunner cannot take it as a parameter.
    It is not built at import, where KFP's inspection of the call stack takes several times as long.
    """
    name = "otoflow-central-gpu" if use_gpu else "otoflow-central"
    default_gpu_count = "1" if use_gpu else "0"

    @dsl.pipeline(name=name)
    def central(
        sources: list[str],
        labels: str = "",
        recipe: str = "default",
        taxonomy: str = "",
        mapping: str = "",
        rater: str = "",
        corrections: str = "",
        dataset_id: str = "",
        accelerator_count: str = default_gpu_count,
        accelerator_type: str = "nvidia.com/gpu",
        node_selector: dict = {},  # noqa: B006
        tolerations: list = [{"key": "nvidia.com/gpu", "operator": "Exists"}],  # noqa: B006
    ) -> str:
        """Ingest, augment, train, evaluate, and register the model in MLflow as challenger.

        Args:
            sources: Where the images are, such as ["s3://images/clinic"].
            labels: A label file's address. Leave it empty for class directories or each source's labels.csv.
            recipe: A preset's name, such as default or method-a, or a recipe as YAML.
            taxonomy: A taxonomy as YAML. Leave it empty for the built-in one.
            mapping: What unknown label names mean, as YAML, such as "Cholestatoma: cholesteatoma".
            rater: Whose labels to train on. Leave it empty for the consensus.
            corrections: The address of a label file that overlays those labels, or empty.
            dataset_id: A stored data set's id, to use instead of sources, which must then be [].
            accelerator_count: GPUs for fine-tuning, of which one extracts features. Only the pipeline
                otoflow-central-gpu reserves any, and only for a task that uses them.
            accelerator_type: The GPUs' Kubernetes resource name.
            node_selector: Labels of the nodes that may train or use a GPU, such as {"pool": "gpu"}.
            tolerations: Taints that those tasks tolerate.

        Returns:
            The number of the registered version.
        """
        ingestion = ingest(
            sources=sources,
            labels=labels,
            taxonomy=taxonomy,
            mapping=mapping,
            rater=rater,
            corrections=corrections,
            dataset_id=dataset_id,
        )
        dataset = configure_pod(ingestion).outputs["dataset"]
        extraction_gpus = training_gpus = accelerator_count
        if use_gpu:
            allocation = allocate_gpus(dataset=dataset, recipe=recipe, accelerators=accelerator_count)
            gpu_counts = configure_pod(allocation).outputs
            extraction_gpus, training_gpus = gpu_counts["extraction_gpus"], gpu_counts["training_gpus"]

        extraction = augment(dataset=dataset, recipe=recipe, accelerators=extraction_gpus)
        views = configure_pod(extraction, memory=TRAINING_MEMORY_REQUEST if use_gpu else "2Gi").outputs[
            "views"
        ]
        training = train(dataset=dataset, views=views, recipe=recipe, accelerators=training_gpus)
        configure_pod(training, memory=TRAINING_MEMORY_REQUEST, retries=5)  # A preempted pod resumes.
        if use_gpu:
            for task, gpu_count in ((extraction, extraction_gpus), (training, training_gpus)):
                task.set_container_image(CUDA_IMAGE)
                request_accelerators(task, gpu_count, accelerator_type, node_selector, tolerations)
        else:
            kubernetes.add_node_selector_json(training, node_selector)
            kubernetes.add_toleration_json(training, tolerations)

        model = configure_pod(evaluate(dataset=dataset, trained=training.outputs["model"])).outputs["model"]
        return configure_pod(register(model=model)).output

    return central
