"""The data in Zarr and in buckets, and what is cut from it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

Selection = tuple[Any, ...]  # an index into an array


class Work(NamedTuple):
    """A workload: float32 arrays of one shape, whose first axis counts samples or frames."""

    files: tuple[str, ...]
    arrays: tuple[str, ...]
    shape: tuple[int, ...]
    axes: str
    batch_size: int
    crop: int | None = None
    levels: tuple[int, ...] | None = None
    endpoint: str | None = None

    @property
    def frames(self) -> int:
        return 2 if self.axes[0] == "t" else 1

    @property
    def sample_shape(self) -> tuple[int, ...]:
        _, selection = self.draw(0, np.random.default_rng())
        return np.broadcast_to(0, self.shape)[selection].shape

    @property
    def sample_bytes(self) -> int:
        return 4 * len(self.arrays) * math.prod(self.sample_shape)

    @property
    def samples(self) -> int:
        return len(self.files) * (self.shape[0] - self.frames + 1)

    def locate(self, index: int, origin: Sequence[int]) -> tuple[int, Selection]:
        """The number of a sample's file, and its selection there. `origin` is its crop's."""
        file, first = divmod(index, self.samples // len(self.files))
        selection: list[Any] = [slice(first, first + self.frames)]
        if "c" in self.axes:
            selection.append(list(self.levels) if self.levels else slice(None))
        if self.crop:
            selection += [slice(start, start + self.crop) for start in origin]
        return file, tuple(selection)

    def draw(self, index: int, random: np.random.Generator) -> tuple[int, Selection]:
        """Locate a sample, with a random crop if the work has crops."""
        origin = []
        if self.crop:
            first_spatial_axis = 2 if "c" in self.axes else 1
            sizes = self.shape[first_spatial_axis:]
            origin = [random.integers(size - self.crop + 1) for size in sizes]
        return self.locate(index, origin)

    def spec(self) -> dict[str, Any]:
        field: dict[str, Any] = {"axes": self.axes, "channels": self.levels}
        if self.axes[0] == "t":
            field["frames"] = [0, 2]
        return {
            "files": list(self.files),
            "storage": {"endpoint": self.endpoint} if self.endpoint else None,
            "fields": {name: field | {"dataset": name} for name in self.arrays},
            "crop": self.crop,
        }


def smooth_field(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """A field like a temperature: its high bytes compress, and its low ones do not."""
    steps = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return 250 + steps.cumsum(-1).cumsum(-2) / 8


def _zarr(path: Path, work: Work, version: int, **stored: Any) -> Work:
    """Write a work's arrays as a Zarr store, unless it is there, and give the work that file."""
    import zarr

    if not path.exists():
        partial = path.with_suffix(".part")
        group = zarr.open_group(partial, mode="w", zarr_format=version)
        if version == 3:
            stored["dimension_names"] = list(work.axes)
        else:
            stored["attributes"] = {"_ARRAY_DIMENSIONS": list(work.axes)}
        for number, name in enumerate(work.arrays):
            array = group.create_array(name, shape=work.shape, dtype="f4", **stored)
            step = (array.shards or array.chunks)[0]
            for start in range(0, work.shape[0], step):
                array[start : start + step] = smooth_field(
                    (step, *work.shape[1:]), 2 * start + number
                )
        partial.rename(path)
    return work._replace(files=(str(path),))


def weatherbench(folder: Path) -> Work:
    """The layout of WeatherBench 2's ERA5 at 1.5 degrees."""
    import numcodecs

    work = Work((), ("temperature", "geopotential"), (320, 13, 240, 121), "tcxy", 4)
    blosc = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)
    return _zarr(folder / "era5.zarr", work, 2, chunks=(8, 13, 240, 121), compressors=blosc)


def sharded_zstd(folder: Path) -> Work:
    work = Work((), ("density",), (64, 128, 128, 128), "txyz", 4)
    return _zarr(folder / "boxes.zarr", work, 3, chunks=(1, 32, 32, 32), shards=(1, 128, 128, 128))


def maps_in_zarr(folder: Path) -> Work:
    work = Work((), ("maps",), (2048, 256, 256), "nxy", 32)
    return _zarr(folder / "maps.zarr", work, 3, chunks=(1, 256, 256), shards=(128, 256, 256))


def maps_in_hdf5(folder: Path) -> Work:
    """The size of CAMELS's maps."""
    paths = [folder / f"maps_{number}.h5" for number in range(8)]
    work = Work(tuple(map(str, paths)), ("maps",), (256, 256, 256), "nxy", 32)
    for seed, path in enumerate(paths):
        if not path.exists():
            with h5py.File(path, "w") as file:
                file["maps"] = smooth_field(work.shape, seed)
    return work


def boxes_in_hdf5(folder: Path) -> Work:
    path = folder / "boxes.h5"
    work = Work((str(path),), ("density",), (64, 128, 128, 128), "nxyz", 8)
    if not path.exists():
        with h5py.File(path, "w") as file:
            file.create_dataset("density", data=smooth_field(work.shape, 0), chunks=(1, 32, 32, 32))
    return work
