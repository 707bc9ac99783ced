"""Aggregation strategies, which combine the sites' updates into the next global model.

In every strategy, each site takes noisy steps from the global model, and the results are averaged by size.

- FedSGD: one step a round, so the average is one step on all sites' patients together.
- FedAvg (McMahan et al., arXiv:1602.05629): several local steps.
- FedProx (Li et al., arXiv:1812.06127): several local steps, with a proximal term towards the global model.
- OtoFL: FedProx, with a site's weight divided, and its proximal term multiplied, by 1 + its heterogeneity.

A site's size is its own claim, so its weight is capped. The trimmed mean ignores sizes altogether.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from otoflow.federation.protocol.plan import Plan
from otoflow.federation.statistics.dataset_statistics import SiteStatistics
from otoflow.privacy.clipping import Array

AVERAGED_SHARE = 0.2
"""A phase's result is the mean of the weights over this final fraction of its rounds."""
TRIMMED_SHARE = 0.2
"""The share of the sites, and at least one, that the trimmed mean drops at each end."""
DEFAULT_WEIGHT_RATIO = 5
"""The default cap on a site's unit count, as a multiple of another site's."""
MIN_CAPPED_UNITS = 1000
MIN_CAPPED_DEVIATIONS = 150
"""The default cap leaves a total of `MIN_CAPPED_UNITS`, and of this many times a count's noise multiplier."""
_LEARNING_RATES = {
    "linear": (1, 25, 20),
    "hidden": (0.02, 0.5, 0.15),
    "pretrained": (1e-3, 0.05, 0.015),
    "scratch": (0.02, 1, 0.05),
}
"""(target noise stddev per weight, maximum learning rate with noise, learning rate without noise)."""


@dataclass(frozen=True)
class RoundParameters:
    """One site's optimiser settings and aggregation weight in a round."""

    step_size: float
    proximal: float
    weight: float


def sample_active_sites(plan: Plan, round_number: int) -> list[str]:
    """Return the sites that are sampled for round `round_number`.

    The sample is public and gives no privacy amplification, so it is seeded, which lets a run resume.
    """
    rng = np.random.default_rng([plan.recipe.seed, round_number])
    sampled_indices = rng.permutation(len(plan.sites))[: plan.active_sites]
    return [plan.sites[index] for index in sorted(sampled_indices)]


def compute_heterogeneity(sites: Mapping[str, SiteStatistics]) -> dict[str, float]:
    """Return each site's heterogeneity, from 0 to 2. OtoFL's authors describe it without a formula.

    Here it is the total variation distance between the site's and the pooled label distributions, over
    the
    labels that the site assesses, times 1 + (largest site's units - this site's units) / all units.
    """
    counts = {name: np.maximum(site.positives, 0) + 1e-9 for name, site in sites.items()}
    pooled_counts = sum(counts.values())
    unit_counts = [site.unit_count for site in sites.values()]

    def compute_distance(name: str) -> float:
        assessed = sites[name].assessed
        site_counts = counts[name][assessed]
        overall_counts = np.asarray(pooled_counts)[assessed]
        return float(
            np.abs(site_counts / site_counts.sum() - overall_counts / overall_counts.sum()).sum() / 2
        )

    return {
        name: compute_distance(name) * (1 + (max(unit_counts) - site.unit_count) / sum(unit_counts))
        for name, site in sites.items()
    }


def compute_cap_factors(plan: Plan, sites: Mapping[str, SiteStatistics]) -> dict[str, float]:
    """Return the factor, at most 1, by which the weight cap scales each site's size.

    A cap on an honest site amplifies the other sites' noise. So the default applies only to a site that is
    far larger than every other, and leaves enough units in total to train on. A `max_weight_ratio` is
    relative to the others' median instead, which also bounds several colluding sites. The trimmed mean
    assumes such sites, and gains nothing from a large one, so it always uses the median.
    """
    is_trimmed = plan.federation.aggregation == "trimmed_mean"
    ratio = plan.federation.max_weight_ratio or (DEFAULT_WEIGHT_RATIO if is_trimmed else None)
    min_total = max(MIN_CAPPED_UNITS, MIN_CAPPED_DEVIATIONS * plan.statistic_noise["units"])

    def compute_max_count(name: str) -> float:
        other_counts = [other.unit_count for other_name, other in sites.items() if other_name != name]
        if not other_counts:
            return math.inf
        if ratio:
            return ratio * statistics.median(other_counts)
        return max(DEFAULT_WEIGHT_RATIO * max(other_counts), min_total - sum(other_counts))

    return {name: min(1, compute_max_count(name) / site.unit_count) for name, site in sites.items()}


