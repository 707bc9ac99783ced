"""Label files, read without any image."""

import csv
import io
import json
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from otoflow.config.taxonomy import Finding, Taxonomy
from otoflow.errors import OtoflowError
from otoflow.labels import file_readers
from otoflow.labels.consensus import (
    canonicalize_rater_names,
    collect_ratings,
    compute_consensus,
    create_rating,
)
from otoflow.labels.name_resolver import Vocabulary
from otoflow.labels.table_parser import read_table

TAXONOMY = Taxonomy.load()
LABELS = ("normal", "earwax_plug", "cholesteatoma", "tympanic_perforation")


def read_rows(data, name="labels.csv", mapping="", taxonomy=TAXONOMY, note=lambda _: None):
    data = data.encode() if isinstance(data, str) else data
    return read_table(data, name, Vocabulary.from_mapping_text(taxonomy, mapping), note)


def read_label_codes(*arguments, **options):
    """Return each image's consensus for LABELS, as a string of 1, 0 and ?."""
    rows, cells = read_rows(*arguments, **options), {}
    for image in {row.image for row in rows}:
        ratings, _ = collect_ratings(
            [row for row in rows if row.image == image],
            canonicalize_rater_names(rows),
            frozenset(TAXONOMY.ids),
        )
        if ratings:
            consensus_rating = compute_consensus(ratings)
            cells[image] = "".join(
                "?" if label in consensus_rating.not_assessed else str(int(label in consensus_rating.present))
                for label in LABELS
            )
    return cells


def create_workbook(*grids):
    workbook = Workbook()
    for grid in grids:
        sheet = workbook.create_sheet()
        for line in grid:
            sheet.append(line)
    workbook.save(file := io.BytesIO())
    return file.getvalue()


CASES = st.sampled_from([str, str.lower, str.upper, str.title])
NAMES = st.from_regex(r"[a-zçé耳][a-z0-9 ,;ñ_-]{0,8}\.jpg", fullmatch=True)


@st.composite
def draw_label_file(draw, grid):
    """Return the bytes and the file name of `grid`, in a random format and layout."""
    pad, order = draw(st.sampled_from(["", " ", "\xa0"])), draw(st.permutations(range(len(grid[0]))))
    lines = [
        [f"{pad}{line[index]}{pad}" if isinstance(line[index], str) else line[index] for index in order]
        for line in grid
    ]
    lines[0] = list(map(draw(CASES), lines[0]))
    lines[1:] = draw(st.permutations(lines[1:]))
    for index in draw(st.lists(st.integers(0, len(lines)), max_size=3)):
        lines.insert(index, [""] * draw(st.sampled_from([0, len(order)])))
    lines = draw(st.sampled_from([[], [["Otoscopy images, 2024"]], [["File", "export 3"], []]])) + lines
    if draw(st.integers(0, 5)) == 0:
        return create_workbook([["Notes"]], lines), "labels.xlsx"
    csv.writer(
        text := io.StringIO(),
        delimiter=draw(st.sampled_from(",;\t|")),
        lineterminator=draw(st.sampled_from(["\n", "\r\n", "\r"])),
        quoting=draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    ).writerows(lines)
    return text.getvalue().encode(draw(st.sampled_from(["utf-8", "utf-8-sig"]))), "labels.csv"


