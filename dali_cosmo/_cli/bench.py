"""`bench`: the rate up to each stage of the loader, and so the stage that costs the most."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dali_cosmo._cli.terminal import say, show_json, show_table, track
from dali_cosmo._loader.assembly import Assembly
from dali_cosmo._plan.plan import Cursor
from dali_cosmo._spec.spec import Spec

Step = Callable[[], object]

_WARM_UP_BATCHES = 4
_LEAST_BATCHES = 8  # well above what is read ahead


@contextlib.contextmanager
def _feed_only(assembly: Assembly) -> Iterator[Step]:
    stream = assembly.stream(assembly.plan.cursors(Cursor(0, 0)))
    yield stream.next


@contextlib.contextmanager
def _through_dali(assembly: Assembly) -> Iterator[Step]:
    stream = assembly.stream(assembly.plan.cursors(Cursor(0, 0)))
    pipeline = assembly.pipeline(stream.next_arrays, Cursor(0, 0))
    try:
        yield pipeline.run
    finally:
        pipeline._shutdown()


def run(
    path: Path, batch_size: int | None, options: dict[str, Any], seconds: float, as_json: bool
) -> None:
    spec, options = Spec.load(path), {**options, "num_shards": 1}
    if batch_size is None:
        with contextlib.closing(Assembly(spec, 1, options)) as single:
            batch_size = min(4, single.plan.size)
    # This loader stays open throughout, so that the stages share one RAM cache.
    whole = Assembly(spec, batch_size, options)
    stages = {"reading": (_feed_only, "dali" if whole.gpu is None else whole.engine)}
    if whole.gpu is None:
        stages["transforming"] = _feed_only, "fused"
    else:
        stages["transfer and transforms on the GPU"] = _through_dali, whole.engine
    rates = {}
    # Each stage has its own seed, so that it does not find the last stage's samples in a cache.
    for seed, (name, (start, engine)) in enumerate(track(stages.items(), "Timing", len(stages))):
        assembly = Assembly(spec, batch_size, {**options, "engine": engine, "seed": seed})
        with contextlib.closing(assembly), start(assembly) as step:
            rates[name] = _rates(assembly, step, seconds)
    whole.close()
    costs = [0.0, *(1 / rate["samples_per_second"] for rate in rates.values())]
    limit = list(rates)[max(range(len(rates)), key=lambda at: costs[at + 1] - costs[at])]
    report = {
        **rates[list(rates)[-1]],
        "device": "cpu" if whole.gpu is None else f"gpu:{whole.gpu}",
        "threads": whole.threads,
        "stages": rates,
        "limited_by": limit,
        "advice": _advice(limit, whole),
    }
    (show_json if as_json else _show)(report)


def _rates(assembly: Assembly, step: Step, seconds: float) -> dict[str, float]:
    for _ in range(_WARM_UP_BATCHES):
        step()
    feed, batches = assembly.feed, 0
    rows, read, started = feed.rows_read, feed.bytes_read, time.perf_counter()
    while batches < _LEAST_BATCHES or time.perf_counter() - started < seconds:
        step()
        batches += 1
    elapsed = time.perf_counter() - started
    return {
        "samples_per_second": (feed.rows_read - rows) / elapsed,
        "gb_per_second": (feed.bytes_read - read) / elapsed / 1e9,
    }


def _advice(limit: str, assembly: Assembly) -> str:
    arrays = assembly.catalog.arrays
    if max(slot.nbytes for slot in assembly.outputs) * assembly.options.batch_size < 2**20:
        return "Batches this small cost mostly overhead; a larger --batch-size is faster."
    if limit != "reading":
        if assembly.gpu is None:
            return "More cores or `dtype: float16` would help. On a GPU, this work leaves the CPU."
        return "A smaller crop, fewer channels or fewer steps would help."
    if assembly.options.cache == "ram":
        return "The first epoch fills the cache: time it for longer, with --seconds."
    if slow := next((each for each in arrays if each.route.name == "h5py"), None):
        return f"{slow.name} goes through h5py, on one core ({slow.route.reason}). Try --cache ram."
    if any(array.filters for array in arrays):
        return "The data is compressed. Try --cache ram, or more cores."
    return "On a shared file system, try --cache ram or --cache FOLDER."


def _show(report: dict[str, Any]) -> None:
    show_table(
        ("Up to and including", "Samples/s", "Stored GB/s"),
        (
            (name, f"{rate['samples_per_second']:,.1f}", f"{rate['gb_per_second']:.2f}")
            for name, rate in report["stages"].items()
        ),
    )
    say()
    say(
        "{samples_per_second:,.1f} samples/s and {gb_per_second:.2f} GB/s on {device}, with "
        "{threads} threads. The largest cost is {limited_by}.".format(**report)
    )
    say(report["advice"])
