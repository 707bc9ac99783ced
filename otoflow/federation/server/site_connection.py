"""The coordinator's connection to the sites. A refusal, or a corrupt or out-of-range reply, is no reply."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol
from urllib.parse import quote

from otoflow.errors import OtoflowError
from otoflow.federation.protocol.messages import (
    REFUSAL_MESSAGES,
    Compatibility,
    SiteProfile,
    SiteReply,
    SiteRequest,
    Task,
    pack_message,
    unpack_message,
)
from otoflow.federation.protocol.plan import Plan
from otoflow.privacy.clipping import Array, Arrays, compute_l2_norm
from otoflow.storage.store import Store

log = logging.getLogger(__name__)

LEDGER_HEADS_PREFIX = "federation/heads"
_MAX_REPLY_NORM = 1e15
_PERMANENT_REFUSALS = ("run_unknown", "run_changed", "step_unavailable", "run_closed", "run_rejected")
"""The refusals that would recur in a resumed run, whatever is corrected."""
_COHORT_REFUSALS = ("budget_exhausted", "no_new_cohort", "cohort_too_small")


class Transport(Protocol):
    def exchange_messages(self, requests: Mapping[str, bytes], timeout: float) -> Mapping[str, bytes]:
        """Return each site's reply to its request. A site with no reply within `timeout` is omitted."""


@dataclass(frozen=True)
class StepRequest:
    """A task and its arrays, with the constraints that a valid reply satisfies."""

    task: Task
    arrays: Arrays = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The expected shape of each array in the reply."""
    max_norms: Mapping[str, float] = field(default_factory=dict)
    """The largest L2 norm that each array of a valid reply can have, where that is known."""
    legacy_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Where `shapes` differ in a reply that a site stored under release 0.2.0, and now sends again."""