@settings(max_examples=150)
@given(
    st.dictionaries(NAMES, st.sets(st.sampled_from(LABELS), min_size=1), min_size=1, max_size=5), st.data()
)
def test_every_layout_and_spelling_gives_the_same_labels(expected_labels, data):
    def draw_spelling(label):
        finding = TAXONOMY[label]
        return data.draw(CASES)(data.draw(st.sampled_from([finding.id, finding.title, *finding.synonyms])))

    yes, no = data.draw(st.sampled_from([(1, 0), ("1.0", "0.0"), (True, False), ("Yes", "No"), ("x", "")]))
    separator = data.draw(st.sampled_from([";", ", ", "|", "\r\n", " / "]))
    image = data.draw(st.sampled_from(["image", "File name", "path", "Image_ID", "id", "Name"]))
    grid = data.draw(
        st.sampled_from(
            [
                [
                    [image, "findings"],
                    *(
                        [name, separator.join(map(draw_spelling, sorted(image_labels)))]
                        for name, image_labels in expected_labels.items()
                    ),
                ],
                [
                    [image, "diagnosis"],
                    *(
                        [name, draw_spelling(label)]
                        for name, image_labels in expected_labels.items()
                        for label in sorted(image_labels)
                    ),
                ],
                [
                    [image, *map(draw_spelling, LABELS)],
                    *(
                        [name, *(yes if label in image_labels else no for label in LABELS)]
                        for name, image_labels in expected_labels.items()
                    ),
                ],
                [
                    [image, "label", "value"],
                    *(
                        [name, draw_spelling(label), int(label in image_labels)]
                        for name, image_labels in expected_labels.items()
                        for label in LABELS
                    ),
                ],
                [
                    [image, "label 1", "label 2", "label 3", "label 4"],
                    *(
                        [name, *map(draw_spelling, sorted(image_labels)), *[""] * (4 - len(image_labels))]
                        for name, image_labels in expected_labels.items()
                    ),
                ],
            ]
        )
    )
    expected = {
        name: "".join(str(int(label in image_labels)) for label in LABELS)
        for name, image_labels in expected_labels.items()
    }
    assert read_label_codes(*data.draw(draw_label_file(grid))) == expected


@given(
    st.dictionaries(NAMES, st.text("10?", min_size=4, max_size=4).filter(lambda c: "0" in c), min_size=1),
    st.data(),
)
def test_absent_and_not_assessed_stay_distinct(expected_labels, data):
    unknown = data.draw(st.sampled_from(["", "NA", "n/a", "?", "Not assessed"]))
    grid = [
        ["image", *LABELS],
        *(
            [name, *(unknown if cell == "?" else cell for cell in image_labels)]
            for name, image_labels in expected_labels.items()
        ),
    ]
    assert read_label_codes(*data.draw(draw_label_file(grid))) == expected_labels


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from([*',,;\t"\n\n10?[]{}: ', "image", "id", "labels", "normal", "rater", "value", "a"])
    ),
    st.sampled_from(["", "image,labels\n", "id,normal\n", "id,", '[{"data":', "PK\3\4"]),
)
def test_any_text_is_read_or_refused_with_a_message(pieces, start):
    try:
        rows = read_rows(start + "".join(pieces))
    except OtoflowError as error:
        assert "labels.csv" in str(error)
    else:
        assert all(row.answer.present <= {"normal"} for row in rows)


@pytest.mark.parametrize(
    "cell, cells",
    [
        ("normal,earwax", "1100"),
        ("\"['Normal', 'Earwax']\"", "1100"),
        ("normal earwax_plug", "1100"),
        ("Earwax + perforation", "0101"),
        ("Earwax; cholesteatoma?", "01?0"),
        ("none", "0000"),
        ("", None),
        ("N/A", None),
    ],
)
def test_list_syntax_variants(cell, cells):
    assert read_label_codes(f"image,labels\na.jpg,{cell}\n").get("a.jpg") == cells


def test_every_misspelling_is_reported_with_its_row_and_a_mapping_resolves_them():
    text = "Clinic A\n\nBild,Befund\na.jpg,Normal\n\nb.jpg,Cholestatoma\nc.jpg,wet;blurry\n"
    columns = "Bild: image\nBefund: labels\n"
    with pytest.raises(OtoflowError) as error:
        read_label_codes(text, mapping=columns)
    assert 'labels.csv row 6: unknown label "Cholestatoma"; did you mean "Cholesteatoma"?' in str(error.value)
    assert 'row 7: unknown label "wet"' in str(error.value)
    mapping = columns + "cholestatoma: Cholesteatoma\nwet: [earwax, perforation]\nblurry: ignore"
    assert read_label_codes(text, mapping=mapping) == {"a.jpg": "1000", "b.jpg": "0010", "c.jpg": "0101"}


