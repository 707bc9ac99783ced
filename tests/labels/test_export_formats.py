"""Exports of REDCap, Label Studio, CVAT, COCO and JSON Lines, in the layouts that those tools document."""

import json

import pytest

from otoflow.errors import OtoflowError
from tests.labels.test_loader import format_labels, read_source
from tests.labels.test_table_parser import read_label_codes, read_rows

LABELLED_HEADER = "Record ID,Image,Findings (choice=Normal),Findings (choice=Earwax),Findings (choice=None)"


def test_redcap_form_that_was_never_filled_in_has_no_labels():
    rows = [
        "1,a,Checked,Unchecked,Unchecked,Incomplete",
        "2,b,Unchecked,Unchecked,Unchecked,Complete",
        "3,c,Unchecked,Unchecked,Unchecked,Incomplete",
        "4,d,Unchecked,Unchecked,Checked,Incomplete",
        "5,e,,Earwax,,Unverified",
        "6,,,,,",
    ]
    expected = {"a": "10??", "b": "00??", "d": "00??", "e": "01??"}
    assert read_label_codes("\n".join([f"{LABELLED_HEADER},Complete?", *rows])) == expected
    assert read_label_codes(f"{LABELLED_HEADER}\n1,a,Unchecked,Unchecked,Unchecked") == {}


def test_redcap_unfilled_form_is_recognised_under_renamed_headers():
    text = "image,Normal,Earwax,Complete?\na,Unchecked,Unchecked,Incomplete\nb,Unchecked,Unchecked,Complete"
    assert read_label_codes(text) == {"b": "00??"}


def test_redcap_status_is_that_of_the_checkboxes_own_form():
    text = "record_id,consent_complete,image,findings___normal,findings___wax,otoscopy_complete\n"
    assert read_label_codes(text + "1,2,a,0,0,0\n2,0,b,0,0,2") == {"b": "00??"}


def test_redcap_unanswered_yes_no_field_is_not_assessed():
    assert read_label_codes("Image,Earwax?,Perforation,Complete?\na,Yes,,Complete") == {"a": "?1??"}


def test_redcap_history_field_is_not_taken_for_findings():
    text = "image,History (choice=Perforation),Findings (choice=Earwax)\na,Checked,Checked"
    with pytest.raises(OtoflowError, match='"History: ignore"'):
        read_label_codes(text)
    assert read_label_codes(text, mapping="History: ignore") == {"a": "?1??"}


@pytest.mark.parametrize("mapping", ["1: normal\n2: wax", "findings___1: normal\nfindings___2: wax"])
def test_redcap_raw_codes_need_a_mapping(mapping):
    text = "image,findings___1,findings___2,findings____1,symptoms___1\na,0,1,1,1"
    with pytest.raises(OtoflowError, match=r'unknown label "findings___1".*data dictionary'):
        read_label_codes(text)
    with pytest.raises(OtoflowError, match='unknown label "findings____1"'):
        read_label_codes(text, mapping=mapping)
    with pytest.raises(OtoflowError, match='unknown label "symptoms___1"'):
        read_label_codes(text, mapping=f"{mapping}\nfindings____1: ignore")
    assert read_label_codes(text, mapping=f"{mapping}\nfindings____1: ignore\nsymptoms: ignore") == {
        "a": "01??"
    }


@pytest.mark.parametrize("is_named", [True, False])
def test_redcap_raw_codes_are_read_from_the_data_dictionary(write_labelled_source, is_named):
    dictionary = (
        '"Variable / Field Name","Form Name","Section Header","Field Type","Field Label",'
        '"Choices, Calculations, OR Slider Labels"\n'
        'oto,exam,,checkbox,Otoscopy,"1, Normal | 2, Earwax"\n'
        'perforation,exam,,radio,Perforation,"1, No | 2, Yes"\n'
    )
    export = (
        "record_id,redcap_repeat_instrument,mrn,image,oto___1,oto___2,perforation,exam_complete\n"
        "1,,P7,,,,,\n1,exam,,a.jpg,1,0,1,2\n1,exam,,b.jpg,0,1,2,2\n"
    )
    source = write_labelled_source(
        {"a.jpg": b"", "b.jpg": b"", "labels.csv": export, "Ears_DataDictionary_2026.csv": dictionary}
    )
    entries, _ = read_source(source, source / "labels.csv" if is_named else None)
    assert format_labels(entries) == {"a.jpg": "normal", "b.jpg": "earwax_plug+tympanic_perforation"}
    assert {entry.patient for entry in entries.values()} == {"p7"}


def create_task(image, answers, **data):
    results = [
        {"from_name": control, "to_name": "image", "type": "choices", "value": {"choices": [choice]}}
        for control, choice in answers.items()
    ]
    return {"data": {"image": image, **data}, "annotations": [{"completed_by": 1, "result": results}]}


