"""Training and evaluation with `cache=folder` and `shuffle="shard"`, from slow storage.

That is a real mount, or a local folder behind a limited link. A preloaded library makes the link:
it delays the reads under SLOW_FOLDER as SLOW_MICROSECONDS and SLOW_MEGABYTES say, and counts their
bytes in the last of the four longs of its `slow_counts`.
"""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import servers
from benchmarks.measure import drop_from_page_cache, read_into_page_cache
from benchmarks.once import ours
from benchmarks.once.data import ARRAY, NETCDF, PLAIN, Data
from benchmarks.once.epochs import Batches, Epoch, time_epoch
from benchmarks.once.turns import Bench, Launcher, median, ratio, spread, table
from benchmarks.timing import print_row, time_call

SEAWEEDFS = "seaweedfs"  # as the value of --mount

_EPOCHS = 3
_NUMS_OF_NODES = (1, 4)
_LATENCY_MICROSECONDS = 1000
_PLAIN_READERS = 8
_BY_STATS = "By `stats()`"
_BY_LIBRARY = "In reads of the source"
_BY_MOUNT = "From the server"


class _Storage(NamedTuple):
    """Where the data lies, and how the bytes that leave there are counted."""

    title: str
    data: Data
    counters: dict[str, Callable[[], int]]  # called in the loader's process
    link_speed: int | None  # in MB/s; None for a mount, whose speed is measured

    def drop_mounts_cache(self) -> None:
        """A mount's page cache would hide reads. Behind the link, it stands for the server."""
        if not self.link_speed:
            drop_from_page_cache(self.data.files(PLAIN))

    def measure_bytes_per_second(self) -> float:
        """The link's speed, or that of several threads that each read whole files from a mount."""
        if self.link_speed:
            return self.link_speed * 1e6
        self.drop_mounts_cache()
        shares = [[path] for path in self.data.files(PLAIN)]
        with ThreadPoolExecutor(_PLAIN_READERS) as pool:
            seconds = time_call(lambda: list(pool.map(read_into_page_cache, shares)))
        return self.data.stored_bytes(PLAIN) / seconds


def _count_in_library() -> int:
    *_, bytes_read = (ctypes.c_long * 4).in_dll(ctypes.CDLL(None), "slow_counts")
    return bytes_read


@contextlib.contextmanager
def _on_mount(bench: Bench, data: Data) -> Iterator[_Storage]:
    """Copy the data onto the mount that the command line names, until the end of the block."""
    with contextlib.ExitStack() as stack:
        parent = bench.args.mount
        counters = {}
        if parent == SEAWEEDFS:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=bench.folder))
            mount = stack.enter_context(servers.mount_seaweed(Path(scratch)))
            parent = mount.path
            counters[_BY_MOUNT] = mount.count_bytes
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent))).resolve()
        shutil.copytree(data.folder / PLAIN, folder / PLAIN)
        mounted = dataclasses.replace(data, folder=folder)
        yield _Storage(f"the mount {bench.args.mount}", mounted, counters, link_speed=None)


def _launch_with_library(library: Path, storage: _Storage) -> Launcher:
    """On a mount the library only counts, and so also sees the reads that the page cache serves."""
    return Launcher(
        LD_PRELOAD=str(library.resolve(strict=True)),
        SLOW_FOLDER=f"{storage.data.folder / PLAIN}/",
        SLOW_MICROSECONDS=str(_LATENCY_MICROSECONDS if storage.link_speed else 0),
        SLOW_MEGABYTES=str(storage.link_speed or 0),
    )


class _NodeRun(NamedTuple):
    """What one node has done, from the building of its loader on."""

    epochs: list[Epoch]
    building_seconds: float
    bytes_while_building: int
    fetched_bytes: dict[str, int]  # by each counter


def _valid_rows(loader: Any) -> Batches:
    for batch in loader:
        samples, indices, valid = (output.numpy() for output in batch)
        if valid.all():
            yield samples, indices
        elif valid.any():
            yield samples[valid], indices[valid]


