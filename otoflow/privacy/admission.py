"""Selection of the cohorts that take part in a run.

Every function here depends only on the request, the clock, earlier charges and earlier noised counts. An
empty cohort is treated like any other, so no outcome shows whether a patient has enrolled.
"""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta

from otoflow.privacy.ledger_state import (
    COUNT_KIND,
    WRITE_OFF_KIND,
    HonestyAssumption,
    LedgerRefusalError,
    LedgerState,
)

# Costs are summed in floating point, so a run that costs exactly the budget may exceed it by rounding.
ROUNDING_TOLERANCE = 1 + 1e-9


@dataclass(frozen=True)
class SizeCheck:
    """The conditions under which cohorts after the first take part in a run.

    They are counted together at `count_cost`. If the noised count reaches `min_units`, the run proceeds
    with its noise multiplied by `noise_scale`, which lowers its cost to `run_cost` and so offsets the
    count.
    """

    count_cost: float
    run_cost: float
    noise_scale: float
    min_units: float


@dataclass(frozen=True)
class RunRequest:
    """A run's request for privacy budget. Every cost in it is a μ²."""

    name: str
    terms: str
    """The digest of the plan."""
    cost: float
    kind: str = "training"
    requester: str = ""
    purpose: str = ""
    new_cohorts_only: bool = False
    size_check: SizeCheck | None = None
    max_automatic_cost: float = math.inf
    """The most that a cohort may be charged, over all runs, between two runs that were approved."""
    assumption: HonestyAssumption | None = None

    def __post_init__(self) -> None:
        if not self.cost >= 0:
            raise ValueError(f"cost must be non-negative, got {self.cost}")


@dataclass(frozen=True)
class CohortSelection:
    """The cohorts that a run is to be charged to."""

    cohorts: frozenset[int]
    cost: float
    """The cost reserved from each of `cohorts`."""
    noise_scale: float = 1
    uncounted_cohorts: frozenset[int] = frozenset()
    """Those of `cohorts` that must be counted first."""


def get_next_opening(state: LedgerState, interval: timedelta) -> datetime | None:
    """Return when the intake cohort opens, or None for the first cohort, which is open from the start.

    The calendar has one date every `interval` from the ledger's first charge. The intake cohort opens on the
    first date after the previous cohort was first charged.
    """
    if not state.runs:
        return None
    runs = list(state.runs.values())
    previous_cohort = state.intake_cohort - 1
    first_charge_time = datetime.fromisoformat(runs[0].started)
    charged_at = next(datetime.fromisoformat(run.started) for run in runs if previous_cohort in run.cohorts)
    return first_charge_time + ((charged_at - first_charge_time) // interval + 1) * interval


def select_cohorts(
    state: LedgerState, request: RunRequest, limit: float, open_cohorts: range
) -> CohortSelection:
    """Return those of `open_cohorts` that stay within the cost `limit` if charged for `request`.

    Raises:
        LedgerRefusalError: If no cohort qualifies.
    """
    eligible_cohorts = set(open_cohorts)
    if request.new_cohorts_only:
        eligible_cohorts -= _find_trained_cohorts(state)
    if not eligible_cohorts:
        raise LedgerRefusalError(
            "no_new_cohort", f"run {request.name} needs a cohort that has not trained yet"
        )
    spent_by_cohort = state.compute_spent_by_cohort()

    def find_cohorts_within_limit(cost: float) -> frozenset[int]:
        return frozenset(
            cohort
            for cohort in eligible_cohorts
            if spent_by_cohort[cohort] + cost <= limit * ROUNDING_TOLERANCE
        )

    selected_cohorts = find_cohorts_within_limit(request.cost)
    size_check = request.size_check
    if size_check:
        first_cohort = selected_cohorts & {0}
        later_cohorts = find_cohorts_within_limit(size_check.run_cost) - {0}
        noised_count = _find_count(state, later_cohorts, size_check.count_cost)
        if noised_count is None:
            uncounted = find_cohorts_within_limit(size_check.count_cost + size_check.run_cost) - {0}
            if uncounted:
                return CohortSelection(
                    first_cohort | uncounted, size_check.run_cost, size_check.noise_scale, uncounted
                )
        elif noised_count >= size_check.min_units:
            return CohortSelection(first_cohort | later_cohorts, size_check.run_cost, size_check.noise_scale)
        elif not first_cohort:
            raise create_size_refusal(request)
        selected_cohorts = first_cohort
    if not selected_cohorts:
        raise LedgerRefusalError(
            "budget_exhausted", f"run {request.name} would take every cohort past the site's privacy budget"
        )
    return CohortSelection(selected_cohorts, request.cost)


def create_size_refusal(request: RunRequest) -> LedgerRefusalError:
    return LedgerRefusalError(
        "cohort_too_small", f"the new cohorts are too small for the noise of {request.name}"
    )


def _find_count(state: LedgerState, cohorts: frozenset[int], min_cost: float) -> float | None:
    """Return the latest noised count of exactly `cohorts` whose noise is at most that of `min_cost`."""
    for run in reversed(state.runs.values()):
        if run.kind == COUNT_KIND and run.cohorts == cohorts and run.cost * ROUNDING_TOLERANCE >= min_cost:
            return run.noised_count
    return None


def _find_trained_cohorts(state: LedgerState) -> set[int]:
    """Return the cohorts on which a model may have been trained, under this ledger or another."""
    kinds = ("training", WRITE_OFF_KIND)
    local_cohorts = [run.cohorts for run in state.runs.values() if run.kind in kinds and run.cost]
    inherited_cohorts = [
        state.unit_cohorts[unit]
        for charge in state.inherited.values()
        if charge.kind in kinds and charge.cost
        for unit in charge.units
    ]
    return set().union(*local_cohorts, *inherited_cohorts)
