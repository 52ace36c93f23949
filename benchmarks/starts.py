"""The seconds from building a loader to its first batch, each time in a new process."""

import argparse
import collections
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import scale
from benchmarks.cases import prepared
from benchmarks.child import list_checkouts, run_for_number
from benchmarks.measure import fill_page_cache
from benchmarks.timing import print_row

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


def time_start(checkout: Path, cache: str, spec: dict[str, Any], batch_size: int = 4) -> float:
    return run_for_number(_PROGRAM, checkout, [spec, batch_size], XDG_CACHE_HOME=cache)


def time_compiling(checkouts: Sequence[Path], folder: Path) -> None:
    """Time starts that compile kernels.

    The first layout meets an empty cache folder, and each other one what those before it left.
    """
    first_case, *other_cases = [prepared(name, folder, is_small=False) for name in _LAYOUTS]
    case_of_row = {"First start, cosmoflow": first_case}
    for case in other_cases:
        case_of_row[f"A new layout, {case.name}"] = case
    case_of_row["Later start, cosmoflow"] = first_case

    times: dict[tuple[str, Path], list[float]] = collections.defaultdict(list)
    for _ in range(_ROUNDS):
        for checkout in checkouts:
            with tempfile.TemporaryDirectory() as cache:
                for row, case in case_of_row.items():
                    fill_page_cache(case)
                    seconds = time_start(checkout, cache, case.spec(), case.batch_size)
                    times[row, checkout].append(seconds)
    for row in case_of_row:
        _print_medians(row, [times[row, checkout] for checkout in checkouts])


def time_scanning(checkouts: Sequence[Path], title: str, spec: dict[str, Any]) -> None:
    """Time a first start, which scans the files, and later ones, which find the saved catalog."""
    times_by_checkout: list[list[float]] = [[] for _ in checkouts]
    with tempfile.TemporaryDirectory() as caches:
        for _ in range(1 + _ROUNDS):
            for number, checkout in enumerate(checkouts):
                times_by_checkout[number].append(time_start(checkout, f"{caches}/{number}", spec))
    _print_medians(f"First start, {title}", [times[:1] for times in times_by_checkout])
    _print_medians(f"Later start, {title}", [times[1:] for times in times_by_checkout])


def _print_medians(row: str, times_by_checkout: list[list[float]]) -> None:
    print_row(row, *(f"{statistics.median(times):.2f}" for times in times_by_checkout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--against", type=Path, help="another checkout, which is timed too")
    args = parser.parse_args()
    folder = args.data.resolve()
    checkouts = list_checkouts(args.against)
    print(f"| | {' | '.join(checkout.name for checkout in checkouts)} |")
    print("|---|" + "--:|" * len(checkouts))
    time_compiling(checkouts, folder)
    time_scanning(checkouts, "20,000 files", scale.spec_of_many_files(folder / "many"))
    time_scanning(checkouts, "50,000 groups", scale.spec_of_many_groups(folder / "groups.h5"))


if __name__ == "__main__":
    main()
