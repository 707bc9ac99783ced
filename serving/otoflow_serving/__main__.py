"""The container's entry point. Its options have the same names as those of KServe's model servers."""

import argparse
import os
import sys
from pathlib import Path

from otoflow.errors import OtoflowError
from otoflow.settings import MODEL_NAME
from otoflow_serving.process_tuning import begin_startup


def main() -> None:
    parser = argparse.ArgumentParser("python -m otoflow_serving", description="Serve a model directory.")
    parser.add_argument("--model_dir", type=Path, default=Path("/mnt/models"))
    parser.add_argument("--model_name", default=MODEL_NAME)
    parser.add_argument("--model_version", default=os.environ.get("OTOFLOW_MODEL_VERSION"))
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--http_port", type=int, default=8080)
    parser.add_argument("--grpc_port", type=int, default=8081)
    parser.add_argument("--site_header", help="the header in which an authenticating gateway names the site")
    parser.add_argument("--ssl_certfile", type=Path)
    parser.add_argument("--ssl_keyfile", type=Path)
    arguments = parser.parse_args()
    # KServe parses sys.argv when it is imported, and exits on an abbreviation that is ambiguous to it.
    del sys.argv[1:]

    begin_startup()
    from otoflow.model.directory import ModelDirectory
    from otoflow.registry.export import get_model_version
    from otoflow_serving.launch import ListenOptions, launch_server

    listen_options = ListenOptions(
        arguments.host,
        arguments.http_port,
        arguments.grpc_port,
        arguments.site_header,
        arguments.ssl_certfile,
        arguments.ssl_keyfile,
    )
    try:
        model_directory = ModelDirectory.open(arguments.model_dir)
        launch_server(
            model_directory,
            arguments.model_version or get_model_version(model_directory),
            listen_options,
            name=arguments.model_name,
        )
    except OtoflowError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
