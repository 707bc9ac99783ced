import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otoflow.errors import OtoflowError
from otoflow.model.cosine_domain import PatternProjection, SiteMean, fit_cosine_domain
from otoflow.model.domain import Domain, TooFewGroupsError, fit_domain
from otoflow.model.packed_array import PackedArray

EMBEDDING_WIDTH = 200


def sample_embeddings(camera, count, seed=0):
    """Return embeddings [count, WIDTH] scattered around a mean that depends only on `camera`."""
    mean = np.random.default_rng([camera, 1]).normal(0, 2, EMBEDDING_WIDTH)
    return np.random.default_rng([camera, seed, 2]).normal(mean, 1, (count, EMBEDDING_WIDTH))


def create_groups(count):
    return [f"patient-{index}" for index in range(count)]


def compute_acceptance_rate(domain, embeddings):
    return np.mean([domain.contains(embedding) for embedding in embeddings])


@given(st.lists(st.integers(1, 4), min_size=10, max_size=70), st.integers(0, 69))
def test_every_centroid_averages_at_least_ten_groups(frame_counts, outlier_count):
    groups = np.repeat(create_groups(len(frame_counts)), frame_counts).tolist()
    embeddings = sample_embeddings(0, len(groups))
    embeddings[:outlier_count] += 50
    counts = [
        count for component in fit_domain(embeddings, groups).components for count in component.group_counts
    ]
    assert min(counts) >= 10
    assert sum(counts) == len(frame_counts)


def test_nine_groups_are_refused_however_many_frames_they_have():
    with pytest.raises(TooFewGroupsError, match="10 patients or groups, and there are 9"):
        fit_domain(sample_embeddings(0, 90), create_groups(9) * 10)


def test_repeated_frames_do_not_shrink_the_threshold():
    embeddings, groups = sample_embeddings(0, 50), create_groups(50)
    once, repeated = fit_domain(embeddings, groups), fit_domain(np.tile(embeddings, (4, 1)), groups * 4)
    assert repeated.components[0].threshold == pytest.approx(once.components[0].threshold, abs=0.02)


def test_two_cameras_in_one_source_do_not_accept_what_lies_between_them():
    embeddings = np.vstack([sample_embeddings(0, 60), sample_embeddings(1, 30)])
    domain = Domain.model_validate_json(fit_domain(embeddings, create_groups(90)).model_dump_json())
    first, second = sample_embeddings(0, 50, seed=1), sample_embeddings(1, 50, seed=1)
    assert compute_acceptance_rate(domain, np.vstack([first, second])) == 1
    assert compute_acceptance_rate(domain, first + (second - first).mean(0) / 2) == 0
    assert compute_acceptance_rate(domain, sample_embeddings(2, 50)) == 0


def test_other_anatomy_from_the_same_camera_is_outside_the_domain():
    def sample_anatomy(anatomy, seed):
        """Return embeddings whose early features are the camera's, and whose late ones the anatomy's."""
        return np.hstack(
            [np.tile(sample_embeddings(0, 60, seed), 5), np.tile(sample_embeddings(anatomy, 60, seed), 5)]
        )

    ears, groups, noses = sample_anatomy(1, 0), create_groups(60), sample_anatomy(2, 1)
    assert compute_acceptance_rate(fit_domain(ears, groups), noses) > 0.9
    domain = Domain.model_validate_json(fit_domain(ears, groups, sample_anatomy(2, 2)).model_dump_json())
    assert compute_acceptance_rate(domain, noses) == 0
    assert compute_acceptance_rate(domain, sample_anatomy(1, 3)) > 0.9


def test_features_that_do_not_separate_mucosa_from_ears_flag_few_ears():
    domain = fit_domain(sample_embeddings(0, 100), create_groups(100), sample_embeddings(0, 128, seed=1))
    assert compute_acceptance_rate(domain, sample_embeddings(0, 200, seed=2)) > 0.9


def test_identical_embeddings_give_a_domain_that_accepts_only_them():
    domain = fit_domain(np.ones((20, EMBEDDING_WIDTH)), create_groups(20))
    assert [domain.contains(np.full(EMBEDDING_WIDTH, value)) for value in (1, 1.1, np.nan)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("change", [{"shape": [3]}, {"data": "not base64"}, {"data": "AADAfwAAwH8="}])
def test_a_damaged_array_is_refused(change):
    with pytest.raises(OtoflowError, match=r"reference\.json"):
        PackedArray.from_values(PackedArray.from_array([1, 2]).model_dump() | change, "reference.json")


@pytest.fixture(scope="module")
def patterns():
    return np.random.default_rng(0).normal(0, 2, (128, EMBEDDING_WIDTH))


def test_the_released_direction_does_not_depend_on_the_signs_of_the_axes(patterns):
    projection, signs = PatternProjection.fit(patterns), np.resize([1, -1], 64)
    flipped = PatternProjection(projection.origin, projection.basis * signs, projection.loadings * signs)
    [embedding] = sample_embeddings(0, 1)
    np.testing.assert_allclose(flipped.encode_direction(embedding), projection.encode_direction(embedding))


@pytest.mark.parametrize(
    ("site_count", "noise_stddev", "min_acceptance_rate", "max_acceptance_rate"),
    [(1, 0, 0.95, 1), (1, 0.05, 0.9, 1), (25, 0.3, 0.9, 1), (2, 0.11, 0, 0), (1, 5, 0, 0)],
    ids=["exact", "noised", "small sites pooled", "too small even when pooled", "only noise"],
)
def test_a_noised_mean_accepts_no_other_camera(
    patterns, site_count, noise_stddev, min_acceptance_rate, max_acceptance_rate
):
    projection, rng = PatternProjection.fit(patterns), np.random.default_rng(0)
    mean = np.mean([projection.encode_direction(embedding) for embedding in sample_embeddings(0, 100)], 0)
    means = [SiteMean(rng.normal(mean, noise_stddev), 100, noise_stddev) for _ in range(site_count)]
    domain = fit_cosine_domain(projection, means)
    assert (
        min_acceptance_rate
        <= compute_acceptance_rate(domain, sample_embeddings(0, 100, seed=1))
        <= max_acceptance_rate
    )
    other_camera_embeddings = np.vstack([sample_embeddings(camera, 1) for camera in range(1, 101)])
    assert compute_acceptance_rate(domain, other_camera_embeddings) <= 0.05
