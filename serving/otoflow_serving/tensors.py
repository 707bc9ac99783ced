"""Images and answers as the tensors of the V2 protocol."""

import math
import re
import uuid
from typing import Any

import numpy as np
import orjson
from kserve import InferInput, InferOutput, InferRequest, InferResponse
from kserve.protocol.infer_type import RequestedOutput
from kserve.protocol.rest.v2_datamodels import InferenceRequest, RequestInput
from pydantic import ValidationError

from otoflow.errors import format_validation_error
from otoflow.images.encodings import is_base64
from otoflow_serving import limits
from otoflow_serving.limits import RequestError
from otoflow_serving.prediction_service import ResponseEntry, ServedModel, UploadedExam, UploadedImage
from otoflow_serving.request_parsing import apply_exam_options, decode_base64_image, parse_json, unwrap_event

INPUT_METADATA = [{"name": "image", "datatype": "BYTES", "shape": [-1]}]
_SINGLE_INPUT_MESSAGE = (
    'the request needs one input, "image", of datatype BYTES, with one image file an element'
)


class TensorInput(RequestInput):
    data: list[Any] = []  # noqa: RUF012 (a field's default: the binary extension leaves it out)


class TensorRequest(InferenceRequest):
    inputs: list[TensorInput]


def describe_outputs(labels: int) -> list[dict[str, Any]]:
    """Return the V2 metadata of the output tensors."""
    return [
        {"name": "answer", "datatype": "BYTES", "shape": [-1]},
        {"name": "scores", "datatype": "FP32", "shape": [-1, labels]},
        {"name": "findings", "datatype": "BOOL", "shape": [-1, labels]},
        {"name": "needs_review", "datatype": "BOOL", "shape": [-1]},
    ]


def parse_rest_request(body: bytes, json_length: str | None, model: str) -> InferRequest:
    """Return the V2 request in `body`. KServe's parser decodes binary BYTES as UTF-8, which images are
    not.

    Args:
        json_length: The Inference-Header-Content-Length header: how many leading bytes are JSON.
    """
    if json_length is not None and not re.fullmatch(r"[0-9]{1,12}", json_length):
        raise RequestError(
            f"Inference-Header-Content-Length must be a number of bytes, not {json_length!r:.40}"
        )
    json_end = len(body) if json_length is None else int(json_length)
    try:
        request = TensorRequest.model_validate(unwrap_event(parse_json(body[:json_end])))
    except ValidationError as error:
        raise RequestError(
            f"the request is not a V2 inference request: {format_validation_error(error)}"
        ) from None
    if len(request.inputs) != 1 or request.inputs[0].datatype != "BYTES":
        raise RequestError(_SINGLE_INPUT_MESSAGE)
    binary = memoryview(body)[json_end:]
    if _get_binary_size(request.inputs[0]) != len(binary):
        raise RequestError(f"binary_data_size does not match the {len(binary)} bytes that follow the JSON")
    return InferRequest(
        model,
        [InferInput(tensor.name, tensor.shape, tensor.datatype, tensor.data) for tensor in request.inputs],
        request.id,
        raw_inputs=[binary] if binary else None,
        parameters=request.parameters,
        request_outputs=[RequestedOutput(output.name, output.parameters) for output in request.outputs or ()],
    )


def parse_grpc_request(message: Any) -> InferRequest:
    """Return the V2 request in `message`. Validation is first, as KServe makes an object per element."""
    if len(message.inputs) != 1 or message.inputs[0].datatype != "BYTES":
        raise RequestError(_SINGLE_INPUT_MESSAGE)
    limits.check_batch_size(len(message.inputs[0].contents.bytes_contents) or 1)
    request = InferRequest.from_grpc(message)
    # Plain values, since the protobuf parameters would keep the whole message in memory.
    request.parameters = {
        name: getattr(parameter, value_field)
        for name, parameter in message.parameters.items()
        if (value_field := parameter.WhichOneof("parameter_choice"))
    }
    return request


def get_flag(request: InferRequest, name: str) -> bool:
    """Return the request's boolean parameter `name`, which defaults to False."""
    value = (request.parameters or {}).get(name, False)
    if not isinstance(value, bool):
        raise RequestError(f"the parameter {name} must be true or false, not {value!r:.40}")
    return value


