import io
import json
import subprocess
import sys

import pydicom
import pytest
from typer.testing import CliRunner

from otoflow.errors import OtoflowError
from otoflow_cli.main import app
from tests.images.clip_files import encode_dicom_video, encode_video, render_frame

CLIP = encode_dicom_video(
    encode_video([render_frame("earwax_plug")] * 2),
    PatientID="P17",
    StudyInstanceUID="2.25.1",
    SeriesInstanceUID="2.25.2",
    Laterality="R",
)


def request_record(client, *files, headers=None, **parameters):
    form = [("image", ("image", data)) for data in files]
    return client.post("/v1/models/otoflow:record", params=parameters, files=form, headers=headers)


def get_report(response):
    return response.raise_for_status().json()["entry"][0]["resource"]


def test_a_record_is_preliminary_until_feedback_and_outlives_its_version(start_server, model):
    client = start_server()
    report = get_report(request_record(client, CLIP))
    assert report["status"] == "preliminary"
    assert "Ear: right. Model's answer (version 1): Earwax plug." in report["conclusion"]
    assert "generated images" in report["conclusion"]
    answer_id = report["identifier"][0]["value"]
    assert get_report(request_record(client, CLIP, id=answer_id))["status"] == "preliminary"

    client.send_feedback({"id": answer_id}, ["cholesteatoma"]).raise_for_status()
    for served_version in ("1", "2"):
        client.server.service.swap_model(model, served_version)
        response = request_record(client, CLIP, id=answer_id, format="dicom")
        assert response.headers["content-type"] == "application/dicom"
        dataset = pydicom.dcmread(io.BytesIO(response.content))
        assert (dataset.StudyInstanceUID, dataset.PreliminaryFlag) == ("2.25.1", "FINAL")
        assert dataset.ContentSequence[0].TextValue.startswith(
            "Clinician's verdict: Cholesteatoma. Ear: right. Model's answer (version 1): Earwax plug."
        )
        assert "generated images" in dataset.ContentSequence[0].TextValue


def test_a_record_has_the_side_of_its_answer_and_no_unconfirmed_contradiction(shared_client, sample_images):
    image = sample_images[0]
    answer_id = get_report(request_record(shared_client, image, laterality="left"))["identifier"][0]["value"]
    assert "Ear: left." in get_report(request_record(shared_client, image, id=answer_id))["conclusion"]
    assert request_record(shared_client, image, id=answer_id, laterality="right").status_code == 409
    response = shared_client.send_feedback({"id": answer_id}, ["normal", "cholesteatoma"])
    assert response.raise_for_status().json()["contradiction"] == "normal"
    assert request_record(shared_client, image, id=answer_id).status_code == 409


def test_feedback_marks_an_exams_unreadable_file_and_its_record_counts_it(shared_client, sample_images):
    files = sample_images[0], b"not an image"
    answer_id = get_report(request_record(shared_client, *files, exam=True))["identifier"][0]["value"]
    feedback = shared_client.send_feedback({"id": answer_id}, ["normal"]).raise_for_status().json()
    assert (len(feedback["digests"]), len(feedback["unused_digests"])) == (2, 1)
    report = get_report(request_record(shared_client, *files, exam=True, id=answer_id))
    assert "1 of the exam's files could not be read" in report["conclusion"]


def test_a_verdict_is_not_attached_to_other_files_or_another_site(shared_client, sample_images):
    answer_id = shared_client.predict_one(sample_images[0])["id"]
    other_site = {"X-Otoflow-Site": "south"}
    for expected_status, response in (
        (409, request_record(shared_client, sample_images[1], id=answer_id)),
        (404, request_record(shared_client, sample_images[0], id=answer_id, headers=other_site)),
        (400, request_record(shared_client, *sample_images)),
        (400, request_record(shared_client, sample_images[0], format="dicom")),
        (400, request_record(shared_client, sample_images[0], subject="17")),
        (400, request_record(shared_client, CLIP, patient="P18")),
    ):
        assert response.status_code == expected_status, response.text


def test_the_server_starts_without_the_record_libraries():
    code = "import sys, otoflow_serving.server; assert not {'pydicom', 'fhir'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_command_writes_both_formats_with_an_explicit_or_stored_verdict(
    start_server, model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip.dcm").write_bytes(CLIP)

    def run_record(*options):
        arguments = ["record", "clip.dcm", "--model", str(model.path), *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    assert run_record("--dicom", "first.dcm", "--fhir", "first.json").startswith("Preliminary")
    assert pydicom.dcmread("first.dcm").StudyInstanceUID == "2.25.1"
    assert (
        json.loads((tmp_path / "first.json").read_text())["entry"][0]["resource"]["status"] == "preliminary"
    )
    run_record("--dicom", "final.dcm", "--clinician", "Clinician", "--finding", "wax")
    assert pydicom.dcmread("final.dcm").VerifyingObserverSequence[0].VerifyingObserverName == "Clinician"
    client = start_server()
    answer = client.predict_one(CLIP)
    client.send_feedback(answer, ["stenosis"]).raise_for_status()
    assert run_record("--fhir", "stored.json", "--id", answer["id"]).startswith(
        "Clinician's verdict: Stenosis."
    )
    with pytest.raises(OtoflowError, match="never replaces a file"):
        run_record("--dicom", "clip.dcm")
