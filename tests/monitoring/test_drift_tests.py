"""The statistics, on simulated ears whose true shift is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otoflow.model.reference_profile import EAR_SKETCH_VARIANCE, DriftProfile
from otoflow.model.summary_features import QUALITY_SIGNALS, SIGNATURE_GAINS, SKETCH_SIZE, DriftFeatures
from otoflow.monitoring.drift_tests import (
    compute_embedding_shift,
    compute_quality_shifts,
    compute_rate_shift,
    estimate_squared_distance,
)
from otoflow.monitoring.window import MAX_EAR_COUNT, RecentEarBuffer

AXES = np.eye(SKETCH_SIZE)


def sample_sketches(rng, ear_count, distance=0.0):
    return (
        0.7 * AXES[0]
        + distance**0.5 * AXES[1]
        + rng.normal(0, (EAR_SKETCH_VARIANCE / SKETCH_SIZE) ** 0.5, (ear_count, SKETCH_SIZE))
    )


def sample_profile(rng, ear_count, noise=0.0):
    return DriftProfile(
        ears=ear_count,
        noise=noise,
        sketch=sample_sketches(rng, ear_count).mean(0)
        + rng.normal(0, noise / SIGNATURE_GAINS["sketch"], SKETCH_SIZE),
        quality=rng.normal(
            0, np.hypot(ear_count**-0.5, noise / SIGNATURE_GAINS["quality"]), len(QUALITY_SIGNALS)
        ),
        findings={
            "a": rng.binomial(ear_count, 0.3) / ear_count,
            "b": rng.binomial(ear_count, 0.5) / ear_count,
        },
    )


@pytest.mark.parametrize("distance", [0, 0.5])
@pytest.mark.parametrize(("ear_count", "noise"), [(5, 0), (100, 0.02)])
def test_the_distance_is_unbiased_by_sampling_and_by_noise(distance, ear_count, noise):
    rng = np.random.default_rng(0)
    estimates = [
        estimate_squared_distance(sample_sketches(rng, 6, distance), sample_profile(rng, ear_count, noise))
        for _ in range(300)
    ]
    assert np.mean(estimates) == pytest.approx(distance, abs=0.02)


@pytest.mark.parametrize(("ear_count", "noise"), [(3, 0), (100, 0), (100, 0.03), (100, 0.5)])
def test_small_or_noisy_reference_raises_no_false_alarm(ear_count, noise):
    rng, false_alarm_count = np.random.default_rng(1), 0
    for _ in range(200):
        reference_profile = sample_profile(rng, ear_count, noise)
        shifts = compute_quality_shifts(
            rng.normal(size=(25, len(QUALITY_SIGNALS))), reference_profile
        ).values()
        false_alarm_count += any(
            shift.score > 1
            for shift in (compute_embedding_shift(sample_sketches(rng, 25), reference_profile), *shifts)
        )
    assert false_alarm_count <= 4


def test_shift_within_tolerance_is_not_drift_in_a_large_sample():
    rng = np.random.default_rng(2)
    reference_profile = sample_profile(rng, 5000)
    for size, drifted in ((0.2, False), (1, True)):
        assert (
            compute_embedding_shift(sample_sketches(rng, 5000, 0.3 * size), reference_profile).score > 1
        ) == drifted
        assert (
            compute_quality_shifts(rng.normal(size, 1, (5000, 5)), reference_profile)["sharpness"].score > 1
        ) == drifted
        rates = compute_rate_shift(
            rng.random((5000, 2)) < (0.3, 0.5 - 0.4 * size), ["a", "b"], reference_profile
        )
        assert (rates.score > 1, rates.detail) == (drifted, "b")


@given(st.lists(st.integers(0, 150), max_size=400))
def test_the_window_holds_the_latest_ears_and_counts_their_frames(arrivals):
    recent, expected = RecentEarBuffer(), {}
    for timestamp, ear in enumerate([*range(95), *arrivals]):
        recent.add_frame(DriftFeatures(AXES[ear], np.zeros(5), np.zeros(2)), timestamp)
        expected[ear] = expected.pop(ear, 0) + 1
        expected = dict(list(expected.items())[-MAX_EAR_COUNT:])
    assert [
        (observation.features.sketch.argmax(), observation.frame_count)
        for observation in recent.get_window().ears
    ] == list(expected.items())
