"""Runs the cases beside their peers and the hardware's limits, alone or on each rank."""

import argparse
import contextlib
import importlib.util
import os
import re
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import grain_peers, limits, measure, ours, peers, report, stock_dali, well
from benchmarks.cases import CASES, GPU_CASES, SLOW_STORAGE_CASES, prepared
from benchmarks.child import Child
from benchmarks.contender import Setup, has_jax_for_gpus
from dali_cosmo._graph.cuda import gpu_count
from dali_cosmo._loader.distributed import node, ranks
from dali_cosmo._loader.distributed.devices import choose_gpu

BASELINES = (
    "DataLoader",
    "DataLoader, torch in workers",
    "DataLoader, torch in the loop",
    "the-well",
)
NOT_IN_TORCH = "JAX|Grain|TensorFlow|tf.data"
WORKERS_ON_SLOW_STORAGE = 8


class Entry(NamedTuple):
    contender: measure.Contender
    settings: list[Any]
    checkout: Path | None = None


def entries(setup: Setup) -> dict[str, Entry]:
    cores, name = setup.cores, setup.case.name
    workers = [0, cores, 2 * cores] if cores <= 2 else [cores // 2, cores]
    routes = ["warp_affine", "transposes"] if setup.case.symmetric_axes else ["plain"]
    found = {
        "dali_cosmo": Entry(ours.in_torch, [None]),
        "dali_cosmo, mmap=False": Entry(ours.unmapped, [None]),
        "dali_cosmo, DALI's iterator": Entry(ours.through_dalis_iterator, [None]),
        **hardware_limits(setup),
        "DataLoader": Entry(peers.dataloader, workers),
    }
    if setup.case.is_plain:
        found |= {
            "DataLoader, torch in workers": Entry(peers.dataloader_with_torch_in_workers, workers),
            "DataLoader, torch in the loop": Entry(peers.dataloader_with_torch_in_loop, workers),
            "DALI, external source": Entry(
                stock_dali.external_source, [(cores, r) for r in routes]
            ),
            "DALI, .npy": Entry(stock_dali.npy_reader, routes),
        }
    if name == "well" and importlib.util.find_spec("the_well"):
        found["the-well"] = Entry(well.own_loader, sorted({1, *workers}))
    if name == "nyx":
        found["DataLoader, from RAM"] = Entry(peers.dataloader_from_ram, workers)
    if importlib.util.find_spec("tensorflow"):
        found["dali_cosmo, TensorFlow"] = Entry(ours.in_tensorflow, [None])
        found["tf.data"] = Entry(peers.tf_data, workers)
    has_grain = name == "cosmoflow" and importlib.util.find_spec("grain")
    runs_jax = has_grain if setup.gpu is None else has_jax_for_gpus()
    if runs_jax:
        found["dali_cosmo, JAX"] = Entry(ours.in_jax, [None])
    if runs_jax and has_grain:
        found["Grain"] = Entry(grain_peers.with_numpy, grain_peers.settings(cores))
        found["Grain, JAX in the loop"] = Entry(
            grain_peers.with_jax_in_loop, grain_peers.settings(cores)
        )
    found["dali_cosmo, host feed"] = Entry(ours.host_feed, [None])
    return found


def hardware_limits(setup: Setup) -> dict[str, Entry]:
    found = {
        "limit: copy of the samples": Entry(limits.sample_copy, ["NumPy", "streaming"]),
        "limit: memory copy": Entry(limits.memory_copy, [None]),
    }
    if setup.gpu is None:
        found["limit: least memory traffic"] = Entry(limits.least_traffic, [None])
    else:
        found["limit: host to device"] = Entry(limits.host_to_device, [None])
        found["limit: copy and send"] = Entry(limits.copy_and_send, [None])
    if setup.case.fresh().compressed_chunks():
        found["limit: decoding alone"] = Entry(limits.decoding, [None])
    return found


def entries_on_slow_storage(setup: Setup) -> dict[str, Entry]:
    loaders = {name: entry for name, entry in entries(setup).items() if name in BASELINES}
    return {
        "dali_cosmo, mmap=False": Entry(ours.unmapped, [None]),
        **{name: e._replace(settings=[WORKERS_ON_SLOW_STORAGE]) for name, e in loaders.items()},
    }


def from_all_ranks(value: Any) -> list[Any]:
    """Gather a value from every rank. It is also a barrier, so the ranks are timed together."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_initialized()):
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Measured(NamedTuple):
    """What is known of one contender so far."""

    setting: Any  # its best
    tried: dict[Any, float]  # the rate of each setting, if it has several
    memory: float
    rounds: list[measure.Timing]


def run_case(setup: Setup, args: argparse.Namespace) -> Iterator[list[dict[str, Any]]]:
    """Gives all the case's rows so far, after each timing."""
    offered = entries_on_slow_storage(setup) if args.slow_storage else entries(setup)
    if args.cold:
        offered["limit: sequential read"] = Entry(limits.sequential_read, [None])
    if args.against:
        name, own = next(iter(offered.items()))
        offered[f"{name}, {args.against.name}"] = own._replace(checkout=args.against.resolve())
    chosen = {name: e for name, e in offered.items() if re.search(args.contenders, name)}
    measured: dict[str, Measured] = {}
    with contextlib.ExitStack() as stack:
        children = {
            name: stack.enter_context(contextlib.closing(Child(entry.checkout)))
            for name, entry in chosen.items()
        }
        if setup.gpu is not None:  # time there is scarce, and this takes seconds in each child
            in_torch = [
                children[name]
                for name, entry in chosen.items()
                if not (entry.checkout or re.search(NOT_IN_TORCH, name))
            ]
            with ThreadPoolExecutor(len(chosen)) as pool:
                list(pool.map(lambda child: child.call(measure.import_torch), in_torch))

        def clock(name: str, setting: Any, seconds: float | None) -> measure.Timing:
            from_all_ranks(None)
            own = children[name].call(
                measure.clock, chosen[name].contender, setup, setting, seconds
            )
            rates, cpu = zip(*from_all_ranks(own), strict=True)
            return measure.Timing(sum(rates), statistics.mean(cpu))

        def prepare(name: str) -> Measured:
            print(f"{setup.case.name}: preparing {name}", file=sys.stderr)
            contender, settings, _ = chosen[name]
            tried = {s: clock(name, s, args.seconds / 2)[0] for s in settings if len(settings) > 1}
            best = max(settings, key=lambda setting: tried.get(setting, 0))
            memory = children[name].call(measure.check, contender, setup, best)
            return Measured(best, tried, memory, rounds=[])

        for _ in range(args.rounds):
            for name in chosen:
                if name not in measured:
                    measured[name] = prepare(name)
                timing = clock(name, measured[name].setting, None if args.cold else args.seconds)
                measured[name].rounds.append(timing)
                yield rows_of(setup, measured)


def rows_of(setup: Setup, measured: dict[str, Measured]) -> list[dict[str, Any]]:
    rates = {
        name: [timing.samples_per_second for timing in found.rounds]
        for name, found in measured.items()
    }
    medians = {name: statistics.median(rates[name]) for name in rates}
    baseline = max(medians.get(name, 0) for name in BASELINES)
    stored_bytes = limits.stored_bytes(setup)
    return [
        {
            "case": setup.case.name,
            "contender": name,
            "setting": _describe(found.setting),
            "tried": {_describe(setting): rate for setting, rate in found.tried.items()},
            "rounds": rates[name],
            "samples_per_second": medians[name],
            "ratio": medians[name] / baseline if baseline else None,
            "stored_gb_per_second": medians[name] * stored_bytes / 1e9,
            "cpu_ms_per_sample": statistics.median(t.cpu_ms_per_sample for t in found.rounds),
            "peak_memory_gb": found.memory / 1e9,
        }
        for name, found in measured.items()
    ]


def _describe(setting: Any) -> str:
    if isinstance(setting, tuple):
        return ", ".join(map(_describe, setting))
    return f"{setting} workers" if isinstance(setting, int) else setting or ""


def main() -> None:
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
    if unknown := set(args.cases) - set(cases) - set(GPU_CASES):
        parser.error(f"no such case: {', '.join(unknown)}")

    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    rank = ranks.detect(None, None)
    place = node.place_of(rank, gpus := gpu_count())
    gpu = choose_gpu(args.device, place.local_id, gpus, range(gpus))
    cores = node.default_threads(place)
    if rank.num_shards > 1:
        import torch.distributed

        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # srun, on one node, sets none
        os.environ.setdefault("MASTER_PORT", "29517")
        torch.distributed.init_process_group("gloo", rank=rank.shard_id, world_size=rank.num_shards)
    about = report.machine() | {
        "device": "cpu" if gpu is None else "gpu",
        "ranks": rank.num_shards,
        "page cache": "dropped" if args.cold else "warm",
    }
    rows: list[dict[str, Any]] = []
    for name in args.cases or cases:
        if rank.shard_id == 0:
            case = prepared(name, args.data.resolve(), args.small)
            if re.search(args.contenders, "DALI, .npy") and case.is_plain and not args.slow_storage:
                stock_dali.convert_to_npy(case)
            os.sync()
        from_all_ranks(None)
        case = prepared(name, args.data.resolve(), args.small)
        setup = Setup(case, gpu, cores, rank.shard_id * 10**6 + rank.shard_id)
        of_earlier_cases = rows
        for so_far in run_case(setup, args):
            rows = of_earlier_cases + so_far
            if rank.shard_id == 0:
                report.write(args.out, about, rows)
    if rank.shard_id == 0:
        print(f"{report.table(rows)}\n\n{report.described(about)}")
    if rank.shard_id == 0 and not args.no_charts:
        report.draw_charts(args.out, rows)


if __name__ == "__main__":
    main()
