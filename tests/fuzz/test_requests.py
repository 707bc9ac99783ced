"""Mutated requests, sent to a running server over each protocol."""

import base64
import gzip
import json
import socket
from contextlib import suppress
from http.client import HTTPResponse

import grpc
import pytest
from kserve.protocol.grpc.grpc_predict_v2_pb2 import ModelInferRequest

from tests.fuzz.mutations import mutate_bytes, mutate_json, mutate_values, repeat_with_seeds
from tests.fuzz.test_images import IMAGE_FILES

PREDICT_PATH, INFER_PATH = "/v1/models/otoflow:predict", "/v2/models/otoflow/infer"
# A batch gets status 200 even if no image in it can be decoded, so most requests need no inference.
IMAGE_BASE64 = base64.b64encode(b"no picture at all").decode()
TENSOR = {"name": "image", "datatype": "BYTES", "shape": [2]}
OUTPUTS = [
    {"name": "answer", "parameters": {"binary_data": True}},
    {"name": "scores", "parameters": {"a": 1}},
]
V2_REQUEST = {"id": "a", "parameters": {"binary_data_output": False}, "outputs": OUTPUTS}
RAW_TENSOR_BYTES = b"\3\0\0\0abc\1\0\0\0d"
FORM_PART = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\nA: b\r\n\r\nabc\r\n'
FORM_BODY = 2 * FORM_PART + b'--b\r\nContent-Disposition: form-data; name="note"\r\n\r\nabc\r\n--b--\r\n'
JSON_HEADERS = {"content-type": "application/json"}


def check_response(response):
    """Assert that `response` is a success or a client error with a message. Return whether it succeeded."""
    assert response.status_code < 500
    assert response.status_code == 200 or response.json()["error"]
    return response.status_code == 200


@pytest.mark.parametrize(
    ("path", "values"),
    [
        (
            PREDICT_PATH,
            {
                "instances": [
                    {"b64": IMAGE_BASE64},
                    {"image": {"b64": f"data:image/png;base64,{IMAGE_BASE64}"}},
                ]
            },
        ),
        (
            INFER_PATH,
            V2_REQUEST
            | {"inputs": [TENSOR | {"data": [IMAGE_BASE64, IMAGE_BASE64], "parameters": {"a": "b"}}]},
        ),
        (
            PREDICT_PATH,
            {
                "specversion": "1.0",
                "id": "1",
                "source": "a",
                "type": "b",
                "data": {"instances": [{"b64": IMAGE_BASE64}, {"b64": IMAGE_BASE64}]},
            },
        ),
    ],
    ids=["V1", "V2", "CloudEvent"],
)
@repeat_with_seeds(100, min_acceptance_rate=0.1)
def test_json(client, path, values, random, acceptance):
    response = client.post(path, content=mutate_json(random, values), headers=JSON_HEADERS)
    acceptance.record(check_response(response))


@repeat_with_seeds(40, min_acceptance_rate=0.025)
def test_gzip(client, random, acceptance):
    body = gzip.compress(json.dumps({"instances": [{"b64": IMAGE_BASE64}] * 2}).encode(), mtime=0)
    response = client.post(
        PREDICT_PATH, content=mutate_bytes(random, body), headers=JSON_HEADERS | {"content-encoding": "gzip"}
    )
    acceptance.record(check_response(response))


@repeat_with_seeds(100, min_acceptance_rate=0.04)
def test_the_binary_extension(client, random, acceptance):
    values = V2_REQUEST | {"inputs": [TENSOR | {"parameters": {"binary_data_size": len(RAW_TENSOR_BYTES)}}]}
    head, tail = random.choice(
        [
            (mutate_json(random, values), RAW_TENSOR_BYTES),
            (json.dumps(values).encode(), mutate_bytes(random, RAW_TENSOR_BYTES)),
        ]
    )
    length = random.choice([len(head)] * 8 + [0, len(head) - 1, 10**11, -1, "x"])
    response = client.post(
        INFER_PATH, content=head + tail, headers={"inference-header-content-length": str(length)}
    )
    acceptance.record(check_response(response))


