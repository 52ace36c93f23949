"""Numbers the entries of all arrays that are kept in RAM, and finds those under hyperslabs.

A large entry is filled in *parts* of whole chunks, so that many threads can decode it. Part p of
entry e has the number `e * MAX_PARTS + p`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import (
    CACHE_LINE,
    MAX_NDIM,
    Array,
    address_of,
    aligned_bytes,
    c_strides,
    pad_to_rank,
)
from dali_cosmo._formats.stored_array import StoredArray, chunk_grid_of
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo._jit.memory import Numbers, Record, on_stack
from dali_cosmo._read.cache.entry_shapes import Shape, unit_of
from dali_cosmo._read.cache.interleave import (
    CHANNELS_FIRST,
    ITEMSIZES,
    MOST_CHANNELS,
    Interleaving,
    interleave_patch,
)
from dali_cosmo._read.kernel.launch import Destination
from dali_cosmo._read.kernel.records import (
    ArrayDescriptor,
    ChunkSelection,
    Hyperslab,
    Patch,
    PerAxis,
)
from dali_cosmo._read.kernel.selections import new_walk, next_selection, start_walk
from dali_cosmo._read.planning.hyperslabs import Hyperslabs
from dali_cosmo._read.sources.descriptors import describe_in_chunks

MAX_PARTS = 32
NOT_KEPT = -1  # as the place of an array

_PART_BYTES = 2**20
_MOST_BYTES = 2**60  # so that offsets fit an int64
_USUAL_ENTRIES = 32  # under a hyperslab


class Tiling(Record):
    """How the arrays of one shape are cut into entries and parts."""

    descriptor: int  # the address of an `ArrayDescriptor` that has the entries as its chunks
    shape: PerAxis
    entry_shape: PerAxis
    entry_grid: PerAxis
    strides: PerAxis  # within an entry
    part_shape: PerAxis
    part_grid: PerAxis  # within an entry
    num_entries: int
    entry_bytes: int
    num_parts: int  # of each entry
    part_bytes: int
    interleave: int  # the address of the kernel in `interleave.py`, if parts need it


class EntryTable:
    """The entries of some of a reader's arrays, numbered right through them, each's in C order.

    Arrays that are one dataset share a *place*. Places are sorted by file and name, so two loaders
    of the same data number them alike.

    numbers         For each place: the number of one of its arrays.
    first_entries   For each place, and for the end.
    first_bytes     The same, if all entries lay end to end.
    """

    def __init__(self, arrays: Sequence[StoredArray], entry_shapes: Mapping[int, Shape]) -> None:
        """`entry_shapes` has the arrays to keep, by their number."""
        number_by_key = {arrays[number].key: number for number in sorted(entry_shapes)}
        place_by_key = {key: place for place, key in enumerate(sorted(number_by_key))}
        self.arrays = arrays
        self.numbers = np.array([number_by_key[key] for key in place_by_key])
        self.place_of_array = np.full(len(arrays), NOT_KEPT)
        for number in entry_shapes:
            self.place_of_array[number] = place_by_key[arrays[number].key]

        self._descriptors: list[object] = []
        tilings: dict[object, int] = {}
        records: list[Array] = []
        tiling_numbers = []
        for number in self.numbers.tolist():
            array = arrays[number]
            kind = (array.shape, array.chunks, array.typestr, entry_shapes[number])
            if kind not in tilings:
                tilings[kind] = len(records)
                records.append(self._make_tiling(array, entry_shapes[number]))
            tiling_numbers.append(tilings[kind])
        self._tilings = np.concatenate(records)
        self._tiling_of_place = np.array(tiling_numbers)

        names = ("num_entries", "entry_bytes", "num_parts", "part_bytes")
        self._by_place = {name: self._tilings[name][self._tiling_of_place] for name in names}
        counts = self._by_place["num_entries"]
        entry_bytes = self._by_place["entry_bytes"]
        if counts.astype(float) @ entry_bytes > _MOST_BYTES:
            raise OverflowError("the arrays are too large")
        sizes = counts * entry_bytes
        self.first_entries = np.append(0, counts.cumsum())
        self.first_bytes = np.append(0, (sizes + -sizes % CACHE_LINE).cumsum())
        self.num_entries = int(self.first_entries[-1])

    def describe(self) -> object:
        """Plain data that are equal for tables of the same arrays if their entries are."""
        tilings = self._tilings[["entry_shape", "part_shape"]].tolist()
        return [np.ravel(shapes).tolist() for shapes in tilings], self._tiling_of_place.tolist()

    def tiling_at(self, place: int) -> np.void:
        tiling: np.void = self._tilings[self._tiling_of_place[place]]
        return tiling

    def places_of(self, entries: Array) -> Array:
        return self.first_entries.searchsorted(entries, "right") - 1

    def bytes_of(self, entries: Array) -> Array:
        return self._column("entry_bytes", entries)

    def bytes_of_parts(self, parts: Array) -> Array:
        return self._column("part_bytes", parts // MAX_PARTS)

    def count_parts(self, entries: Array) -> Array:
        return self._column("num_parts", entries)

    def offsets_of(self, entries: Array) -> Array:
        """Where these entries begin, if all lie end to end."""
        places = self.places_of(entries)
        earlier_in_array = entries - self.first_entries[places]
        return np.asarray(self.first_bytes[places] + earlier_in_array * self.bytes_of(entries))

    def entries_under(self, hyperslabs: Hyperslabs) -> tuple[Array, Array]:
        """List the entries under each hyperslab of a kept array, and for each that one's index."""
        room = _USUAL_ENTRIES * len(hyperslabs)
        while True:
            entries = np.empty(room, np.int64)
            owners = np.empty(room, np.int64)
            count = _list_entries.call_keeping_gil(
                address_of(hyperslabs),
                len(hyperslabs),
                address_of(self.place_of_array),
                address_of(self._tiling_of_place),
                address_of(self._tilings),
                address_of(self.first_entries),
                address_of(entries),
                address_of(owners),
                room,
            )
            if count <= room:
                return entries[:count], owners[:count]
            room = count

    def describe_fill(self, parts: Array, addresses: Array) -> "Fill":
        """The read that fills these parts. `addresses` has that of each one's entry."""
        entries, part_in_entry = np.divmod(parts, MAX_PARTS)
        places = self.places_of(entries)
        tilings = self._tilings.take(self._tiling_of_place[places])
        corner_in_entry = _unravel(part_in_entry, tilings["part_grid"]) * tilings["part_shape"]
        entry_corner = _unravel(entries - self.first_entries[places], tilings["entry_grid"])
        entry_corner *= tilings["entry_shape"]
        entry_end = np.minimum(entry_corner + tilings["entry_shape"], tilings["shape"])

        hyperslabs = np.zeros(len(parts), Hyperslab.dtype)
        hyperslabs["array"] = self.numbers[places]
        hyperslabs["row"] = range(len(parts))
        hyperslabs["patch"] = hyperslabs["row"]
        hyperslabs["start"] = entry_corner + corner_in_entry
        hyperslabs["count"] = np.minimum(tilings["part_shape"], entry_end - hyperslabs["start"])
        hyperslabs["step"] = 1
        hyperslabs["cutout_axis"] = range(MAX_NDIM)
        hyperslabs["repeats"] = 1
        patches = np.zeros(len(parts), Patch.dtype)
        patches["address"] = addresses + (corner_in_entry * tilings["strides"]).sum(axis=1)
        patches["strides"] = tilings["strides"]
        has_cells = (hyperslabs["count"] > 0).all(axis=1)  # at an array's edge, some have none
        fill = Fill(hyperslabs.compress(has_cells), patches, Destination(is_cache=True))
        tiling_numbers = set(self._tiling_of_place[places].tolist())
        if len(tiling_numbers) == 1 and tilings["interleave"][0] and len(fill.hyperslabs):
            return _with_interleaving(fill, tilings[0])
        return fill

    def _column(self, name: str, entries: Array) -> Array:
        return np.asarray(self._by_place[name][self.places_of(entries)])

    def _make_tiling(self, array: StoredArray, entry_shape: Shape) -> Array:
        itemsize = array.dtype.itemsize
        shape = pad_to_rank(array.shape, 1)
        descriptor = describe_in_chunks(array, entry_shape)
        self._descriptors.append(descriptor)
        entry_grid = chunk_grid_of(shape, entry_shape)
        part_shape = _choose_part_shape(entry_shape, unit_of(array), itemsize)
        part_grid = chunk_grid_of(entry_shape, part_shape)
        return Tiling.new(
            descriptor=descriptor.address,
            shape=shape,
            entry_shape=entry_shape,
            entry_grid=entry_grid,
            strides=c_strides(entry_shape, itemsize),
            part_shape=part_shape,
            part_grid=part_grid,
            num_entries=math.prod(entry_grid),
            entry_bytes=math.prod(entry_shape) * itemsize,
            num_parts=math.prod(part_grid),
            part_bytes=math.prod(part_shape) * itemsize,
            interleave=_find_interleave(array, entry_shape, part_shape),
        )


