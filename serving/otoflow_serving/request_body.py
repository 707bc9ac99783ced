"""Reads an HTTP request's body within size and time limits, and detects client disconnection."""

import asyncio
import time
import zlib
from collections.abc import Callable

from starlette.types import Message, Receive

from otoflow_serving import limits
from otoflow_serving.limits import RequestError

COMPRESSED_ENCODINGS = ("gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB_HEADER = zlib.MAX_WBITS | 32
_INFLATED_CHUNK_BYTES = 2**20


class BodyReader:
    """An ASGI `receive` that inflates the body, and passes each chunk's length to `reserve_bytes`."""

    def __init__(self, receive: Receive, content_encoding: str, reserve_bytes: Callable[[int], None]) -> None:
        if content_encoding not in ("identity", *COMPRESSED_ENCODINGS):
            raise RequestError(
                f"Content-Encoding {content_encoding!r:.40} is not read; use gzip, or none", 415
            )
        self._receive = receive
        self._reserve_bytes = reserve_bytes
        self._inflater = None if content_encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB_HEADER)
        self._has_pending_output = False
        self._has_more_input = True
        self._received_bytes = self._bytes_at_last_progress = 0
        self._started_at = self._last_progress_at = time.monotonic()
        self._disconnect_watcher: asyncio.Task[None] | None = None
        self.on_disconnect: Callable[[], object] | None = None
        """Called if the client disconnects after the whole body was read."""

    async def __call__(self) -> Message:
        if self._has_pending_output:
            # A small body can inflate to many chunks; other requests run between them.
            await asyncio.sleep(0)
            chunk = self._inflate_chunk(b"")
        else:
            message = await self._receive_before_deadline()
            if message["type"] != "http.request":
                return message
            self._has_more_input = message.get("more_body", False)
            chunk = self._inflate_chunk(message.get("body", b""))
        self._reserve_bytes(len(chunk))
        has_more_body = self._has_more_input or self._has_pending_output
        if not has_more_body and self.on_disconnect:
            self._disconnect_watcher = asyncio.create_task(self._wait_for_disconnect(self.on_disconnect))
        return {"type": "http.request", "body": chunk, "more_body": has_more_body}

    def stop_watching(self) -> None:
        """Stop waiting for the client to disconnect."""
        if self._disconnect_watcher:
            self._disconnect_watcher.cancel()

    async def _wait_for_disconnect(self, callback: Callable[[], object]) -> None:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            callback()

    async def _receive_before_deadline(self) -> Message:
        deadline = min(
            self._started_at + limits.UPLOAD_TIMEOUT_SECONDS,
            self._last_progress_at + limits.UPLOAD_PROGRESS_SECONDS,
        )
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                message = await self._receive()
        except TimeoutError:
            raise RequestError(
                f"the upload sent under {limits.UPLOAD_PROGRESS_BYTES // 2**10} KiB in "
                f"{limits.UPLOAD_PROGRESS_SECONDS:.0f} s, or took over {limits.UPLOAD_TIMEOUT_SECONDS:.0f} s",
                408,
            ) from None
        self._received_bytes += len(message.get("body", b""))
        limits.check_request_bytes(self._received_bytes)
        if self._received_bytes - self._bytes_at_last_progress >= limits.UPLOAD_PROGRESS_BYTES:
            self._bytes_at_last_progress = self._received_bytes
            self._last_progress_at = time.monotonic()
        return message

    def _inflate_chunk(self, data: bytes) -> bytes:
        inflater = self._inflater
        if inflater is None:
            return data
        try:
            chunk = inflater.decompress(inflater.unconsumed_tail + data, _INFLATED_CHUNK_BYTES)
        except zlib.error as error:
            raise RequestError(f"the body does not match its Content-Encoding: {error}") from None
        self._has_pending_output = len(chunk) == _INFLATED_CHUNK_BYTES and not inflater.eof
        if inflater.unused_data or not (inflater.eof or self._has_more_input or self._has_pending_output):
            raise RequestError("the compressed body is truncated, or has data after its end; send it again")
        return chunk
