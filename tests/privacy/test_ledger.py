import math
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otoflow.errors import OtoflowError
from otoflow.privacy import ledger_file, ledger_state
from otoflow.privacy.ledger import Ledger, LedgerRefusalError, RunRequest
from otoflow.privacy.ledger_replica import ANCHOR_KEY
from otoflow.storage.store import open_store


def open_ledger(directory):
    return Ledger(directory / "ledger.db", open_store(directory / "images"))


def open_after_calendar_date(directory):
    """Return the ledger with a calendar on which the next cohort has always opened."""
    return Ledger(directory / "ledger.db", open_store(directory / "images"), None, timedelta(microseconds=1))


def get_quote(ledger, cost, limit):
    return ledger.quote_run(RunRequest("quoted", "t", cost), limit)


def get_refusal_code(action):
    with pytest.raises(LedgerRefusalError) as exception_info:
        action()
    return exception_info.value.code


def fail_if_called():
    raise AssertionError("computed a second time")


@pytest.fixture
def ledger(tmp_path):
    ledger = open_ledger(tmp_path)
    ledger.enrol_units({"ann": ["a1", "a2"], "bo": ["b1"]})
    return ledger


def test_runs_compose_and_the_one_past_the_limit_costs_nothing(ledger, tmp_path):
    assert ledger.reserve_run("one", "t", 0.1, 0.3) == {"ann", "bo"}
    assert get_quote(ledger, 0.2, 0.3).spent_after == pytest.approx(0.3)
    assert get_quote(ledger, 0.21, 0.3).refusal
    assert get_quote(ledger, 0.21, 0.3).spent_after == pytest.approx(0.31)
    assert get_refusal_code(lambda: ledger.reserve_run("two", "t", 0.21, 0.3)) == "budget_exhausted"
    ledger.reserve_run("three", "t", 0.2, 0.3)
    assert open_ledger(tmp_path).get_spent_cost() == pytest.approx(0.3)


def test_a_run_is_charged_once_and_cannot_change_its_terms(ledger):
    ledger.reserve_run("run", "t", 1.0, 1.0)
    ledger.reserve_run("run", "t", 1.0, 1.0)
    assert ledger.get_spent_cost() == 1.0
    assert get_refusal_code(lambda: ledger.reserve_run("run", "other", 1.0, 9.0)) == "run_changed"


@pytest.mark.parametrize("cost", [-1.0, math.nan])
def test_a_negative_or_nan_cost_is_rejected(ledger, cost):
    with pytest.raises(ValueError, match="cost must be non-negative"):
        ledger.reserve_run("run", "t", cost, 1.0)


def test_a_non_private_run_costs_infinity(ledger, tmp_path):
    ledger.reserve_run("open", "t", math.inf, math.inf)
    assert open_ledger(tmp_path).get_spent_cost() == math.inf
    assert get_quote(ledger, 0.01, 100.0).refusal


def test_a_step_has_exactly_one_reply(ledger, tmp_path):
    assert get_refusal_code(lambda: ledger.release_step("run", "1", b"ask", fail_if_called)) == "run_unknown"
    ledger.reserve_run("run", "t", 1.0, 1.0)
    assert ledger.release_step("run", "1", b"ask", lambda: b"noise") == b"noise"
    assert open_ledger(tmp_path).release_step("run", "1", b"ask", fail_if_called) == b"noise"
    assert (
        get_refusal_code(lambda: ledger.release_step("run", "1", b"ask again", fail_if_called))
        == "step_unavailable"
    )


def test_the_job_that_loses_a_race_sends_the_winners_reply(ledger, tmp_path):
    ledger.reserve_run("run", "t", 1.0, 1.0)

    def compute_after_other_job():
        open_ledger(tmp_path).release_step("run", "1", b"ask", lambda: b"first")
        return b"second"

    assert ledger.release_step("run", "1", b"ask", compute_after_other_job) == b"first"


def test_an_evicted_reply_is_refused_and_not_recomputed(ledger, monkeypatch):
    monkeypatch.setattr(ledger_file, "MAX_RETAINED_REPLY_BYTES", 10)
    ledger.reserve_run("run", "t", 1.0, 1.0)
    for step in "12":
        ledger.release_step("run", step, b"ask", lambda: bytes(20))
    assert ledger.release_step("run", "2", b"ask", fail_if_called) == bytes(20)
    assert (
        get_refusal_code(lambda: ledger.release_step("run", "1", b"ask", fail_if_called))
        == "step_unavailable"
    )


