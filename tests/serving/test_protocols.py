"""Each protocol, through KServe's clients and Triton's."""

import asyncio
import base64
import gzip
import io
import json
from dataclasses import asdict
from functools import partial

import grpc
import jsonschema
import numpy as np
import pytest
import tritonclient.http as triton
from cloudevents.http import from_http
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.grpc import grpc_predict_v2_pb2 as messages
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub
from PIL import Image
from tritonclient.utils import InferenceServerException

from otoflow.model.input_filter import ReviewReason

PREDICT_PATH = "/v1/models/otoflow:predict"


def encode_base64(image):
    return base64.b64encode(image).decode()


def infer_over_rest(server, protocol, request):
    async def send_request():
        async with InferenceRESTClient(RESTConfig(protocol=protocol, timeout=120)) as client:
            return await client.infer(server.url, request, "otoflow")

    return asyncio.run(send_request())


def infer_over_grpc(server, request):
    async def send_request():
        options = [("grpc.max_send_message_length", -1)]
        async with InferenceGRPCClient(server.grpc_address, channel_args=options, timeout=120) as client:
            return await client.infer(request)

    return asyncio.run(send_request())


def build_binary_request(elements):
    tensor = InferInput("image", [len(elements)], "BYTES")
    tensor.set_data_from_numpy(np.array(elements, object), binary_data=True)
    return InferRequest("otoflow", [tensor], parameters={"binary_data_output": True})


def build_json_request(elements):
    return InferRequest("otoflow", [InferInput("image", [len(elements)], "BYTES", elements)])


def parse_answers(response):
    return [json.loads(element) for element in response.get_output_by_name("answer").as_numpy()]


def infer_with_triton(server, images, binary=True, **options):
    tensor = triton.InferInput("image", [len(images)], "BYTES")
    tensor.set_data_from_numpy(
        np.array(images if binary else list(map(encode_base64, images)), object), binary
    )
    with triton.InferenceServerClient(server.url.removeprefix("http://"), network_timeout=120) as client:
        return client.infer("otoflow", [tensor], **options)


def post_cloud_event(client, path=PREDICT_PATH, **attributes):
    event = {"specversion": "1.0", "id": "1", "source": "clinic", "type": "ear.captured", **attributes}
    headers = {"content-type": "application/cloudevents+json; charset=utf-8"}
    response = client.post(path, content=json.dumps(event), headers=headers).raise_for_status()
    return from_http(response.headers, response.content).data


def post_gzip(client, images):
    body = gzip.compress(
        json.dumps({"instances": [{"b64": encode_base64(image)} for image in images]}).encode()
    )
    return (
        client.post(PREDICT_PATH, content=body, headers={"content-encoding": "gzip"})
        .raise_for_status()
        .json()
    )


def set_unknown_shape(request):
    request.inputs[0].shape = [-1]
    return request


def build_v1_request(images):
    return {"instances": [{"b64": encode_base64(image)} for image in images]}


def encode_all(images):
    return [encode_base64(image) for image in images]


def post_form(client, images):
    return client.post(PREDICT_PATH, files=[("image", image) for image in images]).raise_for_status().json()


def predict_v2(client, request):
    return parse_answers(infer_over_rest(client.server, "v2", request))


def predict_grpc(client, request):
    return parse_answers(infer_over_grpc(client.server, request))


def predict_triton(client, images, **options):
    result = infer_with_triton(client.server, images, **options)
    return [json.loads(answer) for answer in result.as_numpy("answer")]


TRANSPORTS = {
    "cloud event": lambda client, images: post_cloud_event(client, data=build_v1_request(images))[
        "predictions"
    ],
    "gzip": lambda client, images: post_gzip(client, images)["predictions"],
    "triton deflate": partial(predict_triton, request_compression_algorithm="deflate"),
    "v2 unknown shape": lambda client, images: predict_v2(
        client, set_unknown_shape(build_json_request(encode_all(images)))
    ),
    "grpc raw unknown shape": lambda client, images: predict_grpc(
        client, set_unknown_shape(build_binary_request(images))
    ),
    "v1": lambda client, images: infer_over_rest(client.server, "v1", build_v1_request(images))[
        "predictions"
    ],
    "form": lambda client, images: post_form(client, images)["predictions"],
    "v2": lambda client, images: predict_v2(client, build_json_request(encode_all(images))),
    "v2 binary": lambda client, images: predict_v2(client, build_binary_request(images)),
    "v2 binary base64": lambda client, images: predict_v2(client, build_binary_request(encode_all(images))),
    "grpc": lambda client, images: predict_grpc(client, build_json_request(images)),
    "grpc raw": lambda client, images: predict_grpc(client, build_binary_request(images)),
    "triton": predict_triton,
    "triton json": partial(predict_triton, binary=False),
}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_batch_keeps_its_order_and_a_truncated_image_fails_alone(
    transport, shared_client, sample_images, expected_predictions, model
):
    first, failed_entry, *others = TRANSPORTS[transport](
        shared_client, [sample_images[0], sample_images[0][:2000], *sample_images[1:]]
    )
    assert list(failed_entry) == ["error"] and "damaged" in failed_entry["error"]
    thresholds = {label: decision.threshold for label, decision in model.spec.decisions.items()}
    for answer, prediction in zip([first, *others], expected_predictions, strict=True):
        assert answer == asdict(prediction) | {
            "id": answer["id"],
            "site_drifted": bool(answer["site_drifted"]),
            "thresholds": thresholds,
            "model_version": "1",
        }
    assert len({answer["id"] for answer in (first, *others)}) == 3


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_single_bad_image_is_rejected(transport, shared_client):
    with pytest.raises(Exception, match=r"400|INVALID_ARGUMENT"):
        TRANSPORTS[transport](shared_client, [b"not a picture"])


