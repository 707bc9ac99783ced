"""The outcome of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CheckResult:
    status: Literal["ok", "warning", "error"]
    """An error is a fault that breaks the platform, or a check that was denied. A warning limits it."""
    detail: str
    fix: str = ""
