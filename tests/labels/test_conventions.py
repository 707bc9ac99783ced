"""Symbols, headers and names. An expected value has a digit or ? for each of `test_table_parser.LABELS`."""

import pytest

from otoflow.config.taxonomy import Finding, Taxonomy
from otoflow.errors import OtoflowError
from otoflow.labels.name_resolver import Vocabulary
from tests.labels.test_table_parser import TAXONOMY, read_label_codes, read_rows

FLAG_HEADER = "image,Normal,Earwax,Cholesteatoma,Perforation\n"


@pytest.mark.parametrize(
    "cells, expected",
    [
        ("✓,x,X,×", "1000"),
        (",✅,,☑\ufe0f", "0101"),
        ("✔\ufe0f,✗,❌,☐", "1000"),
        (",x,,x", "0101"),
        (",1,,", "0100"),
        ("0,x,,", "01??"),
        (",✓,?,", "01?0"),
        ("-,+,-,+", "0101"),
        ("0.0,1.0,-1.0,-1", "01??"),
        ("0.0e+00,1.0E+00,-1.0e+00,0", "01?0"),
        ("HAYIR,Evet,hayır,YOK", "0100"),  # noqa: RUF001
    ],
)
def test_symbols_are_read_from_their_own_row(cells, expected):
    assert read_label_codes(f"{FLAG_HEADER}a,{cells}") == {"a": expected}


@pytest.mark.parametrize("tick", ["x", "1", "✓"])
def test_one_stray_zero_changes_only_its_row_and_is_noted(tick):
    notes = []
    text = f"{FLAG_HEADER}a,{tick},,,\nb,,{tick},,\nc,0,,,{tick}"
    assert read_label_codes(text, note=notes.append) == {"a": "1000", "b": "0100", "c": "0??1"}
    assert "also has a 0: 1, such as labels.csv row 4" in notes[0]


@pytest.mark.parametrize(
    "rows, cause, mapping, expected",
    [
        ("a,x,x,x,x\nb,✓,x,x,x", '"x" can mean yes or no', "x: absent", "0000"),
        ("a,,x,,\nb,✓,,,", '"x" can mean yes or no', "x: present", "0100"),
        ("a,1,x,0,0", '"x" under "Earwax"', "x: not assessed", "1?00"),
        ("a,1,-,0,0", '"-" under "Earwax"', '"-": absent', "1000"),
        ("a,1,2,2,2", '"2" under "Earwax"', "2: absent", "1000"),
        ("a,1,-1,-1,-1", "-1 can mean absent", "-1: absent", "1000"),
        ("a,1,,,\nb,0,1,0,0", "an empty cell can mean", "empty cells: not assessed", "1???"),
        ("a,1,,,\nb,0,1,,", "an empty cell can mean", "Empty cells: absent", "1000"),
    ],
)
def test_ambiguous_symbol_is_an_error_until_declared(rows, cause, mapping, expected):
    with pytest.raises(OtoflowError, match=f"row 2: {cause}.*--mapping"):
        read_label_codes(FLAG_HEADER + rows)
    assert read_label_codes(FLAG_HEADER + rows, mapping=mapping)["a"] == expected


@pytest.mark.parametrize(
    "text, cause, mapping, expected",
    [
        ("image,finding,result\na,wax,1\na,normal,0", '0/1 column "result"', "result: value", "01??"),
        ("image,finding,Seen?\na,wax,yes\na,normal,no", '0/1 column "Seen', "seen?: value", "01??"),
        ("image,finding,status\na,wax,ruled out", '0/1 column "status"', "status: value", "?0??"),
        (
            "image,finding,Yes/No\na,wax,+\na,normal,-\na,aom,-",
            '0/1 column "Yes/No"',
            "Yes/No: value",
            "01??",
        ),
        ("image,labels,Loch\na,wax,✓", '0/1 column "Loch"', "Loch: perforation", "0101"),
        ("image,finding,value\na,wax,1\nb,normal,1", "no row states", "empty cells: absent", "0100"),
        ("image,wax,cerumen\na,0,1", "repeat each other", "cerumen: earwax_plug", "?1??"),
        ("image,labels,labels.1\na,wax,normal", "repeat each other", "labels.1: ignore", "0100"),
        ("image,wax,wax.1\na,1,0", 'unknown label "wax.1"', "wax.1: ignore", "?1??"),
        ("image,wax,Perforation ✗\na,1,1", "symbols may change", "Perforation ✗: ignore", "?1??"),
        ("image,E1,notes\na,wax,wax\nb,wax,sore", '"notes" holds labels', "notes: ignore", "0100"),
    ],
)
def test_ambiguous_column_is_an_error_until_declared(text, cause, mapping, expected):
    with pytest.raises(OtoflowError, match=cause):
        read_label_codes(text)
    assert read_label_codes(text, mapping=mapping)["a"] == expected


