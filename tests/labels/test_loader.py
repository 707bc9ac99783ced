"""Sources, and which file gets which labels. No image is decoded here."""

import os
import unicodedata
import zipfile

import pytest

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.sources import Source, open_sources
from otoflow.errors import OtoflowError
from otoflow.labels.loader import label_sources


def read_source(path, label_file=None, **options):
    """Return the entries and the rejection reasons of the source at `path`, each by relative path."""
    source = Source.open(str(path))
    entries, rejected = label_sources([source], label_file and str(label_file), Taxonomy.load(), **options)
    reasons = {file.path.removeprefix(source.get_file_uri("")): file.reason for file in rejected}
    return {entry.path: entry for entry in entries}, reasons


def format_labels(entries):
    return {path: "+".join(sorted(entry.present)) for path, entry in entries.items()}


def test_class_directories_at_any_depth_skip_system_files_and_report_others(write_labelled_source):
    files = ["train/Normal/p1/a.JPG", "test/Chornic/ñ 耳.tiff", "Wax + Perforation/c.heic", "loose.jpg"]
    system_files = [".DS_Store", "Normal/Thumbs.db", "__MACOSX/Normal/._a.jpg", "Normal/._b.jpg", "DICOMDIR"]
    dicom = {"AOM/IM0001": bytes(128) + b"DICM", "AOM/1.2.840.7": bytes(128) + b"DICM", "AOM/README": "hi"}
    entries, rejected = read_source(
        write_labelled_source(dict.fromkeys([*files, *system_files, "Normal/film.avi"], b"") | dicom)
    )
    assert format_labels(entries) == {
        "train/Normal/p1/a.JPG": "normal",
        "test/Chornic/ñ 耳.tiff": "chronic_otitis_media",
        "Wax + Perforation/c.heic": "earwax_plug+tympanic_perforation",
        "AOM/IM0001": "acute_otitis_media",
        "AOM/1.2.840.7": "acute_otitis_media",
    }
    assert entries["test/Chornic/ñ 耳.tiff"].supplied_split == "test"
    assert set(rejected) == {"loose.jpg", "Normal/film.avi", "AOM/README"}


@pytest.mark.parametrize(
    "path", ["Cholestatoma/a.jpg", "Cholestatoma/p1/a.jpg", "Rubbish/Cholestatoma/a.jpg"]
)
def test_a_misspelt_directory_is_an_error_until_it_is_mapped(write_labelled_source, path):
    source = write_labelled_source({path: b"", "Rubbish/b.jpg": b""})
    with pytest.raises(OtoflowError, match='unknown label "Cholestatoma"; did you mean "Cholesteatoma"'):
        read_source(source)
    write_labelled_source({"otoflow.yaml": "mapping: {Rubbish: ignore}\nnot_assessed: [wax]"})
    entries, rejected = read_source(source, mapping="Cholestatoma: cholesteatoma")
    assert format_labels(entries) == {path: "cholesteatoma"} and list(rejected) == ["Rubbish/b.jpg"]
    assert entries[path].not_assessed == {"earwax_plug"}


@pytest.mark.parametrize(
    "name",
    [
        "visit/Öl 012.jpg",
        "öl 012.JPG",
        "Öl 012",
        r".\visit\Öl 012.jpg",
        r"C:\Users\x\Pictures\Öl 012.jpg",
        "clinic/visit/Öl 012.tiff",
        unicodedata.normalize("NFD", "Öl 012.jpg"),
    ],
)
def test_a_name_finds_its_file_however_it_is_written(write_labelled_source, name):
    files = {"visit/Öl 012.jpg": b"", "visit/0034.png": b""}
    entries, rejected = read_source(
        write_labelled_source(files | {"labels.csv": f"image,labels\n{name},wax\n34,normal"})
    )
    assert (
        format_labels(entries) == {"visit/Öl 012.jpg": "earwax_plug", "visit/0034.png": "normal"}
        and not rejected
    )


@pytest.mark.parametrize(
    "existing, missing",
    [("a/1.jpg", "b/1.jpg"), ("1.jpg", "b/1.jpg"), ("1.jpg", "1.png"), ("1.jpg", "01.jpg")],
)
def test_a_missing_file_does_not_label_a_similarly_named_one(write_labelled_source, existing, missing):
    table = f"image,labels\n{existing},normal\n{missing},wax\n"
    entries, rejected = read_source(
        write_labelled_source({existing: b"", "extra.jpg": b"", "labels.csv": table})
    )
    assert format_labels(entries) == {existing: "normal"}
    assert "row 3 names it, but there is no such image" in rejected[missing]
    assert rejected["extra.jpg"] == "the label file gives it no label"


