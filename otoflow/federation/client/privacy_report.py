"""The HTML report, for a data protection officer, of each site's releases: time, requester and cost."""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from otoflow.federation.protocol.policy import SitePolicy
from otoflow.privacy.ledger import LedgerRefusalError, LedgerStatement
from otoflow.privacy.ledger_state import COUNT_KIND, WRITE_OFF_KIND, InheritedCharge, LedgerRun, StepRelease
from otoflow.reporting.html import render_template

_STEP_CONTENTS = {
    ("training", "census"): "patient and label counts, mean image features",
    ("training", "calibration"): "sums of prediction errors",
    ("training", "assessment"): "test results, mean image signature",
    ("statistics", "census"): "patient and label counts",
    ("evaluation", "assessment"): "test results",
}


def render_privacy_report(policies: Iterable[SitePolicy]) -> str:
    """Return a self-contained HTML page. It names no patient and holds no exact count of patients."""
    return render_template(
        "privacy.html",
        sites=[_describe_site(policy) for policy in policies],
        generated_at=format_time(datetime.now(UTC)),
    )


def format_epsilon(epsilon: float) -> str:
    return "no privacy" if epsilon == math.inf else f"{epsilon:.4g}"


def format_time(time: datetime | str) -> str:
    return f"{datetime.fromisoformat(time) if isinstance(time, str) else time:%F %R}"


def format_fallback_epsilon(policy: SitePolicy, statement: LedgerStatement) -> str | None:
    """Return the ε spent if no other site is honest, or None if no charge depends on another site."""
    charges: list[LedgerRun | InheritedCharge] = [*statement.runs, *statement.inherited]
    if not any(charge.cost and charge.fallback_factor > 1 for charge in charges):
        return None
    return format_epsilon(policy.get_budget_status(statement.fallback_cost).epsilon_spent)


def get_run_status(run: LedgerRun) -> str:
    """Return `open` or `closed`, or `final` for a charge that cannot be refunded."""
    if run.kind in (COUNT_KIND, WRITE_OFF_KIND):
        return "final"
    return "closed" if run.closed_at else "open"


def _describe_site(policy: SitePolicy) -> dict[str, object]:
    try:
        ledger = policy.open_ledger()
    except LedgerRefusalError as refusal:
        return {"policy": policy, "error": str(refusal)}
    statement = ledger.get_statement()

    def format_cost(cost: float) -> str:
        return format_epsilon(policy.get_budget_status(cost).epsilon_spent)

    return {
        "policy": policy,
        "error": None,
        "spent": format_cost(ledger.get_spent_cost()),
        "fallback_spent": format_fallback_epsilon(policy, statement),
        "head": statement.head,
        "cohorts": [format_cost(cohort.spent) for cohort in statement.cohorts],
        "runs": [
            _describe_run(run, statement)
            | {
                "epsilon": format_cost(run.cost),
                "fallback_epsilon": format_cost(run.cost * run.fallback_factor),
            }
            for run in statement.runs
        ],
        "inherited": [
            vars(charge) | {"started": format_time(charge.started), "epsilon": format_cost(charge.cost)}
            for charge in statement.inherited
        ],
        "requests": [
            vars(approval)
            | {"requested_at": format_time(approval.requested_at), "epsilon": format_cost(approval.cost)}
            for approval in statement.approvals
            if approval.run not in statement.releases
        ],
    }


def _describe_run(run: LedgerRun, statement: LedgerStatement) -> dict[str, object]:
    releases = statement.releases[run.name]
    approvers = {
        approval.run: approval.decided_by for approval in statement.approvals if approval.status == "approved"
    }
    return vars(run) | {
        "started": format_time(run.started),
        "last_release": format_time(releases[-1].released_at) if releases else None,
        "approver": approvers.get(run.name.partition("/")[0]),
        "cohorts": ", ".join(str(cohort + 1) for cohort in sorted(run.cohorts)),
        "status": get_run_status(run),
        "contents": _describe_releases(run, releases),
    }


def _describe_releases(run: LedgerRun, releases: Sequence[StepRelease]) -> str:
    if run.kind == WRITE_OFF_KIND:
        return "Unknown: this charge covers runs whose records were lost"
    if run.kind == COUNT_KIND:
        return "Whether a noised count of these cohorts was large enough for the run"
    if not releases:
        return "Only that a step failed" if run.closed_at and run.cost else "Nothing"
    round_count = sum(release.step.startswith("round-") for release in releases)
    updates = f"{round_count} model update{'s' * (round_count > 1)}"
    contents = dict.fromkeys(_STEP_CONTENTS.get((run.kind, release.step), updates) for release in releases)
    return f"{'Without' if run.cost == math.inf else 'With'} noise: {'; '.join(contents)}"
