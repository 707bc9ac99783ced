import http.client
import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest
from kserve.protocol.grpc.grpc_predict_v2_pb2 import (
    ModelInferRequest,
    ModelMetadataRequest,
    ModelReadyRequest,
)
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub
from PIL import Image

from otoflow_serving import limits
from otoflow_serving.authentication import Authenticator

PREDICT_PATH = "/v1/models/otoflow:predict"
INFER_PATH = "/v2/models/otoflow/infer"
TENSOR = {"name": "image", "datatype": "BYTES", "shape": [1], "data": ["eA=="]}
EVENT = {"specversion": "1.0", "id": "1", "source": "clinic", "type": "ear.captured"}


def open_unfinished_upload(client, content_length, sent=b"", site="local"):
    connection = http.client.HTTPConnection(client.server.url.removeprefix("http://"), timeout=60)
    connection.request(
        "POST", PREDICT_PATH, sent, {"Content-Length": str(content_length), "X-Otoflow-Site": site}
    )
    return closing(connection)


def infer_over_grpc(client, **fields):
    with grpc.insecure_channel(client.server.grpc_address) as channel:
        return GRPCInferenceServiceStub(channel).ModelInfer(ModelInferRequest(model_name="otoflow", **fields))


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (PREDICT_PATH, b"", 400, "not JSON"),
        (PREDICT_PATH, b"\xff\xd8\xff", 400, "image/jpeg"),
        (PREDICT_PATH, b"[" * 10_000, 400, "not JSON"),
        (PREDICT_PATH, [], 400, "JSON object"),
        (PREDICT_PATH, {"inputs": []}, 400, "list of instances"),
        (PREDICT_PATH, {"instances": []}, 400, "no image"),
        (PREDICT_PATH, {"instances": [[1, 2]]}, 400, "must look like"),
        (PREDICT_PATH, {"instances": [{"b64": "a"}]}, 400, "not valid base64"),
        (PREDICT_PATH, {"instances": [{"b64": ""}] * 257}, 413, "256 images"),
        (PREDICT_PATH, {"instances": [[0] * 30_000]}, 413, "not pixels"),
        (PREDICT_PATH, b"[" + (b"[" * 1000 + b"]" * 1000 + b",") * 100 + b"0]", 413, "JSON values"),
        ("/v1/models/otoflow:explain", {"instances": [{"b64": ""}] * 33}, 413, "32 images"),
        (PREDICT_PATH, {"specversion": "1.0", "data": {}}, 400, "required attribute id"),
        (PREDICT_PATH, EVENT, 400, "needs either data"),
        (PREDICT_PATH, EVENT | {"data": "text"}, 400, "data must be a JSON object"),
        (INFER_PATH, {"inputs": [TENSOR | {"shape": [-1, 2]}]}, 400, "holds 1 elements"),
        (INFER_PATH, {"inputs": [TENSOR | {"shape": [-1], "data": []}]}, 400, "no image"),
        (INFER_PATH, {"instances": []}, 400, "inputs: Field required"),
        (INFER_PATH, {"inputs": [TENSOR | {"datatype": "FP32"}]}, 400, "datatype BYTES"),
        (INFER_PATH, {"inputs": [TENSOR, TENSOR]}, 400, "one input"),
        (INFER_PATH, {"inputs": [TENSOR | {"shape": [2]}]}, 400, "holds 1 elements"),
        (INFER_PATH, {"inputs": [TENSOR | {"shape": [-1, -1]}]}, 400, "shape"),
        (INFER_PATH, {"inputs": [TENSOR | {"shape": [10**12]}]}, 413, "256 images"),
        (INFER_PATH, {"inputs": [TENSOR | {"parameters": {"binary_data_size": 9}}]}, 400, "binary_data_size"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_an_error_with_its_cause(path, body, status, cause, shared_client):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = shared_client.post(path, content=content, headers={"content-type": "application/json"})
    assert response.status_code == status and cause in response.json()["error"]


def test_grpc_refuses_pixels_and_too_many_files(shared_client):
    for datatype, contents, cause in [
        ("FP32", {"fp32_contents": [0] * 300}, "datatype BYTES"),
        ("BYTES", {"bytes_contents": [b""] * 300}, "256 images"),
    ]:
        with pytest.raises(grpc.RpcError, match=cause):
            infer_over_grpc(
                shared_client, inputs=[{"datatype": datatype, "shape": [1], "contents": contents}]
            )


def test_bad_forms(shared_client):
    assert (
        "-F image=@FILE"
        in shared_client.post(PREDICT_PATH, files={"image": (None, "ear.jpg")}).json()["error"]
    )
    assert shared_client.post(PREDICT_PATH, files=[("image", b"x")] * 300).status_code == 413
    for content_type in ("multipart/form-data", "multipart/form-data; boundary=b"):
        assert (
            shared_client.post(PREDICT_PATH, content=b"x", headers={"content-type": content_type}).status_code
            == 400
        )


@pytest.mark.parametrize(("ending", "status"), [(b"", 400), (b"\r\n--b\r\n", 400), (b"\r\n--b--", 200)])
def test_a_form_needs_its_closing_boundary(shared_client, jpeg, ending, status):
    part = b'--b\r\nContent-Disposition: form-data; name="image"; filename="ear.jpg"\r\n\r\n' + jpeg
    headers = {"content-type": "multipart/form-data; boundary=b"}
    response = shared_client.post(PREDICT_PATH, content=part + b"\r\n" + part + ending, headers=headers)
    assert response.status_code == status
    assert "closing boundary" in response.text or len(response.json()["predictions"]) == 2


def test_too_many_pixels(shared_client):
    buffer = io.BytesIO()
    Image.new("1", (9000, 9000)).save(buffer, "PNG")
    response = shared_client.predict(buffer.getvalue())
    assert response.status_code == 400 and "64 megapixels" in response.json()["error"]


def test_an_oversized_request_is_refused_before_it_is_sent(shared_client):
    with open_unfinished_upload(shared_client, limits.MAX_REQUEST_BYTES + 1) as connection:
        response = connection.getresponse()
        assert response.status == 413 and b"96 MiB" in response.read()


def test_the_size_limit_holds_without_a_stated_length_and_over_grpc(start_server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUEST_BYTES", 2**20)
    client = start_server()
    assert client.post(PREDICT_PATH, content=iter([b" " * 2**19] * 3)).status_code == 413
    with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*1048576"):
        infer_over_grpc(client, raw_input_contents=[bytes(2**21)])


def test_a_grpc_message_is_read_only_after_authentication_and_within_a_timeout(start_server, monkeypatch):
    monkeypatch.setattr(limits, "GRPC_UPLOAD_TIMEOUT_SECONDS", 0.2)
    method, stream_end = "/inference.GRPCInferenceService/ModelInfer", threading.Event()
    for anonymous, cause in {False: "needs a token", True: "upload took over"}.items():
        with grpc.insecure_channel(
            start_server(authenticator=Authenticator(allows_anonymous=anonymous)).server.grpc_address
        ) as channel:
            with pytest.raises(grpc.RpcError, match=cause):
                channel.stream_unary(method)(iter(stream_end.wait, True), timeout=60)
            with pytest.raises(grpc.RpcError, match="cannot be read" if anonymous else cause):
                channel.unary_unary(method)(b"\xff")
    stream_end.set()


def test_stalled_grpc_uploads_block_no_other_site(start_server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SITE_GRPC_UPLOADS", 1)
    monkeypatch.setattr(limits, "GRPC_SLOT_TIMEOUT_SECONDS", 0.1)
    method, stream_end = "/inference.GRPCInferenceService/ServerMetadata", threading.Event()
    with grpc.insecure_channel(start_server().server.grpc_address) as channel:
        stalled = channel.stream_unary(method).future(iter(stream_end.wait, True))
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            while not stalled.done():
                channel.unary_unary(method)(b"")
        assert b"otoflow" in channel.unary_unary(method)(b"", metadata=[("x-otoflow-site", "north")])
        stream_end.set()


def test_grpc_calls_without_images_do_not_wait_behind_uploads(start_server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SITE_GRPC_UPLOADS", 1)
    monkeypatch.setattr(limits, "GRPC_SLOT_TIMEOUT_SECONDS", 0.1)
    method, stream_end = "/inference.GRPCInferenceService/ModelInfer", threading.Event()
    with grpc.insecure_channel(start_server().server.grpc_address) as channel:
        stalled = channel.stream_unary(method).future(iter(stream_end.wait, True))
        try:
            while channel.unary_unary(method).future(b"").code() != grpc.StatusCode.UNAVAILABLE:
                assert not stalled.done()
            stub = GRPCInferenceServiceStub(channel)
            assert stub.ModelReady(ModelReadyRequest(name="otoflow")).ready
            assert stub.ModelMetadata(ModelMetadataRequest(name="otoflow")).versions == ["1"]
        finally:
            stream_end.set()


def test_limits_on_headers_encodings_and_bodies_without_images(shared_client):
    assert shared_client.get("/v2/health/live", headers=[("a", "b")] * 300).status_code == 431
    assert shared_client.post(INFER_PATH, content=b"x", headers={"content-encoding": "br"}).status_code == 415
    assert shared_client.put("/baseline/local", json=[{}] * 30_000).status_code == 413
    host, port = shared_client.server.url.removeprefix("http://").split(":")
    with socket.create_connection((host, port), timeout=60) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\na: ".ljust(limits.MAX_METADATA_BYTES + 1, b"b"))
        assert connection.recv(12) == b"HTTP/1.1 431"


def test_a_stalled_upload_times_out(shared_client, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_PROGRESS_SECONDS", 0.1)
    with open_unfinished_upload(shared_client, 1000, b"{") as connection:
        assert connection.getresponse().status == 408


def test_a_full_queue_refuses_at_once_while_health_answers(start_server, block_inference, jpeg, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SITE_QUEUED_IMAGES", 4)
    client = start_server()
    reached, release = block_inference(client)
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(client.predict, *[jpeg] * 4)
        assert reached.wait(60)
        rejected_response, health = client.predict(jpeg), client.get("/v2/health/ready")
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            infer_over_grpc(
                client, inputs=[{"datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [jpeg]}}]
            )
        release.set()
    assert (rejected_response.status_code, rejected_response.headers["retry-after"], health.status_code) == (
        503,
        "1",
        200,
    )
    assert len(batch.result().json()["predictions"]) == 4
    assert client.predict(jpeg).status_code == 200
    assert client.read_metric("errors_total", kind="overloaded") == 2
