import json
from dataclasses import asdict
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated

import typer

from otoflow import settings
from otoflow.errors import OtoflowError
from otoflow_cli.commands.store_options import S3BucketPrefix, S3Endpoint, S3Networks, parse_store_options
from otoflow_cli.options import Json
from otoflow_cli.terminal import escape_control_characters, print_note

if TYPE_CHECKING:
    from otoflow.cluster.installation import Installation, InstallationOptions

app = typer.Typer(
    help="Check a cluster, and write the platform's manifests and secrets for kubectl.", no_args_is_help=True
)

DirectoryOption = Annotated[
    Path | None,
    typer.Option(
        "--folder",
        envvar="OTOFLOW_CLUSTER",
        help="The installation's directory.",
        show_default="$OTOFLOW_HOME/cluster",
    ),
]


def open_installation(directory: Path | None) -> Installation:
    from otoflow.cluster.installation import Installation

    return Installation(directory or settings.get_home_directory() / "cluster")


def load_installation_options(directory: Path | None) -> InstallationOptions:
    """Return the installation's options, or the defaults if `directory` is None and none exists."""
    installation = open_installation(directory)
    if directory and not installation.exists:
        raise OtoflowError(f"{directory} holds no installation; name the directory of `otoflow cluster init`")
    return installation.options


def create_operator_token(path: Path, name: str) -> str:
    """Add the operator token `name` to the file at `path`, replacing any of that name. Return its secret."""
    from otoflow_serving.tokens import TokenFile

    tokens = TokenFile(path)
    if any(token.name == name for token in tokens.list_tokens()):  # An interrupted command lost its secret.
        tokens.revoke_token(name)
    return tokens.add_token(name, name, operator=True)


def format_apply_command(directory: Path) -> str:
    return f"kubectl apply --server-side -k {quote(str(directory))}"


@app.command()
def init(
    folder: DirectoryOption = None,
    overlay: Annotated[
        str | None, typer.Option(metavar="small|production", help="The sizes.", show_default="small")
    ] = None,
    images: Annotated[
        str | None,
        typer.Option(metavar="REGISTRY/PATH", help="Where you pushed the images.", show_default="otoflow"),
    ] = None,
    owner: Annotated[str | None, typer.Option(metavar="USER", help="Who owns the Kubeflow Profile.")] = None,
    pull_secret: Annotated[
        str | None, typer.Option(metavar="NAME", help="The Secret, in each namespace, that pulls the images.")
    ] = None,
    prometheus_label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="A label by which Prometheus selects monitors and rules. Repeatable.",
            show_default="release=kube-prometheus-stack",
        ),
    ] = None,
    grafana_namespace: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Put the dashboards there, if Grafana reads no other namespace."),
    ] = None,
    s3_endpoint: S3Endpoint = None,
    s3_network: S3Networks = None,
    s3_bucket_prefix: S3BucketPrefix = None,
    buckets_copied: Annotated[
        bool, typer.Option("--buckets-copied", help="Switch to that service, which now has the data.")
    ] = False,
) -> None:
    """Write the installation's directory. A repeated run keeps secrets and omitted options."""
    from otoflow.cluster.monitoring_patches import parse_labels

    installation = open_installation(folder)
    options = {
        "overlay": overlay,
        "images": images,
        "owner": owner,
        "pull_secret": pull_secret,
        "prometheus_labels": parse_labels(prometheus_label) if prometheus_label else None,
        "grafana_namespace": grafana_namespace,
        "external_store": parse_store_options(s3_endpoint, s3_network, s3_bucket_prefix),
    }
    changes = {name: value for name, value in options.items() if value is not None}
    installation.write(create_operator_token, buckets_copied=buckets_copied, **changes)

    from otoflow_pipelines.installed import write_pipelines
    from otoflow_pipelines.task_images import TaskImages

    write_pipelines(installation.directory / "pipelines", TaskImages.from_options(installation.options))
    print_note(
        f"{installation.directory} holds the platform's keys: back it up, and keep it private. Install with:"
    )
    print(format_apply_command(installation.directory))


@app.command()
def check(
    kubeconfig: Annotated[
        Path, typer.Option(metavar="FILE", help="The cluster's kubeconfig. There is no default.")
    ],
    context: Annotated[str | None, typer.Option(help="A context in it, instead of its current one.")] = None,
    directory: DirectoryOption = None,
    gpu_type: Annotated[str, typer.Option(help="The GPUs' Kubernetes resource name.")] = "nvidia.com/gpu",
    as_json: Json = False,
) -> None:
    """Report what a cluster lacks for the installation, and each fix. Nothing is changed."""
    from otoflow.cluster.checks.reader import ClusterReader
    from otoflow.cluster.checks.run import run_checks

    installation = open_installation(directory)
    if not installation.exists:
        print_note(f"{installation.directory} holds no installation, so the default options are checked.")
    results = list(run_checks(ClusterReader(kubeconfig, context), installation.options, gpu_type))
    if as_json:
        print(json.dumps([{"check": name, **asdict(result)} for name, result in results]))
    else:
        for name, result in results:
            print(escape_control_characters(f"{result.status:<8} {name}: {result.detail}"))
            if result.fix:
                print(escape_control_characters(f"{'':<8} fix: {result.fix}"))
    error_count = sum(result.status == "error" for _, result in results)
    if error_count:
        raise OtoflowError(f"errors found: {error_count}; apply their fixes, and check again")


@app.command()
def renew(folder: DirectoryOption = None) -> None:
    """Renew the certificates of the federation server and the coordinator."""
    installation = open_installation(folder)
    print_note(
        f"The new certificates last until {installation.renew_certificates():%F}. Put them to use with:"
    )
    print(format_apply_command(installation.directory))
