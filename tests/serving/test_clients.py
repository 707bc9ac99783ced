"""Slow, resource-heavy and disconnected clients."""

import gzip
import select
import socket
import time
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otoflow.model.predictor import MICRO_BATCH_SIZE
from otoflow.parallel import get_core_count
from otoflow_serving import limits
from otoflow_serving.limits import RequestError, SiteQuota
from tests.serving.test_limits import PREDICT_PATH, open_unfinished_upload
from tests.serving.test_protocols import encode_base64

HEALTH_REQUEST = b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def open_connection(client):
    host, port = client.server.url.removeprefix("http://").split(":")
    return socket.create_connection((host, port), timeout=30)


def trickle_until_closed(connection, chunk):
    """Send `chunk` every 20 ms until the server closes `connection`, and return what it sent."""
    received = b""
    with suppress(ConnectionError):
        for _ in range(1000):
            if not select.select([connection], [], [], 0.02)[0]:
                connection.sendall(chunk)
            elif data := connection.recv(4096):
                received += data
            else:
                break
        else:
            pytest.fail("the connection is still open")
    return received


def test_stalled_uploads_use_only_their_sites_quota(start_server, jpeg, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES_IN_FLIGHT", 2**22)
    monkeypatch.setattr(limits, "MAX_SITE_BYTES_IN_FLIGHT", 2**21)
    client = start_server()
    quota = client.server.service.upload_quota
    with ExitStack() as stack:
        for site in ("north", "North"):
            stack.enter_context(open_unfinished_upload(client, 2**20, bytes(2**20 - 1), site))
        wait_until(lambda: quota.usage == 2**21 - 2)
        response = client.predict(jpeg, headers={"x-otoflow-site": "NORTH"})
        assert response.status_code == 503 and "site north is at its limit of 2 MiB" in response.text
        large_image = jpeg.ljust(2**20, b"\0")
        assert client.post(PREDICT_PATH, content=large_image, headers={"x-otoflow-site": "south"}).is_success
    wait_until(lambda: quota.usage == 0)


@settings(derandomize=True)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(9, 130))))
def test_quota_enforces_limits_and_reserves_capacity_for_small_requests(requests):
    quota, usage_by_site = SiteQuota(capacity=256, site_limit=128, unit="MiB"), dict.fromkeys("abc", 0)
    for site, amount in requests:
        with suppress(RequestError):
            quota.acquire(site, amount)
            usage_by_site[site] += amount
    assert max(usage_by_site.values()) <= 128
    quota.acquire("other", 8)
    assert quota.usage == sum(usage_by_site.values()) + 8 <= 256


@pytest.mark.parametrize(
    "prefix, chunk",
    [
        (b"", b""),
        (b"GET / HTTP/1.1\r\nName: ", b"a"),
        (HEALTH_REQUEST, b"\r\n"),
        (b"POST /model HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n", b"a"),
    ],
    ids=["silent", "in its headers", "between requests", "in a refused body"],
)
def test_a_connection_that_trickles_outside_a_request_is_closed(shared_client, monkeypatch, prefix, chunk):
    monkeypatch.setattr(limits, "HEADER_TIMEOUT_SECONDS", 0.2)
    with open_connection(shared_client) as connection:
        connection.sendall(prefix)
        trickle_until_closed(connection, chunk)


def test_an_idle_connection_outlives_the_header_timeout(shared_client, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_TIMEOUT_SECONDS", 0.3)
    with open_connection(shared_client) as connection:
        connection.sendall(HEALTH_REQUEST)
        time.sleep(0.6)
        connection.sendall(HEALTH_REQUEST.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n"))
        assert trickle_until_closed(connection, b"").count(b"HTTP/1.1 200") == 2


def test_a_trickling_upload_is_ended(shared_client, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_PROGRESS_SECONDS", 0.2)
    monkeypatch.setattr(limits, "HEADER_TIMEOUT_SECONDS", 0.3)
    with open_unfinished_upload(shared_client, 2**20, b"{") as connection:
        assert trickle_until_closed(connection.sock, b" ").startswith(b"HTTP/1.1 408")


def test_images_of_a_disconnected_client_are_dropped(start_server, block_inference, jpeg):
    client = start_server()
    reached, release = block_inference(client)
    instances = ",".join([f'{{"b64": "{encode_base64(jpeg)}"}}'] * 200)
    body = f'{{"instances": [{instances}]}}'.encode()
    with open_unfinished_upload(client, len(body), body):
        assert reached.wait(60)
    wait_until(lambda: client.read_metric("requests_total", site="local", protocol="v1", code="499") == 1)
    assert client.server.service.queue_quota.usage == client.server.service.upload_quota.usage == 0
    release.set()
    client.predict_one(jpeg)
    assert (
        client.read_metric("stage_seconds_count", stage="decode") <= MICRO_BATCH_SIZE * get_core_count() + 1
    )
    assert client.read_metric("images_total", site="local") == 1


def test_a_compressed_body_is_limited_by_its_inflated_size(shared_client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUEST_BYTES", 2**22)
    body = gzip.compress(bytes(2**23))
    assert (
        shared_client.post(PREDICT_PATH, content=body, headers={"content-encoding": "gzip"}).status_code
        == 413
    )
    wait_until(lambda: shared_client.server.service.upload_quota.usage == 0)


@pytest.mark.parametrize(
    "corrupt",
    [lambda body: body[:-5], lambda body: body + b"x", lambda body: body[1:]],
    ids=["cut", "tail", "head"],
)
def test_a_damaged_compressed_body_is_refused(shared_client, jpeg, corrupt):
    response = shared_client.post(
        PREDICT_PATH, content=corrupt(gzip.compress(jpeg)), headers={"content-encoding": "gzip"}
    )
    assert response.status_code == 400 and "body" in response.json()["error"]


def test_the_letter_case_of_a_site_splits_neither_drift_nor_feedback(start_server, jpeg):
    client = start_server()
    answers = [
        client.predict_one(jpeg, headers={"x-otoflow-site": site}) for site in ("West", "WEST", "west")
    ]
    assert {site: drift["images"] for site, drift in client.get("/drift").json().items()} == {"West": 3}
    assert client.read_metric("images_total", site="West") == 3
    assert client.send_feedback(answers[0], ["normal"], headers={"x-otoflow-site": "wesT"}).is_success
    response = client.put("/baseline/WEST", json={"reason": "a new camera"})
    assert response.status_code == 409 and "West has sent 1" in response.text
