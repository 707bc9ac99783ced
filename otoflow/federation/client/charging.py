"""Translation of a plan into the terms on which a site's ledger charges it."""

import math

from otoflow.federation.client.secure_aggregation import create_assumption
from otoflow.federation.protocol.plan import Plan
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.privacy.accounting import compute_mu_squared
from otoflow.privacy.admission import RunRequest, SizeCheck
from otoflow.serialization import compute_sha256

COUNT_SHARE = 0.01
"""The share of a run's cost that a noised count of the cohorts after the first takes."""
MIN_COUNT_DEVIATIONS = 5
"""Those cohorts take part if their noised count is at least this many standard deviations of its noise."""
MAX_UNCHECKED_SHARE = 0.1
"""A statistics or evaluation run is not counted first if it costs at most this share of the budget."""


def compute_terms_digest(plan: Plan) -> str:
    """Return the SHA-256 of `plan.get_terms()`, whose fingerprint is too short to resist collisions."""
    return compute_sha256(plan.get_terms().model_dump_json().encode())


def create_run_request(plan: Plan, policy: SitePolicy) -> RunRequest:
    """Return the ledger request for `plan`, with the approval threshold and assumption of `policy`."""
    threshold = math.inf if policy.auto_approve_epsilon is None else policy.auto_approve_epsilon
    max_automatic_cost = compute_mu_squared(threshold, policy.delta) if threshold else 0
    needs_size_check = plan.kind == "training" or plan.cost > MAX_UNCHECKED_SHARE * policy.get_cost_limit(0)
    return RunRequest(
        name=plan.run,
        terms=compute_terms_digest(plan),
        cost=plan.cost,
        kind=plan.kind,
        requester=plan.requester,
        purpose=plan.purpose,
        new_cohorts_only=plan.new_cohorts_only,
        size_check=_create_size_check(plan) if plan.private and needs_size_check else None,
        max_automatic_cost=max_automatic_cost,
        assumption=create_assumption(plan, policy),
    )


def _create_size_check(plan: Plan) -> SizeCheck:
    count_cost = COUNT_SHARE * plan.cost
    noise_scale = (1 - COUNT_SHARE) ** -0.5
    return SizeCheck(
        count_cost=count_cost,
        run_cost=plan.scale_noise(noise_scale).cost,
        noise_scale=noise_scale,
        min_units=MIN_COUNT_DEVIATIONS * count_cost**-0.5,
    )
