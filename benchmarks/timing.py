"""What the smaller benchmarks share."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any


def data_folder(description: str | None) -> Path:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("data"))
    folder: Path = parser.parse_args().data.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    """Its batches, epoch after epoch."""
    return itertools.chain.from_iterable(itertools.repeat(loader))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def medians(works: dict[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """The median seconds of each function. They run in turn, after one round of warming up."""
    turns = [{name: seconds(work) for name, work in works.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(turn[name] for turn in turns[1:]) for name in works}
