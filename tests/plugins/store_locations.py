"""Fails any test in which otoflow's own code writes a store key outside `STORE_LOCATIONS`."""

import sys

import pytest

from otoflow.storage.locations import DATASET_ARTIFACT, STORE_LOCATIONS
from otoflow.storage.store import DirectoryStore


@pytest.fixture(autouse=True)
def unregistered_store_keys():
    registered_names = {location.name for location in STORE_LOCATIONS}
    original_write = DirectoryStore.write
    keys = []

    def record_and_write(store, key, *arguments, **options):
        caller = sys._getframe(1).f_globals["__name__"]
        # Erasure also rewrites pipeline artifacts, whose keys begin with a run's name.
        is_store_write = caller.startswith("otoflow") and not key.endswith(f"/{DATASET_ARTIFACT.name}")
        if is_store_write and key.partition("/")[0] not in registered_names:
            keys.append(key)
        return original_write(store, key, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DirectoryStore, "write", record_and_write)
        yield keys
    assert not keys, (
        "register these prefixes in otoflow/storage/locations.py, and decide what `forget` does with them"
    )
