"""`dali-cosmo bench`: times the loader stage by stage, and names the stage that costs the most.

A stage cannot run without those before it, so each rate is that of the loader up to and including
the stage. A stage's own cost is the time that it adds to a sample.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from dali_cosmo._cli.read_cost import describe_read_cost, summarize_read_cost
from dali_cosmo._cli.terminal import say, show_json, show_table, track
from dali_cosmo._graph.lending import LendingPipeline
from dali_cosmo._loader.api.config import LoaderConfig, make_config
from dali_cosmo._loader.lifecycle.footprint import batch_bytes
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._read.cache.policy import ReadCost
from dali_cosmo._read.routes import obstacle_of, route_of
from dali_cosmo._sampling.plan import Cursor
from dali_cosmo._spec.spec import Spec

_DEFAULT_BATCH_SIZE = 4
_WARM_UP_BATCHES = 4
_MIN_TIMED_BATCHES = 8  # well above what is read ahead
_SMALL_BATCH_BYTES = 2**20
_WASTEFUL_AMPLIFICATION = 2
_GB = 1e9
_READING = "reading"


class _Stage(NamedTuple):
    """A stage of the loader, and how to run the loader no further than it."""

    name: str
    engine: str
    runs_dali_graph: bool


class _Rates(TypedDict):
    """The speed of the loader up to and including one stage."""

    samples_per_second: float
    gb_per_second: float  # as stored
    sent_gb_per_core_second: float  # as written into batches, for each second of CPU time


def run(
    spec_path: Path,
    batch_size: int | None,
    loader_options: dict[str, Any],
    seconds: float,
    link_gb_per_second: float,
    as_json: bool,
) -> None:
    """Time each stage for about `seconds`, and print the report."""
    spec = Spec.load(spec_path)
    options = {**loader_options, "num_shards": 1}
    if batch_size is None:
        epoch_size = make_config(spec, 1, options).plan.num_positions
        batch_size = min(_DEFAULT_BATCH_SIZE, epoch_size)
    config = make_config(spec, batch_size, options)

    stages = _list_stages(config)
    rates: dict[str, _Rates] = {}
    # This runner stays open throughout, so that the stages share one RAM cache.
    with contextlib.closing(Runner(config)) as first_runner:
        read_cost = summarize_read_cost(first_runner)
        # Each stage has its own seed, so that it does not find the last one's samples in a cache.
        for seed, stage in enumerate(track(stages, "Timing", len(stages))):
            stage_options = {**options, "engine": stage.engine, "seed": seed}
            runner = Runner(make_config(spec, batch_size, stage_options))
            with contextlib.closing(runner), _start_stage(runner, stage) as next_batch:
                rates[stage.name] = _measure_rates(runner, next_batch, seconds)

    costliest_stage = _find_costliest_stage(rates)
    report = {
        **rates[stages[-1].name],
        "device": config.placement.device,
        "threads": config.placement.threads,
        "link_gb_per_second": link_gb_per_second,
        "cores_to_fill_link": link_gb_per_second / rates[_READING]["sent_gb_per_core_second"],
        **read_cost,
        "stages": rates,
        "limited_by": costliest_stage,
        "advice": _advise(costliest_stage, config, first_runner.read_cost),
    }
    if as_json:
        show_json(report)
    else:
        _show_report(report)


def _list_stages(config: LoaderConfig) -> list[_Stage]:
    if config.placement.gpu is None:
        return [
            # Without its graph, the "dali" engine only reads.
            _Stage(_READING, engine="dali", runs_dali_graph=False),
            _Stage("transforming", engine="fused", runs_dali_graph=False),
        ]
    engine = config.engine.name
    return [
        _Stage(_READING, engine, runs_dali_graph=False),
        _Stage("transfer and transforms on the GPU", engine, runs_dali_graph=True),
    ]


@contextlib.contextmanager
def _start_stage(runner: Runner, stage: _Stage) -> Iterator[Callable[[], object]]:
    """Start the loader, and give a function that waits for the stage's next batch."""
    if not stage.runs_dali_graph:
        yield functools.partial(next, runner.batches())
        return
    pipeline = runner.pipeline(Cursor(0, 0), LendingPipeline)
    try:
        yield pipeline.run
    finally:
        pipeline._shutdown()