def _run_node(storage: _Storage, options: ours.Options, scratch: Path) -> _NodeRun:
    data = storage.data
    options = options | {"shuffle": "shard", "outputs": [ARRAY, "index", "valid"]}
    if storage.link_speed:
        options["mmap"] = False  # as the loader chooses on a network file system
    build = functools.partial(ours.build_loader, data.spec(PLAIN), data.batch_size)
    # Load the kernels first: a real epoch dwarfs that, but this short one would not.
    with tempfile.TemporaryDirectory(dir=scratch) as cache:  # noqa: SIM117
        with build(options | {"cache": cache}) as loader:
            next(iter(loader))
    storage.drop_mounts_cache()
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        counts_before = {name: count() for name, count in storage.counters.items()}
        started = time.perf_counter()
        with build(options | {"cache": cache}) as loader:
            building_seconds = time.perf_counter() - started
            bytes_while_building = loader.stats()["bytes_fetched"]
            epochs = [time_epoch(_valid_rows(loader))]
            for _ in range(_EPOCHS - 1):
                storage.drop_mounts_cache()
                epochs.append(time_epoch(_valid_rows(loader)))
            fetched = {_BY_STATS: loader.stats()["bytes_fetched"]}
    for name, count in storage.counters.items():
        fetched[name] = count() - counts_before[name]
    return _NodeRun(epochs, building_seconds, bytes_while_building, fetched)


def _run_nodes(
    bench: Bench, storage: _Storage, local: Data, is_training: bool, num_nodes: int
) -> list[_NodeRun]:
    """Run one node after another, each with one rank and its own folder."""
    if storage.link_speed:
        read_into_page_cache(local.files(PLAIN))
    runs = []
    for node in range(num_nodes):
        options = {"train": is_training} | ours.as_rank(node, num_nodes)
        runs.append(bench.launcher.call(_run_node, storage, options, bench.folder))
    for shares in zip(*(run.epochs for run in runs), strict=True):
        local.check(shares, may_drop=is_training)
    return runs


def _first_speed(runs: list[_NodeRun], data_bytes: int) -> float:
    """A node's MB/s in its first epoch. What came while the loader was built does not count."""
    bytes_left = data_bytes - sum(run.bytes_while_building for run in runs)
    return bytes_left / 1e6 / sum(run.epochs[0].cost.seconds for run in runs)


def _speed_with_building(runs: list[_NodeRun], data_bytes: int) -> float:
    """The same from the start of building, which also lists the samples."""
    seconds = sum(run.building_seconds + run.epochs[0].cost.seconds for run in runs)
    return data_bytes / 1e6 / seconds


def _compare_on(bench: Bench, storage: _Storage, local: Data) -> None:
    turns: dict[str, Callable[[], Any]] = {}
    for is_training, num_nodes in itertools.product((True, False), _NUMS_OF_NODES):
        name = f"{'training' if is_training else 'evaluation'} on {num_nodes}"
        if bench.wants(name):
            turns[name] = functools.partial(
                _run_nodes, bench, storage, local, is_training, num_nodes
            )
    counters = [*storage.counters, _BY_STATS]
    data_bytes = local.stored_bytes(PLAIN)
    results = bench.take_turns({"link": storage.measure_bytes_per_second} | turns)
    link_speeds = [speed / 1e6 for speed in results.pop("link")]
    with table(
        f"{_EPOCHS} epochs with `cache=folder` from {storage.title}: "
        "bytes over the data's (target: at most 1.05), and speed",
        "Work and nodes",
        *counters,
        "First epoch, MB/s",
        "The link",
        "Share of that (target: 90%)",
        "With the building of the loader",
    ):
        for name, rounds in results.items():
            factors = []
            for counter in counters:
                fetched = [sum(run.fetched_bytes[counter] for run in runs) for runs in rounds]
                factors.append(spread(count / data_bytes for count in fetched))
            speeds = [_first_speed(runs, data_bytes) for runs in rounds]
            speeds_with_building = [_speed_with_building(runs, data_bytes) for runs in rounds]
            print_row(
                name,
                *factors,
                median(speeds),
                median(link_speeds),
                ratio(speeds, link_speeds, ".0%"),
                ratio(speeds_with_building, link_speeds, ".0%"),
            )


def compare(bench: Bench) -> None:
    """On the mount if there is one, and otherwise behind the limited link."""
    library = bench.args.link_library
    if not (library or bench.args.mount):
        print("Staging was left out: see --link-library and --mount.\n")
        return
    data = bench.prepare(NETCDF)
    with contextlib.ExitStack() as stack:
        if bench.args.mount:
            storage = stack.enter_context(_on_mount(bench, data))
        else:
            speed = bench.args.link_speed
            storage = _Storage(f"a link of {speed} MB/s to each node", data, {}, speed)
        if library:
            storage.counters[_BY_LIBRARY] = _count_in_library
            launcher = _launch_with_library(library, storage)
            bench = bench._replace(launcher=stack.enter_context(contextlib.closing(launcher)))
        _compare_on(bench, storage, data)
