"""Training on files in h5py's and netCDF's default gzip chunks: in RAM, and through a buffer."""

import functools
from typing import NamedTuple

import numpy as np

from benchmarks.measure import read_into_page_cache
from benchmarks.once import decoding, ours
from benchmarks.once.data import DEFAULT, IDEAL, IN_DEFAULT_CHUNKS, PLAIN, Data
from benchmarks.once.epochs import Epoch, samples_per_second, time_epoch
from benchmarks.once.turns import Bench, median, ratio, spread, table
from benchmarks.timing import print_row

_LATER_EPOCHS = 4
_NUMS_OF_RANKS = (1, 4)
_BUFFERS_IN_THE_DATA = 8
# The files are not mapped, as on a network file system, so Linux counts the bytes.
_UNCACHED = {"cache": None, "mmap": False}


class _Speeds(NamedTuple):
    """Samples per second."""

    first_epoch: float
    later_epochs: float


def _train(data: Data, copy: str, epochs: int) -> list[Epoch]:
    with ours.build_loader(data.spec(copy), data.batch_size, {}) as loader:
        # Some virtual machines hand free memory to their host, and are slow to get it back.
        np.ones(2 * data.decoded_bytes, np.uint8)
        return [time_epoch(ours.next_epoch(loader)) for _ in range(epochs)]


def _time_with_defaults(bench: Bench, data: Data, copy: str) -> _Speeds:
    read_into_page_cache(data.files(copy))
    num_epochs = 1 if copy == IDEAL else 1 + _LATER_EPOCHS
    epochs = bench.launcher.call(_train, data, copy, num_epochs)
    for epoch in epochs:
        data.check([epoch])
    return _Speeds(samples_per_second(epochs[:1]), samples_per_second(epochs[-_LATER_EPOCHS:]))


def in_ram(bench: Bench) -> None:
    """Default options on data that fits in RAM, beside ideal chunks and uncompressed data."""
    all_data = bench.prepare_wanted(IN_DEFAULT_CHUNKS)
    with table(
        "Default chunks in RAM, with default options",
        "Data",
        "First epoch, samples/s",
        "In ideal chunks",
        "Time over theirs (target: at most 1.5)",
        "Later epochs, samples/s",
        "Uncompressed",
        "Speed over theirs (target: 1)",
    ):
        for data in all_data:
            time_copy = functools.partial(_time_with_defaults, bench, data)
            speeds = bench.take_turns(
                {copy: functools.partial(time_copy, copy) for copy in (DEFAULT, IDEAL, PLAIN)}
            )
            first = [speed.first_epoch for speed in speeds[DEFAULT]]
            ideal = [speed.first_epoch for speed in speeds[IDEAL]]
            later = [speed.later_epochs for speed in speeds[DEFAULT]]
            plain = [speed.later_epochs for speed in speeds[PLAIN]]
            first_cells = median(first), median(ideal), ratio(ideal, first)
            later_cells = median(later), median(plain), ratio(later, plain)
            print_row(data.name, *first_cells, *later_cells)


class _Buffered(NamedTuple):
    """One epoch of all ranks."""

    samples_per_second: float
    bytes_read: int
    peak_bytes: float  # of the rank that took most


def _time_with_buffer(bench: Bench, data: Data, buffer_bytes: int, num_ranks: int) -> _Buffered:
    read_into_page_cache(data.files(DEFAULT))
    options = _UNCACHED | {"shuffle_buffer": buffer_bytes}
    runs = []
    for rank in range(num_ranks):
        rank_options = options | ours.as_rank(rank, num_ranks)
        runs.append(bench.launcher.call(ours.run, data, DEFAULT, rank_options, 1))
    shares = [run.epochs[0] for run in runs]
    data.check(shares)
    return _Buffered(
        samples_per_second(shares),
        sum(share.cost.bytes_read for share in shares),
        max(run.peak_bytes for run in runs),
    )


def _compare_with_decoding(bench: Bench, data: Data) -> None:
    buffer_bytes = data.decoded_bytes // _BUFFERS_IN_THE_DATA
    turns = {
        num_ranks: functools.partial(_time_with_buffer, bench, data, buffer_bytes, num_ranks)
        for num_ranks in _NUMS_OF_RANKS
    }
    decode = functools.partial(bench.launcher.call, decoding.samples_per_second, data, DEFAULT)
    read_plain = functools.partial(bench.launcher.call, ours.run, data, PLAIN, _UNCACHED, 0)
    read_ideal = functools.partial(bench.launcher.call, ours.run, data, IDEAL, _UNCACHED, 1)
    read_into_page_cache(data.files(IDEAL))
    results = bench.take_turns(turns | {"decoding": decode, PLAIN: read_plain, IDEAL: read_ideal})
    ideal_speeds = [samples_per_second(run.epochs) for run in results.pop(IDEAL)]
    limits = results.pop("decoding")
    plain_runs = results.pop(PLAIN)
    stored_bytes = data.stored_bytes(DEFAULT)
    for num_ranks, rounds in results.items():
        speeds = [epoch.samples_per_second for epoch in rounds]
        print_row(
            data.name,
            str(num_ranks),
            spread(epoch.bytes_read / stored_bytes for epoch in rounds),
            median(speeds),
            median(limits),
            ratio(speeds, limits, ".0%"),
            ratio(speeds, ideal_speeds, ".0%"),
            f"{buffer_bytes / 1e6:,.0f}",
            median(epoch.peak_bytes / 1e6 for epoch in rounds),
            median(run.peak_bytes / 1e6 for run in plain_runs),
        )


def through_a_buffer(bench: Bench) -> None:
    """No cache, and a buffer of an eighth of the data, beside decoding each chunk once."""
    all_data = bench.prepare_wanted(IN_DEFAULT_CHUNKS)
    with table(
        "Default chunks with `cache=None`, and a buffer of an eighth of the data for each rank",
        "Data",
        "Ranks",
        "Bytes read over stored (target: at most 1.25)",
        "Samples/s",
        "Decoding alone",
        "Share of that (target: 75%)",
        "Share of the loader's speed on ideal chunks",
        "Buffer, MB",
        "A loader's peak memory, MB",
        "That on uncompressed data, with no buffer",
    ):
        for data in all_data:
            _compare_with_decoding(bench, data)
