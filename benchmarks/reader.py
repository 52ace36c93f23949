"""The reader beside h5py: strided crops, gzip on one and two threads, and the RAM cache."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import h5py
import numpy as np

from benchmarks.cases import prepared
from benchmarks.timing import data_folder, medians
from dali_cosmo._hdf5.files import with_file
from dali_cosmo._hdf5.reader import Reader
from dali_cosmo._hdf5.storage import Window, describe, slices

Read = Callable[[Window, np.ndarray], object]


def by_h5py(path: Any, name: str) -> Read:
    dataset = h5py.File(path)[name]
    return lambda window, out: dataset.read_direct(out, slices(window))


def by_reader(path: Any, name: str, **options: Any) -> Read:
    storage = with_file(str(path), lambda file: describe(file, name))
    reader = Reader([storage], **options)
    return lambda window, out: reader.read(storage, window, out)


def compare(
    title: str, reads: dict[str, tuple[Read, int]], windows: list[Window], dtype: Any
) -> None:
    """`reads` gives each one's thread count too. The first is the baseline."""
    outs = [np.ones([len(cells) for cells in windows[0]], dtype) for _ in range(2)]
    for number, (read, _) in enumerate(reads.values()):
        read(windows[-1], outs[number > 0])
        if number and not np.array_equal(*outs):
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

    print("| Work | Reader | ms each | Speed ratio |\n|---|---|--:|--:|")
    origins = (nyx.draw(position).origin for position in range(200))
    crops = [(range(5), *(range(at, at + 64) for at in origin)) for origin in origins]
    reads = {
        "h5py": (by_h5py(nyx.path(), "Hydro"), 1),
        "mapped": (by_reader(nyx.path(), "Hydro"), 1),
        "`mmap=False`": (by_reader(nyx.path(), "Hydro", mmap=False), 1),
    }
    compare("64³ crop of 5 channels", reads, crops, np.float32)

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
