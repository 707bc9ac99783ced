import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from otoflow.errors import OtoflowError
from otoflow_cli.options import Json
from otoflow_cli.terminal import print_note, print_table

if TYPE_CHECKING:
    from otoflow.federation.protocol.policy import SitePolicy

POLICY_IN_POD = Path("/etc/otoflow/policy/policy.yaml")


def privacy(
    as_json: Json = False,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            dir_okay=False,
            help="Write an HTML page of what left each site, when, for whom and at what cost.",
        ),
    ] = None,
    policy: Annotated[
        Path | None, typer.Option(help="A site's policy, in place of the sites of `otoflow federate`.")
    ] = None,
) -> None:
    """Show what each site on this machine has spent of its privacy budget."""
    from otoflow.federation.client.privacy_report import render_privacy_report
    from otoflow.federation.protocol.policy import SitePolicy
    from otoflow.operations.local_sites import find_ledger_errors, get_sites_directory, load_local_policies
    from otoflow.storage.store import write_atomically

    if policy or POLICY_IN_POD.exists():
        site = SitePolicy.load(policy or POLICY_IN_POD)
        sites = {site.name: site}
    else:
        sites = load_local_policies()
    lost_sites = find_ledger_errors(sites)
    no_sites_message = f"are no sites in {get_sites_directory()}; `otoflow federate` creates them"
    if report and not sites:
        raise OtoflowError(f"{report} was not written, as there {no_sites_message}")
    if report:
        write_atomically(report, render_privacy_report(sites.values()).encode())
        print_note(f"Wrote {report}.")
    if as_json:
        print(
            json.dumps({name: _create_status_json(site, name in lost_sites) for name, site in sites.items()})
        )
    elif sites:
        _print_tables(sites, lost_sites)
    else:
        print_note(f"There {no_sites_message}.")
    if lost_sites:
        raise OtoflowError("; ".join(lost_sites.values()))


def _create_status_json(policy: SitePolicy, is_ledger_lost: bool) -> dict[str, float | None]:
    """Return the site's budget status for JSON, in which an unbounded `epsilon_spent` is null."""
    budget_status = policy.get_budget_status(math.inf if is_ledger_lost else None)
    return {key: value if math.isfinite(value) else None for key, value in budget_status}


def _print_tables(sites: Mapping[str, SitePolicy], lost_sites: Collection[str]) -> None:
    from otoflow.federation.client.privacy_report import format_fallback_epsilon, format_time, get_run_status
    from otoflow.operations.local_sites import compute_remaining_epsilon

    budget_rows, run_rows, notes = [], [], []
    for name, policy in sites.items():
        spent_epsilon = "ledger lost"
        remaining_epsilon = "–"
        if name not in lost_sites:
            spent_epsilon = format_table_epsilon(policy.get_budget_status().epsilon_spent)
            remaining_epsilon = f"{compute_remaining_epsilon(policy):g}"
            statement = policy.open_ledger().get_statement()
            for charge in statement.inherited:
                run_epsilon = format_table_epsilon(policy.get_budget_status(charge.cost).epsilon_spent)
                run_rows.append(
                    [name, format_time(charge.started), charge.run, "inherited", run_epsilon, "–"]
                )
            for run in statement.runs:
                run_epsilon = format_table_epsilon(policy.get_budget_status(run.cost).epsilon_spent)
                cohorts = ", ".join(str(cohort + 1) for cohort in sorted(run.cohorts))
                run_rows.append(
                    [name, format_time(run.started), run.name, get_run_status(run), run_epsilon, cohorts]
                )
            notes += [
                f"Site {name}: a cohort of {cohort.unit_count} new {policy.privacy_unit}s opens at "
                f"{format_time(cohort.opens_at)} UTC."
                for cohort in statement.cohorts
                if cohort.opens_at
            ]
            fallback_epsilon = format_fallback_epsilon(policy, statement)
            if fallback_epsilon:
                notes.append(
                    f"Site {name} has shared noise with its peers. If fewer are honest than its policy "
                    f"assumed, its spent ε is at most: {fallback_epsilon}."
                )
            if any(approval.status == "pending" for approval in statement.approvals):
                notes.append(f"Site {name} has runs that await approval; see `otoflow site requests`.")
        budget_rows.append(
            [
                name,
                policy.privacy_unit,
                spent_epsilon,
                f"{policy.epsilon_budget:g}",
                policy.delta,
                remaining_epsilon,
            ]
        )
    print_table(["Site", "Unit", "ε spent", "ε budget", "δ", "Largest ε for one more run"], budget_rows)
    if run_rows:
        print()
        print_table(["Site", "Charged (UTC)", "Run", "Status", "ε alone", "Intake cohorts"], run_rows)
    for text in notes:
        print_note(text)


def format_table_epsilon(epsilon: float | None) -> str:
    """Return `epsilon` formatted for a table, or a dash for None."""
    from otoflow.federation.client.privacy_report import format_epsilon

    return "–" if epsilon is None else format_epsilon(epsilon)
