"""A site's durable record of the privacy that it has spent.

The ledger is a Gaussian privacy filter. A cost is μ² = Σ (sensitivity / σ)² over a run's releases, for adding
or removing one unit. Such costs add up even when each is chosen after seeing earlier results (Smith and
Thakurta, "Fully Adaptive Composition for Gaussian Differential Privacy"), so one limit on every unit's sum
bounds all runs together. That sum covers started steps only, so closing a run can refund the rest of
its reservation. Units are charged by intake cohort. Work without privacy costs infinity.

Nothing is ever updated in place: the state is the sum of hash-chained entries in one SQLite file.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from otoflow.privacy import admission, approvals, noise
from otoflow.privacy.admission import CohortSelection, RunRequest
from otoflow.privacy.external_replicas import ReplicaDirectory
from otoflow.privacy.ledger_file import LedgerFile, Transaction
from otoflow.privacy.ledger_state import (
    COUNT_KIND,
    WRITE_OFF_KIND,
    Approval,
    InheritedCharge,
    LedgerRefusalError,
    LedgerRun,
    LedgerState,
    StepRelease,
)
from otoflow.serialization import compute_sha256
from otoflow.storage.store import Store

__all__ = ["Ledger", "LedgerQuote", "LedgerRefusalError", "LedgerRun", "RunRequest", "StepCost"]

DEFAULT_COHORT_INTERVAL = timedelta(days=30)

StepCost = Callable[[Collection[str]], float]
"""The names of some of a run's steps -> the cost of releasing them."""


@dataclass(frozen=True)
class CohortSummary:
    unit_count: int
    spent: float
    opens_at: datetime | None = None
    """None if the cohort is open."""


@dataclass(frozen=True)
class LedgerStatement:
    cohorts: list[CohortSummary]
    runs: list[LedgerRun]
    head: str
    releases: dict[str, list[StepRelease]]
    approvals: list[Approval]
    inherited: list[InheritedCharge]
    fallback_cost: float
    """The highest total cost of any cohort if no other site is honest."""


@dataclass(frozen=True)
class LedgerQuote:
    """The outcome that `Ledger.admit_run` would have, if any count that it needs is large enough."""

    spent_after: float
    refusal: LedgerRefusalError | None = None
    needs_count: bool = False


