"""Zarr with 100 samples in a chunk, beside insitubatch, tensorstore and decoding alone."""

import collections
import contextlib
import functools
import pickle
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import read_into_page_cache
from benchmarks.once import decoding, ours
from benchmarks.once.data import ARRAY, SAMPLES_PER_ZARR_CHUNK, ZARR, Data
from benchmarks.once.epochs import Batches, Run, run_steadily, samples_per_second
from benchmarks.once.turns import CORES, Bench, median, ratio, table
from benchmarks.timing import print_row

_BUFFER_BYTES = 64_000_000
_TIMED_EPOCHS = 3
_OURS = "dali_cosmo"
_INSITUBATCH = "insitubatch"
_DECODING = "Decoding alone"
_TARGETS = {("blosc", _INSITUBATCH): "2", ("zstd", _DECODING): "0.8"}
_TENSORSTORE_BATCHES_IN_FLIGHT = 2


def _run_insitubatch(python: Path, data: Data, codec: str, buffer_bytes: int) -> Run:
    """It holds two blocks of chunks, so a block is half of the buffer."""
    chunk_bytes = SAMPLES_PER_ZARR_CHUNK * data.decoded_bytes // data.num_samples
    settings = {
        "batch_size": data.batch_size,
        "block_chunks": buffer_bytes // chunk_bytes // 2,
        "cache_budget_bytes": buffer_bytes,
    }
    [path] = data.paths(codec)
    pickled = subprocess.check_output(
        [python, "-m", "benchmarks.once.insitu"],
        input=pickle.dumps((str(path), ARRAY, CORES, settings, _TIMED_EPOCHS)),
        cwd=Path(__file__).parents[2],
    )
    return pickle.loads(pickled)


@contextlib.contextmanager
def _start_tensorstore(data: Data, codec: str, cache_bytes: int) -> Iterator[Callable[[], Batches]]:
    """It shuffles globally. A stack of samples is twice as fast as indexing with an array."""
    import tensorstore

    [path] = data.paths(codec)
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
    spec = {"driver": "zarr3", "kvstore": f"file://{path}/{ARRAY}/"}
    array = tensorstore.open(spec, context=context, recheck_cached=False).result()
    random = np.random.default_rng(0)

    def next_epoch() -> Batches:
        order = random.permutation(data.num_samples)
        in_flight = collections.deque()
        for indices in order.reshape(-1, data.batch_size):
            batch = tensorstore.stack([array[index] for index in indices.tolist()])
            in_flight.append((batch.read(), indices))
            if len(in_flight) == _TENSORSTORE_BATCHES_IN_FLIGHT:
                reading, oldest_indices = in_flight.popleft()
                yield reading.result(), oldest_indices
        for reading, indices in in_flight:
            yield reading.result(), indices

    yield next_epoch


def _run_tensorstore(data: Data, codec: str, cache_bytes: int) -> Run:
    start = functools.partial(_start_tensorstore, data, codec, cache_bytes)
    return run_steadily(start, _TIMED_EPOCHS)


def _list_contenders(bench: Bench, data: Data, codec: str) -> dict[str, Callable[[], Run]]:
    buffer_bytes = _BUFFER_BYTES * data.decoded_bytes // ZARR.decoded_bytes  # less if it is small
    launch = bench.launcher.call
    options = {"cache": None, "shuffle_buffer": buffer_bytes}
    contenders = {_OURS: functools.partial(launch, ours.run, data, codec, options, _TIMED_EPOCHS)}
    if bench.args.insitubatch:
        contenders[_INSITUBATCH] = functools.partial(
            _run_insitubatch, bench.args.insitubatch, data, codec, buffer_bytes
        )
    contenders["tensorstore, with everything in its cache"] = functools.partial(
        launch, _run_tensorstore, data, codec, 2 * data.decoded_bytes
    )
    contenders["dali_cosmo, with default options"] = functools.partial(
        launch, ours.run, data, codec, {}, _TIMED_EPOCHS
    )
    return contenders


def _compare(bench: Bench, data: Data, codec: str) -> None:
    def measure(contender: Callable[[], Run]) -> tuple[float, float]:
        read_into_page_cache(data.files(codec))
        run = contender()
        for epoch in run.epochs:
            data.check([epoch])
        return samples_per_second(run.epochs), run.peak_bytes

    contenders = _list_contenders(bench, data, codec)
    turns = {name: functools.partial(measure, run) for name, run in contenders.items()}
    decode = functools.partial(bench.launcher.call, decoding.samples_per_second, data, codec)
    results = bench.take_turns(turns | {_DECODING: decode})
    our_speeds = [speed for speed, _ in results[_OURS]]
    for name, rounds in results.items():
        if name == _DECODING:
            speeds = rounds
            memory = ""
        else:
            speeds = [speed for speed, _ in rounds]
            memory = median(peak_bytes / 1e6 for _, peak_bytes in rounds)
        lead = "" if name == _OURS else ratio(our_speeds, speeds)
        print_row(codec, name, median(speeds), memory, lead, _TARGETS.get((codec, name), ""))


def compare(bench: Bench) -> None:
    """A buffer of 64 MB and no cache, after a first epoch, which fills the caches of the others."""
    data = bench.prepare(ZARR)
    with table(
        "Zarr with 100 samples in a chunk, with `cache=None` and a buffer of 64 MB",
        "Codec",
        "Contender",
        "Samples/s",
        "Peak memory, MB",
        "The buffer's speed over that",
        "Target",
    ):
        for codec in filter(bench.wants, data.copies):
            _compare(bench, data, codec)
    if not bench.args.insitubatch:
        print("insitubatch was left out: see --insitubatch.\n")
