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

from benchmarks.timing import data_folder, seconds
from dali_cosmo import Samples


def spec_of_many_files(folder: Path) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    for path in (folder / f"{number}.h5" for number in range(20_000)):
        if not path.exists():
            with h5py.File(path, "w") as file:
                file["x"], file["y"] = np.ones((4, 4), np.float32), np.ones(4, np.float32)
    return {
        "files": folder / "*.h5",
        "fields": {"x": {"dataset": "x", "axes": "xy"}},
        "labels": {"y": {"dataset": "y"}},
    }


def many_with_coordinates(folder: Path) -> None:
    """Packed frames on named dimensions, as netCDF has them: all of which a start compares."""
    folder.mkdir(exist_ok=True)
    for path in (folder / f"{number}.h5" for number in range(2000)):
        with h5py.File(path, "w") as file:
            frames = file.create_dataset("x", data=np.ones((4, 8, 8), np.int16), compression="gzip")
            frames.attrs.update(scale_factor=0.1, add_offset=280.0, units="K")
            for axis, name in zip(frames.dims, ("time", "lat", "lon"), strict=True):
                file[name] = np.arange(len(frames) if name == "time" else 8, dtype=np.float64)
                file[name].make_scale(name)
                axis.attach_scale(file[name])
    field = {"dataset": "x", "axes": "tyx", "frames": [0, 2], "unpack": True}
    spec = {"files": folder / "*.h5", "fields": {"x": field}}
    first, second = (seconds(lambda: Samples(spec)) for _ in range(2))
    print(f"2,000 files with coordinates: {first:.1f} s; on a second start, {second:.2f} s")


def opens_at_start(spec: dict[str, Any], barrier: Any) -> int:
    """Count the files opened at start-up: HDF5 files, and files in the cache folder."""
    from dali_cosmo._formats.hdf5 import format as hdf5

    opens, cache = [], os.environ["XDG_CACHE_HOME"]
    open_file = hdf5.open_file
    hdf5.open_file = lambda path, far: opens.append(path) or open_file(path, far)
    sys.addaudithook(
        lambda event, about: event == "open" and str(about[0]).startswith(cache) and opens.append(1)
    )
    barrier.wait()
    Samples(spec)
    return len(opens)


def many_ranks(folder: Path) -> None:
    spec = {**spec_of_many_files(folder), "files": [folder / f"{n}.h5" for n in range(2000)]}
    context, opens = multiprocessing.get_context("spawn"), {}
    for ranks in (1, 8):
        shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "dali_cosmo"), ignore_errors=True)
        with context.Manager() as manager, ProcessPoolExecutor(ranks, context) as pool:
            barrier = manager.Barrier(ranks)
            opens[ranks] = sum(pool.map(opens_at_start, [spec] * ranks, [barrier] * ranks))
    print(f"2,000 files: one process makes {opens[1]:,} opens, and 8 at once make {opens[8]:,}")


def spec_of_many_groups(path: Path) -> dict[str, Any]:
    if not path.exists():
        with h5py.File(path, "w") as file:
            for number in range(50_000):
                group = file.create_group(f"run{number}")
                group["x"], group["y"] = np.ones((4, 4), np.float32), np.ones(4, np.float32)
                group.attrs["mass"] = 1.0
    return {
        "files": path,
        "match": r"run(?P<id>\d+)",
        "fields": {"x": {"dataset": "run{id}/x", "axes": "xy"}},
        "labels": {"y": {"dataset": "run{id}/y"}, "mass": {"attribute": "run{id}/mass"}},
    }


def many_chunks(path: Path) -> None:
    """Time start-up on a real lightcone file's grid of 25,600 x 512 chunks, of one value each."""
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
        many_ranks(folder / "many")
        many_with_coordinates(folder / "coordinates")
        many_chunks(folder / "chunks.h5")


if __name__ == "__main__":
    main()
