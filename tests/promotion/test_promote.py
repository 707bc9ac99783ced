import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
import sqlalchemy
from typer.testing import CliRunner

import otoflow_api
from otoflow.data.dataset import DataSet
from otoflow.data.provenance import DataUse, Withdrawals
from otoflow.data.withdrawals import ERASED_PATIENT_TAG
from otoflow.errors import OtoflowError
from otoflow.evaluation.champion import find_baseline_model
from otoflow.evaluation.evaluate import evaluate_trained_model
from otoflow.model.directory import ModelDirectory
from otoflow.model.reference_profile import REFERENCE_FILE, DriftReference
from otoflow.promotion import history
from otoflow.promotion import promote as promotion
from otoflow.promotion.history import PromotionHistory
from otoflow.promotion.promote import (
    MANUAL_CHANGE_ACTOR,
    promote_version,
    reconcile_champion_alias,
    revert_champion,
    roll_back_champion,
)
from otoflow.registry.append_only_log import AppendOnlyLog
from otoflow.registry.export import export_version
from otoflow.registry.lookup import load_version
from otoflow.storage.store import open_store
from otoflow_api import process
from otoflow_cli.main import app

pytest_plugins = ["tests.plugins.mlflow_registry"]


def read_event_summaries(registry):
    return [
        (event.action, event.version, event.champion)
        for event in PromotionHistory.read(registry.client).events
    ]


def promote_champions(registry, count):
    number = None
    for _ in range(count):
        number = registry.add_version(number)
        assert promote_version(number).event.action == "promoted"


def test_the_history_keeps_who_did_what_and_when(any_registry, monkeypatch):
    start_time = datetime.now(UTC)
    monkeypatch.setenv("OTOFLOW_USER", "engineer")
    promote_champions(any_registry, 1)
    any_registry.add_version("1", gain=-0.3)
    assert promote_version("challenger").event.action == "refused"
    assert any_registry.champion == "1"
    assert any_registry.get_tags("2")["status"] == "refused"
    assert "overall: Jaccard -0.300" in any_registry.get_tags("2")["outcome"]

    promote_version("2", override="the old camera is gone")
    assert any_registry.champion == "2"
    monkeypatch.setenv("OTOFLOW_USER", "operator")
    roll_back_champion("too many reviews")

    assert any_registry.champion == "1"
    assert [any_registry.get_tags(number)["status"] for number in "12"] == ["champion", "rolled back"]
    events = PromotionHistory.read(any_registry.client).events
    assert [(event.by, event.action, event.reason) for event in events] == [
        ("engineer", "promoted", ""),
        ("engineer", "refused", ""),
        ("engineer", "promoted", "the old camera is gone"),
        ("operator", "rolled back", "too many reviews"),
    ]
    assert "overall" in events[2].problems
    assert start_time <= events[0].at < events[-1].at <= datetime.now(UTC)


def test_rollbacks_restore_earlier_champions_until_none_is_left(sqlite_registry):
    promote_champions(sqlite_registry, 3)
    assert promote_version("3").event is None
    assert [roll_back_champion().champion for _ in range(2)] == ["2", "1"]
    with pytest.raises(OtoflowError, match="no earlier champion"):
        roll_back_champion()
    assert promote_version("3").event.problems.startswith("evidence: stale")
    assert promote_version("2").event.action == "promoted"


@pytest.mark.parametrize(("reason", "cause"), [(" \t", "needs a reason"), ("x" * 251, "shorten it")])
def test_an_override_needs_a_reason_that_fits(reason, cause):
    with pytest.raises(OtoflowError, match=cause):
        promote_version("1", override=reason)


def test_the_longest_reason_in_any_script_is_kept_whole(sqlite_registry, monkeypatch):
    monkeypatch.setenv("OTOFLOW_USER", "👂" * 300)
    promote_version(sqlite_registry.add_version(gain=-0.1), override="👂" * 250)
    assert PromotionHistory.read(sqlite_registry.client).events[0].reason == "👂" * 250