class Fill(NamedTuple):
    """A read into entries. A hyperslab's `row` is the index of its part."""

    hyperslabs: Hyperslabs
    patches: Array
    destination: Destination
    referents: object = None  # what the destination points to


def compile_entry_kernels(kinds: Sequence[StoredArray]) -> None:
    """Compile what a table of such arrays needs, if its entries have all their channels."""
    _list_entries.address()
    for array in kinds:
        if array.shape:
            _find_interleave(array, array.shape, array.shape)


def _find_interleave(array: StoredArray, entry_shape: Shape, part_shape: Shape) -> int:
    """Compile the kernel, if a part has a few whole channels last, each from other chunks."""
    channels = part_shape[-1]
    if array.chunks[-1:] != (1,) or array.dtype.itemsize not in ITEMSIZES:
        return 0
    # The kernel is for one number of channels, so no edge of an entry or the array may cut a part.
    is_cut = entry_shape[-1] % channels or array.shape[-1] % channels
    if is_cut or not 2 <= channels <= MOST_CHANNELS:
        return 0
    return interleave_patch.address(dtype=np.dtype(f"u{array.dtype.itemsize}"), channels=channels)


def _with_interleaving(fill: Fill, tiling: np.void) -> Fill:
    """The same read, through a buffer in which each part in turn has its channels first."""
    hyperslabs = fill.hyperslabs
    itemsize = int(tiling["strides"][-1])
    patches = np.zeros(len(hyperslabs), Patch.dtype)
    patches["row"] = hyperslabs["row"]
    patches["begins_chunk_group"] = True
    patches["shape"][:, CHANNELS_FIRST] = hyperslabs["count"]
    patches["bytes"] = hyperslabs["count"].prod(axis=1) * itemsize
    hyperslabs["patch"] = range(len(hyperslabs))
    hyperslabs["cutout_axis"] = CHANNELS_FIRST

    targets = fill.patches["address"].copy()
    strides = np.zeros(MAX_NDIM, np.int64)
    strides[list(CHANNELS_FIRST)] = tiling["strides"]
    job = Interleaving.new(targets=address_of(targets), strides=strides)
    buffer = aligned_bytes(int(tiling["part_bytes"]))
    destination = fill.destination._replace(
        transform=int(tiling["interleave"]),
        job=address_of(job),
        buffer=address_of(buffer),
        itemsize=itemsize,
    )
    return Fill(hyperslabs, patches, destination, (targets, job, buffer))


