"""The component decorator. KFP provides it where pipelines are built, but not inside a task."""

import os
from importlib.metadata import version

from kfp import dsl

IMAGE = os.environ.get("OTOFLOW_IMAGE") or f"otoflow/components:{version('otoflow')}"
CUDA_IMAGE = f"{IMAGE}-cuda"

component = dsl.component(base_image=IMAGE, install_kfp_package=False)
"""The image contains every dependency, so nothing is installed when a task starts."""
