"""The bytes that random crops read from contiguous boxes that are not mapped.

Only bytes are counted, so the files are sparse: some planes hold values, and the rest are holes.
"""

import functools
import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from benchmarks.once import ours
from benchmarks.once.data import ARRAY, Shape, write_once
from benchmarks.once.epochs import Cost
from benchmarks.once.turns import Bench, median, spread, table
from benchmarks.timing import endless, print_row

_BUFFERS_IN_THE_DATA = 4
_SMALLER_BY = 8  # along each axis
_BATCHES_WITHOUT_BUFFER = 16  # each reads about as much as any other
_BATCHES_BETWEEN_CHECKS = 4


class _Boxes(NamedTuple):
    """Cubic boxes, each in its own file, and the crops that are cut from them."""

    name: str
    num_files: int
    side: int
    channels: Shape  # empty if there is no such axis
    dtype: str
    crop: int
    batch_size: int

    @property
    def shape(self) -> Shape:
        return (self.side, self.side, self.side, *self.channels)

    def count_bytes(self, side: int) -> int:
        return side**3 * math.prod(self.channels) * np.dtype(self.dtype).itemsize

    def paths(self, folder: Path) -> list[Path]:
        return [folder / f"{number}.h5" for number in range(self.num_files)]

    def write(self, folder: Path) -> None:
        """Fill just so many planes that every crop meets one."""
        random = np.random.default_rng(0)
        for path in self.paths(folder):
            with h5py.File(path, "w") as file:
                box = file.create_dataset(ARRAY, self.shape, self.dtype, fill_time="never")
                for plane in range(self.crop - 1, self.side, self.crop):
                    box[plane] = random.integers(1, 2**15, self.shape[1:])

    def map_box(self, path: Path) -> np.ndarray:
        """A box's values, mapped so that reading them adds nothing to the count of bytes."""
        with h5py.File(path) as file:
            offset = file[ARRAY].id.get_offset()
        return np.memmap(path, self.dtype, "r", offset, self.shape)

    def spec(self, folder: Path) -> dict[str, Any]:
        field = {"dataset": ARRAY, "axes": "xyzc" if self.channels else "xyz", "dtype": self.dtype}
        return {"files": self.paths(folder), "fields": {ARRAY: field}, "crop": self.crop}


_ALL_BOXES = (
    _Boxes("box", 1, 1024, (), "float32", crop=64, batch_size=16),
    _Boxes("universes", 4, 512, (4,), "int16", crop=128, batch_size=4),
)


def _bytes_over_needed(boxes: _Boxes, folder: Path, buffer_bytes: int | None) -> float:
    """Count over a second stretch of batches, so that what is read ahead cancels out."""
    stored = [boxes.map_box(path) for path in boxes.paths(folder)]
    options = {"cache": None, "mmap": False, "outputs": [ARRAY, "index", "origin"]}
    if buffer_bytes:
        options["shuffle_buffer"] = buffer_bytes
    with ours.build_loader(boxes.spec(folder), boxes.batch_size, options) as loader:
        num_batches = len(loader) if buffer_bytes else _BATCHES_WITHOUT_BUFFER
        batches = endless(loader)
        for _ in itertools.islice(batches, num_batches):
            pass
        start = Cost.so_far()
        for step, batch in enumerate(itertools.islice(batches, num_batches)):
            if step % _BATCHES_BETWEEN_CHECKS == 0:
                _check(stored, boxes.crop, batch)
        bytes_read = start.since().bytes_read
    return bytes_read / (num_batches * boxes.batch_size * boxes.count_bytes(boxes.crop))


def _check(stored: list[np.ndarray], side: int, batch: Any) -> None:
    crops, indices, origins = (output.numpy() for output in batch)
    for crop, index, origin in zip(crops, indices, origins, strict=True):
        expected = stored[index][tuple(slice(start, start + side) for start in origin)]
        if not np.array_equal(crop, expected):
            raise AssertionError(f"The crop at {origin} of box {index} is wrong.")


def _compare(bench: Bench, boxes: _Boxes) -> None:
    if bench.args.small:
        boxes = boxes._replace(side=boxes.side // _SMALLER_BY, crop=boxes.crop // _SMALLER_BY)
    folder = write_once(bench.folder / boxes.name, boxes.write)
    buffer_bytes = boxes.num_files * boxes.count_bytes(boxes.side) // _BUFFERS_IN_THE_DATA
    count = functools.partial(bench.launcher.call, _bytes_over_needed, boxes, folder)
    factors = bench.take_turns(
        {size: functools.partial(count, size) for size in (buffer_bytes, None)}
    )
    print_row(
        f"{boxes.name}: {boxes.crop}³ of {boxes.num_files} x {boxes.side}³",
        f"{buffer_bytes / 1e6:,.0f}",
        spread(factors[buffer_bytes]),
        median(factors[None], ".2f"),
    )


def compare(bench: Bench) -> None:
    """Crops with a buffer of a quarter of the data, beside none."""
    with table(
        "Crops of contiguous boxes, with `mmap=False` and `cache=None`",
        "Crops",
        "Buffer, MB",
        "Bytes read over delivered (target: at most 2)",
        "Without a buffer",
    ):
        for boxes in _ALL_BOXES:
            if bench.wants(boxes.name):
                _compare(bench, boxes)
