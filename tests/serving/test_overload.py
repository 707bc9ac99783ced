"""A short form of `benchmarks/serving/run.py overload`. Inference is blocked, so its speed is irrelevant."""

import gc
import time
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from itertools import islice

import grpc
import pytest

from otoflow_serving import limits
from tests.serving.test_limits import PREDICT_PATH, infer_over_grpc, open_unfinished_upload

QUEUE_LIMIT = 4


def predict_over_grpc(client, image):
    tensor = {"datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [image]}}
    return infer_over_grpc(client, inputs=[tensor])


@contextmanager
def trace_memory_without_gc():
    """Yield a function that returns the traced bytes, including garbage in reference cycles."""
    gc.disable()
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


def test_excess_requests_are_rejected_and_freed_while_health_checks_pass(
    start_server, block_inference, jpeg, monkeypatch
):
    monkeypatch.setattr(limits, "MAX_SITE_QUEUED_IMAGES", QUEUE_LIMIT)
    client, image = start_server(), jpeg.ljust(2**20, b"\0")
    _, release = block_inference(client)

    def send_request(_=None):
        return client.post(PREDICT_PATH, content=image).status_code

    with ThreadPoolExecutor(2 * QUEUE_LIMIT) as pool:
        outcomes = (
            future.result()
            for future in as_completed([pool.submit(send_request) for _ in range(2 * QUEUE_LIMIT)])
        )
        assert Counter(islice(outcomes, QUEUE_LIMIT)) == {503: QUEUE_LIMIT}
        with trace_memory_without_gc() as get_traced_bytes:
            assert Counter(pool.map(send_request, range(40))) == {503: 40}
            assert get_traced_bytes() < 8 * len(image)
        assert client.get("/v2/health/ready").status_code == 200
        release.set()
        assert Counter(outcomes) == {200: QUEUE_LIMIT}
    assert send_request() == 200


def test_http_and_grpc_share_the_upload_quota(start_server, jpeg, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SITE_BYTES_IN_FLIGHT", 2**20)
    client = start_server()
    quota = client.server.service.upload_quota

    def wait_for_usage(byte_count):
        deadline = time.monotonic() + 15
        while quota.usage != byte_count:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with open_unfinished_upload(client, 2**20, bytes(2**20 - 1)):
        wait_for_usage(2**20 - 1)
        assert client.predict(jpeg).status_code == 503
        with pytest.raises(grpc.RpcError, match="limit of 1 MiB"):
            predict_over_grpc(client, jpeg)
    wait_for_usage(0)
    assert predict_over_grpc(client, jpeg).outputs and client.predict_one(jpeg)
    wait_for_usage(0)