def pop_exams(request: InferRequest) -> list[UploadedExam]:
    """Remove the files from `request`, and return them as its parameters `exam` and `laterality` say."""
    uploads = [UploadedExam([image]) for image in _pop_images(request)]
    return apply_exam_options(
        uploads, get_flag(request, "exam"), (request.parameters or {}).get("laterality")
    )


def _pop_images(request: InferRequest) -> list[UploadedImage]:
    """Remove the images from `request` and return them, so that queued images are in memory once."""
    tensor = request.inputs.pop()
    if len(tensor.shape) > 2 or min(tensor.shape, default=1) < -1 or tensor.shape.count(-1) > 1:
        raise RequestError("the input's shape must be [number of images], or [-1]")
    element_count = math.prod(tensor.shape)
    if element_count >= 0:
        limits.check_batch_size(element_count)
    if tensor._raw_data is None:
        elements = []
        for row in tensor.data:
            elements.extend(row if isinstance(row, list) else [row])
    else:
        elements = _unpack_elements(tensor._raw_data)
    limits.check_batch_size(len(elements))
    # With a dimension of -1, the other dimension must divide the number of elements.
    matches_shape = (
        len(elements) % -element_count == 0 if element_count < 0 else len(elements) == element_count
    )
    if not matches_shape:
        raise RequestError(f"the input's shape is {tensor.shape}, but it holds {len(elements)} elements")
    return [_decode_element(element) for element in elements]


def _decode_element(element: object) -> UploadedImage:
    # Clients written for KServe's parser send base64 even in a binary tensor.
    if isinstance(element, bytes) and not is_base64(element):
        return element
    return decode_base64_image(element)


def build_infer_response(
    request: InferRequest, served_model: ServedModel, site: str, entries: list[ResponseEntry]
) -> InferResponse:
    """Return `entries` as tensors. An unreadable image has an error answer, NaN scores, and needs review."""
    labels = served_model.predictor.get_spec(site).labels
    scores = [entry.get("scores", {}) for entry in entries]
    columns = (
        np.array([orjson.dumps(entry) for entry in entries], object),
        np.array([[row.get(label, np.nan) for label in labels] for row in scores], np.float32),
        np.array([[label in entry.get("labels", ()) for label in labels] for entry in entries]),
        np.array([entry.get("needs_review", True) for entry in entries]),
    )
    tensors = {
        metadata["name"]: InferOutput(metadata["name"], list(column.shape), metadata["datatype"], column)
        for metadata, column in zip(describe_outputs(len(labels)), columns, strict=True)
    }
    requested_outputs = {output.name: output for output in request.request_outputs or ()}
    for name in requested_outputs:
        if name not in tensors:
            raise RequestError(f"there is no output {name!r:.80}; choose from {', '.join(tensors)}")
    use_binary = not request.from_grpc and request.use_binary_outputs  # gRPC always sends raw arrays.
    for output in requested_outputs.values():
        output.parameters = {"binary_data": use_binary} | (output.parameters or {})
    return InferResponse(
        request.id or str(uuid.uuid4()),
        request.model_name,
        [tensors[name] for name in requested_outputs or tensors],
        served_model.version,
        parameters={"labels": ",".join(labels)},
        use_binary_outputs=use_binary,
        requested_outputs=list(requested_outputs.values()),
    )


def _get_binary_size(tensor: TensorInput) -> int:
    size = (tensor.parameters or {}).get("binary_data_size", 0)
    if not isinstance(size, int):
        raise RequestError(f"binary_data_size must be a whole number, not {size!r:.40}")
    return size


def _unpack_elements(data: bytes | memoryview) -> list[bytes]:
    """Return the elements of `data`, each of which has a 4-byte little-endian length prefix."""
    elements: list[bytes] = []
    end = 0
    while end < len(data):
        limits.check_batch_size(len(elements) + 1)
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        elements.append(bytes(data[start:end]))
    if end != len(data):
        raise RequestError(
            "the binary input is not a series of elements, each after its length in four bytes"
        )
    return elements
