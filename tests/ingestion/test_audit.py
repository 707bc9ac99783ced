import csv
import io
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from sklearn.metrics import roc_auc_score

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.synthetic import render_ear_image
from otoflow.ingestion.audit_export import export_suspects
from otoflow.ingestion.audit_probes import compute_auroc, compute_out_of_fold_scores
from otoflow.ingestion.ingest import ingest_sources
from otoflow.storage.store import open_store

HTML_FILE_NAME = "<img src=x onerror=alert(1)>.txt"


def generate_ear(findings, seed):
    return Image.open(io.BytesIO(render_ear_image(findings, ear=seed)))


@pytest.fixture(scope="module")
def faulty_ingestion(tmp_path_factory):
    """The ingestion of generated ears with one fault of each kind. Images of a tube have a lighter border."""
    source, rows = tmp_path_factory.mktemp("planted") / "clinic", []
    source.mkdir()

    def add_image(name, image, labels, split="train", patient=None):
        image.save(source / f"{name}.jpg", quality=90)
        rows.append([name, labels, split, patient or name])

    surround = Image.fromarray(np.hypot(*np.mgrid[-1:1:256j, -1:1:256j]) > 1)
    for number in range(40):
        findings = ["ventilation_tube"] if number % 2 else ["acute_otitis_media"]
        image = generate_ear(findings, number)
        if number % 2:
            image.paste((70, 70, 70), mask=surround)
        add_image(f"ear{number}", image, findings[0] + ";stenosis" * (number % 8 < 4))
    add_image("wrong", generate_ear(["acute_otitis_media"], 50), "ventilation_tube")
    add_image("exact", generate_ear(["acute_otitis_media"], 4), "acute_otitis_media", "test", "ear4")
    add_image(
        "disputed", generate_ear(["acute_otitis_media"], 6), "acute_otitis_media;foreign_body", patient="ear6"
    )
    add_image(
        "mirrored",
        ImageOps.mirror(generate_ear(["acute_otitis_media"], 12)),
        "acute_otitis_media",
        "test",
        "ear12",
    )
    add_image("sibling", generate_ear(["acute_otitis_media"], 51), "acute_otitis_media", "valid", "ear14")
    add_image("dark", ImageEnhance.Brightness(generate_ear([], 52)).enhance(0.15), "unlabelable")
    add_image("blurred", generate_ear([], 53).filter(ImageFilter.GaussianBlur(6)), "unlabelable")
    add_image("blank", Image.new("RGB", (256, 256), "white"), "unlabelable")
    tiles = np.random.default_rng(0).integers(0, 2, (16, 16, 1)) * np.array([0, 200, 255])
    add_image("chart", Image.fromarray(tiles.astype(np.uint8).repeat(16, 0).repeat(16, 1)), "unlabelable")
    (source / HTML_FILE_NAME).touch()
    with (source / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["image", "labels", "split", "patient"], *rows])
    return ingest_sources(open_store(source.parent / "store"), [str(source)], Taxonomy.load())


def get_stems(paths):
    return [Path(path).stem for path in paths]


def test_copies_that_cross_the_supplied_split_are_found_by_kind(faulty_ingestion):
    leaks = faulty_ingestion.to_summary()["findings"]["across_supplied_split"]
    assert {leak["kind"]: get_stems([leak["path"], leak["twin"]]) for leak in leaks} == {
        "exact": ["exact", "ear4"],
        "near": ["mirrored", "ear12"],
        "ear": ["sibling", "ear14"],
    }


def test_conflicts_and_a_wrong_label_are_found(faulty_ingestion):
    summary = faulty_ingestion.to_summary()
    assert [get_stems(paths) for paths in summary["conflicts"]] == [["disputed", "ear6"]]
    suspect = summary["findings"]["likely_label_errors"][0]
    assert (*get_stems([suspect["path"]]), suspect["doubted"], suspect["suggested"]) == (
        "wrong",
        "ventilation_tube",
        "acute_otitis_media",
    )


def test_a_suspect_is_exported_with_its_copies_and_is_not_raised_once_checked(faulty_ingestion, tmp_path):
    original_source = Path(
        faulty_ingestion.audit.get_location(faulty_ingestion.audit.suspects[0].image)
    ).parent
    root = shutil.copytree(original_source.parent, tmp_path / "copy")
    source, store = root / "clinic", open_store(root / "store")
    shutil.copy(source / "wrong.jpg", source / "wrong-exact.jpg")
    ImageOps.mirror(Image.open(source / "wrong.jpg")).save(source / "wrong-near.jpg")
    with (source / "labels.csv").open("a") as file:
        file.writelines(f"wrong-{kind},ventilation_tube,train,wrong\n" for kind in ("exact", "near"))
    first = ingest_sources(store, [str(source)], Taxonomy.load())
    export_suspects(first.audit, tmp_path / "first.csv")
    header, *rows = csv.reader((tmp_path / "first.csv").read_text("utf-8-sig").splitlines())
    wrong_rows = [row for row in rows if row[0].startswith("wrong")]
    assert sorted(row[0] for row in wrong_rows) == ["wrong-exact.jpg", "wrong-near.jpg", "wrong.jpg"]

    wrong_rows[0][header.index("audit_checked")] = "yes"
    with (tmp_path / "checked.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    second = ingest_sources(
        store, [str(source)], Taxonomy.load(), corrections_file=str(tmp_path / "checked.csv")
    )
    assert second.dataset.id == first.dataset.id
    assert second.audit.suspects == [
        suspect
        for suspect in first.audit.suspects
        if "wrong" not in Path(first.audit.get_location(suspect.image)).stem
    ]
    export_suspects(second.audit, tmp_path / "second.csv")
    assert (tmp_path / "second.csv").read_text("utf-8-sig").count(",yes,") == 1


