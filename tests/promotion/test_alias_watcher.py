import base64
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from otoflow.errors import OtoflowError
from otoflow.promotion import alias_watcher
from otoflow.promotion.alias_watcher import AliasWatcher
from otoflow.promotion.history import PromotionHistory
from otoflow.promotion.promote import promote_version, roll_back_champion

pytest_plugins = ["tests.plugins.mlflow_registry"]


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class ScriptedStopEvent:
    """A fake stop event that runs the next step before each poll, and is set after the last."""

    def __init__(self, *steps):
        self.steps = list(steps)

    def wait(self, _):
        return not self.steps or (self.steps.pop(0)() and False)


def test_serve_follows_the_alias_under_load_and_drops_no_request(
    sqlite_registry, run_server_process, find_free_port, jpeg
):
    promote_version(sqlite_registry.add_version())
    port, stop, served_versions = find_free_port(), threading.Event(), []
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "otoflow_cli", "serve", "--port", port, "--grpc-port", find_free_port()]

    def send_requests():
        body = {"instances": [{"b64": base64.b64encode(jpeg).decode()}]}
        with httpx.Client(timeout=120, trust_env=False) as client:
            while not stop.wait(0.01):
                response = client.post(f"{url}/v1/models/otoflow:predict", json=body).raise_for_status()
                served_versions.append(response.json()["predictions"][0]["model_version"])

    def wait_until_serving(number):
        served_versions.clear()
        wait_until(
            lambda: (
                served_versions[-5:] == [number] * 5
                or any(future.done() and future.result() for future in callers)
            )
        )

    with (
        run_server_process(command, f"{url}/v2/health/ready", stdout=subprocess.DEVNULL),
        ThreadPoolExecutor(3) as pool,
    ):
        callers = [pool.submit(send_requests) for _ in range(3)]
        try:
            wait_until_serving("1")
            promote_version(sqlite_registry.add_version("1"))
            wait_until_serving("2")
            sqlite_registry.set_alias(sqlite_registry.add_version("2", gain=-0.3))
            wait_until(lambda: sqlite_registry.champion == "2")
            assert "3" not in served_versions and sqlite_registry.get_tags("3")["status"] == "refused"
            roll_back_champion()
            wait_until_serving("1")
        finally:
            stop.set()
    for caller in callers:
        caller.result()


def test_a_manually_aliased_version_is_gated_and_an_unservable_one_is_reverted(server_registry):
    promote_version(server_registry.add_version())
    watcher, swaps = AliasWatcher("champion"), []

    def swap_model(model, number):
        swaps.append(number)
        if number == "3":
            raise OtoflowError("its scores are not numbers")

    server_registry.set_alias(server_registry.add_version("1"))
    assert watcher.load_initial_version()[0] == "2"
    watcher.watch_alias(
        swap_model, ScriptedStopEvent(lambda: promote_version(server_registry.add_version("2")), lambda: None)
    )
    assert (swaps, server_registry.champion) == (["3"], "2")
    events = PromotionHistory.read(server_registry.client).events
    assert [event.action for event in events] == ["promoted"] * 3 + ["reverted"]
    assert "its scores are not numbers" in server_registry.get_tags("3")["outcome"]


def test_an_outage_changes_nothing_and_is_logged_once(
    server_registry, mlflow_server, find_free_port, monkeypatch, caplog
):
    promote_version(server_registry.add_version())
    watcher, swaps = AliasWatcher("champion"), []
    watcher.load_initial_version()
    promote_version(server_registry.add_version("1"))
    # A local version that has passed the gate needs no subprocess.
    monkeypatch.setattr(alias_watcher, "_run_registry_worker", None)

    def create_uri_setter(url):
        return lambda: (monkeypatch.setenv("MLFLOW_TRACKING_URI", url), swaps.append("poll"))

    set_unreachable_uri = create_uri_setter(f"http://127.0.0.1:{find_free_port()}")
    watcher.watch_alias(
        lambda _, number: swaps.append(number),
        ScriptedStopEvent(set_unreachable_uri, set_unreachable_uri, create_uri_setter(mlflow_server)),
    )
    assert swaps == ["poll"] * 3 + ["2"]
    assert len(re.findall("Still serving version 1: MLflow at .* does not answer", caplog.text)) == 1


def test_another_alias_is_followed_ungated_and_a_number_not_at_all(sqlite_registry, tmp_path, caplog):
    sqlite_registry.add_version(gain=-1)
    challenger, pinned, swaps = AliasWatcher("challenger"), AliasWatcher("1"), []
    assert challenger.load_initial_version()[0] == pinned.load_initial_version()[0] == "1"

    def add_damaged_version():
        sqlite_registry.overwrite_file(sqlite_registry.add_version(), "model.json", b"cut short", tmp_path)

    challenger.watch_alias(
        lambda _, number: swaps.append(number),
        ScriptedStopEvent(add_damaged_version, lambda: None, sqlite_registry.add_version),
    )
    pinned.watch_alias(pytest.fail, ScriptedStopEvent(pytest.fail))
    assert swaps == ["3"]
    assert caplog.text.count("version 2 failed") == 1
