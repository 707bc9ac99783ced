"""KServe's data plane on sockets that otoflow binds. KServe's `ModelServer` always binds every interface."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import uvicorn
import uvloop
from grpc import aio, ssl_server_credentials
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from otoflow.errors import OtoflowError
from otoflow.monitoring.drift_monitor import DriftMonitor
from otoflow.settings import MODEL_NAME
from otoflow_serving import limits
from otoflow_serving.authentication import Authenticator
from otoflow_serving.grpc_server import create_grpc_server
from otoflow_serving.model import OtoflowDataPlane, OtoflowModel
from otoflow_serving.prediction_service import PredictionService
from otoflow_serving.routes import create_application

GRPC_PORT = 8081
SHUTDOWN_GRACE_SECONDS = 25


@dataclass(frozen=True)
class TlsCertificate:
    """The paths of a PEM certificate chain and its private key."""

    chain: Path
    key: Path


class ModelServer:
    """The HTTP and gRPC servers of one prediction service."""

    def __init__(
        self,
        service: PredictionService,
        host: str = "127.0.0.1",
        port: int = 0,
        grpc_port: int | None = 0,
        *,
        authenticator: Authenticator | None = None,
        name: str = MODEL_NAME,
        certificate: TlsCertificate | None = None,
    ) -> None:
        """Bind the HTTP socket.

        Args:
            port: The HTTP port. 0 selects any free port.
            grpc_port: Like `port`. None selects GRPC_PORT if it is free, and otherwise any free port.
            authenticator: Authenticates callers. The default depends on `host`.
            name: The model's name in request paths.
        """
        self.service = service
        self._authenticator = authenticator or Authenticator.for_host(host)
        self._data_plane = OtoflowDataPlane(OtoflowModel(name, service))
        self._certificate = certificate
        config = uvicorn.Config(
            create_application(self._data_plane, self._authenticator),
            lifespan="off",
            http=_BoundedProtocol,
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=65,  # Longer than a proxy's, as in KServe.
            timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS,
            ssl_certfile=certificate.chain if certificate else None,
            ssl_keyfile=certificate.key if certificate else None,
        )
        try:
            config.load()
        except OSError as error:
            raise OtoflowError(f"the certificate and key are not a matching PEM pair: {error}") from None
        self._http_server = _HttpServer(config)
        self._http_server.drift_monitor = service.metrics.drift_monitor
        self._socket = _create_listening_socket(host, port, "--port")
        self._host, port = self._socket.getsockname()[:2]
        self._grpc_port = grpc_port
        self.url = f"{'https' if certificate else 'http'}://{_format_address(self._host, port)}"
        self.grpc_address = ""

    def run(self, on_started: Callable[[], object] = lambda: None) -> None:
        """Serve until a signal or `stop`, then complete in-flight requests. Call `on_started` once
        listening.
        """
        with self._socket:
            uvloop.run(self._run_servers(on_started))

    def stop(self) -> None:
        self._http_server.should_exit = True

    async def _run_servers(self, on_started: Callable[[], object]) -> None:
        self._http_server.grpc_server = rpc_server = create_grpc_server(self._data_plane, self._authenticator)
        address = _format_address(self._host, self._select_grpc_port())
        if self._certificate:
            key_and_chain = (self._certificate.key.read_bytes(), self._certificate.chain.read_bytes())
            port = rpc_server.add_secure_port(address, ssl_server_credentials([key_and_chain]))
        else:
            port = rpc_server.add_insecure_port(address)
        self.grpc_address = _format_address(self._host, port)
        await rpc_server.start()
        self._http_server.on_started = on_started
        await self._http_server.serve([self._socket])

    def _select_grpc_port(self) -> int:
        """Return the port to bind, or 0 if the default port is in use."""
        port = GRPC_PORT if self._grpc_port is None else self._grpc_port
        try:
            _create_listening_socket(self._host, port, "--grpc-port").close()
        except OtoflowError:
            if self._grpc_port is not None:
                raise
            return 0
        return port


class _HttpServer(uvicorn.Server):
    """Uvicorn handles the signals, so its shutdown also drains gRPC and stores the drift windows."""

    grpc_server: aio.Server
    drift_monitor: DriftMonitor
    on_started: Callable[[], object]

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.drift_monitor.start()
        self.on_started()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.gather(super().shutdown(sockets), self.grpc_server.stop(SHUTDOWN_GRACE_SECONDS))
        await asyncio.to_thread(self.drift_monitor.stop)


class _BoundedProtocol(HttpToolsProtocol):
    """Adds a size limit and a timeout for headers. Uvicorn's httptools protocol has neither."""

    _bytes_since_body = 0
    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        # Data between requests is the next request's headers, or the remainder of a rejected body.
        if self._header_timer is None and (self.cycle is None or self.cycle.response_complete):
            self._start_header_timer()
        self._bytes_since_body += len(data)
        super().data_received(data)
        if self._bytes_since_body > limits.MAX_METADATA_BYTES:
            self.transport.write(b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\n\r\n")
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._cancel_header_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bytes_since_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_since_body = 0
        if self._header_timer:  # A rejected body has ended, and the connection is idle again.
            self._start_header_timer(self.timeout_keep_alive)
        super().on_message_complete()

    def _start_header_timer(self, timeout: float | None = None) -> None:
        self._cancel_header_timer()
        self._header_timer = self.loop.call_later(
            timeout or limits.HEADER_TIMEOUT_SECONDS, self.transport.abort
        )

    def _cancel_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None


def _create_listening_socket(host: str, port: int, option: str) -> socket.socket:
    """Return a listening socket. `option` is the command-line option that an error message names."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        cause = str(error).partition(" (while")[0].rpartition("] ")[2]
        raise OtoflowError(
            f"cannot listen on {_format_address(host, port)} ({cause}); change {option}"
        ) from None


def _format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
