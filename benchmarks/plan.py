"""The plan alone: what an epoch's start and a step cost, as samples and shards grow."""

import itertools
import resource

import numpy as np

from benchmarks.timing import medians, seconds
from dali_cosmo._sampling.grids import Grids, Span
from dali_cosmo._sampling.plan import Cursor, Shuffle, TrainingPlan

STEPS = 500


def make_plan(samples: int, shards: int, shuffle: Shuffle) -> TrainingPlan:
    spans, files = (Span(128, 96, False),) * 3, np.full(samples // 125, 125)
    return TrainingPlan(
        Grids.alike(samples, spans), None, 4, shards - 1, shards, 0, 48, {}, shuffle, files
    )


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    before = peak_mb()
    loading = seconds(lambda: make_plan(125, 1, "global").draw(Cursor(0, 0)))
    print(f"Loading the kernels: {loading:.2f} s")
    print("| Shuffle | Samples | Shards | Epoch start, ms | Step, µs |\n|---|--:|--:|--:|--:|")
    sizes = [(10_000, 2), (10_000, 2048), (10_000_000, 2), (10_000_000, 2048)]
    for shuffle, size in itertools.product(("global", "shard"), sizes):
        plan = make_plan(*size, shuffle)
        cursors = plan.cursors(Cursor(3, 0))
        times = medians(
            {
                "start": lambda s=size, kind=shuffle: make_plan(*s, kind).draw(Cursor(3, 0)),
                "steps": lambda p=plan, c=cursors: [p.draw(next(c)) for _ in range(STEPS)],
            }
        )
        start, step = 1e3 * times["start"], 1e6 * times["steps"] / STEPS
        print(f"| {shuffle} | {size[0]:,} | {size[1]:,} | {start:.2f} | {step:.0f} |")
    print(f"Peak memory grew by {peak_mb() - before:.0f} MB, the kernels included.")


if __name__ == "__main__":
    main()
