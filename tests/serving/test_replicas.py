"""Two servers on one store."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from otoflow.storage.store import open_store
from otoflow_serving import limits


@pytest.mark.parametrize("store_fixture", ["home", "seaweedfs_bucket"])
def test_feedback_sent_to_two_replicas_at_once_is_counted_once(
    start_server, jpeg, store_fixture, request, monkeypatch
):
    store = open_store(request.getfixturevalue(store_fixture))
    clients = [start_server(store=store) for _ in range(2)]
    answer = clients[0].predict_one(jpeg)
    assert clients[0].send_feedback(clients[0].predict_one(jpeg), answer["labels"]).is_success

    barrier, check_exists = threading.Barrier(2), store.exists

    def check_exists_together(key):
        """Make both replicas look for earlier feedback before either writes, unless a lock prevents it."""
        exists = check_exists(key)
        with suppress(threading.BrokenBarrierError):
            barrier.wait(timeout=1)
        return exists

    monkeypatch.setattr(store, "exists", check_exists_together)
    monkeypatch.setattr(limits, "FEEDBACK_TIMEOUT_SECONDS", 120)
    with ThreadPoolExecutor() as pool:
        responses = pool.map(lambda client: client.send_feedback(answer, answer["labels"]), clients)
    assert all(response.is_success for response in responses)
    assert (
        sum(client.read_metric("feedback_total", site="local", verdict="agreed") for client in clients) == 2
    )
