import io
import json
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image, ImageOps

from otoflow.config.taxonomy import Finding, Taxonomy
from otoflow.data.dataset import DataSet, build_target_matrix, get_image_key
from otoflow.data.synthetic import render_ear_image
from otoflow.errors import OtoflowError
from otoflow.grouping import descriptors
from otoflow.grouping.split_assignment import SplitAssignment
from otoflow.grouping.split_registry import SplitRegistry
from otoflow.ingestion import image_import
from otoflow.ingestion.ingest import CROSS_SPLIT_REASON, ingest_sources
from otoflow.serialization import compute_sha256
from otoflow.storage.store import open_store


def index_samples_by_name(result):
    return {
        Path(path).name: sample for sample in result.dataset.samples for path in result.paths[sample.image]
    }


def transform_jpeg(data, transform):
    buffer = io.BytesIO()
    transform(Image.open(io.BytesIO(data))).save(buffer, "JPEG", quality=70)
    return buffer.getvalue()


def test_the_command_rejects_an_unreadable_image_and_continues(cli, write_labelled_source, create_noise_jpeg):
    source = write_labelled_source(
        {"Normal/a.jpg": 1, "Normal/copy.jpg": 1, "Wax/b.jpg": 2, "Wax/cut.jpg": create_noise_jpeg(3)[:-300]}
    )
    process = cli("ingest", source, "--json")
    summary = json.loads(process.stdout)
    assert (summary["images"], summary["groups"], summary["copies"]) == (2, 2, 1)
    assert summary["label_counts"] == {"normal": 1, "earwax_plug": 1}
    ((path, reason),) = (rejection.values() for rejection in summary["rejected"])
    assert path == str(source / "Wax/cut.jpg") and "damaged" in reason
    assert "cut.jpg" in Path(summary["audit"]).read_text()
    assert "class directories" in process.stderr


@pytest.mark.parametrize(
    "files, cause",
    [
        ({"Normal/a.jpg": 1, "Cholestatoma/b.jpg": 2}, "did you mean"),
        ({"Normal/.DS_Store": b""}, "holds no images"),
        ({"Normal/a.jpg": b"junk"}, "no usable image; .*a.jpg: not an image"),
        ({"a.jpg": 1, "labels.csv": "image,labels\nb.jpg,wax"}, "no usable image; .*b.jpg: .* no such image"),
    ],
)
def test_a_source_that_cannot_be_used_stops_with_the_cause_and_stores_nothing(
    ingest_into_store, write_labelled_source, store, files, cause
):
    with pytest.raises(OtoflowError, match=cause):
        ingest_into_store(write_labelled_source(files))
    assert not store.keys("datasets") and not store.keys("images")


def test_directories_an_archive_and_each_label_file_layout_give_the_same_data_set(
    ingest_into_store, write_labelled_source, tmp_path
):
    source = write_labelled_source({"Normal/a.jpg": 1, "Wax/b.jpg": 2, "Wax/c.jpg": 3})
    with zipfile.ZipFile(tmp_path / "clinic.zip", "w") as archive:
        for path in source.rglob("*.jpg"):
            archive.write(path, path.relative_to(tmp_path))
    versions = {ingest_into_store(source).dataset.id, ingest_into_store(tmp_path / "clinic.zip").dataset.id}
    for table in (
        "image,labels\na.jpg,normal\nb.jpg,wax\nc.jpg,wax",
        "\ufeffOur ears\r\n\r\nFILE;Earwax;Normal\r\nc;1;0\r\nWax\\b.JPG;1;0\r\na;0;1",
        "image,rater,normal,wax,stenosis\na.jpg,E1,1,0,0\nb.jpg,E1,0,1,0\nc.jpg,E1,0,1,0",
    ):
        (tmp_path / "table.csv").write_text(table)
        versions.add(ingest_into_store(source, label_file=str(tmp_path / "table.csv")).dataset.id)
    assert len(versions) == 1


def test_unassessed_and_conflicting_labels_are_never_absent(ingest_into_store, write_labelled_source):
    table = "image,normal,wax\na,1,\nb,0,1\nb,0,0\n"
    declaration = "mapping: {empty cells: not assessed}"
    sheet = write_labelled_source(
        {"a.jpg": 1, "b.jpg": 2, "labels.csv": table, "otoflow.yaml": declaration}, "sheet"
    )
    result = ingest_into_store(
        sheet, write_labelled_source({"Stenosis/c.jpg": 3, "Normal/d.jpg": 4, "Wax/e.jpg": 4})
    )
    actual = build_target_matrix(
        [index_samples_by_name(result)[f"{x}.jpg"] for x in "abcd"], ["normal", "earwax_plug", "stenosis"]
    )
    nan = np.nan
    np.testing.assert_array_equal(actual, [[1, nan, nan], [0, nan, nan], [0, 0, 1], [nan, nan, 0]])
    assert sorted(len(paths) for paths in result.to_summary()["conflicts"]) == [1, 2]