def test_a_synthetic_model_never_replaces_a_real_one(sqlite_registry):
    promote_version(sqlite_registry.add_version(synthetic=True))
    assert promote_version(sqlite_registry.add_version()).event.action == "promoted"
    assert (
        promote_version(sqlite_registry.add_version("2", synthetic=True), override="I insist").event.action
        == "refused"
    )
    with pytest.raises(OtoflowError, match="never replaces a real one"):
        roll_back_champion()
    sqlite_registry.set_alias("1")
    assert str(reconcile_champion_alias(sqlite_registry.client).version) == sqlite_registry.champion == "2"


@pytest.mark.parametrize("file", ["model.onnx", "model.json"])
def test_no_override_admits_a_damaged_version(any_registry, tmp_path, file):
    promote_champions(any_registry, 1)
    any_registry.overwrite_file(any_registry.add_version("1"), file, b"cut short", tmp_path)
    event = promote_version("2", override="it is urgent").event
    assert (event.action, any_registry.champion) == ("refused", "1")
    assert file in event.problems


def test_a_graph_that_matches_its_checksum_must_still_load(sqlite_registry):
    assert "cannot be run" in promote_version(sqlite_registry.add_version(graph=b"no graph")).event.problems
    assert sqlite_registry.champion is None


def test_a_rollback_checks_integrity(sqlite_registry, tmp_path):
    promote_champions(sqlite_registry, 2)
    sqlite_registry.overwrite_file("1", "model.onnx", b"cut short", tmp_path)
    with pytest.raises(OtoflowError, match=r"version 1 cannot be restored.*checksum"):
        roll_back_champion()
    assert sqlite_registry.champion == "2"


def test_a_deleted_champion_is_replaced_by_override(sqlite_registry):
    promote_champions(sqlite_registry, 1)
    sqlite_registry.add_version("1")
    sqlite_registry.client.delete_model_version("otoflow", "1")
    assert "champion is unreadable" in promote_version("2").event.problems
    assert promote_version("2", override="1 was deleted").event.champion == sqlite_registry.champion == "2"


def test_a_manually_set_alias_passes_the_gate_or_is_reset(any_registry):
    promote_champions(any_registry, 1)

    def set_alias_manually(number):
        any_registry.set_alias(number)
        assert str(reconcile_champion_alias(any_registry.client).version) == any_registry.champion
        return any_registry.champion

    assert set_alias_manually(any_registry.add_version("1")) == "2"
    assert set_alias_manually(any_registry.add_version("2", gain=-0.3)) == "2"
    any_registry.client.set_model_version_tag("otoflow", "3", "override", "agreed at the review")
    assert set_alias_manually("3") == "3"
    assert set_alias_manually("2") == "2"
    assert set_alias_manually("3") == "2", "the reason was good for one attempt"

    events = PromotionHistory.read(any_registry.client).events[1:]
    assert [event.action for event in events] == ["promoted", "refused", "promoted", "rolled back", "refused"]
    assert {event.by for event in events} == {MANUAL_CHANGE_ACTOR}
    assert events[2].reason == "agreed at the review"


def test_a_refused_first_champion_loses_the_alias(sqlite_registry):
    sqlite_registry.set_alias(sqlite_registry.add_version(gain=0))
    assert reconcile_champion_alias(sqlite_registry.client) is None
    assert sqlite_registry.champion is None
    sqlite_registry.set_alias("1")  # As it stays for a user who may not delete aliases.
    assert reconcile_champion_alias(sqlite_registry.client) is None
    assert read_event_summaries(sqlite_registry) == [("refused", "1", None)]


def test_a_rollback_undoes_only_a_manual_alias_change(sqlite_registry):
    promote_champions(sqlite_registry, 2)
    for gain in (0, -0.3):
        sqlite_registry.set_alias(sqlite_registry.add_version("2", gain))
        assert roll_back_champion().champion == sqlite_registry.champion == "2"


def test_a_version_that_was_never_served_is_no_rollback_target(sqlite_registry):
    promote_champions(sqlite_registry, 4)
    revert_champion(sqlite_registry.client, "4", "2", "out of memory")
    assert sqlite_registry.champion == "2"
    revert_champion(sqlite_registry.client, "4", "3", "too late")
    assert roll_back_champion().champion == "1"


