"""Replicas of local sites' ledgers, stored outside every home directory.

Copies of one ledger share a replica, and each appends the entries that the others have made. A new
ledger inherits the charges that other replicas hold for its patients. A new, copied or restored home
directory therefore does not reset the budget.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from filelock import FileLock

from otoflow.errors import OtoflowError
from otoflow.privacy import ledger_replica
from otoflow.privacy.ledger_state import InheritedCharge, LedgerRun, LedgerState, replay_entries
from otoflow.serialization import compute_sha256
from otoflow.storage.store import DirectoryStore


@dataclass(frozen=True)
class Replica:
    """An external replica, compared with one ledger's state."""

    store: DirectoryStore
    head: str | None
    """The replica's anchor, or None if nothing has been written to it."""
    newer_entries: list[bytes]
    """The entries that follow the ledger's last one."""
    is_new_fork: bool = False
    """Whether the ledger has diverged from every existing replica with its key."""


class ReplicaDirectory:
    """A directory with one subdirectory, in the format of `ledger_replica`, per ledger history."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def lock_all(self) -> FileLock:
        """Return the lock under which a ledger reads the other replicas and then reserves."""
        return self._create_lock("all")

    def lock_ledger(self, state: LedgerState) -> FileLock:
        """Return the lock that the copies of one ledger share."""
        return self._create_lock(_get_ledger_id(state))

    def find_replica(self, state: LedgerState) -> Replica:
        """Return the replica whose history is a prefix or an extension of that of `state`."""
        for index in count():
            store = DirectoryStore(self.path / f"{_get_ledger_id(state)}-{index}")
            head = ledger_replica.read_anchor(store)
            if head is None or state.accounts_for(head):
                return Replica(store, head, [], is_new_fork=head is None and index > 0)
            entries = list(ledger_replica.read_entries(store))
            shared_head = replay_entries(entries[: len(state.heads)], store.uri).head
            if not entries or shared_head in state.heads:
                return Replica(store, head, entries[len(state.heads) :])
        raise AssertionError("unreachable")

    def find_inherited_charges(self, state: LedgerState, images: Iterable[str]) -> dict[str, InheritedCharge]:
        """Return other ledgers' charges for the units of `state` that it lacks or holds with other values.

        `images` are the content hashes of the images in the store of `state`.
        """
        owners = {image: state.owners.get(state.hash_image(image), set()) for image in images}
        original_charges: dict[str, InheritedCharge] = {}
        copied_charges: dict[str, InheritedCharge] = {}
        units_by_charge = defaultdict(
            set, {charge_id: set(charge.units) for charge_id, charge in state.inherited.items()}
        )
        for other_state in self._read_other_states(state):
            matches = _match_units(state, owners, other_state)
            charges = {run.charge_id: _describe_charge(run, other_state) for run in other_state.runs.values()}
            for charge_id, charge in (other_state.inherited | charges).items():
                units_by_charge[charge_id].update(*(matches.get(unit, ()) for unit in charge.units))
                # Two forks can hold one charge, and only one of them may have refunded it.
                charges_by_id = original_charges if charge_id in charges else copied_charges
                if charge_id not in charges_by_id or charge.cost > charges_by_id[charge_id].cost:
                    charges_by_id[charge_id] = charge
        inherited = {
            charge_id: replace(charge, units=sorted(units_by_charge[charge_id]))
            for charge_id, charge in (copied_charges | state.inherited | original_charges).items()
            if units_by_charge[charge_id] and charge_id not in state.heads
        }
        return {
            charge_id: charge
            for charge_id, charge in inherited.items()
            if charge != state.inherited.get(charge_id)
        }

    def _read_other_states(self, state: LedgerState) -> Iterator[LedgerState]:
        for path in sorted(self.path.glob("*/")):
            store = DirectoryStore(path)
            head = ledger_replica.read_anchor(store)
            if head and head not in state.heads:
                other_state = replay_entries(ledger_replica.read_entries(store), store.uri)
                if head not in other_state.heads:
                    raise OtoflowError(
                        f"the ledger replica {path} is damaged, so its charges cannot be inherited; restore "
                        "it, or repair it by running `otoflow privacy` in the home that it belongs to"
                    )
                yield other_state

    def _create_lock(self, name: str) -> FileLock:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return FileLock(self.path / f"{name}.lock")


def _get_ledger_id(state: LedgerState) -> str:
    return compute_sha256(state.key)[:16]


def _match_units(
    state: LedgerState, owners: Mapping[str, set[str]], other_state: LedgerState
) -> dict[str, set[str]]:
    """Return, by unit of `other_state`, the units of `state` that share an image or an identifier with it.

    `owners` holds the units of `state` by the content hash of each image.
    """
    matches: dict[str, set[str]] = defaultdict(set)
    for image, units in owners.items():
        for other_unit in other_state.owners.get(other_state.hash_image(image), ()):
            matches[other_unit].update(units)
    for identifier, units in state.identifier_owners.items():
        for other_unit in other_state.identifier_owners.get(identifier, ()):
            matches[other_unit].update(units)
    return matches


def _describe_charge(run: LedgerRun, state: LedgerState) -> InheritedCharge:
    units = list(state.run_units[run.name])
    return InheritedCharge(
        run.name, run.started, run.cost, run.kind, run.requester, run.purpose, units, run.fallback_factor
    )
