"""A summary of the registry's versions and history. No model is downloaded."""

from contextlib import suppress
from datetime import UTC, datetime

from otoflow.promotion.events import STATUS, PromotionEvent, parse_events
from otoflow.promotion.listing import VersionSummary
from otoflow.registry.direct_reader import ClientRequiredError
from otoflow.registry.snapshot import RegistrySnapshot, read_local_snapshot
from otoflow.settings import MODEL_NAME


def list_versions_and_events() -> tuple[list[VersionSummary], tuple[PromotionEvent, ...]]:
    """Return every version and every event, oldest first. MLflow is imported only if it is needed."""
    snapshot = _read_snapshot()
    events, _ = parse_events(snapshot.log_entries)
    return [_summarise_version(snapshot, number) for number in snapshot.creation_timestamps], events


def _read_snapshot() -> RegistrySnapshot:
    with suppress(ClientRequiredError):
        snapshot = read_local_snapshot()
        _, is_applied = parse_events(snapshot.log_entries)
        if is_applied:
            return snapshot
    return read_snapshot_with_client()


def read_snapshot_with_client() -> RegistrySnapshot:
    """Return the snapshot of any registry, after completing an interrupted promotion."""
    from otoflow.promotion.history import PromotionHistory
    from otoflow.registry.client import open_registry
    from otoflow.registry.versions import list_all_versions

    with open_registry() as client:
        if not list_all_versions(client):
            return RegistrySnapshot({}, {}, {}, {})
        history = PromotionHistory.read(client)
        versions = list_all_versions(client)  # Reading the history may have changed their tags.
        aliases = client.get_registered_model(MODEL_NAME).aliases  # A search leaves them out.
        return RegistrySnapshot(
            creation_timestamps={str(version.version): version.creation_timestamp for version in versions},
            tags={str(version.version): version.tags for version in versions},
            aliases={alias: str(number) for alias, number in aliases.items()},
            log_entries=history.event_log.read(),
        )


def _summarise_version(snapshot: RegistrySnapshot, number: str) -> VersionSummary:
    tags = snapshot.tags[number]
    values = {
        "version": number,
        "aliases": sorted(alias for alias, target in snapshot.aliases.items() if target == number),
        "status": tags.get(STATUS, ""),
        "registered": datetime.fromtimestamp(snapshot.creation_timestamps[number] / 1000, UTC),
        "recipe": tags.get("recipe", ""),
        "synthetic": tags.get("synthetic") == "true",
        "samples_jaccard": tags.get("samples_jaccard"),
        "epsilon": tags.get("epsilon"),
    }
    return VersionSummary.from_values(values, f"the tags of version {number}")
