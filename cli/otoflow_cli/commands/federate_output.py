"""Terminal output of `otoflow federate`."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import otoflow_api
from otoflow.errors import OtoflowError
from otoflow_cli.commands.privacy import format_table_epsilon
from otoflow_cli.terminal import escape_control_characters, print_table

if TYPE_CHECKING:
    from otoflow.federation.protocol.policy import BudgetStatus
    from otoflow.federation.server.coordinator import SiteQuote
    from otoflow.federation.statistics.count_statistics import CountStatistics
    from otoflow.model.evaluation_results import Evidence
    from otoflow.model.spec import ModelSpec


def show_guarantee(version: otoflow_api.Version) -> None:
    privacy = version.privacy
    if privacy:
        unit = "patient" if privacy.unit == "patient" else "inferred group of frames, not for each patient"
        print(f"Privacy: ε = {privacy.epsilon:.4g} at δ = {privacy.delta:g} for each {unit}.")
        if privacy.shared_noise:
            print(privacy.shared_noise.describe_assumption())
    else:
        print("Privacy: none.")


def format_cost(cost: otoflow_api.Cost) -> str:
    return f"ε = {cost.epsilon:.4g} at δ = {cost.delta:g}" if math.isfinite(cost.epsilon) else "all privacy"


def show_dry_run(cost: otoflow_api.Cost) -> None:
    """Print each site's answer, and raise if one would refuse."""
    run_description = (
        f"{cost.rounds} rounds of {cost.strategy}" if cost.rounds else f"The {cost.strategy} run"
    )
    print(f"{run_description} would cost {format_cost(cost)}. Nothing was charged.\n")
    rows = []
    for name, quote in cost.sites.items():
        epsilons = (quote.epsilon_spent, quote.epsilon_after, quote.epsilon_budget)
        rows.append([name, quote.unit or "–", *map(format_table_epsilon, epsilons), _format_quote(quote)])
    print_table(["Site", "Unit", "ε spent", "ε afterwards", "ε budget", "Answer"], rows)
    reasons = [quote.reason for quote in cost.sites.values() if quote.reason]
    if reasons:
        raise OtoflowError("; ".join(reasons))


def _format_quote(quote: SiteQuote) -> str:
    if quote.reason:
        return quote.refusal or "absent"
    conditions = ["its administrator approves"] if quote.refusal else []
    if quote.needs_count:
        conditions.append("a noised count finds its new cohorts large enough")
    return f"only if {' and '.join(conditions)}" if conditions else "would take part"


def show_statistics(statistics: CountStatistics) -> None:
    from otoflow.federation.statistics.count_statistics import MAX_IMAGES_PER_UNIT

    columns = {"All sites": statistics.overall} | statistics.sites
    rows: list[list[object]] = [
        ["Patients or groups", *(counts.units for counts in columns.values())],
        [f"Images, up to {MAX_IMAGES_PER_UNIT} each", *(counts.images for counts in columns.values())],
    ]
    for label in statistics.overall.labels:
        rows.append([label, *(counts.labels.get(label, "not assessed") for counts in columns.values())])
    print_table(["", *columns], rows)
    print("\nCounts are noised, with 95% intervals. A label's count is of patients or groups.")
    if statistics.detected_labels:
        print("To train the labels that exceed the noise, put this in --settings:")
        print(escape_control_characters(f"  labels: [{', '.join(statistics.detected_labels)}]"))


def show_evaluation(spec: ModelSpec, evidence: Evidence) -> None:
    from otoflow.model.evaluation_results import METRIC_NAMES
    from otoflow.model.verdicts import compute_verdict

    metric_names = ("recall", "precision", "auroc")
    titles = [METRIC_NAMES[metric] for metric in metric_names]
    results = ({"All sites": evidence.overall} if len(evidence.sources) > 1 else {}) | evidence.sources
    for name, result in results.items():
        print(escape_control_characters(f"{name}: about {result.groups:.0f} patients or groups"))
        print_table(
            ["Finding", "Support", *titles, "Calibration error", "Verdict"],
            (
                [spec.taxonomy[label].title, f"{label_result.support:.0f}"]
                + [label_result.metrics.get(metric, "–") for metric in metric_names]
                + [label_result.calibration_error or "–"]
                + [compute_verdict(label_result.counts, spec.taxonomy[label].serious)]
                for label, label_result in result.labels.items()
            ),
        )
        print()
    print(escape_control_characters(evidence.method))


def show_closed_run(run: str, budget_statuses: Mapping[str, BudgetStatus]) -> None:
    print(f"Run {run} is closed, and is charged only for what it released.\n")
    print_table(
        ["Site", "ε spent", "ε budget"],
        (
            [
                name,
                format_table_epsilon(budget_status.epsilon_spent),
                format_table_epsilon(budget_status.epsilon_budget),
            ]
            for name, budget_status in budget_statuses.items()
        ),
    )
