"""The seconds from building a loader to its first batch, each time in a new process."""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import scale
from benchmarks.cases import prepared
from benchmarks.child import figure_from
from benchmarks.measure import fill_page_cache

_ROUNDS = 3
_LAYOUTS = ("cosmoflow", "nyx", "lightcones", "maps", "deepgalaxy", "well")
_PROGRAM = """
import json, sys, time
from dali_cosmo.torch import Loader
spec, batch_size = json.load(sys.stdin)
started = time.perf_counter()
with Loader(spec, batch_size, device="cpu") as loader:
    next(iter(loader))
    print(time.perf_counter() - started)
"""


def start(checkout: Path, cache: str, spec: dict[str, Any], batch_size: int = 4) -> float:
    return figure_from(_PROGRAM, checkout, [spec, batch_size], XDG_CACHE_HOME=cache)


def compiling(checkouts: Sequence[Path], folder: Path) -> None:
    """The first layout meets an empty cache folder, and each other one what those before left."""
    cases = [prepared(name, folder, False) for name in _LAYOUTS]
    rows = ["First start, cosmoflow", *(f"A new layout, {name}" for name in _LAYOUTS[1:])]
    times = {row: {each: [] for each in checkouts} for row in [*rows, "Later start, cosmoflow"]}
    for _, checkout in itertools.product(range(_ROUNDS), checkouts):
        with tempfile.TemporaryDirectory() as cache:
            for row, case in zip(times, [*cases, cases[0]], strict=True):
                fill_page_cache(case)
                times[row][checkout].append(start(checkout, cache, case.spec(), case.batch_size))
    for row, own in times.items():
        _print(row, own)


def listing(checkouts: Sequence[Path], row: str, spec: dict[str, Any]) -> None:
    times: dict[Path, list[float]] = {each: [] for each in checkouts}
    with tempfile.TemporaryDirectory() as cache:
        for _, (number, checkout) in itertools.product(range(1 + _ROUNDS), enumerate(checkouts)):
            times[checkout].append(start(checkout, f"{cache}/{number}", spec))
    _print(f"First start, {row}", {each: own[:1] for each, own in times.items()})
    _print(f"Later start, {row}", {each: own[1:] for each, own in times.items()})


def _print(row: str, times: dict[Path, list[float]]) -> None:
    cells = (f"{statistics.median(own):.2f}" for own in times.values())
    print(f"| {row} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--against", type=Path, help="another checkout, which is timed too")
    args = parser.parse_args()
    folder, checkouts = (
        args.data.resolve(),
        [Path(__file__).parents[1], *filter(None, [args.against])],
    )
    print(f"| | {' | '.join(each.name for each in checkouts)} |\n|---|{'--:|' * len(checkouts)}")
    compiling(checkouts, folder)
    listing(checkouts, "20,000 files", scale.spec_of_many_files(folder / "many"))
    listing(checkouts, "50,000 groups", scale.spec_of_many_groups(folder / "groups.h5"))


if __name__ == "__main__":
    main()
