import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from otoflow.errors import OtoflowError
from otoflow.flare.transport import FlareTransport

# Long, because a loaded machine starts processes slowly. Only a failing test waits this long.
TIMEOUT_SECONDS = 240
REQUESTS = {"north": b"abc", "south": b"xyz"}
EXPECTED_REPLIES = {"north": b"cba", "south": b"zyx"}


def test_each_site_answers_its_own_request(transport):
    assert transport.exchange_messages(REQUESTS, TIMEOUT_SECONDS) == EXPECTED_REPLIES
    assert transport.exchange_messages({"south": b""}, TIMEOUT_SECONDS) == {"south": b""}


def test_the_largest_model_round_trips(transport):
    resnet101_payload = os.urandom(1 << 20) * 171 + b"odd"  # 44.7 million float32 weights
    assert (
        transport.exchange_messages({"north": resnet101_payload}, TIMEOUT_SECONDS)["north"]
        == resnet101_payload[::-1]
    )


def test_a_late_reply_is_not_matched_to_the_next_request(transport):
    assert transport.exchange_messages({"north": b"late"}, 0.5) == {}
    assert transport.exchange_messages(REQUESTS, TIMEOUT_SECONDS) == EXPECTED_REPLIES


def test_a_sites_error_text_reaches_no_log(transport, federation, caplog):
    assert transport.exchange_messages({"north": b"raise", "south": b"xyz"}, TIMEOUT_SECONDS) == {
        "south": b"zyx"
    }
    logs = (
        federation.get_log_file("north").read_text()
        + federation.get_log_file("server").read_text()
        + caplog.text
    )
    assert "FileNotFoundError" in logs
    assert "patient-0042" not in logs


def test_everything_listens_on_loopback_only(transport, federation):
    members = [psutil.Process(federation.get_pid(name)) for name in federation.kits]
    processes = members + [job for member in members for job in member.children(recursive=True)]
    listening = [
        connection.laddr.ip
        for process in processes
        for connection in process.connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == {"127.0.0.1"}


def test_a_request_is_resent_after_a_killed_site_restarts(transport, federation):
    pids_before = transport.exchange_messages({"north": b"pid", "south": b"pid"}, TIMEOUT_SECONDS)
    stall_marker = federation.get_log_file("north").with_name("stalled")
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(
            transport.exchange_messages, {"north": b"stall", "south": b"xyz"}, TIMEOUT_SECONDS
        )
        while not stall_marker.exists() and not replies.done():
            time.sleep(0.1)
        os.kill(federation.get_pid("north"), signal.SIGKILL)
        assert replies.result() == {"north": b"llats", "south": b"zyx"}
    pids_after = transport.exchange_messages({"north": b"pid", "south": b"pid"}, TIMEOUT_SECONDS)
    assert pids_after["north"] != pids_before["north"]
    assert pids_after["south"] == pids_before["south"]


def test_a_quorum_continues_without_a_dead_site_and_readmits_it(federation):
    with FlareTransport(federation.admin_kit, quorum=1, grace_seconds=0.5) as transport:
        while transport.exchange_messages(REQUESTS, TIMEOUT_SECONDS) != EXPECTED_REPLIES:
            pass
        federation.kill_process("south")
        try:
            assert transport.exchange_messages(REQUESTS, 3600) == {"north": b"cba"}
        finally:
            federation.start_process("south")
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while transport.exchange_messages(REQUESTS, TIMEOUT_SECONDS) != EXPECTED_REPLIES:
            assert time.monotonic() < deadline
            time.sleep(0.2)


def test_an_exchange_completes_after_a_server_restart(transport, federation):
    killed_pid = federation.get_pid("server")
    os.kill(killed_pid, signal.SIGKILL)
    assert transport.exchange_messages(REQUESTS, TIMEOUT_SECONDS) == EXPECTED_REPLIES
    assert federation.get_pid("server") != killed_pid


def test_a_site_that_never_connects_is_reported(federation):
    with (
        FlareTransport(federation.admin_kit, quorum=1) as transport,
        pytest.raises(OtoflowError, match=r"no line to east.*;"),
    ):
        transport.connect(["north", "east"], 1)
