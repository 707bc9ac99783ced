"""Detection of model versions whose site names are patient ids."""

import json

from otoflow.labels.site_names import find_patient_like_names
from otoflow.model.directory import ModelDirectory
from otoflow.model.reference_profile import REFERENCE_FILE


def count_groups_by_site(model: ModelDirectory) -> dict[str, float]:
    """Return the sites in the version's drift reference whose names can come from a label file.

    A federated version has no data set id. Its site names come from site policies, never from a label file.
    """
    path = model.path / REFERENCE_FILE
    if not model.spec.dataset or not path.exists():
        return {}
    sites = json.loads(path.read_bytes())["sites"]
    return {name: profile["ears"] for name, profile in sites.items()}


def describe_patient_id_leak(model: ModelDirectory) -> str | None:
    """Return why the version must not be promoted or exported, or None. The text contains no patient id."""
    patient_ids = find_patient_like_names(count_groups_by_site(model))
    if not patient_ids:
        return None
    return (
        f"{len(patient_ids)} of its site names appear to be patient ids, from a column such as "
        '"Hospital ID"; run `otoflow leaks`, and train again with that column mapped to patient'
    )
