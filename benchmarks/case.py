"""A *case* is a workload: its files, its spec, and the same work in h5py and NumPy."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import h5py
import numpy as np

# Both are primes, so that samples and symmetries do not repeat together.
_DISTINCT_DRAWS = 4099
_INDEX_STRIDE = 7919


class Draw(NamedTuple):
    """The random choices for one sample: its number, its crop's corner, and its symmetry.

    Delivered axis `a` is stored axis `order[a]`, mirrored if `flips[a]`.
    """

    index: int
    origin: tuple[int, ...]
    order: tuple[int, ...]
    flips: tuple[bool, ...]


@dataclasses.dataclass
class Case:
    """The base of the workloads. Peers read and transform through it, and it checks the values."""

    folder: Path
    is_small: bool  # only to check that the benchmarks run
    is_in_ram: bool = False  # if so, `read` gives views

    name: ClassVar[str]
    batch_size: ClassVar[int]
    is_channels_last: ClassVar[bool]
    symmetric_axes: ClassVar[int]  # this many leading spatial axes flip and swap
    is_plain: ClassVar[bool] = True  # no frames or vectors, which some peers cannot transform
    rounding: ClassVar[float] = 1e-6  # the absolute tolerance when checking values
    files_of: ClassVar[str | None] = None  # another case, whose files it reads

    def write(self) -> None:
        """Write the files into `folder`."""
        raise NotImplementedError

    def spec(self) -> dict[str, Any]:
        raise NotImplementedError

    def count(self) -> int:
        """Samples that one pass over the files gives."""
        raise NotImplementedError

    def read(self, draw: Draw) -> list[np.ndarray]:
        """Each field's crop, in the stored type, with three spatial axes and a channel axis."""
        raise NotImplementedError

    def normalize(self, x: Any, math: Any) -> Any:
        """Normalise float32 values from NumPy, torch or DALI. `math` is that library's module."""
        return x

    def compressed_chunks(self) -> list[bytes]:
        """Some samples as they are stored, if each is one compressed chunk."""
        return []

    def origin(self, random: np.random.Generator) -> tuple[int, ...]:
        """Draw a crop's corner."""
        return 0, 0, 0

    def path(self, part: object = "") -> Path:
        return self.folder / f"{self.folder.name}{part}.h5"

    def files(self) -> list[Path]:
        return [path for path in self.folder.rglob("*") if path.is_file()]

    def data_files(self) -> list[Path]:
        """The files that the spec names, without the copies that were made for a peer."""
        spec = self.spec()
        files = spec.get("files") or spec["splits"]["train"]["files"]
        if not isinstance(files, list):
            files = [files]
        paths = []
        for pattern in map(Path, files):
            paths += pattern.parent.glob(pattern.name)
        return sorted(paths)

    @functools.cached_property
    def datasets(self) -> dict[tuple[Path, str], Any]:
        return {}

    def dataset(self, path: Path, name: str) -> Any:
        """An HDF5 dataset, which is opened once. If `is_in_ram`, its values."""
        if (path, name) not in self.datasets:
            dataset = h5py.File(path)[name]
            self.datasets[path, name] = dataset[()] if self.is_in_ram else dataset
        return self.datasets[path, name]

    def fresh(self) -> "Case":
        """A copy of this case with no file open, which can be sent to another process."""
        return dataclasses.replace(self)

    def in_ram(self) -> "Case":
        """A copy of this case that holds whole datasets in RAM, loaded for a first sample."""
        case = dataclasses.replace(self, is_in_ram=True)
        case.read(case.draw(0))
        return case

    def draw(self, position: int) -> Draw:
        """The draw at a position of an endless, scattered order."""
        index = position * _INDEX_STRIDE % self.count()
        return Draw(index, *self._crops_and_symmetries[position % _DISTINCT_DRAWS])

    @functools.cached_property
    def _crops_and_symmetries(self) -> list[Any]:
        """Origins, orders and flips, drawn first so that peers are not timed on random numbers."""
        random = np.random.default_rng(0)
        count = self.symmetric_axes
        choices = []
        for _ in range(_DISTINCT_DRAWS):
            origin = self.origin(random)
            order = (*random.permutation(count).tolist(), *range(count, 3))
            flips = (random.random(count) < 0.5).tolist() + [False] * (3 - count)
            choices.append((origin, order, tuple(flips)))
        return choices

    def orders(self) -> list[tuple[int, ...]]:
        """Every order of the spatial axes that can be drawn. The first changes nothing."""
        count = self.symmetric_axes
        return [(*order, *range(count, 3)) for order in itertools.permutations(range(count))]

    def transposition(self, order: tuple[int, ...]) -> list[int]:
        """The argument of `transpose` for an order of the spatial axes."""
        if self.is_channels_last:
            return [*order, 3]
        return [0, *(axis + 1 for axis in order)]

    def mirrored_axes(self, draw: Draw) -> list[int]:
        """The argument of `flip`, after the transposition."""
        first_spatial_axis = 0 if self.is_channels_last else 1
        return [first_spatial_axis + axis for axis in range(3) if draw.flips[axis]]

    def sample(self, draw: Draw) -> list[np.ndarray]:
        """Each field as it is delivered: read, with its symmetry applied, and normalised."""
        fields = []
        for cutout in self.read(draw):
            transposed = cutout.transpose(self.transposition(draw.order))
            mirrored = np.flip(transposed, self.mirrored_axes(draw))
            fields.append(self.normalize(np.ascontiguousarray(mirrored, np.float32), InPlace))
        return fields


class InPlace:
    """NumPy as the `math` of `Case.normalize`. It overwrites its argument, to spare a copy."""

    @staticmethod
    def log1p(x: np.ndarray) -> np.ndarray:
        return np.log1p(x, out=x)

    @staticmethod
    def log(x: np.ndarray) -> np.ndarray:
        return np.log(x, out=x)
