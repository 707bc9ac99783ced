import math
import shutil
import tempfile
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otoflow.errors import OtoflowError
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.operations.ledger_recovery import recover_site
from otoflow.privacy.ledger import Ledger, LedgerRefusalError
from otoflow.privacy.ledger_replica import REPLY_KEY
from otoflow.privacy.recovery import resume_ledger, write_off_ledger
from otoflow.storage.store import open_store

UNITS = {"ann": ["a1"], "bo": ["b1"]}


class SiteStorage:
    def __init__(self, directory):
        self.path = directory / "ledger.db"
        self.store = open_store(directory / "store")
        self.backup = directory / "backup"

    @property
    def ledger(self):
        return Ledger(self.path, self.store, cohort_interval=timedelta(microseconds=1))

    def create_backup(self):
        shutil.rmtree(self.backup, ignore_errors=True)
        shutil.copytree(self.store.root, self.backup)

    def restore_backup(self):
        self.path.unlink()
        shutil.rmtree(self.store.root)
        shutil.copytree(self.backup, self.store.root)


@pytest.fixture
def site(tmp_path):
    site = SiteStorage(tmp_path)
    site.ledger.enrol_units(UNITS)
    site.ledger.reserve_run("one", "t", 0.25, 1.0)
    return site


@pytest.mark.parametrize("loss", ["deleted", "overwritten", "older"])
def test_a_lost_ledger_is_fully_restored_from_its_live_store(site, loss):
    older_contents = site.path.read_bytes()
    site.ledger.reserve_run("two", "t", 0.5, 1.0)
    site.ledger.release_step("two", "1", b"ask", lambda: b"noise")
    site.ledger.release_step("two", "2", b"ask", lambda: b"last noise")
    expected_statement, key = site.ledger.get_statement(), site.ledger.key
    site.path.unlink()
    if loss != "deleted":
        site.path.write_bytes(older_contents if loss == "older" else b"not a database" * 100)
    with pytest.raises(LedgerRefusalError, match="site recover"):
        _ = site.ledger
    resume_ledger(site.path, site.store, expected_statement.head)
    assert (site.ledger.get_statement(), site.ledger.key) == (expected_statement, key)
    assert site.ledger.release_step("two", "2", b"ask", lambda: b"new noise") == b"last noise"
    with pytest.raises(LedgerRefusalError, match="already answered"):
        site.ledger.release_step("two", "1", b"ask", lambda: b"new noise")


def test_a_damaged_reply_is_not_resent(site):
    site.ledger.release_step("one", "1", b"ask", lambda: b"noise")
    site.store.write(REPLY_KEY, b"nois")
    head = site.ledger.get_head()
    site.path.unlink()
    resume_ledger(site.path, site.store, head)
    with pytest.raises(LedgerRefusalError, match="already answered"):
        site.ledger.release_step("one", "1", b"ask", lambda: b"new noise")


def test_an_intact_ledger_repairs_its_damaged_copy(site):
    expected_statement = site.ledger.get_statement()
    site.store.write(site.store.keys("ledger")[1], b"damaged")
    site.ledger.repair_copy()
    site.path.unlink()
    resume_ledger(site.path, site.store, expected_statement.head)
    assert site.ledger.get_statement() == expected_statement


def test_an_intact_ledger_is_written_off_only_on_request(site):
    policy = SitePolicy(name="north", source="-", store=site.store.uri, ledger=site.path, epsilon_budget=8)
    with pytest.raises(OtoflowError, match="--even-if-intact"):
        recover_site(policy, site.ledger.get_head(), write_off=True)
    assert site.ledger.get_spent_cost() == 0.25
    assert recover_site(policy, None, write_off=True, even_if_intact=True).epsilon_spent == pytest.approx(8)


def test_a_copy_with_a_damaged_entry_is_not_resumed(site):
    last_key = site.store.keys("ledger")[-1]
    site.store.write(last_key, site.store.read(last_key).replace(b"0.25", b"0.05"))
    site.path.unlink()
    with pytest.raises(OtoflowError, match="its own anchor"):
        resume_ledger(site.path, site.store)
    assert not site.path.exists()


def test_resume_without_a_head_offers_only_a_write_off(site):
    site.path.unlink()
    with pytest.raises(OtoflowError, match=r"--head.*write-off"):
        resume_ledger(site.path, site.store)
    assert not site.path.exists()


