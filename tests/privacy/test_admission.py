"""The cohort calendar, the size check, approval and closing, at the level of the ledger."""

import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otoflow.errors import OtoflowError
from otoflow.privacy import approvals, ledger_state
from otoflow.privacy import ledger as ledger_module
from otoflow.privacy.admission import SizeCheck
from otoflow.privacy.ledger import Ledger, LedgerRefusalError, RunRequest
from otoflow.storage.store import open_store

START = datetime(2030, 1, 1, tzinfo=UTC)
SIZE_CHECK = SizeCheck(count_cost=100, run_cost=900, noise_scale=1.05, min_units=4.5)
"""The count's standard deviation is 0.1, so its outcome is effectively deterministic."""


@pytest.fixture
def set_day(monkeypatch):
    """`set_day(n)` sets the ledger's clock to `n` days after START."""

    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls.current_time

    def set_day(day):
        Clock.current_time = START + timedelta(days=day)

    set_day(0)
    for module in (ledger_state, ledger_module):
        monkeypatch.setattr(module, "datetime", Clock)
    return set_day


def create_ledger(directory):
    ledger = Ledger(directory / "ledger.db", open_store(directory / "store"))
    ledger.enrol_units(create_units(1))
    return ledger


@pytest.fixture
def ledger(tmp_path, set_day):
    return create_ledger(tmp_path)


def create_units(count):
    return {f"unit-{index}": [f"image-{index}"] for index in range(count)}


def get_refusal_code(ledger, request, limit=1000):
    with pytest.raises(LedgerRefusalError) as exception_info:
        ledger.admit_run(request, limit)
    return exception_info.value.code


def get_cohort_costs(ledger):
    return [cohort.spent for cohort in ledger.get_statement().cohorts]


def test_a_quote_is_the_same_whether_or_not_a_patient_has_enrolled(tmp_path, set_day):
    ledgers = [create_ledger(tmp_path / name) for name in ("without", "with")]
    for ledger in ledgers:
        ledger.reserve_run("first", "t", 1000, 1000)
    ledgers[1].enrol_units(create_units(2))
    request = RunRequest("second", "t", 1000, size_check=SIZE_CHECK)
    for day, expected in [(0, "budget_exhausted"), (29.9, "budget_exhausted"), (30, None)]:
        set_day(day)
        quotes = [ledger.quote_run(request, 1000) for ledger in ledgers]
        assert [quote.refusal and quote.refusal.code for quote in quotes] == [expected] * 2
        assert replace(quotes[0], refusal=None) == replace(quotes[1], refusal=None)
        assert ledgers[0].get_next_opening() == ledgers[1].get_next_opening()


def test_cohorts_open_on_fixed_dates_from_the_first_run(ledger, set_day):
    assert ledger.get_next_opening() is None
    ledger.reserve_run("first", "t", 1, 10)
    ledger.enrol_units(create_units(2))
    assert ledger.reserve_run("early", "t", 1, 10) == {"unit-0"}
    set_day(70)
    assert ledger.reserve_run("late", "t", 1, 10) == {"unit-0", "unit-1"}
    assert ledger.get_next_opening() == START + timedelta(days=90)


def test_a_small_cohort_pays_one_count_and_later_joins_the_next_cohort(ledger, set_day):
    ledger.reserve_run("first", "t", 1200, 1200)
    ledger.enrol_units(create_units(4))
    set_day(30)
    for name in ("second", "third"):
        request = RunRequest(name, "t", 1000, size_check=SIZE_CHECK)
        assert get_refusal_code(ledger, request, 1200) == "cohort_too_small"
        assert ledger.quote_run(request, 1200).refusal.code == "cohort_too_small"
    assert get_cohort_costs(ledger) == [1200, 100]

    ledger.enrol_units(create_units(7))
    set_day(60)
    assert ledger.admit_run(request, 1200).noise_scale == SIZE_CHECK.noise_scale
    assert len(ledger.get_participants(request.name)) == 6
    assert get_cohort_costs(ledger) == [1200, 1100, 1000]


def test_the_first_cohort_runs_without_a_small_later_one(ledger, set_day):
    ledger.reserve_run("first", "t", 1000, 5000)
    ledger.enrol_units(create_units(2))
    set_day(30)
    assert ledger.admit_run(RunRequest("second", "t", 1000, size_check=SIZE_CHECK), 5000).noise_scale == 1
    assert get_cohort_costs(ledger) == [2000, 100]


def test_new_cohorts_only_excludes_cohorts_that_have_trained(ledger, set_day):
    request = RunRequest("continued", "t", 1, new_cohorts_only=True)
    ledger.admit_run(RunRequest("statistics", "t", 1, kind="statistics"), 10)
    assert ledger.quote_run(request, 10).refusal is None
    ledger.reserve_run("first", "t", 1, 10)
    ledger.enrol_units(create_units(2))
    assert get_refusal_code(ledger, request) == "no_new_cohort"
    set_day(30)
    assert ledger.admit_run(request, 10).cohorts == {1}


def test_a_closed_run_is_charged_its_releases_and_releases_nothing_more(ledger):
    ledger.reserve_run("run", "t", 10, 10)
    for step in "123":
        ledger.release_step("run", step, b"ask", bytes, len)
    for _ in range(2):
        ledger.close_run("run")
        assert ledger.get_spent_cost() == 3
    assert get_refusal_code(ledger, RunRequest("run", "t", 10)) == "run_closed"
    with pytest.raises(LedgerRefusalError, match="was closed"):
        ledger.release_step("run", "4", b"ask", bytes, len)