@pytest.fixture(scope="module")
def large_jpeg():
    noise = np.random.default_rng(0).integers(0, 256, (2400, 2800, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", quality=100)
    assert file.tell() > 12e6
    return file.getvalue()


@pytest.mark.parametrize("transport", ["v1", "form", "v2 binary", "grpc raw", "triton", "gzip"])
def test_a_12_mb_jpeg_is_answered_from_memory(transport, shared_client, large_jpeg, monkeypatch):
    monkeypatch.setattr("tempfile.SpooledTemporaryFile.rollover", lambda _: 1 / 0)
    [answer] = TRANSPORTS[transport](shared_client, [large_jpeg])
    assert answer["needs_review"] and answer["scores"] and not answer["labels"]


@pytest.mark.parametrize("content_type", ["application/octet-stream", "application/x-www-form-urlencoded"])
def test_a_bare_file_needs_no_image_type(content_type, shared_client, large_jpeg):
    assert (
        shared_client.post(
            PREDICT_PATH, content=large_jpeg, headers={"content-type": content_type}
        ).status_code
        == 200
    )


def test_a_cloud_event_carries_a_file_or_a_v2_request(shared_client, sample_images, expected_predictions):
    file_response = post_cloud_event(
        shared_client, data_base64=encode_base64(sample_images[1]), datacontenttype="image/jpeg"
    )
    assert file_response["predictions"][0]["scores"] == expected_predictions[1].scores
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [encode_base64(sample_images[1])]}
    tensor_response = post_cloud_event(shared_client, "/v2/models/otoflow/infer", data={"inputs": [tensor]})
    assert json.loads(tensor_response["outputs"][0]["data"][0])["scores"] == expected_predictions[1].scores


def test_contradictory_frames_are_sent_for_review(shared_client, sample_images):
    normal, _, perforated = (Image.open(io.BytesIO(ear)).convert("RGB") for ear in sample_images)
    normal.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=[perforated])
    answer = shared_client.predict_one(file.getvalue())
    assert (answer["needs_review"], answer["review_reason"], answer["labels"]) == (
        True,
        ReviewReason.CONTRADICTORY_FRAMES,
        [],
    )


def test_tensors_agree_with_the_answers_and_the_metadata(shared_client, sample_images, expected_predictions):
    result = infer_with_triton(shared_client.server, [*sample_images, b"x"], request_id="mine")
    labels = result.get_response()["parameters"]["labels"].split(",")
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("mine", "1")
    scores, findings = result.as_numpy("scores"), result.as_numpy("findings")
    np.testing.assert_allclose(
        scores[:3],
        [[prediction.scores[label] for label in labels] for prediction in expected_predictions],
        rtol=1e-6,
    )
    assert findings[:3].tolist() == [
        [label in prediction.labels for label in labels] for prediction in expected_predictions
    ]
    assert np.isnan(scores[3]).all() and not findings[3].any()
    assert result.as_numpy("needs_review").tolist() == [False, False, False, True]
    for output in shared_client.get("/v2/models/otoflow").json()["outputs"]:
        actual = result.get_output(output["name"])
        assert (actual["datatype"], [-1, *actual["shape"][1:]]) == (output["datatype"], output["shape"])


def test_outputs_and_versions_can_be_named(shared_client, jpeg):
    requested_outputs = [
        triton.InferRequestedOutput("scores", False),
        triton.InferRequestedOutput("findings", True),
    ]
    result = infer_with_triton(shared_client.server, [jpeg], outputs=requested_outputs, model_version="1")
    assert [(output["name"], "data" in output) for output in result.get_response()["outputs"]] == [
        ("scores", 1),
        ("findings", 0),
    ]
    with pytest.raises(InferenceServerException, match="no output 'logits'"):
        infer_with_triton(shared_client.server, [jpeg], outputs=[triton.InferRequestedOutput("logits")])
    with pytest.raises(InferenceServerException, match="version 1 is"):
        infer_with_triton(shared_client.server, [jpeg], model_version="2")


@pytest.mark.parametrize("protocol", ["v1", "v2"])
def test_kserves_own_health_checks(protocol, shared_client):
    async def send_request(url):
        async with InferenceRESTClient(RESTConfig(protocol=protocol, timeout=120)) as client:
            return await client.is_server_live(url), await client.is_model_ready(url, "otoflow")

    assert asyncio.run(send_request(shared_client.server.url)) == (True, True)


