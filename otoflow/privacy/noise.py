"""Cryptographic randomness for privacy noise and sampling. It is independent of a run's seed.

The source is OpenSSL's cryptographic generator, which the operating system seeds, and which is several
times faster than reading every byte from the operating system.
"""

import math
import ssl

import numpy as np
from numpy.typing import NDArray
from scipy import special

from otoflow.parallel import map_in_threads
from otoflow.privacy.clipping import BLOCK_SIZE

GRID_STEPS = 1024


def sample_uniform(count: int) -> NDArray[np.float64]:
    """Return `count` uniform samples from the open interval (0, 1)."""
    bits = np.frombuffer(ssl.RAND_bytes(8 * count), np.uint64) >> np.uint64(12)
    return (bits + 0.5) / 2.0**52


def sample_gaussian(count: int, stddev: float) -> NDArray[np.float64]:
    """Return `count` Gaussian samples with mean 0, each within 11.7 times `stddev`."""
    # One draw has sparse tails that end at 8.2 standard deviations; the sum of two has neither defect.
    return special.ndtri(sample_uniform(2 * count)).reshape(2, count).sum(0) * (stddev / math.sqrt(2))


def sample_poisson_mask(unit_count: int, sample_rate: float) -> NDArray[np.bool_]:
    """Return a mask [unit_count] in which each unit is sampled independently at `sample_rate`."""
    return sample_uniform(unit_count) < sample_rate


def compute_grid_spacing(noise_stddev: float) -> float:
    """Return the power of two, about `noise_stddev` / 1000, of which every noised value is a multiple."""
    return 2.0 ** math.floor(math.log2(noise_stddev / GRID_STEPS))


def add_noise(total: NDArray[np.floating], noise_stddev: float) -> NDArray[np.float64]:
    """Return `total` plus Gaussian noise of standard deviation `noise_stddev`, rounded to a grid.

    The low bits of a floating-point sum leak its terms (Mironov, CCS 2012). Rounding removes about
    forty of them, and has no privacy cost because it is post-processing.
    """
    noised = total.astype(np.float64, order="C")
    spacing = compute_grid_spacing(noise_stddev)

    def add_block_noise(block: NDArray[np.float64]) -> None:
        # Adding zero turns -0.0 into 0.0, whose sign would reveal the rounding direction.
        block[:] = np.rint((block + sample_gaussian(block.size, noise_stddev)) / spacing) * spacing + 0.0

    blocks = np.split(noised.reshape(-1), range(BLOCK_SIZE, noised.size, BLOCK_SIZE))
    if len(blocks) > 1:
        list(map_in_threads(add_block_noise, blocks))
    else:
        add_block_noise(blocks[0])
    return noised
