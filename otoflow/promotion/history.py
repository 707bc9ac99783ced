"""The promotion history: who made which version champion, and when.

An event is written under the next sequence number, which only one writer can take; any other retries. The
alias and the tags are then updated, and the event is marked done. A reader completes any event that is not
done, so a crash loses nothing. After that, an alias that differs from the history was moved manually.
"""

from dataclasses import dataclass
from typing import Self

from mlflow import MlflowClient

from otoflow.promotion.events import (
    OUTCOME_TAG,
    OVERRIDE_TAG,
    STATUS,
    PromotionEvent,
    compute_champion_stack,
    format_event_key,
    parse_events,
)
from otoflow.registry.append_only_log import AppendOnlyLog
from otoflow.registry.client import set_tag_or_alias, suppress_mlflow_errors
from otoflow.registry.direct_reader import CHAMPION
from otoflow.registry.versions import find_version
from otoflow.settings import MODEL_NAME


class ConcurrentUpdateError(Exception):
    """Another event was recorded since this history was read."""


@dataclass(frozen=True)
class PromotionHistory:
    event_log: AppendOnlyLog
    events: tuple[PromotionEvent, ...]

    @classmethod
    def read(cls, client: MlflowClient) -> Self:
        """Return the history, after applying its last event to the registry if that is not marked done."""
        event_log = AppendOnlyLog.open(client)
        events, is_applied = parse_events(event_log.read())
        while not is_applied:
            _apply_last_event(client, events)
            event_log.write(f"{format_event_key(len(events))}.done", "yes")
            # This may have overwritten the alias of a concurrent later event, which is then applied again.
            applied_events = events
            events, _ = parse_events(event_log.read())
            is_applied = events == applied_events
        return cls(event_log, events)

    @property
    def champion(self) -> str | None:
        return self.events[-1].champion if self.events else None

    @property
    def previous_champion(self) -> str | None:
        """The version that a rollback would restore."""
        champions = compute_champion_stack(self.events)
        return champions[-2] if len(champions) > 1 else None

    @property
    def is_restored(self) -> bool:
        """Whether the champion was restored, rather than newly promoted."""
        actions = [event.action for event in self.events if event.action != "refused"]
        return actions[-1:] != ["promoted"]

    def record_event(self, event: PromotionEvent) -> PromotionEvent:
        """Append and apply `event`, and return it. Raise ConcurrentUpdateError if the history is stale."""
        if not self.event_log.write(format_event_key(len(self.events) + 1), event.to_json().decode()):
            raise ConcurrentUpdateError
        self.read(self.event_log.client)
        return event


def _apply_last_event(client: MlflowClient, events: tuple[PromotionEvent, ...]) -> None:
    """Set the tags and the champion alias according to the last of `events`."""
    event = events[-1]
    previous_champion = events[-2].champion if len(events) > 1 else None
    statuses = {previous_champion: "former champion", event.version: event.action, event.champion: CHAMPION}
    alias_target = None
    for number, status in statuses.items():
        version = find_version(client, number) if number is not None else None
        if number is None or not version:
            continue
        set_tag_or_alias(client.set_model_version_tag, number, STATUS, status)
        if number == event.version:
            set_tag_or_alias(client.set_model_version_tag, number, OUTCOME_TAG, str(event))
            if version.tags.get(OVERRIDE_TAG):  # A reason is good for one attempt.
                set_tag_or_alias(client.set_model_version_tag, number, OVERRIDE_TAG, "")
        if number == event.champion:
            alias_target = number
    if alias_target:
        set_tag_or_alias(client.set_registered_model_alias, CHAMPION, alias_target)
    elif find_version(client, CHAMPION):
        # Deleting requires the MANAGE permission. Without it, the status tag marks the version as refused.
        with suppress_mlflow_errors("PERMISSION_DENIED"):
            client.delete_registered_model_alias(MODEL_NAME, CHAMPION)
