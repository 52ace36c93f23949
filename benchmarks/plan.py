"""The plan alone: what an epoch's start and a step cost, as samples and shards grow."""

import functools
import itertools
import resource
from collections.abc import Iterator

import numpy as np

from benchmarks.timing import median_seconds, time_call
from dali_cosmo._sampling.grids import Grids, Span
from dali_cosmo._sampling.plan import Cursor, Shuffle, TrainingPlan

STEPS = 500
SAMPLES_PER_FILE = 125
BATCH_SIZE = 4
NUM_SYMMETRIES = 48
START = Cursor(3, 0)
SIZES = [(10_000, 2), (10_000, 2048), (10_000_000, 2), (10_000_000, 2048)]  # samples and shards


def make_plan(samples: int, shards: int, shuffle: Shuffle) -> TrainingPlan:
    """The last shard's plan, for crops of 96³ from cubes of 128³."""
    grids = Grids.alike(samples, (Span(128, 96, False),) * 3)
    file_lengths = np.full(samples // SAMPLES_PER_FILE, SAMPLES_PER_FILE)
    shard_id = shards - 1
    seed = 0
    return TrainingPlan(
        grids, None, BATCH_SIZE, shard_id, shards, seed, NUM_SYMMETRIES, {}, shuffle, file_lengths
    )


def start_epoch(samples: int, shards: int, shuffle: Shuffle) -> object:
    return make_plan(samples, shards, shuffle).draw(START)


def draw_steps(plan: TrainingPlan, cursors: Iterator[Cursor]) -> object:
    return [plan.draw(next(cursors)) for _ in range(STEPS)]


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    peak_before = peak_mb()
    loading = time_call(lambda: make_plan(SAMPLES_PER_FILE, 1, "global").draw(Cursor(0, 0)))
    print(f"Loading the kernels: {loading:.2f} s")
    print("| Shuffle | Samples | Shards | Epoch start, ms | Step, µs |\n|---|--:|--:|--:|--:|")
    for shuffle, (samples, shards) in itertools.product(("global", "shard"), SIZES):
        plan = make_plan(samples, shards, shuffle)
        works = {
            "start": functools.partial(start_epoch, samples, shards, shuffle),
            "steps": functools.partial(draw_steps, plan, plan.cursors(START)),
        }
        times = median_seconds(works)
        start_ms = 1e3 * times["start"]
        step_us = 1e6 * times["steps"] / STEPS
        print(f"| {shuffle} | {samples:,} | {shards:,} | {start_ms:.2f} | {step_us:.0f} |")
    print(f"Peak memory grew by {peak_mb() - peak_before:.0f} MB, the kernels included.")


if __name__ == "__main__":
    main()
