"""Streams every cell of a split's fields in float64, in blocks of a bounded size."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from dali_cosmo._arrays import Array, integers
from dali_cosmo._catalog.catalog import Catalog, Location
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._errors import DataError
from dali_cosmo._loader.distributed import node, ranks
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.planning.regions import Cells, RegionSplitter
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Draws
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
    """Blocks that cover the region once."""

    def __init__(self, catalog: Catalog, field: Field) -> None:
        self.field, self._whole = field, catalog
        self._cutter = cutter = RegionSplitter(
            catalog, field, Reader(catalog.arrays, _threads()), _BLOCK_VALUES
        )
        self._catalog = cutter.catalog
        self._lengths = cutter.catalog.timeline.windows[catalog.group]
        at_once, blocks = integers([(c.frames, len(c.blocks)) for c in cutter.cuttings])[
            cutter.grid_of
        ].T
        self._firsts = np.append(0, np.cumsum(-(-self._lengths // at_once) * blocks))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def spread(self, count: int) -> Iterator[Block]:
        """`count` blocks, evenly spaced among all."""
        for place in (number * len(self) // count for number in range(count)):
            trajectory = int(self._firsts.searchsorted(place, "right")) - 1
            at_once, blocks = self._cutter.cuttings[self._cutter.grid_of[trajectory]]
            turn, block = divmod(place - self._firsts[trajectory], len(blocks))
            frames = range(self._lengths[trajectory])[turn * at_once :][:at_once]
            yield Block(trajectory, frames, *blocks[block])

    def samples_with(self, block: Block) -> list[int]:
        """The samples that hold some of the block."""
        samples = integers(self._whole.samples_of(block.trajectory))
        if self._cutter.goes_by_windows:
            samples = samples[block.frames]
        elif time := self.field.geometry.time:
            frames = self._whole.windows_of(samples).frames(integers(time.taken))
            samples = samples[np.isin(frames, block.frames).any(1)]
        return list(samples.tolist())

    def locate(self, block: Block) -> Location:
        return self._catalog.locate(self._index(block))

    def read(self, block: Block) -> Array:
        """The block's normalised values, with a row per channel."""
        cutouts = self._cutter.cutouts(len(block.frames), block.sizes)
        stored = read_stored(self.field, cutouts, Draws.one(self._index(block), block.corner))
        as_one_sample = np.ascontiguousarray(stored).reshape(len(stored), -1).T[None]
        return np.asarray(apply_all(self.field.steps, as_one_sample)[0].T)

    def glimpses(self, count: int, sizes: Sequence[int]) -> Iterator[Array]:
        """Up to `count` boxes of at most these sizes, as stored, with the axes (c, x, y, z)."""
        places: dict[tuple[int, Cells, Cells], None] = {}
        for block in self.spread(min(count, len(self))):
            extents = self._cutter.grids[self._cutter.grid_of[block.trajectory]]
            fitted = np.minimum(sizes, extents)
            middle = block.frames[len(block.frames) // 2]  # the first frame is often blank
            corner = np.minimum(block.corner, extents - fitted).tolist()
            index = self._catalog.samples_of(block.trajectory)[middle]
            places[index, tuple(corner), tuple(fitted.tolist())] = None
        for index, corner, own in places:
            with contextlib.suppress(DataError):  # `check` lists unreadable samples elsewhere
                cutouts = self._cutter.cutouts(1, own)
                yield read_stored(self.field, cutouts, Draws.one(index, corner))[:, 0]

    def _index(self, block: Block) -> int:
        return self._catalog.samples_of(block.trajectory)[block.frames.start]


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
