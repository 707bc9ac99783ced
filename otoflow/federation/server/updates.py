"""The collection of a round's update: from each site's noised reply, or from one masked sum."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from otoflow.errors import OtoflowError
from otoflow.federation.protocol.messages import Task
from otoflow.federation.protocol.plan import Plan
from otoflow.federation.server import strategies
from otoflow.federation.server.checkpoint import FederatedCheckpoint
from otoflow.federation.server.secure_aggregation import MaskingState, sum_masked_replies
from otoflow.federation.server.site_connection import SiteConnection, StepRequest
from otoflow.privacy.clipping import Array

log = logging.getLogger(__name__)

MAX_MISSED_SHARE = 0.1
"""The share of its rounds that a site may miss before an unmasked run pauses, unless `quorum` is set."""
MAX_ABANDONED_SHARE = 0.5
"""The share of its rounds that a masked run may abandon before it pauses, unless `quorum` is set."""


@dataclass(frozen=True)
class RoundUpdate:
    step: Array
    """The change to subtract from the global weights."""
    tallies: Array | None
    """The sum of the sites' tallies, or None if the round has no update."""
    unit_count: float
    """The estimated number of units behind `tallies`."""
    replying_sites: tuple[str, ...]
    absent_sites: tuple[str, ...]


def collect_site_updates(
    checkpoint: FederatedCheckpoint,
    connection: SiteConnection,
    request: StepRequest,
    census_request: StepRequest,
) -> RoundUpdate:
    """Send the round's `request`, with each site's own step size, and return the aggregate of the replies.

    A site that missed the census gets `census_request` instead, and trains from then on.
    """
    plan = checkpoint.plan
    round_number = request.task.round
    site_statistics = checkpoint.site_statistics
    trains_all_layers = plan.get_phase(round_number) != "head"
    site_parameters = strategies.compute_round_parameters(plan, site_statistics, trains_all_layers)

    def create_request(site: str) -> StepRequest:
        parameters = site_parameters[site]
        task = request.task.replace(step_size=parameters.step_size, proximal=parameters.proximal)
        max_norm = _compute_max_update_norm(plan, request, site_statistics[site].unit_count)
        return replace(request, task=task, max_norms={"update": max_norm})

    sampled_sites = strategies.sample_active_sites(plan, round_number)
    requests = {
        site: create_request(site) if site in site_statistics else census_request for site in sampled_sites
    }
    replies = connection.send_requests(requests)
    connection.require_quorum(requests, replies, f"round {round_number}")
    updates = {site: reply for site, reply in replies.items() if site in site_statistics}
    _count_site_rounds(checkpoint, sampled_sites, updates)
    absent_sites = tuple(site for site in sampled_sites if site not in replies)
    if plan.federation.quorum is None:
        for site in absent_sites:
            _check_missed_rounds(connection, site, *checkpoint.metadata.site_rounds[site])
    checkpoint.set_site_arrays(
        "census", {site: reply for site, reply in replies.items() if site not in site_statistics}
    )
    is_trimmed = plan.federation.aggregation == "trimmed_mean"
    aggregate = strategies.compute_trimmed_mean if is_trimmed else strategies.aggregate_updates
    return RoundUpdate(
        step=aggregate({site: reply["update"] for site, reply in updates.items()}, site_parameters),
        tallies=np.sum([reply["tallies"] for reply in updates.values()], 0) if updates else None,
        unit_count=sum(site_statistics[site].unit_count for site in updates),
        replying_sites=tuple(replies),
        absent_sites=absent_sites,
    )


