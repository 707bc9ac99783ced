"""One patient's rows never change another patient's labels."""

import json
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from otoflow.data.sources import Source
from otoflow.errors import OtoflowError
from otoflow.labels.loader import label_sources
from tests.labels.test_loader import format_labels, read_source
from tests.labels.test_table_parser import TAXONOMY

PATIENTS = ["p1", "p2", "p3", "p4"]
SYMBOLS = ["", "", "", "1", "1", "0", "x", "✓", "-1", "?", "yse"]
NAMES = ["normal", "wax", "wax;aom", "aom?", "none", "", "", "wxa", '"wax', "wax,aom"]
LAYOUTS = {
    "normal,wax,aom": [SYMBOLS] * 3,
    "labels,extra": [NAMES, ["", "", "", "1", "sore", "wax"]],
    "finding,value": [NAMES[:3], SYMBOLS],
    "E1,E2": [NAMES] * 2,
    "rater,labels": [["A", "a", "B", ""], NAMES],
    "f (choice=wax),f (choice=aom),Complete?": [["Checked", "Unchecked", ""]] * 2 + [["Complete", ""]],
}


@pytest.fixture(scope="module")
def read_labels(tmp_path_factory):
    """Return a function from a label file's text to the labels of each (patient, file)."""
    directory = tmp_path_factory.mktemp("isolation")
    (directory / "images" / "scans").mkdir(parents=True)
    for name in (f"{patient}-{number}.jpg" for patient in PATIENTS for number in (1, 2)):
        (directory / "images" / "scans" / name).touch()
    source = Source.open(str(directory / "images"))

    def read_text(text, isolate_patients):
        (directory / "table").write_text(text)
        entries, _ = label_sources(
            [source], str(directory / "table"), TAXONOMY, isolate_patients=isolate_patients
        )
        return {(entry.patient, entry.path): (entry.present, entry.not_assessed) for entry in entries}

    return read_text


@st.composite
def draw_table(draw):
    """Return a header, and (patient, line) pairs with mixed conventions, path prefixes and typing errors."""
    columns = draw(st.sampled_from(sorted(LAYOUTS)))
    # Few distinct values a column keep many tables valid as a whole.
    values = [
        draw(st.lists(st.sampled_from(choices), min_size=2, max_size=4)) for choices in LAYOUTS[columns]
    ]
    lines = []
    for patient in PATIENTS:
        for number in range(1, draw(st.integers(2, 3))):
            prefix = draw(st.sampled_from(["", "", "export/", "scans/", "C:\\photos\\"]))
            owner = draw(st.sampled_from([patient] * 19 + ["p1"]))
            cells = [draw(st.sampled_from(choices)) for choices in values]
            lines.append((patient, ",".join([f"{prefix}{owner}-{number}.jpg", patient, *cells])))
    return f"image,patient,{columns}", draw(st.permutations(lines))


def join_lines(header, lines, without=None):
    return "\n".join([header, *(line for patient, line in lines if patient != without)])


def drop_patient(labelled, patient):
    return {key: value for key, value in labelled.items() if key[0] != patient}


@settings(max_examples=200)
@given(draw_table(), st.sampled_from(PATIENTS))
@example(
    ("image,patient,normal,wax", [("p1", "p1-1,p1,0,1"), ("p2", "p2-1,p2,1,"), ("p3", "p3-1,p3,,1")]), "p1"
)
@example(("image,patient,labels", [("p1", "scans/p1-1,p1,wax"), ("p2", "export/p2-1,p2,wax")]), "p1")
def test_removing_one_patients_rows_changes_no_other_patients_labels(read_labels, table, patient):
    whole, reduced = join_lines(*table), join_lines(*table, without=patient)
    assert drop_patient(read_labels(whole, True), patient) == read_labels(reduced, True)
    with suppress(OtoflowError):  # Without isolation, either file may be refused as a whole.
        assert drop_patient(read_labels(whole, False), patient) == read_labels(reduced, False)


