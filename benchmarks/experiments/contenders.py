"""Our loader and PyTorch's `DataLoader`, as functions that give their rows a second."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from benchmarks.experiments.data import Samples
from benchmarks.once.turns import CORES, Bench
from benchmarks.peers import ENDLESS
from benchmarks.timing import endless

Function = Callable[[dict[str, Any], np.random.Generator], dict[str, Any]]

_WORKER_COUNTS = (0, CORES, 2 * CORES)
_BATCHES_TO_WARM_UP = 12


def time_batches(batches: Iterator[Any], batch_size: int, seconds: float) -> float:
    start = time.perf_counter()
    count = 0
    while time.perf_counter() < start + seconds:
        next(batches)
        count += batch_size
    return count / (time.perf_counter() - start)


def make_loader(samples: Samples, suffix: str, **options: Any) -> Any:
    from dali_cosmo.torch import Loader

    outputs = ["x", "index", "symmetry"]
    return Loader(
        samples.spec(suffix), samples.batch_size, outputs=outputs, device="cpu", **options
    )


def check_values(samples: Samples, loader: Any) -> None:
    rows = (output.numpy() for output in next(iter(loader)))
    for x, index, symmetry in zip(*rows, strict=True):
        np.testing.assert_allclose(x, samples.expect(index, symmetry), atol=1e-5)


def time_ours(samples: Samples, suffix: str, options: Mapping[str, Any], seconds: float) -> float:
    """Time it after one epoch, in which it opens the files."""
    with make_loader(samples, suffix, **options) as loader:
        if "map_sample" not in options:
            check_values(samples, loader)
        for _ in loader:
            pass
        return time_batches(endless(loader), samples.batch_size, seconds)


class _Dataset:
    """The same work in NumPy. A single file stays mapped, or for `.npz` is held in memory."""

    def __init__(self, samples: Samples, suffix: str, function: Function | None) -> None:
        self._samples = samples
        self._suffix = suffix
        self._function = function
        self._all = None if samples.has_file_for_each else samples.open(suffix)

    def __getitem__(self, position: int) -> np.ndarray:
        samples = self._samples
        rng = np.random.default_rng(position)
        index = rng.integers(samples.count)
        stored = samples.open(self._suffix, index) if self._all is None else self._all[index]
        rank = len(samples.space)
        x = samples.finish(stored, rng.permutation(rank), 2 * rng.integers(2, size=rank) - 1)
        if self._function:
            return self._function({"x": x}, rng)["x"]
        return x


def _time_dataloader(
    samples: Samples, suffix: str, function: Function | None, workers: int, seconds: float
) -> float:
    from torch.utils.data import DataLoader

    dataset = _Dataset(samples, suffix, function)
    loader = DataLoader(dataset, samples.batch_size, sampler=range(ENDLESS), num_workers=workers)
    batches = iter(loader)
    for _ in itertools.islice(batches, _BATCHES_TO_WARM_UP):
        pass
    return time_batches(batches, samples.batch_size, seconds)


def turn_of_ours(
    bench: Bench, samples: Samples, suffix: str, **options: Any
) -> Callable[[], float]:
    arguments = (samples, suffix, options, bench.args.seconds)
    return functools.partial(bench.launcher.call, time_ours, *arguments)


def turn_of_best_dataloader(
    bench: Bench, samples: Samples, suffix: str, function: Function | None = None
) -> Callable[[], float]:
    """Try each number of workers once, and give a turn with the best."""
    turns = [
        functools.partial(
            bench.launcher.call,
            _time_dataloader,
            samples,
            suffix,
            function,
            workers,
            bench.args.seconds,
        )
        for workers in _WORKER_COUNTS
    ]
    return max(turns, key=lambda turn: turn())
