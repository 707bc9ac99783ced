"""The events of the promotion history."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, Literal

from pydantic import AwareDatetime

from otoflow.registry.direct_reader import STATUS_TAG
from otoflow.serialization import VersionedDocument

Action = Literal["promoted", "refused", "rolled back", "reverted"]

# A version's tags, which show the history's outcome in the MLflow UI.
STATUS = STATUS_TAG
OUTCOME_TAG = "outcome"
DEPLOYMENT_TAG = "deployment"
OVERRIDE_TAG = "override"
"""The tag that holds the reason to override the gate, for an alias that is set manually."""


class PromotionEvent(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.promotion"
    VERSION: ClassVar[int] = 1

    at: AwareDatetime
    by: str
    action: Action
    version: str
    """The one promoted, refused, rolled back from, or reverted because it could not be served."""
    champion: str | None
    """The champion afterwards."""
    reason: str = ""
    """Why a person overrode the gate or rolled back."""
    problems: str = ""
    """The checks that failed, or what went wrong in serving."""

    def __str__(self) -> str:
        summary = f"version {self.version} {self.action} by {self.by} at {self.at:%Y-%m-%d %H:%M:%S} UTC"
        return "; ".join(filter(None, [summary, self.remarks]))

    @property
    def remarks(self) -> str:
        if self.action == "promoted" and self.problems:
            return f'override "{self.reason}" despite {self.problems}'
        return self.problems or self.reason


def compute_champion_stack(events: Iterable[PromotionEvent]) -> list[str]:
    """Return the stack of champions, the current one last. An undone promotion is popped from it."""
    stack: list[str] = []
    for event in events:
        if event.action in ("rolled back", "reverted"):
            stack.pop()
            while event.champion in stack[:-1] and stack[-1] != event.champion:
                stack.pop()
        if event.champion and stack[-1:] != [event.champion]:
            stack.append(event.champion)
    return stack


def format_event_key(number: int) -> str:
    return f"event-{number:06}"


def parse_events(entries: Mapping[str, str]) -> tuple[tuple[PromotionEvent, ...], bool]:
    """Return every event in the log `entries`, and whether the last is marked done."""
    events: list[PromotionEvent] = []
    while (key := format_event_key(len(events) + 1)) in entries:
        events.append(PromotionEvent.from_json(entries[key].encode(), f"{key} of the promotion history"))
    is_applied = not events or f"{format_event_key(len(events))}.done" in entries
    return tuple(events), is_applied
