"""A site's checks of secure aggregation. It relies on no site but the pinned peers of its own policy."""

from collections.abc import Callable

from otoflow.federation.protocol.messages import SiteRefusalError, Task
from otoflow.federation.protocol.plan import Plan, count_honest_participants
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.privacy.ledger_state import HonestyAssumption
from otoflow.privacy.masking import InvalidRunKeyError, PairwiseMasker, RingVector

MaskFunction = Callable[[RingVector, str], RingVector]
"""Maps a vector and its context to the vector plus the site's masks."""
_MASKED_STEPS = ("census", "round", "calibration")


def create_assumption(plan: Plan, policy: SitePolicy) -> HonestyAssumption | None:
    """Return what `policy` assumes about the sites of `plan`, or None if the plan masks nothing.

    Raises:
        SiteRefusalError: If the policy does not allow the plan, or no round would share its noise.
    """
    if not plan.federation.secure_aggregation:
        return None
    if policy.min_honest_sites is None:
        raise SiteRefusalError("masking_not_allowed")
    sites = set(plan.sites)
    if policy.name not in sites or not sites <= policy.pinned_sites:
        raise SiteRefusalError("peer_not_pinned")
    # The coordinator chooses the sites, so it may include every dishonest one.
    honest_count = count_honest_participants(len(sites), len(policy.pinned_sites), policy.min_honest_sites)
    honest_count = min(honest_count, plan.federation.honest_sites or honest_count)
    if count_honest_participants(plan.active_sites, len(sites), honest_count) < 2:
        raise SiteRefusalError("too_few_honest_sites")
    return HonestyAssumption(tuple(sorted(sites)), honest_count, plan.compute_fallback_factor(honest_count))


def create_mask_function(masker: PairwiseMasker, task: Task, *assumptions: HonestyAssumption) -> MaskFunction:
    """Return the function that masks the reply to `task`. Refuse a task that exceeds any of `assumptions`."""
    masking = task.masking
    if masking is None or task.step not in _MASKED_STEPS:
        raise SiteRefusalError("bad_request")
    for assumption in assumptions:
        if not masking.run_keys.keys() <= set(assumption.sites):
            raise SiteRefusalError("peer_not_pinned")
        honest_count = count_honest_participants(
            len(masking.run_keys), len(assumption.sites), assumption.honest_sites
        )
        if masking.honest_sites > honest_count:
            raise SiteRefusalError("too_few_honest_sites")
    try:
        shared_secrets = masker.agree_secrets(masking.run_keys)
    except InvalidRunKeyError:
        raise SiteRefusalError("peer_not_pinned") from None
    return lambda values, context: masker.add_masks(values, shared_secrets, context)