def test_health_and_metadata(shared_client):
    with triton.InferenceServerClient(shared_client.server.url.removeprefix("http://")) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("otoflow", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("otoflow", "2")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        assert client.get_model_metadata("otoflow")["versions"] == ["1"]
    assert shared_client.get("/v1/models").json() == {"models": ["otoflow"]}
    assert shared_client.get("/v1/models/otoflow").json() == {"name": "otoflow", "ready": True}

    with grpc.insecure_channel(shared_client.server.grpc_address) as channel:
        stub = GRPCInferenceServiceStub(channel)
        assert stub.ServerLive(messages.ServerLiveRequest()).live
        assert stub.ServerReady(messages.ServerReadyRequest()).ready
        assert stub.ModelReady(messages.ModelReadyRequest(name="otoflow")).ready
        assert stub.ServerMetadata(messages.ServerMetadataRequest()).name == "otoflow"
        metadata = stub.ModelMetadata(messages.ModelMetadataRequest(name="otoflow"))
        assert (metadata.versions, metadata.inputs[0].name) == (["1"], "image")
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            stub.ModelMetadata(messages.ModelMetadataRequest(name="other"))
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            stub.RepositoryModelUnload(messages.RepositoryModelUnloadRequest(model_name="otoflow"))
    assert shared_client.post("/v2/repository/models/otoflow/unload").status_code == 404


@pytest.mark.parametrize(
    "instance",
    [
        lambda image: {"b64": base64.encodebytes(image).decode()},
        lambda image: {"b64": f"data:image/jpeg;base64,{encode_base64(image)}"},
        lambda image: {"b64": base64.urlsafe_b64encode(image).decode().rstrip("=")},
        lambda image: {"image": {"b64": encode_base64(image)}},
    ],
)
def test_base64_variants_are_accepted(instance, shared_client, sample_images, expected_predictions):
    body = json.dumps({"instances": [instance(sample_images[0])]})
    response = shared_client.post(
        PREDICT_PATH, content=body, headers={"content-type": "application/x-www-form-urlencoded"}
    )
    assert response.json()["predictions"][0]["scores"] == expected_predictions[0].scores


def test_explain_gives_a_map_for_each_finding(shared_client, sample_images, expected_predictions):
    async def send_request():
        async with InferenceRESTClient(RESTConfig(timeout=120)) as client:
            instances = [{"b64": encode_base64(image)} for image in (*sample_images, b"x")]
            return await client.explain(shared_client.server.url, "otoflow", {"instances": instances})

    initial_count = shared_client.read_metric("images_total", site="local")
    *explanations, failed_entry = asyncio.run(send_request())["explanations"]
    assert (
        "error" in failed_entry and shared_client.read_metric("images_total", site="local") == initial_count
    )
    for explanation, prediction in zip(explanations, expected_predictions, strict=True):
        assert (explanation["scores"], list(explanation["heat_maps"])) == (
            prediction.scores,
            prediction.labels,
        )
        input_image = Image.open(io.BytesIO(base64.b64decode(explanation["picture"])))
        for heat_map in explanation["heat_maps"].values():
            overlay = Image.open(io.BytesIO(base64.b64decode(heat_map))).convert("RGBA")
            min_alpha, max_alpha = overlay.getchannel("A").getextrema()
            assert overlay.size == input_image.size and min_alpha == 0 and max_alpha > 150


def test_answers_match_the_openapi_document(shared_client, jpeg):
    document = shared_client.get("/openapi.json").json()
    instances = {"instances": [{"b64": encode_base64(jpeg)}, {"b64": "eA=="}]}
    tensor = {"name": "image", "datatype": "BYTES", "shape": [2], "data": [encode_base64(jpeg), "eA=="]}
    bodies = {
        "/v1/models/{name}:predict": instances,
        "/v1/models/{name}:explain": instances,
        "/v1/models/{name}:record": {"instances": instances["instances"][:1]},
        "/v1/models/{name}:feedback": {"id": shared_client.predict_one(jpeg)["id"], "labels": []},
        "/v2/models/{name}/infer": {"inputs": [tensor]},
        "/v2/models/{name}/versions/{version}/infer": {"inputs": [tensor]},
    }

    def validate_schema(values, part, media_type="application/json"):
        schema = part["content"][media_type]["schema"]
        jsonschema.validate(values, schema | {"components": document["components"]})

    for path, operations in document["paths"].items():
        if path == "/metrics":
            continue
        for method in operations.keys() & {"get", "post"}:
            operation = operations[method]
            body = bodies.pop(path) if method == "post" else None
            if body:
                validate_schema(body, operation["requestBody"])
            response = shared_client.request(method, path.format(name="otoflow", version=1), json=body)
            media_type = response.raise_for_status().headers["content-type"]
            validate_schema(response.json(), operation["responses"]["200"], media_type)
            if "{name}" in path:
                response = shared_client.request(method, path.format(name="other", version=1), json=body)
                assert response.status_code == 404
                validate_schema(response.json(), operation["responses"]["4XX"])
    assert not bodies
