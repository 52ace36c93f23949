"""`bench`: the rate up to each stage of the loader, and so the stage that costs the most."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dali_cosmo._cli.terminal import say, show_json, show_table, track
from dali_cosmo._graph.lending import LendingPipeline
from dali_cosmo._loader.api.config import LoaderConfig, make_config
from dali_cosmo._loader.lifecycle.footprint import batch_bytes
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._read.routes import obstacle_of, route_of
from dali_cosmo._spec.paths import scheme_of
from dali_cosmo._spec.spec import Spec

Step = Callable[[], object]

_WARM_UP_BATCHES = 4
_LEAST_BATCHES = 8  # well above what is read ahead


@contextlib.contextmanager
def _feed_only(runner: Runner) -> Iterator[Step]:
    stream = runner.stream()
    yield stream.next


@contextlib.contextmanager
def _through_dali(runner: Runner) -> Iterator[Step]:
    stream = runner.stream()
    pipeline = runner.pipeline(stream.next_arrays, LendingPipeline)
    try:
        yield pipeline.run
    finally:
        pipeline._shutdown()


def run(
    path: Path,
    batch_size: int | None,
    options: dict[str, Any],
    seconds: float,
    link: float,
    as_json: bool,
) -> None:
    spec, options = Spec.load(path), {**options, "num_shards": 1}
    if batch_size is None:
        batch_size = min(4, make_config(spec, 1, options).plan.size)
    # This loader stays open throughout, so that the stages share one RAM cache.
    kept = Runner(whole := make_config(spec, batch_size, options))
    stages = {"reading": (_feed_only, "dali" if whole.placement.gpu is None else whole.engine.name)}
    if whole.placement.gpu is None:
        stages["transforming"] = _feed_only, "fused"
    else:
        stages["transfer and transforms on the GPU"] = _through_dali, whole.engine.name
    rates = {}
    # Each stage has its own seed, so that it does not find the last stage's samples in a cache.
    for seed, (name, (start, engine)) in enumerate(track(stages.items(), "Timing", len(stages))):
        runner = Runner(make_config(spec, batch_size, {**options, "engine": engine, "seed": seed}))
        with contextlib.closing(runner), start(runner) as step:
            rates[name] = _rates(runner, step, seconds)
    kept.close()
    costs = [0.0, *(1 / rate["samples_per_second"] for rate in rates.values())]
    limit = list(rates)[max(range(len(rates)), key=lambda at: costs[at + 1] - costs[at])]
    report = {
        **rates[list(rates)[-1]],
        "device": whole.placement.device,
        "threads": whole.placement.threads,
        "link_gb_per_second": link,
        "cores_to_fill_link": link / rates["reading"]["sent_gb_per_core_second"],
        "stages": rates,
        "limited_by": limit,
        "advice": _advice(limit, whole),
    }
    (show_json if as_json else _show)(report)


def _rates(runner: Runner, step: Step, seconds: float) -> dict[str, float]:
    for _ in range(_WARM_UP_BATCHES):
        step()
    prefetcher, batches = runner.prefetcher, 0
    rows, read, started = prefetcher.rows_read, prefetcher.bytes_read, time.perf_counter()
    cpu = time.process_time()
    while batches < _LEAST_BATCHES or time.perf_counter() - started < seconds:
        step()
        batches += 1
    elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu
    sent = batch_bytes(prefetcher.contents.array_specs, prefetcher.rows_read - rows)
    return {
        "samples_per_second": (prefetcher.rows_read - rows) / elapsed,
        "gb_per_second": (prefetcher.bytes_read - read) / elapsed / 1e9,
        "sent_gb_per_core_second": sent / cpu / 1e9,
    }


def _advice(limit: str, config: LoaderConfig) -> str:
    arrays = config.catalog.arrays
    if max(array_spec.nbytes for array_spec in config.outputs) * config.options.batch_size < 2**20:
        return "Batches this small cost mostly overhead; a larger --batch-size is faster."
    if limit != "reading":
        if config.placement.gpu is None:
            return "More cores or `dtype: float16` would help. On a GPU, this work leaves the CPU."
        return "A smaller crop, fewer channels or fewer steps would help."
    if config.options.cache == "ram":
        return "The first epoch fills the cache: time it for longer, with --seconds."
    if slow := next((each for each in arrays if obstacle_of(each)), None):
        return "{} goes through {} ({}). Try --cache ram.".format(slow.name, *route_of(slow))
    if any(scheme_of(array.path) for array in arrays) and not config.options.cache:
        return "The data is fetched anew in each epoch. Try --cache FOLDER."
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
    say(
        "To fill a link of {link_gb_per_second:g} GB/s to a GPU, reading needs "
        "{cores_to_fill_link:,.1f} cores like these, if storage and memory keep up.".format(
            **report
        )
    )
    say(report["advice"])
