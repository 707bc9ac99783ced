import random

import numpy as np
import pytest
from scipy import stats

from otoflow.privacy.noise import add_noise, compute_grid_spacing, sample_poisson_mask


@pytest.mark.parametrize("noise_stddev", [1e-3, 2.2, 5e4])
def test_noise_is_gaussian_and_on_a_coarse_grid(noise_stddev):
    exact = np.linspace(0, noise_stddev, 200_000, dtype=np.float32)
    noised = add_noise(exact, noise_stddev)
    assert np.std(noised - exact) == pytest.approx(noise_stddev, rel=0.01)
    assert stats.kstest((noised - exact) / noise_stddev, "norm").statistic < 0.008
    assert not (noised % compute_grid_spacing(noise_stddev)).any()
    assert compute_grid_spacing(noise_stddev) > 1e9 * np.spacing(np.abs(noised).max())
    assert not np.signbit(noised[noised == 0]).any()


def test_noise_and_sampling_ignore_global_seeds():
    def draw_after_seeding():
        random.seed(0)
        np.random.seed(0)
        return add_noise(np.zeros(100), 1), sample_poisson_mask(200, 0.5)

    for first, second in zip(draw_after_seeding(), draw_after_seeding(), strict=True):
        assert (first != second).any()


def test_units_are_sampled_independently_so_the_batch_size_varies():
    batch_sizes = [sample_poisson_mask(100, 0.2).sum() for _ in range(5000)]
    assert np.mean(batch_sizes) == pytest.approx(20, abs=0.4)
    assert np.var(batch_sizes) == pytest.approx(16, rel=0.15)
    assert sample_poisson_mask(1000, 1).all()
