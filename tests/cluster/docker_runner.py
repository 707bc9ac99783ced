"""Runs a compiled pipeline in its real image: the central pipeline, or with --study the study pipeline.

Each task is a container with no network, a read-only root and the image's own user. The runner can
report success for a container that exited quickly, so the result is verified in MLflow.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from kfp import components, local

from otoflow.model.evaluation_results import Evidence
from otoflow.registry.client import open_registry
from otoflow.registry.lookup import load_version
from tests.cluster.end_to_end.kubectl import require_condition


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.cluster.docker_runner", description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+", help="directories of images")
    parser.add_argument("--study", metavar="NAME", help="run one fold of this study, in two tasks")
    return parser.parse_args()


def load_compiled_pipeline(name):
    return components.load_component_from_file(str(Path(__file__).parents[2] / f"pipelines/{name}.yaml"))


def check_central_pipeline(sources):
    load_compiled_pipeline("central")(sources=sources)
    version, model = load_version("challenger")
    model.verify_checksums()
    metrics = {
        name: round(estimate.value, 3)
        for name, estimate in Evidence.from_model(model).overall.metrics.items()
    }
    return f"Version {version} is registered, with {metrics}"


def check_study_pipeline(name, sources):
    run_id = load_compiled_pipeline("study")(
        name=name, sources=sources, settings="{folds: 1}", tasks=2
    ).output
    with open_registry() as client:
        status = client.get_run(run_id).info.status
        files = [artifact.path for artifact in client.list_artifacts(run_id)]
    require_condition(
        status == "FINISHED" and "report.html" in files, f"the study's run is {status}, and holds {files}"
    )
    return f"The {name} study is logged, with {files}"


def main(options):
    # DockerRunner mounts the pipeline's root, so the sources and the home go there, open to the image's user.
    os.umask(0)
    root = Path(tempfile.mkdtemp(prefix="otoflow-docker-"))
    root.chmod(0o777)
    copies = [str(shutil.copytree(source, root / "sources" / source.name)) for source in options.sources]
    home = {"OTOFLOW_HOME": str(root / "home")}
    runner = local.DockerRunner(network_mode="none", read_only=True, tmpfs={"/tmp": "exec"}, environment=home)
    local.init(runner, pipeline_root=str(root), workspace_root=str(root / "workspace"))
    os.environ |= home
    print(f"The home is {root}/home", flush=True)
    print(check_study_pipeline(options.study, copies) if options.study else check_central_pipeline(copies))


if __name__ == "__main__":
    main(parse_arguments())
