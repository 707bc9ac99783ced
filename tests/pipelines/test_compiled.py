from pathlib import Path

import pytest
import yaml

from otoflow_pipelines.compile import DEFINITIONS_BY_PATH, compile_definitions

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def central_documents():
    return list(yaml.safe_load_all((REPOSITORY_ROOT / "pipelines/central-gpu.yaml").read_text()))


def test_the_committed_yaml_is_up_to_date(tmp_path):
    compile_definitions(tmp_path)
    for name in DEFINITIONS_BY_PATH:
        compiled, committed = (
            list(yaml.safe_load_all((root / name).read_text())) for root in (tmp_path, REPOSITORY_ROOT)
        )
        assert compiled == committed, f"{name} is stale; run `make compile`"


@pytest.mark.parametrize("name", [name for name in DEFINITIONS_BY_PATH if name.startswith("pipelines/")])
def test_parameters_are_described_and_no_task_installs_packages_or_enables_caching(name):
    spec = next(yaml.safe_load_all((REPOSITORY_ROOT / name).read_text()))
    assert all(
        parameter.get("description") for parameter in spec["root"]["inputDefinitions"]["parameters"].values()
    )
    assert not any(
        task["cachingOptions"]
        for task in spec["root"]["dag"]["tasks"].values()
        if "dag" not in spec["components"][task["componentRef"]["name"]]
    )
    assert "pip install" not in str(spec["deploymentSpec"])


def test_the_tasks_pass_typed_artifacts_and_are_retried(central_documents):
    spec = central_documents[0]
    tasks = spec["root"]["dag"]["tasks"]
    assert set(tasks) == {"ingest", "allocate-gpus", "augment", "train", "evaluate", "register"}
    assert all(task["retryPolicy"]["maxRetryCount"] >= 2 for task in tasks.values())
    outputs = spec["components"]["comp-evaluate"]["outputDefinitions"]["artifacts"]
    assert {name: artifact["artifactType"]["schemaTitle"] for name, artifact in outputs.items()} == {
        "model": "system.Model",
        "metrics": "system.Metrics",
        "report": "system.HTML",
    }


@pytest.mark.parametrize(
    ("name", "expected_count_sources"),
    [
        ("central", {}),
        ("study", {}),
        (
            "central-gpu",
            {"augment": ("allocate-gpus", "extraction_gpus"), "train": ("allocate-gpus", "training_gpus")},
        ),
        (
            "study-gpu",
            {
                "study-features": ("study-plan", "extraction_gpus"),
                "study-cells": ("study-allocate-gpus", "Output"),
            },
        ),
    ],
)
def test_only_tasks_that_run_the_backbone_reserve_gpus_and_they_use_what_they_reserve(
    name, expected_count_sources
):
    spec = next(yaml.safe_load_all((REPOSITORY_ROOT / f"pipelines/{name}.yaml").read_text()))
    count_sources = {}
    for dag in (spec["root"], *spec["components"].values()):
        for task_name, task in dag.get("dag", {}).get("tasks", {}).items():
            container = spec["deploymentSpec"]["executors"].get(f"exec-{task_name}", {}).get("container", {})
            accelerator = container.get("resources", {}).get("accelerator")
            assert container.get("image", "").endswith("-cuda") == bool(accelerator)
            if accelerator:
                inputs = task["inputs"]["parameters"]
                assert inputs[accelerator["resourceCount"].split("'")[1]] == inputs["accelerators"]
                resource_name = inputs[accelerator["resourceType"].split("'")[1]]["componentInputParameter"]
                assert resource_name.endswith("accelerator_type")
                source = inputs["accelerators"]["taskOutputParameter"]
                count_sources[task_name] = (source["producerTask"], source["outputParameterKey"])
    assert count_sources == expected_count_sources


@pytest.mark.parametrize("task", ["augment", "train"])
def test_the_gpu_nodes_are_run_parameters(central_documents, task):
    pod = central_documents[1]["platforms"]["kubernetes"]["deploymentSpec"]["executors"][f"exec-{task}"]
    assert pod["nodeSelector"]["nodeSelectorJson"] == {"componentInputParameter": "node_selector"}
    assert pod["tolerations"] == [{"tolerationJson": {"componentInputParameter": "tolerations"}}]