def _choose_part_shape(entry_shape: Shape, unit: Shape, itemsize: int) -> Shape:
    """Cut an entry between chunks, on the slowest axes first."""
    parts_wanted = min(MAX_PARTS, max(1, math.prod(entry_shape) * itemsize // _PART_BYTES))
    shape = []
    for length, unit_length in zip(entry_shape, unit, strict=True):
        num_units = math.ceil(length / unit_length)
        units_per_part = math.ceil(num_units / parts_wanted)
        shape.append(min(length, units_per_part * unit_length))
        parts_wanted //= math.ceil(num_units / units_per_part)
    return tuple(shape)


def _unravel(numbers: Array, grids: Array) -> Array:
    """As `np.unravel_index`, but with a grid for each number."""
    strides = grids[:, ::-1].cumprod(axis=1)[:, ::-1] // grids
    return np.asarray(numbers[:, None] // strides % grids)


@Kernel
def _list_entries(
    hyperslabs: Hyperslab,
    num_hyperslabs: int,
    place_of_array: Numbers,
    tiling_of_place: Numbers,
    tilings: Tiling,
    first_entries: Numbers,
    entries: Numbers,
    owners: Numbers,
    room: int,
) -> int:
    """Write the entries and their hyperslabs as far as there is room, and count them all."""
    walk = new_walk()
    selection = ChunkSelection(on_stack(ChunkSelection.dtype.itemsize))
    count = 0
    for index in range(num_hyperslabs):
        hyperslab = hyperslabs[index]
        place = place_of_array[hyperslab.array]
        if place == NOT_KEPT:
            continue
        array = ArrayDescriptor(tilings[tiling_of_place[place]].descriptor)
        has_more = start_walk(walk, hyperslab, array, 0)
        while has_more:
            has_more = next_selection(walk, selection, hyperslab, array)
            if count < room:
                entries[count] = first_entries[place] + selection.chunk
                owners[count] = index
            count += 1
    return count
