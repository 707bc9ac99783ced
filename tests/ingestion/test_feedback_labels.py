"""From verdicts on uploaded files to a label file, and the erasure of those verdicts."""

import csv
import hashlib
import io
import shutil

import pytest

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.feedback import FeedbackStore
from otoflow.errors import OtoflowError
from otoflow.ingestion.feedback_labels import join_feedback
from otoflow.ingestion.image_erasure import ErasureLog, erase_from_store
from otoflow.labels.export import format_csv
from otoflow.operations.patient_erasure import erase_patient
from otoflow.operations.restoration import reapply_erasures
from otoflow.storage.store import open_store
from otoflow_serving.answer_ids import MAX_HASHED_FILES, AnswerIdIssuer, hash_files
from otoflow_serving.authentication import Caller
from otoflow_serving.feedback import FeedbackRepository
from otoflow_serving.limits import RequestError
from tests.images.clip_files import encode_dicom_frames, render_frame

TAXONOMY = Taxonomy.load()
SCORED_LABELS = ("normal", "earwax_plug", "acute_otitis_media")
ISSUER = AnswerIdIssuer(
    name="ab" * 6, key="cd" * 32, model_version="1", labels=SCORED_LABELS, taxonomy=TAXONOMY
)
OWN_LABELS = "image,labels,patient,ear\na.jpg,Normal,p1,left\nb.jpg,Stenosis,p2,right\nc.jpg,Normal,p3,\n"


@pytest.fixture
def send_verdict(store, create_noise_jpeg):
    """`send_verdict([1, 2], labels)` stores feedback on an exam of the JPEGs with those seeds."""

    def save_verdict(seeds, labels, site="north", endpoint_store=store, **options):
        repository = FeedbackRepository(endpoint_store)
        repository.register_issuer(ISSUER)
        answer_id = ISSUER.issue_id(site, ["normal"], SCORED_LABELS, list(map(create_noise_jpeg, seeds)))
        feedback = repository.create_feedback(Caller(site), answer_id, labels, **options)
        repository.save_feedback(feedback)
        return feedback

    return save_verdict


@pytest.fixture
def source(write_labelled_source):
    return write_labelled_source({"a.jpg": 1, "b.jpg": 2, "c.jpg": 3, "labels.csv": OWN_LABELS})


def export_csv(store, source):
    return format_csv(join_feedback(store, [str(source)], TAXONOMY).table)


def test_the_label_file_has_the_latest_verdicts_and_the_sources_patients(store, source, send_verdict):
    send_verdict([1], ["earwax"])
    send_verdict([1], ["AOM"], reference="=A1")
    send_verdict([2], ["earwax"], assessed=["cholesteatoma"])
    send_verdict([9], ["normal"])
    assert export_csv(store, source).splitlines() == [
        "image,patient,ear,reference_id,normal,earwax_plug,acute_otitis_media,cholesteatoma",
        "a.jpg,p1,left,'=A1,0,0,1,?",
        "b.jpg,p2,right,,?,1,?,0",
    ]
    assert "Verdicts not used: 1." in join_feedback(store, [str(source)], TAXONOMY).notes[-1]


def test_the_label_file_is_ingested_as_labels_or_as_corrections(
    store, source, send_verdict, ingest_into_store, tmp_path
):
    send_verdict([1, 2], ["AOM"], reference="1")
    path = tmp_path / "verdicts.csv"
    path.write_text(export_csv(store, source))
    replaced = ingest_into_store(source, label_file=str(path)).dataset
    overlaid = ingest_into_store(source, corrections_file=str(path)).dataset
    assert replaced.count_labels() == {"acute_otitis_media": 2}
    assert overlaid.count_labels() == {"normal": 1, "stenosis": 1, "acute_otitis_media": 2}
    assert {sample.patients for sample in replaced.samples} < {sample.patients for sample in overlaid.samples}


@pytest.mark.parametrize(
    ("files", "expected_patient"), [({}, None), ({"labels.csv": "image,patient,ear\na.jpg,p1,left\n"}, "p1")]
)
def test_a_source_needs_no_labels_of_its_own(
    store, write_labelled_source, send_verdict, files, expected_patient
):
    send_verdict([1], ["normal"])
    [row] = csv.DictReader(io.StringIO(export_csv(store, write_labelled_source({"a.jpg": 1} | files))))
    assert (row["image"], row["normal"], row.get("patient")) == ("a.jpg", "1", expected_patient)


def test_a_digest_depends_on_the_stores_key(send_verdict, create_noise_jpeg, tmp_path):
    [digest] = send_verdict([1], []).digests
    assert send_verdict([1], []).digests == (digest,)
    assert send_verdict([1], [], endpoint_store=open_store(tmp_path / "other")).digests != (digest,)
    assert digest[:12] not in hashlib.sha256(create_noise_jpeg(1)).hexdigest()


def test_feedback_on_the_largest_exam_is_stored(store, send_verdict):
    feedback = send_verdict(range(MAX_HASHED_FILES + 5), ["normal"])
    assert len(feedback.id) < 1000 and len(feedback.digests) == MAX_HASHED_FILES
    assert FeedbackRepository(store).load_feedback(feedback.id) == feedback


def test_the_hashes_of_a_large_exam_depend_on_every_file_but_not_on_their_order():
    files = [bytes([index]) for index in range(MAX_HASHED_FILES + 5)]
    assert hash_files(files) == hash_files(files[::-1])
    assert len({hash_files(files[:index] + files[index + 1 :]) for index in range(len(files))}) == len(files)


