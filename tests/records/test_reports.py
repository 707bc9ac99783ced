import io
import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from dataclasses import replace

import httpx
import pydicom
import pytest
from fhir.resources.bundle import Bundle
from pydicom.uid import generate_uid

from otoflow.config.taxonomy import Taxonomy
from otoflow.model.prediction import Prediction
from otoflow.records.amendments import add_codes, add_verdict
from otoflow.records.dicom_report import encode_dicom_report
from otoflow.records.exam_record import ExamRecord
from otoflow.records.fhir_report import encode_fhir_report
from otoflow.records.source import InvalidRecordError, RecordSource
from tests.images.clip_files import encode_dicom_frames, render_frame

STUDY_UID = generate_uid()
STILL = encode_dicom_frames(
    [render_frame("normal")],
    SpecificCharacterSet="ISO_IR 100",
    PatientName="Prüfung^Ohr",
    PatientID="P17",
    StudyInstanceUID=STUDY_UID,
    SeriesInstanceUID=generate_uid(),
    AccessionNumber="A1",
    TimezoneOffsetFromUTC="-0400",
)
PREDICTION = Prediction(["normal"], {"normal": 0.98, "tympanic_perforation": 1e-9}, [], False, None)
SOURCE = RecordSource.from_files([STILL], PREDICTION, None)
PRELIMINARY = ExamRecord(
    taxonomy=Taxonomy.load(),
    model_version="7",
    model_labels=PREDICTION.labels,
    model_assessed=list(PREDICTION.scores),
    laterality="left",
    site="north",
    scores=PREDICTION.scores,
    thresholds=dict.fromkeys(PREDICTION.scores, 0.5),
)
NEEDS_REVIEW = replace(PRELIMINARY, model_labels=[], review_reason="the image is blurred")
CORRECTED = add_verdict(PRELIMINARY, "Prüfung^Arzt", ["Cholesteatoma"])
CODED_TAXONOMY = Taxonomy.load(
    "labels: [{id: cholesteatoma, codes: [{system: 'urn:example:codes', code: X1, designator: 99EXAMPLE}]}]"
)


def list_codes(dataset, concept_name):
    codes = [
        item.ConceptCodeSequence[0]
        for item in dataset.ContentSequence
        if item.ConceptNameCodeSequence[0].CodeMeaning == concept_name
    ]
    return [code.get("CodeValue") or code.LongCodeValue for code in codes]


def parse_bundle(content):
    """Return the report and its observations by label, after validating the R4B bundle as R5 too."""
    report, *entries = json.loads(content)["entry"]
    assert [result["reference"] for result in report["resource"]["result"]] == [
        entry["fullUrl"] for entry in entries
    ]
    values = json.loads(content)
    values["entry"][0]["resource"].pop("imagingStudy", None)  # R5 renames it.
    Bundle.model_validate(values)
    return report["resource"], {
        entry["resource"]["code"]["coding"][0]["code"]: entry["resource"] for entry in entries
    }


@pytest.mark.parametrize(
    ("record", "state", "findings"),
    [
        (PRELIMINARY, "unreviewed", ["normal"]),
        (NEEDS_REVIEW, "needs-review", []),
        (add_verdict(PRELIMINARY, "Clinician", ["healthy"]), "confirmed", ["normal"]),
        (CORRECTED, "corrected", ["cholesteatoma"]),
    ],
)
def test_both_formats_carry_the_version_review_state_and_unassessed_findings(record, state, findings):
    is_final = state in ("confirmed", "corrected")
    not_assessed = set(Taxonomy.load().ids) - {"normal", "tympanic_perforation", *findings}
    dataset = pydicom.dcmread(io.BytesIO(encode_dicom_report(record, SOURCE)))
    assert (dataset.StudyInstanceUID, dataset.PatientName) == (STUDY_UID, "Prüfung^Ohr")
    assert dataset.PreliminaryFlag == ("FINAL" if is_final else "PRELIMINARY")
    assert dataset.VerificationFlag == ("VERIFIED" if is_final else "UNVERIFIED")
    assert list_codes(dataset, "Review state") == [f"r:{state}"]
    assert list_codes(dataset, "Finding") == findings
    assert set(list_codes(dataset, "Not assessed")) == not_assessed
    model_answer = dataset.ContentSequence[-2]
    assert model_answer.ContentSequence[0].TextValue == "7"
    assert list_codes(model_answer, "Model finding") == record.model_labels

    report, observations = parse_bundle(encode_fhir_report(record, SOURCE, "Patient/4"))
    assert {resource["status"] for resource in (report, *observations.values())} == {
        "final" if is_final else "preliminary"
    }
    assert [report["extension"][0]["valueString"], report["extension"][1]["valueCode"]] == ["7", state]
    assert report["subject"] == {"reference": "Patient/4", "identifier": {"value": "P17"}}
    assert [label for label, resource in observations.items() if resource.get("valueBoolean")] == findings
    assert observations["tympanic_perforation"].get("valueBoolean") is (False if findings else None)
    reasons = {
        label: resource.get("dataAbsentReason", {}).get("text") for label, resource in observations.items()
    }
    assert {label for label in reasons if reasons[label] == "Not assessed"} == not_assessed
    assert observations["normal"]["component"][-2]["valueQuantity"]["value"] == 0.98


