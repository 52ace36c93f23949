"""Samples that are stored in several formats, and the work that a loader does on them."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.once.data import write_once
from benchmarks.once.turns import Bench

MEAN = 1.5
STD = 0.4
_SMALLER_BY = 8


def _save_fits(path: Path, values: np.ndarray) -> None:
    from astropy.io import fits

    fits.writeto(path, values)


def _open_fits(path: Path) -> np.ndarray:
    from astropy.io import fits

    return fits.getdata(path, memmap=True)


def _open_npz(path: Path) -> np.ndarray:
    with np.load(path) as archive:
        return archive["arr_0"]


_SAVERS: dict[str, Callable[..., None]] = {"npy": np.save, "npz": np.savez, "fits": _save_fits}
_OPENERS = {"npy": functools.partial(np.load, mmap_mode="r"), "npz": _open_npz, "fits": _open_fits}
FORMATS = list(_SAVERS)


class Samples(NamedTuple):
    """Square or cubic float32 samples, all in one file or each in its own."""

    name: str
    count: int
    side: int
    space: str
    batch_size: int
    has_file_for_each: bool = False
    is_augmented: bool = True  # log10, standardised and turned; or else just copied
    folder: Path = Path()

    def prepared(self, bench: Bench, *suffixes: str) -> "Samples":
        """The samples at the size that was asked for, written in these formats."""
        samples = self
        if bench.args.small:
            samples = self._replace(count=2 * self.batch_size, side=self.side // _SMALLER_BY)
        name = f"{samples.count}x{samples.side}{self.space}-{self.num_files(samples.count)}"
        samples = samples._replace(folder=bench.folder / name)
        samples.folder.mkdir(exist_ok=True)
        for suffix in suffixes:
            write_once(samples.folder / suffix, functools.partial(samples._write, suffix))
        return samples

    def num_files(self, count: int) -> int:
        return count if self.has_file_for_each else 1

    def values(self, index: int) -> np.ndarray:
        shape = [self.side] * len(self.space)
        return 1 + 99 * np.random.default_rng(index).random(shape, np.float32)

    def open(self, suffix: str, number: int = 0) -> np.ndarray:
        """One file's array, as the format's own library gives it."""
        return _OPENERS[suffix](self.folder / suffix / f"{number}.{suffix}")

    def spec(self, suffix: str) -> dict[str, Any]:
        axes = self.space if self.has_file_for_each else f"n{self.space}"
        spec: dict[str, Any] = {
            "files": self.folder / suffix / f"*.{suffix}",
            "fields": {"x": {"axes": axes}},
        }
        if self.is_augmented:
            spec["fields"]["x"]["normalize"] = [
                "log10",
                {"standardize": {"mean": MEAN, "std": STD}},
            ]
            spec["symmetry"] = {"flip": self.space, "permute": self.space}
        return spec

    def finish(self, stored: np.ndarray, order: Any, signs: Any) -> np.ndarray:
        """What a loader makes of a stored sample, in NumPy."""
        if not self.is_augmented:
            return np.array(stored, np.float32)
        values = np.log(stored, dtype=np.float32)  # which is four times as fast as `log10`
        values *= 1 / (math.log(10) * STD)
        values -= MEAN / STD
        turned = np.flip(values.transpose(order), np.flatnonzero(signs < 0))
        return np.ascontiguousarray(turned)

    def expect(self, index: int, symmetry: np.ndarray) -> np.ndarray:
        return self.finish(self.values(index), abs(symmetry).argmax(axis=1), symmetry.sum(axis=1))

    def _write(self, suffix: str, folder: Path) -> None:
        if self.has_file_for_each:
            for index in range(self.count):
                _SAVERS[suffix](folder / f"{index}.{suffix}", self.values(index))
        else:
            stacked = np.stack([self.values(index) for index in range(self.count)])
            _SAVERS[suffix](folder / f"0.{suffix}", stacked)


MAPS = Samples("256² maps", count=1536, side=256, space="xy", batch_size=32)
CUBES = Samples("128³ cubes", count=48, side=128, space="xyz", batch_size=4)
