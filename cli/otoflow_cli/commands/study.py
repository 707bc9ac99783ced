import json
import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from otoflow.errors import OtoflowError
from otoflow_api import studies
from otoflow_api.federation_arguments import index_paths_by_site
from otoflow_cli.commands.ingest import MappingFileOption, RaterOption
from otoflow_cli.commands.submit import check_s3_addresses, create_kubeflow_client
from otoflow_cli.options import Json, TaxonomyFile, create_panel_option
from otoflow_cli.terminal import print_table, show_progress_bars

if TYPE_CHECKING:
    from otoflow.model.evaluation_results import Estimate
    from otoflow.study.plan import StudyRequest

StudyName = StrEnum("StudyName", ["backbones", "federation", "privacy", "transfer", "leakage"])
_COMMON_PANEL, _BACKBONES_PANEL, _FEDERATION_PANEL = "Every study", "Backbones", "Federation and privacy"
_OPTION_BY_SETTING = {"backbones": "--backbone", "strategies": "--strategy", "epsilons": "--epsilon"}
"""The option for each setting whose option is not `--SETTING`."""


def study(
    name: Annotated[
        StudyName, typer.Argument(metavar="NAME", case_sensitive=False, help=f"{', '.join(StudyName)}.")
    ],
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE...]", help="Directories, zip archives or s3://bucket/prefix."),
    ] = None,
    site: Annotated[
        list[str] | None,
        create_panel_option(
            "A hospital and its images. Repeat it for each.", _COMMON_PANEL, metavar="NAME=SOURCE"
        ),
    ] = None,
    labels: Annotated[
        list[str] | None,
        create_panel_option(
            "A label file for all images, or a site's.", _COMMON_PANEL, metavar="[NAME=]FILE"
        ),
    ] = None,
    recipe: Annotated[
        str | None,
        create_panel_option(
            "Default: default; for backbones, frozen at 128 pixels.", _COMMON_PANEL, metavar="NAME_OR_FILE"
        ),
    ] = None,
    only: Annotated[
        list[str] | None, create_panel_option("Study just these labels.", _COMMON_PANEL, metavar="LABEL,...")
    ] = None,
    folds: Annotated[
        int | None, create_panel_option("Default: 5. With 10, every image is tested.", _COMMON_PANEL)
    ] = None,
    seed: Annotated[
        int | None, create_panel_option("Seeds the folds and client partitions.", _COMMON_PANEL)
    ] = None,
    settings: Annotated[
        Path | None,
        create_panel_option(
            "Further settings, as YAML.", _COMMON_PANEL, metavar="FILE", exists=True, dir_okay=False
        ),
    ] = None,
    backbone: Annotated[
        list[str] | None,
        create_panel_option("Default: the published ones.", _BACKBONES_PANEL, metavar="NAME[=WEIGHTS],..."),
    ] = None,
    picture: Annotated[
        str | None, create_panel_option("For the feature maps.", _BACKBONES_PANEL, metavar="FILE")
    ] = None,
    strategy: Annotated[
        list[str] | None,
        create_panel_option("fedsgd, fedavg, fedprox or otofl.", _FEDERATION_PANEL, metavar="NAME,..."),
    ] = None,
    clients: Annotated[
        int | None, create_panel_option("Default: 25; for privacy, the hospitals.", _FEDERATION_PANEL)
    ] = None,
    active: Annotated[
        int | None, create_panel_option("Clients in a round. Default: four fifths.", _FEDERATION_PANEL)
    ] = None,
    rounds: Annotated[
        int | None, create_panel_option("Default: 50; for privacy, federate's.", _FEDERATION_PANEL)
    ] = None,
    epsilon: Annotated[
        list[str] | None,
        create_panel_option(
            "Default: no noise; for privacy, 1,2,3,5,8,16.", _FEDERATION_PANEL, metavar="E,..."
        ),
    ] = None,
    repeats: Annotated[
        int | None, create_panel_option("Runs at each ε, for privacy. Default: 3.", _FEDERATION_PANEL)
    ] = None,
    secure_aggregation: Annotated[
        bool,
        create_panel_option(
            "Mask private runs and share their noise.", _FEDERATION_PANEL, "--secure-aggregation"
        ),
    ] = False,
    submit: Annotated[
        str | None,
        create_panel_option("Run it on Kubeflow, at this Pipelines API.", "Kubeflow", metavar="HOST"),
    ] = None,
    namespace: Annotated[
        str, create_panel_option("The Profile to run in.", "Kubeflow")
    ] = "otoflow-pipelines",
    taxonomy: TaxonomyFile = None,
    mapping: MappingFileOption = None,
    rater: RaterOption = "",
    gpus: Annotated[int, typer.Option(min=0, help="GPUs for fine-tuning and features.")] = 0,
    as_json: Json = False,
) -> None:
    """Run a comparison on your own images, and write its report. A second run resumes an interrupted one."""
    sites = index_paths_by_site((pair.partition("=")[::2] for pair in site or ()), "--site")
    overrides: dict[str, Any] = {
        "only": _split_values(only),
        "folds": folds,
        "seed": seed,
        "picture": picture,
    }
    overrides |= {"clients": clients, "active": active, "rounds": rounds, "repeats": repeats}
    overrides["secure_aggregation"] = secure_aggregation or None
    overrides["backbones"], weights = _parse_backbones(_split_values(backbone) or [])
    strategies = _split_values([value.lower() for value in strategy or ()])
    epsilons = _split_values(epsilon)
    if name == "privacy":
        overrides |= {"epsilons": epsilons, "strategy": _get_single_value(strategies, "--strategy", name)}
    else:
        overrides |= {"strategies": strategies, "epsilon": _get_single_value(epsilons, "--epsilon", name)}
    options: dict[str, Any] = {
        "sites": sites,
        "labels": _parse_label_files(labels or [], bool(sites)),
        "settings": _merge_settings(name, _read_settings_file(settings), overrides, weights),
    }
    options |= {"recipe": recipe, "taxonomy": taxonomy, "mapping": mapping, "rater": rater, "gpus": gpus}
    if submit:
        print(
            _submit_study(
                studies.create_study_request(name.value, sources or (), **options), submit, namespace, gpus
            )
        )
        return
    with show_progress_bars():
        result = studies.study(name.value, sources or (), **options)
    if as_json:
        print(json.dumps(result.results | {"report": str(result.report), "run_id": result.run_id}))
        return
    header, *rows = (list(map(_format_value, row)) for row in result.table)
    print_table(header, rows)
    print(
        f"\nCells: {result.cells}, of which {result.reused} were finished before. MLflow run: {result.run_id}"
    )
    print(f"Report{' (synthetic)' if result.results['data']['synthetic'] else ''}: {result.report}")


