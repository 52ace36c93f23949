"""Start-up with very many ranks, coordinates and chunks."""

import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.timing import parse_data_folder, time_call
from dali_cosmo import Samples


def spec_of_many_files(folder: Path) -> dict[str, Any]:
    """Write 20,000 files of one sample, unless they are there."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(20_000):
        path = folder / f"{number}.h5"
        if not path.exists():
            with h5py.File(path, "w") as file:
                file["x"] = np.ones((4, 4), np.float32)
                file["y"] = np.ones(4, np.float32)
    return {
        "files": folder / "*.h5",
        "fields": {"x": {"dataset": "x", "axes": "xy"}},
        "labels": {"y": {"dataset": "y"}},
    }


def time_many_coordinates(folder: Path) -> None:
    """Time starts on packed frames with netCDF's named dimensions, all of which are compared."""
    folder.mkdir(exist_ok=True)
    for number in range(2000):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            frames = file.create_dataset("x", data=np.ones((4, 8, 8), np.int16), compression="gzip")
            frames.attrs.update(scale_factor=0.1, add_offset=280.0, units="K")
            for axis, name in zip(frames.dims, ("time", "lat", "lon"), strict=True):
                file[name] = np.arange(len(frames) if name == "time" else 8, dtype=np.float64)
                file[name].make_scale(name)
                axis.attach_scale(file[name])
    field = {"dataset": "x", "axes": "tyx", "frames": [0, 2], "unpack": True}
    spec = {"files": folder / "*.h5", "fields": {"x": field}}
    first = time_call(lambda: Samples(spec))
    second = time_call(lambda: Samples(spec))
    print(f"2,000 files with coordinates: {first:.1f} s; on a second start, {second:.2f} s")


def count_opens_at_start(spec: dict[str, Any], barrier: Any) -> int:
    """Count the files opened at start-up: HDF5 files, and files in the cache folder."""
    from dali_cosmo._formats.hdf5 import format as hdf5

    cache = os.environ["XDG_CACHE_HOME"]
    opened = []
    open_file = hdf5.open_file

    def note_hdf5_open(path: str, *arguments: Any) -> Any:
        opened.append(path)
        return open_file(path, *arguments)

    def note_cache_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).startswith(cache):
            opened.append(arguments[0])

    hdf5.open_file = note_hdf5_open
    sys.addaudithook(note_cache_open)
    barrier.wait()
    Samples(spec)
    return len(opened)


def count_opens_of_many_ranks(folder: Path) -> None:
    """Compare the files that one process opens at a first start with those that eight open."""
    spec = spec_of_many_files(folder)
    spec["files"] = [folder / f"{number}.h5" for number in range(2000)]
    context = multiprocessing.get_context("spawn")
    opens = {}
    for ranks in (1, 8):
        shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "dali_cosmo"), ignore_errors=True)
        with context.Manager() as manager, ProcessPoolExecutor(ranks, context) as pool:
            barrier = manager.Barrier(ranks)
            opens[ranks] = sum(pool.map(count_opens_at_start, [spec] * ranks, [barrier] * ranks))
    print(f"2,000 files: one process makes {opens[1]:,} opens, and 8 at once make {opens[8]:,}")


def spec_of_many_groups(path: Path) -> dict[str, Any]:
    """Write a file with 50,000 HDF5 groups of one sample, unless it is there."""
    if not path.exists():
        with h5py.File(path, "w") as file:
            for number in range(50_000):
                group = file.create_group(f"run{number}")
                group["x"] = np.ones((4, 4), np.float32)
                group["y"] = np.ones(4, np.float32)
                group.attrs["mass"] = 1.0
    return {
        "files": path,
        "match": r"run(?P<id>\d+)",
        "fields": {"x": {"dataset": "run{id}/x", "axes": "xy"}},
        "labels": {"y": {"dataset": "run{id}/y"}, "mass": {"attribute": "run{id}/mass"}},
    }


def time_many_chunks(path: Path) -> None:
    """Time start-up on a real lightcone file's grid of 25,600 x 512 chunks, of one value each."""
    if not path.exists():
        early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with h5py.File(path, "w") as file:
            file.create_dataset("x", (25_600, 8, 8, 8), np.uint8, chunks=(1, 1, 1, 1), dcpl=early)
    spec = {"files": path, "fields": {"x": {"dataset": "x", "axes": "nxyz"}}}
    first = time_call(lambda: Samples(spec)[25_599])
    second = time_call(lambda: Samples(spec)[25_599])
    print(f"13 million chunks: first sample after {first:.1f} s; on a second start, {second:.1f} s")


def main() -> None:
    folder = parse_data_folder(__doc__)
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["XDG_CACHE_HOME"] = empty_cache
        count_opens_of_many_ranks(folder / "many")
        time_many_coordinates(folder / "coordinates")
        time_many_chunks(folder / "chunks.h5")


if __name__ == "__main__":
    main()
