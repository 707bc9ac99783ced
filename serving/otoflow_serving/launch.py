"""Start-up of the server process."""

import logging
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from otoflow.errors import OtoflowError
from otoflow.model.directory import ModelDirectory
from otoflow.settings import MODEL_NAME
from otoflow.storage.store import open_store
from otoflow_serving.authentication import Authenticator
from otoflow_serving.prediction_service import PredictionService
from otoflow_serving.process_tuning import finish_startup

ModelWatcher = Callable[[Callable[[ModelDirectory, str], None], threading.Event], None]
"""Runs until the event is set, and calls its first argument with each new model and version to serve."""


@dataclass(frozen=True)
class ListenOptions:
    """The addresses, gateway header and TLS files of a server."""

    host: str
    port: int
    grpc_port: int | None
    site_header: str | None
    certificate: Path | None
    key: Path | None


def launch_server(
    model_directory: ModelDirectory,
    version: str,
    listen_options: ListenOptions,
    *,
    name: str = MODEL_NAME,
    watch_model: ModelWatcher | None = None,
) -> None:
    """Serve a model until the process receives a stop signal.

    Args:
        model_directory: The model to serve first.
        version: The `model_version` that responses report.
        listen_options: Where and how to listen.
        name: The model's name in request paths.
        watch_model: Runs in a background thread, and replaces the served model.
    """
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("otoflow", "otoflow_serving"):
        logging.getLogger(package).setLevel(logging.INFO)
    if bool(listen_options.certificate) != bool(listen_options.key):
        raise OtoflowError("TLS needs both a certificate and its key")
    access = Authenticator.for_host(listen_options.host, listen_options.site_header)
    with ThreadPoolExecutor(1) as executor:
        service_future = executor.submit(PredictionService, model_directory, version, open_store())
        # Importing KServe is the slowest step of start-up, so it overlaps with loading the model.
        from otoflow_serving.server import ModelServer, TlsCertificate
    service = service_future.result()

    certificate = (
        TlsCertificate(listen_options.certificate, listen_options.key)
        if listen_options.certificate and listen_options.key
        else None
    )
    server = ModelServer(
        service,
        listen_options.host,
        listen_options.port,
        listen_options.grpc_port,
        authenticator=access,
        name=name,
        certificate=certificate,
    )
    stop_event = threading.Event()

    def on_started() -> None:
        finish_startup()
        print(f"Serving version {version} at {server.url} (gRPC on {server.grpc_address})", flush=True)
        if not (access.allows_anonymous or access.gateway_header or certificate):
            print("Without TLS, tokens and images cross the network unencrypted.", file=sys.stderr)
        if watch_model:
            threading.Thread(target=watch_model, args=(service.swap_model, stop_event), daemon=True).start()

    try:
        with suppress(KeyboardInterrupt):
            server.run(on_started)
    finally:
        stop_event.set()
