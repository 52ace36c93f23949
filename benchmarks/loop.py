"""A training loop's view: time to the first batch, time spent waiting, and memory."""

import itertools
import os
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.case import Case
from benchmarks.cases import CASES, prepared
from benchmarks.child import call_in_new_process
from benchmarks.measure import fill_page_cache, peak_memory
from benchmarks.timing import endless, parse_data_folder

PREFETCH = 2
SHARE_WITH_GIL = 0.2
STEP_OVER_LOADING = 1.25  # a step lasts this many times what the loader alone needs for a batch
ROUNDS = 5
SECONDS = 1


def training_step(duration: float) -> None:
    """Imitate a training step: hold the GIL, as launching GPU kernels does, and then wait."""
    started = time.perf_counter()
    while time.perf_counter() - started < SHARE_WITH_GIL * duration:
        pass
    time.sleep(max(0, started + duration - time.perf_counter()))


def time_training(case: Case) -> tuple[float, float, float]:
    """Give the seconds to the first batch, the seconds per step, and the share spent waiting."""
    from dali_cosmo.torch import Loader

    fill_page_cache(case)
    started = time.perf_counter()
    with Loader(case.spec(), case.batch_size) as loader:
        batches = endless(loader)
        next(batches)
        first_batch_seconds = time.perf_counter() - started

        def run(step: float) -> dict[str, float]:
            """Train with steps of so many seconds, and give the growth of the statistics."""
            for _ in itertools.islice(batches, 2 * PREFETCH):  # use up the batches read ahead
                training_step(step)
            before = loader.stats()
            end = time.perf_counter() + SECONDS
            while time.perf_counter() < end:
                next(batches)
                training_step(step)
            return {key: value - before[key] for key, value in loader.stats().items()}

        run(0)
        steps = []
        shares = []
        for _ in range(ROUNDS):
            alone = run(0)
            steps.append(STEP_OVER_LOADING * alone["elapsed_seconds"] / alone["batches"])
            spent = run(steps[-1])
            shares.append(spent["wait_seconds"] / spent["elapsed_seconds"])
        return first_batch_seconds, statistics.median(steps), statistics.median(shares)


def measure_memory(spec: dict[str, Any], batch_size: int) -> tuple[float, int]:
    """The peak memory over two epochs, and the size of a batch, in bytes."""
    from dali_cosmo.torch import Loader

    with peak_memory() as peak, Loader(spec, batch_size, prefetch=PREFETCH) as loader:
        for batch in itertools.chain(loader, loader):
            size = sum(tensor.nbytes for tensor in batch.values())
    return peak[0], size


def make_tenfold_spec(case: Case, folder: Path) -> dict[str, Any]:
    """A spec with ten times the data: ten links to each file, which count as separate files."""
    folder.mkdir(exist_ok=True)
    links = []
    for copy, path in itertools.product(range(10), case.data_files()):
        link = folder / f"{copy}-{path.name}"
        if not link.exists():
            os.symlink(path, link)
        links.append(link)
    return {**case.spec(), "files": links, "splits": None}


def main() -> None:
    folder = parse_data_folder(__doc__)
    print(
        "| Case | First batch, s | Step, ms | Waiting | Peak GB | With 10 times the data | Bound |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in CASES:
        case = prepared(name, folder, is_small=False)
        # This also compiles the kernels, before anything is timed.
        peak, batch_bytes = call_in_new_process(measure_memory, case.spec(), case.batch_size)
        tenfold_spec = make_tenfold_spec(case, folder / "tenfold")
        tenfold_peak, _ = call_in_new_process(measure_memory, tenfold_spec, case.batch_size)
        first, step, waiting = call_in_new_process(time_training, case)
        bound = (PREFETCH + 4) * batch_bytes + 1e9
        sizes = " | ".join(f"{size / 1e9:.2f}" for size in (peak, tenfold_peak, bound))
        print(f"| {name} | {first:.2f} | {1e3 * step:.1f} | {waiting:.1%} | {sizes} |")


if __name__ == "__main__":
    main()
