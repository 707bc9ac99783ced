"""An installation's pipelines: YAML to upload in Kubeflow's UI, and the same as Kubernetes objects."""

from importlib.metadata import version
from pathlib import Path

from kfp.compiler import Compiler
from kfp.compiler.compiler_utils import KubernetesManifestOptions

from otoflow.cluster.installation import PIPELINES_NAMESPACE
from otoflow.cluster.kustomize import write_kustomization
from otoflow_pipelines.compile import DEFINITIONS_BY_PATH
from otoflow_pipelines.task_images import TaskImages


def write_pipelines(output_directory: Path, task_images: TaskImages) -> None:
    """Write each pipeline's YAML into `output_directory`, and its Kubernetes objects into `objects/`."""
    pipelines = {
        Path(path).name: task_images.configure_pipeline(definition)
        for path, definition in DEFINITIONS_BY_PATH.items()
        if path.startswith("pipelines/")
    }
    comment = "For a Kubeflow Pipelines that keeps its pipelines in Kubernetes (its native API mode)."
    write_kustomization(output_directory / "objects", comment, resources=list(pipelines))
    for file, pipeline in pipelines.items():
        Compiler().compile(pipeline, str(output_directory / file))
        options = KubernetesManifestOptions(
            pipeline_name=pipeline.name,
            pipeline_version_name=f"{pipeline.name}-{version('otoflow')}",
            namespace=PIPELINES_NAMESPACE,
            include_pipeline_manifest=True,
        )
        Compiler().compile(
            pipeline,
            str(output_directory / "objects" / file),
            kubernetes_manifest_format=True,
            kubernetes_manifest_options=options,
        )
