"""What the smaller benchmarks share."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any


def parse_data_folder(description: str | None) -> Path:
    """Parse a command line that has only `--data`, and make that folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("data"))
    folder: Path = parser.parse_args().data.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    """A loader's batches, epoch after epoch."""
    return itertools.chain.from_iterable(itertools.repeat(loader))


def time_call(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def median_seconds(works: dict[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """The median seconds of each function. They run in turn, after one round of warming up."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(1 + rounds):
        for name, work in works.items():
            times[name].append(time_call(work))
    return {name: statistics.median(times[name][1:]) for name in works}


def print_row(*cells: str) -> None:
    """Print a row of a Markdown table."""
    print(f"| {' | '.join(cells)} |", flush=True)
