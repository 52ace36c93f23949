"""The four workloads: their files, their spec, and the same work in h5py and NumPy."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import h5py
import numpy as np

from pipelines.cosmoflow.make_data import write_shard
from pipelines.deepgalaxy.make_data import write_films
from pipelines.lightcones.make_data import write_lightcones
from pipelines.nyx.make_data import write_box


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

    name: ClassVar[str]
    batch_size: ClassVar[int]
    is_channels_last: ClassVar[bool]
    symmetric_axes: ClassVar[int]  # this many leading spatial axes flip and swap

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
        """For float32 values of NumPy, torch or DALI, whose functions `math` has."""
        return x

    def origin(self, random: np.random.Generator) -> tuple[int, ...]:
        return 0, 0, 0

    def path(self, part: object = "") -> Path:
        return self.folder / f"{self.name}{part}.h5"

    @functools.cached_property
    def datasets(self) -> dict[tuple[Path, str], Any]:
        return {}

    def dataset(self, path: Path, name: str) -> Any:
        if (path, name) not in self.datasets:
            self.datasets[path, name] = h5py.File(path)[name]
        return self.datasets[path, name]

    def fresh(self) -> "Case":
        """The same, with no file open: for another process."""
        return dataclasses.replace(self)

    def draw(self, position: int) -> Draw:
        random, count = np.random.default_rng(position), self.symmetric_axes
        return Draw(
            position * 7919 % self.count(),
            self.origin(random),
            (*random.permutation(count).tolist(), *range(count, 3)),
            (*(random.random(count) < 0.5).tolist(), *[False] * (3 - count)),
        )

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

    def load_into_ram(self) -> None:
        for name in self.FIELDS:
            self.datasets[self.path(), name] = self.dataset(self.path(), name)[()]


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
        return 48

    def read(self, draw: Draw) -> list[np.ndarray]:
        return [self.dataset(self.path(), "brightness_temp")[draw.index, :, :, : self.depth][None]]

    def normalize(self, x: Any, math: Any) -> Any:
        x *= 0.05
        x -= 1.0
        return x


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


CASES = {case.name: case for case in (CosmoFlow, Nyx, Lightcones, DeepGalaxy)}


def prepared(name: str, folder: Path, is_small: bool) -> Case:
    case = CASES[name](folder / name, is_small)
    finished = case.folder / ("small" if is_small else "full-size")
    if not finished.exists():
        case.folder.mkdir(parents=True, exist_ok=True)
        for old in case.folder.iterdir():
            old.unlink()
        case.write()
        finished.touch()
    return case
