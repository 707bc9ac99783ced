"""The coordinator's side of secure aggregation: it relays the sites' keys, and sums their masked replies.

A site answers each step once, so a sum that loses a site is never requested again from the others. It is
abandoned, and later steps omit that site until it replies again.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import Field

from otoflow.federation.protocol.messages import MASKED_PREFIX, SPACING_PREFIX, Masking, SiteProfile
from otoflow.federation.protocol.plan import Plan, count_honest_participants
from otoflow.federation.server.site_connection import StepRequest
from otoflow.model.spec import ModelSpec, SharedNoise
from otoflow.privacy import accounting
from otoflow.privacy.clipping import Arrays
from otoflow.privacy.distributed_noise import decode_sum
from otoflow.privacy.masking import SignedRunKey
from otoflow.serialization import ImmutableModel

MAX_DROPOUTS = 2
"""After this many dropouts a site is not readmitted, since each costs all sites a round."""


class MaskingState(ImmutableModel):
    """The part of a checkpoint from which the participants of each masked step follow."""

    run_keys: dict[str, SignedRunKey]
    """The key of each site that reserved the run."""
    site_count: int
    honest_sites: int
    """The fewest of the plan's `site_count` sites that any site's policy assumes honest."""
    absent_sites: tuple[str, ...] = ()
    dropout_counts: dict[str, int] = Field(default_factory=dict)
    abandoned_round_count: int = 0

    @classmethod
    def from_profiles(cls, plan: Plan, profiles: Mapping[str, SiteProfile]) -> Self:
        """Return the initial state, from the `profiles` that the sites sent on admission."""
        memberships = {site: profile.membership for site, profile in profiles.items() if profile.membership}
        return cls(
            run_keys={site: membership.run_key for site, membership in memberships.items()},
            site_count=len(plan.sites),
            honest_sites=min((membership.honest_sites for membership in memberships.values()), default=1),
        )

    def select_participants(self, sites: Sequence[str]) -> list[str]:
        """Return those of `sites` that have a run key and are not absent."""
        return [site for site in sites if site in self.run_keys and site not in self.absent_sites]

    def count_honest(self, participant_count: int) -> int:
        """Return the number of shares into which a step with `participant_count` sites divides its noise."""
        return count_honest_participants(participant_count, self.site_count, self.honest_sites)

    def compute_noise_scale(self, participant_count: int) -> float:
        """Return the standard deviation of a masked sum's noise, relative to the plan's."""
        return math.sqrt(participant_count / self.count_honest(participant_count))

    def mask_request(
        self, request: StepRequest, participants: Sequence[str], per_site: tuple[str, ...] = ()
    ) -> StepRequest:
        """Return `request` for a masked sum over `participants`, except of the statistics in `per_site`."""
        masking = Masking(
            run_keys={site: self.run_keys[site] for site in participants},
            honest_sites=self.count_honest(len(participants)),
            per_site=per_site,
        )
        shapes = {name: request.shapes[name] for name in per_site}
        max_norms = {}
        for name in request.shapes.keys() - set(per_site):
            shapes |= {MASKED_PREFIX + name: request.shapes[name], SPACING_PREFIX + name: (1,)}
            max_norms[MASKED_PREFIX + name] = math.inf
        task = request.task.replace(masking=masking)
        return replace(request, task=task, shapes=shapes, max_norms=max_norms, legacy_shapes={})

    def record_round(
        self, dropped_sites: Collection[str], returned_sites: Collection[str], is_abandoned: bool
    ) -> Self:
        """Return the state after a round that lost `dropped_sites`, and in which `returned_sites` replied."""
        dropout_counts = Counter(self.dropout_counts) + Counter(dropped_sites)
        readmitted_sites = {site for site in returned_sites if dropout_counts[site] < MAX_DROPOUTS}
        return self.replace(
            absent_sites=sorted({*self.absent_sites, *dropped_sites} - readmitted_sites),
            dropout_counts=dropout_counts,
            abandoned_round_count=self.abandoned_round_count + is_abandoned,
        )


def sum_masked_replies(participants: Sequence[str], replies: Mapping[str, Arrays]) -> Arrays | None:
    """Return the sum of each masked array, or None unless all `participants` replied and the masks cancel."""
    if not participants or not replies.keys() >= set(participants):
        return None
    sums = {}
    for key in replies[participants[0]]:
        if key.startswith(MASKED_PREFIX):
            name = key.removeprefix(MASKED_PREFIX)
            spacings = {float(replies[site][SPACING_PREFIX + name][0]) for site in participants}
            total = decode_sum([replies[site][key].view(np.uint64) for site in participants], max(spacings))
            if total is None or len(spacings) > 1:
                return None
            sums[name] = total
    return sums


def describe_shared_noise(
    plan: Plan, state: MaskingState | None, initial_spec: ModelSpec | None
) -> SharedNoise | None:
    """Return the assumption behind the finished model's ε, including that of `initial_spec`, if any."""
    initial_privacy = initial_spec.privacy if initial_spec else None
    inherited = initial_privacy.shared_noise if initial_privacy else None
    sites: set[str] = set()
    dishonest_counts = []
    cost, inherited_cost = plan.cost, plan.inherited_cost
    if state:
        sites.update(plan.sites)
        dishonest_counts.append(state.site_count - state.honest_sites)
        cost *= plan.compute_fallback_factor(state.honest_sites)
    if initial_privacy and inherited:
        sites.update(inherited.sites)
        dishonest_counts.append(inherited.max_dishonest_sites)
        inherited_cost = accounting.compute_mu_squared(
            inherited.fallback_epsilon or math.inf, initial_privacy.delta
        )
    if not sites:
        return None
    epsilon = plan.compute_model_epsilon(cost, inherited_cost)
    return SharedNoise(
        sites=tuple(sorted(sites)),
        honest_sites=len(sites) - min(dishonest_counts),
        fallback_epsilon=epsilon if math.isfinite(epsilon) else None,
    )
