"""Points the boxes of virtual arrays at their sources, for all such arrays at once.

On each axis the arrays are laid end to end, so that one sorted list holds the edges of them all.
"""

from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import RANK, Array, integers, padded
from dali_cosmo._formats import virtual
from dali_cosmo._formats.stored_array import StoredArray
from dali_cosmo._read.planning.hyperslabs import Hyperslabs, cut

# For all arrays that are not virtual. It comes last, so their cells lie beyond every edge.
_PLAIN = virtual.SourceGrid([integers([])] * RANK, np.full([1] * RANK, -1))


class VirtualSourceMap:
    """In `arrays`, each virtual one is followed by its sources, and each of those by its own."""

    def __init__(self, arrays: Sequence[StoredArray]) -> None:
        found = {
            n: own
            for n, a in enumerate(arrays)
            if a.mappings is not None and (own := _mosaic_of(a))
        }
        depths, sizes = np.zeros(len(arrays), np.int64), np.ones(len(arrays), np.int64)
        sources: dict[int, Array] = {}
        for number in sorted(found, reverse=True):  # so that its sources come before each
            below = sources[number] = _sources_of(number, len(arrays[number].sources), sizes)
            sizes[number] += sizes[below].sum()
            depths[number] = 1 + depths[below].max(initial=0)
        self._depth = int(depths.max(initial=0))
        if not found:
            return
        virtual_sources, tables = (
            [*found.values(), _PLAIN],
            [_mappings_of(arrays[n]) for n in found],
        )
        self._place = np.full(len(arrays), len(found))
        self._place[list(found)] = np.arange(len(found))
        shapes = integers([padded(arrays[number].shape, 1) for number in found])
        self._origins = np.vstack([np.zeros(RANK, np.int64), (shapes + 1).cumsum(0)])
        counts = integers([own.mapping.shape for own in virtual_sources])
        self._edges = {
            axis: np.concatenate([own.edges[axis] for own in virtual_sources])
            + self._origins[:, axis].repeat(counts[:, axis] - 1)
            for axis in np.flatnonzero(counts.max(0) > 1).tolist()
        }
        self._strides = counts.prod(1)[:, None] // counts.cumprod(1)
        # Where each one's parts begin, less what the edges of earlier ones add to the count.
        self._bases = _before(counts.prod(1)) - (_before(counts - 1) * self._strides).sum(1)
        self._parts = np.concatenate([own.mapping.ravel() for own in virtual_sources])
        self._first_mapping = _before(integers([*map(len, tables), 0]))
        self._mappings = np.concatenate(tables) if tables[1:] else tables[0]
        self._holders = np.concatenate(
            [
                sources[number][table[:, virtual.SOURCE, 0]]
                for number, table in zip(found, tables, strict=True)
            ]
        )

    def in_sources(self, hyperslabs: Hyperslabs) -> Hyperslabs:
        """They stay in their order. Parts with no source stay as they are."""
        for _ in range(self._depth):
            hyperslabs = self._in_sources(hyperslabs)
        return hyperslabs

    def _in_sources(self, hyperslabs: Hyperslabs) -> Hyperslabs:
        for axis, edges in self._edges.items():
            hyperslabs = cut(
                hyperslabs, axis, edges, -self._origins[self._place[hyperslabs["holder"]], axis]
            )
        place = self._place[hyperslabs["holder"]]
        part = self._bases[place]
        for axis, edges in self._edges.items():
            passed = edges.searchsorted(
                hyperslabs["start"][:, axis] + self._origins[place, axis], "right"
            )
            part += passed * self._strides[place, axis]
        has_source = self._parts[part] >= 0
        numbers = (self._parts[part] + self._first_mapping[place])[has_source]
        moved, mapping = hyperslabs[has_source], self._mappings[numbers].swapaxes(0, 1)
        fills = mapping[virtual.FILLS] + RANK * np.arange(len(moved))[:, None]
        step = mapping[virtual.SOURCE_STEP]
        moved["holder"] = self._holders[numbers]
        inside = (moved["start"] - mapping[virtual.START]).take(fills)
        moved["start"] = mapping[virtual.SOURCE_START] + inside * step
        moved["step"] = moved["step"].take(fills) * step
        moved["count"], moved["fills"] = moved["count"].take(fills), moved["fills"].take(fills)
        if len(moved) == len(hyperslabs):
            return np.asarray(moved)
        hyperslabs[has_source] = moved
        return hyperslabs


def _mosaic_of(array: StoredArray) -> virtual.SourceGrid | None:
    if array.joined_on is None:
        return virtual.source_grid_of(_mappings_of(array))
    return virtual.source_grid_along(_mappings_of(array), array.joined_on - len(array.shape))


def _mappings_of(array: StoredArray) -> Array:
    assert array.mappings is not None
    return array.mappings


def _sources_of(number: int, count: int, sizes: Array) -> Array:
    """`sizes` has the count of each later array together with its sources."""
    found = np.arange(count) + number + 1
    if (sizes[found] > 1).any():
        for at in range(1, count):
            found[at] = found[at - 1] + sizes[found[at - 1]]
    return found


def _before(counts: Array) -> Array:
    return np.asarray(counts.cumsum(0) - counts)
