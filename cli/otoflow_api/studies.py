"""Comparisons on your own data."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otoflow_api.central import build_central_arguments
from otoflow_api.federation_arguments import index_paths_by_site
from otoflow_api.paths import Address
from otoflow_api.process import log, run_in_dedicated_process

if TYPE_CHECKING:
    from otoflow.model.evaluation_results import Estimate
    from otoflow.study.plan import StudyRequest


@dataclass(frozen=True)
class Studied:
    """A finished study."""

    report: Path
    """Its directory also holds results.json, results.csv and the plots."""
    results: dict[str, Any]
    """The contents of results.json."""
    table: "list[list[str | int | Estimate | None]]"
    """The report's first table, with its header."""
    run_id: str
    """The id of the MLflow run."""
    cells: int
    reused: int
    """The number of cells whose results were already stored."""


@run_in_dedicated_process
def study(
    name: str,
    sources: Address | Iterable[Address] = (),
    *,
    sites: Mapping[str, Address] | None = None,
    labels: Address | Mapping[str, Address] | None = None,
    recipe: Address | None = None,
    taxonomy: Address | None = None,
    mapping: Address | None = None,
    rater: str = "",
    settings: Mapping[str, Any] | None = None,
    gpus: int = 0,
) -> Studied:
    """Run a study, or what is left of it, and write its report.

    Args:
        name: backbones, federation, privacy, transfer or leakage.
        sources: As for `ingest`. Each is a hospital, unless its label file has a site column.
        sites: Further sources, each under its hospital's name.
        labels: One label file for all the images, or each site's by its name.
        recipe: A preset's name, a YAML file, or YAML. Default: the study's own.
        settings: The study's settings, such as {"folds": 10}.
        gpus: GPUs for fine-tuning. One of them also extracts features.

    The other arguments are those of `ingest`.
    """
    request = create_study_request(
        name, sources, sites, labels, recipe, taxonomy, mapping, rater, settings, gpus
    )

    from otoflow.networks.devices import use_gpus
    from otoflow.registry.direct_reader import check_registry
    from otoflow.settings import get_home_directory
    from otoflow.storage.store import open_store
    from otoflow.study.plan import Study
    from otoflow.study.report import REPORT_FILE, write_report
    from otoflow.study.run import run_trials

    check_registry()
    store = open_store()
    with use_gpus(gpus):
        study_plan = Study.from_request(store, request)
        for note in study_plan.grid.notes:
            log.warning(note)
        executed_count = run_trials(store, study_plan, study_plan.trials, gpus)
    report = write_report(
        store, study_plan, get_home_directory() / "studies" / f"{study_plan.name}-{study_plan.id}"
    )
    table = [list(row) for row in (report.table.header, *report.table.rows)]
    trial_count = len(study_plan.trials)
    return Studied(
        report.directory / REPORT_FILE,
        report.results,
        table,
        report.run_id,
        trial_count,
        trial_count - executed_count,
    )


def create_study_request(
    name: str,
    sources: Address | Iterable[Address],
    sites: Mapping[str, Address] | None,
    labels: Address | Mapping[str, Address] | None,
    recipe: Address | None,
    taxonomy: Address | None,
    mapping: Address | None,
    rater: str,
    settings: Mapping[str, Any] | None,
    gpus: int,
) -> "StudyRequest":
    """Return the validated request for the arguments of `study`.

    Local YAML files are read here and passed as text, so that a pod can use them too.
    """
    from otoflow.study.designs import get_design
    from otoflow.study.plan import StudyRequest

    design_class = get_design(name)
    design = design_class.from_values(dict(settings or {}), f"the {design_class.NAME} study")
    shared_labels, site_labels = (None, labels) if isinstance(labels, Mapping) else (labels, {})
    fields = build_central_arguments(
        sources, shared_labels, os.fspath(recipe or design_class.RECIPE), taxonomy, mapping, rater, gpus
    )
    del fields["accelerator_count"]
    fields |= {"name": design_class.NAME, "settings": design.to_yaml()}
    fields |= {
        "sites": index_paths_by_site((sites or {}).items(), "--site"),
        "site_labels": index_paths_by_site(site_labels.items(), "--labels"),
    }
    return StudyRequest.from_values(fields, f"the {design_class.NAME} study")