class SiteConnection:
    """Sends a run's requests through `transport`, and validates the replies.

    Each site's ledger head is kept in `store`. The public projection `basis` is sent until a site has
    it.
    """

    def __init__(self, plan: Plan, transport: Transport, store: Store, basis: Array | None = None) -> None:
        self.plan = plan
        self.basis = basis
        self._transport = transport
        self._store = store
        self._compatibility = Compatibility.from_plan(plan)
        self._ledger_heads = {site: read_ledger_head(store, site) for site in plan.sites}
        self._sites_with_basis: set[str] = set()
        self.profiles: dict[str, SiteProfile] = {}
        """The latest profile of each site."""
        self.refusals: dict[str, str] = {}
        """Each refusing site's code in the last exchange."""

    def send_requests(self, step_requests: Mapping[str, StepRequest]) -> dict[str, Arrays]:
        """Return the arrays of each valid reply, by site, in the order of `step_requests`."""
        requests = {
            site: self._serialize_request(site, step_request) for site, step_request in step_requests.items()
        }
        replies = self._transport.exchange_messages(requests, self.plan.federation.timeout)
        self.refusals = {}
        arrays_by_site = {
            site: self._parse_reply(site, replies[site], step_requests[site])
            for site in step_requests
            if site in replies
        }
        return {site: arrays for site, arrays in arrays_by_site.items() if arrays is not None}

    def require_quorum(
        self,
        step_requests: Mapping[str, StepRequest],
        arrays_by_site: Mapping[str, Arrays],
        step_description: str,
    ) -> None:
        """Raise unless the plan's quorum of sites answered. `step_description` is used in the error."""
        self._require_replies(step_requests, arrays_by_site, step_description, self.plan.quorum)

    def require_all_sites(
        self,
        step_requests: Mapping[str, StepRequest],
        arrays_by_site: Mapping[str, Arrays],
        step_description: str,
        absent_count: int = 0,
    ) -> None:
        """Raise unless all but `absent_count` sites answered or, if the user has set `quorum`, that many."""
        required_count = self.plan.federation.quorum or len(step_requests) - absent_count
        self._require_replies(step_requests, arrays_by_site, step_description, required_count)

    def _require_replies(
        self,
        step_requests: Mapping[str, StepRequest],
        arrays_by_site: Mapping[str, Arrays],
        step_description: str,
        required_count: int,
    ) -> None:
        if len(arrays_by_site) < required_count:
            reasons = "; ".join(
                self.describe_failure(site) for site in step_requests if site not in arrays_by_site
            )
            raise OtoflowError(
                f"{step_description} was answered by {len(arrays_by_site)} of {len(step_requests)} sites, "
                f"and needs {required_count}: "
                f"{reasons}. {self.describe_remedy(len(step_requests), required_count)}"
            )

    def describe_remedy(self, asked_count: int, required_count: int) -> str:
        """Return advice for when fewer than `required_count` of `asked_count` sites answered."""
        run = self.plan.run
        ended_sites = [site for site, code in self.refusals.items() if code in _PERMANENT_REFUSALS]
        remaining_count = asked_count - len(ended_sites)
        close_advice = f"`otoflow federate --close {run}` ends it and refunds what it has not released"
        if remaining_count >= required_count:
            return (
                f"Run {run} is paused, and can resume at no further cost: repeat the command, with a lower "
                f"--quorum to continue without a site. {close_advice}"
            )
        quorum_advice = f", or resume with a quorum of {remaining_count}" if remaining_count else ""
        return (
            f"Run {run} cannot go on at {', '.join(ended_sites)}; use --start-over, "
            f"at a new cost{quorum_advice}. {close_advice}"
        )

    def describe_failure(self, site: str) -> str:
        """Return a sentence that says why `site` gave no valid reply in the last exchange."""
        code = self.refusals.get(site)
        if code is None:
            return f"site {site} gave no usable reply within {self.plan.federation.timeout:g} s"
        text = f"site {site} refused ({code}): {REFUSAL_MESSAGES[code]}"
        profile = self.profiles.get(site)
        if code == "budget_exhausted" and profile:
            current_status = profile.standing
            projected_status = profile.standing_after
            text += (
                f" (it has spent ε = {current_status.epsilon_spent:.3g} "
                f"of {current_status.epsilon_budget:g}, "
                f"and the run would make that {projected_status.epsilon_spent:.3g})"
            )
        if code in _COHORT_REFUSALS and profile and profile.next_cohort_at:
            text += f" (its next cohort can open at {profile.next_cohort_at})"
        return text

    def set_basis(self, basis: Array | None) -> None:
        """Replace `basis`, which is then sent to every site again."""
        self.basis = basis
        self._sites_with_basis.clear()

    def _serialize_request(self, site: str, step_request: StepRequest) -> bytes:
        header = SiteRequest(
            plan=self.plan,
            compatibility=self._compatibility,
            task=step_request.task,
            ledger_head=self._ledger_heads[site],
        )
        if self.basis is not None and step_request.task.basis and site not in self._sites_with_basis:
            return pack_message(header, step_request.arrays | {"basis": self.basis})
        return pack_message(header, step_request.arrays)

    def _parse_reply(self, site: str, data: bytes, step_request: StepRequest) -> Arrays | None:
        try:
            reply, arrays = unpack_message(SiteReply, data, f"the reply of site {site}")
        except OtoflowError as error:
            log.warning("%s", error)
            return None
        if reply.profile:
            self.profiles[site] = reply.profile
            self._store_ledger_head(site, reply.profile.ledger_head)
        if reply.refusal:
            self.refusals[site] = reply.refusal if reply.refusal in REFUSAL_MESSAGES else "site_fault"
            self._sites_with_basis.discard(site)
            if step_request.task.step not in ("check", "admission"):
                log.warning("%s", self.describe_failure(site))
            return None
        shapes = {name: values.shape for name, values in arrays.items()}
        if (
            not reply.profile
            or shapes not in (step_request.shapes, {**step_request.shapes, **step_request.legacy_shapes})
            or any(
                compute_l2_norm(values) > step_request.max_norms.get(name, _MAX_REPLY_NORM)
                for name, values in arrays.items()
            )
        ):
            log.warning("ignoring the reply of site %s: its profile, array shapes or norms are invalid", site)
            return None
        if step_request.task.basis:
            self._sites_with_basis.add(site)
        return arrays

    def _store_ledger_head(self, site: str, head: str) -> None:
        if head != self._ledger_heads[site]:
            self._store.write(get_ledger_head_key(site), head.encode())
            self._ledger_heads[site] = head


def read_ledger_head(store: Store, site: str) -> str | None:
    """Return the last ledger head that the coordinator received from `site`, or None."""
    key = get_ledger_head_key(site)
    return store.read(key).decode() if store.exists(key) else None


def get_ledger_head_key(site: str) -> str:
    return f"{LEDGER_HEADS_PREFIX}/{quote(site, safe='')}.head"
