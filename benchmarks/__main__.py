"""Runs the cases beside their peers and the hardware's limits, alone or on each rank."""

import argparse
import contextlib
import os
import re
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import limits, measure, report, stock_dali
from benchmarks.cases import CASES, GPU_CASES, SLOW_STORAGE_CASES, prepared
from benchmarks.child import Child
from benchmarks.contender import Setup
from benchmarks.entries import BASELINES, Entry, list_entries, list_entries_on_slow_storage
from dali_cosmo._graph.cuda import gpu_count
from dali_cosmo._loader.distributed import node, ranks
from dali_cosmo._loader.distributed.devices import choose_gpu

NOT_IN_TORCH = "JAX|Grain|TensorFlow|tf.data"
DRAWS_BETWEEN_RANKS = 10**6 + 1


class Measured(NamedTuple):
    """What is known of one contender so far."""

    best_setting: Any
    rate_of_setting: dict[Any, float]  # empty if it has only one setting
    peak_memory_bytes: float
    rounds: list[measure.Timing]


def gather_from_ranks(value: Any) -> list[Any]:
    """Gather a value from every rank. It is also a barrier, so the ranks are timed together."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_initialized()):
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def choose_entries(setup: Setup, args: argparse.Namespace) -> dict[str, Entry]:
    """The contenders that the command line asks for."""
    if args.slow_storage:
        entries = list_entries_on_slow_storage(setup)
    else:
        entries = list_entries(setup)
    if args.cold:
        entries["limit: sequential read"] = Entry(limits.sequential_read, [None])
    if args.against:
        our_name, our_entry = next(iter(entries.items()))
        other_entry = our_entry._replace(checkout=args.against.resolve())
        entries[f"{our_name}, {args.against.name}"] = other_entry
    return {name: entry for name, entry in entries.items() if re.search(args.contenders, name)}


def import_torch_in_children(entries: dict[str, Entry], children: dict[str, Child]) -> None:
    """Import in all at once: it takes seconds in each child, and time on a GPU is scarce."""
    in_torch = []
    for name, entry in entries.items():
        if not entry.checkout and not re.search(NOT_IN_TORCH, name):
            in_torch.append(children[name])
    with ThreadPoolExecutor(len(entries)) as pool:
        list(pool.map(lambda child: child.call(measure.import_torch), in_torch))


def time_on_all_ranks(
    child: Child, entry: Entry, setup: Setup, setting: Any, seconds: float | None
) -> measure.Timing:
    """Time a contender on every rank at once: the sum of the rates, and the mean CPU time."""
    gather_from_ranks(None)
    timing = child.call(measure.clock, entry.contender, setup, setting, seconds)
    rates, cpu_times = zip(*gather_from_ranks(timing), strict=True)
    return measure.Timing(sum(rates), statistics.mean(cpu_times))


def tune_and_check(child: Child, entry: Entry, setup: Setup, seconds: float) -> Measured:
    """Find a contender's best setting, and with it check its values and measure its memory."""
    rate_of_setting = {}
    if len(entry.settings) > 1:
        for setting in entry.settings:
            timing = time_on_all_ranks(child, entry, setup, setting, seconds)
            rate_of_setting[setting] = timing.samples_per_second
    best_setting = max(entry.settings, key=lambda setting: rate_of_setting.get(setting, 0))
    peak_memory = child.call(measure.check, entry.contender, setup, best_setting)
    return Measured(best_setting, rate_of_setting, peak_memory, rounds=[])


def run_case(setup: Setup, args: argparse.Namespace) -> Iterator[list[report.Row]]:
    """Time the contenders in turn. After each timing, yield all the case's rows so far."""
    entries = choose_entries(setup, args)
    seconds = None if args.cold else args.seconds
    measured: dict[str, Measured] = {}
    with contextlib.ExitStack() as stack:
        children = {}
        for name, entry in entries.items():
            children[name] = stack.enter_context(contextlib.closing(Child(entry.checkout)))
        if setup.gpu is not None:
            import_torch_in_children(entries, children)
        for _ in range(args.rounds):
            for name, entry in entries.items():
                child = children[name]
                if name not in measured:
                    print(f"{setup.case.name}: preparing {name}", file=sys.stderr)
                    measured[name] = tune_and_check(child, entry, setup, args.seconds / 2)
                setting = measured[name].best_setting
                timing = time_on_all_ranks(child, entry, setup, setting, seconds)
                measured[name].rounds.append(timing)
                yield make_rows(setup, measured)