@pytest.mark.parametrize(
    "row, reason",
    [
        ("b.jpg,P2,Cholestatoma", 'row 4: unknown label "Cholestatoma"; did you mean'),
        ("b.jpg,p2,wax (-)", "may mean that it is absent"),
        ("1.jpg,p2,wax", "could be"),
    ],
)
def test_bad_row_rejects_all_of_its_patients_files_and_no_others(write_labelled_source, row, reason):
    files = dict.fromkeys(["a.jpg", "b.jpg", "c.jpg", "d.jpg", "x/1.jpg", "y/1.jpg"], b"")
    source = write_labelled_source(
        files | {"labels.csv": f"image,patient,labels\na.jpg,p1,wax\nc.jpg,p2,aom\n{row}\nd.jpg,p3,wax"}
    )
    entries, rejected = read_source(source, isolate_patients=True)
    assert format_labels(entries) == {"a.jpg": "earwax_plug", "d.jpg": "earwax_plug"}
    assert reason in rejected["c.jpg"]
    with pytest.raises(OtoflowError, match=reason):
        read_source(source)


def test_stray_quotes_do_not_enclose_other_patients_rows(write_labelled_source):
    text = 'image,patient,labels,notes\na.jpg,p1,wax,"sore\nb.jpg,p2,aom,"two\nlines"\nc.jpg,p3,wax,"red\n'
    text += 'd.jpg,p4,wax,\ne.jpg,p5,wax,size 5"'
    source = write_labelled_source({f"{name}.jpg": b"" for name in "abcde"} | {"labels.csv": text})
    entries, rejected = read_source(source, isolate_patients=True)
    assert set(entries) == {"b.jpg", "d.jpg", "e.jpg"}
    assert "a quote is left open" in rejected["a.jpg"]


def test_one_record_with_a_bad_key_or_syntax_affects_no_other(write_labelled_source):
    records = [
        {"file": "a.jpg", "patient": 1, "label": "wax"},
        {"file": "b.jpg", "patient": 2, "label": "wax"},
    ]
    records[1] |= {"aom": 1, "Cholestatoma": 1}
    text = "\n".join([*map(json.dumps, records), '{"file": "c.jpg",'])
    entries, rejected = read_source(
        write_labelled_source({"a.jpg": b"", "b.jpg": b"", "labels.jsonl": text}), isolate_patients=True
    )
    assert {path: entry.not_assessed for path, entry in entries.items()} == {"a.jpg": frozenset()}
    assert len(rejected) == 2


@pytest.mark.parametrize("extra", [{"patient_id": 9}, {"Label": "aom"}, {"hospital_id": 9}, {"rater": "B"}])
def test_key_of_one_record_is_not_part_of_the_header_of_others(write_labelled_source, extra):
    records = [
        {"file": "a.jpg", "patient": 1, "label": "wax"},
        {"file": "b.jpg", "patient": 2, "label": "wax"} | extra,
    ]
    files = {"a.jpg": b"", "b.jpg": b"", "labels.json": json.dumps(records), "otoflow.yaml": "rater: B"}
    entries, _ = read_source(write_labelled_source(files), isolate_patients=True)
    assert (entries["a.jpg"].patient, entries["a.jpg"].present) == ("1", {"earwax_plug"})


def test_row_of_only_crosses_is_rejected_and_mixed_conventions_are_noted(write_labelled_source):
    text = "image,patient,wax,aom\na.jpg,1,x,x\nb.jpg,2,1,0\nc.jpg,3,1,"
    notes = []
    source = write_labelled_source({"a.jpg": b"", "b.jpg": b"", "c.jpg": b"", "labels.csv": text})
    _, rejected = read_source(source, isolate_patients=True, note=notes.append)
    assert list(rejected) == ["a.jpg"]
    assert "row 4: an empty cell can mean absent or not assessed" in notes[0]


def test_misspelt_class_directory_rejects_only_its_files(write_labelled_source):
    entries, rejected = read_source(
        write_labelled_source({"Normal/a.jpg": b"", "Cholestatoma/b.jpg": b""}), isolate_patients=True
    )
    assert list(entries) == ["Normal/a.jpg"]
    assert "did you mean" in rejected["Cholestatoma/b.jpg"]


