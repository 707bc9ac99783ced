import csv
import shutil
import time

import pytest
from PIL import Image

from otoflow.config.recipe import Encoder
from otoflow.data.provenance import compute_pseudonym
from otoflow.data.site_manifest import SiteManifest
from otoflow.errors import OtoflowError
from otoflow.features import extraction
from otoflow.federation.client.ingestion import compute_split, ingest_site, merge_held_ids
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.storage.store import open_store


@pytest.fixture
def rows(sites):
    with (sites["north"] / "labels.csv").open() as file:
        return list(csv.DictReader(file))[:20]


@pytest.fixture
def enrol_rows(sites, policy, recipe, tmp_path):
    """`enrol_rows(rows)` replaces the label file of one site with `rows`, and enrols the site."""
    source = shutil.copytree(sites["north"], tmp_path / "source")
    base_policy = policy(source=source)

    def write_and_enrol(rows, **settings):
        with (source / "labels.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        summary = ingest_site(base_policy.replace(**settings), recipe)
        return SiteManifest.read(open_store(base_policy.store)), summary

    write_and_enrol.policy = base_policy
    return write_and_enrol


def test_a_new_patient_changes_no_other_unit_even_with_a_shared_image(enrol_rows, rows, tmp_path):
    before, _ = enrol_rows(rows)
    shutil.copy(tmp_path / "source" / rows[0]["image"], tmp_path / "source/images/copy.jpg")
    after, _ = enrol_rows([{"image": "images/copy.jpg", "labels": "otorrhea", "patient": "new"}, *rows])
    (new_unit,) = after.pictures.keys() - before.pictures.keys()
    assert after.pictures[new_unit][0].present == ("otorrhea",)
    assert {unit: after.pictures[unit] for unit in before.pictures} == before.pictures
    assert after.splits.items() >= before.splits.items()
    assert b"patient-0" not in after.to_json()


def test_a_site_without_patient_ids_is_refused_unless_it_chooses_groups(enrol_rows, rows):
    anonymous = [{"image": row["image"], "labels": row["labels"]} for row in rows]
    with pytest.raises(OtoflowError, match=r"no patient ids.*privacy_unit: group"):
        enrol_rows(anonymous)
    first, _ = enrol_rows(anonymous[:10], privacy_unit="group")
    later, summary = enrol_rows(anonymous, privacy_unit="group")
    assert later.unit == "group" and summary.image_count == 20
    assert later.groups.items() > first.groups.items()


def test_an_image_without_a_patient_id_is_rejected(enrol_rows, rows):
    _, summary = enrol_rows([rows[0] | {"patient": ""}, *rows[1:]])
    assert summary.image_count == 19
    assert any(
        rejection.path.endswith(rows[0]["image"]) and "no patient id" in rejection.reason
        for rejection in summary.rejected
    )


@pytest.mark.parametrize("fault", ["zero among ticks", "path prefix", "typo"])
def test_one_bad_row_affects_only_its_patient_and_is_reported(enrol_rows, rows, fault):
    if fault == "zero among ticks":
        labels = sorted({label for row in rows for label in row["labels"].split(";")})
        rows = [
            {"image": row["image"], "patient": row["patient"]}
            | {label: "x" if label in row["labels"].split(";") else "" for label in labels}
            for row in rows
        ]
        change = {next(label for label in labels if not rows[0][label]): "0"}
    elif fault == "path prefix":
        change = {"image": f"elsewhere/{rows[0]['image']}"}
    else:
        change = {"labels": "nromal"}
    before, clean_summary = enrol_rows(rows)
    after, summary = enrol_rows([rows[0] | change, *rows[1:]])
    changed_units = {unit for unit in before.pictures if after.pictures.get(unit) != before.pictures[unit]}
    assert changed_units <= {compute_pseudonym(enrol_rows.policy.open_ledger().key, rows[0]["patient"])}
    if changed_units or fault != "path prefix":
        assert (summary.rejected, summary.label_notes) != (clean_summary.rejected, clean_summary.label_notes)


def test_splits_persist_when_fractions_change_and_the_policy_masks_labels(enrol_rows, rows):
    before, _ = enrol_rows(rows)
    after, _ = enrol_rows(rows, test_share=0.8, not_assessed=("Earwax",))
    assert after.splits == before.splits
    images = [image for unit_images in after.pictures.values() for image in unit_images]
    assert all("earwax_plug" in image.not_assessed and "earwax_plug" not in image.present for image in images)


def test_splits_have_the_policy_fractions_and_depend_on_the_key(policy):
    site = policy()
    splits = [[compute_split(key, str(unit), site) for unit in range(5000)] for key in (b"a", b"b")]
    assert splits[0] != splits[1]
    assert splits[0].count("test") / 5000 == pytest.approx(0.15, abs=0.02)
    assert splits[0].count("validation") / 5000 == pytest.approx(0.1, abs=0.02)


def test_new_ids_never_move_an_image_across_the_test_split(enrol_rows, rows):
    def get_test_membership(manifest):
        return {
            labelled.image: manifest.splits[unit] == "test"
            for unit, images in manifest.pictures.items()
            for labelled in images
        }

    before, _ = enrol_rows([row | {"patient": "A" + row["patient"]} for row in rows])
    renamed, _ = enrol_rows([row | {"patient": "B" + row["patient"]} for row in rows], test_share=0.85)
    assert get_test_membership(renamed) == get_test_membership(before)
    merged, _ = enrol_rows([row | {"patient": "all"} for row in rows])
    assert get_test_membership(merged).items() <= get_test_membership(before).items()


def copy_with_new_patient_ids(rows, source, *, reencode):
    """Return rows that give copies of the images of `rows` new patient ids."""
    (source / "second").mkdir()
    copies = [
        row | {"image": f"second/{index}.jpg", "patient": "B" + row["patient"]}
        for index, row in enumerate(rows)
    ]
    for row, copy in zip(rows, copies, strict=True):
        if reencode:
            Image.open(source / row["image"]).save(source / copy["image"], quality=70)
        else:
            shutil.copy(source / row["image"], source / copy["image"])
    return copies


@pytest.mark.parametrize("reencode", [False, True])
def test_new_ids_with_charged_images_are_held_back_until_they_are_merged(
    enrol_rows, rows, tmp_path, reencode
):
    before, _ = enrol_rows(rows)
    ledger = enrol_rows.policy.open_ledger()
    ledger.reserve_run("run", "terms", 1, 1)
    copies = copy_with_new_patient_ids(rows, tmp_path / "source", reencode=reencode)
    with_copies, summary = enrol_rows([*rows, *copies])
    assert (with_copies.pictures, summary.held_id_count) == (before.pictures, len(before.pictures))
    assert sum("merge-ids" in rejection.reason for rejection in summary.rejected) == len(copies)
    assert enrol_rows(copies)[0].pictures == {}

    with pytest.raises(OtoflowError, match="not holding back unknown"):
        merge_held_ids(enrol_rows.policy, ["unknown"])
    assert merge_held_ids(enrol_rows.policy, [copies[0]["patient"]]) == 1
    assert len(enrol_rows(copies)[0].pictures) == 1
    merge_held_ids(enrol_rows.policy, None)
    merged, _ = enrol_rows(copies)
    assert (merged.pictures.keys(), merged.splits) == (before.pictures.keys(), before.splits)
    assert [cohort.spent for cohort in ledger.get_statement().cohorts] == [1]


def test_a_new_id_with_a_charged_patients_later_image_is_held_back(enrol_rows, rows, tmp_path):
    enrol_rows(rows[:-1])
    ledger = enrol_rows.policy.open_ledger()
    ledger.reserve_run("run", "terms", 1, 1)
    ledger.close_run("run")
    follow_up = rows[-1] | {"patient": rows[0]["patient"]}
    [copy] = copy_with_new_patient_ids([follow_up], tmp_path / "source", reencode=False)
    assert enrol_rows([*rows[:-1], follow_up, copy])[1].held_id_count == 1


def test_a_charged_patient_does_not_take_another_patients_charged_image(enrol_rows, rows, tmp_path):
    before, _ = enrol_rows(rows)
    enrol_rows.policy.open_ledger().reserve_run("run", "terms", 1, 1)
    [copy] = copy_with_new_patient_ids(rows[:1], tmp_path / "source", reencode=False)
    after, summary = enrol_rows([*rows, copy | {"patient": rows[-1]["patient"]}])
    assert after.pictures == before.pictures
    assert any("still enrolled" in rejection.reason for rejection in summary.rejected)


def test_the_unit_cannot_change_once_privacy_is_spent(policy, recipe):
    site = policy()
    site.open_ledger().reserve_run("run", "terms", 1, 2)
    with pytest.raises(OtoflowError, match="set it back to patient"):
        ingest_site(site.replace(privacy_unit="group"), recipe)


def test_policy_paths_are_relative_to_the_policy_file(tmp_path):
    (tmp_path / "policy.yaml").write_text(
        "{name: a, source: images, store: s3://b, ledger: l.db, epsilon_budget: 1}"
    )
    site = SitePolicy.load(tmp_path / "policy.yaml")
    assert (site.source, site.store, site.ledger) == (str(tmp_path / "images"), "s3://b", tmp_path / "l.db")


def test_the_threads_that_encode_share_one_conversion(policy, recipe, monkeypatch):
    site_policy, build_graph, converted = policy(), extraction.get_encoder_graph, []
    open_store(site_policy.store).delete("features")
    extraction.get_encoder_session.cache_clear()

    def build_graph_slowly(encoder):
        converted.append(encoder)
        time.sleep(0.2)
        return build_graph(encoder)

    monkeypatch.setattr(extraction, "get_encoder_graph", build_graph_slowly)
    ingest_site(site_policy, recipe)
    assert converted.count(recipe.encoder) == 1


def test_a_site_with_a_gpu_extracts_its_features_on_it(enrol_rows, rows, recipe, monkeypatch):
    enrol_rows(rows[:4])
    store = open_store(enrol_rows.policy.store)
    recipe = recipe.replace(encoder=Encoder(backbone="resnet18", image_size=32, pool="last_stage"))
    monkeypatch.setattr("otoflow.networks.devices.list_gpu_devices", list)
    with pytest.raises(OtoflowError, match="GPUs requested: 1; found: 0"):
        ingest_site(enrol_rows.policy, recipe, gpus=1)

    previous_keys = set(store.keys("features"))
    monkeypatch.setattr("otoflow.networks.devices.list_gpu_devices", lambda: ["gpu:0"])
    monkeypatch.setattr(extraction, "compute_embedding", lambda *_: pytest.fail("encoded on the CPU"))
    ingest_site(enrol_rows.policy, recipe, gpus=1)
    assert set(store.keys("features")) > previous_keys
