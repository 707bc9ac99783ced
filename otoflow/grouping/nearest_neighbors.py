"""Nearest-neighbour search over unit vectors, in subquadratic time."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
RowIndexes = NDArray[np.intp]
Pairs = tuple[RowIndexes, RowIndexes, NDArray[np.float32]]
"""Queries, their neighbours, and the cosine of each pair."""

MAX_EXACT_SEARCH_SIZE = 4096
"""Up to this many queries are compared with every vector. For more, an inverted file index is built."""
CELL_SIZE = 256
PROBE_COUNT = 16
_BLOCK_ELEMENTS = 2**22


def normalise_rows_in_place(vectors: Vectors) -> Vectors:
    """Scale the rows to unit length in place, and return them. A zero row stays zero, with no neighbours."""
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-9
    return vectors


def find_nearest_neighbors(vectors: Vectors, queries: RowIndexes, min_cosine: float, max_count: int) -> Pairs:
    """Return each query row's `max_count` nearest other rows among those with a cosine above `min_cosine`."""
    batches: list[Pairs] = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0, np.float32))]
    if len(queries) <= MAX_EXACT_SEARCH_SIZE:
        batches += _search_exact(vectors, queries, np.arange(len(vectors)), min_cosine, max_count)
    else:
        for cell_queries, members in _build_inverted_file(vectors, queries, CELL_SIZE, PROBE_COUNT):
            batches += _search_exact(vectors, cell_queries, members, min_cosine, max_count)
    first, second, cosine = (np.concatenate(parts) for parts in zip(*batches, strict=True))
    order = np.lexsort((-cosine, first))
    ranks = np.arange(len(order)) - np.searchsorted(first[order], first[order])
    order = order[ranks < max_count]
    return first[order], second[order], cosine[order]


def _search_exact(
    vectors: Vectors, queries: RowIndexes, members: RowIndexes, min_cosine: float, max_count: int
) -> Iterator[Pairs]:
    candidates = vectors if len(members) == len(vectors) else vectors[members]
    block_size = min(1024, max(64, _BLOCK_ELEMENTS // max(1, len(members))))
    for start in range(0, len(queries), block_size):
        block = queries[start : start + block_size]
        cosines = vectors[block] @ candidates.T
        is_close = cosines > min_cosine
        overfull_rows = np.flatnonzero(np.count_nonzero(is_close, axis=1) > max_count + 1)
        if len(overfull_rows):
            top_columns = np.argpartition(cosines[overfull_rows], -max_count - 1)[:, -max_count - 1 :]
            is_close[overfull_rows] = False
            is_close[overfull_rows[:, None], top_columns] = True
        rows, columns = np.divmod(np.flatnonzero(is_close), len(members))
        is_distinct = block[rows] != members[columns]
        rows, columns = rows[is_distinct], columns[is_distinct]
        yield block[rows], members[columns], cosines[rows, columns]


def _build_inverted_file(
    vectors: Vectors, queries: RowIndexes, cell_size: int, probe_count: int
) -> Iterator[tuple[RowIndexes, RowIndexes]]:
    """Yield, for each k-means cell, the queries that probe it and its members."""
    cell_count = len(vectors) // cell_size + 1
    centres = vectors[np.random.default_rng(0).choice(len(vectors), cell_count, replace=False)]
    probe_count = min(probe_count, cell_count)
    for _ in range(2):
        assignments = _rank_centres(vectors, centres, 1)[:, 0]
        sums = [vectors[rows].sum(0) for rows in _group_by_cell(assignments, cell_count)]
        centres = normalise_rows_in_place(np.array(sums))
    ranked = _rank_centres(vectors, centres, probe_count)
    probes_by_cell = _group_by_cell(ranked[queries].ravel(), cell_count)
    for members, probes in zip(_group_by_cell(ranked[:, 0], cell_count), probes_by_cell, strict=True):
        if len(members) and centres[ranked[members[0], 0]].any():
            yield queries[probes // probe_count], members


def _rank_centres(vectors: Vectors, centres: Vectors, count: int) -> RowIndexes:
    """Return the indexes [N, count] of each vector's nearest centres."""
    blocks = (vectors[start : start + 4096] @ centres.T for start in range(0, len(vectors), 4096))
    return np.concatenate([np.argsort(-block)[:, :count] for block in blocks])


def _group_by_cell(cells: RowIndexes, cell_count: int) -> list[RowIndexes]:
    """Return, for each cell, the indexes at which it occurs in `cells`."""
    return np.split(np.argsort(cells, kind="stable"), np.bincount(cells, minlength=cell_count).cumsum()[:-1])