@pytest.mark.parametrize(
    "data, cause",
    [
        ("image,Normal,Cholestatoma\na.jpg,1,\n", 'row 1: unknown label "Cholestatoma"; did you mean'),
        ("image,Normal,Mystery\na.jpg,1,0\n", 'unknown label "Mystery"'),
        ("image,labels\na.jpg,chronic effusion\n", 'unknown label "chronic effusion"'),
        ("image,Normal\na.jpg,2\n", 'row 2: "2" under "Normal" is not 1'),
        ("image,labels,patient\na.jpg,normal,earwax,p1\n", "row 2 has more cells"),
        ("image,labels\na.jpg,normal\n,earwax\n", "row 3 has labels but names no image"),
        ("image,labels,patient\na.jpg,normal,1.23457E+11\n", "rounded the patient id"),
        ("image,labels\na.jpg,wax;AOM (-)\n", "may mean that it is absent"),
        ("image,labels,patient,notes\na.jpg,aom,perforation,P1\n", 'under "patient" is a label'),
        ("image,labels,prediction\na.jpg,aom,aom\n", '"prediction" holds labels too'),
        ("image,labels,mrn,patient id\na.jpg,aom,1,2\n", "could both be the patient id"),
        ('image,labels,notes\na.jpg,aom,"sore\nb.jpg,wax,\n', "row 2: a quote is left open"),
        ("a.jpg,normal\n", "found no header"),
        ("", "found no header"),
        ("image,labels\n", "no rows"),
        ("image,comment\na.jpg,fine\n", "no column holds labels"),
        ('image,labels\na.jpg,"normal\n' + "b.jpg,normal\n" * 20_000, "row 2: a quote is left open"),
        ("image,labels\né.jpg,normal\n".encode("cp1252"), "not UTF-8"),
        ("image,labels\na.jpg,normal\n".encode("utf-16-le"), "not UTF-8"),
        (create_workbook(*[[["image", "labels"], ["a.jpg", "normal"]]] * 2), "several sheets"),
        (create_workbook([["image", "labels"]])[:-30], "cannot be read as an .xlsx"),
        ('{"images": []}', "not a Label Studio export"),
        ('[{"data": 3}]', "not a Label Studio task"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_faulty_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(OtoflowError, match=cause):
        read_rows(data)


@pytest.mark.parametrize(
    "mapping, cause",
    [
        ("x: cholestatoma", "did you mean"),
        ("- a", "one line for each"),
        ("x:", "give a label"),
        ("a: [", "not valid"),
    ],
)
def test_a_faulty_mapping_is_refused(mapping, cause):
    with pytest.raises(OtoflowError, match=cause):
        Vocabulary.from_mapping_text(TAXONOMY, mapping)


def test_a_workbook_that_unpacks_past_the_limit_is_refused_unopened(monkeypatch):
    monkeypatch.setattr(file_readers, "MAX_BYTES", 2**20)
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(2**21))
    with pytest.raises(OtoflowError, match="unpacks to over the limit"):
        read_rows(file.getvalue())


def test_optional_columns_are_read_and_others_are_noted():
    notes = []
    text = (
        "Image,Patient ID,Side,Hospital,Age,Labels\n7.0,12.0,L,North,40,normal\nb,n/a,right ear,,3,normal\n"
    )
    assert read_label_codes("image,normal,wax\na,1,0\nb,1,0\nTotal,2,0") == {"a": "10??", "b": "10??"}
    first, second = read_rows(text, note=notes.append)
    assert (first.image, first.patient, first.ear, first.site) == ("7", "12", "left", "North")
    assert (second.patient, second.ear, second.site) == (None, "right", None)
    assert '"Age"' in notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "image,rater,labels\na.jpg,E1,normal\na.jpg,E2,normal;wax\nb.jpg,e1,wax\n",
        "image,E1,E2\na.jpg,normal,normal;wax\nb.jpg,wax,\n",
        "image,labels_E1,labels_E2\na.jpg,normal,normal;wax\nb.jpg,wax,\n",
    ],
)
def test_raters_in_rows_or_in_columns(text):
    assert set(canonicalize_rater_names(read_rows(text)).values()) == {"E1", "E2"}
    assert read_label_codes(text) == {"a.jpg": "1?00", "b.jpg": "0100"}


