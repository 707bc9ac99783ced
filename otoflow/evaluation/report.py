"""The last step of central and federated evaluation: writing the evidence, card, report and manifest."""

from datetime import UTC, datetime

from otoflow import progress
from otoflow.evaluation.plots import render_report_plots
from otoflow.evaluation.raters import RaterAgreements
from otoflow.model.card import (
    INTENDED_USE,
    describe_averaging,
    get_label_estimates,
    get_support_unit,
    list_caveats,
    render_model_card,
)
from otoflow.model.directory import CARD_FILE, EVIDENCE_FILE, REPORT_FILE, ModelDirectory
from otoflow.model.evaluation_results import LABEL_METRICS, METRIC_NAMES, Evidence, TrainingHistory
from otoflow.model.spec import ModelSpec
from otoflow.model.verdict_table import tabulate_evidence
from otoflow.model.verdicts import VERDICT_METHOD
from otoflow.model.version_stamp import VERSION_PLACEHOLDER
from otoflow.reporting.html import render_template


def publish_evidence(model: ModelDirectory, evidence: Evidence) -> ModelDirectory:
    """Add `evidence`, the card and the report to `model`, which holds a graph and a history, and return
    it.
    """
    with progress.report_step("Writing the report"):
        (model.path / EVIDENCE_FILE).write_bytes(evidence.to_json())
        (model.path / CARD_FILE).write_text(render_model_card(model.spec, evidence), "utf-8")
        raters = RaterAgreements.from_directory(model.path)
        (model.path / REPORT_FILE).write_text(
            render_evaluation_report(model.spec, evidence, TrainingHistory.from_model(model), raters), "utf-8"
        )
        return ModelDirectory.write_manifest(model.path, model.spec)


def render_evaluation_report(
    spec: ModelSpec, evidence: Evidence, history: TrainingHistory, raters: RaterAgreements | None = None
) -> str:
    """Return the evaluation report as a self-contained HTML page."""
    return render_template(
        "report.html",
        spec=spec,
        evidence=evidence,
        raters=raters,
        caveats=list_caveats(spec, evidence),
        counted=get_support_unit(spec),
        intended_use=INTENDED_USE,
        names=METRIC_NAMES,
        label_metrics=(*LABEL_METRICS, "calibration_error"),
        get_label_estimates=get_label_estimates,
        averaging=describe_averaging(spec),
        verdicts=tabulate_evidence(spec.taxonomy, evidence),
        verdict_method=VERDICT_METHOD,
        version_placeholder=VERSION_PLACEHOLDER,
        date=datetime.now(UTC).date(),
        plots=render_report_plots(spec, evidence.overall, history),
        recipe=spec.recipe.to_yaml(),
    )
