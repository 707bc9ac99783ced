"""Write the YAML of every pipeline and component: `python -m otoflow_pipelines.compile CHECKOUT`."""

import sys
from pathlib import Path

from kfp.compiler import Compiler

from otoflow_pipelines import adaptation, central, evaluation, federated, study

DEFINITIONS_BY_PATH = {
    "pipelines/central.yaml": central.create_central_pipeline(),
    "pipelines/central-gpu.yaml": central.create_central_pipeline(use_gpu=True),
    "pipelines/federated.yaml": federated.federated,
    "pipelines/evaluate.yaml": evaluation.evaluation,
    "pipelines/adapt.yaml": adaptation.adaptation,
    "pipelines/study.yaml": study.study,
    "pipelines/study-gpu.yaml": study.study_gpu,
    "components/ingest.yaml": central.ingest,
    "components/allocate_gpus.yaml": central.allocate_gpus,
    "components/augment.yaml": central.augment,
    "components/train.yaml": central.train,
    "components/evaluate.yaml": central.evaluate,
    "components/register.yaml": central.register,
    "components/evaluate_version.yaml": evaluation.evaluate_version,
    "components/adapt.yaml": adaptation.adapt,
    "components/federate_plan.yaml": federated.federate_plan,
    "components/federate_rounds.yaml": federated.federate_rounds,
    "components/federate_evaluate.yaml": federated.federate_evaluate,
    "components/study_plan.yaml": study.study_plan,
    "components/study_features.yaml": study.study_features,
    "components/study_allocate_gpus.yaml": study.study_allocate_gpus,
    "components/study_cells.yaml": study.study_cells,
    "components/study_report.yaml": study.study_report,
}
PIPELINES_BY_NAME = {
    definition.name: definition
    for path, definition in DEFINITIONS_BY_PATH.items()
    if path.startswith("pipelines/")
}


def compile_definitions(root: Path) -> None:
    """Write the YAML of every pipeline and component under the directory `root`."""
    for name, definition in DEFINITIONS_BY_PATH.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Compiler().compile(definition, str(root / name))


if __name__ == "__main__":
    compile_definitions(Path(sys.argv[1]))