def _measure_rates(runner: Runner, next_batch: Callable[[], object], seconds: float) -> _Rates:
    """Take batches for at least `seconds`, after a warm-up."""
    for _ in range(_WARM_UP_BATCHES):
        next_batch()

    prefetcher = runner.prefetcher
    samples_before = prefetcher.rows_read
    bytes_before = prefetcher.bytes_read
    start = time.perf_counter()
    cpu_start = time.process_time()
    batch_count = 0
    while batch_count < _MIN_TIMED_BATCHES or time.perf_counter() - start < seconds:
        next_batch()
        batch_count += 1
    elapsed = time.perf_counter() - start
    cpu_seconds = time.process_time() - cpu_start
    sample_count = prefetcher.rows_read - samples_before
    stored_bytes = prefetcher.bytes_read - bytes_before

    sent_bytes = batch_bytes(runner.contents.array_specs, sample_count)
    return _Rates(
        samples_per_second=sample_count / elapsed,
        gb_per_second=stored_bytes / elapsed / _GB,
        sent_gb_per_core_second=sent_bytes / cpu_seconds / _GB,
    )


def _find_costliest_stage(rates: dict[str, _Rates]) -> str:
    """The stage that adds the most time to a sample."""
    added_seconds = {}
    seconds_before = 0.0
    for name, stage_rates in rates.items():
        seconds_per_sample = 1 / stage_rates["samples_per_second"]
        added_seconds[name] = seconds_per_sample - seconds_before
        seconds_before = seconds_per_sample
    return max(added_seconds, key=lambda name: added_seconds[name])


def _advise(costliest_stage: str, config: LoaderConfig, cost: ReadCost) -> str:
    """Say what would most likely make the loader faster."""
    largest_output_bytes = max(array_spec.nbytes for array_spec in config.outputs)
    if largest_output_bytes * config.options.batch_size < _SMALL_BATCH_BYTES:
        return "Batches this small cost mostly overhead; a larger --batch-size is faster."
    if costliest_stage == _READING:
        return _advise_on_reading(config, cost)
    if config.placement.gpu is None:
        return "More cores or `dtype: float16` would help. On a GPU, this work leaves the CPU."
    return "A smaller crop, fewer channels or fewer steps would help."


def _advise_on_reading(config: LoaderConfig, cost: ReadCost) -> str:
    arrays = config.catalog.arrays
    if cost.amplification >= _WASTEFUL_AMPLIFICATION:
        return cost.cure
    if cost.is_cached:
        return "The first epoch fills the cache: time it for longer, with --seconds."
    for array in arrays:
        if obstacle_of(array):
            library, reason = route_of(array)
            return f"{array.name} goes through {library} ({reason}). Try --cache ram."
    if any(array.path.store.is_on_server for array in arrays) and not config.options.cache_folder:
        return "The data is fetched anew in each epoch. Try --cache FOLDER."
    if any(array.filters for array in arrays):
        return "The data is compressed. Try --cache ram, or more cores."
    return "On a shared file system, try --cache ram or --cache FOLDER."


def _show_report(report: dict[str, Any]) -> None:
    rows = [
        (name, f"{rates['samples_per_second']:,.1f}", f"{rates['gb_per_second']:.2f}")
        for name, rates in report["stages"].items()
    ]
    show_table(("Up to and including", "Samples/s", "Stored GB/s"), rows)
    say()
    say(
        f"{report['samples_per_second']:,.1f} samples/s and {report['gb_per_second']:.2f} GB/s on "
        f"{report['device']}, with {report['threads']} threads. The largest cost is "
        f"{report['limited_by']}."
    )
    say(
        f"To fill a link of {report['link_gb_per_second']:g} GB/s to a GPU, reading needs "
        f"{report['cores_to_fill_link']:,.1f} cores like these, if storage and memory keep up."
    )
    say(f"Once any cache is full, the loader {describe_read_cost(report)}")
    say(report["advice"])
