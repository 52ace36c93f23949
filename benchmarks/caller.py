"""The CPU time that the training loop's own thread spends on a batch that comes through DALI."""

import argparse
import statistics
from pathlib import Path

from benchmarks.cases import CASES, prepared
from benchmarks.child import list_checkouts, run_for_number
from benchmarks.timing import print_row

_ROUNDS = 3
# Each step lasts until the loader is idle, so that the next batch is there already.
# It runs in older checkouts too, so it imports nothing from the benchmarks.
_PROGRAM = """
import itertools, json, statistics, sys, time
from dali_cosmo.torch import Loader

with Loader(*json.load(sys.stdin), engine="dali") as loader:
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    spent = []
    for _ in range(16):
        started = time.thread_time()
        batch = next(batches)
        spent.append(time.thread_time() - started)
        before = -1
        while time.process_time() - before > 0.002:
            before = time.process_time()
            time.sleep(0.01)
print(1e3 * statistics.median(spent[4:]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--against", type=Path, help="another checkout, which is timed too")
    args = parser.parse_args()
    checkouts = list_checkouts(args.against)
    print_row("ms", *(checkout.name for checkout in checkouts))
    print("|---|" + "--:|" * len(checkouts))
    for name in args.cases:
        case = prepared(name, args.data.resolve(), is_small=False)
        arguments = [case.spec(), case.batch_size]
        rounds = []
        for _ in range(_ROUNDS):
            rounds.append([run_for_number(_PROGRAM, checkout, arguments) for checkout in checkouts])
        medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
        print_row(name, *(f"{median:.2f}" for median in medians))


if __name__ == "__main__":
    main()
