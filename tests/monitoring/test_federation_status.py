import math
import time
from types import SimpleNamespace

import pytest

from otoflow.monitoring.federation_status import RETAINED_RUN_COUNT, RUNS_PREFIX, FederationStatusWriter
from otoflow.storage.store import open_store
from otoflow_serving.metrics import ServerMetrics


def create_round_result(number, sites=("a", "b"), absent=(), epsilon_spent=2.0):
    standings = {site: SimpleNamespace(epsilon_spent=epsilon_spent, epsilon_budget=8.0) for site in sites}
    return SimpleNamespace(
        number=number, round_count=10, sites=sites, absent_sites=absent, budget_statuses=standings
    )


@pytest.fixture
def read_metric(store):
    registry = ServerMetrics(store).registry
    return lambda name, **labels: registry.get_sample_value(f"otoflow_{name}", labels)


def test_a_server_relays_budgets_and_rounds(store, read_metric):
    with FederationStatusWriter(store, "run/1") as recorder:
        recorder.record_round(create_round_result(1))
        recorder.record_round(create_round_result(2, sites=("a",), absent=("b",)))
        assert read_metric("federation_state", run="run/1", state="running") == 1
    assert read_metric("federation_state", run="run/1", state="finished") == 1
    assert read_metric("federation_round", run="run/1") == 2
    assert read_metric("federation_rounds_planned", run="run/1") == 10
    assert [read_metric("federation_site_round", run="run/1", site=site) for site in "ab"] == [2, 1]
    assert [read_metric("federation_site_absent", run="run/1", site=site) for site in "ab"] == [0, 1]
    assert (
        read_metric("privacy_epsilon_spent", site="b"),
        read_metric("privacy_epsilon_budget", site="b"),
    ) == (2, 8)


def test_a_run_that_raises_has_failed(store, read_metric):
    with pytest.raises(RuntimeError), FederationStatusWriter(store, "r") as recorder:
        recorder.record_round(create_round_result(1, epsilon_spent=math.inf))
        raise RuntimeError
    assert read_metric("federation_state", run="r", state="failed") == 1
    assert read_metric("privacy_epsilon_spent", site="a") == math.inf


def test_old_runs_are_deleted_and_site_budgets_are_retained(store, read_metric):
    for number in range(RETAINED_RUN_COUNT + 2):
        with FederationStatusWriter(store, f"r{number}") as recorder:
            recorder.record_round(create_round_result(1, sites=(f"site-{number}",)))
    assert store.keys(RUNS_PREFIX) == [
        f"{RUNS_PREFIX}/r{number}.json" for number in range(2, RETAINED_RUN_COUNT + 2)
    ]
    assert read_metric("privacy_epsilon_spent", site="site-0") == 2


def test_a_full_disk_does_not_stop_training(store, monkeypatch, caplog):
    def raise_disk_full(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(store, "write", raise_disk_full)
    with FederationStatusWriter(store, "r") as recorder:
        recorder.record_round(create_round_result(1))
    assert "No space left" in caplog.text


def test_status_is_shared_through_minio_and_a_missing_bucket_is_reported(bucket):
    with FederationStatusWriter(open_store(bucket), "spring run") as recorder:
        recorder.record_round(create_round_result(3))
    get_sample = ServerMetrics(open_store(bucket)).registry.get_sample_value
    get_missing_bucket_sample = ServerMetrics(open_store(f"{bucket}-gone")).registry.get_sample_value
    deadline = time.monotonic() + 60  # A scrape does not wait for a slow store; a later one has the result.
    while (
        get_sample("otoflow_federation_round", {"run": "spring run"}) != 3
        or get_missing_bucket_sample("otoflow_federation_status_readable") != 0
    ):
        assert time.monotonic() < deadline
