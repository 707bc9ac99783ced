import hashlib
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from otoflow.cluster.prefetch_weights import list_preset_encoders
from otoflow.config.backbones import find_weights_directory
from otoflow.config.hub_weights import HUB_WEIGHTS
from otoflow.config.recipe import Encoder, Recipe
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.messages import Compatibility
from otoflow.networks.encoder_identity import compute_encoder_id

BACKBONE = "resnet18"
CONTENT = b"weights"


def set_endpoint(monkeypatch, port):
    monkeypatch.setattr(
        "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE",
        f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}",
    )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A server that Hugging Face's client downloads from, into an empty cache. Every file holds CONTENT."""
    state = SimpleNamespace(status=200, paths=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.paths.append(self.path)
            self.send_response(state.status)
            self.send_header("X-Repo-Commit", HUB_WEIGHTS[BACKBONE].revision)
            self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(CONTENT)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client's backoff.
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        set_endpoint(monkeypatch, server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield state
        server.shutdown()


def test_the_pinned_revision_is_downloaded_once(hub, monkeypatch):
    weights = replace(HUB_WEIGHTS[BACKBONE], digest=hashlib.sha256(2 * CONTENT).hexdigest())
    monkeypatch.setitem(HUB_WEIGHTS, BACKBONE, weights)
    directory = find_weights_directory(BACKBONE)
    assert {path.split("/")[4] for path in hub.paths} == {weights.revision}
    hub.paths.clear()
    assert find_weights_directory(BACKBONE) == directory and not hub.paths


def test_the_id_of_a_pinned_encoder_needs_no_weights(hub):
    assert compute_encoder_id.__wrapped__(Encoder(backbone=BACKBONE)).startswith(BACKBONE)
    assert not hub.paths


def test_a_federated_run_still_requires_the_pinned_weights(hub):
    hub.status = 403
    with pytest.raises(OtoflowError, match="could not be downloaded"):
        Compatibility.from_plan(SimpleNamespace(recipe=Recipe(encoder=Encoder(backbone=BACKBONE))))


def test_weights_with_another_digest_are_rejected(hub):
    with pytest.raises(OtoflowError, match=f"expected {HUB_WEIGHTS[BACKBONE].digest}"):
        find_weights_directory(BACKBONE)


@pytest.mark.parametrize(
    ("status", "cause"),
    [(403, r"denied \(HTTP 403\).*HF_TOKEN"), (429, r"rate limit.*429.*retry"), (500, "answered HTTP 500")],
)
def test_each_http_status_has_its_own_remedy(hub, status, cause):
    hub.status = status
    with pytest.raises(OtoflowError, match=cause):
        find_weights_directory(BACKBONE)


def test_an_unreachable_hub_and_offline_mode_are_distinguished(hub, monkeypatch):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        set_endpoint(monkeypatch, closed_socket.getsockname()[1])
        with pytest.raises(OtoflowError, match="cannot be reached"):
            find_weights_directory(BACKBONE)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        with pytest.raises(OtoflowError, match="HF_HUB_OFFLINE is set"):
            find_weights_directory(BACKBONE)


@pytest.mark.parametrize("preset", ["default", "accurate", "method-a"])
def test_the_container_image_holds_the_weights_of_each_pretrained_preset(preset):
    assert Recipe.load(preset).encoder in list_preset_encoders()