def test_standard_codes_come_only_from_the_taxonomy():
    for record, expected_codes in (
        (CORRECTED, ["cholesteatoma"]),
        (add_codes(CORRECTED, CODED_TAXONOMY), ["cholesteatoma", "X1"]),
    ):
        report, _ = parse_bundle(encode_fhir_report(record, SOURCE))
        assert [coding["code"] for coding in report["conclusionCode"][0]["coding"]] == expected_codes
        dataset = pydicom.dcmread(io.BytesIO(encode_dicom_report(record, SOURCE)))
        assert list_codes(dataset, "Finding") == expected_codes[-1:]


def test_a_taxonomy_without_codes_keeps_its_fingerprint():
    expected = '{"labels":[{"id":"normal","name":"","synonyms":[],"serious":false}]}'
    assert Taxonomy.load("labels: [{id: normal}]").model_dump_json() == expected


def test_a_report_is_never_filed_under_no_patient_or_another():
    with pytest.raises(InvalidRecordError, match="differs from the DICOM file's PatientID"):
        RecordSource.from_files([STILL], PREDICTION, "P18")
    with pytest.raises(InvalidRecordError, match="no DICOM study or patient id"):
        encode_dicom_report(PRELIMINARY, RecordSource([], ""))
    with pytest.raises(InvalidRecordError, match="without a backslash"):
        RecordSource.from_files([], PREDICTION, "P17\\P18")


@pytest.mark.parametrize("source", [SOURCE, RecordSource([], "P17")], ids=["source study", "new study"])
@pytest.mark.parametrize("record", [PRELIMINARY, NEEDS_REVIEW, CORRECTED])
def test_dciodvfy_and_dsrdump_accept_the_report(record, source, find_program, tmp_path):
    findings = [finding.replace(name=f"{finding.title} \\ {'é' * 70}") for finding in record.taxonomy.labels]
    path = tmp_path / "report.dcm"
    path.write_bytes(encode_dicom_report(replace(record, taxonomy=Taxonomy(labels=findings)), source))
    validation = subprocess.run([find_program("dciodvfy"), path], capture_output=True, errors="replace")
    assert "ComprehensiveSR" in validation.stderr
    assert "Error" not in validation.stderr, validation.stderr
    dump = subprocess.run([find_program("dsrdump"), "+Pl", path], capture_output=True, text=True, check=True)
    assert "Model's answer (version 7)" in dump.stdout
    # DCMTK warns that it does not check the values of any file in UTF-8.
    assert [line for line in dump.stderr.splitlines() if "ISO_IR 192" not in line] == []


def test_an_ascii_report_declares_no_character_set():
    content = encode_dicom_report(PRELIMINARY, RecordSource([], "P17"))
    assert "SpecificCharacterSet" not in pydicom.dcmread(io.BytesIO(content))


@pytest.fixture
def orthanc(find_free_port, tmp_path):
    program = shutil.which("Orthanc", path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip("no Orthanc")
    port = find_free_port()
    settings = {"HttpPort": port, "HttpBindAddresses": ["127.0.0.1"], "DicomServerEnabled": False}
    settings |= {"RemoteAccessAllowed": False, "StorageDirectory": "storage", "IndexDirectory": "storage"}
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))
    with (
        subprocess.Popen([program, tmp_path / "orthanc.json"]) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            for _ in range(600):
                assert process.poll() is None
                with suppress(httpx.ConnectError):
                    client.get("/system")
                    break
                time.sleep(0.1)
            yield client
        finally:
            process.terminate()


def test_orthanc_files_the_reports_in_the_sources_study(orthanc):
    files = [STILL, encode_dicom_report(PRELIMINARY, SOURCE), encode_dicom_report(CORRECTED, SOURCE)]
    instances = [orthanc.post("/instances", content=data).raise_for_status().json() for data in files]
    [study] = orthanc.get("/studies?expand").json()
    assert len(study["Series"]) == 3
    tags = orthanc.get(f"/instances/{instances[-1]['ID']}/simplified-tags").json()
    assert (tags["PatientName"], tags["PreliminaryFlag"]) == ("Prüfung^Ohr", "FINAL")
    [evidence] = tags["CurrentRequestedProcedureEvidenceSequence"]
    [reference] = evidence["ReferencedSeriesSequence"][0]["ReferencedSOPSequence"]
    assert reference["ReferencedSOPInstanceUID"] == SOURCE.headers[0].SOPInstanceUID


def test_an_unlabelable_image_rules_out_no_finding():
    _, observations = parse_bundle(encode_fhir_report(add_verdict(PRELIMINARY, "A", ["unlabelable"]), SOURCE))
    assert [label for label, values in observations.items() if "valueBoolean" in values] == ["unlabelable"]


def test_an_observation_has_the_models_limitations():
    _, observations = parse_bundle(encode_fhir_report(replace(PRELIMINARY, limitations=("Unfit.",)), SOURCE))
    assert observations["normal"]["component"][-1]["valueString"] == "Unfit."


@pytest.mark.parametrize("attributes", [{"StudyInstanceUID": "2.25.1"}, {"PatientName": "Other^Name"}])
def test_files_of_two_studies_or_patients_are_refused(attributes):
    other_still = encode_dicom_frames(
        [render_frame("normal")], **{"StudyInstanceUID": STUDY_UID} | attributes
    )
    with pytest.raises(InvalidRecordError, match=f"differ in {next(iter(attributes))}"):
        RecordSource.from_files([STILL, other_still], PREDICTION, None)
