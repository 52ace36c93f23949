"""Start-up with very many files, and with very many chunks."""

import os
import tempfile
from pathlib import Path

import h5py
import numpy as np

from benchmarks.timing import data_folder, seconds
from dali_cosmo import Samples


def many_files(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number}.h5" for number in range(20_000)]
    for path in (path for path in paths if not path.exists()):
        with h5py.File(path, "w") as file:
            file["x"], file["y"] = np.ones((4, 4), np.float32), np.ones(4, np.float32)
    print("| Files | h5py opens each, s | First start, s | Second start, s |\n|--:|--:|--:|--:|")
    for some in (paths[1:2001], paths):
        spec = {
            "files": some,
            "fields": {"x": {"dataset": "x", "axes": "xy"}},
            "labels": {"y": {"dataset": "y"}},
        }
        plain = seconds(lambda some=some: [h5py.File(path)["y"][()] for path in some])
        first, second = (seconds(lambda spec=spec: Samples(spec)) for _ in range(2))
        print(f"| {len(some):,} | {plain:.1f} | {first:.1f} | {second:.1f} |")


def many_chunks(path: Path) -> None:
    """The real lightcone file's grid of 25,600 x 512 chunks, with one value in each."""
    if not path.exists():
        early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with h5py.File(path, "w") as file:
            file.create_dataset("x", (25_600, 8, 8, 8), np.uint8, chunks=(1, 1, 1, 1), dcpl=early)
    spec = {"files": path, "fields": {"x": {"dataset": "x", "axes": "nxyz"}}}
    first, second = (seconds(lambda: Samples(spec)[25_599]) for _ in range(2))
    print(f"13 million chunks: first sample after {first:.1f} s; on a second start, {second:.1f} s")


def main() -> None:
    folder = data_folder(__doc__)
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["XDG_CACHE_HOME"] = empty_cache
        many_files(folder / "many")
        many_chunks(folder / "chunks.h5")


if __name__ == "__main__":
    main()