def test_a_path_in_a_sibling_directory_is_missing_and_a_foreign_prefix_matches(write_labelled_source):
    files = dict.fromkeys(["P1/left.jpg", "P1/right.jpg", "P1/far.jpg"], b"")
    table = "image,labels\nP2/left.jpg,aom\nP1/right.jpg,wax\nD:/photos/new/far.jpg,normal"
    entries, rejected = read_source(write_labelled_source(files | {"labels.csv": table}))
    assert set(entries) == {"P1/right.jpg", "P1/far.jpg"} and set(rejected) == {"P2/left.jpg", "P1/left.jpg"}


def test_files_with_similar_names_are_distinguished(write_labelled_source):
    expected = {"1.jpg": "normal", "01.jpg": "stenosis", "1.png": "otorrhea", "a/1.jpg": "osteomas"}
    table = "image,labels\n" + "".join(f"{name},{label}\n" for name, label in expected.items())
    assert (
        format_labels(
            read_source(write_labelled_source(dict.fromkeys(expected, b"") | {"labels.csv": table}))[0]
        )
        == expected
    )


@pytest.mark.parametrize(
    "files, cause",
    [
        ({"a/1.jpg": b"", "b/1.jpg": b"", "labels.csv": "image,label\n1.jpg,wax"}, 'row 2: "1.jpg" could be'),
        ({"1.jpg": b"", "labels.csv": "image,label\nx/1.jpg,wax\ny/1.jpg,aom"}, "could both be"),
        ({"1.jpg": b"", "labels.csv": "image,label,patient\n1,wax,p\n1,aom,q"}, "row 3: .* another patient"),
        ({"1.jpg": b"", "labels.csv": "", "labels.xlsx": ""}, "both hold labels"),
        ({"1.jpg": b"", "findings.csv": ""}, "give --labels .*findings.csv"),
        ({"Chronic/Perforation/a.jpg": b""}, "in two class directories"),
        ({"Chronic/Cholestatoma/a.jpg": b""}, "did you mean"),
        ({"Normal/wax suspected/a.jpg": b""}, "unknown label"),
        ({"AOM/exclude/a.jpg": b""}, "unknown label"),
        ({"notes.txt": ""}, "holds no images"),
    ],
)
def test_an_ambiguous_or_empty_source_is_refused(write_labelled_source, files, cause):
    with pytest.raises(OtoflowError, match=cause):
        read_source(write_labelled_source(files))


def test_a_roboflow_export_has_a_label_file_in_each_split(write_labelled_source):
    header = "filename, Normal, Earwax, Unlabeled\n"
    files = dict.fromkeys(["train/a.jpg", "train/b.jpg", "valid/a.jpg"], b"")
    files["train/_classes.csv"] = header + "a.jpg, 1, 0, 0\nb.jpg, 0, 0, 1\n"
    files["valid/_classes.csv"] = header + "a.jpg, 0, 1, 0\n"
    entries, rejected = read_source(write_labelled_source(files))
    assert format_labels(entries) == {"train/a.jpg": "normal", "valid/a.jpg": "earwax_plug"}
    assert list(rejected) == ["train/b.jpg"]


def test_one_rater_or_the_consensus(write_labelled_source):
    table = "image,rater,labels\na,E1,normal\na,E2,wax\na,E3,wax\nb,E2,normal\n"
    source = write_labelled_source({"a.jpg": b"", "b.jpg": b"", "ratings.csv": table})
    entries, rejected = read_source(source, source / "ratings.csv")
    assert format_labels(entries) == {"a.jpg": "earwax_plug", "b.jpg": "normal"} and not rejected
    entries, rejected = read_source(source, source / "ratings.csv", rater="e1")
    assert format_labels(entries) == {"a.jpg": "normal"} and rejected == {"b.jpg": "E1 did not rate it"}
    assert [rating.rater for rating in entries["a.jpg"].ratings] == ["E1", "E2", "E3"]
    with pytest.raises(OtoflowError, match='no rater "E4"; choose one of E1, E2, E3'):
        read_source(source, source / "ratings.csv", rater="E4")
    with pytest.raises(OtoflowError, match='no rater "E1"'):
        read_source(write_labelled_source({"Normal/a.jpg": b""}, "plain"), rater="E1")


def test_directories_with_one_name_are_distinct_sources_unless_they_declare_a_name(write_labelled_source):
    uris = [
        str(write_labelled_source({"Normal/a.jpg": b""}, name))
        for name in ("north/images", "south/images", "east")
    ]
    assert [source.name for source in open_sources(uris * 2)] == ["north/images", "south/images", "east"]
    uris = [
        str(write_labelled_source({"otoflow.yaml": "name: ours"}, name))
        for name in ("north/images", "south/images")
    ]
    assert [source.name for source in open_sources(uris)] == ["ours", "ours"]