def test_one_concurrent_promotion_succeeds_and_the_rest_are_checked_against_it(any_registry, monkeypatch):
    promote_champions(any_registry, 1)
    challengers = [any_registry.add_version("1") for _ in range(3)]
    barrier, run_gate_checks = threading.Barrier(len(challengers)), promotion._run_version_checks

    def run_checks_concurrently(client, version, champion):
        if champion == "1":
            barrier.wait(120)
        return run_gate_checks(client, version, champion)

    monkeypatch.setattr(promotion, "_run_version_checks", run_checks_concurrently)
    with ThreadPoolExecutor(len(challengers)) as pool:
        events = [outcome.event for outcome in pool.map(promote_version, challengers)]

    (winner,) = (event.version for event in events if event.action == "promoted")
    assert any_registry.champion == winner
    assert all("stale" in event.problems for event in events if event.version != winner)
    assert sorted(read_event_summaries(any_registry)[1:]) == sorted(
        (event.action, event.version, winner) for event in events
    )


@pytest.mark.parametrize("table", ["model_version_tags", "registered_model_aliases"])
def test_another_command_finishes_a_promotion_just_before_its_insert(sqlite_registry, table):
    number, pending_readers = sqlite_registry.add_version(), [PromotionHistory.read]

    def run_concurrent_reader(session, *_):
        if pending_readers and any(row.__tablename__ == table for row in session.new):
            pending_readers.pop()(sqlite_registry.client)

    sqlalchemy.event.listen(sqlalchemy.orm.Session, "before_flush", run_concurrent_reader)
    try:
        promote_version(number)
    finally:
        sqlalchemy.event.remove(sqlalchemy.orm.Session, "before_flush", run_concurrent_reader)
    assert not pending_readers
    assert (sqlite_registry.champion, read_event_summaries(sqlite_registry)) == (
        "1",
        [("promoted", "1", "1")],
    )


