from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import otoflow_api
from otoflow.errors import OtoflowError
from otoflow_api.federated import close_run
from otoflow_api.federated_queries import collect_statistics, evaluate_at_sites
from otoflow_api.federation_arguments import index_paths_by_site
from otoflow_cli.commands import federate_output as output
from otoflow_cli.commands.run import RecipeName, print_version
from otoflow_cli.options import TaxonomyFile, create_panel_option
from otoflow_cli.terminal import print_note, show_progress_bars

Unit = StrEnum("Unit", ["patient", "group"])
Strategy = StrEnum("Strategy", ["fedsgd", "fedavg", "fedprox", "otofl"])
_OTHER_MODES_PANEL = "Instead of training"


def federate(
    site: Annotated[
        list[str] | None,
        create_panel_option(
            "A site and its images. Repeat it for each site.", "Sites", metavar="NAME=SOURCE"
        ),
    ] = None,
    labels: Annotated[
        list[str] | None,
        create_panel_option(
            "A site's label file, if it is not its labels.csv.", "Sites", metavar="NAME=FILE"
        ),
    ] = None,
    budget: Annotated[
        float | None,
        create_panel_option(
            "The lifetime ε of a site that this call creates. Required for a new site.", "Sites"
        ),
    ] = None,
    privacy_unit: Annotated[
        Unit | None,
        create_panel_option("What a new site protects. Default: patient.", "Sites", case_sensitive=False),
    ] = None,
    admin_kit: Annotated[
        Path | None,
        create_panel_option(
            "Use a running server and its sites, named as --site NAME.", "Sites", metavar="FOLDER"
        ),
    ] = None,
    epsilon: Annotated[
        float | None,
        create_panel_option(
            "The run's cost to each patient. Default: 8; 1 for --statistics; 2 for --evaluate.", "Privacy"
        ),
    ] = None,
    delta: Annotated[float | None, create_panel_option("Default: 1e-5.", "Privacy")] = None,
    no_privacy: Annotated[
        bool,
        create_panel_option("Add no noise. Every site's policy must allow it.", "Privacy", "--no-privacy"),
    ] = False,
    secure_aggregation: Annotated[
        bool,
        create_panel_option(
            "Mask the sites' sums and share the noise. Every site's policy must allow it.",
            "Privacy",
            "--secure-aggregation",
        ),
    ] = False,
    dry_run: Annotated[
        bool, create_panel_option("Show the cost, and charge nothing.", "Privacy", "--dry-run")
    ] = False,
    requester: Annotated[
        str,
        create_panel_option(
            "Who asks, for each site's ledger. Default: your login name.", "Privacy", metavar="NAME"
        ),
    ] = "",
    purpose: Annotated[str, create_panel_option("Why, for each site's ledger.", "Privacy")] = "",
    strategy: Annotated[
        Strategy | None, create_panel_option("Default: fedsgd.", "Training", case_sensitive=False)
    ] = None,
    rounds: Annotated[
        int | None, create_panel_option("Default: what suits the strategy.", "Training")
    ] = None,
    quorum: Annotated[
        int | None,
        create_panel_option(
            "Go on while this many sites answer. Default: pause for a missing site.", "Training"
        ),
    ] = None,
    settings: Annotated[
        Path | None,
        create_panel_option(
            "Further settings, as YAML.", "Training", metavar="FILE", exists=True, dir_okay=False
        ),
    ] = None,
    first_model: Annotated[
        str, create_panel_option("A version to start from.", "Training", metavar="VERSION")
    ] = "",
    new_cohorts_only: Annotated[
        bool,
        create_panel_option(
            "Use only cohorts that no training run has used.", "Training", "--new-cohorts-only"
        ),
    ] = False,
    start_over: Annotated[
        bool,
        create_panel_option(
            "Do not resume an unfinished run with the same settings.", "Training", "--start-over"
        ),
    ] = False,
    statistics: Annotated[
        bool,
        create_panel_option(
            "Count patients, images and labels, to plan a run.", _OTHER_MODES_PANEL, "--statistics"
        ),
    ] = False,
    evaluate: Annotated[
        str,
        create_panel_option(
            "Score a version or an export at the sites.", _OTHER_MODES_PANEL, metavar="MODEL"
        ),
    ] = "",
    as_json: Annotated[
        bool,
        create_panel_option(
            "Print the result of --statistics or --evaluate as JSON.", _OTHER_MODES_PANEL, "--json"
        ),
    ] = False,
    close: Annotated[
        str,
        create_panel_option(
            "End an unfinished run, and charge only what it released.", _OTHER_MODES_PANEL, metavar="RUN"
        ),
    ] = "",
    recipe: RecipeName = "default",
    taxonomy: TaxonomyFile = None,
) -> None:
    """Train across sites with differential privacy, and register the model as challenger."""
    shared_arguments: dict[str, Any] = {
        "sites": _parse_named_paths(site or [], "--site", needs_path=not admin_kit),
        "labels": _parse_named_paths(labels or [], "--labels"),
        "budget": budget,
        "privacy_unit": privacy_unit and privacy_unit.value,
        "admin_kit": admin_kit,
        "epsilon": epsilon,
        "delta": delta,
        "no_privacy": no_privacy,
        "dry_run": dry_run,
        "quorum": quorum,
        "settings": settings,
        "requester": requester,
        "purpose": purpose,
        "taxonomy": taxonomy,
    }
    training_arguments: dict[str, Any] = {
        "strategy": strategy and strategy.value,
        "rounds": rounds,
        "first_model": first_model,
        "new_cohorts_only": new_cohorts_only,
        "start_over": start_over,
        "secure_aggregation": secure_aggregation,
    }
    if close:
        # The run's other options may stay on the command line: its stored plan overrides them.
        _reject_options(
            "--close", {"statistics": statistics, "evaluate": evaluate, "dry_run": dry_run, "json": as_json}
        )
        with show_progress_bars():
            budget_statuses = close_run(close, admin_kit=admin_kit)
        output.show_closed_run(close, budget_statuses)
    elif statistics:
        _reject_options(
            "--statistics", training_arguments | {"evaluate": evaluate, "json": as_json and dry_run}
        )
        _collect_statistics(shared_arguments | {"recipe": recipe}, as_json)
    elif evaluate:
        _reject_options(
            "--evaluate", training_arguments | {"recipe": recipe != "default", "json": as_json and dry_run}
        )
        _run_evaluation(shared_arguments | {"model": evaluate}, as_json)
    else:
        _reject_options("a training run", {"json": as_json})
        _run_training(shared_arguments | training_arguments | {"recipe": recipe})


