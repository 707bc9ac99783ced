"""Messages between the coordinator and a site: validated settings and numeric arrays, and never code."""

import operator
from collections.abc import Mapping
from datetime import datetime
from typing import ClassVar, Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import Field

from otoflow.config.backbones import find_weights_directory
from otoflow.data.site_manifest import Unit
from otoflow.errors import OtoflowError
from otoflow.federation.protocol.plan import Plan
from otoflow.federation.protocol.policy import BudgetStatus
from otoflow.images.decode import PREPROCESSING_VERSION
from otoflow.model.spec import ModelSpec
from otoflow.networks.encoder_identity import compute_encoder_id
from otoflow.privacy.clipping import Array, Arrays
from otoflow.privacy.masking import SignedRunKey
from otoflow.serialization import ImmutableModel, VersionedDocument

Step = Literal["check", "admission", "census", "round", "calibration", "assessment", "close"]
"""`admission` reserves the cost of a run, and `close` refunds the part of it that was not released."""

PROTOCOL_VERSION = 2
_HEADER_KEY = "header"
MASKED_PREFIX = "masked/"
SPACING_PREFIX = "spacing/"
"""A masked sum is two arrays: its integers modulo 2⁶⁴, and the value of one integer step."""

REFUSAL_MESSAGES = {
    "protocol_mismatch": "it cannot read the request; run the same release of otoflow everywhere",
    "preprocessing_mismatch": "it prepares images differently; run the same release of otoflow everywhere",
    "backbone_mismatch": "it lacks the recipe's backbone, or has other weights for it; copy them there",
    "taxonomy_mismatch": "it uses another taxonomy; give the run and the site's policy the same file",
    "privacy_required": "its policy does not allow training without privacy; give an epsilon",
    "outside_policy": "its policy limits a run's ε, rounds, local steps or fine-tuning; ask the site",
    "masking_not_allowed": (
        "its policy does not allow secure aggregation; its administrator can set min_honest_sites and "
        "peer_keys (`otoflow site key --help`)"
    ),
    "peer_not_pinned": (
        "its policy's peer_keys lacks a site of the run, or has another key for it (`otoflow site key`)"
    ),
    "too_few_honest_sites": (
        "its policy's min_honest_sites leaves too few honest sites in a round to share the noise; include "
        "more of its peers, or leave secure aggregation out"
    ),
    "not_enrolled": "it has not enrolled its images under its present policy; restart the site",
    "budget_exhausted": "the run would exceed its privacy budget; lower epsilon, or enrol new patients",
    "no_new_cohort": "all its open cohorts have taken part in training; wait for its next cohort",
    "cohort_too_small": "its new cohorts have too few patients for the run's noise; wait for its next cohort",
    "awaiting_approval": "its administrator has yet to approve the run with `otoflow site approve`",
    "run_rejected": "its administrator rejected the run; ask the site, then start a new run",
    "run_closed": "the run is closed there; start a new one",
    "run_name_reserved": "run names that start with write-off are reserved; choose another name",
    "ledger_lost": "its ledger is missing, or older than one seen before; its administrator must restore it",
    "run_unknown": "it has no record of the run; start a new one",
    "run_changed": "it knows this run under other settings; start a new one",
    "step_unavailable": "it has answered this step already, for another request; start a new run",
    "basis_missing": "it has lost the run's public projection, which will be sent again",
    "bad_request": "the request does not fit the plan; run the same release of otoflow everywhere",
    "site_fault": "it failed; its own log says where",
}
"""Every refusal code that a site can send, with its explanation."""


class SiteRefusalError(Exception):
    """Raised at a site to refuse a request. `code` is a key of `REFUSAL_MESSAGES`."""

    def __init__(self, code: str) -> None:
        super().__init__(code)
        self.code = code


class Compatibility(ImmutableModel):
    """The versions that must match at the coordinator and a site for their arrays to be compatible."""

    preprocessing: int
    encoder: str

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        """Return this machine's versions. Missing weights raise OtoflowError here, before any charge."""
        encoder = plan.recipe.encoder
        if encoder.pretrained:
            find_weights_directory(encoder.backbone, encoder.weights)
        return cls(preprocessing=PREPROCESSING_VERSION, encoder=compute_encoder_id(encoder))


class Masking(ImmutableModel):
    """The participants of a masked sum. All of them must receive the same request."""

    run_keys: dict[str, SignedRunKey]
    honest_sites: int = Field(ge=1)
    """The number of shares into which the noise is divided. Each site checks it against its own policy."""
    per_site: tuple[str, ...] = ()
    """The statistics that are released unmasked instead, with the full noise."""


