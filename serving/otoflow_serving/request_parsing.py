"""Parses the bodies of `:predict` and `:explain`: V1 JSON, a multipart form, or a raw file."""

import io
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import pybase64
from pydantic_core import from_json
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from otoflow.errors import OtoflowError
from otoflow.images.encodings import decode_base64
from otoflow.images.laterality import InvalidExamError, parse_laterality
from otoflow.images.limits import UnreadableImageError
from otoflow.serialization import ImmutableModel
from otoflow_serving import cloud_events, limits
from otoflow_serving.limits import RequestError
from otoflow_serving.prediction_service import UploadedExam, UploadedImage

_INSTANCE_EXAMPLE = '{"b64": "<the image file in base64>"}'


async def parse_request_exams(
    request: Request, is_one_exam: bool, laterality: str | None
) -> list[UploadedExam]:
    """Return the exams in `request`, in order, with an error in place of each malformed file."""
    return apply_exam_options(await _parse_body(request), is_one_exam, laterality)


def apply_exam_options(
    uploads: list[UploadedExam], is_one_exam: bool, laterality: object
) -> list[UploadedExam]:
    """Return `uploads` with the request's `laterality`, and joined into one if `is_one_exam`."""
    if not is_one_exam and laterality is None:
        return uploads
    exams = []
    for group in [uploads] if is_one_exam else [[upload] for upload in uploads]:
        try:
            sides = set(map(parse_laterality, [laterality, *(upload.laterality for upload in group)])) - {
                None
            }
        except InvalidExamError as error:
            raise RequestError(str(error)) from None
        if len(sides) > 1:
            raise RequestError("one exam has the laterality left and right; send each ear as its own exam")
        exams.append(
            UploadedExam([file for upload in group for file in upload.files], next(iter(sides), None))
        )
    return exams


async def _parse_body(request: Request) -> list[UploadedExam]:
    content_type = request.headers.get("content-type", "").lower()
    if content_type.startswith("multipart/form-data"):
        return [UploadedExam([file]) for file in await _parse_form_files(request)]
    body = await read_body(request)
    if "json" not in content_type and not body[:100].lstrip().startswith((b"{", b"[")):
        return [UploadedExam([body])]
    values = parse_json(body)
    del body  # The raw body, the parsed JSON and the decoded images are never all in memory at once.
    instances = unwrap_event(values).get("instances")
    if not isinstance(instances, list):
        raise RequestError(f'the request needs a list of instances: {{"instances": [{_INSTANCE_EXAMPLE}]}}')
    limits.check_batch_size(len(instances))
    return [_parse_instance(instance) for instance in instances]


def unwrap_event(values: dict[str, Any]) -> dict[str, Any]:
    """Return the request in a structured CloudEvent, or `values` if they are not one."""
    if not cloud_events.is_event(values):
        return values
    cloud_events.check_event(values)
    if "data_base64" in values:
        if "json" not in str(values.get("datacontenttype")):
            return {"instances": [{"b64": values["data_base64"]}]}
        data = decode_base64_image(values["data_base64"])
        if isinstance(data, UnreadableImageError):
            raise RequestError("the CloudEvent's data_base64 is not valid base64")
        return parse_json(data)
    if not isinstance(values["data"], dict):
        raise RequestError("the CloudEvent's data must be a JSON object")
    return values["data"]


async def read_body(request: Request) -> bytes:
    """Return the body. Unlike `request.body()`, it caches no copy while the images are queued."""
    body = io.BytesIO()
    async for chunk in request.stream():
        body.write(chunk)
    return body.getvalue()


async def parse_validated_body[Body: ImmutableModel](
    request: Request, model_type: type[Body], name: str
) -> Body:
    """Return the JSON body validated as `model_type`. `name` identifies it in error messages."""
    values = parse_json(await request.body())
    try:
        return model_type.from_values(values, name)
    except OtoflowError as error:
        raise RequestError(str(error)) from None


