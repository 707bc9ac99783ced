"""Listing, promoting, rolling back and exporting registered versions."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from otoflow.errors import OtoflowError
from otoflow_api.paths import Address
from otoflow_api.process import run_in_dedicated_process

if TYPE_CHECKING:
    from otoflow.promotion.checks import Check
    from otoflow.promotion.events import PromotionEvent
    from otoflow.promotion.listing import VersionSummary


@dataclass(frozen=True)
class VersionList:
    """The keys of `otoflow versions --json`, each oldest first."""

    versions: list["VersionSummary"]
    history: list["PromotionEvent"]


@dataclass(frozen=True)
class Promotion:
    """A version that is champion now, and the gate's checks. There are none if it was champion already."""

    version: int
    checks: list["Check"]
    overridden: bool


class PromotionRefusedError(OtoflowError):
    """The gate refused a version. `checks` has the result of every check."""

    def __init__(self, message: str, checks: list["Check"]) -> None:
        super().__init__(message, checks)
        self.checks = checks

    def __str__(self) -> str:
        return str(self.args[0])


@run_in_dedicated_process
def versions() -> VersionList:
    """List the registered versions, and who promoted what and when."""
    from otoflow.promotion.overview import list_versions_and_events

    version_rows, events = list_versions_and_events()
    return VersionList(version_rows, list(events))


def promote(version: str | int = "challenger", *, override: str | None = None) -> Promotion:
    """Make a version champion, or raise PromotionRefusedError if it does not pass the gate.

    Args:
        version: challenger, or a version's number.
        override: The reason to promote it despite failed or inconclusive checks.
    """
    promotion, refusal = _run_gate(str(version), override)
    if refusal:
        raise PromotionRefusedError(refusal, promotion.checks)
    return promotion


@run_in_dedicated_process
def _run_gate(version: str, override: str | None) -> tuple[Promotion, str | None]:
    from otoflow.promotion.promote import promote_version

    outcome = promote_version(version, override)
    overridden = not all(check.passed for check in outcome.checks)
    return Promotion(int(outcome.version), list(outcome.checks), overridden), outcome.describe_refusal()


@run_in_dedicated_process
def rollback(reason: str = "") -> int:
    """Restore the previous champion, and return its number.

    Args:
        reason: Why, for the history.
    """
    from otoflow.promotion.promote import roll_back_champion

    return int(str(roll_back_champion(reason).champion))


@run_in_dedicated_process
def export(directory: Address, model: str | int = "champion") -> int:
    """Write a version to a directory that is served without MLflow, and return the version's number.

    Args:
        directory: A new or empty directory.
        model: champion, challenger or a version's number.
    """
    from otoflow.registry.export import export_version

    return int(export_version(str(model), Path(directory).expanduser()))
