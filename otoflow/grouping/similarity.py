"""Detection of duplicate images and frames of one ear.

`benchmarks/grouping/accuracy.py` measures these thresholds.
"""

from collections.abc import Sequence

import numpy as np

from otoflow.grouping import polar_fourier
from otoflow.grouping.descriptors import DescriptorTable, get_spectra
from otoflow.grouping.nearest_neighbors import (
    Pairs,
    RowIndexes,
    Vectors,
    find_nearest_neighbors,
    normalise_rows_in_place,
)

MIN_COPY_CORRELATION = 0.88
"""The correlation at the best angle. Different real ears stay under 0.7."""
MIN_SAME_EAR_COSINE = 0.38
"""The cosine after removing the components that a source's images have in common."""
SAME_EAR_COSINE_SLOPE = 0.035
"""Added for each e-fold growth of a source beyond 1,000 images, to keep chance matches constant."""
MIN_SAME_EAR_UNADJUSTED_COSINE = 0.915
SMALL_SOURCE_IMAGE_COUNT = 200
"""Below this image count, a source's mean is biased by the ears that are being compared."""

_MIN_CANDIDATE_COSINE = 0.6
_LAST_STAGE = slice(-426, None)
_MIN_SOURCE_IMAGE_COUNT = 8
_MAX_SAMPLE_SIZE = 2000
_COMMON_COMPONENT_COUNT = 12


def find_copy_pairs(table: DescriptorTable, queries: RowIndexes) -> Pairs:
    """Return the pairs that are rotated, mirrored, resized or re-encoded copies, or adjacent video frames.

    The first member of each pair is one of `queries`, which are rows of `table`.
    """
    series = get_spectra(table)
    first, second, _ = find_nearest_neighbors(
        normalise_rows_in_place(polar_fourier.compute_search_keys(series)), queries, _MIN_CANDIDATE_COSINE, 6
    )
    correlation = np.empty(len(first), np.float32)
    for start in range(0, len(first), 1024):
        block = slice(start, start + 1024)
        correlation[block] = polar_fourier.compute_max_correlation(
            series[first[block]], series[second[block]]
        )
    is_copy = correlation > MIN_COPY_CORRELATION
    return first[is_copy], second[is_copy], correlation[is_copy]


def find_same_ear_pairs(table: DescriptorTable, sources: Sequence[str], queries: RowIndexes) -> list[Pairs]:
    """Return the pairs of frames of one ear, for each measure that applies to the size of a source.

    `sources` has the source name of each row of `table`, and `queries` are the rows to search for.
    """
    _, source_indexes, sizes = np.unique(sources, return_inverse=True, return_counts=True)
    vectors = table["ear"].astype(np.float32)
    unadjusted_pairs = []
    small_source_queries = queries[sizes[source_indexes[queries]] < SMALL_SOURCE_IMAGE_COUNT]
    if len(small_source_queries):
        last_stage = normalise_rows_in_place(vectors[:, _LAST_STAGE].copy())
        unadjusted_pairs.append(
            find_nearest_neighbors(last_stage, small_source_queries, MIN_SAME_EAR_UNADJUSTED_COSINE, 32)
        )
    for index in range(len(sizes)):
        _attenuate_common_components(vectors, np.flatnonzero(source_indexes == index))
    thresholds = MIN_SAME_EAR_COSINE + SAME_EAR_COSINE_SLOPE * np.log(np.maximum(sizes / 1000, 1))
    first, second, cosine = find_nearest_neighbors(
        normalise_rows_in_place(vectors), queries, thresholds.min(), 32
    )
    is_match = cosine > np.maximum(thresholds[source_indexes[first]], thresholds[source_indexes[second]])
    return [(first[is_match], second[is_match], cosine[is_match]), *unadjusted_pairs]


def _attenuate_common_components(vectors: Vectors, rows: RowIndexes) -> None:
    """Standardise one source's rows in place, and attenuate their leading principal components.

    Those encode lighting, focus and diagnosis, which many ears share. The residual identifies the ear.
    """
    if len(rows) < _MIN_SOURCE_IMAGE_COUNT:
        vectors[rows] = 0
        return
    sample = vectors[rows[:: len(rows) // _MAX_SAMPLE_SIZE + 1]]
    mean, stddev = sample.mean(0), sample.std(0) + 1e-3
    sample = normalise_rows_in_place((sample - mean) / stddev)
    singular_values, directions = _compute_principal_components(
        sample, int(np.clip(len(rows) // 30, 1, _COMMON_COMPONENT_COUNT))
    )
    damping = 1 - singular_values[-1] / (singular_values + 1e-9)
    for start in range(0, len(rows), 1024):
        block = (vectors[rows[start : start + 1024]] - mean) / stddev
        vectors[rows[start : start + 1024]] = block - (block @ directions.T * damping) @ directions


def _compute_principal_components(sample: Vectors, count: int) -> tuple[Vectors, Vectors]:
    """Return the largest singular values [count] and their vectors [count, D], by subspace iteration."""
    basis = sample @ np.random.default_rng(0).standard_normal((sample.shape[1], count + 12), np.float32)
    for _ in range(3):
        basis = sample @ (sample.T @ np.linalg.qr(basis)[0])
    _, singular_values, directions = np.linalg.svd(np.linalg.qr(basis)[0].T @ sample, full_matrices=False)
    return singular_values[:count], directions[:count]
