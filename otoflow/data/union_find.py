"""Disjoint sets of names. Unlike SciPy's `DisjointSet`, an element can have an initial size."""

from collections.abc import Mapping


class UnionFind:
    """Each name starts as a singleton set, of size 1 unless `sizes` has another."""

    def __init__(self, sizes: Mapping[str, int] | None = None) -> None:
        self._parents: dict[str, str] = {}
        self._sizes = dict(sizes or {})

    def __getitem__(self, name: str) -> str:
        """Return the representative of the set that contains `name`."""
        while name in self._parents:
            name = self._parents[name]
        return name

    def get_set_size(self, name: str) -> int:
        """Return the total size of the set that contains `name`."""
        return self._sizes.get(self[name], 1)

    def merge_sets(self, first: str, second: str) -> None:
        small, large = sorted((self[first], self[second]), key=self.get_set_size)
        if small != large:
            self._sizes[large] = self.get_set_size(large) + self.get_set_size(small)
            self._parents[small] = large
