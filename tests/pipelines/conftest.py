"""The KFP backend cannot run here, so the real KFP client talks to a server that records its requests."""

import json
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest


@dataclass
class RecordingServer:
    host: str = ""
    request_bodies: dict = field(default_factory=dict)
    """The last POST to each collection."""
    recurring_runs: dict = field(default_factory=dict)
    created_count: int = 0

    def create_response(self, method, url, body):
        """Return the response body. Recurring runs follow `toApiRecurringRun` in kubeflow/pipelines,
        backend/src/apiserver/server/api_converter.go.
        """
        name = url.path.rpartition("/")[2]
        if method == "DELETE":
            del self.recurring_runs[name]
        elif method == "POST":
            self.request_bodies[name] = body
            if name != "recurringruns":
                return {"experiment_id": "e1", "run_id": "r1"}
            self.created_count += 1
            run_id = f"s{self.created_count}"
            self.recurring_runs[run_id] = body | {"recurring_run_id": run_id, "status": f"{body['mode']}D"}
            return self.recurring_runs[run_id]
        elif name == "recurringruns":  # One run per page.
            index = int(parse_qs(url.query).get("page_token", ["0"])[0])
            runs = list(self.recurring_runs.values())[index:]
            return {"recurringRuns": runs[:1], "next_page_token": str(index + 1) if runs[1:] else ""}
        return {}


@pytest.fixture
def start_kubeflow():
    """`start_kubeflow(tls_context=None)` returns a RecordingServer that accepts the token "right"."""
    state = RecordingServer()

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            is_authorized = self.headers["Authorization"] == "Bearer right"
            self.send_response(200 if is_authorized else 401)
            self.end_headers()
            if self.path.startswith("/login"):
                self.wfile.write(b"<p>Log in")
            elif is_authorized:
                self.wfile.write(
                    json.dumps(state.create_response(self.command, urlsplit(self.path), body)).encode()
                )

        do_GET = do_POST = do_DELETE = handle_request

    def start_server(tls_context=None):
        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        state.host = f"{'https' if tls_context else 'http'}://127.0.0.1:{server.server_port}"
        return state

    with ExitStack() as stack:
        yield start_server
