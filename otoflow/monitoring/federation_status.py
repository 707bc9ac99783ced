"""Privacy budgets and round progress, which the coordinator stores so that they outlast its process."""

import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from types import TracebackType
from typing import ClassVar, Literal, Protocol, Self

from otoflow.errors import OtoflowError
from otoflow.serialization import VersionedDocument
from otoflow.storage.cached_reader import CachedDocumentReader, build_document_key
from otoflow.storage.store import Store

RUNS_PREFIX = "monitoring/runs"
BUDGETS_PREFIX = "monitoring/budgets"
RETAINED_RUN_COUNT = 5

RunState = Literal["running", "finished", "failed"]


class BudgetStatusLike(Protocol):
    @property
    def epsilon_spent(self) -> float: ...
    @property
    def epsilon_budget(self) -> float: ...


class RoundResultLike(Protocol):
    @property
    def number(self) -> int: ...
    @property
    def round_count(self) -> int: ...
    @property
    def sites(self) -> Collection[str]: ...
    @property
    def absent_sites(self) -> Collection[str]: ...
    @property
    def budget_statuses(self) -> Mapping[str, BudgetStatusLike]: ...


class SiteBudget(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.site-budget"
    VERSION: ClassVar[int] = 1

    site: str
    epsilon_spent: float | None
    """None once the site has taken part in a run without privacy."""
    epsilon_budget: float | None


class RunProgress(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.run-progress"
    VERSION: ClassVar[int] = 1

    run: str
    state: RunState = "running"
    round: int = 0
    rounds: int = 0
    last_round: dict[str, int]
    """The latest round that each site answered."""
    absent: tuple[str, ...] = ()
    updated: float


class FederationStatusWriter:
    """Records the status of one run. A store error is logged, and never stops the training."""

    def __init__(self, store: Store, run: str) -> None:
        self._store = store
        self._progress = RunProgress(run=run, last_round={}, updated=time.time())
        self._budgets: dict[str, SiteBudget] = {}

    def __enter__(self) -> Self:
        self._update_progress()
        _try_store_operation(self._delete_old_runs)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._update_progress(state="failed" if error else "finished")

    def record_round(self, round_result: RoundResultLike) -> None:
        """Store the progress and the budgets after a completed round."""
        self.record_budgets(round_result.budget_statuses)
        last_round = dict.fromkeys(round_result.absent_sites, 0) | self._progress.last_round
        last_round |= dict.fromkeys(round_result.sites, round_result.number)
        self._update_progress(
            round=round_result.number,
            rounds=round_result.round_count,
            last_round=last_round,
            absent=tuple(round_result.absent_sites),
        )

    def record_budgets(self, budget_statuses: Mapping[str, BudgetStatusLike]) -> None:
        """Store each site's epsilon values, if they changed."""
        for site, budget_status in budget_statuses.items():
            spent = budget_status.epsilon_spent
            budget = budget_status.epsilon_budget
            document = SiteBudget(
                site=site,
                epsilon_spent=spent if math.isfinite(spent) else None,
                epsilon_budget=budget if math.isfinite(budget) else None,
            )
            if self._budgets.get(site) != document and self._write_document(BUDGETS_PREFIX, site, document):
                self._budgets[site] = document

    def _update_progress(self, **changes: object) -> None:
        self._progress = self._progress.replace(updated=time.time(), **changes)
        self._write_document(RUNS_PREFIX, self._progress.run, self._progress)

    def _write_document(self, prefix: str, name: str, document: VersionedDocument) -> bool:
        return _try_store_operation(
            lambda: self._store.write(build_document_key(prefix, name), document.to_json())
        )

    def _delete_old_runs(self) -> None:
        runs = sorted(
            CachedDocumentReader(self._store, RUNS_PREFIX, RunProgress).read(),
            key=lambda progress: progress.updated,
        )
        for progress in runs[:-RETAINED_RUN_COUNT]:
            self._store.delete(build_document_key(RUNS_PREFIX, progress.run))


def _try_store_operation(operation: Callable[[], None]) -> bool:
    """Call `operation` and return whether it succeeded. A store error is logged."""
    try:
        operation()
    except (OtoflowError, OSError) as error:
        logging.getLogger(__name__).warning("The federation's metrics are out of date: %s", error)
        return False
    return True