def _format_value(value: str | int | Estimate | None) -> str:
    if value is None:
        return "–"
    if isinstance(value, str | int):
        return str(value)
    return f"{value.value:.3f} ({value.low:.2f} to {value.high:.2f})"


def _split_values(values: list[str] | None) -> list[str] | None:
    """Return the items of an option that may be repeated or comma-separated, or None if there are none."""
    return [item.strip() for value in values or () for item in value.split(",") if item.strip()] or None


def _get_single_value(values: list[str] | None, option: str, name: str) -> str | None:
    if values and len(values) > 1:
        raise OtoflowError(f"the {name} study takes one {option}, not {len(values)}; run it once for each")
    return values[0] if values else None


def _parse_backbones(pairs: list[str]) -> tuple[list[str] | None, dict[str, str | None]]:
    """Return the names in NAME[=WEIGHTS] `pairs`, and the digest of each backbone's weights."""
    from otoflow.config.recipe import Recipe

    names, weights = [], {}
    for name, _, weights_directory in (pair.partition("=") for pair in pairs):
        names.append(name)
        if weights_directory:
            encoder = Recipe.load(
                json.dumps({"encoder": {"backbone": name, "weights": weights_directory}})
            ).encoder
            weights[encoder.backbone] = encoder.weights
    return names or None, weights


def _merge_settings(
    name: str, file_settings: dict[str, Any], options: dict[str, Any], weights: dict[str, str | None]
) -> dict[str, Any]:
    """Return `file_settings` overridden by `options`. An error names the option as it was typed."""
    from otoflow.study.designs import get_design

    design_class = get_design(name)
    option_names = {
        key: _OPTION_BY_SETTING.get(key, f"--{key.replace('_', '-')}")
        for key, value in options.items()
        if value is not None
    }
    unsupported_options = [
        option for key, option in option_names.items() if key not in design_class.model_fields
    ]
    if unsupported_options:
        raise OtoflowError(f"the {name} study takes no {' or '.join(unsupported_options)}")
    values = file_settings | {key: options[key] for key in option_names}
    if weights and isinstance(file_weights := file_settings.get("weights") or {}, dict):
        values["weights"] = file_weights | weights
    try:
        design_class.from_values(values, f"the {name} study")
    except OtoflowError as error:
        setting_pattern = r"(?<=[:;] )(\w+)(\.\d+)?(?=: )"
        raise OtoflowError(
            re.sub(setting_pattern, lambda match: option_names.get(match[1], match[0]), str(error))
        ) from None
    return values


def _parse_label_files(values: list[str], has_named_sites: bool) -> str | dict[str, str] | None:
    if len(values) == 1 and not (has_named_sites and "=" in values[0] and not Path(values[0]).is_file()):
        return values[0]
    return index_paths_by_site((pair.partition("=")[::2] for pair in values), "--labels") or None


def _read_settings_file(file: Path | None) -> dict[str, Any]:
    from otoflow.study.designs.design import RawDesignSettings

    return RawDesignSettings.from_yaml(file.read_bytes(), str(file)).model_dump() if file else {}


def _submit_study(request: StudyRequest, host: str, namespace: str, gpus: int) -> str:
    files = (request.labels, *request.site_labels.values(), getattr(request.create_design(), "picture", None))
    check_s3_addresses(*request.sources, *request.sites.values(), *filter(None, files))

    from otoflow_pipelines.study import study, study_gpu

    arguments = request.model_dump(mode="json") | {"accelerator_count": str(gpus)}
    return create_kubeflow_client(host, namespace).submit_pipeline(study_gpu if gpus else study, arguments)
