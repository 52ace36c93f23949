"""The reader beside h5py: strided crops, and gzip on one and two threads."""

import itertools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.cases import prepared
from benchmarks.timing import median_seconds, parse_data_folder
from dali_cosmo._arrays import aligned_bytes
from dali_cosmo._formats.hdf5.describe import describe_by_name
from dali_cosmo._formats.hdf5.files import with_file
from dali_cosmo._read.reader import Reader

Hyperslab = tuple[range, ...]
Read = Callable[[Hyperslab, np.ndarray], object]  # reads a hyperslab into an array

_LARGER_THAN_CACHES = np.ones(2**28, np.float32)
_COPY_NUMBERS = itertools.count()
_CROP_SIDE = 64


def by_h5py(path: Path, name: str) -> Read:
    dataset = h5py.File(path)[name]

    def read(hyperslab: Hyperslab, out: np.ndarray) -> None:
        dataset.read_direct(out, tuple(slice(cells.start, cells.stop) for cells in hyperslab))

    return read


def by_reader(path: Path, name: str, **options: Any) -> Read:
    array = with_file(str(path), lambda file: describe_by_name(file, name))
    reader = Reader([array], threads=2, **options)
    return lambda hyperslab, out: reader.read_cells(0, hyperslab, out)


def plain_copy(_: Hyperslab, out: np.ndarray) -> None:
    """Copy as many contiguous bytes from memory that is in no CPU cache: no reader is faster."""
    start = next(_COPY_NUMBERS) * out.size % (_LARGER_THAN_CACHES.size - out.size)
    np.copyto(out.reshape(-1), _LARGER_THAN_CACHES[start : start + out.size])


def compare(
    title: str, reads: dict[str, tuple[Read, int]], hyperslabs: list[Hyperslab], dtype: Any
) -> None:
    """Check that some readers agree, time them, and print a row for each.

    `reads` maps a name to a read function and its thread count. The first is the baseline.
    """
    shape = [len(cells) for cells in hyperslabs[0]]
    size = math.prod(shape) * np.dtype(dtype).itemsize
    outs = [aligned_bytes(size).view(dtype).reshape(shape) for _ in range(2)]
    expected, actual = outs
    baseline_read, *other_reads = [read for read, _ in reads.values()]
    baseline_read(hyperslabs[-1], expected)
    for read in other_reads:
        read(hyperslabs[-1], actual)
        if read is not plain_copy and not np.array_equal(actual, expected):
            raise AssertionError(f"{title}: the readers differ")

    def make_work(read: Read, threads: int) -> Callable[[], object]:
        def read_share(thread: int) -> None:
            for hyperslab in hyperslabs[thread::threads]:
                read(hyperslab, outs[thread])

        return lambda: list(pool.map(read_share, range(threads)))

    with ThreadPoolExecutor(2) as pool:
        works = {name: make_work(read, threads) for name, (read, threads) in reads.items()}
        times = median_seconds(works)
    baseline_seconds = next(iter(times.values()))
    for name, seconds in times.items():
        ms_each = 1000 * seconds / len(hyperslabs)
        print(f"| {title} | {name} | {ms_each:.2f} | {baseline_seconds / seconds:.2f} |")


def draw_crops(path: Path) -> list[Hyperslab]:
    """200 random crops of all five channels of Nyx's Hydro."""
    shape = h5py.File(path)["Hydro"].shape[1:]
    origins = np.random.default_rng(0).integers(0, np.subtract(shape, _CROP_SIDE - 1), (200, 3))
    crops = []
    for origin in origins.tolist():
        crops.append((range(5), *(range(start, start + _CROP_SIDE) for start in origin)))
    return crops


def main() -> None:
    folder = parse_data_folder(__doc__)
    nyx = prepared("nyx", folder, is_small=False).path()
    plain = prepared("cosmoflow", folder, is_small=False).path(0)
    packed = folder / "gzip.h5"
    if not packed.exists():
        with h5py.File(plain) as source, h5py.File(packed, "w") as file:
            storage = {"chunks": (1, 32, 32, 32, 12), "compression": "gzip", "shuffle": True}
            file.create_dataset("3Dmap", data=source["3Dmap"][:6], **storage)
    wide = folder / "slab.h5"  # the first 96 planes of a box of Nyx's real size
    if not wide.exists():
        with h5py.File(wide, "w") as file:
            file["Hydro"] = np.random.default_rng(0).random((5, 96, 1024, 1024), np.float32)
    os.sync()

    print("| Work | Reader | ms each | Speed ratio |\n|---|---|--:|--:|")
    for side, path in ((384, nyx), (1024, wide)):
        reads = {
            "h5py": (by_h5py(path, "Hydro"), 1),
            "1 thread": (by_reader(path, "Hydro"), 1),
            "2 threads": (by_reader(path, "Hydro"), 2),
            "1 thread, `mmap=False`": (by_reader(path, "Hydro", mmap=False), 1),
            "limit: plain copy, 1 thread": (plain_copy, 1),
        }
        compare(f"5 x 64³ crop, box side {side}", reads, draw_crops(path), np.float32)

    samples = [
        (range(row, row + 1), range(128), range(128), range(128), range(12)) for row in range(6)
    ]
    reads = {
        "h5py": (by_h5py(packed, "3Dmap"), 1),
        "h5py, 2 threads": (by_h5py(packed, "3Dmap"), 2),
        "1 thread": (by_reader(packed, "3Dmap"), 1),
        "2 threads": (by_reader(packed, "3Dmap"), 2),
    }
    compare("48 MiB, shuffle + gzip", reads, samples, np.uint16)


if __name__ == "__main__":
    main()
