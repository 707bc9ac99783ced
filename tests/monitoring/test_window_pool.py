"""Drift across replicas and restarts, on simulated ears and on running servers."""

import threading
import time
from dataclasses import replace
from itertools import cycle, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otoflow.data.synthetic import CAMERAS
from otoflow.model.reference_profile import EAR_SKETCH_VARIANCE
from otoflow.model.summary_features import SKETCH_SIZE, DriftFeatures, SummaryFeatureExtractor
from otoflow.monitoring import drift_monitor, replica_channel, window_store
from otoflow.monitoring.drift import DriftBaseline
from otoflow.monitoring.drift_monitor import DriftMonitor
from otoflow.monitoring.replica_channel import REPLICAS_PREFIX, ReplicaChannel
from otoflow.monitoring.stored_window import BLOCK_EAR_COUNT, StoredWindow
from otoflow.monitoring.window import RecentEarBuffer
from otoflow.monitoring.window_store import WINDOWS_PREFIX
from otoflow.storage.store import open_store
from otoflow_serving.prediction_service import PredictionService
from otoflow_serving.server import ModelServer
from tests.serving.conftest import ServingClient, run_in_background

TIMEOUT_SECONDS = 120


@pytest.fixture(autouse=True)
def long_timeouts(monkeypatch):
    monkeypatch.setattr(drift_monitor, "REPORT_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr(drift_monitor, "STORE_TIMEOUT_SECONDS", TIMEOUT_SECONDS)


@pytest.fixture
def simulate_ears(predictor, monkeypatch):
    """Return a function that draws features around north's reference. Monitors take them as outputs."""
    monkeypatch.setattr(SummaryFeatureExtractor, "extract_drift_features", lambda _, features: features)
    rng, profile = np.random.default_rng(0), predictor.reference.sites["north"]

    def draw_ears(ear_count, quality_shift=0):
        sketches = profile.sketch + rng.normal(
            0, (EAR_SKETCH_VARIANCE / SKETCH_SIZE) ** 0.5, (ear_count, SKETCH_SIZE)
        )
        sketches /= np.linalg.norm(sketches, axis=1, keepdims=True)
        findings = np.array(list(profile.findings.values()))
        return [
            DriftFeatures(sketch, rng.normal(quality_shift, 1, 5) + profile.quality, findings)
            for sketch in sketches
        ]

    return draw_ears


@pytest.fixture
def create_replicas(store, predictor):
    def create_monitors(replica_count, store=store):
        replicas = [DriftMonitor(store) for _ in range(replica_count)]
        for replica in replicas:
            replica.set_model(predictor.spec, predictor.reference)
            replica.synchronize_windows(TIMEOUT_SECONDS)
        return replicas

    return create_monitors


@pytest.fixture
def send_frames(predictor):
    """Return a function that sends frames to replicas in turn, and returns each replica's report."""

    def observe_frames(replicas, frames):
        for frame, replica in zip(frames, cycle(replicas)):
            replica.observe_image("north", predictor.spec, frame)
        for replica in replicas:
            replica.synchronize_windows(TIMEOUT_SECONDS)
        return [replica.compute_reports()["north"] for replica in replicas]

    return observe_frames


def get_scores(report):
    return pytest.approx({name: signal.score for name, signal in report.signals.items()}, abs=1e-4)


def read_stored_window(store):
    (key,) = store.keys(WINDOWS_PREFIX)
    return StoredWindow.from_json(store.read(key), key)


def expire_replicas(store):
    """Delete every heartbeat, as happens a minute after the replicas were killed."""
    store.delete(REPLICAS_PREFIX)


def test_ten_replicas_alert_on_the_same_image_as_one(create_replicas, send_frames, simulate_ears, tmp_path):
    frames = simulate_ears(20, quality_shift=2)
    (expected,) = send_frames(create_replicas(1, open_store(tmp_path / "single")), frames)
    replicas = create_replicas(10)
    assert {report.status for report in send_frames(replicas, frames[:19])} == {"too little data"}
    for report in send_frames(replicas, frames[19:]):
        assert (report.status, report.images, report.ears) == ("drifted", 20, 20)
        assert {name: signal.score for name, signal in report.signals.items()} == get_scores(expected)


def test_one_ear_sent_to_every_replica_is_one_observation(create_replicas, send_frames, simulate_ears):
    for report in send_frames(create_replicas(6), simulate_ears(1, quality_shift=3) * 30):
        assert (report.status, report.images, report.ears) == ("too little data", 30, 1)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5), st.booleans()), max_size=40))
