"""The queue of runs that wait, uncharged, for a site's administrator. It is part of the ledger."""

from itertools import takewhile

from otoflow.errors import OtoflowError
from otoflow.privacy.admission import ROUNDING_TOLERANCE, RunRequest
from otoflow.privacy.ledger_file import Transaction
from otoflow.privacy.ledger_state import Approval, ApprovalStatus, LedgerRefusalError, LedgerState

MAX_PENDING_REQUESTS = 100


def find_approved(state: LedgerState, run: str) -> Approval | None:
    """Return the approval of the run named `run` if its status is "approved", and otherwise None."""
    approval = state.approvals.get(run)
    return approval if approval and approval.status == "approved" else None


def check_approval(
    transaction: Transaction, request: RunRequest, cohorts: frozenset[int], *, enqueue: bool
) -> LedgerRefusalError | None:
    """Return why `request` may not charge `cohorts`, or None. With `enqueue`, a new request is queued."""
    approvals = transaction.state.approvals
    name = request.name
    approval = approvals.get(name)
    if approval and approval.status == "rejected":
        return LedgerRefusalError("run_rejected", f"run {name} was rejected at {approval.decided_at}")
    # A name stays bound to its first terms, so they cannot change between listing and approval.
    if approval and approval.terms != request.terms:
        return LedgerRefusalError("run_changed", f"run {name} was submitted for approval with other settings")
    total_cost = _compute_unapproved_cost(transaction.state, cohorts) + request.cost
    is_automatic = total_cost <= request.max_automatic_cost * ROUNDING_TOLERANCE
    if is_automatic or find_approved(transaction.state, request.name):
        return None
    if enqueue and (approval is None or approval.status == "withdrawn"):
        if sum(queued.status == "pending" for queued in approvals.values()) >= MAX_PENDING_REQUESTS:
            return LedgerRefusalError("outside_policy", f"{MAX_PENDING_REQUESTS} runs already await approval")
        transaction.append_entry(
            kind="request",
            run=name,
            run_kind=request.kind,
            terms=request.terms,
            cost=request.cost,
            requester=request.requester,
            purpose=request.purpose,
            **({"fallback_factor": request.assumption.fallback_factor} if request.assumption else {}),
        )
    return LedgerRefusalError("awaiting_approval", f"run {name} awaits `otoflow site approve {name}`")


def record_decision(transaction: Transaction, run: str, status: ApprovalStatus, administrator: str) -> None:
    """Append the decision on the queued run named `run`, or raise if it is not in the queue."""
    state = transaction.state
    if run in state.runs:
        raise OtoflowError(f"run {run} has already started; end it with `otoflow site close {run}`")
    if run not in state.approvals or state.approvals[run].status == "withdrawn":
        raise OtoflowError(f"run {run} is not waiting for approval; `otoflow site requests` lists the queue")
    transaction.append_entry(kind="decision", run=run, status=status, by=administrator)


def withdraw_request(transaction: Transaction, run: str) -> None:
    """Withdraw the approval request of the run named `run`, if it is pending or approved."""
    approval = transaction.state.approvals.get(run)
    if approval and approval.status in ("pending", "approved"):
        transaction.append_entry(kind="decision", run=run, status="withdrawn", by="")


def _compute_unapproved_cost(state: LedgerState, cohorts: frozenset[int]) -> float:
    """Return the most that any of `cohorts` has been charged since the latest approved run."""
    runs = list(takewhile(lambda run: not find_approved(state, run.name), reversed(state.runs.values())))
    return max(sum(run.cost for run in runs if cohort in run.cohorts) for cohort in cohorts)
