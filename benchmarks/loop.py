"""A training loop's view: time to the first batch, time spent waiting, and memory."""

import contextlib
import itertools
import os
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.case import Case
from benchmarks.cases import CASES, prepared
from benchmarks.child import Child
from benchmarks.measure import fill_page_cache, peak_memory
from benchmarks.timing import data_folder, endless

PREFETCH = 2
SHARE_WITH_GIL = 0.2
ROUNDS, SECONDS = 5, 1


def training_step(duration: float) -> None:
    """Imitate a training step: hold the GIL, as launching GPU kernels does, and then wait."""
    started = time.perf_counter()
    while time.perf_counter() - started < SHARE_WITH_GIL * duration:
        pass
    time.sleep(max(0, started + duration - time.perf_counter()))


def first_batch_and_wait(case: Case) -> tuple[float, float, float]:
    """Give the seconds to the first batch, the seconds per step, and the share spent waiting."""
    from dali_cosmo.torch import Loader

    fill_page_cache(case)
    started = time.perf_counter()
    with Loader(case.spec(), case.batch_size) as loader:
        batches = endless(loader)
        next(batches)
        first = time.perf_counter() - started

        def run(step: float) -> dict[str, float]:
            for _ in itertools.islice(batches, 2 * PREFETCH):  # use up the batches read ahead
                training_step(step)
            before, end = loader.stats(), time.perf_counter() + SECONDS
            while time.perf_counter() < end:
                next(batches)
                training_step(step)
            return {key: value - before[key] for key, value in loader.stats().items()}

        run(0)
        steps, shares = [], []
        for _ in range(ROUNDS):
            alone = run(0)
            steps.append(1.25 * alone["elapsed_seconds"] / alone["batches"])
            spent = run(steps[-1])
            shares.append(spent["wait_seconds"] / spent["elapsed_seconds"])
        return first, statistics.median(steps), statistics.median(shares)


def memory(spec: dict[str, Any], batch_size: int) -> tuple[float, int]:
    from dali_cosmo.torch import Loader

    with peak_memory() as peak, Loader(spec, batch_size, prefetch=PREFETCH) as loader:
        for batch in itertools.chain(loader, loader):
            size = sum(tensor.nbytes for tensor in batch.values())
    return peak[0], size


def tenfold(case: Case, folder: Path) -> dict[str, Any]:
    """A spec with ten times the data: ten links to each file, which count as separate files."""
    spec, paths = case.spec(), case.data_files()
    folder.mkdir(exist_ok=True)
    links = {folder / f"{copy}-{path.name}": path for copy in range(10) for path in paths}
    for link, path in links.items():
        if not link.exists():
            os.symlink(path, link)
    return {**spec, "files": list(links), "splits": None}


def in_new_process(*call: Any) -> Any:
    with contextlib.closing(Child()) as child:
        return child.call(*call)


def main() -> None:
    folder = data_folder(__doc__)
    print(
        "| Case | First batch, s | Step, ms | Waiting | Peak GB | With 10 times the data | Bound |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in CASES:
        case = prepared(name, folder, False)
        peak, batch = in_new_process(memory, case.spec(), case.batch_size)  # also compiles kernels
        larger, _ = in_new_process(memory, tenfold(case, folder / "tenfold"), case.batch_size)
        first, step, waiting = in_new_process(first_batch_and_wait, case)
        sizes = " | ".join(f"{n / 1e9:.2f}" for n in (peak, larger, (PREFETCH + 4) * batch + 1e9))
        print(f"| {name} | {first:.2f} | {1e3 * step:.1f} | {waiting:.1%} | {sizes} |")


if __name__ == "__main__":
    main()
