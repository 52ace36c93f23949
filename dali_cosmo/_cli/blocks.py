"""Streams every cell of a split's fields in float64, in blocks of a bounded size."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.catalog import Catalog, Location
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.geometry import Axis
from dali_cosmo._errors import DataError
from dali_cosmo._loader import node, ranks
from dali_cosmo._plan.plan import Draws
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.reader import Reader
from dali_cosmo._spec.steps import apply_all

Result = TypeVar("Result")

_BLOCK_VALUES = 2**22


def read_stored(field: Field, cutouts: CutoutReader, draws: Draws) -> Array:
    """The delivered channels as stored, with the axes (c, t, x, y, z)."""
    return in_usual_order(cutouts.one(draws), field.cutout.order, field)[list(field.picks)]


def in_usual_order(values: Array, axes: str, field: Field) -> Array:
    """Transpose to the axes (c, t, x, y, z), adding a channel or time axis if it is missing."""
    missing = "".join(axis for axis in "ct" if axis not in axes)
    order = [(missing + axes).index(axis) for axis in "ct" + field.geometry.names]
    return values.reshape((1,) * len(missing) + values.shape).transpose(order)


class Block(NamedTuple):
    trajectory: int
    frames: range  # of the region
    corner: tuple[int, ...]
    sizes: tuple[int, ...]


class Blocks:
    """Blocks that cover the region once, however many windows a frame is in.

    A field that is divided by its mean has other values in each window, so its blocks are
    whole windows.
    """

    def __init__(self, catalog: Catalog, field: Field) -> None:
        self.field, self._catalog, self._reader = field, catalog, Reader(catalog.arrays, _threads())
        self._goes_by_windows = bool(field.geometry.time) and field.divides_by_mean
        if not self._goes_by_windows:
            timeline = dataclasses.replace(catalog.timeline, span=1, gaps={})
            self._catalog = dataclasses.replace(catalog, timeline=timeline)
        self._whole = catalog
        sizes = _block_sizes(catalog, field)
        self._frames_at_once = sizes.pop("t")
        extents = {axis.name: len(axis.cells) for axis in field.geometry.space}
        spans = (
            [(at, min(sizes[name], extent - at)) for at in range(0, extent, sizes[name])]
            for name, extent in extents.items()
        )
        self._pieces = [tuple(zip(*each, strict=True)) for each in itertools.product(*spans)]
        lengths = self._catalog.timeline.windows[catalog.group]
        self._lengths = lengths if field.geometry.time else np.ones_like(lengths)
        self._firsts = np.append(0, np.cumsum(-(-self._lengths // self._frames_at_once)))
        self._cutouts = functools.cache(self._new_cutouts)

    def __len__(self) -> int:
        return int(self._firsts[-1]) * len(self._pieces)

    def spread(self, count: int) -> Iterator[Block]:
        """`count` blocks, evenly spaced among all."""
        for number in range(count):
            place, piece = divmod(number * len(self) // count, len(self._pieces))
            trajectory = int(self._firsts.searchsorted(place, "right")) - 1
            first = (place - self._firsts[trajectory]) * self._frames_at_once
            frames = range(self._lengths[trajectory])[first : first + self._frames_at_once]
            yield Block(trajectory, frames, *self._pieces[piece])

    def samples_with(self, block: Block) -> list[int]:
        """The samples that hold some of the block."""
        samples = integers(self._whole.samples_of(block.trajectory))
        if self._goes_by_windows:
            samples = samples[block.frames]
        elif time := self.field.geometry.time:
            firsts = np.subtract.outer(block.frames, time.taken)
            samples = samples[np.isin(self._whole.windows_of(samples)[1], firsts)]
        return list(samples.tolist())

    def locate(self, block: Block) -> Location:
        return self._catalog.locate(self._index(block))

    def read(self, block: Block) -> Array:
        """The block's normalised values, with a row per channel."""
        cutouts = self._cutouts(len(block.frames), block.sizes)
        stored = read_stored(self.field, cutouts, Draws.one(self._index(block), block.corner))
        as_one_sample = np.ascontiguousarray(stored).reshape(len(stored), -1).T[None]
        return np.asarray(apply_all(self.field.steps, as_one_sample)[0].T)

    def glimpses(self, count: int, sizes: Sequence[int]) -> Iterator[Array]:
        """Up to `count` boxes of at most these sizes, as stored, with the axes (c, x, y, z)."""
        extents = np.array([len(axis.cells) for axis in self.field.geometry.space])
        fitted = np.minimum(sizes, extents)
        places: dict[tuple[int, tuple[int, ...]], None] = {}
        for block in self.spread(min(count, len(self))):
            middle = block.frames[len(block.frames) // 2]  # the first frame is often blank
            corner = np.minimum(block.corner, extents - fitted).tolist()
            places[self._catalog.samples_of(block.trajectory)[middle], tuple(corner)] = None
        cutouts = self._cutouts(1, tuple(fitted.tolist()))
        for index, corner in places:
            with contextlib.suppress(DataError):  # `check` lists unreadable samples elsewhere
                yield read_stored(self.field, cutouts, Draws.one(index, corner))[:, 0]

    def _index(self, block: Block) -> int:
        return self._catalog.samples_of(block.trajectory)[block.frames.start]

    def _new_cutouts(self, frames: int, sizes: tuple[int, ...]) -> CutoutReader:
        counts = {"t": frames} | dict(zip(self.field.geometry.names, sizes, strict=True))
        axes = self.field.geometry.space if self._goes_by_windows else self.field.geometry.axes
        field = self.field.with_axes(Axis(a.name, a.cells, range(counts[a.name])) for a in axes)
        return CutoutReader(field.cutout, self._catalog, self._reader, self._reader.pace.workers)


def _block_sizes(catalog: Catalog, field: Field) -> dict[str, int]:
    axes = field.geometry.space
    if field.divides_by_mean:
        # The mean is that of a crop.
        return {"t": 1} | {axis.name: axis.crop - 2 * axis.pad for axis in axes}
    sizes = {"t": 1} | {axis.name: len(axis.cells) for axis in field.geometry.axes}
    stored = catalog.arrays[field.cutout.stored.arrays[0, 0]].chunks
    chunks = dict(zip(field.cutout.stored.forms[0].axes, stored, strict=False))
    for name in field.cutout.order.replace("c", ""):
        chunk = chunks.get(name, 1)
        layer = len(field.cutout.channels) * math.prod(sizes.values()) // sizes[name]
        sizes[name] = min(sizes[name], max(1, _BLOCK_VALUES // (layer * chunk)) * chunk)
    return sizes


def _threads() -> int:
    return node.default_threads(node.place_of(ranks.Rank(0, 1, ranks.ALONE), gpus=0))


def measure(
    blocks: Blocks, chosen: Iterable[Block], summarise: Callable[[Array], Result]
) -> Iterator[tuple[Block, Result | DataError]]:
    """`summarise` takes a block's normalised values, with a row per channel."""
    threads = _threads()

    def work(block: Block) -> tuple[Block, Result | DataError]:
        try:
            return block, summarise(blocks.read(block))
        except DataError as error:
            return block, error

    with ThreadPoolExecutor(threads) as pool:
        running: collections.deque[Future[tuple[Block, Result | DataError]]] = collections.deque()
        for block in chosen:
            running.append(pool.submit(work, block))
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
