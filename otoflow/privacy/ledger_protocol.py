"""The ledger operations that a site's request handler depends on."""

from collections.abc import Callable, Collection
from datetime import datetime
from typing import Protocol

from otoflow.privacy.admission import RunRequest
from otoflow.privacy.ledger import LedgerQuote, StepCost
from otoflow.privacy.ledger_state import LedgerRun


class RunLedger(Protocol):
    """Admits runs and records their releases. A real site uses `Ledger`, which documents the guarantees.

    Every cost and limit is a Gaussian privacy cost μ².
    """

    key: bytes
    """The site's secret, from which its keys for secure aggregation are derived."""

    def quote_run(self, request: RunRequest, limit: float, *, request_approval: bool = False) -> LedgerQuote:
        """Return the outcome that `admit_run` would have, without charging anything."""

    def admit_run(self, request: RunRequest, limit: float, units: Collection[str] | None = None) -> LedgerRun:
        """Reserve the cost of `request` within `limit` and return the reservation."""

    def get_participants(self, run: str) -> frozenset[str]:
        """Return the privacy units that were charged for `run`."""

    def release_step(
        self,
        run: str,
        step: str,
        request: bytes,
        compute: Callable[[], bytes],
        get_cost: StepCost | None = None,
    ) -> bytes:
        """Return the reply to `request` for `step` of `run`, calling `compute` if none is stored."""

    def close_run(self, run: str, terms: str | None = None, get_cost: StepCost | None = None) -> None:
        """End `run` and refund the cost of the steps that it did not start."""

    def get_spent_cost(self) -> float:
        """Return the highest total cost charged to any cohort."""

    def get_next_opening(self) -> datetime | None:
        """Return when the next cohort opens, or None if the intake cohort is open already."""

    def get_head(self) -> str:
        """Return the hash of the history up to the latest charge or release."""

    def require_head(self, head: str) -> None:
        """Raise an error unless the history includes `head`."""
