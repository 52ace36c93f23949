"""The data sets: their values, their copies in several kinds of storage, and the checks on them."""

import dataclasses
import functools
import math
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.cases import density_map
from benchmarks.in_place.works import smooth_field
from benchmarks.once.epochs import Epoch, probe
from pipelines.cosmoflow.make_data import universe

ARRAY = "x"  # its name in every file
DEFAULT = "default"  # gzip, in the chunks that the library chooses
IDEAL = "ideal"  # gzip, with a chunk for each sample
PLAIN = "plain"  # contiguous, and not compressed
RECORDS = "records"  # TensorFlow's, in gzip
SAMPLES_PER_ZARR_CHUNK = 100

Shape = tuple[int, ...]
MakeValues = Callable[[Shape, int], np.ndarray]  # gives a file's samples, from a seed
Write = Callable[[Path, np.ndarray], None]  # stores a file's samples

# With this share of `universe`'s particles, 128³ x 4 cells take 2.8 MB in gzip, as MLPerf's do.
_PARTICLES_KEPT = 1 / 12
_SMALL_FILES = 32
_SMALL_ROWS = 8
_SMALL_SIDE = 8
_TOLERANCE_OF_LOG1P = 1e-5


def write_once(folder: Path, write: Callable[[Path], None]) -> Path:
    """Fill a folder with `write`, unless an earlier run has finished that."""
    if not folder.exists():
        print(f"Writing {folder}", file=sys.stderr, flush=True)
        partial = folder.with_suffix(".part")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        partial.rename(folder)
    return folder


@dataclasses.dataclass(frozen=True)
class Data:
    """Samples in several files. The same values are stored in each of several copies."""

    name: str
    file_shape: Shape  # the first axis counts samples
    num_files: int
    axes: str  # as stored
    dtype: str
    batch_size: int
    make_values: MakeValues
    copies: Mapping[str, Write]  # the checks read the first
    suffix: str = ".h5"
    has_log1p: bool = False
    folder: Path = Path()

    @property
    def num_samples(self) -> int:
        return self.num_files * self.file_shape[0]

    @property
    def sample_shape(self) -> Shape:
        return self.file_shape[1:]

    @property
    def decoded_bytes(self) -> int:
        return self.num_files * math.prod(self.file_shape) * np.dtype(self.dtype).itemsize

    def paths(self, copy: str) -> list[Path]:
        suffix = ".tfrecord" if copy == RECORDS else self.suffix
        names = (f"{number:03d}{suffix}" for number in range(self.num_files))
        return [self.folder / copy / name for name in names]

    def files(self, copy: str) -> list[Path]:
        """Every file of a copy, also those inside a Zarr store."""
        return sorted(path for path in (self.folder / copy).rglob("*") if path.is_file())

    def stored_bytes(self, copy: str) -> int:
        return sum(path.stat().st_size for path in self.files(copy))

    def spec(self, copy: str) -> dict[str, Any]:
        field = {"dataset": ARRAY, "axes": self.axes}
        if self.has_log1p:
            field["normalize"] = "log1p"
        return {"files": [str(path) for path in self.paths(copy)], "fields": {ARRAY: field}}

    def small(self) -> "Data":
        """The same with few and tiny samples, and files enough for a buffer of a few of them."""
        sample_shape = [min(size, _SMALL_SIDE) for size in self.sample_shape]
        if self.suffix == ".zarr":
            return dataclasses.replace(self, file_shape=(self.file_shape[0], *sample_shape))
        file_shape = (min(self.file_shape[0], _SMALL_ROWS), *sample_shape)
        return dataclasses.replace(
            self, file_shape=file_shape, num_files=_SMALL_FILES, batch_size=4
        )

    def written_in(self, parent: Path) -> "Data":
        folder = write_once(parent / self.name, self._write)
        return dataclasses.replace(self, folder=folder)

    def _write(self, folder: Path) -> None:
        """Write the copies, and what the checks need to know of each sample."""
        data = dataclasses.replace(self, folder=folder)
        probes = []
        means = []
        maxima = []
        for number in range(self.num_files):
            values = self.make_values(self.file_shape, number).astype(self.dtype, copy=False)
            for copy, write in self.copies.items():
                path = data.paths(copy)[number]
                path.parent.mkdir(exist_ok=True)
                write(path, values)
            rows = values.reshape(len(values), -1)
            probes.append(probe(values))
            means.append(rows.mean(1, np.float64))
            maxima.append(rows.max(1))
        facts = {"probes": probes, "means": means, "maxima": maxima}
        np.savez(folder / "facts", **{name: np.concatenate(facts[name]) for name in facts})

    def fact(self, name: str) -> np.ndarray:
        """Each sample's `probes`, `means` or `maxima`, taken before it was stored."""
        with np.load(self.folder / "facts.npz") as facts:
            return facts[name]

    def read_sample(self, index: int) -> np.ndarray:
        """A sample as h5py or zarr-python reads it."""
        number, row = divmod(index, self.file_shape[0])
        path = self.paths(next(iter(self.copies)))[number]
        if self.suffix == ".zarr":
            import zarr

            return zarr.open_array(path / ARRAY, mode="r")[row]
        with h5py.File(path) as file:
            if "n" in self.axes:
                return file[ARRAY][row]
            return file[ARRAY][()]

    def check(self, shares: Sequence[Epoch], may_drop: bool = True) -> None:
        """Raise unless the ranks' shares of an epoch have the right values, and each sample once.

        `may_drop` is for training, which drops what is left after the last whole global batch.
        """
        indices = np.concatenate([share.indices for share in shares])
        if len(np.unique(indices)) != len(indices):
            raise AssertionError(f"{self.name}: an epoch repeats a sample.")
        most_dropped = self.batch_size * len(shares) - 1 if may_drop else 0
        if self.num_samples - len(indices) > most_dropped:
            raise AssertionError(
                f"{self.name}: an epoch has {len(indices)} of {self.num_samples} samples."
            )
        probes = self.fact("probes")
        for share in shares:
            self._compare(share.probes, probes[share.indices])
            self._compare(share.last_sample, self.read_sample(int(share.indices[-1])))

    def _compare(self, delivered: np.ndarray, stored: np.ndarray) -> None:
        expected = stored.astype(np.float32)
        tolerance = 0.0
        if self.has_log1p:
            expected = np.log1p(expected)
            tolerance = _TOLERANCE_OF_LOG1P
        np.testing.assert_allclose(delivered, expected, rtol=tolerance, err_msg=self.name)


