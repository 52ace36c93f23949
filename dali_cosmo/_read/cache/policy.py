"""Decides what a reader keeps in RAM, and estimates how much it will still read in vain.

    order of the draws     cache="auto"                          cache=None
    a global shuffle       the shared cache, as far as it fits   nothing
    the stored order       that if all fits, and else a buffer   nothing
    blocks                 the `shuffle_buffer`                  the `shuffle_buffer`

`cache="ram"` puts the shared cache in front of any of these. No choice here changes a batch.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._read.cache import quota
from dali_cosmo._read.cache.amplification import SampleBytes, estimate_sample_bytes
from dali_cosmo._read.cache.blocks import Blocks, Cover
from dali_cosmo._read.cache.entry_shapes import USUAL_LEAST_BYTES, EntryShapes
from dali_cosmo._read.cache.quota import Use
from dali_cosmo._read.cache.usage import DatasetUse, Leaf, Usage, is_read_in_whole_chunks
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._read.sources.ram import BufferPlan, CachePlan, RamPlan

_AMPLIFICATION_TO_CACHE = 2
_SAVING_TO_BUFFER = 1.25  # a buffer costs one more copy
_SHORT_READ = 2**17  # bytes; on slow storage, to join such reads pays even if it saves none
_LEAST_READ_AHEAD = 2**26  # bytes, in a buffer that is automatic
_READ_AHEAD_PER_THREAD = 2**24
_BATCHES_READ_AHEAD = 6
_DEMANDS_READ_AHEAD = 8
_SAMPLES_IN_SUGGESTED_BUFFER = 32

# What stops a cache from being set up: a limit on the address space, or an immense array
SETUP_ERRORS = (OSError, MemoryError, OverflowError)


class Reading(NamedTuple):
    """How a reader is going to be used."""

    visits: int  # of an epoch, over all shards
    is_in_stored_order: bool
    is_tiled: bool  # whether crops are evaluation's tiles, and do not lie just anywhere
    is_mapped: bool  # whether plain bytes come from memory, so that gaps cost nothing
    batch_size: int
    threads: int
    cache: str | None  # "auto", "ram" or None
    cache_bytes: int | None = None
    buffer_bytes: int | None = None
    blocks: Blocks | None = None
    share_on_node: float = 1  # of the samples, in all epochs together
    num_shards_in_turn: int = 1  # that go through the stored order together, a batch each in turn


class ReadCost(NamedTuple):
    """How many times the bytes that its samples need a loader reads or decodes in each epoch."""

    amplification: float = 1
    worst: Leaf | None = None  # the array that has most of the blame
    cure: str = ""
    is_cached: bool = False  # whether the first epoch fills the shared cache

    def describe(self) -> str:
        assert self.worst
        array = self.worst.array
        layout = "is not chunked"
        if array.chunks:
            layout = f"has chunks of {array.chunks}"
        return (
            f"About {self.amplification:.0f} times the bytes that samples need are read, since "
            f"{array.name} in {array.path} {layout}. {self.cure}"
        )


@dataclasses.dataclass(eq=False)
class _Dataset:
    """A dataset, with what it takes to read it."""

    use: DatasetUse
    sample: SampleBytes
    usage: Usage
    shapes: EntryShapes

    @functools.cached_property
    def covers(self) -> list[Cover]:
        """One for each layout of groups."""
        layouts = self.usage.groups_by_layout
        return [Cover(self.usage, [self.use], self.shapes, int(groups[0])) for groups in layouts]

    @functools.cached_property
    def nbytes(self) -> float:
        """The bytes of all the entries that the split needs."""
        catalog = self.usage.catalog
        rows_per_entry = np.ones(len(catalog.file_of_group), np.int64)
        bytes_per_row_of_entries = np.zeros(len(catalog.file_of_group))
        for groups, cover in zip(self.usage.groups_by_layout, self.covers, strict=True):
            cuts = cover.possible_cuts("n")
            rows_per_entry[groups] = cuts[0] if len(cuts) else len(cover.corners["n"])
            _, firsts = np.unique(self.use.array_numbers[groups], return_index=True)
            bytes_per_row_of_entries[groups[firsts]] = cover.all_bytes() / (len(cuts) + 1)

        group = catalog.trajectory_group
        row_of_entries = catalog.trajectory_row // rows_per_entry[group]
        needed = np.unique(row_of_entries * len(rows_per_entry) + group)
        return float(bytes_per_row_of_entries[needed % len(rows_per_entry)].sum())

    @property
    def working_bytes(self) -> float:
        return max(cover.working_bytes() for cover in self.covers)


class Policy:
    """The choices for one reader of some fields."""

    def __init__(self, catalog: Catalog, fields: Sequence[Field], reading: Reading) -> None:
        self._reading = reading
        self._has_overlapping_windows = (
            catalog.schema.has_windows and catalog.timeline.window_length > 1
        )
        self._datasets: list[_Dataset] = []
        if not self._may_keep_any(catalog, fields):
            return
        usage = Usage(catalog, fields)
        least_bytes = reading.blocks.least_entry_bytes if reading.blocks else USUAL_LEAST_BYTES
        self._shapes = EntryShapes(usage, least_bytes)
        for use in usage.datasets:
            sample = estimate_sample_bytes(
                usage, use, is_mapped=reading.is_mapped, is_tiled=reading.is_tiled
            )
            if sample:
                self._datasets.append(_Dataset(use, sample, usage, self._shapes))

    def plan(self) -> RamPlan:
        """What to set up. Raises one of `SETUP_ERRORS` if the arrays are too large to count."""
        cache = None
        if self._cached:
            use = Use.ASKED_FOR if self._reading.cache == "ram" else Use.AUTOMATIC_CACHE
            shapes = self._shapes.by_array(dataset.use for dataset in self._cached)
            cache = CachePlan(shapes, use, self._reading.cache_bytes)
        buffer = None
        if self._buffered and self._buffer_bytes:
            buffer = BufferPlan(
                entry_shapes=self._shapes.by_array(dataset.use for dataset in self._buffered),
                capacity=self._buffer_bytes,
                is_automatic=self._reading.buffer_bytes is None,
                is_needed=self._share_cached < 1 or not set(self._buffered) <= set(self._cached),
                rows_per_demand=self._rows_per_demand(),
            )
        return RamPlan(cache, buffer)

    def cost(self) -> ReadCost:
        if all(dataset.sample.amplification == 1 for dataset in self._datasets):
            return ReadCost(is_cached=bool(self._cached))
        read = {dataset: self._bytes_per_visit(dataset) for dataset in self._datasets}
        needed = sum(dataset.sample.needed for dataset in self._datasets)
        worst = max(read, key=lambda dataset: read[dataset] - dataset.sample.needed)
        amplification = max(1, sum(read.values()) / needed)
        return ReadCost(amplification, worst.sample.example, self._find_cure(), bool(self._cached))

    def _may_keep_any(self, catalog: Catalog, fields: Sequence[Field]) -> bool:
        """False for plain arrays in mapped files, which the page cache keeps."""
        if self._reading.cache == "ram" or not self._reading.is_mapped:
            return True
        return any(
            is_read_in_whole_chunks(array)
            for field in fields
            for array in catalog.storage_examples_of(field.cutout)
        )

    # The shared cache

    @functools.cached_property
    def _amplified(self) -> list[_Dataset]:
        return [d for d in self._datasets if d.sample.amplification >= _AMPLIFICATION_TO_CACHE]

    @functools.cached_property
    def _cached(self) -> list[_Dataset]:
        reading = self._reading
        if reading.cache == "ram":
            return self._datasets
        if reading.cache is None or reading.buffer_bytes is not None or not self._amplified:
            return []
        # A buffer serves the stored order nearly as well, and leaves the room to training.
        if reading.is_in_stored_order and self._bytes_on_node(self._amplified) > self._room:
            return []
        return self._amplified

    @functools.cached_property
    def _room(self) -> float:
        use = Use.ASKED_FOR if self._reading.cache == "ram" else Use.AUTOMATIC_CACHE
        room = max(0, quota.room_for(use))
        if self._reading.cache_bytes is None:
            return room
        return min(room, self._reading.cache_bytes)

    @functools.cached_property
    def _share_cached(self) -> float:
        if not self._cached:
            return 0
        return min(1, self._room / max(1, self._bytes_on_node(self._cached)))

    def _bytes_on_node(self, datasets: Sequence[_Dataset]) -> float:
        return sum(dataset.nbytes for dataset in datasets) * self._reading.share_on_node

    # The buffer

    @functools.cached_property
    def _buffered(self) -> list[_Dataset]:
        reading = self._reading
        is_allowed = reading.cache is not None or reading.buffer_bytes is not None
        if not reading.blocks and not (reading.is_in_stored_order and is_allowed):
            return []
        return [dataset for dataset in self._datasets if self._gains_from_buffer(dataset)]

    def _gains_from_buffer(self, dataset: _Dataset) -> bool:
        reading = self._reading
        sample = dataset.sample
        array = sample.example.array
        if is_read_in_whole_chunks(array):
            if sample.amplification >= _AMPLIFICATION_TO_CACHE:
                return True
        elif reading.is_mapped and not obstacle_of(array):
            return False
        if reading.blocks and not reading.is_mapped and sample.read < _SHORT_READ:
            return self._bytes_through_buffer(dataset) <= _SAVING_TO_BUFFER * sample.read
        if sample.amplification < _SAVING_TO_BUFFER and not self._has_overlapping_windows:
            return False
        return _SAVING_TO_BUFFER * self._bytes_through_buffer(dataset) <= sample.read

    def _bytes_through_buffer(self, dataset: _Dataset) -> float:
        """What is read for each visit, if each entry stays for as long as the order needs it."""
        reading = self._reading
        if reading.blocks:
            return dataset.nbytes * reading.blocks.rereading / reading.visits
        # Each shard reads the entries that its batches touch, and those reach past their ends.
        each_once = dataset.nbytes / reading.visits
        overhang = max(0, dataset.sample.read - each_once) / reading.batch_size
        return min(each_once * reading.num_shards_in_turn, each_once + overhang)

    @functools.cached_property
    def _buffer_bytes(self) -> int:
        reading = self._reading
        if reading.buffer_bytes is not None:
            return reading.buffer_bytes
        # The entries in use, those that take their place, and what keeps all threads busy
        wanted = 2 * self._working_bytes + max(
            _LEAST_READ_AHEAD,
            _READ_AHEAD_PER_THREAD * reading.threads,
            _BATCHES_READ_AHEAD * reading.batch_size * self._buffered_bytes_per_visit,
        )
        room = float(quota.room_for(Use.AUTOMATIC_BUFFER))
        if reading.cache_bytes is not None:
            left_by_cache = reading.cache_bytes - self._bytes_on_node(self._cached)
            room = min(room, max(0, left_by_cache))
        return int(min(wanted, room))

    @property
    def _working_bytes(self) -> float:
        return sum(dataset.working_bytes for dataset in self._buffered)

    @property
    def _is_buffer_large_enough(self) -> bool:
        return bool(self._reading.blocks) or self._working_bytes <= self._buffer_bytes

    @property
    def _buffered_bytes_per_visit(self) -> float:
        return sum(min(d.sample.read, self._bytes_through_buffer(d)) for d in self._buffered)

    def _rows_per_demand(self) -> int:
        if self._reading.blocks:
            return 0  # its plan goes by blocks
        ahead = max(0, self._buffer_bytes - self._working_bytes)
        return int(ahead / _DEMANDS_READ_AHEAD / max(1, self._buffered_bytes_per_visit))

    # What is left

    def _bytes_per_visit(self, dataset: _Dataset) -> float:
        nbytes = dataset.sample.read
        if dataset in self._buffered and self._is_buffer_large_enough:
            nbytes = min(nbytes, self._bytes_through_buffer(dataset))
        if dataset in self._cached:
            nbytes *= 1 - self._share_cached
        return nbytes

    def _find_cure(self) -> str:
        reading = self._reading
        if reading.cache is None and reading.buffer_bytes is None:
            return "Leave out `cache=None`, or pass a `shuffle_buffer`."
        if not reading.is_in_stored_order and not reading.blocks:
            sample_bytes = sum(dataset.sample.read for dataset in self._datasets)
            gigabytes = math.ceil(_SAMPLES_IN_SUGGESTED_BUFFER * sample_bytes / 1e9)
            return (
                f"The cache holds too little of it. Pass shuffle_buffer='{gigabytes} GB' or more."
            )
        if reading.num_shards_in_turn > 1:
            return "Pass shuffle='shard', so that each rank takes a contiguous part."
        if reading.blocks and reading.blocks.rereading >= _AMPLIFICATION_TO_CACHE:
            return "Raise `shuffle_buffer`."
        return "Pass cache='ram' if it fits, or store smaller chunks."


def keep_for_one_pass(reader: Reader, catalog: Catalog, field: Field, places: int = 1) -> None:
    """Give a buffer to a reader that goes through every cell, one trajectory after another.

    Such work reads whole chunks of each, so only chunks that hold several trajectories need one. It
    may be at so many `places` at once.
    """
    with contextlib.suppress(*SETUP_ERRORS):
        plan = _plan_one_pass(catalog, field, reader.concurrency.threads, places)
        reader.sources.keep_in_ram(plan)


def _plan_one_pass(catalog: Catalog, field: Field, threads: int, places: int) -> RamPlan:
    usage = Usage(catalog, [field])
    shapes = EntryShapes(usage)
    datasets = []
    for use in usage.datasets:
        sample = estimate_sample_bytes(usage, use, is_mapped=True, is_tiled=True)
        if sample and sample.example.rows_per_chunk > 1 and sample.amplification > 1:
            datasets.append(_Dataset(use, sample, usage, shapes))
    if not datasets:
        return RamPlan()
    working_bytes = sum(dataset.working_bytes for dataset in datasets)
    wanted = (places + 1) * working_bytes + _READ_AHEAD_PER_THREAD * threads
    buffer = BufferPlan(
        entry_shapes=shapes.by_array(dataset.use for dataset in datasets),
        capacity=int(min(wanted, quota.room_for(Use.AUTOMATIC_BUFFER))),
        is_automatic=True,
        is_needed=True,
        rows_per_demand=0,
    )
    return RamPlan(buffer=buffer)