def parse_json(body: bytes) -> dict[str, Any]:
    """Return the JSON object in `body`, or raise RequestError."""
    _check_json_value_count(body)
    try:
        values = from_json(body, allow_inf_nan=False, cache_strings=False)  # orjson would copy it first.
    except ValueError as error:
        raise RequestError(
            f"the request is not JSON ({error}); a bare file needs a Content-Type such as image/jpeg"
        ) from None
    if not isinstance(values, dict):
        raise RequestError("the request must be a JSON object")
    return values


def decode_base64_image(text: object) -> UploadedImage:
    """Return the image file, or the error for its entry."""
    if not isinstance(text, str | bytes):
        return UnreadableImageError("the image must be given as base64 text")
    with suppress(ValueError):
        return pybase64.b64decode(text, validate=True)  # Standard base64 decodes without a copy.
    try:
        return decode_base64(text)
    except UnreadableImageError as error:
        return UnreadableImageError(str(error))  # A new exception, whose traceback does not reference `text`.


def _check_json_value_count(body: bytes) -> None:
    """Limit the number of JSON values, which take far more memory parsed than as text.

    `bytes.find` skips base64 much faster than `bytes.count` does.
    """
    value_count = 0
    for delimiter in b",[{":
        index = body.find(delimiter)
        while index >= 0:
            value_count += 1
            if value_count > limits.MAX_JSON_VALUES:
                limit = f"{limits.MAX_JSON_VALUES} JSON values"
                raise RequestError(f"the request is over the limit of {limit}; send files, not pixels", 413)
            index = body.find(delimiter, index + 1)


def _parse_instance(instance: object) -> UploadedExam:
    if not isinstance(instance, dict):
        return UploadedExam([_parse_file(instance)])
    try:
        laterality = parse_laterality(instance.pop("laterality", None))
    except InvalidExamError as error:
        return UploadedExam([UnreadableImageError(str(error))])
    files = instance.get("exam")
    if not isinstance(files, list) or not files:
        return UploadedExam([_parse_file(instance)], laterality)
    limits.check_batch_size(len(files))
    return UploadedExam(list(map(_parse_file, files)), laterality)


def _parse_file(instance: object) -> UploadedImage:
    if isinstance(instance, dict) and "b64" not in instance and len(instance) == 1:
        [instance] = instance.values()  # A named input, as in KServe's {"image": {"b64": ...}}.
    if isinstance(instance, dict) and "b64" in instance:
        return decode_base64_image(instance["b64"])
    return UnreadableImageError(f"an instance must look like {_INSTANCE_EXAMPLE}")


class _StrictFormParser(MultiPartParser):
    """Rejects a truncated form. Starlette's parser accepts one, and drops its last part."""

    def __init__(self, request: Request) -> None:
        super().__init__(
            request.headers, self._iterate_chunks(request), max_files=limits.MAX_BATCH_IMAGES + 1
        )
        self.spool_max_size = limits.MAX_REQUEST_BYTES  # Otherwise a large image is spooled to disk.
        self._has_ended = False

    def on_end(self) -> None:
        self._has_ended = True

    async def _iterate_chunks(self, request: Request) -> AsyncGenerator[bytes]:
        async for chunk in request.stream():
            yield chunk
        if not self._has_ended:
            raise MultiPartException("it ends before its closing boundary; send it again, whole")


async def _parse_form_files(request: Request) -> list[UploadedImage]:
    try:
        form = await _StrictFormParser(request).parse()
    except (MultiPartException, ValueError) as error:
        if "Too many files" in str(error):
            limits.check_batch_size(limits.MAX_BATCH_IMAGES + 1)
        raise RequestError(f"the form cannot be read: {error}") from None
    files: list[UploadedImage] = [
        await part.read() for _, part in form.multi_items() if isinstance(part, UploadFile)
    ]
    await form.close()
    if not files:
        raise RequestError("the form holds no file; with curl, write -F image=@FILE")
    return files