def test_merging_in_any_order_and_repeatedly_gives_one_servers_window(events):
    single_buffer = RecentEarBuffer()
    buffers = [RecentEarBuffer(replica_id=name) for name in "abc"]

    def merge_buffer(source, target):
        for ear in source.get_window().ears:
            target.merge_ear(ear)

    def summarize_ears(buffer):
        return [(ear.last_seen_at, ear.changed_at, ear.frame_count) for ear in buffer.get_window().ears]

    for timestamp, (replica_index, ear_index, is_sent) in enumerate(events):
        features = DriftFeatures(np.eye(1, SKETCH_SIZE, ear_index)[0], np.zeros(5), np.zeros(2))
        for buffer in (single_buffer, buffers[replica_index]):
            buffer.add_frame(features, timestamp)
        if is_sent:
            merge_buffer(buffers[replica_index], buffers[replica_index - 1])
    for buffer in buffers:
        merge_buffer(buffer, buffers[0])
    assert summarize_ears(buffers[0]) == summarize_ears(single_buffer)


def test_a_new_replica_gets_the_window_of_one_that_has_stopped(create_replicas, send_frames, simulate_ears):
    stopped, remaining = create_replicas(2)
    send_frames([stopped, remaining], simulate_ears(23))
    stopped.stop()
    (added,) = create_replicas(1)
    assert [report.ears for report in send_frames([remaining, added], simulate_ears(1))] == [24, 24]


def test_stored_blocks_give_the_scores_of_their_ears(create_replicas, send_frames, simulate_ears, store):
    (expected,) = send_frames(create_replicas(1), simulate_ears(10) * 2)
    expire_replicas(store)
    (report,) = send_frames(create_replicas(1), [])
    assert (report.status, report.images, report.ears) == ("steady", 20, 10)
    assert {name: signal.score for name, signal in report.signals.items()} == get_scores(expected)


def test_ears_accumulate_across_restarts(create_replicas, send_frames, simulate_ears, store):
    for expected_status in ("too little data", "drifted"):
        expire_replicas(store)
        (report,) = send_frames(create_replicas(1), simulate_ears(10, quality_shift=2))
        assert report.status == expected_status


def test_an_alert_survives_a_restart_until_images_refute_it(
    create_replicas, send_frames, simulate_ears, store
):
    send_frames(create_replicas(2), simulate_ears(4, quality_shift=3) * 5)
    assert read_stored_window(store).blocks == ()
    expire_replicas(store)
    replicas = create_replicas(2)
    assert replicas[0].is_drifted("north")
    assert {report.status for report in send_frames(replicas, simulate_ears(19))} == {"drifted"}
    assert {report.status for report in send_frames(replicas, simulate_ears(1))} == {"steady"}
    assert read_stored_window(store).alert is None


def test_a_baseline_takes_every_replicas_ears_and_clears_the_stored_alert(
    create_replicas, send_frames, simulate_ears, store
):
    replicas = create_replicas(3)
    send_frames(replicas, simulate_ears(21, quality_shift=2))
    assert replicas[0].accept_baseline("north", "ana", "new camera").profile.ears >= 18
    assert {report.status for report in send_frames(replicas, [])} == {"steady"}
    expire_replicas(store)
    (restarted,) = create_replicas(1)
    assert send_frames([restarted], [])[0].status == "steady"
    restarted.reset_baseline("north")
    assert send_frames([restarted], [])[0].status == "drifted"


def test_no_write_or_difference_of_writes_reveals_an_ear(create_replicas, send_frames, simulate_ears, store):
    """One ear arrives between writes, with a repeated image, and a baseline is accepted after each."""
    replicas, ears = create_replicas(2), simulate_ears(26)
    block_sums, baseline_sums = set(), []
    for index, ear in enumerate(ears):
        send_frames(replicas, [ear, ears[0]])
        if index >= BLOCK_EAR_COUNT:
            block_sums |= {block.mean.sketch for block in read_stored_window(store).blocks}
        if index >= 20:
            replicas[0].reset_baseline("north")
            replicas[0].accept_baseline("north", "ana", "more ears")
            profile = DriftBaseline.from_json(store.read("monitoring/baselines/north.json"), "").profile
            baseline_sums.append(profile.ears * np.array(profile.sketch))

    sketches = np.array([ear.sketch for ear in ears]).T
    memberships = np.linalg.lstsq(sketches, BLOCK_EAR_COUNT * np.array(list(block_sums)).T)[0].round(3)
    assert set(memberships.flat) == {0, 1}
    assert list(memberships.sum(0)) == [BLOCK_EAR_COUNT] * 5
    assert memberships.sum(1).max() == 1
    for earlier_sum, later_sum in pairwise(baseline_sums):
        weights = np.linalg.lstsq(sketches, later_sum - earlier_sum)[0]
        assert (weights**2).max() < 0.9 * (weights**2).sum()