def test_a_step_that_is_computing_when_its_run_closes_is_not_released(ledger):
    ledger.reserve_run("run", "t", 10, 10)
    with pytest.raises(LedgerRefusalError, match="was closed"):
        ledger.release_step("run", "1", b"ask", lambda: ledger.close_run("run") or b"reply", len)
    assert ledger.get_statement().releases == {"run": []}


def test_a_failed_step_stays_charged_and_is_retried_only_with_the_same_request(ledger):
    ledger.reserve_run("run", "t", 10, 10)
    for step in "12":
        with pytest.raises(ZeroDivisionError):
            ledger.release_step("run", step, b"ask", lambda: 1 / 0, len)
    with pytest.raises(LedgerRefusalError, match="already answered"):
        ledger.release_step("run", "1", b"other", bytes, len)
    assert ledger.release_step("run", "1", b"ask", lambda: b"reply", len) == b"reply"
    ledger.close_run("run")
    assert ledger.get_spent_cost() == 2


def test_a_head_cannot_be_recomputed_to_detect_an_enrolment(ledger, tmp_path):
    """If equal histories gave equal heads, any other head would show an unpublished entry."""
    shutil.copytree(tmp_path / "store", tmp_path / "copy/store")
    copy = Ledger(
        Path(shutil.copy(tmp_path / "ledger.db", tmp_path / "copy")), open_store(tmp_path / "copy/store")
    )
    assert copy.get_head() == ledger.get_head()
    for instance in (ledger, copy):
        instance.reserve_run("run", "t", 1, 10)
    assert copy.get_head() != ledger.get_head()


def test_automatic_approval_covers_the_sum_of_runs_since_the_last_approval(ledger):
    first, second, third, fourth = (RunRequest(name, "t", 1, max_automatic_cost=2) for name in "abcd")
    for request in (first, second):
        ledger.admit_run(request, 10)
    assert get_refusal_code(ledger, third) == "awaiting_approval"
    ledger.record_decision(third.name, approved=True, administrator="admin")
    for request in (third, fourth):
        ledger.admit_run(request, 10)
    assert ledger.get_spent_cost() == 4


@pytest.mark.parametrize(("terms", "expected_cost"), [(None, 10), ("b" * 64, 10), ("a" * 64, 1)])
def test_releases_without_a_recorded_cost_are_refunded_only_under_their_terms(ledger, terms, expected_cost):
    ledger.reserve_run("run", "a" * 16, 10, 10)
    ledger.release_step("run", "1", b"ask", bytes)
    ledger.close_run("run", terms, len)
    assert ledger.get_spent_cost() == expected_cost


def test_terms_that_share_only_a_fingerprint_are_different_terms(ledger):
    ledger.reserve_run("run", "a" * 64, 1, 10)
    assert get_refusal_code(ledger, RunRequest("run", "a" * 16 + "b" * 48, 1)) == "run_changed"


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.sampled_from(["1", "2", "3", "close"])), min_size=8, max_size=16
    )
)
def test_interleaved_releases_and_closes_never_exceed_the_charge(history):
    with tempfile.TemporaryDirectory() as directory:
        ledger, computed = create_ledger(Path(directory)), Counter()
        for run, step in history:
            with suppress(LedgerRefusalError):
                if step == "close":
                    ledger.close_run(run)
                else:
                    ledger.reserve_run(run, "t", 3, 5)
                    ledger.release_step(
                        run, step, b"ask", lambda run=run: computed.update(run) or b"reply", len
                    )
            assert computed.total() <= ledger.get_spent_cost() <= 5


def test_an_approval_covers_only_the_terms_and_purpose_that_were_shown(ledger):
    request = RunRequest("run", "t", 1, requester="ana", purpose="retraining", max_automatic_cost=0)
    head = ledger.get_head()
    assert get_refusal_code(ledger, request) == "awaiting_approval"
    assert (ledger.get_spent_cost(), ledger.get_head()) == (0, head)
    ledger.close_run("run")
    assert get_refusal_code(ledger, replace(request, terms="other", cost=9)) == "run_changed"
    assert get_refusal_code(ledger, request) == "awaiting_approval"
    ledger.record_decision("run", approved=True, administrator="admin")
    assert get_refusal_code(ledger, replace(request, terms="other", cost=9)) == "run_changed"
    assert ledger.admit_run(replace(request, purpose="other"), 10).purpose == "retraining"
    with pytest.raises(OtoflowError, match="already started"):
        ledger.record_decision("run", approved=False, administrator="admin")


def test_a_rejection_persists_after_a_close_and_a_change_of_policy(ledger):
    request = RunRequest("run", "t", 1, max_automatic_cost=0)
    with pytest.raises(OtoflowError, match="not waiting"):
        ledger.record_decision("run", approved=True, administrator="admin")
    ledger.quote_run(request, 10, request_approval=True)
    ledger.record_decision("run", approved=False, administrator="admin")
    ledger.close_run("run")
    assert get_refusal_code(ledger, replace(request, max_automatic_cost=10)) == "run_rejected"


def test_the_approval_queue_is_bounded(ledger, monkeypatch):
    monkeypatch.setattr(approvals, "MAX_PENDING_REQUESTS", 1)
    codes = [get_refusal_code(ledger, RunRequest(name, "t", 1, max_automatic_cost=0)) for name in "aab"]
    assert codes == ["awaiting_approval", "awaiting_approval", "outside_policy"]
