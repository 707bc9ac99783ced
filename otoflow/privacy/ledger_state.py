"""The state of a privacy ledger, computed by replaying its hash-chained entries."""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal

from otoflow.errors import OtoflowError
from otoflow.serialization import VersionedDocument, compute_sha256

WRITE_OFF_KIND = "write-off"
"""The kind of a write-off's charges, and the prefix of their names."""
COUNT_KIND = "count"
"""The kind of the charge for a noised count of cohorts."""
_UNPUBLISHED_KINDS = ("enrol", "identify", "alias", "request", "decision", "start")
"""Entries of these kinds do not change the head that the coordinator sees."""

RefusalCode = Literal[
    "awaiting_approval",
    "budget_exhausted",
    "cohort_too_small",
    "ledger_lost",
    "no_new_cohort",
    "outside_policy",
    "run_changed",
    "run_closed",
    "run_name_reserved",
    "run_rejected",
    "run_unknown",
    "step_unavailable",
]
ApprovalStatus = Literal["pending", "approved", "rejected", "withdrawn"]


class LedgerRefusalError(OtoflowError):
    """A refused request. `code` may be sent to the coordinator; the message must stay at the site."""

    def __init__(self, code: RefusalCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class _GenesisEntry(VersionedDocument):
    """The first entry of every ledger."""

    FORMAT = "otoflow-ledger"
    VERSION = 1
    key: str


@dataclass(frozen=True)
class StepRelease:
    step: str
    released_at: str


@dataclass(frozen=True)
class StartedStep:
    """A step that has read data, whether it was then released or failed."""

    request_digest: str
    cumulative_cost: float | None
    """The cost of this and all earlier steps of the run. Entries before 0.3.0 lack it."""


@dataclass(frozen=True)
class HonestyAssumption:
    """The condition on which a run with shared noise costs what it is charged."""

    sites: Sequence[str]
    honest_sites: int
    """At least this many of `sites`, including this one, add their noise shares and keep them secret."""
    fallback_factor: float
    """Otherwise the run's releases cost at most this many times their charge."""


@dataclass(frozen=True)
class LedgerRun:
    """One charge against some cohorts: a run, a noised count or a write-off."""

    name: str
    started: str
    terms: str
    cost: float
    """The reserved cost, or the released cost once `closed_at` is set."""
    cohorts: frozenset[int]
    kind: str = "training"
    requester: str = ""
    purpose: str = ""
    noise_scale: float = 1
    """The factor by which the site raises the plan's noise to pay for a count."""
    noised_count: float | None = None
    closed_at: str | None = None
    charge_id: str = ""
    """The head of the entry that made the charge, which identifies it in other ledgers."""
    assumption: HonestyAssumption | None = None

    @property
    def fallback_factor(self) -> float:
        return self.assumption.fallback_factor if self.assumption else 1


@dataclass(frozen=True)
class InheritedCharge:
    """A charge that another ledger made for the patients of `units`."""

    run: str
    started: str
    cost: float
    kind: str
    requester: str
    purpose: str
    units: list[str]
    fallback_factor: float = 1


@dataclass(frozen=True)
class Approval:
    """A run's request for the administrator's approval, and the decision on it."""

    run: str
    terms: str
    cost: float
    kind: str
    requester: str
    purpose: str
    requested_at: str
    status: ApprovalStatus = "pending"
    decided_at: str | None = None
    decided_by: str = ""
    fallback_factor: float = 1
    """Above 1 if the run would share its noise; see `HonestyAssumption`."""


@dataclass
class LedgerState:
    """The result of applying a ledger's entries in order. `heads` maps each entry's hash to its position."""

    heads: dict[str, int] = field(default_factory=dict)
    head: str = ""
    public_head: str = ""
    key: bytes = b""
    unit_cohorts: dict[str, frozenset[int]] = field(default_factory=dict)
    enrolled_images: dict[str, frozenset[str]] = field(default_factory=dict)
    """The images of each unit in the latest enrolment. Every image here is a `hash_image` value."""
    owners: dict[str, set[str]] = field(default_factory=dict)
    """Every unit that has ever had each image."""
    charged_owners: dict[str, set[str]] = field(default_factory=dict)
    """The units under which each image has been charged."""
    identifier_owners: dict[str, set[str]] = field(default_factory=dict)
    """The units with each identifier. Unlike image hashes, identifiers are the same in every ledger."""
    requires_replica: bool = False
    """Whether a missing replica means that other copies of the ledger may have made unknown charges."""
    aliases: dict[str, str] = field(default_factory=dict)
    """The earlier unit into which the administrator merged each held-back unit."""
    runs: dict[str, LedgerRun] = field(default_factory=dict)
    run_units: dict[str, set[str]] = field(default_factory=dict)
    started_steps: dict[str, dict[str, StartedStep]] = field(default_factory=dict)
    releases: dict[str, dict[str, StepRelease]] = field(default_factory=dict)
    """Like `started_steps`, by run and then by step, in chronological order."""
    approvals: dict[str, Approval] = field(default_factory=dict)
    inherited: dict[str, InheritedCharge] = field(default_factory=dict)
    """By `LedgerRun.charge_id`."""
    written_off_heads: set[str] = field(default_factory=set)
    """Heads of lost histories, for which the whole budget was charged."""
    invalidated_runs: frozenset[str] = frozenset()
    """Runs that may have released more than the entries show. They can be neither resumed nor refunded."""
    pending_write_off_cost: float = 0
    """After a loss: what every cohort is charged up to, once the next enrolment has found all the units."""

    def add_entry(self, body: bytes, source_name: str) -> None:
        """Apply the entry `body`. `source_name` names the ledger in error messages."""
        entry = json.loads(body)
        head = compute_next_head(self.head, body)
        if not self.heads:
            self.key = bytes.fromhex(_GenesisEntry.from_json(body, source_name).key)
        else:
            self._apply_entry(entry, head, source_name)
        self.head = head
        self.heads[head] = len(self.heads)
        if entry.get("kind") not in _UNPUBLISHED_KINDS:
            self.public_head = head

    def _apply_entry(self, entry: dict[str, Any], head: str, source_name: str) -> None:
        match entry:
            case {"kind": "enrol"}:
                self._apply_enrolment(entry)
            case {"kind": "identify", "owners": owners}:
                self.requires_replica |= entry["requires_replica"]
                for identifier, units in owners.items():
                    self.identifier_owners.setdefault(identifier, set()).update(units)
            case {"kind": "alias", "units": aliases}:
                self.aliases |= aliases
            case {"kind": "reserve" | "count"}:
                self._apply_charge(entry, head)
            case {"kind": "start", "run": name, "step": step}:
                self.started_steps[name][step] = StartedStep(entry["request"], entry["cumulative_cost"])
            case {"kind": "release", "run": name, "step": step}:
                self.started_steps[name].setdefault(step, StartedStep(entry["request"], None))
                self.releases[name][step] = StepRelease(step, entry["at"])
            case {"kind": "close", "run": name}:
                self.runs[name] = replace(self.runs[name], cost=entry["cost"], closed_at=entry["at"])
            case {"kind": "request", "run": name, "run_kind": kind}:
                keys = entry.keys() & {"terms", "cost", "requester", "purpose", "fallback_factor"}
                details = {key: entry[key] for key in keys}
                self.approvals[name] = Approval(name, kind=kind, requested_at=entry["at"], **details)
            case {"kind": "decision", "run": name, "status": status}:
                self.approvals[name] = replace(
                    self.approvals[name], status=status, decided_at=entry["at"], decided_by=entry["by"]
                )
            case {"kind": "inherit", "charges": charges}:
                self.inherited |= {key: InheritedCharge(**charge) for key, charge in charges.items()}
            case {"kind": "loss", "heads": heads, "limit": limit}:
                self.written_off_heads.update(heads)
                self.invalidated_runs = frozenset(self.runs)
                self.pending_write_off_cost = max(self.pending_write_off_cost, limit)
            case {"kind": "settled"}:
                self.pending_write_off_cost = 0
            case _:
                raise OtoflowError(
                    f"{source_name} has an entry of kind {entry.get('kind')!r}, which this release "
                    "does not know; "
                    "upgrade otoflow to open it"
                )

    def _apply_enrolment(self, entry: dict[str, Any]) -> None:
        for unit in entry.get("gone", ()):
            del self.enrolled_images[unit]
        for unit, (cohorts, images) in entry["units"].items():
            self.unit_cohorts[unit] = frozenset(cohorts)
            self.enrolled_images[unit] = frozenset(images)
            for image in images:
                self.owners.setdefault(image, set()).add(unit)
        for run in self.runs.values():
            if not run.closed_at:  # Its remaining steps read the images that its units have now.
                self._record_charged_images(run, entry["units"])

    def _apply_charge(self, entry: dict[str, Any], head: str) -> None:
        name = entry["run"]
        is_write_off = name.startswith(WRITE_OFF_KIND) and not entry["terms"]
        if name in self.runs:  # Before 0.3.0 a run could take the name of a later write-off.
            name = f"{name}/{len(self.heads)}"
        optional_keys = entry.keys() & {"requester", "purpose", "noise_scale", "noised_count"}
        self.runs[name] = LedgerRun(
            name,
            entry["at"],
            entry["terms"],
            entry["cost"],
            frozenset(entry["cohorts"]),
            kind=WRITE_OFF_KIND if is_write_off else entry.get("run_kind", "training"),
            charge_id=head,
            assumption=HonestyAssumption(**entry["assumption"]) if "assumption" in entry else None,
            **{key: entry[key] for key in optional_keys},
        )
        self.run_units[name] = set()
        self.started_steps[name] = {}
        self.releases[name] = {}
        self._record_charged_images(self.runs[name], self.enrolled_images)

    def _record_charged_images(self, run: LedgerRun, units: Iterable[str]) -> None:
        for unit in units:
            if self.unit_cohorts[unit] <= run.cohorts:
                self.run_units[run.name].add(unit)
                for image in self.enrolled_images[unit]:
                    self.charged_owners.setdefault(image, set()).add(unit)

    def hash_image(self, image: str) -> str:
        """Return the keyed hash under which this ledger records the image whose content hash is `image`."""
        return compute_sha256(self.key + image.encode())[:32]

    def accounts_for(self, head: str) -> bool:
        """Return whether `head` is in this history, or in a lost one that was written off."""
        return head in self.heads or head in self.written_off_heads

    @property
    def intake_cohort(self) -> int:
        """The cohort that new units join: the first uncharged one. It depends on no patient."""
        return max((max(run.cohorts) + 1 for run in self.runs.values()), default=0)

    def get_local_cost(self, cohort: int, *, fallback: bool = False) -> float:
        """Return the total cost charged to `cohort` by this ledger, without inherited charges."""
        return sum(
            run.cost * (run.fallback_factor if fallback else 1)
            for run in self.runs.values()
            if cohort in run.cohorts
        )

    def compute_spent_by_cohort(self, *, fallback: bool = False) -> list[float]:
        """Return the cost of each cohort up to `intake_cohort`, with the largest that a member inherited.

        With `fallback`, it is the cost if every `HonestyAssumption` fails.
        """
        inherited_by_unit: dict[str, float] = defaultdict(float)
        for charge in self.inherited.values():
            for unit in charge.units:
                inherited_by_unit[unit] += charge.cost * (charge.fallback_factor if fallback else 1)
        inherited_by_cohort = [0.0] * (self.intake_cohort + 1)
        charged_units = set().union(*self.charged_owners.values()) if inherited_by_unit else set()
        for unit, cost in inherited_by_unit.items():
            if unit in self.enrolled_images or unit in charged_units:
                for cohort in self.unit_cohorts[unit]:
                    inherited_by_cohort[cohort] = max(inherited_by_cohort[cohort], cost)
        return [
            max(self.get_local_cost(cohort, fallback=fallback) + inherited, self.pending_write_off_cost)
            for cohort, inherited in enumerate(inherited_by_cohort)
        ]

    def get_run(self, name: str) -> LedgerRun:
        if name not in self.runs:
            raise LedgerRefusalError("run_unknown", f"run {name} has reserved nothing at this site")
        return self.runs[name]

    def check_open(self, name: str) -> None:
        """Raise `LedgerRefusalError` unless the run `name` may be reserved or continued."""
        if self.pending_write_off_cost:
            raise LedgerRefusalError("ledger_lost", "the ledger's write-off is unfinished; restart the site")
        run = self.runs.get(name)
        if name.startswith(WRITE_OFF_KIND) or (run and run.kind == COUNT_KIND):
            raise LedgerRefusalError(
                "run_name_reserved", f"the name {name} is reserved for the ledger's own use"
            )
        if name in self.invalidated_runs:
            raise LedgerRefusalError(
                "run_unknown", f"run {name} began before this site's ledger was written off"
            )
        if run and run.closed_at:
            raise LedgerRefusalError("run_closed", f"run {name} was closed at {run.closed_at}")

    def get_units(self, cohorts: frozenset[int]) -> frozenset[str]:
        """Return the units that belong to no cohort outside `cohorts`."""
        return frozenset(
            unit for unit, member_cohorts in self.unit_cohorts.items() if member_cohorts <= cohorts
        )


def replay_entries(entries: Iterable[bytes], source_name: str) -> LedgerState:
    """Return the state after `entries`. `source_name` names the ledger in error messages."""
    state = LedgerState()
    for body in entries:
        state.add_entry(body, source_name)
    return state


def compute_next_head(head: str, body: bytes) -> str:
    """Return the head of the hash chain after appending `body` to the chain that ends at `head`."""
    return compute_sha256(head.encode() + body)


def create_genesis_entry() -> bytes:
    """Return the body of a new ledger's first entry, which holds a random key."""
    return _GenesisEntry(key=secrets.token_hex(32)).to_json()


def create_entry(**fields: object) -> bytes:
    """Return an entry's body, with a nonce.

    Without it the coordinator could recompute each head from the previous one that it saw, and a mismatch
    would reveal an enrolment between the two.
    """
    timestamp = datetime.now(UTC).isoformat(timespec="seconds")
    return json.dumps(fields | {"at": timestamp, "nonce": secrets.token_hex(16)}).encode()
