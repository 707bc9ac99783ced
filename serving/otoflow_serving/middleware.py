"""ASGI middleware that authenticates each HTTP request and enforces the limits before routing."""

import asyncio
import logging
import time
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from otoflow_serving import limits
from otoflow_serving.authentication import (
    CURRENT_CALLER,
    Authenticator,
    get_bearer_token,
    is_loopback,
    merge_headers,
)
from otoflow_serving.limits import RequestError, SiteQuota
from otoflow_serving.metrics import ServerMetrics
from otoflow_serving.request_body import BodyReader

_PROTOCOL_BY_ROUTE = {
    ":predict": "v1",
    ":explain": "explain",
    ":feedback": "feedback",
    ":record": "record",
    "/infer": "v2",
}
_PUBLIC_PATHS = ("/", "/openapi.json", "/v2/health/live", "/v2/health/ready", "/favicon.ico")
_IMAGE_ROUTES = (":predict", ":explain", ":record", "/infer")
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class AdmissionMiddleware:
    """Authenticates a request, enforces size limits and quotas, and records its metrics."""

    def __init__(
        self, app: ASGIApp, authenticator: Authenticator, metrics: ServerMetrics, upload_quota: SiteQuota
    ) -> None:
        self._app = app
        self._authenticator = authenticator
        self._metrics = metrics
        self._upload_quota = upload_quota

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_at = time.perf_counter()
        status = 0
        site = "(none)"
        reserved_bytes = 0
        path = scope["path"]
        headers = merge_headers(Headers(scope=scope).items()[: limits.MAX_HEADER_COUNT])
        is_public = path in _PUBLIC_PATHS or path.startswith("/page/")

        body_reader: BodyReader | None = None

        def reserve_bytes(byte_count: int) -> None:
            nonlocal reserved_bytes
            _check_body_size(path, reserved_bytes + byte_count)
            self._upload_quota.acquire(site, byte_count)
            reserved_bytes += byte_count

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if body_reader:
                body_reader.stop_watching()
            await send(message)

        try:
            if len(scope["headers"]) > limits.MAX_HEADER_COUNT:
                raise RequestError(f"the request is over the limit of {limits.MAX_HEADER_COUNT} headers", 431)
            if self._authenticator.allows_anonymous and not get_bearer_token(headers) and not is_public:
                _check_origin(headers)
            if path == "/metrics":
                self._authenticator.check_operator(headers)
            elif not is_public:
                caller = self._authenticator.identify_caller(headers)
                site = caller.site_key
                CURRENT_CALLER.set(caller)
            content_length = int(headers.get("content-length", 0))
            _check_body_size(path, content_length)
            self._upload_quota.check_capacity(site, content_length)
            content_encoding = headers.get("content-encoding", "identity").lower()
            body_reader = BodyReader(receive, content_encoding, reserve_bytes)
            await self._run_while_connected(scope, body_reader, send_and_record_status)
        except ClientDisconnect:
            status = limits.CLIENT_CLOSED_STATUS
        except Exception as error:
            response = self._build_error_response(to_request_error(error))
            if not status:
                await response(scope, receive, send_and_record_status)
        finally:
            self._upload_quota.release(site, reserved_bytes)
        if protocol := _get_protocol_label(path, headers):
            self._metrics.record_request(site, protocol, status, time.perf_counter() - started_at)

    async def _run_while_connected(self, scope: Scope, body_reader: BodyReader, send: Send) -> None:
        """Cancel an image request if its client disconnects. Other requests run to completion."""
        cancellation = asyncio.timeout(None)
        if scope["path"].endswith(_IMAGE_ROUTES):
            body_reader.on_disconnect = lambda: cancellation.reschedule(0)
        try:
            async with cancellation:
                await self._app(scope, body_reader, send)
        except TimeoutError:
            if cancellation.expired():
                raise ClientDisconnect from None
            raise
        finally:
            body_reader.stop_watching()

    def _build_error_response(self, error: RequestError) -> JSONResponse:
        self._metrics.record_error(error.kind)
        return JSONResponse({"error": str(error)}, error.status, _HEADERS_BY_STATUS.get(error.status))


def _check_body_size(path: str, byte_count: int) -> None:
    if byte_count > limits.MAX_METADATA_BYTES and not path.endswith(_IMAGE_ROUTES):
        raise RequestError(
            f"this address takes no images, and up to {limits.MAX_METADATA_BYTES // 2**10} KiB", 413
        )
    limits.check_request_bytes(byte_count)


def to_request_error(error: Exception) -> RequestError:
    """Return `error` as a RequestError. An internal error is logged, and its details are withheld."""
    if isinstance(error, RequestError):
        return error.with_traceback(None)  # Its frames reference the upload, in a cycle that is freed late.
    logging.getLogger(__name__).error("A request failed", exc_info=error)
    return RequestError("the server failed; its log has the cause", 500)


def _get_protocol_label(path: str, headers: dict[str, str]) -> str | None:
    """Return the `protocol` label of the request metrics, or None if `path` is not counted."""
    protocol = next((name for suffix, name in _PROTOCOL_BY_ROUTE.items() if path.endswith(suffix)), None)
    is_file = headers.get("content-type", "").startswith(("multipart/", "image/", "video/"))
    return "upload" if protocol == "v1" and is_file else protocol


def _check_origin(headers: dict[str, str]) -> None:
    """Reject cross-origin and DNS-rebinding requests, which an anonymous server would otherwise accept."""
    host = headers.get("host", "localhost")
    try:
        is_local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        is_local = False
    if not is_local:
        raise RequestError(
            f"a request for the host {host!r:.80} needs a token; without one, use localhost", 403
        )
    if headers.get("origin", host).rpartition("//")[2] != host:
        raise RequestError("a page from another address needs a token to call this endpoint", 403)