def _density_maps(shape: Shape, seed: int) -> np.ndarray:
    count, side, _ = shape
    return np.array([density_map(side, seed * count + row) for row in range(count)])


def _galaxy_images(shape: Shape, seed: int) -> np.ndarray:
    """An exponential disk of a random size, flattening and colour, on a dark and noisy sky."""
    _, side, _, bands = shape
    random = np.random.default_rng(seed)
    offsets = np.arange(side) - side / 2
    images = np.empty(shape, np.uint8)
    for image in images:
        width, height = side * random.uniform(0.03, 0.15, 2)
        disk = np.exp(-np.hypot(offsets[:, None] / width, offsets / height))
        light = 2 + disk[..., None] * random.uniform(100, 250, bands)
        image[...] = random.poisson(light).clip(max=255)
    return images


def particle_counts(shape: Shape, seed: int) -> np.ndarray:
    """Cubes of 4 redshifts, as in MLPerf. A universe has 12, so it makes up to three samples."""
    count, side, *_ = shape
    random = np.random.default_rng(seed)
    samples: list[np.ndarray] = []
    while len(samples) < count:
        counts = universe(side, random.uniform(-0.2, 0.2, 4), random)
        for first in (2, 1, 0)[: count - len(samples)]:
            samples.append(random.binomial(counts[..., first::3], _PARTICLES_KEPT).astype("i2"))
    return np.array(samples)


def _with_h5py(path: Path, values: np.ndarray, copy: str) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset(
            ARRAY,
            data=values,
            compression=None if copy == PLAIN else "gzip",
            chunks=(1, *values.shape[1:]) if copy == IDEAL else None,
        )


def _with_netcdf(path: Path, values: np.ndarray, copy: str) -> None:
    import netCDF4

    dimensions = ("sample", "row", "column")
    with netCDF4.Dataset(path, "w") as file:
        for dimension, size in zip(dimensions, values.shape, strict=True):
            file.createDimension(dimension, size)
        variable = file.createVariable(
            ARRAY,
            values.dtype,
            dimensions,
            compression=None if copy == PLAIN else "zlib",
            chunksizes=(1, *values.shape[1:]) if copy == IDEAL else None,
        )
        variable[:] = values


def _with_zarr(path: Path, values: np.ndarray, copy: str) -> None:
    """Use Blosc as Zarr 2 does by default, and zstd as Zarr 3 does."""
    import zarr

    codecs = {
        "blosc": zarr.codecs.BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"),
        "zstd": zarr.codecs.ZstdCodec(),
    }
    chunks = (SAMPLES_PER_ZARR_CHUNK, *values.shape[1:])
    group = zarr.open_group(path, mode="w")
    group.create_array(ARRAY, data=values, chunks=chunks, compressors=codecs[copy])


def _writers(write: Callable[..., None], copies: Sequence[str]) -> dict[str, Write]:
    return {copy: functools.partial(write, copy=copy) for copy in copies}


_BY_H5PY = _writers(_with_h5py, [PLAIN, IDEAL, DEFAULT])
_BY_NETCDF = _writers(_with_netcdf, [PLAIN, IDEAL, DEFAULT])
_BY_ZARR = _writers(_with_zarr, ["blosc", "zstd"])

# A library chooses its chunks from the shape of a file. There are several files where one would
# have so few rows of chunks that an eighth of the data could not hold three.
MAPS = Data("maps", (3000, 256, 256), 1, "nxy", "f4", 32, _density_maps, _BY_H5PY)
IMAGES = Data("images", (4000, 128, 128, 3), 2, "nxyc", "u1", 64, _galaxy_images, _BY_H5PY)
CUBES = Data("cubes", (128, 64, 64, 64, 4), 3, "nxyzc", "i2", 4, particle_counts, _BY_H5PY)
NETCDF = Data("netcdf", (124, 181, 360), 22, "nxy", "f4", 31, smooth_field, _BY_NETCDF, ".nc")
IN_DEFAULT_CHUNKS = (MAPS, IMAGES, CUBES, NETCDF)

ZARR = Data("zarr", (6400, 13, 64, 32), 1, "ncxy", "f4", 32, smooth_field, _BY_ZARR, ".zarr")