def test_label_studio_yes_no_control_is_its_finding():
    answers = {
        "a.jpg": {"diagnosis": "Normal", "perforation": "No"},
        "b.jpg": {"diagnosis": "Earwax", "perforation": "Yes"},
        "c.jpg": {"diagnosis": "Earwax"},
        "d.jpg": {"perforation": "Yes"},
    }
    full_export = [
        create_task(image, choices, image_id="9", label="Cholesteatoma") for image, choices in answers.items()
    ]
    minimal_export = [
        {"image": image, "image_id": "9", "id": 1, **choices} for image, choices in answers.items()
    ]
    for export in (full_export, minimal_export):
        assert read_label_codes(json.dumps(export)) == {
            "a.jpg": "1000",
            "b.jpg": "0101",
            "c.jpg": "0100",
            "d.jpg": "???1",
        }
        assert (
            read_label_codes(json.dumps(export), mapping="perforation: tympanic_perforation")["c.jpg"]
            == "010?"
        )


@pytest.mark.parametrize(
    "task, cause",
    [
        (create_task("a.jpg", {"dx": "Earwax", "hole": "Yes"}), '0/1 column "hole"'),
        (create_task("a.jpg", {"dx": "Earwax", "perforation": "Healed"}), '"Healed" under "perforation"'),
        (create_task("a.jpg", {"dx": "Earwax"}, hospital_id="RX1"), "the patient or the site"),
        (create_task("a.jpg", {"dx": "Earwax"}, mrn="1", patient_id="2"), "could both be the patient id"),
    ],
)
def test_ambiguous_label_studio_task_is_an_error(task, cause):
    with pytest.raises(OtoflowError, match=cause):
        read_rows(json.dumps([task]))


@pytest.mark.parametrize(
    "file_name, name",
    [
        ("left ear (2).png", "/data/upload/1/0a1b2c3d-left_ear_2.png"),
        ("öl, 3+4.png", "http://localhost:8080/data/upload/1/0a1b2c3d-%C3%B6l_34.png"),
        ("0a1b2c3d-a.png", "/data/upload/1/0a1b2c3d-a.png"),
        ("left ear.png", "images/1/0a1b2c3d-left_ear.png"),
        ("b.png", "images/0a1b2c3d__b.png"),
        ("o\N{COMBINING DIAERESIS}l.png", "/data/upload/1/0a1b2c3d-ol.png"),
        ("ear " * 30 + "1.png", f"/data/upload/1/0a1b2c3d-{'ear_' * 17}ea_Ab3dE9z.png"),
        ("left ear (2).png", "left-ear-2-_png.rf.0123456789abcdef0123456789abcdef.jpg"),
    ],
)
def test_name_rewritten_on_upload_finds_its_file(write_labelled_source, file_name, name):
    export = json.dumps([create_task(name, {"dx": "Earwax"})])
    entries, _ = read_source(write_labelled_source({file_name: b"", "left.png": b"", "labels.json": export}))
    assert format_labels(entries) == {file_name: "earwax_plug"}


def test_upload_name_that_fits_two_files_is_an_error(write_labelled_source):
    export = json.dumps([create_task("/data/upload/1/0a1b2c3d-a_1.png", {"dx": "Earwax"})])
    with pytest.raises(OtoflowError, match="could be"):
        read_source(write_labelled_source({"a_1.png": b"", "a (1).png": b"", "labels.json": export}))


@pytest.mark.parametrize(
    "first, second, expected",
    [
        ({"labels": ["Earwax", "Perforation"]}, {"labels": []}, ("0101", "0000")),
        ({"labels": [{"name": "Earwax", "id": 3}]}, {"labels": [{"label": "Normal"}]}, ("0100", "1000")),
        ({"label": "Earwax"}, {"label": None}, ("0100", None)),
        ({"wax": True, "normal": None}, {"wax": 0, "normal": 1}, ("?1??", "10??")),
        ({"labels": {"Earwax": 1, "Normal": 0}}, {"labels": {"Earwax": 0}}, ("01??", "?0??")),
    ],
)
def test_json_lines(first, second, expected):
    text = f"{json.dumps({'file_name': 'a'} | first)}\r\n\r\n{json.dumps({'file_name': 'b'} | second)}\n"
    cells = read_label_codes(text, "metadata.jsonl")
    assert (cells.get("a"), cells.get("b")) == expected


@pytest.mark.parametrize(
    "line, cause",
    [
        ('{"file_name": "b", "label": "wax", "label": "aom"}', "line 2 .* 'label' is repeated"),
        ('{"file_name": "b", "label": "wax"', "line 2 is not valid JSON"),
        ('{"file_name": "b", "label": [0, 1, 0]}', "multi-hot"),
        ('{"file_name": "b", "label": [{"name": "wax", "present": false}]}', "unknown label"),
        ('{"file_name": "b", "label": "wax", "answer": "reject"}', '"answer" may state'),
        ('{"file_name": "b", "label": "wax", "value": 0}', 'line 1 lacks the key "value"'),
    ],
)
def test_bad_json_line_is_an_error(line, cause):
    with pytest.raises(OtoflowError, match=cause):
        read_rows(f'{{"file_name": "a", "label": "wax"}}\n{line}', "x.jsonl", "0: normal\n1: wax")


