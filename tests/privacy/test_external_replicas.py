"""A new, copied or restored home directory does not reset the privacy budget."""

import shutil

import pytest

from otoflow.data.dataset import get_image_key
from otoflow.errors import OtoflowError
from otoflow.privacy import ledger_replica, recovery
from otoflow.privacy.external_replicas import ReplicaDirectory
from otoflow.privacy.ledger import Ledger, LedgerRefusalError, RunRequest
from otoflow.privacy.ledger_state import HonestyAssumption
from otoflow.storage.store import open_store

UNITS = {"ann": ["a1", "a2"], "bo": ["b1"]}


@pytest.fixture
def replicas(tmp_path):
    return ReplicaDirectory(tmp_path / "state")


@pytest.fixture
def open_ledger(tmp_path, replicas):
    """`open_ledger(name, units)` opens the ledger in the directory `name`, and enrols `units` if given."""

    def open_ledger(name, units=None, replicas=replicas):
        store = open_store(tmp_path / name / "store")
        ledger = Ledger(tmp_path / name / "ledger.db", store, replicas)
        if units:
            for images in units.values():
                for image in images:
                    store.write(get_image_key(image), b"")
            ledger.enrol_units(units)
        return ledger

    return open_ledger


def test_a_new_ledger_inherits_charges_for_its_images_under_any_ids(open_ledger):
    open_ledger("first", UNITS).reserve_run("one", "t", 0.75, 1)
    second = open_ledger("second", {"renamed": ["a2"], "cy": ["c1"]})
    assert second.get_spent_cost() == 0.75
    assert second.quote_run(RunRequest("continued", "t", 0.1, new_cohorts_only=True), 1).refusal
    with pytest.raises(LedgerRefusalError, match="past the site's privacy budget"):
        second.reserve_run("two", "t", 0.5, 1)
    second.reserve_run("three", "t", 0.25, 1)
    assert [open_ledger(name).get_spent_cost() for name in ("first", "second")] == [1, 1]
    assert open_ledger("unrelated", {"ann": ["d1"]}).get_spent_cost() == 0


def test_an_inherited_charge_keeps_its_cost_without_honest_peers(open_ledger):
    assumption = HonestyAssumption(("north", "south", "west"), honest_sites=3, fallback_factor=3)
    open_ledger("first", UNITS).admit_run(RunRequest("masked", "t", 0.25, assumption=assumption), 1)
    second = open_ledger("second", UNITS)
    second.reserve_run("unmasked", "t", 0.5, 1)
    assert (second.get_spent_cost(), second.get_statement().fallback_cost) == (0.75, 1.25)


def test_a_charge_follows_its_patient_to_their_later_images(open_ledger):
    first = open_ledger("first", UNITS)
    first.reserve_run("one", "t", 1, 1)
    first.release_step("one", "1", b"ask", bytes, lambda _: 0.5)
    open_ledger("second", {"ann": ["a2", "a3"]})
    first.close_run("one")
    assert open_ledger("third", {"ann": ["a3"]}).get_spent_cost() == 0.5


def test_a_copy_without_its_replica_can_only_be_written_off(open_ledger, tmp_path):
    original = open_ledger("original", UNITS)
    original.add_identifiers({"ann": ["identifier"]}, requires_replica=True)
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    original.reserve_run("one", "t", 1, 1)
    other_machine = ReplicaDirectory(tmp_path / "other-state")
    path, store = tmp_path / "copy/ledger.db", open_store(tmp_path / "copy/store")
    with pytest.raises(LedgerRefusalError, match="has no replica"):
        open_ledger("copy", replicas=other_machine)
    with pytest.raises(OtoflowError, match=r"no replica.*write-off"):
        recovery.resume_ledger(path, store, None, other_machine)
    recovery.write_off_ledger(path, store, 1, None, other_machine)
    assert open_ledger("copy", UNITS, other_machine).get_spent_cost() == 1