def test_new_patients_have_new_budget_and_exhausted_ones_are_excluded(ledger, tmp_path):
    ledger = open_after_calendar_date(tmp_path)
    ledger.reserve_run("one", "t", 1.0, 1.0)
    ledger.enrol_units({"ann": ["a1", "a2", "a3"], "bo": ["b1"], "cy": ["c1"]})
    assert ledger.get_participants("one") == {"ann", "bo"}
    assert ledger.reserve_run("two", "t", 0.5, 1.0) == {"cy"}
    assert [(cohort.unit_count, cohort.spent) for cohort in ledger.get_statement().cohorts] == [
        (2, 1.0),
        (1, 0.5),
    ]
    assert ledger.get_spent_cost() == 1.0


def test_renaming_or_merging_patients_brings_no_budget(ledger, tmp_path):
    ledger = open_after_calendar_date(tmp_path)
    ledger.reserve_run("one", "t", 1.0, 1.0)
    renamed = {"ann-again": ["a1"], "bo-again": ["b1", "b2"]}
    ledger.enrol_units(renamed)
    assert ledger.reserve_run("renamed", "t", 0.1, 1.0) == set()
    ledger.enrol_units(renamed | {"cy": ["c1"], "di": ["d1"]})
    ledger.enrol_units(renamed | {"cy": ["c1", "a2"], "di": ["d1"]})
    assert ledger.reserve_run("two", "t", 1.0, 1.0) == {"di"}


def test_sharing_an_image_with_an_exhausted_patient_excludes_no_unit(ledger, tmp_path):
    ledger = open_after_calendar_date(tmp_path)
    ledger.reserve_run("one", "t", 1.0, 1.0)
    ledger.enrol_units({"ann": ["a1", "a2"], "bo": ["b1"], "cy": ["c1", "a1"]})
    ledger.enrol_units({"bo": ["b1"], "cy": ["c1", "c2", "a1"]})
    assert ledger.reserve_run("two", "t", 1.0, 1.0) == {"cy"}


def test_enrolling_shows_neither_in_the_head_nor_as_a_charge(ledger, tmp_path):
    ledger = open_after_calendar_date(tmp_path)
    ledger.reserve_run("one", "t", 0.5, 1.0)
    head = ledger.get_head()
    ledger.enrol_units({"ann": ["a1", "a2", "a3"], "cy": ["c1"]})
    assert ledger.get_head() == head
    ledger.enrol_units({"di": ["d1"]})
    ledger.reserve_run("two", "t", 0.5, 1.0)
    assert ledger.get_head() != head
    assert ledger.get_charged_owners(["a1", "b1", "c1", "d1"]).keys() == {"a1", "b1", "d1"}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(
        st.one_of(
            st.dictionaries(
                st.sampled_from("uvwxyz"), st.sets(st.sampled_from("12345678"), min_size=1, max_size=2)
            ),
            st.floats(0.05, 0.7),
        ),
        max_size=12,
    )
)
def test_no_unit_ever_takes_part_in_more_than_the_ledger_reports(history):
    with tempfile.TemporaryDirectory() as directory:
        ledger, exposure = open_after_calendar_date(Path(directory)), {}
        for index, event in enumerate(history):
            if isinstance(event, dict):
                ledger.enrol_units(event)
            else:
                for unit in ledger.reserve_run(str(index), "t", event, 1.0):
                    exposure[unit] = exposure.get(unit, 0) + event
        assert max(exposure.values(), default=0) <= ledger.get_spent_cost() + 1e-9 <= 1 + 1e-8


def test_a_missing_ledger_stops_the_site(ledger, tmp_path):
    (tmp_path / "ledger.db").unlink()
    assert get_refusal_code(ledger.get_spent_cost) == "ledger_lost"
    assert get_refusal_code(lambda: open_ledger(tmp_path)) == "ledger_lost"
    assert (
        get_refusal_code(lambda: Ledger(tmp_path / "renamed.db", open_store(tmp_path / "images")))
        == "ledger_lost"
    )


