import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otoflow.data.patient_ids import list_spellings, normalize_patient_id

ID_TEXT = st.text("0123456789 -.,aZ'\u200b\u0663", max_size=14)


@pytest.mark.parametrize(
    "spellings",
    [
        ("1001", "1001.0", "1001.00", "1001,0", "1,001", "1 001", "001001", " 1001\n", "'01001", '="1001"'),
        ("23", "\u0662\u0663"),
        ("9434765919", "943 476 5919", "943-476-5919", "943\u00a0476\u00a05919", "943\u2011476\u20115919"),
        ("123456785", "12.345.678-5", "12345678-5", "123-45-6785"),
        ("ab12c", "AB 12 C", "\ufeffAb12c", "\uff21B\uff112C"),
    ],
)
def test_spellings_of_one_id_normalise_to_the_first(spellings):
    assert {normalize_patient_id(spelling) for spelling in spellings} == {spellings[0]}


def test_different_ids_stay_different():
    ids = [
        "112",
        "1-12",
        "11-2",
        "1 12",
        "11 2",
        "p 1 12",
        "p 11 2",
        "1.12",
        "11.2",
        "-112",
        "112a",
        "1120",
        "0",
        "p-1",
        "p-01",
        "1.2.34",
        "1.23.4",
    ]
    assert len({normalize_patient_id(text) for text in ids} - {None}) == len(ids)


@pytest.mark.parametrize(
    "text", ["", " ", "-", "??", "tbd", "T.B.D.", "N/A", "#N/A", "#REF!", "Not known", "xxx"]
)
def test_a_placeholder_normalises_to_none(text):
    assert normalize_patient_id(text) is None


@given(ID_TEXT)
def test_every_listed_spelling_normalises_to_the_same_id(text):
    patient_id = normalize_patient_id(text)
    spellings = list_spellings(text)
    assert text.strip() in map(str.strip, spellings)
    assert {normalize_patient_id(spelling) for spelling in spellings} == {patient_id}


def test_the_original_spelling_survives_pickling():
    assert pickle.loads(pickle.dumps(normalize_patient_id("943 476 5919"))).spelling == "943 476 5919"
