"""Queries about the data sets and runs that contained an erased patient."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from otoflow.data.dataset import Split
from otoflow.data.provenance import DataUse, Withdrawals
from otoflow.errors import OtoflowError
from otoflow.storage.store import Store

ERASED_PATIENT_TAG = "erased_patient"
"""Set by `forget` on each version that was fitted to the patient, for a gate that cannot read the store."""
REGISTRATION_LOCK = "registration"
"""Held while a version is registered or pruned, and while a patient is blocklisted."""
_ANCESTORS_PREFIX = "federation/ancestors"
_SPLITS: tuple[Split, ...] = ("train", "validation", "test")


class PatientErasedError(OtoflowError):
    def __init__(self) -> None:
        super().__init__(
            "a patient in this run's data set was erased with `otoflow forget`, so the run has stopped and "
            "registered nothing; run the command again to train without them"
        )


def find_split(uses: Iterable[DataUse], names: Collection[str | None]) -> Split | None:
    """Return the first of train, validation and test that `uses` has in these data sets or runs."""
    splits = {use.split for use in uses if use.name in names}
    return next((split for split in _SPLITS if split in splits), None)


def find_version_split(
    store: Store, uses: Collection[DataUse], names: Collection[str | None]
) -> Split | None:
    """Return `find_split`, also counting the training data of the models that these runs started from."""
    training_uses = [use for use in uses if use.split != "test"]
    ancestors = list_ancestors(store, names) if training_uses else set()
    return find_split(training_uses, {*names, *ancestors}) or find_split(uses, names)


def find_erased_use(store: Store, names: Collection[str | None]) -> Split | None:
    """Return `find_version_split` over all erased patients. `names` are ids of data sets and runs."""
    uses = [use for patient_uses in Withdrawals.read(store).uses.values() for use in patient_uses]
    return find_version_split(store, uses, names)


def record_ancestors(store: Store, run: str, names: Collection[str | None]) -> None:
    """Record that the federated `run` starts from a model that came from these data sets and runs."""
    ancestors = {*filter(None, names), *list_ancestors(store, names)}
    store.write(f"{_ANCESTORS_PREFIX}/{run}", "\n".join(sorted(ancestors)).encode())


def list_runs_with_ancestors(store: Store) -> list[str]:
    return [key.rpartition("/")[2] for key in store.keys(_ANCESTORS_PREFIX)]


def list_ancestors(store: Store, names: Iterable[str | None]) -> set[str]:
    """Return the ids of the data sets and runs that the runs in `names` were initialised from."""
    keys = {f"{_ANCESTORS_PREFIX}/{name}" for name in names}.intersection(store.keys(_ANCESTORS_PREFIX))
    return {ancestor for key in keys for ancestor in store.read(key).decode().split()}


def is_trained_on_erased_patient(
    store: Store, names: Collection[str | None], adaptation_datasets: Collection[str] = ()
) -> bool:
    """Return whether a version's parameters were fitted to an erased patient.

    Args:
        store: The central store.
        names: The version's data set id and run id. Their test split does not count.
        adaptation_datasets: The ids of its adaptations' data sets, of which every split counts.
    """
    is_trained = find_erased_use(store, names) in ("train", "validation")
    return is_trained or find_erased_use(store, adaptation_datasets) is not None


def check_not_erased(store: Store, names: Collection[str | None]) -> None:
    """Raise PatientErasedError if any split of these data sets contained an erased patient."""
    if find_erased_use(store, names):
        raise PatientErasedError


@contextmanager
def guard_registration(store: Store, dataset_ids: Collection[str | None]) -> Iterator[None]:
    """Check the data sets, and block erasures until the version is registered, so that `forget` lists it."""
    with store.lock(REGISTRATION_LOCK):
        check_not_erased(store, dataset_ids)
        yield
