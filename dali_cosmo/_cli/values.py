"""Streams every cell of a split's fields in float64, in blocks of a bounded size."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._errors import DataError
from dali_cosmo._loader import node, ranks
from dali_cosmo._plan.plan import Draws
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.windows import Windows
from dali_cosmo._spec.steps import apply_all

Result = TypeVar("Result")

_BLOCK_VALUES = 2**22


def read_window(windows: Windows, draws: Draws) -> Array:
    """The delivered channels as stored, with the axes (c, x, y, z)."""
    field = windows.field
    order = [field.window_axes.index(axis) for axis in "c" + field.geometry.names]
    return windows.one(draws).transpose(order)[list(field.picks)]


@dataclasses.dataclass(frozen=True)
class Block:
    index: int
    windows: Windows
    corner: tuple[int, ...]


class Blocks:
    """Blocks that cover the region of each sample once."""

    def __init__(self, catalog: Catalog, field: Field) -> None:
        self._samples, reader = len(catalog), Reader(catalog.arrays, _threads())
        sizes, axes = _block_sizes(catalog, field), catalog.geometry.axes

        @functools.cache
        def windows(*crops: int) -> Windows:
            cropped = field.cropped(dict(zip(catalog.geometry.names, crops, strict=True)))
            return Windows(cropped, catalog, reader, reader.workers)

        self._pieces = []
        starts = (range(0, len(axis.cells), sizes[axis.name]) for axis in axes)
        for corner in itertools.product(*starts):
            left = zip(axes, corner, strict=True)
            crops = (min(sizes[axis.name], len(axis.cells) - at) for axis, at in left)
            self._pieces.append((windows(*crops), corner))

    def __len__(self) -> int:
        return self._samples * len(self._pieces)

    def spread(self, count: int) -> Iterator[Block]:
        """So many of them, evenly spaced."""
        for number in range(count):
            sample, piece = divmod(number * len(self) // count, len(self._pieces))
            yield Block(sample, *self._pieces[piece])


def _block_sizes(catalog: Catalog, field: Field) -> dict[str, int]:
    axes = catalog.geometry.axes
    if field.divides_by_mean:
        return {axis.name: axis.crop for axis in axes}  # the mean is that of a crop
    sizes = {axis.name: len(axis.cells) for axis in axes}
    array = catalog.arrays[field.arrays[0, 0]]
    for name in field.window_space:
        chunk = array.chunks[field.stored_axes.index(name)] if array.chunks else 1
        layer = field.window_channels * math.prod(sizes.values()) // sizes[name]
        sizes[name] = min(sizes[name], max(1, _BLOCK_VALUES // (layer * chunk)) * chunk)
    return sizes


def _threads() -> int:
    return node.default_threads(node.place_of(ranks.Rank(0, 1, ranks.ALONE), gpus=0))


def measure(
    blocks: Iterator[Block], summarise: Callable[[Array], Result]
) -> Iterator[tuple[Block, Result | DataError]]:
    """`summarise` takes a block's normalised values, with a row per channel."""
    threads = _threads()

    def work(block: Block) -> tuple[Block, Result | DataError]:
        try:
            window = read_window(block.windows, Draws.one(block.index, block.corner))
        except DataError as error:
            return block, error
        as_one_sample = np.ascontiguousarray(window).reshape(len(window), -1).T[None]
        return block, summarise(apply_all(block.windows.field.steps, as_one_sample)[0].T)

    with ThreadPoolExecutor(threads) as pool:
        running: collections.deque[Future[tuple[Block, Result | DataError]]] = collections.deque()
        for block in blocks:
            running.append(pool.submit(work, block))
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