class Ledger:
    """The ledger in the file `path`, which belongs to the images in `store`.

    It is created only when both are new. Any number of threads and processes may use it at once.
    """

    def __init__(
        self,
        path: Path,
        store: Store,
        replicas: ReplicaDirectory | None = None,
        cohort_interval: timedelta = DEFAULT_COHORT_INTERVAL,
    ) -> None:
        self._file = LedgerFile(path, store, replicas)
        self._cohort_interval = cohort_interval
        with self._file.begin_transaction() as transaction:
            self.key = transaction.state.key
            """Secret bytes for hashing patient ids. Under another key, old patients would look new."""
        self._inherit_charges()

    def enrol_units(self, units: Mapping[str, Iterable[str]]) -> None:
        """Assign the site's `units`, a complete mapping from unit to image hashes, to cohorts.

        A unit's cohort is permanent. A unit that takes over the images of a removed unit, as when ids
        are merged, takes part in a run only if that unit's cohort does too.
        """
        with self._file.begin_transaction() as transaction:
            state = transaction.state
            changes = {}
            intake_cohorts = frozenset([state.intake_cohort])
            for unit, hashes in units.items():
                images = frozenset(map(state.hash_image, hashes))
                if images == state.enrolled_images.get(unit):
                    continue
                predecessors: set[str] = set()
                for image in images:
                    previous_owners = state.owners.get(image, set())
                    if unit not in previous_owners:
                        predecessors.update(owner for owner in previous_owners if owner not in units)
                predecessor_cohorts = (state.unit_cohorts[predecessor] for predecessor in predecessors)
                cohorts = (
                    state.unit_cohorts.get(unit, frozenset()).union(*predecessor_cohorts) or intake_cohorts
                )
                changes[unit] = (sorted(cohorts), sorted(images))
            removed_units = sorted(state.enrolled_images.keys() - units.keys())
            if changes or removed_units:
                transaction.append_entry(kind="enrol", units=changes, gone=removed_units)
            if state.pending_write_off_cost:
                _charge_write_off(transaction)
        self._inherit_charges()

    def add_identifiers(self, units: Mapping[str, Iterable[str]], *, requires_replica: bool) -> None:
        """Record each enrolled unit's identifiers, and inherit the charges of other ledgers' matching units.

        Once `requires_replica` is recorded, the ledger counts as lost wherever its replica is missing.
        """
        with self._file.begin_transaction() as transaction:
            state = transaction.state
            new_owners: dict[str, list[str]] = defaultdict(list)
            for unit, identifiers in units.items():
                for identifier in identifiers:
                    if unit not in state.identifier_owners.get(identifier, ()):
                        new_owners[identifier].append(unit)
            if new_owners or (requires_replica and not state.requires_replica):
                transaction.append_entry(
                    kind="identify", owners=new_owners, requires_replica=requires_replica
                )
        self._inherit_charges()

    def get_charged_owners(self, images: Iterable[str]) -> dict[str, frozenset[str]]:
        """Return the units under which each of `images` was charged here. Uncharged images are left out."""
        with self._file.begin_transaction() as transaction:
            state = transaction.state
            owners = {image: state.charged_owners.get(state.hash_image(image), ()) for image in images}
            return {image: frozenset(units) for image, units in owners.items() if units}

    def get_owners(self, images: Iterable[str]) -> dict[str, frozenset[str]]:
        """Return every unit under which each of `images` has been enrolled."""
        with self._file.begin_transaction() as transaction:
            state = transaction.state
            return {image: frozenset(state.owners.get(state.hash_image(image), ())) for image in images}

    def get_charged_units(self) -> frozenset[str]:
        """Return the units that have at least one charged image."""
        with self._file.begin_transaction() as transaction:
            return frozenset().union(*transaction.state.charged_owners.values())

    def get_aliases(self) -> dict[str, str]:
        """Return the earlier unit into which each alias was merged."""
        with self._file.begin_transaction() as transaction:
            return dict(transaction.state.aliases)

    def add_aliases(self, aliases: Mapping[str, str]) -> None:
        """Record that each key of `aliases` is the same patient as the earlier unit that it maps to."""
        with self._file.begin_transaction() as transaction:
            transaction.append_entry(kind="alias", units=dict(aliases))

    def quote_run(self, request: RunRequest, limit: float, *, request_approval: bool = False) -> LedgerQuote:
        """Return the outcome of checking `request` against the cost `limit`, without charging.

        With `request_approval`, a run that lacks only the administrator's approval is queued for it.
        """
        with self._file.begin_transaction(inherit=True) as transaction:
            state = transaction.state
            spent_by_cohort = state.compute_spent_by_cohort()
            if _find_reservation(state, request):
                return LedgerQuote(max(spent_by_cohort))
            try:
                selection = self._select_cohorts(state, request, limit)
            except LedgerRefusalError as refusal:
                is_over_budget = refusal.code == "budget_exhausted"
                return LedgerQuote(max(spent_by_cohort) + (request.cost if is_over_budget else 0), refusal)
            return LedgerQuote(
                max(
                    *spent_by_cohort,
                    *(spent_by_cohort[cohort] + request.cost for cohort in selection.cohorts),
                ),
                approvals.check_approval(transaction, request, selection.cohorts, enqueue=request_approval),
                needs_count=bool(selection.uncounted_cohorts),
            )

    def admit_run(self, request: RunRequest, limit: float, units: Collection[str] | None = None) -> LedgerRun:
        """Charge a run's whole cost to every open cohort that stays within `limit`; return the run.

        It is idempotent. If the request's size check needs a count, it counts those of `units` (by
        default, the latest enrolment's) that are in the cohorts. That charge stays even if the run is
        then refused.
        """
        with self._file.begin_transaction() as transaction:
            reservation = _find_reservation(transaction.state, request)
            if reservation:
                return reservation
        with self._file.begin_transaction(inherit=True) as transaction:
            outcome = _find_reservation(transaction.state, request) or self._reserve_cohorts(
                transaction, request, limit, transaction.state.enrolled_images if units is None else units
            )
        if isinstance(
            outcome, LedgerRefusalError
        ):  # Raised only now, so that a count or request is committed.
            raise outcome
        return outcome

    def reserve_run(self, run: str, terms: str, cost: float, limit: float) -> frozenset[str]:
        """Admit a training run that needs neither approval nor a size check, and return its units."""
        return self.get_participants(self.admit_run(RunRequest(run, terms, cost), limit).name)

    def get_participants(self, run: str) -> frozenset[str]:
        """Return the units of the cohorts that were charged for the run named `run`."""
        with self._file.begin_transaction() as transaction:
            return transaction.state.get_units(transaction.state.get_run(run).cohorts)

    def release_step(
        self,
        run: str,
        step: str,
        request: bytes,
        compute: Callable[[], bytes],
        get_cost: StepCost | None = None,
    ) -> bytes:
        """Return the one reply for `step` of the reserved `run`. It is on disk before it is returned.

        The step is recorded before `compute` is called, because an exception or a crash is an outcome
        too: the step then stays charged, and can be retried only with the same `request`. Without
        `get_cost`, closing the run after this step refunds nothing.
        """
        request_digest = compute_sha256(request)
        with self._file.begin_transaction() as transaction:
            reply = _read_stored_reply(transaction, run, step, request_digest)
            if reply is not None:
                return reply
            started_steps = transaction.state.started_steps[run]
            if step not in started_steps:
                cost = get_cost({*started_steps, step}) if get_cost else None
                transaction.append_entry(
                    kind="start", run=run, step=step, request=request_digest, cumulative_cost=cost
                )
        # Computed outside the lock, as it can take minutes. If another job finishes first, its reply is used.
        computed_reply = compute()
        with self._file.begin_transaction() as transaction:
            reply = _read_stored_reply(transaction, run, step, request_digest)
            if reply is not None:
                return reply
            transaction.append_entry(
                kind="release",
                run=run,
                step=step,
                request=request_digest,
                reply=compute_sha256(computed_reply),
            )
            transaction.write_reply(run, step, computed_reply)
        return computed_reply

    def close_run(self, run: str, terms: str | None = None, get_cost: StepCost | None = None) -> None:
        """Close `run` and lower its charge to the started steps, or withdraw its approval request.

        Closing is permanent. `get_cost` computes the cost of releases that were recorded without one,
        if `terms` are those of the run.
        """
        with self._file.begin_transaction() as transaction:
            state = transaction.state
            reservation = state.runs.get(run)
            if reservation is None:
                approvals.withdraw_request(transaction, run)
            elif not reservation.closed_at:
                state.check_open(run)
                steps = state.started_steps[run]
                cost = next((step.cumulative_cost for step in reversed(steps.values())), 0)
                if cost is None and get_cost and terms and _has_terms(reservation, terms):
                    cost = get_cost(set(steps))
                cost = reservation.cost if cost is None else min(cost, reservation.cost)
                transaction.append_entry(kind="close", run=run, cost=cost)

    def record_decision(self, run: str, *, approved: bool, administrator: str) -> None:
        """Record that `administrator` approved or rejected the queued run named `run`."""
        with self._file.begin_transaction() as transaction:
            approvals.record_decision(transaction, run, "approved" if approved else "rejected", administrator)

    def get_spent_cost(self) -> float:
        """Return the highest total cost charged to any cohort."""
        with self._file.begin_transaction() as transaction:
            return max(transaction.state.compute_spent_by_cohort())

    def get_next_opening(self) -> datetime | None:
        """Return when the next cohort opens, or None if the intake cohort is open already."""
        with self._file.begin_transaction() as transaction:
            return self._get_next_opening(transaction.state)

    def get_statement(self) -> LedgerStatement:
        """Return the ledger's contents. The exact cohort sizes in it are for the administrator alone."""
        with self._file.begin_transaction() as transaction:
            state = transaction.state
            cohorts = [
                CohortSummary(
                    sum(cohort in member_cohorts for member_cohorts in state.unit_cohorts.values()), spent
                )
                for cohort, spent in enumerate(state.compute_spent_by_cohort())
            ]
            intake = cohorts.pop()
            if intake.unit_count:
                cohorts.append(CohortSummary(intake.unit_count, intake.spent, self._get_next_opening(state)))
            return LedgerStatement(
                cohorts,
                list(state.runs.values()),
                state.public_head,
                {run: list(releases.values()) for run, releases in state.releases.items()},
                list(state.approvals.values()),
                list(state.inherited.values()),
                max(state.compute_spent_by_cohort(fallback=True)),
            )

    def get_head(self) -> str:
        """Return the history's hash up to the latest charge or release. Enrolment does not change it."""
        with self._file.begin_transaction() as transaction:
            return transaction.state.public_head

    def require_head(self, head: str) -> None:
        """Raise `LedgerRefusalError` unless the history includes `head`, which another party saw."""
        with self._file.begin_transaction() as transaction:
            if not transaction.state.accounts_for(head):
                raise self._file.create_loss_error(
                    f"lacks entries that the coordinator has seen (its head is {head!r:.66})"
                )

    def repair_copy(self) -> None:
        """Verify the store's whole copy, and rewrite it if any entry is damaged."""
        self._file.repair_copy()

    def _inherit_charges(self) -> None:
        with self._file.begin_transaction(inherit=True):
            pass

    def _get_next_opening(self, state: LedgerState) -> datetime | None:
        opening = admission.get_next_opening(state, self._cohort_interval)
        return opening if opening and opening > datetime.now(UTC) else None

    def _select_cohorts(self, state: LedgerState, request: RunRequest, limit: float) -> CohortSelection:
        open_cohorts = range(state.intake_cohort + (self._get_next_opening(state) is None))
        return admission.select_cohorts(state, request, limit, open_cohorts)

    def _reserve_cohorts(
        self, transaction: Transaction, request: RunRequest, limit: float, units: Collection[str]
    ) -> LedgerRun | LedgerRefusalError:
        state = transaction.state
        size_check = request.size_check
        selection = self._select_cohorts(state, request, limit)
        refusal = approvals.check_approval(transaction, request, selection.cohorts, enqueue=True)
        if refusal:
            return refusal
        # The ledger keeps the requester and purpose that the administrator saw.
        request_details = approvals.find_approved(state, request.name) or request
        details = {
            "terms": request.terms,
            "requester": request_details.requester,
            "purpose": request_details.purpose,
        }
        if size_check and selection.uncounted_cohorts:
            unit_count = len(state.get_units(selection.uncounted_cohorts).intersection(units))
            noised_count = float(noise.add_noise(np.array([unit_count]), size_check.count_cost**-0.5)[0])
            transaction.append_entry(
                kind=COUNT_KIND,
                run_kind=COUNT_KIND,
                run=f"{request.name}/{COUNT_KIND}",
                cost=size_check.count_cost,
                cohorts=sorted(selection.uncounted_cohorts),
                noised_count=noised_count,
                **details,
            )
            if noised_count < size_check.min_units:
                selection = CohortSelection(selection.cohorts - selection.uncounted_cohorts, request.cost)
        if not selection.cohorts:
            return admission.create_size_refusal(request)
        transaction.append_entry(
            kind="reserve",
            run_kind=request.kind,
            run=request.name,
            cost=selection.cost,
            cohorts=sorted(selection.cohorts),
            noise_scale=selection.noise_scale,
            **({"assumption": asdict(request.assumption)} if request.assumption else {}),
            **details,
        )
        return state.runs[request.name]


