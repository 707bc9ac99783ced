"""Overlaying a source's labels with a corrections file, and writing such files."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import load_workbook

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.sources import open_sources
from otoflow.errors import OtoflowError
from otoflow.labels.corrections import overlay_labels
from otoflow.labels.export import build_label_table, format_csv, write_label_table
from otoflow.labels.loader import Entry, label_sources

TAXONOMY = Taxonomy.load()
LABEL_IDS = frozenset(TAXONOMY.ids)
OWN_LABELS = "image,labels,patient,ear\na.jpg,Normal,p1,left\nb.jpg,Earwax,p2,right\nc.jpg,,p3,left\n"


@pytest.fixture
def read_corrected(write_labelled_source):
    def read_entries(corrections, **options):
        files = {"a.jpg": 1, "b.jpg": 2, "c.jpg": 3, "labels.csv": OWN_LABELS, "fixes.csv": corrections}
        directory = write_labelled_source(files)
        options = {"label_file": None, "corrections_file": str(directory / "fixes.csv")} | options
        entries, rejected = label_sources(open_sources([str(directory)]), taxonomy=TAXONOMY, **options)
        return {entry.path: entry for entry in entries}, rejected

    return read_entries


def test_a_correction_changes_only_its_files_and_keeps_their_patients_and_ears(read_corrected):
    entries, rejected = read_corrected("image,labels\na.jpg,AOM\nc.jpg,Stenosis\ngone.jpg,AOM\n")
    assert {path: (entry.present, entry.patient, entry.ear) for path, entry in entries.items()} == {
        "a.jpg": ({"acute_otitis_media"}, "p1", "left"),
        "b.jpg": ({"earwax_plug"}, "p2", "right"),
        "c.jpg": ({"stenosis"}, "p3", "left"),
    }
    assert [file.path for file in rejected] == ["gone.jpg"]


def test_a_label_that_the_correction_does_not_assess_stays_unless_it_is_contradicted(read_corrected):
    notes = []
    entries, _ = read_corrected("image,cholesteatoma\na.jpg,1\nb.jpg,1\nc.jpg,1\n", note=notes.append)
    assert "not assessed" in notes[-1] and "a.jpg" in notes[-1]
    assert (entries["a.jpg"].present, entries["a.jpg"].not_assessed) == ({"cholesteatoma"}, {"normal"})
    assert (entries["b.jpg"].present, entries["b.jpg"].not_assessed) == (
        {"cholesteatoma", "earwax_plug"},
        set(),
    )
    assert entries["c.jpg"].not_assessed == LABEL_IDS - {"cholesteatoma"}


def test_repeating_a_finding_keeps_normal_beside_it():
    entry = Entry(None, "a.jpg", frozenset({"normal", "earwax_plug"}), frozenset())
    correction = Entry(None, "a.jpg", frozenset({"earwax_plug"}), LABEL_IDS - {"earwax_plug"})
    assert overlay_labels(entry, correction, TAXONOMY).present == entry.present


def test_a_label_file_still_replaces_the_sources_labels(read_corrected, tmp_path):
    label_file = str(tmp_path / "clinic/fixes.csv")
    entries, _ = read_corrected("image,labels\na.jpg,AOM\n", label_file=label_file, corrections_file=None)
    assert list(entries) == ["a.jpg"]


@pytest.mark.parametrize(
    ("corrections", "message"),
    [
        ("image,labels,patient\na.jpg,AOM,p2\n", "another patient id"),
        ("image,labels,ear\na.jpg,AOM,right\n", "another ear"),
        ("image,labels\nother.jpg,AOM\n", "none of the sources' images"),
    ],
)
def test_corrections_for_other_images_are_refused(read_corrected, corrections, message):
    with pytest.raises(OtoflowError, match=message):
        read_corrected(corrections)


@st.composite
def generate_entry(draw):
    present = draw(st.frozensets(st.sampled_from(TAXONOMY.ids), max_size=3))
    return Entry(None, "a.jpg", present, draw(st.frozensets(st.sampled_from(TAXONOMY.ids))) - present)


@settings(max_examples=40)
@given(generate_entry(), generate_entry())
def test_a_correction_decides_every_label_that_it_assesses_and_is_idempotent(entry, correction):
    result = overlay_labels(entry, correction, TAXONOMY)
    assessed = LABEL_IDS - correction.not_assessed
    assert result.present & assessed == correction.present
    assert result.not_assessed.isdisjoint(assessed | result.present)
    assert result.present - assessed <= entry.present
    assert overlay_labels(result, correction, TAXONOMY) == result


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_exported_text_is_no_formula_and_is_read_back_unchanged(write_labelled_source, tmp_path, suffix):
    rows = {"=cmd.jpg": "=1+1", "-b.jpg": "@a", "c.jpg": "1-12", "sub/c.jpg": "1234567890123456789"}
    own_labels = "image,labels,patient\n" + "".join(f"{path},AOM;Stenosis?,{rows[path]}\n" for path in rows)
    directory = write_labelled_source(dict.fromkeys(rows, 1) | {"labels.csv": own_labels})
    sources = open_sources([str(directory)])
    entries, _ = label_sources(sources, None, TAXONOMY)
    table = build_label_table(entries, TAXONOMY, {"note": ["+SUM(A1)"] * 4}, use_full_paths=False)
    path = tmp_path / f"exported{suffix}"
    write_label_table(table, path)

    assert len(entries) == 4 and label_sources(sources, str(path), TAXONOMY)[0] == entries
    if suffix == ".xlsx":
        assert {cell.data_type for row in load_workbook(path).active for cell in row} == {"s"}
    else:
        text_cells = [cell for row in csv.reader(io.StringIO(format_csv(table))) for cell in row[:3]]
        assert not [cell for cell in text_cells if cell[0] in "=+-@1"]
    with pytest.raises(OtoflowError, match="exists"):
        write_label_table(table, path)
