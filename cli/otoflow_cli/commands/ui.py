import os
import sys
from typing import Annotated

import typer

from otoflow import settings
from otoflow_cli.terminal import print_note

# The UI's root page is about tracing. These routes are in mlflow/server/js/src/model-registry/routes.ts.
_MODELS_PATH = "/#/models"
_VERSIONS_PATH = f"{_MODELS_PATH}/{settings.MODEL_NAME}"


def ui(port: Annotated[int, typer.Option(min=1, max=65535, help="On loopback.")] = 5000) -> None:
    """Start the MLflow UI, and print the address of the model's versions."""
    from otoflow.registry.direct_reader import describe_registry

    if settings.get_tracking_server_uri():
        print(f"Your MLflow UI is at {describe_registry().rstrip('/')}{_VERSIONS_PATH}")
        return

    from otoflow.registry.client import get_tracking_uri, open_registry

    with open_registry() as client:
        has_model = bool(client.search_registered_models(f"name = '{settings.MODEL_NAME}'"))
    print_note(f"MLflow UI: http://127.0.0.1:{port}{_VERSIONS_PATH if has_model else _MODELS_PATH}")
    options = ["--backend-store-uri", get_tracking_uri(), "--host", "127.0.0.1", "--port", str(port)]
    options += [
        "--workers",
        "1",
        "--artifacts-destination",
        str(settings.get_home_directory() / "mlartifacts"),
    ]
    options += ["--uvicorn-opts", "--log-level warning"]  # Uvicorn would print the root page's address.
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *options], environment)
