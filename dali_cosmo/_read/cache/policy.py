"""Decides what a reader keeps in RAM, and estimates how much it will still read in vain.

    order of the draws     cache="auto"                          cache=None
    a global shuffle       the shared cache, as far as it fits   nothing
    the stored order       that if all fits, and else a buffer   nothing
    blocks                 the `shuffle_buffer`                  the `shuffle_buffer`

`cache="ram"` puts the shared cache in front of any of these. No choice here changes a batch.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._read.cache import quota
from dali_cosmo._read.cache.blocks import Blocks
from dali_cosmo._read.cache.cover import OrderedPass
from dali_cosmo._read.cache.datasets import Dataset, list_datasets, plan_pass
from dali_cosmo._read.cache.entry_shapes import USUAL_LEAST_BYTES, EntryShapes
from dali_cosmo._read.cache.quota import Use
from dali_cosmo._read.cache.usage import Leaf, Usage, is_read_in_whole_chunks
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.routes import obstacle_of
from dali_cosmo._read.sources.ram import BufferPlan, CachePlan, RamPlan

_AMPLIFICATION_TO_CACHE = 2
_SAVING_TO_BUFFER = 1.25  # a buffer costs one more copy
_SHORT_READ = 2**17  # bytes; on slow storage, to join such reads pays even if it saves none

# An automatic buffer holds the entries in use, those that take their place, and a read-ahead.
_READ_AHEAD_PER_THREAD = 2**25  # bytes
_SHARE_FOR_READ_AHEAD = 1 / 8  # the most of the room, for all of a node's ranks
_BATCHES_READ_AHEAD = 6
_DEMANDS_READ_AHEAD = 8

_BLOCKS_THAT_MIX_WELL = 64

# What stops a cache from being set up: a limit on the address space, or an immense array
SETUP_ERRORS = (OSError, MemoryError, OverflowError)


class Reading(NamedTuple):
    """How a reader is going to be used."""

    visits: int  # of an epoch, over all shards
    batch_size: int
    threads: int
    num_shards: int
    ranks_on_node: int
    is_training: bool
    applies_symmetries: bool
    is_shuffled: bool
    is_sharded: bool  # whether each shard keeps to the same samples in all epochs
    is_tiled: bool  # whether crops are evaluation's tiles, and do not lie just anywhere
    is_mapped: bool  # whether plain bytes come from memory, so that gaps cost nothing
    cache: str | None  # "auto", "ram" or None
    cache_bytes: int | None
    buffer_bytes: int | None
    blocks: Blocks | None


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


class Policy:
    """The choices for one reader of some fields."""

    def __init__(self, catalog: Catalog, fields: Sequence[Field], reading: Reading) -> None:
        self._catalog = catalog
        self._reading = reading
        self._datasets: list[Dataset] = []
        if not self._may_keep_any(fields):
            return
        usage = Usage(catalog, fields)
        least_bytes = reading.blocks.least_entry_bytes if reading.blocks else USUAL_LEAST_BYTES
        self._shapes = EntryShapes(usage, least_bytes)
        self._datasets = list_datasets(
            usage,
            self._shapes,
            is_mapped=reading.is_mapped,
            is_tiled=reading.is_tiled,
            has_one_slab=not reading.applies_symmetries or len(catalog.geometry.symmetries) == 1,
        )

    def plan(self) -> RamPlan:
        """What to set up. Raises one of `SETUP_ERRORS` if the arrays are too large to count."""
        cache = None
        if self._cached:
            shapes = self._shapes.by_array(dataset.use for dataset in self._cached)
            cache = CachePlan(shapes, self._use, self._reading.cache_bytes)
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

    def _may_keep_any(self, fields: Sequence[Field]) -> bool:
        """False for plain arrays in mapped files, which the page cache keeps."""
        if self._reading.cache == "ram" or not self._reading.is_mapped:
            return True
        for field in fields:
            if any(map(is_read_in_whole_chunks, self._catalog.storage_examples_of(field.cutout))):
                return True
        return False

    # The order

    @functools.cached_property
    def _are_rows_sorted(self) -> bool:
        """False if `select.rows` lists them in another order than they are stored in."""
        is_same_group = self._catalog.trajectory_group[1:] == self._catalog.trajectory_group[:-1]
        is_earlier = self._catalog.trajectory_row[1:] < self._catalog.trajectory_row[:-1]
        return not (is_same_group & is_earlier).any()

    @functools.cached_property
    def _is_in_stored_order(self) -> bool:
        reading = self._reading
        if reading.is_training and (reading.is_shuffled or self._comes_round_again):
            return False
        return self._are_rows_sorted

    @property
    def _comes_round_again(self) -> bool:
        """Whether unshuffled training takes one crop of each sample, and then begins anew."""
        return 1 < len(self._catalog) < self._reading.visits

    # The shared cache

    @property
    def _use(self) -> Use:
        return Use.ASKED_FOR if self._reading.cache == "ram" else Use.AUTOMATIC_CACHE

    @functools.cached_property
    def _cached(self) -> list[Dataset]:
        reading = self._reading
        if reading.cache == "ram":
            return self._datasets
        if reading.cache is None:
            return []
        amplified = [d for d in self._datasets if d.sample.amplification >= _AMPLIFICATION_TO_CACHE]
        unbuffered = [dataset for dataset in amplified if dataset not in self._buffered]
        if reading.buffer_bytes is not None or unbuffered == amplified:
            return unbuffered
        # A buffer serves the stored order nearly as well, and leaves the room to training.
        if self._bytes_on_node(amplified) > self._room:
            return unbuffered
        return amplified

    @functools.cached_property
    def _room(self) -> float:
        return self._within_cache_size(quota.room_for(self._use))

    @functools.cached_property
    def _share_cached(self) -> float:
        if not self._cached:
            return 0
        return min(1, self._room / max(1, self._bytes_on_node(self._cached)))

    def _within_cache_size(self, room: float) -> float:
        if self._reading.cache_bytes is not None:
            room = min(room, self._reading.cache_bytes)
        return max(0, room)

    def _bytes_on_node(self, datasets: Sequence[Dataset]) -> float:
        reading = self._reading
        nbytes = sum(dataset.nbytes for dataset in datasets)
        if reading.is_sharded and self._are_rows_sorted:
            return nbytes * min(1, reading.ranks_on_node / reading.num_shards)
        return nbytes

    # The buffer

    @functools.cached_property
    def _candidates(self) -> list[Dataset]:
        """The datasets that may gain from a buffer, by what is quick to tell."""
        reading = self._reading
        if reading.cache is None and reading.buffer_bytes is None:
            return []
        if reading.is_shuffled and not reading.blocks:
            return []
        candidates = [dataset for dataset in self._datasets if self._may_gain(dataset)]
        if candidates and (reading.blocks or self._is_in_stored_order):
            return candidates
        return []

    def _may_gain(self, dataset: Dataset) -> bool:
        reading = self._reading
        array = dataset.sample.example.array
        if reading.is_mapped and not is_read_in_whole_chunks(array) and not obstacle_of(array):
            return False
        return (
            dataset.sample.amplification >= _SAVING_TO_BUFFER
            or self._has_short_reads(dataset)
            or (self._catalog.schema.has_windows and self._catalog.timeline.window_length > 1)
            or reading.visits * dataset.sample.needed >= _SAVING_TO_BUFFER * dataset.whole_bytes
        )

    def _has_short_reads(self, dataset: Dataset) -> bool:
        reading = self._reading
        return bool(reading.blocks) and not reading.is_mapped and dataset.sample.read < _SHORT_READ

    @functools.cached_property
    def _buffered(self) -> list[Dataset]:
        if not self._candidates or not (self._reading.blocks or self._pass):
            return []
        buffered = []
        for dataset in self._candidates:
            least_saving = _SAVING_TO_BUFFER
            if self._has_short_reads(dataset):
                least_saving = 1 / _SAVING_TO_BUFFER
            if least_saving * self._bytes_through_buffer(dataset) <= dataset.sample.read:
                buffered.append(dataset)
        return buffered

    @functools.cached_property
    def _room_for_buffer(self) -> float:
        if self._reading.buffer_bytes is not None:
            return self._reading.buffer_bytes
        return self._within_cache_size(quota.room_for(Use.AUTOMATIC_BUFFER))

    @functools.cached_property
    def _pass(self) -> OrderedPass | None:
        """How the stored order fares in the room that a buffer could have."""
        return plan_pass(
            self._candidates,
            is_tiled=self._reading.is_tiled,
            most_bytes=self._room_for_buffer,
            batch_size=self._reading.batch_size,
        )

    def _bytes_through_buffer(self, dataset: Dataset) -> float:
        """What is read for each visit, if each entry stays for as long as the order needs it."""
        reading = self._reading
        if reading.blocks:
            each_once = dataset.nbytes * reading.blocks.rereading / reading.visits
            if reading.is_sharded and not self._are_rows_sorted:
                return each_once * reading.num_shards
        else:
            assert self._pass
            each_once = dataset.nbytes * self._pass.rereading / reading.visits
        # Each stretch of a shard's visits needs entries that reach past its ends.
        stretch = reading.batch_size
        if reading.blocks or reading.is_sharded:
            stretch = math.ceil(reading.visits / reading.num_shards)
        overhang = max(0, dataset.sample.read - each_once) / stretch
        return min(each_once * reading.num_shards, each_once + overhang)

    @functools.cached_property
    def _buffer_bytes(self) -> int:
        reading = self._reading
        if reading.buffer_bytes is not None:
            return reading.buffer_bytes
        assert self._pass
        room = self._room_for_buffer
        for_threads = min(
            _READ_AHEAD_PER_THREAD * reading.threads,
            room * _SHARE_FOR_READ_AHEAD / reading.ranks_on_node,
        )
        for_batches = _BATCHES_READ_AHEAD * reading.batch_size * self._buffered_bytes_per_visit
        wanted = 2 * self._pass.working_bytes + max(for_threads, for_batches)
        if reading.cache_bytes is not None:
            room = min(room, max(0, reading.cache_bytes - self._bytes_on_node(self._cached)))
        return int(min(wanted, room))

    @property
    def _buffered_bytes_per_visit(self) -> float:
        return sum(map(self._bytes_through_buffer, self._buffered))

    def _rows_per_demand(self) -> int:
        if self._reading.blocks or not self._pass:
            return 0  # the plan goes by blocks
        ahead = max(0, self._buffer_bytes - self._pass.working_bytes)
        return int(ahead / _DEMANDS_READ_AHEAD / max(1, self._buffered_bytes_per_visit))

    # What is left

    def _bytes_per_visit(self, dataset: Dataset) -> float:
        nbytes = dataset.sample.read
        if dataset in self._buffered and self._buffer_bytes:
            nbytes = min(nbytes, self._bytes_through_buffer(dataset))
        elif self._is_in_stored_order and self._reading.visits <= len(self._catalog):
            rows_together = min(self._reading.batch_size, dataset.sample.example.rows_per_chunk)
            nbytes = max(dataset.sample.needed, nbytes / rows_together)  # a batch's rows share
        if dataset in self._cached:
            nbytes *= 1 - self._share_cached
        return nbytes

    def _find_cure(self) -> str:
        reading = self._reading
        if reading.cache is None and reading.buffer_bytes is None:
            return "Leave out `cache=None`, or pass a `shuffle_buffer`."
        if reading.is_shuffled and not reading.blocks:
            sample_bytes = sum(dataset.sample.read for dataset in self._datasets)
            size = _in_gigabytes(_BLOCKS_THAT_MIX_WELL * sample_bytes)
            return f"The cache holds too little of it. Pass shuffle_buffer='{size}' or more."
        if not self._are_rows_sorted and (reading.is_sharded or not reading.blocks):
            return "Sort the `rows` of `select`."
        if reading.blocks and reading.blocks.rereading >= _AMPLIFICATION_TO_CACHE:
            return "Raise `shuffle_buffer`."
        if self._candidates and not reading.blocks:
            best_pass = plan_pass(self._candidates, is_tiled=reading.is_tiled)
            if best_pass and best_pass.working_bytes > self._room_for_buffer:
                size = _in_gigabytes(2 * best_pass.working_bytes)
                return f"The cache holds too little of it. Pass shuffle_buffer='{size}'."
            if reading.num_shards > 1 and not reading.is_sharded and not reading.is_training:
                return "Pass shuffle='shard', so that each rank takes a contiguous part."
        if reading.cache == "ram" or reading.cache_bytes is not None:
            return "Give the cache more memory, or store smaller chunks."
        return "Pass cache='ram' if it fits, or store smaller chunks."


def _in_gigabytes(nbytes: float) -> str:
    return f"{math.ceil(nbytes / 1e9)} GB"


def keep_for_one_pass(reader: Reader, catalog: Catalog, field: Field, places: int = 1) -> None:
    """Give a buffer to a reader that goes through every cell, one trajectory after another.

    Such work reads whole chunks of each, so only chunks that hold several trajectories need one. It
    may be at so many `places` at once.
    """
    with contextlib.suppress(*SETUP_ERRORS):
        usage = Usage(catalog, [field])
        shapes = EntryShapes(usage)
        datasets = list_datasets(usage, shapes, is_mapped=True, is_tiled=True, has_one_slab=True)
        datasets = [dataset for dataset in datasets if _shares_chunks_between_rows(dataset)]
        if not datasets:
            return
        room = quota.room_for(Use.AUTOMATIC_BUFFER)
        ordered_pass = plan_pass(datasets, is_tiled=False)
        if not ordered_pass or ordered_pass.working_bytes > room:
            return
        for_threads = _READ_AHEAD_PER_THREAD * reader.concurrency.threads
        buffer = BufferPlan(
            entry_shapes=shapes.by_array(dataset.use for dataset in datasets),
            capacity=int(min(room, (places + 1) * ordered_pass.working_bytes + for_threads)),
            is_automatic=True,
            is_needed=True,
            rows_per_demand=0,
        )
        reader.sources.keep_in_ram(RamPlan(buffer=buffer))


def _shares_chunks_between_rows(dataset: Dataset) -> bool:
    return dataset.sample.example.rows_per_chunk > 1 and dataset.sample.amplification > 1