@pytest.mark.parametrize("fields", [{"meta": {"patient_id": "P1"}}, {"patient": {"id": "P1", "age": 3}}])
def test_nested_patient_id_is_read(fields):
    assert read_rows(json.dumps([{"file_name": "a", "label": "wax"} | fields]))[0].patient == "p1"


def test_label_studio_address_under_any_key_takes_priority_over_image_id():
    task = create_task("", {"dx": "Earwax"})
    task["data"] = {"image_id": "2", "ocr": "/data/upload/1/0a1b2c3d-1.png"}
    assert read_label_codes(json.dumps([task])) == {"1.png": "0100"}


def test_cvat_tags_shapes_and_attributes():
    text = """<?xml version="1.0" encoding="utf-8"?>
    <annotations><version>1.1</version><meta><labels><label><name>x</name></label></labels></meta>
      <image id="0" name="a.jpg" subset="Test"><tag label="Normal"/><tag label="Left"/></image>
      <image id="1" name="b.jpg"><box label="Earwax" occluded="0"/><polygon label="Perforation"/></image>
      <image id="2" name="c.jpg"/>
      <image id="3" name="d.jpg"><tag label="TM"><attribute name="diagnosis">Earwax</attribute></tag></image>
      <image id="4" name="e.jpg">
        <tag label="Earwax"/><tag label="Cholesteatoma"><attribute name="present">false</attribute></tag>
      </image>
    </annotations>"""
    cells = read_label_codes(text, "annotations.xml")
    assert cells == {"a.jpg": "1000", "b.jpg": "0101", "d.jpg": "0100", "e.jpg": "0100"}
    first = read_rows(text)[0]
    assert (first.ear, first.split) == ("left", "Test")


@pytest.mark.parametrize(
    "text, cause",
    [
        ('<annotations><track label="Earwax"/></annotations>', "CVAT for images"),
        ('<!DOCTYPE a [<!ENTITY x "y">]><annotations/>', "DOCTYPE"),
        ("<annotations><image>", "not valid XML"),
    ],
)
def test_other_xml_is_an_error(text, cause):
    with pytest.raises(OtoflowError, match=cause):
        read_rows(text, "annotations.xml")


def test_coco_categories_by_id():
    document = {
        "categories": [
            {"id": 0, "name": "ears"},
            {"id": 7, "name": "Earwax"},
            {"id": 2, "name": "Perforation"},
        ],
        "images": [
            {"id": 2, "file_name": "a.jpg", "width": 1, "license": 1, "flickr_url": "x.jpg", "patient_id": 4},
            {"id": 1, "file_name": "b.jpg", "width": 1},
        ],
        "annotations": [
            {"id": 1, "image_id": 2, "category_id": 7, "attributes": {"occluded": False}},
            {"id": 2, "image_id": 2, "category_id": 2, "bbox": [0, 0, 1, 1]},
        ],
    }
    assert read_label_codes(json.dumps(document)) == {"a.jpg": "0101"}
    assert read_rows(json.dumps(document))[0].patient == "4"
    document["images"][1]["id"] = 2
    with pytest.raises(OtoflowError, match="an id is repeated"):
        read_rows(json.dumps(document))


def test_metadata_file_is_used_only_without_class_directories(write_labelled_source):
    metadata = {"metadata.jsonl": '{"file_name": "a.jpg", "label": "wax"}'}
    assert format_labels(read_source(write_labelled_source({"train/a.jpg": b""} | metadata, "flat"))[0]) == {
        "train/a.jpg": "earwax_plug"
    }
    assert format_labels(
        read_source(write_labelled_source({"Normal/a.jpg": b""} | metadata, "classes"))[0]
    ) == {"Normal/a.jpg": "normal"}


@pytest.mark.parametrize("header", ["confidence", "Score", "label_probability"])
def test_a_low_confidence_is_not_read_as_a_present_finding(header):
    assert read_label_codes(f"image,label,{header}\na,Earwax,0.93") == {"a": "0100"}
    with pytest.raises(OtoflowError, match=f'"{header}" has values below 0.5'):
        read_label_codes(f"image,label,{header}\na,Earwax,0.93\na,Perforation,0.04")


@pytest.mark.parametrize("score", [0, 0.04])
def test_a_coco_detection_with_a_low_score_is_refused(score):
    document = {
        "categories": [{"id": 7, "name": "Earwax"}],
        "images": [{"id": 2, "file_name": "a.jpg"}],
        "annotations": [{"id": 1, "image_id": 2, "category_id": 7, "score": score}],
    }
    with pytest.raises(OtoflowError, match=r"image 2 has a score below 0\.5"):
        read_rows(json.dumps(document))
