"""Streams every cell of a split's fields in float64, in blocks of a bounded size."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from dali_cosmo import _ranks
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import FieldForm
from dali_cosmo._catalog.geometry import Geometry
from dali_cosmo._errors import DataError
from dali_cosmo._feed.windows import Place, WindowReader
from dali_cosmo._feed.workers import Workers
from dali_cosmo._hdf5.reader import Reader
from dali_cosmo._native.memory import Array
from dali_cosmo._steps import DivideByMean, apply_all

Result = TypeVar("Result")

_BLOCK_VALUES = 2**22


def read_window(reader: Reader, form: FieldForm, geometry: Geometry, place: Place) -> Array:
    """The delivered channels as stored, with the axes (c, x, y, z)."""
    windows = WindowReader(form, geometry, reader, Workers(0), 1)
    window = np.empty(windows.shape, form.window_dtype)
    windows.read(place, window)
    order = [form.window_axes.index(axis) for axis in "c" + geometry.names]
    return window.transpose(order)[list(form.picks)]


@dataclasses.dataclass(frozen=True)
class Block:
    index: int
    field: FieldForm
    geometry: Geometry
    corner: tuple[int, ...]


class Blocks:
    """Blocks that cover the region of each sample once."""

    def __init__(self, catalog: Catalog, field: FieldForm) -> None:
        self._field, self._samples = field, len(catalog)
        sizes, axes = _block_sizes(catalog, field), catalog.geometry.axes
        self._pieces = []
        starts = (range(0, len(axis.cells), sizes[axis.name]) for axis in axes)
        for corner in itertools.product(*starts):
            fitted = tuple(
                axis._replace(crop=min(sizes[axis.name], len(axis.cells) - at))
                for axis, at in zip(axes, corner, strict=True)
            )
            self._pieces.append((dataclasses.replace(catalog.geometry, axes=fitted), corner))

    def __len__(self) -> int:
        return self._samples * len(self._pieces)

    def spread(self, count: int) -> Iterator[Block]:
        """So many of them, evenly spaced."""
        for number in range(count):
            sample, piece = divmod(number * len(self) // count, len(self._pieces))
            yield Block(sample, self._field, *self._pieces[piece])


def _block_sizes(catalog: Catalog, field: FieldForm) -> dict[str, int]:
    axes = catalog.geometry.axes
    if any(isinstance(step, DivideByMean) for step in field.steps):
        return {axis.name: axis.crop for axis in axes}  # the mean is that of a crop
    sizes = {axis.name: len(axis.cells) for axis in axes}
    storage = catalog.groups[0].fields[field.name][0]
    for name in field.window_space:
        chunk = storage.chunks[field.stored_axes.index(name)] if storage.chunks else 1
        layer = field.window_channels * math.prod(sizes.values()) // sizes[name]
        sizes[name] = min(sizes[name], max(1, _BLOCK_VALUES // (layer * chunk)) * chunk)
    return sizes


def measure(
    catalog: Catalog, blocks: Iterator[Block], summarise: Callable[[Array], Result]
) -> Iterator[tuple[Block, Result | DataError]]:
    """`summarise` takes a block's normalised values, with a row per channel."""
    reader, threads = Reader(), _ranks.default_threads(_ranks.Rank(0, 1, _ranks.ALONE))

    def work(block: Block) -> tuple[Block, Result | DataError]:
        place = Place(*catalog.find(block.index), block.corner)
        try:
            window = read_window(reader, block.field, block.geometry, place)
        except DataError as error:
            return block, error
        as_one_sample = np.ascontiguousarray(window).reshape(len(window), -1).T[None]
        return block, summarise(apply_all(block.field.steps, as_one_sample)[0].T)

    with ThreadPoolExecutor(threads) as pool:
        running: collections.deque[Future[tuple[Block, Result | DataError]]] = collections.deque()
        for block in blocks:
            running.append(pool.submit(work, block))
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
