"""Runs one contender in a process of its own: checks its output, and measures time and memory."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.case import Case
from benchmarks.contender import Batches, Setup

Contender = Callable[[Setup, Any], Batches]

_LEAST_BATCHES = 4


class Timing(NamedTuple):
    samples_per_second: float
    cpu_ms_per_sample: float


def process_tree(process: int | str = "self") -> Iterator[Path]:
    yield Path(f"/proc/{process}")
    for children in Path(f"/proc/{process}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in children.read_text().split():
                yield from process_tree(child)


def _sum_over_tree(file: str, count: Callable[[str], float]) -> float:
    total = 0.0
    for process in process_tree():
        with contextlib.suppress(OSError):
            total += count((process / file).read_text())
    return total


def cpu_seconds() -> float:
    ticks = _sum_over_tree("stat", lambda text: sum(map(int, text.split(")")[-1].split()[11:13])))
    return ticks / os.sysconf("SC_CLK_TCK")


def memory_bytes() -> float:
    """The memory of this process and its children: shared pages count once, mapped files never."""

    def private_kib(text: str) -> int:
        lines = (line.split() for line in text.splitlines())
        return sum(int(line[1]) for line in lines if line[0] in ("Pss_Anon:", "Pss_Shmem:"))

    return 1024 * _sum_over_tree("smaps_rollup", private_kib)


@contextlib.contextmanager
def peak_memory() -> Iterator[list[float]]:
    """Track the peak memory. Sampling it slows the process, so time nothing meanwhile."""
    peak, done = [memory_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.03):
            peak[0] = max(peak[0], memory_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def import_torch() -> None:
    importlib.import_module("nvidia.dali.plugin.pytorch")


def _finish(setup: Setup) -> None:
    if setup.gpu is not None and "torch" in sys.modules:
        sys.modules["torch"].cuda.synchronize(setup.device)


def _drop_page_cache(case: Case) -> None:
    for path in case.files():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fill_page_cache(case: Case) -> None:
    """Read every file, since some virtual machines drop cached pages after an idle minute."""
    piece = bytearray(2**22)
    for path in case.files():
        with open(path, "rb", buffering=0) as file:
            while file.readinto(piece):
                pass


def check(contender: Contender, setup: Setup, setting: Any) -> float:
    """Check the first batch against h5py and NumPy, and give the peak memory of the next few."""
    with contextlib.closing(contender(setup._replace(is_checked=True), setting)) as batches:
        fields, draws = next(batches)
        reference = setup.case.fresh()
        for row, draw in enumerate(draws() if draws else ()):
            for field, expected in zip(fields, reference.sample(draw), strict=True):
                actual = np.asarray(field[row].cpu() if hasattr(field, "detach") else field[row])
                if not np.allclose(
                    actual.reshape(expected.shape), expected, 1e-5, setup.case.rounding
                ):
                    raise AssertionError(f"{contender.__name__} is wrong for {draw}")
                del actual, expected, field
        del fields, draws, reference
        with peak_memory() as peak:
            for _ in range(2 * _LEAST_BATCHES):
                next(batches)
    return peak[0]


def clock(contender: Contender, setup: Setup, setting: Any, seconds: float | None) -> Timing:
    """Time the steady state; or, if `seconds` is None, one pass from a dropped page cache."""
    # Workers deliver in bursts, so count a multiple of their number of batches.
    turn = max(1, setting) if isinstance(setting, int) else 1
    (_drop_page_cache if seconds is None else fill_page_cache)(setup.case)
    with contextlib.closing(contender(setup, setting)) as batches:
        for _ in range(0 if seconds is None else turn * -(-_LEAST_BATCHES // turn)):
            next(batches)
        _finish(setup)
        count, started, cpu = 0, time.perf_counter(), cpu_seconds()
        least = setup.case.count() // setup.case.batch_size if seconds is None else _LEAST_BATCHES
        while count < least or (
            seconds and (count % turn or time.perf_counter() - started < seconds)
        ):
            next(batches)
            count += 1
        _finish(setup)
        elapsed, samples = time.perf_counter() - started, count * setup.case.batch_size
        return Timing(samples / elapsed, 1000 * (cpu_seconds() - cpu) / samples)


def serve(connection: Connection) -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create|The external source node")
    multiprocessing.set_start_method("fork", force=True)  # DataLoader's usual way
    while request := connection.recv():
        function, arguments = request
        result = function(*arguments)
        gc.collect()
        connection.send(result)
