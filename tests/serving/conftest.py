import base64
import threading
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from otoflow.data.synthetic import render_ear_image
from otoflow.model.predictor import Predictor
from otoflow.storage.store import open_store
from otoflow_serving.prediction_service import PredictionService
from otoflow_serving.server import ModelServer


@contextmanager
def run_in_background(server):
    started = threading.Event()
    thread = threading.Thread(target=server.run, args=(started.set,), daemon=True)
    thread.start()
    try:
        while not started.wait(0.1):
            assert thread.is_alive()
        yield server
    finally:
        server.stop()
        thread.join()


class ServingClient(httpx.Client):
    def __init__(self, server, **options):
        super().__init__(base_url=server.url, timeout=120, trust_env=False, **options)
        self.server = server

    def predict(self, *images, verb="predict", **options):
        instances = [{"b64": base64.b64encode(image).decode()} for image in images]
        return self.post(f"/v1/models/otoflow:{verb}", json={"instances": instances}, **options)

    def predict_one(self, image, **options):
        return self.predict(image, **options).raise_for_status().json()["predictions"][0]

    def send_feedback(self, answer, labels, **options):
        return self.post(
            "/v1/models/otoflow:feedback", json={"id": answer["id"], "labels": labels}, **options
        )

    def read_metric(self, name, **labels):
        return self.server.service.metrics.registry.get_sample_value(f"otoflow_{name}", labels) or 0


@pytest.fixture(scope="session")
def shared_client(model, tmp_path_factory):
    """A client of a shared server, for tests that do not change its state."""
    service = PredictionService(model, "1", open_store(tmp_path_factory.mktemp("serving")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTOFLOW_HOME", str(tmp_path_factory.mktemp("serving-home")))
        server = ModelServer(service)
    with run_in_background(server), ServingClient(server) as client:
        yield client


@pytest.fixture
def start_server(model, store):
    """Yield a function that starts a server in the test's home directory, and returns its client."""
    with ExitStack() as stack:

        def create_server(model_directory=model, store=store, client=None, **options):
            server = stack.enter_context(
                run_in_background(ModelServer(PredictionService(model_directory, "1", store), **options))
            )
            return stack.enter_context(ServingClient(server, **client or {}))

        yield create_server


@pytest.fixture(scope="session")
def sample_images():
    return [render_ear_image([label], ear=11) for label in ("normal", "earwax_plug", "tympanic_perforation")]


@pytest.fixture(scope="session")
def expected_predictions(model, sample_images):
    """The library's predictions for the sample images."""
    predictions = list(map(Predictor(model).predict, sample_images))
    assert len({tuple(prediction.labels) for prediction in predictions}) == len(sample_images)
    return predictions


@pytest.fixture
def block_inference(monkeypatch):
    """Yield a function that blocks a server's inference until `release` is set. The first image sets
    `reached`.
    """
    release = threading.Event()
    reached = threading.Event()

    def block_workers(client):
        predictor = client.server.service.served_model.predictor
        run_network = predictor.run_inference

        def run_after_release(pixels):
            reached.set()
            release.wait(120)
            return run_network(pixels)

        monkeypatch.setattr(predictor, "run_inference", run_after_release)
        return reached, release

    yield block_workers
    release.set()