def collect_masked_update(
    checkpoint: FederatedCheckpoint, connection: SiteConnection, request: StepRequest, state: MaskingState
) -> RoundUpdate:
    """Send the round's `request` for a masked sum, and return its update, which is zero if it is abandoned.

    An absent site gets its admission again, which releases nothing and shows whether it is back.
    """
    plan = checkpoint.plan
    round_number = request.task.round
    sampled_sites = strategies.sample_active_sites(plan, round_number)
    participants = state.select_participants(sampled_sites)
    (weight_count,) = request.shapes["update"]
    masked_request = state.mask_request(
        replace(request, shapes={"update": (weight_count + 1,)}), participants
    )
    requests = {
        site: masked_request if site in participants else StepRequest(Task(step="admission"))
        for site in sampled_sites
    }
    replies = connection.send_requests(requests)
    connection.require_quorum(requests, replies, f"round {round_number}")
    _count_site_rounds(checkpoint, sampled_sites, replies.keys() & participants)
    absent_sites = tuple(site for site in sampled_sites if site not in replies)
    dropped_sites = [site for site in participants if site not in replies]

    unit_count = checkpoint.census.unit_count
    sums = sum_masked_replies(participants, replies)
    noisy_plan = plan.scale_noise(state.compute_noise_scale(len(participants)))
    if sums and np.linalg.norm(sums["update"]) > _compute_max_update_norm(noisy_plan, request, unit_count):
        sums = None
    state = state.record_round(dropped_sites, replies.keys() - participants, is_abandoned=sums is None)
    checkpoint.metadata = checkpoint.metadata.replace(masking=state)
    if sums is None:
        _report_abandoned_round(connection, round_number, dropped_sites, state.abandoned_round_count)
        return RoundUpdate(np.zeros(1, np.float32), None, 0, tuple(replies), absent_sites)

    step_size = strategies.compute_pooled_step_size(
        plan,
        unit_count,
        noise_draw_count=len(state.run_keys) / state.count_honest(plan.active_sites),
        trains_all_layers=plan.get_phase(round_number) != "head",
    )
    return RoundUpdate(
        step=(step_size * sums["update"][:-1]).astype(np.float32),
        tallies=sums["update"][-1:],
        unit_count=unit_count * len(participants) / len(state.run_keys),
        replying_sites=tuple(replies),
        absent_sites=absent_sites,
    )


def _count_site_rounds(
    checkpoint: FederatedCheckpoint, sampled_sites: Sequence[str], answering_sites: Collection[str]
) -> None:
    site_rounds = dict(checkpoint.metadata.site_rounds)
    for site in sampled_sites:
        answered_count, asked_count = site_rounds.get(site, (0, 0))
        site_rounds[site] = (answered_count + (site in answering_sites), asked_count + 1)
    checkpoint.metadata = checkpoint.metadata.replace(site_rounds=site_rounds)


def _check_missed_rounds(
    connection: SiteConnection, site: str, answered_count: int, asked_count: int
) -> None:
    """Pause the run before the model is trained without `site`, whose findings it would then miss."""
    plan = connection.plan
    missed_count = asked_count - answered_count
    scheduled_count = sum(
        site in strategies.sample_active_sites(plan, index + 1) for index in range(plan.rounds)
    )
    if missed_count > min(math.ceil(MAX_MISSED_SHARE * scheduled_count), scheduled_count - 1):
        raise OtoflowError(
            f"site {site} has missed {missed_count} of its {scheduled_count} rounds: "
            f"{connection.describe_failure(site)}. "
            f"{connection.describe_remedy(plan.active_sites, plan.active_sites)}"
        )


def _report_abandoned_round(
    connection: SiteConnection, round_number: int, dropped_sites: Sequence[str], abandoned_count: int
) -> None:
    """Log why the round is abandoned, or pause the run if too few rounds would remain."""
    plan = connection.plan
    reasons = "; ".join(map(connection.describe_failure, dropped_sites)) or "it has no valid masked sum"
    if plan.federation.quorum is None and abandoned_count > MAX_ABANDONED_SHARE * plan.rounds:
        raise OtoflowError(
            f"{abandoned_count} of {plan.rounds} rounds would be abandoned, the last because {reasons}. "
            f"{connection.describe_remedy(plan.active_sites, plan.active_sites)}"
        )
    log.warning("Round %d is abandoned: %s.", round_number, reasons)


def _compute_max_update_norm(plan: Plan, request: StepRequest, unit_count: float) -> float:
    """Return twice the largest norm of a valid update, allowing for noise in it and in `unit_count`."""
    settings = plan.federation
    noise = plan.round_noise[request.task.round - 1] * (math.sqrt(request.arrays["weights"].size) + 10)
    return 2 * settings.steps * settings.clip * (unit_count + 10 * plan.statistic_noise["units"] + noise)
