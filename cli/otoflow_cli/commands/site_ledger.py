"""The `otoflow site` commands with which a site's administrator controls its ledger."""

import getpass
import json
import math
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from otoflow.errors import OtoflowError
from otoflow_cli.commands.privacy import POLICY_IN_POD, format_table_epsilon
from otoflow_cli.options import Json
from otoflow_cli.terminal import print_note, print_table

if TYPE_CHECKING:
    from otoflow.federation.protocol.policy import SitePolicy

app = typer.Typer()

Policy = Annotated[Path, typer.Option(help="The site's policy.")]
LocalSite = Annotated[str | None, typer.Option(help="A site of `otoflow federate`, in place of --policy.")]
RunName = Annotated[str, typer.Argument(help="The run's name.")]
Administrator = Annotated[
    str | None, typer.Option("--by", metavar="NAME", help="Who decides. Default: the login name.")
]
RecoveryMethod = StrEnum("RecoveryMethod", {"resume": "resume", "write_off": "write-off"})


@app.command("requests")
def list_requests(site: LocalSite = None, policy: Policy = POLICY_IN_POD, as_json: Json = False) -> None:
    """List the runs that wait, uncharged, for a site's approval."""
    from otoflow.federation.client.privacy_report import format_time

    site_policy = _load_policy(site, policy)
    ledger = site_policy.open_ledger()
    pending_approvals = [
        approval for approval in ledger.get_statement().approvals if approval.status == "pending"
    ]
    epsilons = [site_policy.get_budget_status(approval.cost).epsilon_spent for approval in pending_approvals]
    fallback_epsilons = {
        approval.run: site_policy.get_budget_status(approval.cost * approval.fallback_factor).epsilon_spent
        for approval in pending_approvals
        if approval.fallback_factor > 1
    }
    if as_json:
        keys = ("run", "requested_at", "kind", "requester", "purpose")
        requests: list[dict[str, Any]] = [
            {key: getattr(approval, key) for key in keys}
            | {"epsilon": None if epsilon == math.inf else epsilon}
            for approval, epsilon in zip(pending_approvals, epsilons, strict=True)
        ]
        for request in requests:
            if fallback := fallback_epsilons.get(request["run"]):
                request["fallback_epsilon"] = None if fallback == math.inf else fallback
        print(json.dumps(requests))
    elif pending_approvals:
        rows = [
            [
                approval.run,
                format_time(approval.requested_at),
                approval.kind,
                format_table_epsilon(epsilon),
                approval.requester,
                approval.purpose,
            ]
            for approval, epsilon in zip(pending_approvals, epsilons, strict=True)
        ]
        print_table(["Run", "Requested (UTC)", "Kind", "ε", "Requester", "Purpose"], rows)
        for run, fallback in fallback_epsilons.items():
            print_note(
                f"Run {run} shares its noise with this site's peers. If fewer are honest than the policy "
                f"assumes, its ε is at most: {format_table_epsilon(fallback)}."
            )
        print_note(
            f"{_format_budget_status(site_policy)} Answer with `otoflow site approve RUN` or `reject RUN`."
        )
    else:
        print_note(f"No run awaits approval at site {site_policy.name}.")


@app.command("key")
def show_public_key(site: LocalSite = None, policy: Policy = POLICY_IN_POD) -> None:
    """Print a site's public key, for its peers to pin before secure aggregation.

    Give it to the other sites' administrators directly, not through the federation's operator.

    Each adds the line under peer_keys in their policy, sets min_honest_sites, and restarts their site.
    """
    site_policy = _load_policy(site, policy)
    print(f"{json.dumps(site_policy.name)}: {json.dumps(site_policy.read_public_key())}")


@app.command("approve")
def approve_run(
    run: RunName, site: LocalSite = None, policy: Policy = POLICY_IN_POD, administrator: Administrator = None
) -> None:
    """Let a waiting run spend the ε that it requested."""
    ledger = _load_policy(site, policy).open_ledger()
    ledger.record_decision(run, approved=True, administrator=administrator or _get_login_name())
    print(f"Approved run {run}.")


