"""The plugin `store_locations` checks the writes of every other test. These check what it cannot see."""

import re
from pathlib import Path

import pytest
import yaml

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.synthetic import generate_site
from otoflow.ingestion.image_erasure import _ERASERS, ErasureLog, erase_from_runs
from otoflow.ingestion.ingest import ingest_sources
from otoflow.operations.patient_erasure import erase_patient
from otoflow.storage.locations import DATASET_ARTIFACT, HOME_LOCATIONS, PIPELINE_ARTIFACTS, STORE_LOCATIONS
from otoflow.storage.store import open_store

ROOT = Path(__file__).parents[2]
STORAGE_PAGE = (ROOT / "docs/storage.md").read_text()


def get_names(locations):
    return {location.name for location in locations}


def list_output_artifacts(pipeline_path):
    """Yield the (task, name) of each output artifact of a compiled pipeline, including those in loops."""
    pipeline = next(yaml.load_all(pipeline_path.read_bytes(), yaml.CSafeLoader))
    components = pipeline["components"]
    for parent in (pipeline["root"], *components.values()):
        for task_name, task in parent.get("dag", {}).get("tasks", {}).items():
            outputs = components[task["componentRef"]["name"]].get("outputDefinitions", {})
            for artifact_name in outputs.get("artifacts", {}):
                yield task_name, artifact_name


def test_the_registry_classifies_exactly_the_output_artifacts_of_the_compiled_pipelines():
    declared = set()
    for pipeline_path in ROOT.glob("pipelines/*.yaml"):
        declared.update(list_output_artifacts(pipeline_path))
    registered = [(artifact.task, artifact.name) for artifact in PIPELINE_ARTIFACTS]
    assert sorted(registered) == sorted(declared), "update PIPELINE_ARTIFACTS in otoflow/storage/locations.py"


@pytest.mark.parametrize("attempt", ["", "attempt/"], ids=["local", "Kubeflow"])
def test_erasure_deletes_exactly_the_artifacts_that_are_marked_erased(store, tmp_path, attempt):
    dataset = ingest_sources(store, [str(generate_site(tmp_path / "north", 2))], Taxonomy.load()).dataset
    pipeline_root = open_store(tmp_path / "runs")
    expected_keys = set()
    for artifact in PIPELINE_ARTIFACTS:
        key = f"run/pipeline/{artifact.task}/{attempt}{artifact.name}"
        pipeline_root.write(key, dataset.to_json())
        if artifact.patient_data != "erased" or artifact == DATASET_ARTIFACT:
            expected_keys.add(key)

    erase_patient("patient-0-0001", store)
    log = ErasureLog()
    erase_from_runs(pipeline_root, store, log)
    assert set(pipeline_root.keys()) == expected_keys
    assert log == ErasureLog(page_count=2)


def test_each_erased_location_has_an_eraser():
    assert _ERASERS.keys() == {
        location.name for location in STORE_LOCATIONS if location.patient_data == "erased"
    }


@pytest.mark.parametrize(
    ("heading", "locations"), [("The store", STORE_LOCATIONS), ("The home", HOME_LOCATIONS)]
)
def test_each_documented_location_is_registered(heading, locations):
    section = STORAGE_PAGE.partition(f"\n## {heading}\n")[2].partition("\n#")[0]
    first_cells = " ".join(re.findall(r"(?m)^\|([^|]*)", section))
    documented = set(re.findall(r"`([\w.-]+)[^`]*`", first_cells))
    assert documented and documented <= get_names(locations)


def test_a_pipeline_writes_only_registered_locations(pipeline_home):
    assert {path.name for path in pipeline_home.iterdir()} <= get_names(HOME_LOCATIONS)
    assert {path.name for path in (pipeline_home / "store").iterdir()} <= get_names(STORE_LOCATIONS)


def test_a_write_to_an_unregistered_prefix_is_detected(store, unregistered_store_keys):
    exec("store.write('thumbnails/abcd', b'')", {"__name__": "otoflow.new_feature", "store": store})
    assert unregistered_store_keys.pop() == "thumbnails/abcd"