def test_a_run_cannot_take_the_name_of_a_write_off(site):
    write_off_ledger(site.path, site.store, 1.0)
    site.ledger.enrol_units(UNITS)
    name = site.ledger.get_statement().runs[-1].name
    for action in (
        lambda: site.ledger.reserve_run("write-off-1", "t", 0.1, 9.0),
        lambda: site.ledger.release_step(name, "1", b"ask", bytes),
        lambda: site.ledger.close_run(name),
    ):
        with pytest.raises(LedgerRefusalError, match="is reserved"):
            action()
    assert site.ledger.get_spent_cost() == 1


def test_a_stored_run_with_the_name_of_a_write_off_does_not_undo_it(site):
    with site.ledger._file.begin_transaction() as transaction:  # Release 0.2.0 accepted this name.
        transaction.append_entry(kind="reserve", run="write-off-5", terms="t", cost=0.5, cohorts=[0])
    write_off_ledger(site.path, site.store, 1.0)
    site.ledger.enrol_units(UNITS)
    assert [run.name for run in site.ledger.get_statement().runs][1:3] == ["write-off-5", "write-off-5/5"]
    assert site.ledger.get_spent_cost() == 1


def test_a_run_from_before_a_write_off_is_not_refunded(site):
    write_off_ledger(site.path, site.store, 1.0)
    site.ledger.enrol_units(UNITS)
    with pytest.raises(LedgerRefusalError, match="began before"):
        site.ledger.close_run("one")
    assert site.ledger.get_spent_cost() == 1


def test_a_write_off_ends_earlier_runs_and_leaves_budget_to_later_patients_alone(site):
    site.create_backup()
    site.ledger.enrol_units(units := UNITS | {"cy": ["c1"]})
    site.ledger.reserve_run("lost", "t", 0.75, 1.0)
    head = site.ledger.get_head()
    site.restore_backup()
    with pytest.raises(OtoflowError, match="the coordinator has seen"):
        resume_ledger(site.path, site.store, head)

    write_off_ledger(site.path, site.store, 1.0, head)
    site.ledger.require_head(head)
    assert site.ledger.get_spent_cost() == 1
    with pytest.raises(LedgerRefusalError, match="unfinished"):
        site.ledger.reserve_run("early", "t", 1.0, 9.0)
    site.ledger.enrol_units(units)
    with pytest.raises(LedgerRefusalError, match="began before"):
        site.ledger.release_step("one", "1", b"ask", bytes)
    site.ledger.enrol_units(units | {"di": ["d1"]})
    assert site.ledger.reserve_run("lost", "t", 0.75, 1.0) == {"di"}
    assert [cohort.spent for cohort in site.ledger.get_statement().cohorts] == [1, 1, 0.75]


@pytest.mark.parametrize("limit", [1.0, math.inf])
def test_a_site_with_no_backup_at_all_can_write_off(tmp_path, limit):
    site = SiteStorage(tmp_path)
    write_off_ledger(site.path, site.store, limit, "f" * 64)
    site.ledger.enrol_units(UNITS)
    site.ledger.require_head("f" * 64)
    assert site.ledger.get_spent_cost() == limit


def test_a_ledger_without_a_store_copy_creates_one(site):
    site.store.delete("ledger")
    expected_statement = site.ledger.get_statement()
    site.path.unlink()
    resume_ledger(site.path, site.store, expected_statement.head)
    assert site.ledger.get_statement() == expected_statement


@settings(max_examples=8)
@given(st.lists(st.sampled_from(["intake", "backup", "disaster", 0.3, 0.6]), min_size=6, max_size=14))
def test_no_patient_exceeds_the_budget_after_any_loss(history):
    with tempfile.TemporaryDirectory() as directory:
        site, units, exposure = SiteStorage(Path(directory)), dict(UNITS), Counter()
        site.ledger.enrol_units(units)
        site.create_backup()
        for index, event in enumerate(history):
            if event == "intake":
                units[f"patient {index}"] = [f"image {index}"]
            elif event == "backup":
                site.create_backup()
            elif event == "disaster":
                site.restore_backup()
                write_off_ledger(site.path, site.store, 1.0)
            else:
                exposure.update(dict.fromkeys(site.ledger.reserve_run(str(index), "t", event, 1.0), event))
            site.ledger.enrol_units(units)
        assert max(exposure.values(), default=0) <= site.ledger.get_spent_cost() + 1e-9 <= 1 + 1e-8