@given(st.lists(st.sampled_from("10?"), min_size=2, max_size=7))
def test_consensus_is_the_majority_of_those_who_assessed(votes):
    consensus_rating = compute_consensus(
        [create_rating(str(n), ["x"] * (vote == "1"), ["x"] * (vote == "?")) for n, vote in enumerate(votes)]
    )
    assert ("x" in consensus_rating.present) == (votes.count("1") > votes.count("0"))
    assert ("x" in consensus_rating.not_assessed) == (votes.count("1") == votes.count("0"))


def test_a_secondary_diagnosis_is_a_finding_and_a_list_can_contradict_a_column():
    assert read_label_codes("image,Primary diagnosis,Secondary diagnosis\na,wax,perforation") == {"a": "0101"}
    assert read_label_codes("image,diagnosis,Perforation\na,wax;perforation,0") == {"a": "010?"}


def test_patient_id_is_read_from_merged_cells_and_a_missing_one_is_noted():
    workbook, notes = Workbook(), []
    for line in (
        ["Patient", "image", "labels", "Patient ID"],
        ["Ann", "a", "wax", 7],
        ["A.", "b", "wax"],
        ["", "c", "wax"],
    ):
        workbook.active.append(line)
    workbook.active.merge_cells("D2:D3")
    workbook.save(file := io.BytesIO())
    assert [row.patient for row in read_rows(file.getvalue(), note=notes.append)] == ["7", "7", None]
    assert "without a patient id: 1 of 3" in notes[-1]


def test_label_studio_exports():
    def create_result(*names, control="choice"):
        return {
            "from_name": control,
            "to_name": "image",
            "type": "choices",
            "value": {"choices": list(names)},
        }

    first, second = "/data/upload/3/0a1b2c3d-a.jpg", "/data/local-files/?d=ears/b%20c.jpg"
    full_export = [
        {
            "id": 1,
            "data": {"image": first, "patient": 7},
            "annotations": [
                {
                    "completed_by": 1,
                    "result": [
                        create_result("Normal"),
                        {"value": {"keypointlabels": ["Earwax"]}},
                        create_result("Left", control="ear"),
                    ],
                },
                {"completed_by": 2, "was_cancelled": True, "result": [create_result("Cholesteatoma")]},
            ],
            "predictions": [{"result": [create_result("Cholesteatoma")]}],
        },
        {
            "data": {"image": second},
            "annotations": [
                {"completed_by": {"id": 1}, "result": [{"value": {"taxonomy": [["Drum", "Perforation"]]}}]}
            ],
        },
        {"data": {"image": "unseen.jpg"}, "annotations": []},
    ]
    minimal_export = [
        {
            "image": first,
            "id": 1,
            "choice": {"choices": ["Normal", "Earwax"]},
            "annotator": 1,
            "lead_time": 2.5,
        },
        {"image": second, "id": 2, "choice": "Perforation", "annotator": 1},
    ]
    table = "annotation_id,annotator,choice,id,image\n"
    table += f'1,1,"{{""choices"":[""Normal"",""Earwax""]}}",1,{first}\n2,1,Perforation,2,{second}\n'
    for export in (json.dumps(full_export), json.dumps(minimal_export), table):
        assert read_label_codes(export) == {"a.jpg": "1100", "ears/b c.jpg": "0001"}
    assert [(row.patient, row.ear) for row in read_rows(json.dumps(full_export))][0] == ("7", "left")  # noqa: RUF015


def test_a_real_roboflow_file_under_its_own_taxonomy(assets):
    data = (assets / "formats/roboflow/_classes.csv").read_bytes()
    header, *lines = csv.reader(data.decode().splitlines(), skipinitialspace=True)
    rows = read_rows(data, taxonomy=Taxonomy(labels=[Finding(id=name) for name in header[1:]]))
    assert {row.image: row.answer.present for row in rows} == {
        line[0]: {name for name, cell in zip(header, line, strict=True) if cell == "1"} for line in lines
    }
    with pytest.raises(OtoflowError, match='unknown label "Acne"'):
        read_rows(data)