@pytest.mark.parametrize("labels", [["normal", "AOM"], ["earwax", "unlabelable"]])
def test_a_contradictory_verdict_is_flagged_unless_the_caller_rejects_or_accepts_it(send_verdict, labels):
    assert send_verdict([1], labels).contradiction in ("normal", "unlabelable")
    with pytest.raises(RequestError, match="contradicts") as error:
        send_verdict([1], labels, on_contradiction="reject")
    assert error.value.status == 409
    accepted = send_verdict([1], labels, on_contradiction="accept")
    assert (len(accepted.labels), accepted.contradiction) == (2, None)


def test_the_label_file_queries_normal_only_beside_a_serious_finding(store, source, send_verdict):
    send_verdict([1], ["normal"])
    send_verdict([1], ["normal", "cholesteatoma"])
    send_verdict([2], ["normal", "earwax"], on_contradiction="reject")
    assert export_csv(store, source).splitlines()[1:] == ["a.jpg,p1,left,?,0,0,1", "b.jpg,p2,right,1,1,0,?"]
    assert "a.jpg: normal contradicts" in join_feedback(store, [str(source)], TAXONOMY).notes[0]


def test_an_exams_unused_file_gets_no_labels(store, source, create_noise_jpeg):
    repository, files = FeedbackRepository(store), list(map(create_noise_jpeg, (1, 2, 3)))
    repository.register_issuer(ISSUER)
    answer_id = ISSUER.issue_id("north", ["normal"], SCORED_LABELS, files, unused_files=files[1:2])
    repository.save_feedback(repository.create_feedback(Caller("north"), answer_id, ["AOM"]))
    assert [line[:5] for line in export_csv(store, source).splitlines()[1:]] == ["a.jpg", "c.jpg"]


def test_later_feedback_keeps_the_reference(store, send_verdict):
    feedback = send_verdict([1], ["AOM"], reference="p1")
    assert FeedbackRepository(store).create_feedback(Caller("north"), feedback.id, []).reference == "p1"


def test_erasure_reaches_an_image_that_was_ingested_with_only_a_reference(
    store, write_labelled_source, send_verdict, ingest_into_store, tmp_path
):
    source, path = write_labelled_source({"a.jpg": 1, "b.jpg": 2}), tmp_path / "verdicts.csv"
    send_verdict([1], ["AOM"], reference="p1")
    send_verdict([2], ["normal"])
    path.write_text(export_csv(store, source))
    ingest_into_store(source, label_file=str(path))
    erasure = erase_patient("p1", store)
    assert (erasure.image_count, erasure.feedback_count) == (1, 1)
    with pytest.raises(RequestError, match="withdrew"):
        send_verdict([3], ["normal"], reference="P1")


def test_erasure_finds_feedback_by_the_patient_id_of_a_dicom_file_that_was_never_ingested(store, tmp_path):
    repository = FeedbackRepository(store)
    repository.register_issuer(ISSUER)
    records = []
    for patient in ("Patient17", "Patient18"):
        still = encode_dicom_frames([render_frame("normal")], PatientID=patient)
        answer_id = ISSUER.issue_id("north", ["normal"], SCORED_LABELS, [still])
        records.append(repository.create_feedback(Caller("north"), answer_id, ["normal"]))
        repository.save_feedback(records[-1])
    assert b"atient17" not in records[0].to_json()
    erase_patient("unrelated", store, in_advance=True)
    backup = open_store(shutil.copytree(store.uri, tmp_path / "backup"))
    assert erase_patient("patient17", store).feedback_count == 1
    reapply_erasures(backup, ErasureLog())
    assert list(FeedbackStore(store)) == list(FeedbackStore(backup)) == records[1:]


def test_erasure_deletes_feedback_by_file_and_by_reference_and_blocks_more(
    store, source, send_verdict, ingest_into_store, tmp_path
):
    ingest_into_store(source)
    send_verdict([1, 7], ["AOM"])
    send_verdict([8], ["AOM"], reference=" P1")
    other_feedback = send_verdict([2], ["AOM"], reference="p2")
    backup = open_store(shutil.copytree(store.uri, tmp_path / "backup"))

    erasure = erase_patient("p1", store)
    assert (erasure.feedback_count, erasure.problems) == (2, ())
    reapply_erasures(backup, ErasureLog())
    assert list(FeedbackStore(store)) == list(FeedbackStore(backup)) == [other_feedback]
    for seed in (1, 8):
        with pytest.raises(RequestError, match="withdrew"):
            send_verdict([seed], ["normal"])


def test_erasure_reaches_an_endpoint_with_another_store(
    store, source, send_verdict, ingest_into_store, tmp_path
):
    ingest_into_store(source)
    endpoint_store = open_store(tmp_path / "endpoint")
    send_verdict([1], ["AOM"], endpoint_store=endpoint_store)
    assert erase_patient("p1", store, endpoint_store=endpoint_store).feedback_count == 1


def test_an_id_in_the_feedback_of_two_sites_is_erased_at_the_named_one(store, send_verdict):
    send_verdict([1], ["AOM"], reference="12")
    other_feedback = send_verdict([2], ["AOM"], site="south", reference="0012")
    with pytest.raises(OtoflowError, match="different people"):
        erase_patient("12", store)
    assert erase_patient("12", store, source="North").other_feedback_sites == ("south",)
    erase_from_store(store, ErasureLog())
    assert list(FeedbackStore(store)) == [other_feedback]


def test_a_withdrawn_patient_who_was_never_ingested_is_erased_by_the_join(store, source, send_verdict):
    send_verdict([1], ["AOM"])
    other_feedback = send_verdict([2], ["AOM"])
    erase_patient("p1", store, in_advance=True)
    assert [line[:5] for line in export_csv(store, source).splitlines()[1:]] == ["b.jpg"]
    assert list(FeedbackStore(store)) == [other_feedback]