def test_an_interrupted_promotion_is_completed_and_not_treated_as_a_manual_change(
    sqlite_registry, monkeypatch
):
    promote_champions(sqlite_registry, 1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(history, "_apply_last_event", lambda *_: 1 / 0)
        promote_version(sqlite_registry.add_version("1"))
    assert sqlite_registry.champion == "1"
    assert str(reconcile_champion_alias(sqlite_registry.client).version) == sqlite_registry.champion == "2"
    assert read_event_summaries(sqlite_registry) == [("promoted", "1", "1"), ("promoted", "2", "2")]


def test_deleting_the_history_in_the_ui_loses_nothing(sqlite_registry):
    promote_champions(sqlite_registry, 2)
    sqlite_registry.client.delete_run(AppendOnlyLog.open(sqlite_registry.client).run_id)
    assert roll_back_champion().champion == "1"


def test_the_promote_rollback_and_versions_commands(sqlite_registry, cli):
    def run_command(*arguments):
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    promote_champions(sqlite_registry, 2)
    sqlite_registry.add_version("2", gain=-0.3)
    refused = cli("promote", "challenger", status=1)
    assert "FAIL" in refused.stdout
    assert "Version 2 stays champion" in refused.stderr and "--override REASON" in refused.stderr
    assert "Version 1 is champion again" in run_command("rollback", "--reason", "a trial")
    assert "2 rolled back  1         a trial" in run_command("versions")
    listing = json.loads(run_command("versions", "--json"))
    assert [(version["aliases"], version["status"]) for version in listing["versions"]] == [
        (["champion"], "champion"),
        ([], "rolled back"),
        (["challenger"], "refused"),
    ]
    assert listing["history"][-1]["reason"] == "a trial"


def test_a_trained_model_beats_the_prior_and_its_rerun_passes(sqlite_registry, pipeline_home, tmp_path):
    trained = ModelDirectory.open(next(pipeline_home.glob("mlartifacts/**/data/model")))
    first = promote_version(sqlite_registry.store_model(trained))
    assert ("label prior", True) in [(check.name, check.passed) for check in first.checks]

    store = open_store(pipeline_home / "store")
    dataset = DataSet.load(store, trained.spec.dataset)
    rerun = evaluate_trained_model(
        store, dataset, trained, tmp_path / "rerun", find_baseline_model(store, dataset.synthetic)
    )
    second = promote_version(sqlite_registry.store_model(rerun))
    assert second.event.action == "promoted"
    assert {"overall", "site north", "recall tympanic_perforation"} <= {check.name for check in second.checks}


def test_a_refused_version_without_a_checksum_tag_cannot_be_edited_into_passing(sqlite_registry):
    number = sqlite_registry.add_version(gain=0)
    assert promote_version(number).event.action == "refused"
    _, model = load_version(number)
    ModelDirectory.write_manifest(model.path, model.spec.replace(suspicion=1))
    assert promote_version(number, override="edited").event.problems.startswith("integrity")


def test_an_edited_spec_with_a_rewritten_manifest_is_refused(sqlite_registry):
    promote_version(sqlite_registry.add_version())
    promote_version(sqlite_registry.add_version("1"))
    _, model = load_version("1")
    ModelDirectory.write_manifest(model.path, model.spec.replace(synthetic=True))
    with pytest.raises(OtoflowError, match=r"model\.json does not match its checksum"):
        roll_back_champion()


@pytest.mark.parametrize("marked_by", ["tag", "store"])
def test_no_override_admits_a_version_trained_on_an_erased_patient(
    sqlite_registry, marked_by, tmp_path, monkeypatch
):
    monkeypatch.setenv("OTOFLOW_STORE", str(tmp_path / "store"))
    number = sqlite_registry.add_version(dataset="abc")
    if marked_by == "tag":
        sqlite_registry.client.set_model_version_tag("otoflow", number, ERASED_PATIENT_TAG, "train")
    else:
        Withdrawals(uses={"pseudonym": (DataUse("data set", "abc", "train"),)}).save(open_store())
    outcome = promote_version(number, override="it is urgent")
    assert outcome.event.problems.startswith("erased patient")
    assert outcome.describe_refusal().endswith("No override applies.")
    assert promote_version(sqlite_registry.add_version(dataset="def")).event.action == "promoted"


def test_the_api_promotes_rolls_back_exports_and_lists_versions(sqlite_registry, tmp_path, monkeypatch):
    sqlite_registry.add_version()
    assert otoflow_api.promote().checks[-1].result == "pass"  # The results cross a process boundary.

    monkeypatch.setattr(process, "_is_dedicated_process", True)
    sqlite_registry.add_version("1", gain=-0.3)
    with pytest.raises(otoflow_api.PromotionRefusedError, match=r"^the gate refused version 2") as refusal:
        otoflow_api.promote(2)
    assert [check.name for check in refusal.value.checks if not check.passed] == ["overall"]
    assert otoflow_api.promote(2, override="agreed").overridden
    assert otoflow_api.rollback("a trial") == otoflow_api.export(tmp_path / "out") == 1
    listing = otoflow_api.versions()
    assert [version.status for version in listing.versions] == ["champion", "rolled back"]
    assert listing.history[-1].reason == "a trial"


def test_a_version_with_patient_ids_as_site_names_is_neither_promoted_nor_exported(
    sqlite_registry, model, tmp_path
):
    directory = shutil.copytree(model.path, tmp_path / "leaky")
    reference = DriftReference.from_model(model)
    sites = dict.fromkeys(["H1234567", "H7654321"], reference.sites["north"].replace(ears=1))
    (directory / REFERENCE_FILE).write_bytes(reference.replace(sites=sites).to_json())
    number = sqlite_registry.store_model(ModelDirectory.write_manifest(directory, model.spec))
    event = promote_version(number, override="it is urgent").event
    assert event.action == "refused" and "H1234567" not in event.problems
    with pytest.raises(OtoflowError, match="patient ids"):
        export_version(number, tmp_path / "out")