def test_a_single_image_without_findings_is_a_data_set(ingest_into_store, write_labelled_source):
    summary = ingest_into_store(
        write_labelled_source({"a.jpg": 1, "labels.csv": "image,labels\na,none"})
    ).to_summary()
    assert (summary["splits"], summary["label_counts"]) == ({"train": 1}, {})


def test_a_taxonomy_of_hundreds_of_labels(ingest_into_store, write_labelled_source):
    taxonomy = Taxonomy(labels=[Finding(id=f"sign_{n}") for n in range(600)])
    table = ",".join(["image", *taxonomy.ids]) + "".join(
        f"\n{n}," + ",".join("01"[n::-1][0] * 600) for n in (0, 1)
    )
    result = ingest_into_store(
        write_labelled_source({"0.jpg": 1, "1.jpg": 2, "labels.csv": table}), taxonomy=taxonomy
    )
    assert result.dataset.count_labels() == dict.fromkeys(taxonomy.ids, 1)


def test_patient_ids_group_images_and_reach_the_store_only_as_keyed_pseudonyms(
    ingest_into_store, write_labelled_source, store, tmp_path
):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.PatientID = pydicom.uid.VLEndoscopicImageStorage, "MRN-55012"
    dataset.set_pixel_data(np.random.default_rng(0).integers(0, 255, (2, 32, 32, 3), np.uint8), "RGB", 8)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    table = "image,labels,patient,site\nIM1,wax,,North\nb,wax, mrn-55012,north\nc,wax,MRN-7,South\n"
    source = write_labelled_source({"IM1": file.getvalue(), "b.jpg": 1, "c.jpg": 2, "labels.csv": table})
    ingest_into_store(source)
    result = ingest_into_store(source)
    samples = index_samples_by_name(result)
    assert samples["IM1"].group == samples["b.jpg"].group != samples["c.jpg"].group
    assert [samples[name].source for name in ("IM1", "b.jpg", "c.jpg")] == ["North", "North", "South"]
    assert "Frames were selected from clips" in result.notes[-1]
    assert not any(b"mrn-55012" in store.read(key).lower() for key in store.keys())  # noqa: SIM118
    other_store_result = ingest_sources(open_store(tmp_path / "other"), [str(source)], Taxonomy.load())
    assert index_samples_by_name(other_store_result)["c.jpg"].patients != samples["c.jpg"].patients


def test_rotated_and_mirrored_copies_share_a_group_despite_different_patient_ids(
    ingest_into_store, write_labelled_source
):
    ears = {f"{n}.jpg": render_ear_image(["normal"], ear=n) for n in range(3)}
    copies = {
        "mirrored.jpg": transform_jpeg(ears["0.jpg"], ImageOps.mirror),
        "turned.jpg": transform_jpeg(ears["1.jpg"], lambda image: image.rotate(125, expand=True)),
        "again.jpg": ears["2.jpg"],
    }
    table = "image,labels,patient\n" + "".join(f"{name},normal,p{name}\n" for name in ears | copies)
    result = ingest_into_store(write_labelled_source(ears | copies | {"labels.csv": table}))
    groups = [[index_samples_by_name(result)[name].group for name in names] for names in (ears, copies)]
    assert groups[0] == groups[1] and len(set(groups[0])) == 3
    assert len(result.audit.cross_patient_copies) == 3


def test_old_images_keep_their_split_and_are_not_decoded_again(
    ingest_into_store, write_labelled_source, monkeypatch
):
    first = index_samples_by_name(
        ingest_into_store(write_labelled_source({f"Normal/{n}.jpg": n for n in range(12)}))
    )
    source = write_labelled_source({"Wax/new.jpg": 99})
    (source / "Normal/0.jpg").unlink()
    calls = []
    for module, name in ((image_import, "extract_copies"), (descriptors, "decode_image")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real: calls.append(real) or real(*args))
    second = index_samples_by_name(ingest_into_store(source))
    assert len(calls) == 2
    returned = index_samples_by_name(ingest_into_store(write_labelled_source({"renamed/Wax/0.jpg": 0})))
    assert all((second | returned)[name].split == sample.split for name, sample in first.items())