def test_a_message_needs_the_recipients_key_and_the_replicas_s3_key(any_bucket, monkeypatch):
    store = open_store(any_bucket)
    sender, recipient = ReplicaChannel(store, "model"), ReplicaChannel(store, "model")
    other_model = ReplicaChannel(store, "other")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another account's")
    other_account = ReplicaChannel(store, "model")
    for channel in (recipient, other_model, other_account):
        channel.poll_store()
    peer_ids, _ = sender.poll_store()
    assert peer_ids == {recipient.replica_id}
    for peer_id in (recipient.replica_id, other_account.replica_id):
        sender.send_message(peer_id, b"an embedding")
    assert b"embedding" not in b"".join(map(store.read, store.keys()))
    assert [channel.poll_store()[1] for channel in (recipient, other_account)] == [[b"an embedding"], []]
    assert not any(map(store.read, store.keys()))


def test_a_killed_replicas_objects_expire(store, monkeypatch):
    killed, remaining = ReplicaChannel(store, "model"), ReplicaChannel(store, "model")
    killed.poll_store()
    remaining.send_message(killed.replica_id, b"unread")
    monkeypatch.setattr(replica_channel, "EXPIRY_SECONDS", -1)
    assert remaining.poll_store() == (set(), [])
    remaining.close()
    assert store.keys() == []


def test_a_heartbeat_with_another_public_key_or_time_is_ignored(store):
    peer, replica = ReplicaChannel(store, "model"), ReplicaChannel(store, "model")
    peer.poll_store()
    (key,) = store.keys(REPLICAS_PREFIX)
    name, _, timestamp = key.rpartition(".")
    peer.close()
    future_key = f"{name}.{int(timestamp) + 3600}"
    for altered_key in (key.replace(peer.replica_id, "0" * 64), f"{name}.{int(timestamp) + 1}", future_key):
        store.write(altered_key, b"")
    assert replica.poll_store() == (set(), [])
    assert not store.exists(future_key)


@pytest.mark.parametrize("is_expired", [False, True])
def test_only_another_models_expired_window_is_deleted(
    create_replicas, send_frames, simulate_ears, store, monkeypatch, is_expired
):
    send_frames(create_replicas(1), simulate_ears(BLOCK_EAR_COUNT))
    (key,) = store.keys(WINDOWS_PREFIX)
    other_key = f"{WINDOWS_PREFIX}/other-model/north.json"
    store.write(other_key, store.read(key))
    if is_expired:
        monkeypatch.setattr(window_store, "RETENTION_SECONDS", 0)
    send_frames(create_replicas(1), simulate_ears(1))
    assert store.exists(key)
    assert store.exists(other_key) != is_expired


def test_answers_do_not_wait_for_the_store_and_no_ear_is_lost_in_an_outage(
    create_replicas, send_frames, simulate_ears, store, predictor, monkeypatch
):
    replicas = create_replicas(2)
    outage_ended = threading.Event()

    def fail_after_outage(*_, **__):
        outage_ended.wait()
        raise OSError("the store is down")

    with monkeypatch.context() as patch:
        for method in ("keys", "read", "write"):
            patch.setattr(store, method, fail_after_outage)
        replicas[0].synchronize_windows(0)
        for ear in simulate_ears(20, quality_shift=2):
            replicas[0].observe_image("north", predictor.spec, ear)
        assert replicas[0].is_drifted("north")
        outage_ended.set()
        replicas[0].synchronize_windows(TIMEOUT_SECONDS)
        assert not replicas[0].is_pooled()
    assert [report.ears for report in send_frames(replicas, [])] == [20, 20]
    assert replicas[0].is_pooled()
    assert read_stored_window(store).alert.images == 20


def test_two_servers_on_s3_share_an_alert_that_outlives_both(model, seaweedfs_bucket, generate_ear_images):
    def run_server():
        return run_in_background(ModelServer(PredictionService(model, "1", open_store(seaweedfs_bucket))))

    images = generate_ear_images(replace(CAMERAS["north"], tint=(0.75, 1, 1.25)))
    with run_server() as first, run_server() as second:
        for server, half in ((first, images[:15]), (second, images[15:])):
            with ServingClient(server) as client:
                client.predict(*half).raise_for_status()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not all(server.service.metrics.drift_monitor.is_drifted("local") for server in (first, second)):
            assert time.monotonic() < deadline
            time.sleep(0.1)
    with run_server() as restarted, ServingClient(restarted) as client:
        assert client.read_metric("drift_detected", site="local", signal="blueness") == 1
