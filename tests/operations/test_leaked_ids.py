"""Patient ids that an earlier release stored as site names."""

import json
from dataclasses import replace

import pytest

from otoflow.config.taxonomy import Taxonomy
from otoflow.data.dataset import DataSet
from otoflow.data.synthetic import render_ear_image
from otoflow.errors import OtoflowError
from otoflow.ingestion import source_import
from otoflow.ingestion.ingest import ingest_sources
from otoflow.labels.site_names import find_patient_like_names
from otoflow.model.directory import ModelDirectory
from otoflow.model.leaked_ids import describe_patient_id_leak
from otoflow.model.reference_profile import REFERENCE_FILE
from otoflow.operations.leaked_ids import find_patient_ids, list_store_sites
from otoflow.operations.patient_erasure import erase_patient
from otoflow.registry.versions import list_all_versions
from otoflow_cli.commands.leaks import check_leaks

pytest_plugins = ["tests.plugins.mlflow_registry"]

PATIENT_IDS = ["RX8841001", "RX8841002", "RX8841003"]


@pytest.mark.parametrize(
    "group_counts, expected",
    [
        ({"RX8841001": 1, "RX8841002": 2, "RX8841003": 9, "north": 2}, set(PATIENT_IDS)),
        ({"943 476 5919": 2, "943 476 5920": 1}, {"943 476 5919", "943 476 5920"}),
        ({str(number): 2 for number in range(12)}, set(map(str, range(12)))),
        ({"north": 1, "south": 1, "clinic1": 2, "clinic2": 2}, set()),
        ({f"H{number:05}": 3 if number < 4 else 60 for number in range(12)}, set()),
        ({"export-20260115": 3}, set()),
        ({f"QW{letter}": 1 for letter in "ABCDEFGHIJ"}, {f"QW{letter}" for letter in "ABCDEFGHIJ"}),
        ({str(number): 7 for number in range(10000, 10010)}, set(map(str, range(10000, 10010)))),
    ],
)
def test_site_names_that_are_patient_ids(group_counts, expected):
    assert find_patient_like_names(group_counts) == expected


@pytest.fixture
def leaked_dataset(store, tmp_path, monkeypatch):
    """A data set with the entries that release 0.2.0 read from a "Hospital ID" column."""
    directory = tmp_path / "clinic" / "Normal"
    directory.mkdir(parents=True)
    for number in range(len(PATIENT_IDS)):
        (directory / f"{number}.jpg").write_bytes(render_ear_image(["normal"], ear=number))
    label_sources = source_import.label_sources

    def label_with_sites(*arguments, **options):
        entries, rejected = label_sources(*arguments, **options)
        return [replace(entry, site=site) for entry, site in zip(entries, PATIENT_IDS, strict=True)], rejected

    monkeypatch.setattr(source_import, "label_sources", label_with_sites)
    return ingest_sources(store, [str(directory.parent)], Taxonomy.load()).dataset


def test_clean_removes_the_ids_keeps_the_data_and_lets_forget_find_the_patient(
    leaked_dataset, store, home, capsys
):
    for name, data in (("affected", leaked_dataset.to_json()), ("unaffected", b'{"source": "north"}')):
        (home / "runs" / name).mkdir(parents=True)
        (home / "runs" / name / "dataset").write_bytes(data)
    with pytest.raises(OtoflowError, match="leaks --clean"):
        check_leaks()
    assert "3 site names appear to be patient ids: RX#######" in capsys.readouterr().out
    assert find_patient_ids(list_store_sites(store)) == set(PATIENT_IDS)

    check_leaks(clean=True)
    assert not [path for path in home.rglob("*") if path.is_file() and b"RX88410" in path.read_bytes()]
    assert [path.name for path in (home / "runs").iterdir()] == ["unaffected"]
    expected = tuple(sample.replace(source="unnamed") for sample in leaked_dataset.samples)
    assert DataSet.load(store, leaked_dataset.id).samples == expected
    assert erase_patient("rx8841002", store).image_count == 1


def test_clean_fails_and_names_a_file_that_still_has_an_id(leaked_dataset, home):
    (home / "notes.txt").write_text(f"see {PATIENT_IDS[0]}.")
    with pytest.raises(OtoflowError, match=r"remain in:\s+.*notes\.txt"):
        check_leaks(clean=True)


def test_match_names_ids_that_are_not_recognised_by_their_form(store, create_tiny_model, capsys):
    export = add_reference(create_tiny_model(dataset="abc"), ["A7", "A8", "north"]).path
    check_leaks([export])
    assert "Read as real sites (3): A#, north" in capsys.readouterr().out
    with pytest.raises(OtoflowError, match="leaks --clean"):
        check_leaks([export], patterns=["A[0-9]"])
    assert "2 site names appear to be patient ids" in capsys.readouterr().out


def test_check_of_a_missing_home_creates_nothing(home, capsys):
    check_leaks(clean=True)
    assert "No site name" in capsys.readouterr().out
    assert not home.exists()


def add_reference(model, site_names):
    (model.path / REFERENCE_FILE).write_text(
        json.dumps({"sites": {name: {"ears": 2} for name in site_names}})
    )
    return ModelDirectory.write_manifest(model.path, model.spec)


def test_only_a_central_version_can_have_the_leak(create_tiny_model):
    message = describe_patient_id_leak(add_reference(create_tiny_model(dataset="abc"), PATIENT_IDS))
    assert "3 of its site names" in message
    assert "RX" not in message
    assert describe_patient_id_leak(add_reference(create_tiny_model(), PATIENT_IDS)) is None


def test_clean_deletes_affected_versions_except_the_champion(sqlite_registry, create_tiny_model, tmp_path):
    models = [
        add_reference(create_tiny_model(dataset="abc"), names)
        for names in (PATIENT_IDS, PATIENT_IDS[:1], ["north"])
    ]
    champion, _, unaffected = map(sqlite_registry.store_model, models)
    sqlite_registry.set_alias(champion)
    with pytest.raises(OtoflowError, match=f"(?s)the export .*version {champion}, the champion"):
        check_leaks([models[0].path], clean=True)
    assert [str(version.version) for version in list_all_versions(sqlite_registry.client)] == [
        champion,
        unaffected,
    ]
    sqlite_registry.set_alias(unaffected)
    check_leaks(clean=True)
    assert [str(version.version) for version in list_all_versions(sqlite_registry.client)] == [unaffected]
