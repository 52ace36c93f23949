"""A training loop's view: time to the first batch, time spent waiting, and memory."""

import contextlib
import itertools
import os
import time
from pathlib import Path
from typing import Any

from benchmarks.__main__ import Child
from benchmarks.case import Case
from benchmarks.cases import CASES, prepared
from benchmarks.measure import peak_memory
from benchmarks.timing import data_folder, seconds

PREFETCH = 2
SHARE_WITH_GIL = 0.25


def training_step(duration: float) -> None:
    """Python that holds the GIL, as launching a model's kernels does, and then waits."""
    started = time.perf_counter()
    while time.perf_counter() - started < SHARE_WITH_GIL * duration:
        pass
    time.sleep(max(0, started + duration - time.perf_counter()))


def first_batch_and_wait(case: Case) -> tuple[float, float, int]:
    from dali_cosmo.torch import Loader

    started = time.perf_counter()
    with Loader(case.spec(), case.batch_size) as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        next(batches)
        first = time.perf_counter() - started
        steps = max(60, 3 * len(loader))

        def run(pause: float) -> None:
            for _ in itertools.islice(batches, steps):
                training_step(pause)

        run(0)
        load = seconds(lambda: run(0)) / steps
        before = loader.stats()
        run(1.25 * load)
        spent = {key: value - before[key] for key, value in loader.stats().items()}
        return first, spent["wait_seconds"] / spent["elapsed_seconds"], steps // len(loader)


def memory(spec: dict[str, Any], batch_size: int) -> tuple[float, int]:
    from dali_cosmo.torch import Loader

    with peak_memory() as peak, Loader(spec, batch_size, prefetch=PREFETCH) as loader:
        for batch in itertools.chain(loader, loader):
            size = sum(tensor.nbytes for tensor in batch.values())
    return peak[0], size


def tenfold(case: Case, folder: Path) -> dict[str, Any]:
    """Ten names for each file, which the loader takes for ten files."""
    spec = case.spec()
    folder.mkdir(exist_ok=True)
    paths = spec["files"] if isinstance(spec["files"], list) else [spec["files"]]
    links = {folder / f"{copy}-{path.name}": path for copy in range(10) for path in paths}
    for link, path in links.items():
        if not link.exists():
            os.symlink(path, link)
    return {**spec, "files": list(links)}


def in_new_process(*call: Any) -> Any:
    with contextlib.closing(Child()) as child:
        return child.call(*call)


def main() -> None:
    folder = data_folder(__doc__)
    print("| Case | First batch, s | Waiting | Epochs | Peak GB | With 10 times the data | Bound |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in CASES:
        case = prepared(name, folder, False)
        peak, batch = in_new_process(memory, case.spec(), case.batch_size)  # and compiles
        larger, _ = in_new_process(memory, tenfold(case, folder / "tenfold"), case.batch_size)
        first, waiting, epochs = in_new_process(first_batch_and_wait, case)
        sizes = " | ".join(f"{n / 1e9:.2f}" for n in (peak, larger, (PREFETCH + 4) * batch + 1e9))
        print(f"| {name} | {first:.2f} | {waiting:.1%} | {epochs} | {sizes} |")


if __name__ == "__main__":
    main()
