"""The outcome of one check of the gate."""

from typing import Literal

from otoflow.serialization import ImmutableModel

CheckResult = Literal["pass", "fail", "inconclusive", "note"]
_PRECEDENCE = ("inconclusive", "pass", "fail")


class Check(ImmutableModel):
    name: str
    result: CheckResult
    detail: str
    serious: bool = False
    """Whether it concerns a serious finding, so that `inconclusive` refuses the version."""
    final: bool = False
    """Whether a failure cannot be overridden."""
    adapted: bool = False
    """Whether it rests on an adaptation's cross-validation, which no evaluation adds to."""

    @property
    def passed(self) -> bool:
        return self.result != "fail" and not (self.result == "inconclusive" and self.serious)

    def __str__(self) -> str:
        prefix = "inconclusive, " if self.result == "inconclusive" else ""
        return f"{self.name}: {prefix}{self.detail}"


def select_decisive_check(*checks: Check) -> Check:
    """Return the check of highest precedence (fail, pass, inconclusive), and the last one of a tie."""
    return max(reversed(checks), key=lambda check: _PRECEDENCE.index(check.result))


def annotate_check(check: Check, remark: str) -> Check:
    """Return `check` with `remark` appended to its detail."""
    return check.replace(detail=f"{check.detail} ({remark})")


def create_check(name: str, passed: bool, detail: str, final: bool = False) -> Check:
    """Return a check that passes or fails. With `final`, a failure cannot be overridden."""
    return Check(name=name, result="pass" if passed else "fail", detail=detail, final=final)