def _run_training(arguments: Mapping[str, Any]) -> None:
    with show_progress_bars():
        result = otoflow_api.federate(**arguments)
    if isinstance(result, otoflow_api.Cost):
        output.show_dry_run(result)
    else:
        print_version(result)
        output.show_guarantee(result)


def _collect_statistics(arguments: Mapping[str, Any], as_json: bool) -> None:
    with show_progress_bars():
        result = collect_statistics(**arguments)
    if result.statistics is None:
        output.show_dry_run(result.cost)
        return
    if as_json:
        print(result.statistics.model_dump_json())
    else:
        output.show_statistics(result.statistics)
    print_note(f"The run cost {output.format_cost(result.cost)}.")


def _run_evaluation(arguments: Mapping[str, Any], as_json: bool) -> None:
    with show_progress_bars():
        result = evaluate_at_sites(**arguments)
    if result.evidence is None:
        output.show_dry_run(result.cost)
        return
    if as_json:
        print(result.evidence.model_dump_json())
    else:
        output.show_evaluation(result.spec, result.evidence)
    print_note(f"The run cost {output.format_cost(result.cost)}.")


def _reject_options(mode: str, options: Mapping[str, object]) -> None:
    """Raise if any of `options`, which `mode` does not use, is set."""
    option_names = [f"--{name.replace('_', '-')}" for name, value in options.items() if value]
    if option_names:
        raise OtoflowError(f"{', '.join(option_names)} cannot be used with {mode} here; remove it")


def _parse_named_paths(pairs: Sequence[str], option: str, needs_path: bool = True) -> dict[str, str]:
    return index_paths_by_site((pair.partition("=")[::2] for pair in pairs), option, needs_path)
