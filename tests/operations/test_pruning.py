import json

import pytest
from mlflow.artifacts import list_artifacts

from otoflow.errors import OtoflowError
from otoflow.model.adaptation import BASE_RUN_TAG
from otoflow.operations.federated_tracking import find_unfinished_run
from otoflow.operations.pruning import delete_version, prune_home
from otoflow.operations.run_directories import RunDirectory
from otoflow.promotion.overview import list_versions_and_events
from otoflow.promotion.promote import promote_version, roll_back_champion
from otoflow.registry.ancestry import record_first_model
from otoflow.registry.client import get_experiment_id
from otoflow.registry.lookup import load_version
from otoflow.registry.versions import get_version, list_all_versions
from otoflow.storage.store import open_store

pytest_plugins = ["tests.plugins.mlflow_registry"]


def list_version_numbers(client):
    return [str(version.version) for version in list_all_versions(client)]


def test_only_versions_that_serving_and_rollback_cannot_need_are_deleted(any_registry, tmp_path, monkeypatch):
    monkeypatch.setenv("OTOFLOW_STORE", str(tmp_path / "store"))
    client = any_registry.client
    first, unused, served, aliased = (any_registry.add_version() for _ in range(4))
    promote_version(first)
    champion = any_registry.add_version(first)
    promote_version(champion)
    superseded, challenger = any_registry.add_version(), any_registry.add_version()
    any_registry.set_alias(aliased, "pinned")
    open_store().write("feedback/issuers/1.json", json.dumps({"model_version": served}).encode())
    source, directory = get_version(client, unused).source, load_version(unused)[1].path

    planned = [removal.description for removal in prune_home(dry_run=True)]
    assert planned == [f"version {unused}", f"version {superseded}"]
    assert [removal.description for removal in prune_home(keep_count=2)] == [f"version {unused}"]
    assert list_version_numbers(client) == [first, served, aliased, champion, superseded, challenger]
    assert not directory.exists() and not list_artifacts(source, tracking_uri=client.tracking_uri)
    assert len(list_versions_and_events()[0]) == 6
    assert roll_back_champion().champion == first
    load_version("champion")[1].verify_checksums()


def test_an_adaptations_base_and_an_unfinished_runs_first_model_are_kept(
    sqlite_registry, tmp_path, monkeypatch
):
    monkeypatch.setenv("OTOFLOW_STORE", str(tmp_path / "store"))
    client = sqlite_registry.client
    base, first_model, adapted = (sqlite_registry.add_version() for _ in range(3))
    client.set_model_version_tag("otoflow", adapted, BASE_RUN_TAG, get_version(client, base).run_id)
    run = client.create_run(get_experiment_id(client)).info.run_id
    record_first_model(client, open_store(), run, first_model)
    client.set_terminated(run, "FAILED")
    assert not list(prune_home())
    client.set_terminated(run, "FINISHED")
    assert [removal.description for removal in prune_home()] == [f"version {first_model}"]


def test_a_pruned_federated_run_is_not_resumed_and_keeps_its_plan(sqlite_registry, tmp_path, monkeypatch):
    monkeypatch.setenv("OTOFLOW_STORE", str(tmp_path / "store"))
    client, store = sqlite_registry.client, open_store()
    federated, newest = sqlite_registry.add_version(), sqlite_registry.add_version()
    run = get_version(client, federated).run_id
    client.set_tag(run, "federation.terms", "terms")
    for name in ("checkpoint", "plan.json"):
        store.write(f"federation/runs/{run}/{name}", b"data")
    list(prune_home())
    assert list_version_numbers(client) == [newest]
    assert find_unfinished_run(client, "terms") is None
    assert store.keys("federation") == [f"federation/runs/{run}/plan.json"]


def test_the_files_of_a_version_that_was_registered_by_hand_are_kept(sqlite_registry, tmp_path):
    sqlite_registry.add_version()
    (tmp_path / "artifacts").mkdir()
    (tmp_path / "artifacts/notes.txt").touch()
    version = sqlite_registry.client.create_model_version("otoflow", (tmp_path / "artifacts").as_uri())
    delete_version(sqlite_registry.client, str(version.version))
    assert (tmp_path / "artifacts/notes.txt").exists()


def test_a_version_can_be_deleted_with_its_run(sqlite_registry):
    number = sqlite_registry.add_version()
    run_id = get_version(sqlite_registry.client, number).run_id
    delete_version(sqlite_registry.client, number)
    assert not list_version_numbers(sqlite_registry.client)
    assert sqlite_registry.client.get_run(run_id).info.lifecycle_stage == "deleted"


def test_a_running_run_and_caches_are_kept_by_default(store, home):
    for key in ("features/abcd/encoder.npy", "images/ab/abcd"):
        store.write(key, b"data")
    (home / "runs/my-notes").mkdir(parents=True)
    with RunDirectory.create() as finished:
        (finished.path / "run.log").write_text("12345")
    with RunDirectory.create() as running:
        assert [removal.size_bytes for removal in prune_home()] == [5]
        assert running.path.exists() and not finished.path.exists()
        with pytest.raises(OtoflowError, match="is using the caches"):
            list(prune_home(include_caches=True))
    assert store.keys("features")
    list(prune_home(include_caches=True))
    assert not store.keys("features") and store.keys("images")
    assert [path.name for path in home.glob("runs/*")] == ["my-notes"]


def test_a_missing_home_is_not_created(home):
    with pytest.raises(OtoflowError, match="no home"):
        list(prune_home())
    assert not home.exists()
