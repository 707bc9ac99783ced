"""Training again on a stored data set."""

import pytest
from kfp import dsl

from otoflow.data.dataset import DataSet, get_image_key
from otoflow.data.withdrawals import PatientErasedError, check_not_erased
from otoflow.errors import OtoflowError
from otoflow.ingestion.stored_dataset import reopen_dataset
from otoflow.operations.patient_erasure import erase_patient
from otoflow_api.central import build_central_arguments
from otoflow_components.ingest import ingest


@pytest.fixture
def dataset(write_labelled_source, ingest_into_store):
    labels = "image,labels,patient\na.jpg,Normal,p1\nb.jpg,Earwax,p2\n"
    return ingest_into_store(write_labelled_source({"a.jpg": 1, "b.jpg": 2, "labels.csv": labels})).dataset


def test_the_ingest_task_outputs_a_stored_data_set(dataset, tmp_path):
    outputs = {name: dsl.Artifact(uri=str(tmp_path / name)) for name in ("dataset", "summary", "audit")}
    ingest.python_func([], "", "", dataset_id=dataset.id, **outputs)
    assert DataSet.from_file(tmp_path / "dataset") == dataset


def test_after_an_erasure_the_remaining_images_are_a_new_data_set(store, dataset):
    erase_patient("p1", store)
    remaining = reopen_dataset(store, dataset.id)
    assert remaining.count_labels() == {"earwax_plug": 1}
    assert reopen_dataset(store, remaining.id) == remaining
    check_not_erased(store, [remaining.id])
    with pytest.raises(PatientErasedError):
        check_not_erased(store, [dataset.id])


def test_an_unknown_or_incomplete_data_set_is_refused(store, dataset):
    for dataset_id in ("0" * 16, "../enrolment"):
        with pytest.raises(OtoflowError, match="has no data set"):
            reopen_dataset(store, dataset_id)
    store.delete(get_image_key(dataset.samples[0].image))
    with pytest.raises(OtoflowError, match="lacks 1 images"):
        reopen_dataset(store, dataset.id)


def test_a_stored_data_set_takes_no_other_labels():
    with pytest.raises(OtoflowError, match="its own images and labels"):
        build_central_arguments([], None, "default", None, None, "", 0, corrections="a.csv", dataset="0" * 16)
