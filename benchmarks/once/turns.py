"""Runs contenders in turn, each time in a fresh process, and prints their figures."""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import re
import statistics
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import numpy as np

from benchmarks.child import Child
from benchmarks.once.data import Data
from benchmarks.timing import print_row

Name = TypeVar("Name", bound=Hashable)
Result = TypeVar("Result")

CORES = len(os.sched_getaffinity(0))


class Launcher:
    """Forks fresh processes from one that has only imported the loader, which takes seconds."""

    def __init__(self, **variables: str) -> None:
        with mock.patch.dict(os.environ, variables):
            self._parent = Child()
        self._parent.call(_import_loader)

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return self._parent.call(_call_in_fork, function, arguments)

    def close(self) -> None:
        self._parent.close()


def _import_loader() -> None:
    importlib.import_module("dali_cosmo.torch")


def _call_in_fork(function: Callable[..., Result], arguments: Sequence[Any]) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def kept_by_loader(kind: str) -> Path:
    """The folder in which the loader keeps one kind of thing between runs."""
    return Path(os.environ["XDG_CACHE_HOME"], "dali_cosmo", kind)


class Bench(NamedTuple):
    """What every work is given: the command line, the folder for its data, and a launcher."""

    args: argparse.Namespace
    folder: Path
    launcher: Launcher

    def wants(self, case: str) -> bool:
        return bool(re.search(self.args.cases, case))

    def prepare(self, data: Data) -> Data:
        """The data at the size that was asked for, with its files written."""
        if self.args.small:
            data = data.small()
        return data.written_in(self.folder)

    def prepare_wanted(self, all_data: Iterable[Data]) -> list[Data]:
        return [self.prepare(data) for data in all_data if self.wants(data.name)]

    def take_turns(self, turns: Mapping[Name, Callable[[], Result]]) -> dict[Name, list[Result]]:
        """Each turn's result in each round."""
        results: dict[Name, list[Result]] = {name: [] for name in turns}
        for _ in range(self.args.rounds):
            for name, turn in turns.items():
                results[name].append(_without_compiling(turn))
        return results


def make_parser(
    works: Collection[str], description: str | None, gigabytes: int, rounds: int
) -> argparse.ArgumentParser:
    """Make a parser with the options that `run_works` and `Bench` need."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--works", nargs="+", choices=works, default=list(works))
    parser.add_argument(
        "--cases", type=re.compile, default="", help="a regular expression for the rows' names"
    )
    parser.add_argument(
        "--data", type=Path, default=Path("data"), help=f"for {gigabytes} GB of files"
    )
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--small", action="store_true", help="tiny data, to see that it runs")
    return parser


def run_works(
    works: Mapping[str, Callable[[Bench], None]], args: argparse.Namespace, name: str
) -> None:
    """Run those of the works that the command line asks for, with their data in a named folder."""
    folder = args.data.resolve() / name
    # The search for `focus` is timed by removing what it has saved, so spare the user's cache.
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if args.small:
        folder /= "small"
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(Launcher()) as launcher:
        for work in args.works:
            works[work](Bench(args, folder, launcher))


def _without_compiling(turn: Callable[[], Result]) -> Result:
    """Take a turn, and take it again if it had to compile a kernel."""
    kernels_before = set(kept_by_loader("kernels").rglob("*"))
    result = turn()
    if set(kept_by_loader("kernels").rglob("*")) <= kernels_before:
        return result
    return turn()


@contextlib.contextmanager
def table(title: str, *columns: str) -> Iterator[None]:
    """Print the head of a Markdown table, whose rows are printed within."""
    print(f"## {title}\n")
    print_row(*columns)
    print("|---|" + "--:|" * (len(columns) - 1), flush=True)
    yield
    print()


def median(values: Iterable[float], form: str = ",.0f") -> str:
    return format(statistics.median(values), form)


def spread(values: Iterable[float], form: str = ".2f") -> str:
    """The median of the rounds and, if there are several, their range."""
    rounds = list(values)
    if len(rounds) == 1:
        return median(rounds, form)
    return f"{median(rounds, form)} ({min(rounds):{form}}-{max(rounds):{form}})"


def ratio(numerators: Sequence[float], denominators: Sequence[float], form: str = ".2f") -> str:
    """The spread of the ratios within each round, since a machine's speed drifts between them."""
    return spread(np.divide(numerators, denominators), form)