def _has_terms(run: LedgerRun, terms: str) -> bool:
    """Releases before 0.3.0 recorded only the first 16 characters of the plan's digest."""
    return run.terms in (terms, terms[:16])


def _find_reservation(state: LedgerState, request: RunRequest) -> LedgerRun | None:
    state.check_open(request.name)
    run = state.runs.get(request.name)
    if run is None:
        return None
    cost = request.size_check.run_cost if request.size_check and run.noise_scale != 1 else request.cost
    if not _has_terms(run, request.terms) or not math.isclose(cost, run.cost):
        raise LedgerRefusalError("run_changed", f"run {request.name} was reserved with other settings")
    return run


def _read_stored_reply(transaction: Transaction, run: str, step: str, request_digest: str) -> bytes | None:
    state = transaction.state
    state.check_open(run)
    started_step = state.started_steps[state.get_run(run).name].get(step)
    if started_step is None:
        return None
    reply = transaction.read_reply(run, step)
    if started_step.request_digest != request_digest or (reply is None and step in state.releases[run]):
        raise LedgerRefusalError("step_unavailable", f"step {step} of run {run} was already answered")
    return reply


def _charge_write_off(transaction: Transaction) -> None:
    """Charge every cohort up to the pending write-off cost, including an empty intake cohort."""
    state = transaction.state
    for cohort in range(state.intake_cohort + 1):
        cost = state.pending_write_off_cost - state.get_local_cost(cohort)
        if cost > 0:
            name = f"{WRITE_OFF_KIND}-{len(state.heads)}"
            transaction.append_entry(kind="reserve", run=name, terms="", cost=cost, cohorts=[cohort])
    transaction.append_entry(kind="settled")
