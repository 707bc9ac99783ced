import shutil

from otoflow.data.dataset import DataSet
from otoflow.model.adaptation import ADAPTATION_REPORT_FILE, BASE_RUN_TAG, read_adaptations
from otoflow.model.directory import ModelDirectory
from otoflow.operations.erasure_workflow import mark_affected_models
from otoflow.operations.patient_erasure import erase_patient
from otoflow.promotion.promote import promote_version
from otoflow.registry.client import open_registry
from otoflow.registry.lookup import load_version
from otoflow.registry.register import register_version
from otoflow.registry.versions import find_version
from otoflow_pipelines.adaptation import adaptation
from otoflow_pipelines.local import run_pipeline_locally


def test_an_adapted_version_passes_the_gate_and_is_found_when_its_patient_is_erased(
    model, east_source, store, tmp_path
):
    # Like a federated version, this base names no data set.
    register_version(
        ModelDirectory.write_manifest(
            shutil.copytree(model.path, tmp_path / "base"), model.spec.replace(dataset=None)
        )
    )
    promote_version("challenger", None)

    run = run_pipeline_locally(adaptation, sources=[str(east_source)], site="east")
    promote_version("challenger", None)

    number, champion = load_version("champion")
    assert number == run.output == "2"
    assert len(DataSet.load(store, read_adaptations(champion)["east"].dataset).samples) == 40
    assert run.get_artifact_path("adapt", "report").read_bytes() == champion.read(ADAPTATION_REPORT_FILE)
    with open_registry() as client:
        base_version, version = find_version(client, "1"), find_version(client, "2")
    assert (version.tags["adapted_sites"], version.tags[BASE_RUN_TAG]) == ("east", base_version.run_id)
    [affected] = mark_affected_models(store, erase_patient("patient-2-0003", store).uses)
    assert (affected.version, affected.use) == ("2", "adapted on them")
