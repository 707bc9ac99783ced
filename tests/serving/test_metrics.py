import io
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from otoflow.data.synthetic import Camera, render_ear_image
from otoflow.model.predictor import MICRO_BATCH_SIZE, Predictor
from otoflow.parallel import get_core_count
from otoflow_serving import metrics as module
from otoflow_serving.authentication import Authenticator
from otoflow_serving.metrics import ServerMetrics
from otoflow_serving.tokens import TokenFile


@pytest.fixture(scope="module")
def new_camera():
    findings = ("normal", "earwax_plug", "tympanic_perforation", "acute_otitis_media", "tympanosclerosis")
    return [
        render_ear_image([findings[ear % 5]], ear, camera=Camera(tint=(0.75, 1, 1.25))) for ear in range(30)
    ]


@pytest.fixture
def metrics(store, model):
    serving_metrics = ServerMetrics(store)
    serving_metrics.set_served_model("1", Predictor(model))
    return serving_metrics


def get_samples(metrics, name):
    values = {}
    for family in metrics.registry.collect():
        for sample in family.samples:
            if sample.name == name:
                values[tuple(sample.labels.values())] = sample.value
    return values


def test_a_hundred_requests_count_as_a_hundred(start_server, jpeg):
    client = start_server()
    with ThreadPoolExecutor(8) as callers:
        list(callers.map(client.predict_one, [jpeg] * 100))
    assert client.read_metric("images_total", site="local") == 100
    assert client.read_metric("findings_total", site="local", label="tympanic_perforation") == 100
    assert client.read_metric("stage_seconds_count", stage="infer") == 100
    assert (
        'otoflow_requests_total{code="200",protocol="v1",site="local"} 100.0' in client.get("/metrics").text
    )


def test_the_queue_stage_counts_the_wait_of_a_whole_batch(start_server, block_inference, jpeg):
    client, image_count = start_server(), min(2 * MICRO_BATCH_SIZE * get_core_count() + 16, 256)
    reached, release = block_inference(client)
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(client.predict, *[jpeg] * image_count)
        assert reached.wait(60)
        time.sleep(1)
        release.set()
    assert batch.result().status_code == 200
    assert (
        client.read_metric("stage_seconds_bucket", stage="queue", le="1.0")
        <= MICRO_BATCH_SIZE * get_core_count()
    )


def test_a_flagged_image_counts_towards_review_and_drift(start_server):
    client = start_server()
    Image.new("RGB", (64, 64)).save(blank := io.BytesIO(), "PNG")
    client.predict_one(blank.getvalue())
    assert client.read_metric("reviews_total", site="local", reason="blank") == 1
    assert client.get("/drift").json()["local"]["images"] == 1


def test_callers_cannot_add_sites_without_bound(metrics, monkeypatch):
    monkeypatch.setattr(module, "MAX_SITES", 3)
    for site in (*"abcdefg", "north"):
        metrics.record_request(site, "v1", 200, 0.01)
    counts = {site: count for (site, *_), count in get_samples(metrics, "otoflow_requests_total").items()}
    assert counts == {"a": 1, "b": 1, "c": 1, "(other)": 4, "north": 1}


def test_feedback_counts_each_label_and_ignores_unassessed_labels(metrics):
    metrics.record_feedback("north", ["earwax_plug"], ["earwax_plug", "foreign_body"])
    metrics.record_feedback("north", ["normal"], ["earwax_plug"])
    verdicts = get_samples(metrics, "otoflow_feedback_total")
    labels = get_samples(metrics, "otoflow_feedback_labels_total")
    assert (verdicts["north", "agreed"], verdicts["north", "corrected"]) == (1, 1)
    expected_keys = {("earwax_plug", "confirmed"), ("earwax_plug", "added"), ("normal", "removed")}
    assert {key for key, count in labels.items() if count} == expected_keys


def test_only_the_served_version_is_exported(metrics, model):
    metrics.set_served_model("2", Predictor(model))
    assert get_samples(metrics, "otoflow_model_info") == {("2", "true", "false"): 1}


def test_an_operator_accepts_a_new_camera_from_the_command_line(start_server, cli, new_camera):
    tokens = TokenFile()
    north, south = (
        {"Authorization": f"Bearer {tokens.add_token(site, site)}"} for site in ("north", "south")
    )
    operator = tokens.add_token("ana", "operations", operator=True)
    client = start_server(authenticator=Authenticator(tokens, allows_anonymous=False))

    def run_baseline_command(*arguments, status=0):
        result = cli(
            "baseline", *arguments, "--url", client.server.url, status=status, OTOFLOW_TOKEN=operator
        )
        return result.stdout + result.stderr

    client.predict(*new_camera[:5], headers=north)
    assert "needs 12 different ears" in run_baseline_command(
        "accept", "north", "--reason", "new camera", status=1
    )
    client.predict(*new_camera[5:], headers=north)
    assert "blueness up" in run_baseline_command("show")
    assert client.get("/drift", headers=south).json() == {}
    assert client.put("/baseline/north", json={"reason": "mine"}, headers=north).status_code == 403
    assert client.delete("/baseline/north", headers=north).status_code == 403
    assert client.read_metric("drift_detected", site="north", signal="blueness") == 1

    assert "accepted by ana" in run_baseline_command("accept", "north", "--reason", "new camera")
    assert client.get("/drift", headers=north).json()["north"]["status"] == "steady"
    assert "drifted" in run_baseline_command("reset", "north")
    assert "has no accepted baseline" in run_baseline_command("reset", "north", status=1)


@pytest.mark.parametrize("body", [{}, {"reason": " "}, {"reason": "a\nb"}, {"reason": "x" * 501}])
def test_a_baseline_needs_a_one_line_reason(shared_client, body):
    response = shared_client.put("/baseline/north", json=body)
    assert response.status_code == 400
    assert "reason" in response.json()["error"]


def test_the_command_reports_an_unreachable_endpoint(cli, find_free_port):
    result = cli("baseline", "show", "--url", f"http://127.0.0.1:{find_free_port()}", status=1)
    assert "no otoflow endpoint answers" in result.stderr


def test_an_oversized_baseline_body_is_rejected(shared_client):
    response = shared_client.put("/baseline/north", json=[{}] * 50_000)
    assert response.status_code == 413
