import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from otoflow.errors import OtoflowError
from otoflow_api.central import build_central_arguments
from otoflow_api.federation_arguments import get_default_requester, index_paths_by_site, merge_settings
from otoflow_cli.commands.cluster import DirectoryOption, load_installation_options
from otoflow_cli.commands.ingest import MappingFileOption, RaterOption
from otoflow_cli.commands.run import RecipeName
from otoflow_cli.options import Corrections, Labels, StoredDataset, TaxonomyFile, create_panel_option
from otoflow_cli.terminal import print_note

if TYPE_CHECKING:
    from otoflow_pipelines.submit import KubeflowClient

_CA_FILE_VARIABLE = "KF_PIPELINES_CA_FILE"
_DEFAULT_GPU_TYPE = "nvidia.com/gpu"
_FEDERATED = "The federated pipeline"
_IMAGES = "Container images"


def submit(
    host: Annotated[str, typer.Option(envvar="KF_PIPELINES_ENDPOINT", help="The Pipelines API's address.")],
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="SOURCE...", help="s3://bucket/prefix, for the central pipeline."),
    ] = None,
    namespace: Annotated[str, typer.Option(help="The Kubeflow Profile to run in.")] = "otoflow-pipelines",
    ca_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", envvar=_CA_FILE_VARIABLE, help="A private certificate authority, as PEM."
        ),
    ] = None,
    labels: Labels = None,
    corrections: Corrections = None,
    dataset: StoredDataset = None,
    recipe: RecipeName = "default",
    taxonomy: TaxonomyFile = None,
    mapping: MappingFileOption = None,
    rater: RaterOption = "",
    gpus: Annotated[int, typer.Option(min=0, help="GPUs for fine-tuning and features.")] = 0,
    gpu_type: Annotated[str, typer.Option(help="Their Kubernetes resource name.")] = _DEFAULT_GPU_TYPE,
    node: Annotated[
        list[str] | None, typer.Option(metavar="LABEL=VALUE", help="Where training may run.")
    ] = None,
    schedule: Annotated[str | None, typer.Option(metavar="CRON", help='Retrain, e.g. "0 2 * * 0".')] = None,
    upgrade_schedules: Annotated[
        bool, typer.Option("--upgrade-schedules", help="Only move recurring runs to this release's images.")
    ] = False,
    site: Annotated[
        list[str] | None,
        create_panel_option("A site to train at. Repeat it for each site.", _FEDERATED, metavar="NAME"),
    ] = None,
    epsilon: Annotated[
        float | None, create_panel_option("The run's cost to each patient. Default: 8.", _FEDERATED)
    ] = None,
    settings: Annotated[
        Path | None,
        create_panel_option(
            "The strategy, rounds and other settings, as YAML.",
            _FEDERATED,
            metavar="FILE",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    first_model: Annotated[
        str, create_panel_option("A version to start from.", _FEDERATED, metavar="VERSION")
    ] = "",
    new_cohorts_only: Annotated[
        bool,
        create_panel_option(
            "Use only cohorts that no training run has used.", _FEDERATED, "--new-cohorts-only"
        ),
    ] = False,
    start_over: Annotated[
        bool,
        create_panel_option(
            "Do not resume an unfinished run with the same settings.", _FEDERATED, "--start-over"
        ),
    ] = False,
    requester: Annotated[
        str,
        create_panel_option(
            "Who asks, for each site's ledger. Default: your login name.", _FEDERATED, metavar="NAME"
        ),
    ] = "",
    purpose: Annotated[str, create_panel_option("Why, for each site's ledger.", _FEDERATED)] = "",
    directory: DirectoryOption = None,
    images: Annotated[
        str | None,
        create_panel_option(
            "Where they were pushed. Default: as in the installation.", _IMAGES, metavar="REGISTRY/PATH"
        ),
    ] = None,
    pull_secret: Annotated[
        str | None,
        create_panel_option("Their pull secret. Default: as in the installation.", _IMAGES, metavar="NAME"),
    ] = None,
) -> None:
    """Start the central or federated pipeline on Kubeflow. A bearer token is read from KF_PIPELINES_TOKEN."""
    central_options = {
        "SOURCE": sources,
        "--labels": labels,
        "--corrections": corrections,
        "--dataset": dataset,
        "--mapping": mapping,
        "--rater": rater,
        "--gpus": gpus,
        "--gpu-type": gpu_type != _DEFAULT_GPU_TYPE,
        "--node": node,
    }
    federated_options = {
        "--site": site,
        "--epsilon": epsilon is not None,
        "--settings": settings,
        "--first-model": first_model,
        "--new-cohorts-only": new_cohorts_only,
        "--start-over": start_over,
        "--requester": requester,
        "--purpose": purpose,
    }

    def create_client() -> KubeflowClient:
        return create_kubeflow_client(host, namespace, ca_file, directory, images, pull_secret)

    if upgrade_schedules:
        shared_options = {"--recipe": recipe != "default", "--taxonomy": taxonomy, "--schedule": schedule}
        _reject_options("--upgrade-schedules", central_options | federated_options | shared_options)
        _upgrade_schedules(create_client())
    elif site:
        _reject_options("--site", central_options)
        if schedule and not new_cohorts_only:
            raise OtoflowError(
                "--schedule would charge the same patients' budgets at every run; add --new-cohorts-only"
            )
        arguments = _create_federated_arguments(site, epsilon, settings, recipe, taxonomy) | {
            "first_model": first_model,
            "new_cohorts_only": new_cohorts_only,
            "start_over": start_over,
            "requester": requester or get_default_requester(),
            "purpose": purpose,
        }

        from otoflow_pipelines.federated import federated

        print(create_client().submit_pipeline(federated, arguments, schedule))
    elif sources or dataset:
        _reject_options("SOURCE", federated_options)
        check_s3_addresses(*sources or (), *filter(None, [labels, corrections]))
        arguments = build_central_arguments(
            sources or (),
            labels,
            recipe,
            taxonomy,
            mapping,
            rater,
            gpus,
            corrections=corrections,
            dataset=dataset,
        ) | {
            "accelerator_type": gpu_type,
            "node_selector": _parse_node_selector(node or []),
            "tolerations": [{"key": gpu_type, "operator": "Exists"}] if gpus else [],
        }

        from otoflow_pipelines.central import create_central_pipeline

        print(create_client().submit_pipeline(create_central_pipeline(use_gpu=gpus > 0), arguments, schedule))
    else:
        raise OtoflowError(
            "give a SOURCE such as s3://images/clinic, or --site NAME for each site of a federated run"
        )


def _reject_options(mode: str, values_by_option: Mapping[str, object]) -> None:
    options = [option for option, value in values_by_option.items() if value]
    if options:
        raise OtoflowError(f"{', '.join(options)} cannot be used with {mode}; remove one of them")


def _upgrade_schedules(kubeflow: KubeflowClient) -> None:
    from otoflow_pipelines.recurring_runs import upgrade_recurring_runs

    urls = upgrade_recurring_runs(kubeflow)
    print_note(f"Recurring runs moved to {kubeflow.task_images.image}: {len(urls)}.")
    for url in urls:
        print(url)


def _create_federated_arguments(
    sites: list[str], epsilon: float | None, settings: Path | None, recipe: str, taxonomy: Path | None
) -> dict[str, Any]:
    """Return the federated pipeline's arguments. Files are validated and passed as text, for pods."""
    from otoflow.config.recipe import Recipe
    from otoflow.config.taxonomy import Taxonomy
    from otoflow.flare.certificates import check_site_name

    site_names = index_paths_by_site(((name, "") for name in sites), "--site", False)
    return {
        "sites": [check_site_name(name) for name in site_names],
        "settings": merge_settings(settings, False, {}, epsilon=epsilon).to_yaml(),
        "recipe": Recipe.load(recipe).to_yaml(),
        "taxonomy": Taxonomy.from_file(taxonomy).to_yaml() if taxonomy else "",
    }


def _parse_node_selector(selectors: list[str]) -> dict[str, str]:
    for selector in selectors:
        if "=" not in selector:
            raise OtoflowError(f'--node "{selector}" is not LABEL=VALUE')
    return dict(selector.split("=", 1) for selector in selectors)


def check_s3_addresses(*addresses: str) -> None:
    """Raise OtoflowError unless every address is an s3:// address, which a pod can read."""
    for address in addresses:
        if not address.startswith("s3://"):
            raise OtoflowError(
                f"{address}: a pod cannot read your disk; upload it and give s3://bucket/prefix"
            )


def create_kubeflow_client(
    host: str,
    namespace: str,
    ca_file: Path | None = None,
    directory: Path | None = None,
    images: str | None = None,
    pull_secret: str | None = None,
) -> KubeflowClient:
    """Return a client for the Pipelines API at `host`, with the token in KF_PIPELINES_TOKEN.

    The image is that of `images`, or else OTOFLOW_IMAGE, or else that of the installation in `directory`.
    """
    from otoflow_pipelines.submit import KubeflowClient
    from otoflow_pipelines.task_images import TaskImages

    options = load_installation_options(directory or _get_path_variable("OTOFLOW_CLUSTER"))
    overrides = {"images": images, "pull_secret": pull_secret}
    values = dict(options) | {name: value for name, value in overrides.items() if value is not None}
    task_images = TaskImages.from_options(options.from_values(values, "the options"))
    if images is None and os.environ.get("OTOFLOW_IMAGE"):
        task_images = TaskImages(os.environ["OTOFLOW_IMAGE"], task_images.pull_secret)
    if task_images.has_default_name:
        print_note(
            f"No registry is known, so {task_images.image} must already be on the nodes. To pull it, set "
            "OTOFLOW_CLUSTER to the installation's directory, or give `otoflow submit --images`."
        )
    token = os.environ.get("KF_PIPELINES_TOKEN")
    return KubeflowClient(
        host.rstrip("/"), namespace, task_images, token, ca_file or _get_path_variable(_CA_FILE_VARIABLE)
    )


def _get_path_variable(name: str) -> Path | None:
    return Path(os.environ[name]) if os.environ.get(name) else None
