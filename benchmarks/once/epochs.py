"""Times a contender's epochs, and keeps enough of each to check its values afterwards.

insitubatch's interpreter imports this too, so it needs only NumPy and h5py.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks import measure

Batches = Iterable[tuple[np.ndarray, np.ndarray]]  # each is the samples, and their indices

_PROBES = 8


class Cost(NamedTuple):
    """What a process has spent, on all its threads."""

    seconds: float
    cpu_seconds: float
    bytes_read: int  # by system calls, so not from mapped files
    bytes_from_disk: int  # what the page cache did not have

    @classmethod
    def so_far(cls) -> "Cost":
        counts = measure.read_io_counts("self")
        return cls(time.perf_counter(), time.process_time(), counts["rchar"], counts["read_bytes"])

    def since(self) -> "Cost":
        """What has been spent since this was taken with `so_far`."""
        return Cost(*(now - then for now, then in zip(Cost.so_far(), self, strict=True)))


class Epoch(NamedTuple):
    """The cost of one epoch, and the evidence of what it delivered."""

    cost: Cost
    indices: np.ndarray
    probes: np.ndarray  # a few cells of every sample
    last_sample: np.ndarray


@functools.cache
def _probed_cells(sample_size: int) -> np.ndarray:
    # Steps of the golden ratio scatter over every axis, alike in all versions of NumPy.
    places = np.arange(1, _PROBES + 1) * (5**0.5 - 1) / 2 % 1
    return (places * sample_size).astype(np.int64)


def probe(samples: np.ndarray) -> np.ndarray:
    """A few cells of each sample: so few that taking them does not slow a timing."""
    rows = samples.reshape(len(samples), -1)
    return rows[:, _probed_cells(rows.shape[1])]


def time_epoch(batches: Batches) -> Epoch:
    indices = []
    probes = []
    start = Cost.so_far()
    for samples, batch_indices in batches:
        indices.append(np.array(batch_indices))
        probes.append(probe(samples))
    cost = start.since()
    return Epoch(cost, np.concatenate(indices), np.concatenate(probes), samples[-1].copy())


class Run(NamedTuple):
    """A contender's epochs after the first, and the most memory that it added during the first."""

    epochs: list[Epoch]
    peak_bytes: float


def run_steadily(
    start: Callable[[], contextlib.AbstractContextManager[Callable[[], Batches]]], epochs: int
) -> Run:
    """Start a contender, which gives a function for its next epoch, and time it after one epoch.

    From the end of one epoch to the end of another, what is read ahead cancels out.
    """
    memory_before = measure.memory_bytes()
    with start() as next_epoch:
        with measure.peak_memory() as peak:
            time_epoch(next_epoch())
        timed = [time_epoch(next_epoch()) for _ in range(epochs)]
    return Run(timed, peak[0] - memory_before)


def samples_per_second(epochs: Sequence[Epoch]) -> float:
    samples = sum(len(epoch.indices) for epoch in epochs)
    return samples / sum(epoch.cost.seconds for epoch in epochs)