@app.command("reject")
def reject_run(
    run: RunName, site: LocalSite = None, policy: Policy = POLICY_IN_POD, administrator: Administrator = None
) -> None:
    """Refuse a waiting run. Nothing is charged."""
    ledger = _load_policy(site, policy).open_ledger()
    ledger.record_decision(run, approved=False, administrator=administrator or _get_login_name())
    print(f"Rejected run {run}.")


@app.command("close")
def close_run(run: RunName, site: LocalSite = None, policy: Policy = POLICY_IN_POD) -> None:
    """Close a run at a site permanently, and charge only what it released."""
    site_policy = _load_policy(site, policy)
    ledger = site_policy.open_ledger()
    if run not in ledger.get_statement().releases:
        raise OtoflowError(
            f"site {site_policy.name} has not charged run {run}; `otoflow privacy` lists its runs"
        )
    ledger.close_run(run)
    print(f"Closed run {run}. {_format_budget_status(site_policy)}")


@app.command("merge-ids")
def merge_ids(
    patient_ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Held-back ids.")] = None,
    merge_all: Annotated[bool, typer.Option("--all", help="Merge every held-back id.")] = False,
    site: LocalSite = None,
    policy: Policy = POLICY_IN_POD,
) -> None:
    """Confirm that held-back patient ids are the patients whose images they bring.

    A site holds back a new id that brings an image charged under another id. Once merged, the two ids are one
    patient, with the earlier id's split and spent budget.
    """
    from otoflow.federation.client.ingestion import merge_held_ids

    if bool(patient_ids) == merge_all:
        raise OtoflowError("give either the patient ids to merge or --all")
    merged_count = merge_held_ids(_load_policy(site, policy), patient_ids or None)
    print(f"Merged {merged_count} ids. Their images join at the site's next enrolment.")


@app.command("recover")
def recover_ledger(
    way: Annotated[RecoveryMethod, typer.Argument(help="The recovery method.")],
    site: LocalSite = None,
    policy: Policy = POLICY_IN_POD,
    head: Annotated[str | None, typer.Option(help="The last ledger head that the coordinator saw.")] = None,
    even_if_intact: Annotated[
        bool, typer.Option("--even-if-intact", help="Write off a ledger that appears intact.")
    ] = False,
) -> None:
    """Rebuild a lost ledger from its copy in the site's store.

    resume: needs proof that no run is missing. That is --head, or a local site's replica on this machine.

    write-off: runs may be missing from it. Every present patient counts as having spent the whole budget.
    """
    from otoflow.federation.server.site_connection import read_ledger_head
    from otoflow.operations.ledger_recovery import recover_site
    from otoflow.storage.store import open_store

    site_policy = _load_policy(site, policy)
    head = head or (read_ledger_head(open_store(), site_policy.name) if site else None)
    recover_site(site_policy, head, write_off=way is RecoveryMethod.write_off, even_if_intact=even_if_intact)
    print(_format_budget_status(site_policy))
    if way is RecoveryMethod.write_off:
        print_note(
            "That includes every patient found at its next start. Those added afterwards have a full budget."
        )


def _load_policy(site: str | None, policy_file: Path) -> SitePolicy:
    from otoflow.federation.protocol.policy import SitePolicy
    from otoflow.operations.local_sites import get_sites_directory, list_site_names, load_local_policy

    local_site_names = list_site_names()
    remedy = (
        f"give --site with one of {', '.join(local_site_names)}"
        if local_site_names
        else f"{get_sites_directory()} has no sites"
    )
    if site and site.lower() not in local_site_names:
        raise OtoflowError(f'there is no site "{site}"; {remedy}')
    if not site and policy_file == POLICY_IN_POD and not policy_file.exists():
        raise OtoflowError(f"outside a site's pod, this command needs --site or --policy; {remedy}")
    return load_local_policy(site.lower()) if site else SitePolicy.load(policy_file)


def _format_budget_status(policy: SitePolicy) -> str:
    spent = policy.get_budget_status().epsilon_spent
    return f"Site {policy.name} has spent ε = {spent:.4g} of {policy.epsilon_budget:g}."


def _get_login_name() -> str:
    try:
        return getpass.getuser()
    except OSError:  # A container's user id need not have a name.
        return "the site's administrator"