def make_rows(setup: Setup, measured: dict[str, Measured]) -> list[report.Row]:
    """One row of results for each contender."""
    rates = {}
    for name, result in measured.items():
        rates[name] = [timing.samples_per_second for timing in result.rounds]
    medians = {name: statistics.median(rates[name]) for name in rates}
    baseline = max(medians.get(name, 0) for name in BASELINES)
    stored_bytes = limits.stored_bytes(setup)
    rows = []
    for name, result in measured.items():
        tried = {describe_setting(key): rate for key, rate in result.rate_of_setting.items()}
        cpu_times = [timing.cpu_ms_per_sample for timing in result.rounds]
        row = {
            "case": setup.case.name,
            "contender": name,
            "setting": describe_setting(result.best_setting),
            "tried": tried,
            "rounds": rates[name],
            "samples_per_second": medians[name],
            "ratio": medians[name] / baseline if baseline else None,
            "stored_gb_per_second": medians[name] * stored_bytes / 1e9,
            "cpu_ms_per_sample": statistics.median(cpu_times),
            "peak_memory_gb": result.peak_memory_bytes / 1e9,
        }
        rows.append(row)
    return rows


def describe_setting(setting: Any) -> str:
    if isinstance(setting, tuple):
        return ", ".join(map(describe_setting, setting))
    if isinstance(setting, int):
        return f"{setting} workers"
    return setting or ""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES | GPU_CASES)}"
    )
    parser.add_argument("--contenders", default="", help="a regular expression for their names")
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: a GPU if there is one")
    parser.add_argument("--cold", action="store_true", help="drop the files from the page cache")
    parser.add_argument(
        "--slow-storage",
        action="store_true",
        help=f"for --data on a network file system: the cases {', '.join(SLOW_STORAGE_CASES)}",
    )
    parser.add_argument("--against", type=Path, help="another checkout, whose loader is timed too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of each timing")
    parser.add_argument("--small", action="store_true", help="tiny samples, to see that it runs")
    parser.add_argument("--no-charts", action="store_true")
    parser.add_argument("--data", type=Path, default=Path("data"), help="for 25 GB of files")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    cases = SLOW_STORAGE_CASES if args.slow_storage else CASES
    unknown = set(args.cases) - set(cases) - set(GPU_CASES)
    if unknown:
        parser.error(f"no such case: {', '.join(unknown)}")
    args.cases = args.cases or list(cases)
    return args


def write_files(name: str, args: argparse.Namespace) -> None:
    """Write a case's files, and the copies for DALI's own reader if that is timed."""
    case = prepared(name, args.data.resolve(), args.small)
    if re.search(args.contenders, "DALI, .npy") and case.is_plain and not args.slow_storage:
        stock_dali.convert_to_npy(case)
    os.sync()


def main() -> None:
    args = parse_arguments()
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    rank = ranks.detect(None, None)
    gpus = gpu_count()
    place = node.find_place(rank, gpus)
    gpu = choose_gpu(args.device, place.local_id, gpus, range(gpus))
    cores = node.default_threads(place)
    if rank.num_shards > 1:
        import torch.distributed

        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # srun, on one node, sets none
        os.environ.setdefault("MASTER_PORT", "29517")
        torch.distributed.init_process_group("gloo", rank=rank.shard_id, world_size=rank.num_shards)
    about = report.describe_machine() | {
        "device": "cpu" if gpu is None else "gpu",
        "ranks": rank.num_shards,
        "page cache": "dropped" if args.cold else "warm",
    }
    is_first_rank = rank.shard_id == 0
    rows: list[report.Row] = []
    for name in args.cases:
        if is_first_rank:
            write_files(name, args)
        gather_from_ranks(None)
        case = prepared(name, args.data.resolve(), args.small)
        setup = Setup(case, gpu, cores, first=rank.shard_id * DRAWS_BETWEEN_RANKS)
        earlier_rows = rows
        for case_rows in run_case(setup, args):
            rows = earlier_rows + case_rows
            if is_first_rank:
                report.write(args.out, about, rows)
    if is_first_rank:
        print(f"{report.format_table(rows)}\n\n{report.format_facts(about)}")
        if not args.no_charts:
            report.draw_charts(args.out, rows)


if __name__ == "__main__":
    main()
