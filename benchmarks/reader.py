"""The reader beside h5py: strided crops, gzip on one and two threads, and the RAM cache."""

import itertools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import h5py
import numpy as np

from benchmarks.cases import prepared
from benchmarks.timing import data_folder, medians
from dali_cosmo._arrays import aligned_bytes
from dali_cosmo._formats.hdf5.describe import describe
from dali_cosmo._formats.hdf5.files import with_file
from dali_cosmo._read.reader import Reader

Window = tuple[range, ...]
Read = Callable[[Window, np.ndarray], object]

_PLENTY, _STARTS = np.ones(2**28, np.float32), itertools.count()


def by_h5py(path: Any, name: str) -> Read:
    dataset = h5py.File(path)[name]
    return lambda window, out: dataset.read_direct(
        out, tuple(slice(c.start, c.stop) for c in window)
    )


def by_reader(path: Any, name: str, **options: Any) -> Read:
    storage = with_file(str(path), lambda file: describe(file, name))
    reader = Reader([storage], threads=2, **options)
    return lambda window, out: reader.read_cells(0, window, out)


def plain_copy(_: Window, out: np.ndarray) -> None:
    """Copy as many contiguous bytes from memory that is in no CPU cache: no reader is faster."""
    start = next(_STARTS) * out.size % (_PLENTY.size - out.size)
    np.copyto(out.reshape(-1), _PLENTY[start : start + out.size])


def compare(
    title: str, reads: dict[str, tuple[Read, int]], windows: list[Window], dtype: Any
) -> None:
    """`reads` maps a name to a read function and its thread count. The first is the baseline."""
    shape = [len(cells) for cells in windows[0]]
    size = math.prod(shape) * np.dtype(dtype).itemsize
    outs = [aligned_bytes(size).view(dtype).reshape(shape) for _ in range(2)]
    for number, (read, _) in enumerate(reads.values()):
        read(windows[-1], outs[number > 0])
        if number and read is not plain_copy and not np.array_equal(*outs):
            raise AssertionError(f"{title}: the readers differ")

    def work(read: Read, threads: int) -> Callable[[], object]:
        def share(thread: int) -> None:
            for window in windows[thread::threads]:
                read(window, outs[thread])

        return lambda: list(pool.map(share, range(threads)))

    with ThreadPoolExecutor(2) as pool:
        times = medians({name: work(*read) for name, read in reads.items()})
    for name, taken in times.items():
        ratio = next(iter(times.values())) / taken
        print(f"| {title} | {name} | {1000 * taken / len(windows):.2f} | {ratio:.2f} |")


def main() -> None:
    folder = data_folder(__doc__)
    nyx, plain = prepared("nyx", folder, False), prepared("cosmoflow", folder, False).path(0)
    packed = folder / "gzip.h5"
    if not packed.exists():
        with h5py.File(plain) as source, h5py.File(packed, "w") as file:
            storage = {"chunks": (1, 32, 32, 32, 12), "compression": "gzip", "shuffle": True}
            file.create_dataset("3Dmap", data=source["3Dmap"][:6], **storage)
    slab = folder / "slab.h5"  # the first 96 planes of a box of Nyx's real size
    if not slab.exists():
        with h5py.File(slab, "w") as file:
            file["Hydro"] = np.random.default_rng(0).random((5, 96, 1024, 1024), np.float32)
    os.sync()

    print("| Work | Reader | ms each | Speed ratio |\n|---|---|--:|--:|")
    for side, path in ((384, nyx.path()), (1024, slab)):
        shape = h5py.File(path)["Hydro"].shape[1:]
        origins = np.random.default_rng(0).integers(0, np.subtract(shape, 63), (200, 3)).tolist()
        crops = [(range(5), *(range(at, at + 64) for at in origin)) for origin in origins]
        reads = {
            "h5py": (by_h5py(path, "Hydro"), 1),
            "1 thread": (by_reader(path, "Hydro"), 1),
            "2 threads": (by_reader(path, "Hydro"), 2),
            "1 thread, `mmap=False`": (by_reader(path, "Hydro", mmap=False), 1),
            "limit: plain copy, 1 thread": (plain_copy, 1),
        }
        compare(f"5 x 64³ crop, box side {side}", reads, crops, np.float32)

    samples = [(range(row, row + 1), *map(range, (128, 128, 128, 12))) for row in range(6)]
    reads = {
        "h5py": (by_h5py(packed, "3Dmap"), 1),
        "h5py, 2 threads": (by_h5py(packed, "3Dmap"), 2),
        "1 thread": (by_reader(packed, "3Dmap"), 1),
        "2 threads": (by_reader(packed, "3Dmap"), 2),
    }
    compare("48 MiB, shuffle + gzip", reads, samples, np.uint16)

    reads = {
        "uncompressed file": (by_reader(plain, "3Dmap"), 2),
        "gzip, from the RAM cache": (by_reader(packed, "3Dmap", cache="ram"), 2),
    }
    compare("48 MiB, later epochs", reads, samples * 4, np.uint16)


if __name__ == "__main__":
    main()
