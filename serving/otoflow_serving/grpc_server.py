"""The V2 protocol over gRPC."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from google.protobuf.message import DecodeError
from grpc import StatusCode, aio, stream_unary_rpc_method_handler
from kserve.errors import InvalidInput
from kserve.protocol.grpc import grpc_predict_v2_pb2 as messages
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import add_GRPCInferenceServiceServicer_to_server
from kserve.protocol.grpc.servicer import InferenceServicer

from otoflow_serving import limits, tensors
from otoflow_serving.authentication import CURRENT_CALLER, Authenticator, merge_headers
from otoflow_serving.limits import RequestError
from otoflow_serving.middleware import to_request_error
from otoflow_serving.model import OtoflowDataPlane
from otoflow_serving.prediction_service import PredictionService

_GRPC_STATUS_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    503: StatusCode.UNAVAILABLE,
}


def create_grpc_server(data_plane: OtoflowDataPlane, authenticator: Authenticator) -> aio.Server:
    """Return a gRPC server with no port bound. Call it from the event loop."""
    server = aio.server(
        interceptors=[_AdmissionInterceptor(authenticator, data_plane.model.service)],
        options=[
            ("grpc.max_receive_message_length", limits.MAX_REQUEST_BYTES),
            ("grpc.so_reuseport", 0),
            ("grpc.server_handshake_timeout_ms", int(1000 * limits.HEADER_TIMEOUT_SECONDS)),
            # Otherwise gRPC buffers megabytes of every message that is waiting for a read slot.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", 2 * limits.MAX_METADATA_BYTES),
        ],
        maximum_concurrent_rpcs=2 * limits.MAX_QUEUED_IMAGES,
    )
    add_GRPCInferenceServiceServicer_to_server(_PredictionServicer(data_plane, None), server)
    return server


class _PredictionServicer(InferenceServicer):
    async def ModelReady(self, request: Any, context: Any) -> Any:
        self._data_plane.get_served_model(request.name, request.version)
        return await super().ModelReady(request, context)

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        return messages.ModelMetadataResponse(
            **self._data_plane.get_model_metadata(request.name, request.version)
        )

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        self._data_plane.get_served_model(request.model_name)
        try:
            self.validate_grpc_request(request)
        except InvalidInput as error:
            raise RequestError(str(error)) from None
        infer_request = tensors.parse_grpc_request(request)
        del request  # Otherwise each queued image is in memory twice.
        return (await self._data_plane.model.predict(infer_request)).to_grpc()

    async def RepositoryModelLoad(self, request: Any, context: Any) -> Any:
        raise RequestError("the registry decides what is served; use `otoflow promote`", 403)

    RepositoryModelUnload = RepositoryModelLoad


class _AdmissionInterceptor(aio.ServerInterceptor):
    """Treats each call as a one-message stream, to authenticate and check quotas before reading it."""

    def __init__(self, authenticator: Authenticator, service: PredictionService) -> None:
        self._authenticator = authenticator
        self._metrics = service.metrics
        self._upload_quota = service.upload_quota
        self._read_semaphores: WeakValueDictionary[tuple[str, str], asyncio.Semaphore] = WeakValueDictionary()

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None:
            return None
        call = partial(self._handle_call, handler, handler_call_details.method.rpartition("/")[2])
        return stream_unary_rpc_method_handler(call, response_serializer=handler.response_serializer)

    async def _handle_call(self, handler: Any, method: str, _: object, context: Any) -> Any:
        if method in ("ServerLive", "ServerReady"):
            return await handler.unary_unary(None, context)
        started_at = time.perf_counter()
        status = limits.CLIENT_CLOSED_STATUS
        site = "(none)"
        byte_count = 0
        try:
            metadata = context.invocation_metadata()
            headers = merge_headers((name, value) for name, value in metadata if not name.endswith("-bin"))
            caller = self._authenticator.identify_caller(headers)
            CURRENT_CALLER.set(caller)
            site = caller.site_key
            async with self._hold_read_slot(site, method):
                pending_response, byte_count = await self._read_message(handler, context, site)
            response = await pending_response
            status = 200
            return response
        except Exception as error:
            request_error = to_request_error(error)
            status = request_error.status
            self._metrics.record_error(request_error.kind)
            await context.abort(_GRPC_STATUS_CODES.get(status, StatusCode.INTERNAL), str(request_error))
        finally:
            self._upload_quota.release(site, byte_count)
            if method == "ModelInfer":
                self._metrics.record_request(site, "grpc", status, time.perf_counter() - started_at)

    @asynccontextmanager
    async def _hold_read_slot(self, site: str, method: str) -> AsyncIterator[None]:
        """Hold one of `site`'s read slots, so that one site's stalled uploads block no other site.

        Calls without images have a separate slot. They need one because any message may be large.
        """
        kind, limit = (
            ("uploads", limits.MAX_SITE_GRPC_UPLOADS) if method == "ModelInfer" else ("other call", 1)
        )
        semaphore = self._read_semaphores.setdefault((site, kind), asyncio.Semaphore(limit))
        try:
            async with asyncio.timeout(limits.GRPC_SLOT_TIMEOUT_SECONDS):
                await semaphore.acquire()
        except TimeoutError:
            raise RequestError(f"{site} is at its limit of {limit} {kind}; try again soon", 503) from None
        try:
            yield
        finally:
            semaphore.release()

    async def _read_message(self, handler: Any, context: Any, site: str) -> tuple[Awaitable[Any], int]:
        """Return the handler's awaitable, which holds the only reference to the message, and its bytes."""
        try:
            async with asyncio.timeout(limits.GRPC_UPLOAD_TIMEOUT_SECONDS):
                data = await context.read()
            if data is aio.EOF:  # Also the result when gRPC rejected the message for its size.
                raise RequestError(
                    f"no message came within the limit of {limits.MAX_REQUEST_BYTES} bytes", 413
                )
            self._upload_quota.check_capacity(site, len(data))
            request = handler.request_deserializer(data)
            self._upload_quota.acquire(site, len(data))
            return handler.unary_unary(request, context), len(data)
        except TimeoutError:
            raise RequestError(
                f"the upload took over {limits.GRPC_UPLOAD_TIMEOUT_SECONDS:.0f} s", 408
            ) from None
        except DecodeError as error:
            raise RequestError(f"the message cannot be read: {error}") from None
