"""The start and end of a run at its sites: approval, reservation of its cost, and closing."""

from time import monotonic, sleep

from otoflow import progress
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.messages import Task
from otoflow.federation.server.site_connection import SiteConnection, StepRequest

APPROVAL_POLL_SECONDS = 3.0
AWAITING_APPROVAL = "awaiting_approval"
_TERMINAL_REFUSALS = {"run_rejected", "run_closed"}


class RunClosedError(OtoflowError):
    """The run was closed at its sites and cannot be resumed."""


def wait_for_approval(connection: SiteConnection) -> None:
    """Repeat the uncharged check until every site accepts the plan. Raise if one refuses it."""
    plan = connection.plan
    deadline = monotonic() + plan.federation.approval_timeout
    requests = dict.fromkeys(plan.sites, StepRequest(Task(step="check")))
    reported_sites: set[str] = set()
    while True:
        replies = connection.send_requests(requests)
        pending_sites = [site for site, code in connection.refusals.items() if code == AWAITING_APPROVAL]
        reasons = "; ".join(
            connection.describe_failure(site) for site in connection.refusals if site not in pending_sites
        )
        if reasons:
            if _TERMINAL_REFUSALS.intersection(connection.refusals.values()):
                close_at_sites(connection)
                raise RunClosedError(f"{reasons}. Run {plan.run} is closed")
            raise OtoflowError(f"{reasons}. Nothing was charged")
        if not pending_sites:
            connection.require_all_sites(requests, replies, "the first request")
            return
        if monotonic() >= deadline:
            raise OtoflowError(
                f"run {plan.run} was not approved at {', '.join(pending_sites)} within approval_timeout "
                f"({plan.federation.approval_timeout:g} s). Nothing was charged; repeat the command after "
                "the administrator has run `otoflow site approve`"
            )
        for site in sorted(set(pending_sites) - reported_sites):
            task = f"Waiting, uncharged, for site {site} to approve run {plan.run} (`otoflow site approve`)"
            progress.report_progress(task, 0, 1)
            reported_sites.add(site)
        sleep(APPROVAL_POLL_SECONDS)


def reserve_at_sites(connection: SiteConnection) -> None:
    """Reserve the plan's cost at every site. If one refuses, close the run, which refunds the others."""
    requests = dict.fromkeys(connection.plan.sites, StepRequest(Task(step="admission")))
    replies = connection.send_requests(requests)
    reasons = "; ".join(map(connection.describe_failure, connection.refusals))
    if reasons:
        close_at_sites(connection)
        raise RunClosedError(f"{reasons}. The run is closed, and only the cohort counts were charged")
    connection.require_all_sites(requests, replies, "the reservation")


def close_at_sites(connection: SiteConnection) -> list[str]:
    """Ask every site to charge only what it released for the run. Return the sites that confirmed."""
    return list(
        connection.send_requests(dict.fromkeys(connection.plan.sites, StepRequest(Task(step="close"))))
    )
