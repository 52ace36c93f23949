"""The workloads: ten for a local disk, five for slow storage, and one more for a GPU."""

import functools
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.case import Case, Draw
from benchmarks.well import Well
from pipelines.camels import make_data as camels
from pipelines.cosmoflow.make_data import universe, write_shard
from pipelines.deepgalaxy.make_data import write_films
from pipelines.lightcones.make_data import write_lightcones
from pipelines.nyx.make_data import write_box


class CosmoFlow(Case):
    name, batch_size, is_channels_last, symmetric_axes = "cosmoflow", 4, True, 3
    ROWS = 8

    def write(self) -> None:
        for shard in range(2):
            write_shard(self.path(shard), self.ROWS, 16 if self.is_small else 128, shard)

    def spec(self) -> dict[str, Any]:
        return {
            "files": [self.path(0), self.path(1)],
            "fields": {"x": {"dataset": "3Dmap", "axes": "nxyzc", "normalize": "log1p"}},
            "labels": {"y": {"dataset": "unitPar"}},
            "symmetry": {"flip": "xyz", "permute": "xyz"},
        }

    def count(self) -> int:
        return 2 * self.ROWS

    def read(self, draw: Draw) -> list[np.ndarray]:
        shard, row = divmod(draw.index, self.ROWS)
        return [self.dataset(self.path(shard), "3Dmap")[row]]

    def normalize(self, x: Any, math: Any) -> Any:
        return math.log1p(x)


