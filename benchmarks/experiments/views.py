"""What `views="all"` reads, as the system counts it, and how fast it makes its rows."""

import functools

from benchmarks.experiments import contenders
from benchmarks.experiments.data import CUBES, MAPS, Samples
from benchmarks.once.epochs import Cost
from benchmarks.once.turns import Bench, median, ratio, spread, table
from benchmarks.timing import print_row

_ALL_VIEWS = {"views": "all", "train": False}
_SMALL_CUBES = CUBES._replace(name="64³ cubes", count=96, side=64, batch_size=48)


def _count_reads(samples: Samples, engine: str) -> float:
    """The bytes that a second pass reads, over those of the samples."""
    options = {"mmap": False, "cache": None, "engine": engine, **_ALL_VIEWS}
    with contenders.make_loader(samples, "npy", **options) as loader:
        for _ in range(2):
            start = Cost.so_far()
            for _ in loader:
                pass
        return start.since().bytes_read / (samples.count * samples.values(0).nbytes)


def compare(bench: Bench) -> None:
    with table(
        '`views="all"`',
        "Samples",
        "Reads of each (target: 1)",
        'With `engine="dali"`',
        "Rows/s",
        "Over training, with one view",
        "Over `DataLoader`",
    ):
        for samples in (MAPS, _SMALL_CUBES):
            if not bench.wants(samples.name):
                continue
            samples = samples.prepared(bench, "npy")
            count_reads = functools.partial(bench.launcher.call, _count_reads)
            results = bench.take_turns(
                {
                    "reads": functools.partial(count_reads, samples, "fused"),
                    "all": contenders.turn_of_ours(bench, samples, "npy", **_ALL_VIEWS),
                    "one": contenders.turn_of_ours(bench, samples, "npy"),
                    "peer": contenders.turn_of_best_dataloader(bench, samples, "npy"),
                }
            )
            print_row(
                samples.name,
                spread(results["reads"]),
                f"{count_reads(samples, 'dali'):.2f}",
                median(results["all"]),
                ratio(results["all"], results["one"]),
                ratio(results["all"], results["peer"], ".1f"),
            )
