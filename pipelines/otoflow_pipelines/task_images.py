"""Points a pipeline's tasks at an installation's container images."""

import copy
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

from otoflow.cluster.installation import InstallationOptions
from otoflow_components.definition import IMAGE


@dataclass(frozen=True)
class TaskImages:
    image: str
    """The components image. The CUDA image has the same name, followed by -cuda."""
    pull_secret: str = ""

    @classmethod
    def from_options(cls, options: InstallationOptions) -> Self:
        return cls(f"{options.images}/components:{version('otoflow')}", options.pull_secret)

    @property
    def has_default_name(self) -> bool:
        """Whether the image has the name of a local build, which Kubernetes would look up on Docker Hub."""
        return self.image.startswith(f"{InstallationOptions().images}/")

    def configure_pipeline(self, pipeline: Any) -> Any:
        """Return a copy of `pipeline` whose tasks use these images."""
        pipeline = copy.deepcopy(pipeline)
        for executor in pipeline.pipeline_spec.deployment_spec["executors"].values():
            container = executor["container"]
            container["image"] = self.image + container["image"].removeprefix(IMAGE)
        for pod in pipeline.platform_spec.platforms["kubernetes"].deployment_spec.executors.values():
            if self.pull_secret:
                pod["imagePullSecret"] = [{"secretName": self.pull_secret}]
            if self.has_default_name:  # The project publishes no image, and a task holds the platform's keys.
                pod["imagePullPolicy"] = "Never"
        return pipeline
