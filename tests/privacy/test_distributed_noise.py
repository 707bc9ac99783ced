import math

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution
from scipy import integrate, special, stats

from otoflow.privacy import accounting, noise
from otoflow.privacy.clipping import ClippedSum
from otoflow.privacy.distributed_noise import (
    MAX_MAGNITUDE,
    compute_grid_spacing,
    decode_sum,
    encode_with_noise,
)


@pytest.mark.parametrize(("site_count", "honest_count"), [(5, 5), (6, 3)])
def test_the_sum_has_the_claimed_mean_and_variance(site_count, honest_count):
    exact_sums = [ClippedSum(np.full(100_000, index - 4.5), 1.4) for index in range(site_count)]
    messages = [encode_with_noise(exact_sum, 3, 1 / honest_count) for exact_sum in exact_sums]
    residuals = decode_sum(messages, compute_grid_spacing(1.4, 3)) - sum(part.total for part in exact_sums)
    expected_stddev = 3 * 1.4 * math.sqrt(site_count / honest_count)
    assert residuals.std() == pytest.approx(expected_stddev, rel=0.012)
    assert stats.kstest(residuals / expected_stddev, "norm").pvalue > 1e-7


def test_a_share_reaches_every_low_order_bit():
    message = encode_with_noise(ClippedSum(np.zeros(20_000), 1), 1, 1 / 1000)
    assert stats.chisquare(np.bincount((message % 256).astype(int), minlength=256)).pvalue > 1e-7


def test_the_noise_covers_the_sensitivity_after_rounding(monkeypatch):
    stddevs = []
    monkeypatch.setattr(
        noise, "sample_gaussian", lambda size, stddev: stddevs.append(stddev) or np.zeros(size)
    )
    multiplier, size = 2**24 / 10.1, 100
    spacing = compute_grid_spacing(1, multiplier)
    # Each coordinate moves by 1.01 steps, across two rounding boundaries.
    without_unit = np.full(size, 0.495 * spacing)
    first, second = (
        encode_with_noise(ClippedSum(total, 1), multiplier, 1).astype(float)
        for total in (without_unit, without_unit + size**-0.5)
    )
    assert np.linalg.norm(second - first) == 20
    assert stddevs[0] >= multiplier * 20


@pytest.mark.parametrize("multiplier", [1e-3, 1e9])
@pytest.mark.parametrize("sign", [-1, 1])
def test_the_largest_federation_cannot_overflow(multiplier, sign):
    message = encode_with_noise(ClippedSum(np.full(3, sign * 1e30), 1), multiplier, 1)
    steps = decode_sum([message] * 1000, spacing=1)
    assert steps == pytest.approx(sign * 1000 * MAX_MAGNITUDE, rel=1e-3)


def test_a_sum_with_a_remaining_mask_is_rejected():
    assert decode_sum([np.random.default_rng(0).integers(2**64, size=4, dtype=np.uint64)] * 3, 1) is None


def test_a_rounded_gaussian_is_a_discrete_gaussian_even_on_a_much_coarser_grid():
    stddev = 64
    steps = np.arange(-8 * stddev, 1)
    rounded = special.ndtr((steps + 0.5) / stddev) - special.ndtr((steps - 0.5) / stddev)
    # The relative difference falls as stddev⁻⁴, so at 2¹⁹ it is 2⁵² times smaller.
    np.testing.assert_allclose(rounded, stats.norm.pdf(steps, scale=math.sqrt(stddev**2 + 1 / 12)), rtol=1e-7)


def test_two_shares_sum_to_a_post_processed_gaussian_even_on_a_much_coarser_grid():
    stddev = 3
    steps = np.arange(-12 * stddev, 12 * stddev + 1)

    def compute_rounded_pmf(mean, scale):
        return special.ndtr((steps + 0.5 - mean) / scale) - special.ndtr((steps - 0.5 - mean) / scale)

    share_pmf = compute_rounded_pmf(0, stddev)
    # The expected probabilities are those of round(G + U), integrated over the uniform variable U.
    expected_pmf, _ = integrate.quad_vec(compute_rounded_pmf, -0.5, 0.5, args=(stddev * math.sqrt(2),))
    assert np.abs(np.convolve(share_pmf, share_pmf, "same") - expected_pmf).sum() < 1e-13


def test_the_charge_matches_the_accountant_of_the_discrete_gaussian():
    losses = privacy_loss_distribution.from_discrete_gaussian_mechanism(sigma=1000, sensitivity=1000)
    assert losses.get_epsilon_for_delta(1e-5) == pytest.approx(accounting.compute_epsilon(1, 1e-5), rel=1e-3)
