"""Privacy accounting for adding or removing one privacy unit.

A *cost* is μ² of Gaussian differential privacy (Dong, Roth and Su, arXiv:1905.02383). A sum with noise
multiplier σ costs 1/σ², and costs add, even when each is chosen after seeing the earlier releases
(Smith and Thakurta, arXiv:2210.17520). A release without noise costs infinity.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np
from dp_accounting import gaussian_mechanism
from dp_accounting.pld import privacy_loss_distribution
from scipy import optimize, special

# Sampled steps are Gaussian-DP only outside a tail, which is charged this much δ for each unit of μ².
TAIL_DELTA = 1e-10
# Calibration targets this fraction of the budget, so that rounding never puts a run above it.
BUDGET_MARGIN = 1 - 1e-9


def compute_epsilon(mu_squared: float, delta: float) -> float:
    """Return the ε at `delta` of releases whose total cost is `mu_squared`."""
    if mu_squared == 0:
        return 0.0
    if TAIL_DELTA * mu_squared >= delta:
        return math.inf
    return float(gaussian_mechanism.get_epsilon_gaussian(mu_squared**-0.5, delta - TAIL_DELTA * mu_squared))


@lru_cache
def compute_mu_squared(epsilon: float, delta: float) -> float:
    """Return the largest cost μ² whose ε at `delta` is at most `epsilon`."""
    if epsilon == math.inf:
        return math.inf
    upper_bound = gaussian_mechanism.get_sigma_gaussian(epsilon, delta) ** -2
    upper_bound = min(upper_bound, delta / TAIL_DELTA / 2)
    return float(
        min(
            upper_bound,
            gaussian_mechanism.get_sigma_gaussian(epsilon, delta - TAIL_DELTA * upper_bound) ** -2,
        )
    )


def create_noise_schedule(initial_multiplier: float, decay: float, round_count: int) -> tuple[float, ...]:
    """Return one noise multiplier per round, with the variance multiplied by `decay` each round."""
    return tuple(initial_multiplier * decay ** (round_index / 2) for round_index in range(round_count))


@lru_cache
def compute_training_cost(multipliers: tuple[float, ...], steps: int = 1, sample_rate: float = 1.0) -> float:
    """Return the cost μ² of `steps` noisy steps at each of `multipliers`.

    Each step reads a Poisson sample of the units, drawn with probability `sample_rate`.
    """
    if 0 in multipliers:
        return math.inf
    unsampled_cost = steps * math.fsum(multiplier**-2 for multiplier in multipliers)
    if sample_rate == 1 or not multipliers or min(multipliers) < 0.3:
        return unsampled_cost  # Under 0.3, sampling saves little and its distribution is slow to compute.
    return _find_dominating_mu_squared(
        _compose_loss_distribution(multipliers, steps, sample_rate), unsampled_cost
    )


def calibrate_noise_multipliers(
    mu_squared: float, rounds: int, steps: int, sample_rate: float, decay: float
) -> tuple[float, ...]:
    """Return the smallest noise multipliers, one per round, whose total cost is at most `mu_squared`.

    Args:
        mu_squared: The privacy budget for all rounds together.
        rounds: The number of rounds.
        steps: The number of noisy steps in each round.
        sample_rate: The probability with which a step samples each unit.
        decay: The factor by which the noise variance is multiplied each round.
    """

    def compute_excess_cost(initial_multiplier: float) -> float:
        return (
            compute_training_cost(
                create_noise_schedule(initial_multiplier, decay, rounds), steps, sample_rate
            )
            - mu_squared
        )

    unsampled_multiplier = math.sqrt(
        compute_training_cost(create_noise_schedule(1, decay, rounds), steps) / (mu_squared * BUDGET_MARGIN)
    )
    if sample_rate == 1:
        return create_noise_schedule(unsampled_multiplier, decay, rounds)
    low, high = unsampled_multiplier * sample_rate, unsampled_multiplier
    while high > low * 1.005:
        middle = math.sqrt(low * high)
        if compute_excess_cost(middle) > 0:
            low = middle
        else:
            high = middle
    return create_noise_schedule(high, decay, rounds)


def _compose_loss_distribution(
    multipliers: Sequence[float], steps: int, sample_rate: float
) -> privacy_loss_distribution.PrivacyLossDistribution:
    spacing = max(sample_rate / min(multipliers) / 10, 5e-4)
    distributions = (
        privacy_loss_distribution.from_gaussian_mechanism(
            multiplier, sampling_prob=sample_rate, value_discretization_interval=spacing
        ).self_compose(round_count * steps)
        for multiplier, round_count in Counter(multipliers).items()
    )
    return reduce(lambda composed, distribution: composed.compose(distribution), distributions)


def _find_dominating_mu_squared(
    losses: privacy_loss_distribution.PrivacyLossDistribution, upper_bound: float
) -> float:
    """Return the least μ² up to `upper_bound` whose δ(ε), plus its tail, dominates `losses` at every ε."""
    max_epsilon = losses.get_epsilon_for_delta(1e-13)
    if not math.isfinite(max_epsilon):
        return upper_bound
    epsilons = np.linspace(0, max_epsilon, 1000)
    deltas = np.asarray(losses.get_delta_for_epsilon(epsilons))
    # Both curves decrease, so comparing each point with the Gaussian's next one covers the interval between.
    next_epsilons = epsilons[1:]

    def compute_delta_excess(mu_squared: float) -> float:
        mu = math.sqrt(mu_squared)
        gaussian_deltas = special.ndtr(mu / 2 - next_epsilons / mu) - np.exp(
            next_epsilons + special.log_ndtr(-mu / 2 - next_epsilons / mu)
        )
        return float(np.max(deltas / (np.append(gaussian_deltas, 0) + TAIL_DELTA * mu_squared))) - 1

    lower_bound = upper_bound * 1e-9
    if compute_delta_excess(upper_bound) >= 0 or compute_delta_excess(lower_bound) <= 0:
        return upper_bound
    return min(
        upper_bound, optimize.brentq(compute_delta_excess, lower_bound, upper_bound, rtol=1e-8) * (1 + 1e-6)
    )
