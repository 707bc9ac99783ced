"""`otoflow serve` killed while clinicians send feedback."""

import random
import sys
import threading
from contextlib import suppress

import httpx

from otoflow_serving.feedback import FeedbackRepository
from tests.faults.crashes import SEED

pytest_plugins = ["tests.plugins.mlflow_registry"]


def test_confirmed_feedback_and_pending_prediction_ids_survive_sigkill(
    create_tiny_model, run_server_process, find_free_port, store, jpeg
):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    rng = random.Random(SEED)
    command = [sys.executable, "-m", "otoflow_cli", "serve", "--model", create_tiny_model().path]
    command += ["--port", port, "--grpc-port", find_free_port()]
    client = httpx.Client(base_url=f"{url}/v1/models", timeout=120, trust_env=False)
    confirmed_ids, pending_ids = set(), []

    def request_prediction():
        return client.post("/otoflow:predict", files={"image": jpeg}).json()["predictions"][0]["id"]

    def send_feedback(prediction_id):
        client.post("/otoflow:feedback", json={"id": prediction_id, "labels": ["normal"]}).raise_for_status()
        confirmed_ids.add(prediction_id)

    for _ in range(4 if SEED else 2):
        with run_server_process(command, f"{url}/v2/health/ready") as server, suppress(httpx.TransportError):
            for prediction_id in (*pending_ids, request_prediction()):
                send_feedback(prediction_id)
            pending_ids = [request_prediction()]
            threading.Timer(rng.uniform(0, 0.3), server.kill).start()
            while True:
                send_feedback(request_prediction())
    assert {feedback.id for feedback in FeedbackRepository(store)} >= confirmed_ids
    assert len(confirmed_ids) >= 3
