"""One version in a listing. The API returns it to callers, so this module must not import MLflow."""

from datetime import datetime

from otoflow.serialization import ImmutableModel


class VersionSummary(ImmutableModel):
    version: str
    aliases: tuple[str, ...]
    status: str
    registered: datetime
    recipe: str
    synthetic: bool
    samples_jaccard: float | None
    epsilon: float | None
