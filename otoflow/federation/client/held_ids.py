"""Patient ids that are held back from enrolment because they bring images charged under another id.

Such an id is either the same patient again, whom the administrator merges into the earlier id, or another
patient with a misfiled image, whose row the administrator corrects.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from otoflow.data.sources import RejectedFile
from otoflow.grouping import similarity
from otoflow.grouping.descriptors import load_descriptors
from otoflow.grouping.split_registry import CERTAIN_COPY_CORRELATION
from otoflow.labels.loader import Entry
from otoflow.privacy.ledger import Ledger
from otoflow.storage.store import Store

HELD_REASON = (
    "its patient id is new but brings an image of a patient who was charged under another id; if both ids "
    "are one patient, run `otoflow site merge-ids`, and otherwise remove the misfiled image"
)
MISFILED_REASON = "it was charged under another patient id, which is still enrolled"

EntriesByImage = dict[str, list[Entry]]
"""The label entries of the files that contain each image, by image hash."""


def apply_aliases(
    units: Mapping[str, EntriesByImage], aliases: Mapping[str, str]
) -> dict[str, EntriesByImage]:
    """Return `units` with each key of `aliases` merged into the unit that it maps to."""
    merged: dict[str, EntriesByImage] = defaultdict(dict)
    for unit, files in units.items():
        target = merged[aliases.get(unit, unit)]
        for image, entries in files.items():
            target[image] = [*target.get(image, ()), *entries]
    return dict(merged)


def hold_back_units(
    store: Store, ledger: Ledger, units: dict[str, EntriesByImage], rejected: list[RejectedFile]
) -> dict[str, str]:
    """Move from `units` to `rejected` the files that would otherwise get a second budget.

    An uncharged unit with an image of a charged unit, or a re-encoded copy of one, is removed whole. A
    charged unit loses the images that were charged only under other units that are still present.

    Returns:
        For each removed unit, the charged unit that has most of its images.
    """
    charged_units = ledger.get_charged_units()
    images = [key.rpartition("/")[2] for key in store.keys("images")]
    owners = ledger.get_charged_owners(images)
    charged_patients = _find_charged_patients(ledger.get_owners(images), units, charged_units)
    new_images = {image for unit in units.keys() - charged_units for image in units[unit]}
    charged_patients |= _find_owners_of_copies(
        store, sorted(new_images - charged_patients.keys()), charged_patients
    )
    held_units = {}
    present_units = frozenset(units)
    for unit, files in sorted(units.items()):
        if unit in charged_units:
            for image in list(files):
                if unit not in owners.get(image, {unit}) and owners[image] & present_units:
                    rejected += _reject_entries(files.pop(image), MISFILED_REASON)
            continue
        earlier_owner_counts = Counter(
            owner for image in files for owner in sorted(charged_patients.get(image, ()))
        )
        if earlier_owner_counts:
            [(held_units[unit], _)] = earlier_owner_counts.most_common(1)
            for entries in units.pop(unit).values():
                rejected += _reject_entries(entries, HELD_REASON)
    return held_units


def _find_charged_patients(
    earlier_owners: Mapping[str, frozenset[str]],
    units: Mapping[str, EntriesByImage],
    charged_units: frozenset[str],
) -> dict[str, set[str]]:
    """Return, by image, those of `charged_units` that had it earlier or have it in `units`."""
    patients = {image: set(owners & charged_units) for image, owners in earlier_owners.items()}
    for unit in charged_units & units.keys():
        for image in units[unit]:
            patients[image].add(unit)
    return {image: owners for image, owners in patients.items() if owners}


def _find_owners_of_copies(
    store: Store, images: Sequence[str], owners: Mapping[str, Collection[str]]
) -> dict[str, set[str]]:
    """Return the `owners` of the images of which each of `images` is a certain copy."""
    copy_owners: dict[str, set[str]] = defaultdict(set)
    if images and owners:
        candidates = [*images, *owners]
        pairs = similarity.find_copy_pairs(load_descriptors(store, candidates), np.arange(len(images)))
        for query, match, correlation in zip(*pairs, strict=True):
            if correlation > CERTAIN_COPY_CORRELATION:
                copy_owners[candidates[query]].update(owners.get(candidates[match], ()))
    return copy_owners


def _reject_entries(entries: Sequence[Entry], reason: str) -> list[RejectedFile]:
    return [entry.source.create_rejection(entry.path, reason, entry.patient) for entry in entries]
