from pathlib import Path
from typing import Annotated

import typer

from otoflow_cli.commands.predict import ModelOption

_OptionalPath = Path | None


def serve(
    model: ModelOption = "champion",
    port: Annotated[int, typer.Option(min=0, max=65535, help="For HTTP; 0 takes any free port.")] = 8080,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="For gRPC.", show_default="8081 if it is free")
    ] = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs tokens or --site-header.")] = "127.0.0.1",
    site_header: Annotated[
        str | None, typer.Option(metavar="NAME", help="The header in which your gateway names the site.")
    ] = None,
    certificate: Annotated[
        _OptionalPath, typer.Option(exists=True, dir_okay=False, help="For TLS, as PEM.")
    ] = None,
    key: Annotated[
        _OptionalPath, typer.Option(exists=True, dir_okay=False, help="The certificate's key.")
    ] = None,
) -> None:
    """Serve a model over KServe V1 and V2, with a web page and metrics."""
    from otoflow_serving.process_tuning import begin_startup

    begin_startup()
    from otoflow.model.directory import ModelDirectory
    from otoflow.promotion.alias_watcher import AliasWatcher
    from otoflow.registry.export import get_model_version
    from otoflow.registry.lookup import is_model_path
    from otoflow_serving.launch import ListenOptions, launch_server

    listen_options = ListenOptions(host, port, grpc_port, site_header, certificate, key)
    if is_model_path(model):
        model_directory = ModelDirectory.open(Path(model))
        launch_server(model_directory, get_model_version(model_directory), listen_options)
    else:
        watcher = AliasWatcher(model)
        version, model_directory = watcher.load_initial_version()
        launch_server(model_directory, version, listen_options, watch_model=watcher.watch_alias)
