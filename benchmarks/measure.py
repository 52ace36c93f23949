"""Runs one contender in a process of its own: checks its output, and measures time and memory."""

import contextlib
import gc
import importlib
import math
import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.case import Case
from benchmarks.contender import Contender, Delivery, Setup, to_numpy

_LEAST_BATCHES = 4


class Timing(NamedTuple):
    """The result of timing a contender once."""

    samples_per_second: float
    cpu_ms_per_sample: float


def process_tree(process: int | str = "self") -> Iterator[Path]:
    """The folders in /proc of a process and of all its descendants."""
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
    """The user and system time of this process and its children."""

    def count_ticks(stat: str) -> int:
        after_name = stat.split(")")[-1].split()
        user_ticks, system_ticks = after_name[11:13]
        return int(user_ticks) + int(system_ticks)

    return _sum_over_tree("stat", count_ticks) / os.sysconf("SC_CLK_TCK")


def read_io_counts(process: int | str) -> dict[str, int]:
    """Linux's counts of a process's reads and writes."""
    lines = Path(f"/proc/{process}/io").read_text().splitlines()
    return {name: int(count) for name, count in (line.split(":") for line in lines)}


def memory_bytes() -> float:
    """The memory of this process and its children: shared pages count once, mapped files never."""

    def private_kib(text: str) -> int:
        lines = (line.split() for line in text.splitlines())
        return sum(int(line[1]) for line in lines if line[0] in ("Pss_Anon:", "Pss_Shmem:"))

    return 1024 * _sum_over_tree("smaps_rollup", private_kib)


@contextlib.contextmanager
def peak_memory() -> Iterator[list[float]]:
    """Keep the peak memory in a list of one item. It slows the process: time nothing meanwhile."""
    peak = [memory_bytes()]
    done = threading.Event()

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


def _wait_for_gpu(setup: Setup) -> None:
    if setup.gpu is not None and "torch" in sys.modules:
        sys.modules["torch"].cuda.synchronize(setup.device)


def drop_from_page_cache(paths: Iterable[Path]) -> None:
    """Make the next reads of these files come from their storage. Mapped pages stay."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_into_page_cache(paths: Iterable[Path]) -> None:
    piece = bytearray(2**22)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(piece):
                pass


def fill_page_cache(case: Case) -> None:
    """Read every file, since some virtual machines drop cached pages after an idle minute."""
    read_into_page_cache(case.files())


def _compare_with_reference(contender: Contender, setup: Setup, delivery: Delivery) -> None:
    if not delivery.draws:
        return
    reference = setup.case.fresh()
    for row, draw in enumerate(delivery.draws()):
        for field, expected in zip(delivery.fields, reference.sample(draw), strict=True):
            actual = to_numpy(field[row]).reshape(expected.shape)
            if not np.allclose(actual, expected, rtol=1e-5, atol=setup.case.rounding):
                raise AssertionError(f"{contender.__name__} is wrong for {draw}")


def check(contender: Contender, setup: Setup, setting: Any) -> float:
    """Check the first batch against h5py and NumPy, and give the peak memory of the next few."""
    with contextlib.closing(contender(setup._replace(is_checked=True), setting)) as batches:
        _compare_with_reference(contender, setup, next(batches))
        with peak_memory() as peak:
            for _ in range(2 * _LEAST_BATCHES):
                next(batches)
    return peak[0]


def clock(contender: Contender, setup: Setup, setting: Any, seconds: float | None) -> Timing:
    """Time the steady state; or, if `seconds` is None, one pass from a dropped page cache."""
    case = setup.case
    # Workers deliver in bursts, so count a multiple of their number of batches.
    burst = max(1, setting) if isinstance(setting, int) else 1
    if seconds is None:
        drop_from_page_cache(case.files())
        warm_up_batches = 0
        least_batches = case.count() // case.batch_size
    else:
        fill_page_cache(case)
        warm_up_batches = burst * math.ceil(_LEAST_BATCHES / burst)
        least_batches = _LEAST_BATCHES

    def is_done(count: int) -> bool:
        if count < least_batches:
            return False
        if not seconds:
            return True
        return count % burst == 0 and time.perf_counter() - started >= seconds

    with contextlib.closing(contender(setup, setting)) as batches:
        for _ in range(warm_up_batches):
            next(batches)
        _wait_for_gpu(setup)
        count = 0
        started = time.perf_counter()
        cpu_before = cpu_seconds()
        while not is_done(count):
            next(batches)
            count += 1
        _wait_for_gpu(setup)
        elapsed = time.perf_counter() - started
        samples = count * case.batch_size
        return Timing(samples / elapsed, 1000 * (cpu_seconds() - cpu_before) / samples)


def serve(connection: Connection) -> None:
    """The loop of a `Child`: call each function that arrives, until None does."""
    warnings.filterwarnings("ignore", "This DataLoader will create|The external source node")
    multiprocessing.set_start_method("fork", force=True)  # DataLoader's usual way
    while request := connection.recv():
        function, arguments = request
        result = function(*arguments)
        gc.collect()
        connection.send(result)