def test_a_ledger_that_is_already_open_inherits_before_it_reserves(open_ledger):
    first, second = open_ledger("first", UNITS), open_ledger("second", UNITS)
    first.reserve_run("run", "t", 1, 1)
    with pytest.raises(LedgerRefusalError, match="past the site's privacy budget"):
        second.reserve_run("run", "t", 1, 1)
    first.close_run("run")
    assert second.reserve_run("run", "t", 1, 1) == UNITS.keys()


def test_charges_for_different_patients_do_not_add_up(open_ledger):
    for unit, images in UNITS.items():
        open_ledger(unit, {unit: images}).reserve_run("run", "t", 0.5, 1)
    assert open_ledger("merged", UNITS).get_spent_cost() == 0.5


def test_an_inherited_charge_persists_without_replicas_while_its_patient_is_enrolled(open_ledger, replicas):
    open_ledger("first", UNITS).reserve_run("one", "t", 1, 1)
    open_ledger("second", UNITS)
    shutil.rmtree(replicas.path)
    assert open_ledger("second").get_spent_cost() == 1
    assert open_ledger("second", {"cy": ["c1"]}).get_spent_cost() == 0
    assert open_ledger("second", UNITS).get_spent_cost() == 1


def test_copies_of_a_ledger_share_one_budget_and_one_reply_per_step(open_ledger, tmp_path):
    original = open_ledger("original", UNITS)
    original.reserve_run("one", "t", 0.25, 1)
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    original.release_step("one", "1", b"ask", lambda: b"noise")
    copy = open_ledger("copy")
    with pytest.raises(LedgerRefusalError, match="already answered"):
        copy.release_step("one", "1", b"ask", lambda: b"new noise")
    copy.reserve_run("two", "t", 0.5, 1)
    assert original.get_spent_cost() == copy.get_spent_cost() == 0.75


def test_copies_that_diverged_before_replication_inherit_from_each_other(open_ledger, tmp_path):
    open_ledger("original", UNITS, replicas=None).reserve_run("shared", "t", 0.25, 9)
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    for name, cost in [("original", 1), ("copy", 2)]:
        open_ledger(name, replicas=None).reserve_run("own", "t", cost, 9)
        open_ledger(name)
    assert [open_ledger(name).get_spent_cost() for name in ("original", "copy")] == [3.25, 3.25]
    with pytest.raises(LedgerRefusalError, match="began before"):
        open_ledger("copy").release_step("shared", "1", b"ask", bytes)


@pytest.fixture
def backup(open_ledger, tmp_path):
    """The ledger path and the store of a backup that lacks the site's last run."""
    open_ledger("live", UNITS).reserve_run("one", "t", 0.25, 1)
    shutil.copytree(tmp_path / "live/store", tmp_path / "backup/store")
    open_ledger("live").reserve_run("two", "t", 0.5, 1)
    return tmp_path / "backup/ledger.db", open_store(tmp_path / "backup/store")


def test_a_resumed_backup_has_the_runs_made_since(backup, open_ledger, replicas):
    recovery.resume_ledger(*backup, None, replicas)
    assert open_ledger("backup").get_statement() == open_ledger("live").get_statement()


def test_a_backup_without_a_replica_can_only_be_written_off(backup, open_ledger, replicas):
    head_in_backup = ledger_replica.read_anchor(backup[1])
    shutil.rmtree(replicas.path)
    with pytest.raises(OtoflowError, match=r"no replica.*write-off"):
        recovery.resume_ledger(*backup, head_in_backup, replicas)
    recovery.write_off_ledger(*backup, 1, None, replicas)
    assert open_ledger("backup", UNITS).get_spent_cost() == 1


def test_a_damaged_replica_stops_other_ledgers_until_its_own_repairs_it(backup, open_ledger, replicas):
    max(replicas.path.glob("*/ledger/*")).write_bytes(b"damaged")
    with pytest.raises(OtoflowError, match="its replica has seen"):
        recovery.resume_ledger(*backup, None, replicas)
    with pytest.raises(OtoflowError, match="is damaged"):
        open_ledger("new", UNITS)
    open_ledger("live")
    assert open_ledger("new", UNITS).get_spent_cost() == 0.75
