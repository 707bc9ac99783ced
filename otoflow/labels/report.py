"""The report of how a label file's columns and symbols, or a source's directories, were read."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

label_log = logging.getLogger("otoflow.labels")
"""Receives, at level INFO, how each label file was read."""

_MAX_PRINTED_NAMES = 40


@dataclass(frozen=True)
class LabelReport:
    """Each list has pairs of the text in the file and its interpretation. None has a patient id."""

    source: str
    format: str
    columns: list[tuple[str, str]]
    symbols: list[tuple[str, str]]
    names: list[tuple[str, str]]

    def format_text(self) -> str:
        names = self.names[:_MAX_PRINTED_NAMES]
        sections = {"column": self.columns, "symbol": self.symbols, "name": names}
        rows = [(f"{kind:<6} {text}", meaning) for kind, pairs in sections.items() for text, meaning in pairs]
        width = min(48, max((len(text) for text, _ in rows), default=0))
        lines = [f"  {text:<{width}}  {meaning}" for text, meaning in rows]
        if len(self.names) > len(names):
            lines.append(f"  and {len(self.names) - len(names)} more names")
        return "\n".join([f"Reading {self.source} ({self.format}):", *lines])


Reporter = Callable[[LabelReport], None]


def log_report(report: LabelReport) -> None:
    label_log.info(report.format_text())
