"""A study's output: an HTML report, the same metrics as JSON and CSV, and an MLflow run."""

import base64
import csv
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib import rc_context

from otoflow import progress
from otoflow.errors import OtoflowError
from otoflow.evaluation.plots import PLOT_STYLE
from otoflow.federation.protocol.plan import adapt_recipe_for_privacy
from otoflow.reporting.html import render_template
from otoflow.storage.store import Store, write_atomically
from otoflow.study.arm_metrics import Arm, ArmScorer
from otoflow.study.page import StudyTable
from otoflow.study.plan import Study
from otoflow.study.tracking import log_study
from otoflow.study.trials import TrialResultStore

REPORT_FILE = "report.html"
RESULTS_FILE = "results.json"
CSV_FILE = "results.csv"
FORMAT = "otoflow.study-results"
VERSION = 1
NO_PRIVACY_NOTICE = (
    "A study pools the images that it is given, in one place. It is not private: no ε covers these figures, "
    "and no site's ledger was read or charged."
)


@dataclass(frozen=True)
class StudyReport:
    directory: Path
    results: dict[str, Any]
    """The contents of `results.json`."""
    table: StudyTable
    """The report's first table."""
    run_id: str
    """The id of the MLflow run."""


def write_report(store: Store, study: Study, output_directory: Path) -> StudyReport:
    """Write the finished study's files to `output_directory`, log them to MLflow, and return them."""
    with progress.report_step("Writing the report"), rc_context(PLOT_STYLE):  # type: ignore[arg-type]
        arms = _load_arms(store, study)
        sections = study.design.create_sections(study.cohort, study.grid, arms)
        results = _collect_results(study, arms)
        page = render_template(
            "study.html", study=study, results=results, sections=sections, not_private=NO_PRIVACY_NOTICE
        )
    files = {
        REPORT_FILE: page.encode(),
        RESULTS_FILE: json.dumps(results, indent=1, allow_nan=False).encode(),
        CSV_FILE: _format_csv(results).encode(),
    }
    plots = [plot for section in sections for plot in section.plots.items()]
    for number, (title, uri) in enumerate(plots, 1):
        name = "-".join(re.findall("[a-z0-9]+", title.lower()))[:80]
        files[f"plots/{number:02}-{name}.svg"] = base64.b64decode(uri.partition(",")[2])
    for name, data in files.items():
        write_atomically(output_directory / name, data, durable=False)
    with progress.report_step("Logging to MLflow"):
        run_id = log_study(results, output_directory)
    return StudyReport(output_directory, json.loads(files[RESULTS_FILE]), sections[0].tables[0], run_id)


def _load_arms(store: Store, study: Study) -> dict[str, Arm]:
    result_store = TrialResultStore(store, study.cohort)
    scorer = ArmScorer(study.cohort)
    results_by_trial = {
        trial: result for trial in study.trials if (result := result_store.load_result(trial))
    }
    missing_count = len(study.trials) - len(results_by_trial)
    if missing_count:
        raise OtoflowError(
            f"{missing_count} of the study's {len(study.trials)} cells are unfinished, or were "
            "run by another "
            "release; run the study again, which reuses the finished cells"
        )
    return {
        name: scorer.create_arm([results_by_trial[trial] for trial in trials])
        for name, trials in study.grid.arms.items()
    }


def _collect_results(study: Study, arms: dict[str, Arm]) -> dict[str, Any]:
    cohort = study.cohort
    design_metrics = study.design.compute_results(cohort, arms)
    recipes = {
        name: adapt_recipe_for_privacy(trial.recipe, trial.federation) if trial.federation else trial.recipe
        for name, (trial, *_) in study.grid.arms.items()
    }
    return {
        "format": FORMAT,
        "format_version": VERSION,
        "study": study.name,
        "id": study.id,
        "settings": study.settings,
        "recipe": study.trials[0].recipe.name,
        "data": {
            "dataset": cohort.version,
            "images": len(cohort.samples),
            "groups": cohort.groups,
            "hospitals": cohort.hospitals,
            "label_counts": cohort.dataset.count_labels(),
            "exclusive": cohort.exclusive,
            "synthetic": cohort.dataset.synthetic,
        },
        "notes": list(study.grid.notes),
        "arms": {
            name: arm.create_summary()
            | {"figures": design_metrics.get(name, {}), "recipe": recipes[name].model_dump(mode="json")}
            for name, arm in arms.items()
        },
    }


def _format_csv(results: dict[str, Any]) -> str:
    """Return CSV with one metric per row.

    No arm's name begins with user-supplied text, so a spreadsheet reads none as a formula.
    """
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["arm", "label", "metric", "value", "low", "high"])
    for name, arm in results["arms"].items():
        writer.writerows([name, "", metric, value, "", ""] for metric, value in arm["figures"].items())
        for label, metrics in ({"": arm["metrics"]} | arm["labels"]).items():
            for metric, entry in metrics.items():
                values = entry.values() if isinstance(entry, dict) else (entry, "", "")
                writer.writerow([name, label, metric, *values])
    return file.getvalue()
