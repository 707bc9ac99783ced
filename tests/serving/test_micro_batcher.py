import asyncio
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otoflow_serving import micro_batcher
from otoflow_serving.micro_batcher import MicroBatcher


def create_job(result, stage_count=2):
    for _ in range(stage_count):
        yield
    return 1 / result


@given(st.lists(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3)), max_size=40), max_size=5))
def test_each_request_gets_its_own_results_in_order_whichever_others_fail(requests):
    async def run_requests(batcher):
        calls = (
            batcher.run_jobs(create_job(*job_arguments) for job_arguments in request) for request in requests
        )
        return await asyncio.gather(*calls, return_exceptions=True)

    for request, outcome in zip(requests, asyncio.run(run_requests(MicroBatcher())), strict=True):
        if all(divisor for divisor, _ in request):
            assert outcome == [1 / divisor for divisor, _ in request]
        else:
            assert isinstance(outcome, ZeroDivisionError)


def test_a_single_job_is_not_blocked_by_a_batch_and_a_cancelled_batch_stops(monkeypatch):
    monkeypatch.setattr(micro_batcher, "get_core_count", lambda: 1)
    started_jobs, release = [], threading.Event()

    def create_recording_job(name):
        release.wait(60)
        started_jobs.append(name)
        yield

    async def run_requests(batcher):
        batch = asyncio.gather(batcher.run_jobs(create_recording_job("batch") for _ in range(100_000)))
        single = asyncio.create_task(batcher.run_jobs([create_recording_job("single")]))
        await asyncio.sleep(0)
        release.set()
        await single
        batch.cancel()
        with pytest.raises(asyncio.CancelledError):
            await batch
        await batcher.run_jobs([create_recording_job("last")])

    asyncio.run(run_requests(MicroBatcher()))
    assert started_jobs.index("single") == 2 * micro_batcher.MICRO_BATCH_SIZE
    assert started_jobs[-1] == "last" and len(started_jobs) < 100