class Membership(ImmutableModel):
    """A site's reply to the admission of a run with secure aggregation."""

    run_key: SignedRunKey
    honest_sites: int = Field(ge=2)
    """How many of the plan's sites its policy assumes honest."""


class Task(ImmutableModel):
    """One step of a plan. A site answers each step once."""

    step: Step
    round: int = Field(0, ge=0)
    labels: tuple[str, ...] = ()
    basis: str | None = Field(None, pattern=r"^[0-9a-f]{64}$")
    """The digest of the public projection, which is sent only until the site has it."""
    step_size: float = Field(0, ge=0)
    proximal: float = Field(0, ge=0, lt=1)
    models: dict[Literal["challenger", "champion"], ModelSpec] = Field(default_factory=dict)
    dry_run: bool = Field(False, exclude_if=operator.not_)
    """Whether a check leaves the run out of the site's approval queue."""
    all_splits: bool = Field(False, exclude_if=operator.not_)
    """Whether an evaluation reads every unit, and not only the test split."""
    masking: Masking | None = Field(None, exclude_if=operator.not_)

    @property
    def name(self) -> str:
        return f"round-{self.round}" if self.step == "round" else self.step


class SiteRequest(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.request"
    VERSION: ClassVar[int] = PROTOCOL_VERSION

    plan: Plan
    compatibility: Compatibility
    task: Task
    ledger_head: str | None = None
    """The last head of this site's ledger that the coordinator received."""


class SiteProfile(ImmutableModel):
    """A site's metadata, derived only from its configuration and its ledger."""

    standing: BudgetStatus
    standing_after: BudgetStatus
    """The budget status that would result from charging the run."""
    unit: Unit
    not_assessed: tuple[str, ...]
    synthetic: bool
    ledger_head: str = Field(pattern=r"^[0-9a-f]{64}$")
    labels: tuple[str, ...] = Field((), exclude_if=operator.not_)
    """The taxonomy ids in the policy's `declared_labels`."""
    needs_count: bool = Field(False, exclude_if=operator.not_)
    """Whether some cohorts take part only if a noised count at admission finds them large enough."""
    next_cohort_at: datetime | None = Field(None, exclude_if=operator.not_)
    """When the next cohort opens, whether or not it has any patient. None if the newest is uncharged."""
    membership: Membership | None = Field(None, exclude_if=operator.not_)


class SiteReply(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.reply"
    VERSION: ClassVar[int] = PROTOCOL_VERSION

    refusal: str | None = None
    profile: SiteProfile | None = None


def pack_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(values) for name, values in arrays.items()})


def unpack_arrays(data: bytes) -> Arrays:
    return safetensors.numpy.load(data)


def pack_message(header: VersionedDocument, arrays: Mapping[str, Array]) -> bytes:
    """Return `header` and `arrays` serialised as one safetensors message."""
    return pack_arrays({**arrays, _HEADER_KEY: np.frombuffer(header.to_json(), np.uint8)})


def unpack_message[Header: VersionedDocument](
    header_type: type[Header], data: bytes, source_name: str
) -> tuple[Header, Arrays]:
    """Return the header and arrays of a message, and raise unless every array holds finite floats.

    Only a masked array holds integers instead. `source_name` names the message in errors.
    """
    try:
        arrays = unpack_arrays(data)
        header = arrays.pop(_HEADER_KEY).tobytes()
    except safetensors.SafetensorError, KeyError, TypeError, ValueError:
        raise OtoflowError(f"{source_name} is damaged: it is not an {header_type.FORMAT} message") from None
    for name, values in arrays.items():
        has_valid_type = (
            values.dtype == np.uint64 if name.startswith(MASKED_PREFIX) else values.dtype.kind == "f"
        )
        if not (has_valid_type and np.isfinite(values).all()):
            raise OtoflowError(f"{source_name} holds values that are not finite numbers")
    return header_type.from_json(header, source_name), arrays


def add_key_prefix(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    """Return `arrays` with `prefix` and a slash prepended to each name."""
    return {f"{prefix}/{name}": values for name, values in arrays.items()}


def select_by_key_prefix(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    """Return the arrays whose names start with `prefix` and a slash, with that part removed."""
    name_prefix = f"{prefix}/"
    return {
        name.removeprefix(name_prefix): values
        for name, values in arrays.items()
        if name.startswith(name_prefix)
    }