class MlPerf(CosmoFlow):
    """MLPerf's CosmoFlow has 4 redshifts in int16, so each of our universes makes three samples."""

    name, ROWS = "mlperf", 12

    def write(self) -> None:
        side = 16 if self.is_small else 128
        for shard in range(2):
            random = np.random.default_rng(shard)
            parameters = random.uniform(-1, 1, (self.ROWS // 3, 4)).astype(np.float32)
            counts = [universe(side, row, random).clip(max=2**15 - 1) for row in parameters]
            samples = [cube[..., first::3] for cube in counts for first in range(3)]
            with h5py.File(self.path(shard), "w") as file:
                file["3Dmap"] = np.array(samples, np.int16)
                file["unitPar"] = parameters.repeat(3, axis=0)


class Nyx(Case):
    name, batch_size, is_channels_last, symmetric_axes = "nyx", 16, False, 3
    FIELDS = ("Nbody", "Hydro")

    @property
    def sizes(self) -> tuple[int, int]:
        return (24, 8) if self.is_small else (384, 64)

    def write(self) -> None:
        write_box(self.path(), self.sizes[0], seed=0)

    def spec(self) -> dict[str, Any]:
        return {
            "files": self.path(),
            "fields": {name: {"dataset": name, "axes": "cxyz"} for name in self.FIELDS},
            "crop": self.sizes[1],
            "symmetry": {"flip": "xyz", "permute": "xyz"},
        }

    def count(self) -> int:
        return (self.sizes[0] // self.sizes[1]) ** 3

    def origin(self, random: np.random.Generator) -> tuple[int, ...]:
        return tuple(random.integers(0, self.sizes[0] - self.sizes[1] + 1, 3).tolist())

    def read(self, draw: Draw) -> list[np.ndarray]:
        box = (slice(None), *(slice(at, at + self.sizes[1]) for at in draw.origin))
        return [self.dataset(self.path(), name)[box] for name in self.FIELDS]


class Lightcones(Case):
    name, batch_size, is_channels_last, symmetric_axes = "lightcones", 4, False, 2

    @property
    def depth(self) -> int:
        return 128 if self.is_small else 1024

    def write(self) -> None:
        write_lightcones(self.path(), self.count(), 8 if self.is_small else 64, self.depth + 4)

    def spec(self) -> dict[str, Any]:
        field = {"dataset": "brightness_temp", "axes": "nxyz", "layout": "cxyz"}
        return {
            "files": self.path(),
            "fields": {"x": {**field, "normalize": {"rescale": {"src": [0, 40], "dst": [-1, 1]}}}},
            "labels": {"y": {"dataset": "params/values"}},
            "region": {"z": [0, self.depth]},
            "symmetry": {"flip": "xy", "permute": "xy"},
        }

    def count(self) -> int:
        return 64 if self.is_small else 128

    def read(self, draw: Draw) -> list[np.ndarray]:
        return [self.dataset(self.path(), "brightness_temp")[draw.index, :, :, : self.depth][None]]

    def normalize(self, x: Any, math: Any) -> Any:
        x *= 0.05
        x -= 1.0
        return x


class Slices(Lightcones):
    name, batch_size, symmetric_axes, files_of = "slices", 64, 1, "lightcones"

    def spec(self) -> dict[str, Any]:
        spec = super().spec()
        spec["fields"]["x"]["layout"] = "cyz"
        return {**spec, "region": {"x": 0, "z": [0, self.depth // 2]}, "symmetry": {"flip": "y"}}

    def read(self, draw: Draw) -> list[np.ndarray]:
        plane = self.dataset(self.path(), "brightness_temp")[draw.index, 0, :, : self.depth // 2]
        return [plane[None, :, :, None]]


class DeepGalaxy(Case):
    name, batch_size, is_channels_last, symmetric_axes = "deepgalaxy", 32, True, 0
    CAMERAS, FRAMES = 10, 71

    def write(self) -> None:
        write_films(self.path(), [1], self.CAMERAS, self.FRAMES, 16 if self.is_small else 512)

    def spec(self) -> dict[str, Any]:
        return {
            "files": self.path(),
            "match": r"s_1_m_1/images_camera_(?P<camera>\d+)",
            "fields": {"x": {"dataset": "s_1_m_1/images_camera_{camera}", "axes": "nxyc"}},
            "labels": {"y": {"capture": "camera"}},
        }

    def count(self) -> int:
        return self.CAMERAS * self.FRAMES

    def read(self, draw: Draw) -> list[np.ndarray]:
        camera, row = divmod(draw.index, self.FRAMES)
        return [self.dataset(self.path(), f"s_1_m_1/images_camera_{camera:02d}")[row][None]]

    def compressed_chunks(self) -> list[bytes]:
        names = (f"s_1_m_1/images_camera_{camera:02d}" for camera in range(self.CAMERAS))
        return [chunk for name in names for chunk in _chunks(self.dataset(self.path(), name))]


def _chunks(dataset: h5py.Dataset) -> list[bytes]:
    corners = ((row, *[0] * (dataset.ndim - 1)) for row in range(len(dataset)))
    return [dataset.id.read_direct_chunk(corner)[1] for corner in corners]


def _density_map(side: int, seed: int) -> np.ndarray:
    """A log-normal field with a falling power spectrum, as projected densities have."""
    noise = np.fft.rfft2(np.random.default_rng(seed).standard_normal((side, side)))
    k = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 1 / side
    field = np.fft.irfft2(noise / k)
    return (1e10 * np.exp((field - field.mean()) / field.std())).astype(np.float32)


class Maps(Case):
    name, batch_size, is_channels_last, symmetric_axes = "maps", 64, False, 2
    SIDE, COUNT = 256, 4096

    @property
    def side(self) -> int:
        return 8 if self.is_small else self.SIDE

    def storage(self) -> dict[str, Any]:
        return {}

    def write(self) -> None:
        shape = (self.count(), self.side, self.side)
        with h5py.File(self.path(), "w") as file:
            maps = file.create_dataset("maps", shape, np.float32, **self.storage())
            for row in range(self.count()):
                maps[row] = _density_map(self.side, row)

    def spec(self) -> dict[str, Any]:
        field = {"dataset": "maps", "axes": "nxy", "layout": "cxy", "normalize": "log"}
        symmetry = {"flip": "xy", "permute": "xy"}
        return {"files": self.path(), "fields": {"x": field}, "symmetry": symmetry}

    def count(self) -> int:
        return self.batch_size if self.is_small else self.COUNT

    def read(self, draw: Draw) -> list[np.ndarray]:
        return [self.dataset(self.path(), "maps")[draw.index][None, :, :, None]]

    def normalize(self, x: Any, math: Any) -> Any:
        return math.log(x)


class Camels(Maps):
    """The peers read from a NumPy memmap."""

    name, COUNT, rounding = "camels", 15_000, 1e-5

    def count(self) -> int:
        return 5 * camels.MAPS_PER_SIMULATION if self.is_small else self.COUNT

    def write(self) -> None:
        camels.write_suite(self.folder, self.count() // camels.MAPS_PER_SIMULATION, self.side)

    def spec(self) -> dict[str, Any]:
        steps = ["log10", {"standardize": {"mean": 10.5, "std": 0.5}}]
        return {
            **super().spec(),
            "files": self.folder / camels.MAPS,
            "fields": {"x": {"axes": "nxy", "layout": "cxy", "normalize": steps}},
            "labels": {"y": {"file": self.folder / camels.TABLE, "repeat": 15}},
        }

    @functools.cached_property
    def maps(self) -> np.ndarray:
        return np.asarray(
            np.load(self.folder / camels.MAPS, mmap_mode=None if self.is_in_ram else "r")
        )

    def read(self, draw: Draw) -> list[np.ndarray]:
        view = self.maps[draw.index][None, :, :, None]
        return [view if self.is_in_ram else view.copy()]

    def normalize(self, x: Any, math: Any) -> Any:
        x = math.log(x)  # faster than log10
        x *= 2 / 2.302585092994046
        x -= 21.0
        return x


class Tiny(Maps):
    name, batch_size = "tiny", 256
    SIDE, COUNT = 32, 32768


class Zstd(Maps):
    name, COUNT = "zstd", 2048

    def storage(self) -> dict[str, Any]:
        import hdf5plugin

        return {"chunks": (1, self.side, self.side), "shuffle": True, **hdf5plugin.Zstd()}

    def read(self, draw: Draw) -> list[np.ndarray]:
        if not self.datasets:
            self.storage()  # registers the filter with HDF5
        return super().read(draw)

    def compressed_chunks(self) -> list[bytes]:
        return _chunks(self.dataset(self.path(), "maps"))


class Rows(Maps):
    """This case and those below only read, so that transforms do not slow the peers."""

    name, symmetric_axes = "rows", 0
    SIDE, COUNT = 64, 16384

    def spec(self) -> dict[str, Any]:
        return {"files": self.path(), "fields": {"x": {"dataset": "maps", "axes": "nxy"}}}

    def normalize(self, x: Any, math: Any) -> Any:
        return x


class Whole(Rows):
    name, batch_size = "whole", 4
    SIDE, COUNT = 1254, 128  # 6 MiB


class Files(Rows):
    name, batch_size, COUNT = "files", 32, 2000

    def write(self) -> None:
        for row in range(self.count()):
            with h5py.File(self.path(row), "w") as file:
                file.create_dataset("map", data=_density_map(self.side, row), compression="gzip")

    def spec(self) -> dict[str, Any]:
        return {"files": self.path("*"), "fields": {"x": {"dataset": "map", "axes": "xy"}}}

    def read(self, draw: Draw) -> list[np.ndarray]:
        with h5py.File(self.path(draw.index)) as file:  # too many to hold open
            return [file["map"][()][None, :, :, None]]


class Crops(Nyx):
    name, symmetric_axes, files_of, FIELDS = "crops", 0, "nyx", ("Nbody",)

    def spec(self) -> dict[str, Any]:
        return {key: value for key, value in super().spec().items() if key != "symmetry"}


CASES = {
    c.name: c
    for c in (CosmoFlow, Nyx, Lightcones, DeepGalaxy, Slices, Maps, Tiny, Zstd, Well, Camels)
}
SLOW_STORAGE_CASES = {case.name: case for case in (Whole, Crops, Lightcones, Rows, Files)}
GPU_CASES = {case.name: case for case in (CosmoFlow, Nyx, MlPerf)}


def prepared(name: str, folder: Path, is_small: bool) -> Case:
    kind = {**CASES, **SLOW_STORAGE_CASES, **GPU_CASES}[name]
    case = kind(folder / (kind.files_of or name), is_small)
    finished = case.folder / ("small" if is_small else "full-size")
    if not finished.exists():
        case.folder.mkdir(parents=True, exist_ok=True)
        for old in case.files():
            old.unlink()
        case.write()
        finished.touch()
    return case
