import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from otoflow.privacy.clipping import compute_clipped_sum, compute_unit_means


@given(arrays(float, st.tuples(st.integers(1, 6), st.just(2), st.just(3))), st.floats(0.01, 100))
def test_one_row_of_any_floats_changes_the_sum_by_at_most_the_clip_norm(rows, clip_norm):
    change = compute_clipped_sum(rows, clip_norm).total - compute_clipped_sum(rows[1:], clip_norm).total
    assert np.linalg.norm(change) <= clip_norm * (1 + 1e-9)


def test_rows_within_the_clip_norm_are_not_scaled():
    rows = np.array([[0.3, 0.4], [6, 8]])
    np.testing.assert_allclose(compute_clipped_sum(rows, 1).total, [0.9, 1.2])


def test_each_unit_is_the_mean_of_its_own_images():
    assert compute_unit_means(np.array([[1], [3], [7]]), np.array([2, 1])).tolist() == [[2], [7]]