@pytest.mark.parametrize("header", ["image,Normal,normal", "image,Diagnosis,Diagnosis", "image,image,labels"])
def test_repeated_header_is_an_error_even_if_mapped(header):
    with pytest.raises(OtoflowError, match="repeat each other"):
        read_label_codes(f"{header}\na,1,1", mapping="Diagnosis: labels")


def test_counters_and_demographics_are_not_taken_for_findings():
    text = (
        ",Record ID,image,labels,Sex,age,visit,take\n0,1,a,wax,F,1,1,1\n1,1,b,wax,F,1,1,1\n2,1,c,wax,F,0,1,2"
    )
    assert read_label_codes(text) == dict.fromkeys("abc", "0100")


@pytest.mark.parametrize("header", ["Hospital ID", "hospital_no", "Clinic number", "CLINIC_ID"])
def test_hospital_id_needs_a_declared_role(header):
    text = f"image,labels,{header}\na,wax,RX100"
    with pytest.raises(OtoflowError, match="can identify the patient or the site"):
        read_rows(text)
    (row,) = read_rows(text, mapping=f"{header}: patient")
    assert (row.patient, row.site) == ("rx100", None)


@pytest.mark.parametrize(
    "name",
    [
        "Perforation ✗",
        "❌ Perforation",
        "¬perforation",
        "!Perforation",
        "Perforation (-)",
        "~Perforation",
        "Perforation ±",
    ],
)
def test_symbol_beside_a_name_is_not_punctuation(name):
    with pytest.raises(OtoflowError, match=r"symbols may change|may mean that it is absent"):
        read_label_codes(f"image,labels\na,Earwax;{name}")


def test_check_mark_and_punctuation_beside_a_name_are_insignificant():
    assert read_label_codes("image,labels\na,Ear - wax.;(Perforation) ✓") == {"a": "0101"}


@pytest.mark.parametrize(
    "first, second",
    [
        ("-1", "1"),
        ("Wax <50%", "Wax >50%"),
        ("1.1", "11"),
        ("+", "++"),
        ("OM", "om"),
        ("wax", "wax?"),
        ("g -1", "g-1"),
    ],
)
def test_mapping_keys_that_differ_stay_distinct(first, second):
    mapping = f'"{first}": normal\n"{second}": perforation'
    assert read_label_codes(f"image,labels\na,{first}\nb,{second}", mapping=mapping) == {
        "a": "1000",
        "b": "0001",
    }


@pytest.mark.parametrize("key, cell", [("1", "-1"), ("Wax <50%", "Wax >50%"), ("15", "1.5")])
def test_mapping_key_does_not_match_a_name_with_other_symbols(key, cell):
    with pytest.raises(OtoflowError, match="unknown label"):
        read_label_codes(f"image,labels\na,{cell}", mapping=f'"{key}": normal')


def test_taxonomy_names_that_differ_in_a_symbol_stay_distinct():
    taxonomy = Taxonomy(labels=[Finding(id="some", name="Wax <50%"), Finding(id="much", name="Wax >50%")])
    assert [taxonomy.resolve_label(name, "test") for name in ("wax<50%", "WAX > 50%")] == ["some", "much"]


def test_header_can_ask_whether_a_finding_is_present():
    assert read_label_codes("image,is_normal,has wax,Perforation present?\na,0,1,1") == {"a": "01?1"}


def test_list_of_codes_is_not_one_code():
    mapping = "1: normal\n2: wax\n12: perforation\n1.2: cholesteatoma"
    assert read_label_codes('image,labels\na,"1,2"\nb,12.0', mapping=mapping) == {"a": "1100", "b": "0001"}


def test_turkish_letter_case_is_insignificant():
    text = "ımage,DİAGNOSİS\na,perforatıon\nb,PERFORATİON"  # noqa: RUF001
    assert read_label_codes(text) == {"a": "0001", "b": "0001"}
    taxonomy = Taxonomy(labels=[Finding(id="wax", name="Kulak tıkacı")])  # noqa: RUF001
    assert Vocabulary(taxonomy).find_labels("KULAK TIKACI") == ("wax",)