def test_a_new_image_that_would_join_two_splits_is_rejected(
    ingest_into_store, write_labelled_source, store, create_noise_jpeg
):
    table = "image,labels,patient\na,wax,p\nb,wax,q\n"
    samples = index_samples_by_name(
        ingest_into_store(write_labelled_source({"a.jpg": 1, "b.jpg": 2, "labels.csv": table}))
    )
    SplitRegistry(
        places={
            item.image: SplitAssignment(group=item.group, split=split, patients=item.patients)
            for item, split in zip(samples.values(), ["train", "test"], strict=True)
        }
    ).save(store)
    result = ingest_into_store(
        write_labelled_source(
            {"c.jpg": transform_jpeg(create_noise_jpeg(2), ImageOps.flip), "labels.csv": table + "c,wax,p"}
        )
    )
    assert [(Path(item.path).name, item.reason) for item in result.rejected] == [
        ("c.jpg", CROSS_SPLIT_REASON)
    ]
    assert {item.split for item in result.dataset.samples} == {"train", "test"}


KILL_SCRIPT = """
import os, signal, sys
from otoflow.ingestion.ingest import ingest_sources
from otoflow.storage.store import open_store
from otoflow.config.taxonomy import Taxonomy
rename = os.replace
def replace(temporary_path, path):
    if sys.argv[2] in str(path):
        os.kill(os.getpid(), signal.SIGKILL)
    rename(temporary_path, path)
os.replace = replace
ingest_sources(open_store(), [sys.argv[1]], Taxonomy.load())
"""


def test_an_ingestion_killed_at_any_stage_leaves_no_version_and_the_next_one_is_complete(
    ingest_into_store, write_labelled_source, store
):
    source = write_labelled_source({f"Normal/{n}.jpg": n for n in range(4)})
    for stage in ("/images/", "/appearance/", "/datasets/"):
        assert (
            subprocess.run([sys.executable, "-c", KILL_SCRIPT, source, stage]).returncode == -signal.SIGKILL
        )
        assert not store.keys("datasets")
    result = ingest_into_store(source)
    assert len(result.dataset.samples) == 4 and DataSet.load(store, result.dataset.id) == result.dataset
    assert all(
        compute_sha256(store.read(get_image_key(sample.image))) == sample.image
        for sample in result.dataset.samples
    )


def test_a_bucket_as_source_and_store_with_an_overwritten_object(bucket, create_noise_jpeg):
    source, store = open_store(f"{bucket}/clinic"), open_store(f"{bucket}/store")
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("Wax/ü.jpg", create_noise_jpeg(2))
    source.write("Normal/a b.jpg", create_noise_jpeg(1))
    source.write("more.zip", file.getvalue())
    first = ingest_sources(store, [source.uri], Taxonomy.load())
    assert first.dataset.count_labels() == {"normal": 1, "earwax_plug": 1}
    assert DataSet.load(store, first.dataset.id) == first.dataset and store.exists(first.audit_key)

    source.write("Normal/a b.jpg", create_noise_jpeg(3))
    open_store(bucket).write("table.csv", "image,labels\na b,stenosis\nü,wax".encode())
    second = ingest_sources(store, [source.uri], Taxonomy.load(), f"{bucket}/table.csv")
    assert index_samples_by_name(second)["a b.jpg"].image != index_samples_by_name(first)["a b.jpg"].image
    assert index_samples_by_name(second)["ü.jpg"] == index_samples_by_name(first)["ü.jpg"]
    assert second.dataset.count_labels() == {"earwax_plug": 1, "stenosis": 1}
    with pytest.raises(OtoflowError, match="holds no images"):
        ingest_sources(store, [f"{bucket}/nothing"], Taxonomy.load())


def test_a_data_set_of_a_newer_format_is_refused_by_name():
    with pytest.raises(OtoflowError, match=r"otoflow\.dataset format version 99"):
        DataSet.from_json(b'{"format": "otoflow.dataset", "format_version": 99}', "x")


REPORTED_TABLE = "file,Wax,Perforation,MRN,notes\na.jpg,✓,x,RX1001,sore\nb.jpg,0,-1,RX1002,"


def test_dry_run_prints_each_column_and_symbol_and_stores_nothing(cli, write_labelled_source, home):
    output = cli(
        "ingest", write_labelled_source({"a.jpg": 1, "b.jpg": 2, "labels.csv": REPORTED_TABLE}), "--dry-run"
    ).stdout
    lines = {" ".join(line.split()) for line in output.splitlines()}
    assert lines >= {
        'column "file" image',
        'column "Wax" 0/1 for earwax_plug',
        'column "MRN" patient id, stored only as a pseudonym',
        'column "notes" not used',
        'symbol "✓" present (1)',
        'symbol "x" absent (1)',
        'symbol "-1" not assessed (1)',
        "earwax_plug 1",
    }
    assert "RX100" not in output
    assert not home.exists()


def test_labels_are_reported_before_anything_is_stored(ingest_into_store, write_labelled_source, store):
    reported = []
    source = write_labelled_source({"01_Wax/a.jpg": 1})
    ingest_into_store(source, report=lambda report: reported.append((report.names, store.keys())))
    assert reported == [([('"Wax"', "earwax_plug")], [])]
