"""A *case* is a workload: its files, its spec, and the same work in h5py and NumPy."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import h5py
import numpy as np

_DISTINCT_DRAWS = 4099


class Draw(NamedTuple):
    """Delivered axis `a` is stored axis `order[a]`, mirrored if `flips[a]`."""

    index: int
    origin: tuple[int, ...]
    order: tuple[int, ...]
    flips: tuple[bool, ...]


@dataclasses.dataclass
class Case:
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
        return 0, 0, 0

    def path(self, part: object = "") -> Path:
        return self.folder / f"{self.folder.name}{part}.h5"

    def files(self) -> list[Path]:
        return [path for path in self.folder.rglob("*") if path.is_file()]

    def data_files(self) -> list[Path]:
        """Without the copies that were made for a peer."""
        spec = self.spec()
        files = spec.get("files") or spec["splits"]["train"]["files"]
        patterns = [Path(each) for each in (files if isinstance(files, list) else [files])]
        return sorted(path for each in patterns for path in each.parent.glob(each.name))

    @functools.cached_property
    def datasets(self) -> dict[tuple[Path, str], Any]:
        return {}

    def dataset(self, path: Path, name: str) -> Any:
        if (path, name) not in self.datasets:
            dataset = h5py.File(path)[name]
            self.datasets[path, name] = dataset[()] if self.is_in_ram else dataset
        return self.datasets[path, name]

    def fresh(self) -> "Case":
        """A copy of this case with no file open, which can be sent to another process."""
        return dataclasses.replace(self)

    def in_ram(self) -> "Case":
        case = dataclasses.replace(self, is_in_ram=True)
        case.read(case.draw(0))
        return case

    def draw(self, position: int) -> Draw:
        return Draw(position * 7919 % self.count(), *self._turns[position % _DISTINCT_DRAWS])

    @functools.cached_property
    def _turns(self) -> list[Any]:
        """Crops and symmetries, drawn beforehand so that peers are not timed on random numbers."""
        random, count = np.random.default_rng(0), self.symmetric_axes
        return [
            (
                self.origin(random),
                (*random.permutation(count).tolist(), *range(count, 3)),
                (*(random.random(count) < 0.5).tolist(), *[False] * (3 - count)),
            )
            for _ in range(_DISTINCT_DRAWS)
        ]

    def orders(self) -> list[tuple[int, ...]]:
        count = self.symmetric_axes
        return [(*order, *range(count, 3)) for order in itertools.permutations(range(count))]

    def transposition(self, order: tuple[int, ...]) -> list[int]:
        return [*order, 3] if self.is_channels_last else [0, *(axis + 1 for axis in order)]

    def mirrored_axes(self, draw: Draw) -> list[int]:
        return [axis + (not self.is_channels_last) for axis in range(3) if draw.flips[axis]]

    def sample(self, draw: Draw) -> list[np.ndarray]:
        fields = []
        for window in self.read(draw):
            turned = np.flip(
                window.transpose(self.transposition(draw.order)), self.mirrored_axes(draw)
            )
            fields.append(self.normalize(np.ascontiguousarray(turned, np.float32), InPlace))
        return fields


class InPlace:
    @staticmethod
    def log1p(x: np.ndarray) -> np.ndarray:
        return np.log1p(x, out=x)

    @staticmethod
    def log(x: np.ndarray) -> np.ndarray:
        return np.log(x, out=x)
