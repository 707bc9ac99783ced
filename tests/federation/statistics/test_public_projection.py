import numpy as np
import pytest

from otoflow.config.taxonomy import Taxonomy
from otoflow.federation.protocol.messages import pack_arrays, unpack_arrays
from otoflow.federation.statistics.public_projection import PublicProjection
from otoflow.images.public_ears import FINDING_BY_LABEL, FINDINGS
from otoflow.model.parameters import compute_basis_coefficients


@pytest.fixture(scope="module")
def projection():
    """In the ears, feature i is raised for finding i."""
    pattern_pairs, ear_pairs = np.random.default_rng(0).normal(size=(2, 60, 2, 300))
    ear_pairs += 10 * np.eye(300)[np.arange(60) % len(FINDINGS), None]
    return PublicProjection.from_pairs(pattern_pairs, ear_pairs)


def test_augmentation_sensitive_directions_are_shrunk_and_projections_have_unit_norm():
    rng = np.random.default_rng(0)
    pairs = rng.normal(size=(2, 300, 1, 6)).repeat(2, axis=2)
    pairs[..., 0] = rng.normal(size=(2, 300, 2))
    pairs[1, ..., 1:] += 3 * np.eye(6, 5)[np.arange(300) % len(FINDINGS), None]
    projection = PublicProjection.from_pairs(*pairs)
    gains = np.linalg.norm(projection.basis, axis=1)
    assert gains[0] < gains[1:].min() / 5
    assert (((pairs - projection.origin) @ projection.basis) ** 2).sum(-1).mean() == pytest.approx(
        1, rel=1e-3
    )


def test_a_kernel_within_the_subspace_adds_no_direction(projection):
    assert projection.extend_basis(projection.basis[:, :3] * 7).basis.shape == projection.basis.shape


def test_the_initial_kernel_weights_each_labels_finding_and_is_zero_for_other_labels(projection):
    kernel = projection.create_initial_kernel(["earwax_plug", "osteomas", "normal"])
    assert kernel[:, [0, 2]].argmax(0).tolist() == [FINDINGS.index("wax"), FINDINGS.index("normal")]
    assert not kernel[:, 1].any()


def test_the_initial_kernel_is_within_the_subspace(projection):
    kernel = projection.create_initial_kernel(list(FINDING_BY_LABEL))
    coefficients = compute_basis_coefficients(projection.basis, kernel)
    np.testing.assert_allclose(projection.basis @ coefficients, kernel, atol=1e-3 * kernel.max())


def test_a_projection_stored_without_finding_directions_gives_a_zero_kernel_and_stays_whole(projection):
    stored = pack_arrays({name: getattr(projection, name) for name in ("origin", "deviation", "basis")})
    kernel = PublicProjection(**unpack_arrays(stored)).create_initial_kernel(["normal"])
    np.testing.assert_array_equal(kernel, np.zeros((300, 1)))
    assert PublicProjection(**unpack_arrays(stored)).choose_direction_count(1) is None


def test_generated_findings_map_from_labels_of_the_default_taxonomy():
    assert FINDING_BY_LABEL.keys() <= set(Taxonomy.load().ids)
    assert set(FINDING_BY_LABEL.values()) == set(FINDINGS)


@pytest.mark.parametrize(("mean_noise_stddev", "expected_count"), [(1e-4, None), (0.025, 100), (1, 48)])
def test_more_noise_gives_fewer_directions(projection, mean_noise_stddev, expected_count):
    assert projection.choose_direction_count(mean_noise_stddev) == expected_count


def test_truncation_keeps_the_initial_weights_of_the_leading_directions(projection):
    full_weights, truncated_weights = (
        compute_basis_coefficients(candidate.basis, candidate.create_initial_kernel(["normal"]))
        for candidate in (projection, projection.truncate(50))
    )
    np.testing.assert_allclose(truncated_weights, full_weights[:50], atol=1e-3)