def test_a_restored_ledger_stops_the_site(ledger, tmp_path):
    shutil.copy(tmp_path / "ledger.db", tmp_path / "backup")
    ledger.reserve_run("run", "t", 1.0, 1.0)
    head = ledger.get_head()
    ledger.require_head(head)
    shutil.copy(tmp_path / "backup", tmp_path / "ledger.db")
    assert get_refusal_code(ledger.get_spent_cost) == "ledger_lost"
    assert get_refusal_code(lambda: open_ledger(tmp_path)) == "ledger_lost"
    # With the images restored too, only the head that the coordinator recorded reveals the rollback.
    open_store(tmp_path / "images").delete(ANCHOR_KEY)
    assert get_refusal_code(lambda: open_ledger(tmp_path).require_head(head)) == "ledger_lost"


def test_a_partly_restored_store_gets_no_new_ledger(ledger, tmp_path):
    (tmp_path / "ledger.db").unlink()
    open_store(tmp_path / "images").delete(ANCHOR_KEY)
    assert get_refusal_code(lambda: open_ledger(tmp_path)) == "ledger_lost"


def test_an_edited_or_damaged_ledger_stops_the_site(ledger, tmp_path):
    ledger.reserve_run("run", "t", 0.75, 1.0)
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as database, database:
        database.execute("UPDATE entries SET body = CAST(replace(body, '0.75', '0.05') AS BLOB)")
    assert get_refusal_code(lambda: open_ledger(tmp_path)) == "ledger_lost"
    (tmp_path / "ledger.db").write_bytes(b"not a database" * 100)
    assert get_refusal_code(lambda: open_ledger(tmp_path)) == "ledger_lost"


def test_a_newer_format_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ledger_state._GenesisEntry, "VERSION", 2)
        open_ledger(tmp_path)
    with pytest.raises(OtoflowError, match="otoflow-ledger format version 2"):
        open_ledger(tmp_path)


WORKER_SCRIPT = """
import os, sys
from pathlib import Path
from otoflow.privacy.ledger import Ledger, LedgerRefusalError
from otoflow.storage.store import open_store
directory, name = Path(sys.argv[1]), sys.argv[2]
ledger = Ledger(directory / "ledger.db", open_store(directory / "images"))
for index in range(int(sys.argv[3])):
    run = f"{name}{index}"
    try:
        ledger.reserve_run(run, "t", 1.0, float(sys.argv[4]))
    except LedgerRefusalError:
        break
    print(run, ledger.release_step(run, "1", b"ask", lambda: os.urandom(8)).hex(), flush=True)
"""


def start_worker(directory, name, run_count, limit):
    command = [sys.executable, "-c", WORKER_SCRIPT, str(directory), name, str(run_count), str(limit)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_concurrent_processes_share_one_budget(tmp_path):
    workers = [start_worker(tmp_path, name, 30, 25) for name in "abc"]
    assert sum(len(worker_process.communicate()[0].splitlines()) for worker_process in workers) == 25
    assert open_ledger(tmp_path).get_spent_cost() == 25


def test_replies_sent_before_a_kill_are_charged_and_resent(tmp_path):
    sent_lines = []
    for line_count, name in enumerate("abc", 2):
        process = start_worker(tmp_path, name, 10_000, math.inf)
        sent_lines += [process.stdout.readline() for _ in range(line_count)]
        process.kill()
        sent_lines += process.stdout.readlines()
        process.communicate()
    ledger = open_ledger(tmp_path)
    assert ledger.get_spent_cost() >= len(sent_lines) >= 9
    for run, reply in map(str.split, sent_lines):
        assert ledger.release_step(run, "1", b"ask", fail_if_called).hex() == reply


def test_an_entry_of_an_unknown_kind_is_an_error(ledger, tmp_path):
    with ledger._file.begin_transaction() as transaction:
        body = ledger_state.create_entry(kind="surcharge")
        row = len(transaction.state.heads), body, ledger_state.compute_next_head(transaction.state.head, body)
        transaction.database.execute("INSERT INTO entries VALUES (?, ?, ?)", row)
    with pytest.raises(OtoflowError, match=r"kind 'surcharge'.*upgrade"):
        open_ledger(tmp_path)
