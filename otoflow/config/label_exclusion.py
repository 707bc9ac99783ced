"""The labels that rule out other labels of an image."""

from collections.abc import Collection

from otoflow.config.taxonomy import Taxonomy

_EXCLUSIVE_NAMES = ("unlabelable", "normal")


def find_exclusive_label(taxonomy: Taxonomy, labels: Collection[str]) -> str | None:
    """Return the id of `unlabelable` or `normal` if it is in `labels` beside another label, or None."""
    findings = filter(None, map(taxonomy.find_finding, _EXCLUSIVE_NAMES))
    exclusive_ids = [finding.id for finding in findings if finding.id in labels]
    return exclusive_ids[0] if exclusive_ids and len(set(labels)) > 1 else None


def find_contradicting_label(taxonomy: Taxonomy, labels: Collection[str]) -> str | None:
    """Return the id of `unlabelable` beside any label, or of `normal` beside a serious one, or None.

    A model may itself report `normal` beside a finding that is not serious.
    """
    exclusive_label = find_exclusive_label(taxonomy, labels)
    if exclusive_label and taxonomy[exclusive_label] == taxonomy.find_finding("normal"):
        return exclusive_label if any(taxonomy[label].serious for label in labels) else None
    return exclusive_label