def test_a_file_name_that_is_not_utf8_is_escaped(write_labelled_source):
    assert list(
        read_source(write_labelled_source({"Normal/a.jpg": b"", os.fsdecode(b"caf\xe9.txt"): b""}))[1]
    ) == [r"caf\xe9.txt"]


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_an_archive_is_read_in_place_and_its_bad_members_are_named(tmp_path):
    (archive_directory := tmp_path / "inbox" / "deep").mkdir(parents=True)
    invalid_names = ["../../Normal/up.jpg", f"{tmp_path}/absolute.jpg", r"..\Normal\back.jpg", "set/more.zip"]
    with zipfile.ZipFile(archive_directory / "Ears.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in [
            "set/Normal/ü.jpg",
            r"set\Wax\b.jpg",
            "__MACOSX/set/._x.jpg",
            "set/Wax/b.jpg",
            *invalid_names,
        ]:
            archive.writestr(name, name)
        archive.writestr("set/Normal/big.jpg", bytes(10**6))
        archive.writestr("set/Normal/bz.jpg", b"x", zipfile.ZIP_BZIP2)
        archive.writestr("set/otoflow.yaml", "synthetic: true")
    before = set(tmp_path.rglob("*"))
    entries, rejected = read_source(archive_directory / "Ears.ZIP")
    assert set(rejected) == {name.replace("\\", "/") for name in invalid_names} | {"set/Wax/b.jpg"}
    source = entries["set/Normal/ü.jpg"].source
    assert (source.name, source.declaration.synthetic) == ("Ears", True)
    assert source.files.read("set/Wax/b.jpg") == rb"set\Wax\b.jpg"
    assert len(source.files.read("set/Normal/big.jpg", 10)) == 10
    with pytest.raises(OSError, match="not compressed with Deflate"):
        source.files.read("set/Normal/bz.jpg")
    assert set(tmp_path.rglob("*")) == before


def test_archives_in_a_directory_are_read_as_subdirectories(write_labelled_source):
    source = write_labelled_source({"broken.zip": b"PK"})
    with zipfile.ZipFile(source / "Normal.zip", "w") as archive:
        archive.writestr("a.jpg", b"")
    entries, rejected = read_source(source)
    assert format_labels(entries) == {"Normal.zip/a.jpg": "normal"} and "not a zip" in rejected["broken.zip"]
    for name, cause in (
        ("broken.zip", "not a zip"),
        ("absent.zip", "No such file"),
        ("absent", "no such folder"),
    ):
        with pytest.raises(OtoflowError, match=cause):
            read_source(source / name)


@pytest.mark.parametrize("directory", ["01_EARWAX", "2. Earwax", "3-wax", "(4) Earwax", "class_5_earwax"])
def test_ordinal_prefix_of_a_class_directory_is_ignored(write_labelled_source, directory):
    assert format_labels(read_source(write_labelled_source({f"{directory}/01_ann/a.jpg": b""}))[0]) == {
        f"{directory}/01_ann/a.jpg": "earwax_plug"
    }


@pytest.mark.parametrize("directory", ["01_no_wax", "-1_wax", "Perforation ✗", "Normal/Perforation ✗"])
def test_negated_class_directory_is_an_error(write_labelled_source, directory):
    with pytest.raises(OtoflowError, match="unknown label"):
        read_source(write_labelled_source({f"{directory}/a.jpg": b""}))


@pytest.mark.parametrize(
    "header, mapping", [("Hospital", ""), ("Site ID", ""), ("Hospital ID", "Hospital ID: site")]
)
def test_site_column_with_patient_numbers_is_an_error_that_quotes_none(
    write_labelled_source, header, mapping
):
    text = f"image,labels,{header}\na,wax,943 476 5919\nb,wax,943 476 5920"
    with pytest.raises(OtoflowError, match=f'"{header}" appears to hold patient ids') as error:
        read_source(write_labelled_source({"a.jpg": b"", "b.jpg": b"", "labels.csv": text}), mapping=mapping)
    assert "5919" not in str(error.value)


def test_file_names_take_priority_over_an_image_id_unless_both_name_files(write_labelled_source):
    source = write_labelled_source(
        {"1.png": b"", "2.png": b"", "labels.csv": "image_id,Foto,labels\n9,1.png,wax"}
    )
    assert format_labels(read_source(source)[0]) == {"1.png": "earwax_plug"}
    write_labelled_source({"labels.csv": "image_id,Foto,labels\n2,1.png,wax"})
    with pytest.raises(OtoflowError, match='"image_id" and "Foto" could each name the images'):
        read_source(source)
    assert format_labels(read_source(source, mapping="Foto: image")[0]) == {"1.png": "earwax_plug"}


@pytest.mark.parametrize("directory", ["1.2 Earwax", "#2 Earwax", "C2_Earwax"])
def test_other_ordinals_before_a_class_are_skipped(write_labelled_source, directory):
    assert list(
        format_labels(read_source(write_labelled_source({f"{directory}/a.png": b""}))[0]).values()
    ) == ["earwax_plug"]