def compute_round_parameters(
    plan: Plan, sites: Mapping[str, SiteStatistics], trains_all_layers: bool
) -> dict[str, RoundParameters]:
    """Return each site's round parameters. `trains_all_layers` is whether the round trains all layers."""
    settings = plan.federation
    capped_sites = {
        name: sites[name].scale_counts(factor) for name, factor in compute_cap_factors(plan, sites).items()
    }
    heterogeneities = (
        compute_heterogeneity(capped_sites) if settings.strategy == "otofl" else dict.fromkeys(sites, 0.0)
    )
    shares = {name: site.unit_count / (1 + heterogeneities[name]) for name, site in capped_sites.items()}
    # An absent site's weight is not redistributed, since that would amplify the other sites' noise.
    expected_share_total = sum(shares.values()) * plan.active_sites / len(plan.sites)
    rate = get_learning_rate(
        plan, sum(site.unit_count for site in capped_sites.values()), len(sites), trains_all_layers
    )
    proximal_coefficient = settings.proximal if settings.strategy in ("fedprox", "otofl") else 0
    return {
        name: RoundParameters(
            step_size=rate / (settings.clip * site.unit_count * settings.sample_rate),
            proximal=proximal_coefficient * (1 + heterogeneities[name]),
            weight=shares[name] / expected_share_total,
        )
        for name, site in sites.items()
    }


def compute_pooled_step_size(
    plan: Plan, unit_count: float, noise_draw_count: float, trains_all_layers: bool
) -> float:
    """Return FedSGD's factor for the sum of a round's gradients. The arguments are `get_learning_rate`'s."""
    settings = plan.federation
    expected_unit_count = unit_count * settings.sample_rate * plan.active_sites / len(plan.sites)
    rate = get_learning_rate(plan, unit_count, noise_draw_count, trains_all_layers)
    return rate / (settings.clip * expected_unit_count)


def get_learning_rate(
    plan: Plan, unit_count: float, noise_draw_count: float, trains_all_layers: bool
) -> float:
    """Return the learning rate for a phase, with `unit_count` units in total.

    A sum over all sites has the variance of `noise_draw_count` draws of the plan's noise.

    By default it is the rate at which the accumulated noise in each weight has a target standard
    deviation.
    """
    settings = plan.federation
    head_kind = "hidden" if plan.recipe.head.hidden_units else "linear"
    network_kind = "pretrained" if plan.recipe.encoder.pretrained or plan.tuned_start else "scratch"
    target_stddev, max_rate, non_private_rate = _LEARNING_RATES[
        network_kind if trains_all_layers else head_kind
    ]
    if settings.learning_rate and trains_all_layers == (plan.head_rounds < plan.rounds):
        return settings.learning_rate
    if not plan.private:
        return non_private_rate
    multipliers = (
        plan.round_noise[plan.head_rounds :] if trains_all_layers else plan.round_noise[: plan.head_rounds]
    )
    round_draw_count = settings.steps * noise_draw_count * len(plan.sites) / plan.active_sites
    noise_stddev = math.sqrt(round_draw_count * sum(multiplier**2 for multiplier in multipliers)) / (
        unit_count * settings.sample_rate
    )
    return min(target_stddev / noise_stddev, max_rate)


def get_server_momentum(plan: Plan) -> float:
    """Return the server's momentum. Noise limits a private run, and conditioning limits a non-private one."""
    return 0.0 if plan.private else 0.9


def aggregate_updates(updates: Mapping[str, Array], site_parameters: Mapping[str, RoundParameters]) -> Array:
    """Return the weighted mean of the global weights minus each site's local weights."""
    weighted_steps = (
        np.float32(site_parameters[site].weight * site_parameters[site].step_size) * updates[site]
        for site in updates
    )
    return sum(weighted_steps, np.zeros(1, np.float32))


def compute_trimmed_mean(
    updates: Mapping[str, Array], site_parameters: Mapping[str, RoundParameters]
) -> Array:
    """Return the coordinate-wise trimmed mean of the sites' steps (Yin et al., arXiv:1803.01498).

    It is zero for fewer than three `updates`, which one site could control.
    """
    if len(updates) < 3:
        return np.zeros(1, np.float32)
    steps = np.stack([np.float32(site_parameters[site].step_size) * updates[site] for site in updates])
    steps.sort(axis=0)
    trimmed_count = max(1, int(TRIMMED_SHARE * len(updates)))
    return steps[trimmed_count:-trimmed_count].mean(0)