@pytest.mark.parametrize(
    "name, expected",
    [
        ("Cholestatoma", "Cholesteatoma"),
        ("Perfroation", "Tympanic perforation"),
        ("timpanosclerosys", "Tympanosclerosis"),
        *(
            (name, None)
            for name in ("Otosclerosis", "Otitis interna", "Mastoiditis", "Otorrhagia", "Otalgia")
        ),
        *(
            (name, None)
            for name in ("Abnormal", "Anormal", "AOE", "Myringitis", "Otitis media", "No perforation")
        ),
        *((name, None) for name in ("Osteomyelitis", "Chronic otitis externa", "Cholesterol granuloma")),
    ],
)
def test_spelling_hint_never_names_another_disease(name, expected):
    assert TAXONOMY.suggest_title(name) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Image Index,Finding Labels\na.png,Earwax|Perforation",
        "id,Foto,Diagnosis\n7,a.png,Earwax;Perforation",
        "Kulak listesi,\nDosya,Tanı\na.png,Earwax;Perforation",  # noqa: RUF001
        "image_id,path,labels\n7,a.png,Earwax;Perforation",
    ],
)
def test_image_column_is_the_one_with_file_names(text):
    assert read_label_codes(text) == {"a.png": "0101"}


@pytest.mark.parametrize(
    "text",
    [
        "Left image,Right image,Left findings,Right findings\nl,r,Normal,Perforation\nx,,,Earwax",
        "leftimage,leftlabel,rightimage,rightlabel\nl,Normal,r,Perforation",
        "image_R,dx_R,image_L,dx_L\nr,Perforation,l,Normal",
        "leftImage,rightImage,Left ear,Right ear\nl,r,Normal,Perforation",
        "image,ear,Left,Right\nl,L,Normal,Perforation\nr,R,Normal,Perforation",
        "image,Diagnosis (left),Diagnosis (right)\nl,Normal,\nr,,Perforation",
        "L photo,R photo,L Normal,R Normal,L Perforation,R Perforation,L wax,R wax,L cholesteatoma,"
        "R cholesteatoma\nl,r,x,,,x,,,,",
    ],
)
def test_findings_are_assigned_to_their_ear(text):
    assert read_label_codes(text) == {"l": "1000", "r": "0001"}
    assert {row.image: row.ear for row in read_rows(text) if row.image != "x"} == {"l": "left", "r": "right"}


def test_side_of_a_column_can_be_declared():
    mapping = "F1: left image\nF2: right image\nB1: left labels\nB2: right labels"
    assert read_label_codes("F1,F2,B1,B2\nl,r,Normal,Perforation", mapping=mapping) == {
        "l": "1000",
        "r": "0001",
    }


@pytest.mark.parametrize(
    "text, cause",
    [
        ("Left image,Right image,Diagnosis\nl,r,Perforation", "does not say which ear"),
        ("image,Left findings,Right findings\na,Normal,Perforation", "both ears and one image"),
        ("Left image,Left findings,Right findings\na,Normal,Perforation", "images of the right ear"),
    ],
)
def test_finding_without_a_certain_ear_is_an_error(text, cause):
    with pytest.raises(OtoflowError, match=cause):
        read_rows(text)


@pytest.mark.parametrize(
    "text, cause",
    [
        (f"{FLAG_HEADER}a,✗,,,\nb,,✗,,", '"✗" can mean yes or no'),
        ("image,labels,Hospital #\na,wax,101", "the patient or the site"),
        ("image,labels,Hosp ID\na,wax,101", "the patient or the site"),
        ("image,finding,sonuç\na,wax,pozitif\nb,wax,negatif", '0/1 column "sonuç"'),
    ],
)
def test_ambiguous_symbol_or_header_is_an_error(text, cause):
    with pytest.raises(OtoflowError, match=cause):
        read_label_codes(text)


def test_value_column_in_unknown_words_needs_a_mapping():
    text = "image,finding,wynik\na,wax,tak\na,perforation,nie"
    with pytest.raises(OtoflowError, match='"wynik: value"'):
        read_label_codes(text)
    assert read_label_codes(text, mapping="wynik: value\ntak: present\nnie: absent") == {"a": "?1?0"}
    assert read_label_codes("image,finding,size\na,wax,large\na,perforation,small") == {"a": "0101"}


def test_no_finding_column_marks_the_others_absent():
    assert read_label_codes("image,No Finding,Earwax,Perforation\na,1,,\nb,,1,") == {"a": "?0?0", "b": "?1?0"}