def test_only_images_with_quality_defects_are_flagged(faulty_ingestion):
    audit = faulty_ingestion.audit
    flagged = {
        defect: get_stems(map(audit.get_location, images)) for defect, images in audit.quality_defects.items()
    }
    assert flagged == {
        "dark": ["dark"],
        "blank": ["blank"],
        "blurred": ["blurred"],
        "not_otoscopic": ["chart"],
    }


def test_a_label_predicted_by_the_border_is_a_shortcut_and_an_arbitrary_one_is_not(faulty_ingestion):
    shortcuts = faulty_ingestion.audit.shortcuts
    assert shortcuts["ventilation_tube"]["border"] > 0.85 and shortcuts["acute_otitis_media"]["colour"] > 0.85
    assert max(shortcuts["stenosis"].values()) < 0.75


def test_the_page_has_thumbnails_and_counts_and_escapes_file_names(faulty_ingestion):
    page = Path(faulty_ingestion.audit_uri).read_text()
    assert page.count('src="data:image/jpeg') > 10 and "clinic/mirrored.jpg" in page
    assert "Stenosis and Acute otitis media</td><td>10<" in page
    assert "unlabelable" in faulty_ingestion.audit.rare_labels
    assert HTML_FILE_NAME not in page and "&lt;img src=x" in page


@given(st.lists(st.tuples(st.sampled_from([0, 1, np.nan]), st.integers(0, 5))))
def test_auroc_agrees_with_scikit_learn(cells):
    targets, scores = np.array([(0, 2), (1, 3), *cells]).T
    is_assessed = ~np.isnan(targets)
    assert compute_auroc(targets, scores) == pytest.approx(
        roc_auc_score(targets[is_assessed], scores[is_assessed])
    )


def test_a_probe_learns_from_the_source_but_never_from_an_images_own_group():
    rng = np.random.default_rng(0)
    targets = rng.integers(0, 2, (100, 1)).repeat(4, 0).astype(np.float32)
    groups, fingerprints = [str(row // 4) for row in range(400)], rng.normal(size=(100, 200)).repeat(4, 0)
    assert compute_auroc(targets, compute_out_of_fold_scores(fingerprints, targets, groups)) < 0.65
    assert compute_auroc(targets, compute_out_of_fold_scores(targets == [0, 1], targets, groups)) == 1


def test_audit_and_grouping_of_the_real_images(assets, store, tmp_path):
    data_directory = (assets / "data").resolve()
    sources = [str(data_directory / "chile"), str(data_directory / "turkey")]
    result = ingest_sources(store, sources, Taxonomy.load())
    assert len(result.audit.get_leaks("exact")) == 56 and len(result.audit.conflicts) == 9
    assert result.audit.shortcuts["acute_otitis_media"]["source"] > 0.65  # Only one hospital has any.

    groups_by_path = {
        path: sample.group for sample in result.dataset.samples for path in result.paths[sample.image]
    }
    with (data_directory / "benchmark.csv").open() as file:
        rows = list(csv.DictReader(file))
    for site in ("chile", "turkey"):
        pairs = [
            (row["group"], groups_by_path[str(data_directory / row["path"])])
            for row in rows
            if row["site"] == site
        ]
        reference_groups, inferred_groups = zip(*pairs, strict=True)
        recalled_count = sum(size * (size - 1) for size in Counter(pairs).values())
        expected_count = sum(size * (size - 1) for size in Counter(reference_groups).values())
        assert recalled_count >= 0.9 * expected_count
        assert max(Counter(inferred_groups).values()) <= 0.1 * len(inferred_groups)

    (tmp_path / "later/Normal").mkdir(parents=True)
    originals = {
        str(tmp_path / f"later/Normal/{n}.jpg"): data_directory / row["path"]
        for n, row in enumerate(rows[::90])
    }
    for number, (copy, original) in enumerate(originals.items()):
        image = Image.open(original).rotate([0, 90, 20, 180, 135][number % 5], expand=number % 3 > 0)
        (image if number % 2 else ImageOps.mirror(image)).save(copy, quality=70)
    second_result = ingest_sources(store, [*sources, str(tmp_path / "later")], Taxonomy.load())
    groups_by_path = {
        path: sample.group
        for sample in second_result.dataset.samples
        for path in second_result.paths[sample.image]
    }
    assert all(groups_by_path[copy] == groups_by_path[str(original)] for copy, original in originals.items())
