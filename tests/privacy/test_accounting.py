"""ε is checked against closed forms and an accountant that shares no code with dp-accounting."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from otoflow.privacy.accounting import (
    calibrate_noise_multipliers,
    compute_epsilon,
    compute_mu_squared,
    compute_training_cost,
    create_noise_schedule,
)


def compute_gaussian_delta(mu, epsilon):
    return stats.norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * stats.norm.cdf(-mu / 2 - epsilon / mu)


def compute_numerical_epsilon(multipliers, steps, sample_rate, delta):
    """Return ε from the privacy loss of removing a unit, binned and composed by Fourier transform."""
    spacing, size = 5e-4, 2**18
    spectrum = np.ones(size // 2 + 1, complex)
    for sigma in set(multipliers):
        x = np.linspace(-9 * sigma, 1 + 9 * sigma, 40_000)
        mass = (1 - sample_rate) * stats.norm.pdf(x, 0, sigma) + sample_rate * stats.norm.pdf(x, 1, sigma)
        bin_position = np.log(1 - sample_rate + sample_rate * np.exp((2 * x - 1) / (2 * sigma**2))) / spacing
        lower_bin, upper_weight = np.floor(bin_position).astype(int), bin_position % 1
        binned = np.bincount(lower_bin % size, mass * (1 - upper_weight), size)
        binned += np.bincount((lower_bin + 1) % size, mass * upper_weight, size)
        spectrum *= np.fft.rfft(binned / binned.sum()) ** (steps * multipliers.count(sigma))
    mass, loss = np.fft.irfft(spectrum)[: size // 2], np.arange(size // 2) * spacing
    return optimize.brentq(
        lambda epsilon: mass @ np.maximum(1 - np.exp(np.minimum(epsilon - loss, 0)), 0) - delta, 0, 60
    )


@given(st.floats(0.05, 50), st.sampled_from([1e-4, 1e-5, 1e-6]))
def test_cost_and_epsilon_round_trip_and_match_the_closed_form(epsilon, delta):
    cost = compute_mu_squared(epsilon, delta)
    assert compute_epsilon(cost, delta) == pytest.approx(epsilon, rel=1e-6)
    assert 0.99 * delta < compute_gaussian_delta(math.sqrt(cost), epsilon) <= delta


@pytest.mark.parametrize("decay", [1, 0.95])
def test_full_batches_are_accounted_exactly(decay):
    multipliers = calibrate_noise_multipliers(
        compute_mu_squared(3, 1e-5), rounds=20, steps=2, sample_rate=1, decay=decay
    )
    assert multipliers[-1] ** 2 / multipliers[-2] ** 2 == pytest.approx(decay)
    assert compute_numerical_epsilon(multipliers, 2, 1, 1e-5) == pytest.approx(3, abs=0.005)


@pytest.mark.parametrize(
    ("multipliers", "steps", "sample_rate"),
    [((1.0,) * 20, 5, 0.1), ((3.0,) * 20, 5, 0.25), (create_noise_schedule(2.2, 0.95, 30), 100, 0.01)],
)
def test_sampled_steps_are_never_understated_and_stay_close(multipliers, steps, sample_rate):
    reported = compute_epsilon(compute_training_cost(multipliers, steps, sample_rate), 1e-5)
    independent = compute_numerical_epsilon(multipliers, steps, sample_rate, 1e-5)
    assert independent <= reported <= 1.25 * independent


def test_the_published_decaying_schedule_costs_more_than_its_first_noise_suggests():
    decayed = create_noise_schedule(2.2, 0.95, 50)
    reported = compute_epsilon(compute_training_cost(decayed, 1, 0.01), 1e-4)
    assert (
        reported
        >= compute_numerical_epsilon(decayed, 1, 0.01, 1e-4)
        > 5 * compute_numerical_epsilon((2.2,), 50, 0.01, 1e-4)
    )


def test_calibration_with_sampling_uses_nearly_the_whole_budget_without_exceeding_it():
    cost = compute_mu_squared(8, 1e-5)
    multipliers = calibrate_noise_multipliers(cost, rounds=10, steps=5, sample_rate=0.2, decay=1)
    assert 0.97 * cost < compute_training_cost(multipliers, 5, 0.2) <= cost
    assert (
        multipliers[0] < calibrate_noise_multipliers(cost, rounds=10, steps=5, sample_rate=1, decay=1)[0] / 2
    )


def test_one_step_without_noise_has_infinite_epsilon():
    assert compute_epsilon(compute_training_cost((5.0, 0.0)), 1e-5) == math.inf
    assert compute_epsilon(0, 1e-5) == 0
