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
    """Whole cubes of particle counts, 128³ by 12 channels, in two files."""

    name = "cosmoflow"
    batch_size = 4
    is_channels_last = True
    symmetric_axes = 3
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

    name = "mlperf"
    ROWS = 12

    def write(self) -> None:
        side = 16 if self.is_small else 128
        for shard in range(2):
            random = np.random.default_rng(shard)
            parameters = random.uniform(-1, 1, (self.ROWS // 3, 4)).astype(np.float32)
            counts = [universe(side, row, random).clip(max=2**15 - 1) for row in parameters]
            samples = []
            for cube in counts:
                samples += [cube[..., first::3] for first in range(3)]
            with h5py.File(self.path(shard), "w") as file:
                file["3Dmap"] = np.array(samples, np.int16)
                file["unitPar"] = parameters.repeat(3, axis=0)


class Nyx(Case):
    """Random crops of two fields from one large simulation box."""

    name = "nyx"
    batch_size = 16
    is_channels_last = False
    symmetric_axes = 3
    FIELDS = ("Nbody", "Hydro")

    @property
    def box_side(self) -> int:
        return 24 if self.is_small else 384

    @property
    def crop_side(self) -> int:
        return 8 if self.is_small else 64

    def write(self) -> None:
        write_box(self.path(), self.box_side, seed=0)

    def spec(self) -> dict[str, Any]:
        return {
            "files": self.path(),
            "fields": {name: {"dataset": name, "axes": "cxyz"} for name in self.FIELDS},
            "crop": self.crop_side,
            "symmetry": {"flip": "xyz", "permute": "xyz"},
        }

    def count(self) -> int:
        return (self.box_side // self.crop_side) ** 3

    def origin(self, random: np.random.Generator) -> tuple[int, ...]:
        return tuple(random.integers(0, self.box_side - self.crop_side + 1, 3).tolist())

    def read(self, draw: Draw) -> list[np.ndarray]:
        side = self.crop_side
        hyperslab = (slice(None), *(slice(start, start + side) for start in draw.origin))
        return [self.dataset(self.path(), name)[hyperslab] for name in self.FIELDS]


class Lightcones(Case):
    """Long 21 cm lightcones, whose two axes across the line of sight are symmetric."""

    name = "lightcones"
    batch_size = 4
    is_channels_last = False
    symmetric_axes = 2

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
    """One plane of each lightcone."""

    name = "slices"
    batch_size = 64
    symmetric_axes = 1
    files_of = "lightcones"

    def spec(self) -> dict[str, Any]:
        spec = super().spec()
        spec["fields"]["x"]["layout"] = "cyz"
        return {**spec, "region": {"x": 0, "z": [0, self.depth // 2]}, "symmetry": {"flip": "y"}}

    def read(self, draw: Draw) -> list[np.ndarray]:
        plane = self.dataset(self.path(), "brightness_temp")[draw.index, 0, :, : self.depth // 2]
        return [plane[None, :, :, None]]


class DeepGalaxy(Case):
    """Compressed images, in a dataset for each camera."""

    name = "deepgalaxy"
    batch_size = 32
    is_channels_last = True
    symmetric_axes = 0
    CAMERAS = 10
    FRAMES = 71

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
        chunks = []
        for camera in range(self.CAMERAS):
            chunks += _chunks(self.dataset(self.path(), f"s_1_m_1/images_camera_{camera:02d}"))
        return chunks


def _chunks(dataset: h5py.Dataset) -> list[bytes]:
    """The stored bytes of a dataset that has one chunk for each row."""
    corners = ((row, *[0] * (dataset.ndim - 1)) for row in range(len(dataset)))
    return [dataset.id.read_direct_chunk(corner)[1] for corner in corners]


def density_map(side: int, seed: int) -> np.ndarray:
    """A log-normal field with a falling power spectrum, as projected densities have."""
    noise = np.fft.rfft2(np.random.default_rng(seed).standard_normal((side, side)))
    k = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 1 / side
    field = np.fft.irfft2(noise / k)
    return (1e10 * np.exp((field - field.mean()) / field.std())).astype(np.float32)


class Maps(Case):
    """Density maps, as the rows of one dataset."""

    name = "maps"
    batch_size = 64
    is_channels_last = False
    symmetric_axes = 2
    SIDE = 256
    COUNT = 4096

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
                maps[row] = density_map(self.side, row)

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
    """CAMELS's maps in a .npy file, with a table of labels. The peers read a NumPy memmap."""

    name = "camels"
    COUNT = 15_000
    rounding = 1e-5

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
        mmap_mode = None if self.is_in_ram else "r"
        return np.asarray(np.load(self.folder / camels.MAPS, mmap_mode=mmap_mode))

    def read(self, draw: Draw) -> list[np.ndarray]:
        view = self.maps[draw.index][None, :, :, None]
        return [view if self.is_in_ram else view.copy()]

    def normalize(self, x: Any, math: Any) -> Any:
        x = math.log(x)  # faster than log10
        x *= 2 / 2.302585092994046
        x -= 21.0
        return x


class Tiny(Maps):
    """Maps so small that the cost of each sample outweighs that of its bytes."""

    name = "tiny"
    batch_size = 256
    SIDE = 32
    COUNT = 32768


class Zstd(Maps):
    """Maps that are each one chunk, shuffled and compressed with Zstandard."""

    name = "zstd"
    COUNT = 2048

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
    """Small rows of one dataset.

    This case and those below only read, so that transforms do not slow the peers.
    """

    name = "rows"
    symmetric_axes = 0
    SIDE = 64
    COUNT = 16384

    def spec(self) -> dict[str, Any]:
        return {"files": self.path(), "fields": {"x": {"dataset": "maps", "axes": "nxy"}}}

    def normalize(self, x: Any, math: Any) -> Any:
        return x


class Whole(Rows):
    """Large samples, each read whole."""

    name = "whole"
    batch_size = 4
    SIDE = 1254  # 6 MiB
    COUNT = 128


class Files(Rows):
    """One small compressed file for each sample."""

    name = "files"
    batch_size = 32
    COUNT = 2000

    def write(self) -> None:
        for row in range(self.count()):
            with h5py.File(self.path(row), "w") as file:
                file.create_dataset("map", data=density_map(self.side, row), compression="gzip")

    def spec(self) -> dict[str, Any]:
        return {"files": self.path("*"), "fields": {"x": {"dataset": "map", "axes": "xy"}}}

    def read(self, draw: Draw) -> list[np.ndarray]:
        with h5py.File(self.path(draw.index)) as file:  # too many to hold open
            return [file["map"][()][None, :, :, None]]


class Crops(Nyx):
    """Crops of one of Nyx's fields, with no symmetry."""

    name = "crops"
    symmetric_axes = 0
    files_of = "nyx"
    FIELDS = ("Nbody",)

    def spec(self) -> dict[str, Any]:
        return {key: value for key, value in super().spec().items() if key != "symmetry"}


CASES = {
    case.name: case
    for case in (CosmoFlow, Nyx, Lightcones, DeepGalaxy, Slices, Maps, Tiny, Zstd, Well, Camels)
}
SLOW_STORAGE_CASES = {case.name: case for case in (Whole, Crops, Lightcones, Rows, Files)}
GPU_CASES = {case.name: case for case in (CosmoFlow, Nyx, MlPerf)}


def prepared(name: str, folder: Path, is_small: bool) -> Case:
    """The case of that name. Its files are written, unless an earlier run has finished them."""
    case_class = {**CASES, **SLOW_STORAGE_CASES, **GPU_CASES}[name]
    case = case_class(folder / (case_class.files_of or name), is_small)
    marker = case.folder / ("small" if is_small else "full-size")
    if not marker.exists():
        case.folder.mkdir(parents=True, exist_ok=True)
        for stale_file in case.files():
            stale_file.unlink()
        case.write()
        marker.touch()
    return case