@pytest.mark.parametrize(
    "actual, named", [("P1", "P2"), ("Normal", "AOM"), ("left", "right"), ("ann", "bob")]
)
def test_missing_file_does_not_label_a_file_of_that_name_in_a_sibling_directory(
    write_labelled_source, actual, named
):
    source = write_labelled_source(
        {f"{actual}/1.jpg": b"", "labels.csv": f"image,patient,labels\n{named}/1.jpg,Bob,wax"}
    )
    entries, rejected = read_source(source, isolate_patients=True)
    assert not entries
    assert "no such image" in rejected[f"{named}/1.jpg"]


def test_patients_directory_decides_between_files_of_one_name(write_labelled_source):
    text = "image,patient,labels\nleft.jpg,P1,wax\nleft.jpg,P2,normal"
    entries, _ = read_source(
        write_labelled_source({"P1/left.jpg": b"", "P2/left.jpg": b"", "labels.csv": text})
    )
    assert format_labels(entries) == {"P1/left.jpg": "earwax_plug", "P2/left.jpg": "normal"}


@pytest.mark.parametrize(
    "patient, own_directory, other_directory",
    [
        ("7", "P7", "P8"),
        ("7", "patient_007", "patient_008"),
        ("RX1", "rx1", "RX2"),
        ("1001", "1001_a", "1002"),
    ],
)
def test_bare_name_never_matches_a_file_in_another_patients_directory(
    write_labelled_source, patient, own_directory, other_directory
):
    source = write_labelled_source(
        {f"{other_directory}/left.jpg": b"", "labels.csv": f"image,mrn,labels\nleft.jpg,{patient},wax"}
    )
    entries, rejected = read_source(source, isolate_patients=True)
    assert not entries
    assert "no such image" in rejected["left.jpg"]
    write_labelled_source({f"{own_directory}/left.jpg": b""})
    assert format_labels(read_source(source, isolate_patients=True)[0]) == {
        f"{own_directory}/left.jpg": "earwax_plug"
    }


@pytest.mark.parametrize("directory", ["2026", "3", "batch1", "images"])
def test_bare_name_matches_a_file_in_a_shared_directory(write_labelled_source, directory):
    source = write_labelled_source(
        {f"{directory}/a.jpg": b"", "labels.csv": "image,mrn,labels\na.jpg,1001,wax"}
    )
    assert list(read_source(source)[0]) == [f"{directory}/a.jpg"]


@pytest.mark.parametrize("isolate_patients", [False, True])
def test_missing_finding_key_is_not_a_column_and_a_null_one_is(write_labelled_source, isolate_patients):
    extras = {"a.jpg": {}, "b.jpg": {"aom": True}, "c.jpg": {"aom": None}}
    records = [{"file": name, "mrn": name[0], "label": "wax"} | extra for name, extra in extras.items()]
    source, notes = (
        write_labelled_source(dict.fromkeys(extras, b"") | {"labels.json": json.dumps(records)}),
        [],
    )
    entries, _ = read_source(source, isolate_patients=isolate_patients, note=notes.append)
    assert [entry.not_assessed for entry in entries.values()] == [set(), set(), {"acute_otitis_media"}]
    assert 'entry 1 lacks the key "aom"' in notes[0]


def test_long_number_in_an_undeclared_site_column_rejects_only_its_file(write_labelled_source):
    text = "image,labels,Hospital\na.jpg,wax,north\nb.jpg,wax,RX8841001"
    source = write_labelled_source({"a.jpg": b"", "b.jpg": b"", "labels.csv": text})
    entries, rejected = read_source(source, isolate_patients=True)
    assert list(entries) == ["a.jpg"]
    assert "the patient or the site" in rejected["b.jpg"]
    assert len(read_source(source, isolate_patients=True, mapping="Hospital: site")[0]) == 2