@repeat_with_seeds(100, min_acceptance_rate=0.12)
def test_forms(client, random, acceptance):
    content_type = "multipart/form-data; boundary=b" + random.choice(
        ["", "", "; charset=x", "; charset=utf-16", '"', "; a*=x"]
    )
    response = client.post(
        PREDICT_PATH, content=mutate_bytes(random, FORM_BODY), headers={"content-type": content_type}
    )
    acceptance.record(check_response(response))


@repeat_with_seeds(20, min_acceptance_rate=0.15)
def test_raw_image_bodies(client, random, acceptance):
    path = random.choice([PREDICT_PATH, "/v1/models/otoflow:explain"])
    response = client.post(path, content=mutate_bytes(random, random.choice(list(IMAGE_FILES.values()))))
    acceptance.record(check_response(response))


@pytest.fixture(scope="module")
def prediction(shared_client, jpeg):
    return shared_client.predict_one(jpeg)


@repeat_with_seeds(60, min_acceptance_rate=0.015)
def test_feedback_and_baselines(client, prediction, random, acceptance):
    feedback = mutate_json(random, {"id": prediction["id"], "labels": ["normal", "Ear wax"]})
    response = client.post("/v1/models/otoflow:feedback", content=feedback, headers=JSON_HEADERS)
    acceptance.record(check_response(response))
    baseline = mutate_json(random, {"reason": "a", "by": "b"})
    check_response(client.put("/baseline/nowhere", content=baseline, headers=JSON_HEADERS))


@repeat_with_seeds(100, min_acceptance_rate=0.01)
def test_request_lines_and_headers(client, random, acceptance):
    request_line = random.choice(
        [
            f"POST {PREDICT_PATH}?count=1",
            f"POST {INFER_PATH}",
            "GET /page/page.js",
            "GET /",
            "DELETE /baseline/a",
        ]
    )
    extra_header = random.choice(
        ["Authorization: Bearer a", "Range: bytes=0-9,20-", "Origin: http://localhost", "Accept: */*"]
    )
    headers = [extra_header, "Host: localhost", "X-Otoflow-Site: a", "Content-Length: 2"]
    head = "\r\n".join([f"{request_line} HTTP/1.1", *headers])
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=60) as connection:
        connection.sendall(mutate_bytes(random, head.encode()) + b"\r\n\r\n{}")
        connection.settimeout(0.5)
        # The server may wait for a longer body, or disconnect.
        with suppress(ConnectionError, TimeoutError):
            response = HTTPResponse(connection)
            response.begin()
            assert response.status < 500
            acceptance.record(response.status < 400)


@pytest.fixture(scope="module")
def channel(shared_client):
    with grpc.insecure_channel(shared_client.server.grpc_address) as channel:
        yield channel


@repeat_with_seeds(150, min_acceptance_rate=0.1)
def test_grpc(client, channel, random, acceptance):
    tensor = TENSOR | {"parameters": {"a": {"int64_param": 1}}}
    outputs = [{"name": "answer", "parameters": {"binary_data": {"string_param": "a"}}}, {"name": "scores"}]
    values = {"model_name": "otoflow", "model_version": "1", "id": "a", "outputs": outputs} | random.choice(
        [
            {"inputs": [tensor], "raw_input_contents": [RAW_TENSOR_BYTES]},
            {"inputs": [tensor | {"contents": {"bytes_contents": [IMAGE_BASE64.encode(), b"abc"]}}]},
        ]
    )
    message = mutate_bytes(random, ModelInferRequest(**values).SerializeToString())
    with suppress(TypeError, ValueError, OverflowError):  # Protobuf cannot serialize some mutated values.
        message = random.choice(
            [message, ModelInferRequest(**mutate_values(random, values)).SerializeToString()]
        )
    method = random.choice(
        ["ModelInfer"] * 12 + ["ModelMetadata", "ModelReady", "ServerMetadata", "RepositoryModelLoad"]
    )
    try:
        channel.unary_unary(f"/inference.GRPCInferenceService/{method}")(message, timeout=60)
    except grpc.RpcError as error:
        assert error.code().name in (
            "INVALID_ARGUMENT",
            "NOT_FOUND",
            "PERMISSION_DENIED",
            "RESOURCE_EXHAUSTED",
        )
        assert error.details()
    else:
        acceptance.record()
