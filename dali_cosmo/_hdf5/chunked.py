"""Windows of chunked datasets. Only the chunks that a window touches are read."""

import threading
from typing import NamedTuple

import numpy as np

from dali_cosmo._hdf5 import decode
from dali_cosmo._hdf5.chunk_index import chunk_index
from dali_cosmo._hdf5.decode import free_inflater, new_inflater
from dali_cosmo._hdf5.files import Unreadable
from dali_cosmo._hdf5.handles import RawFile
from dali_cosmo._hdf5.pread import CUT_SHORT, raise_for, read_fully
from dali_cosmo._hdf5.storage import Storage, Window, c_strides
from dali_cosmo._native.jit import helper, kernel
from dali_cosmo._native.memory import Array, address_of, aligned_bytes, copy_box, integers, start_of

_KEPT_BYTES = 8 * 2**20  # of decoded chunks, per thread and chunk size
_KEPT_SIZES = 4
_MAX_SLOTS = 1021
_DAMAGE = {
    decode.BAD_STREAM: "is not a whole gzip stream",
    decode.BAD_CHECKSUM: "fails its Fletcher-32 checksum",
    decode.BAD_SIZE: "has the wrong size",
}


class _Layout(NamedTuple):
    """A dataset, as the kernel sees it."""

    token: int
    addresses: Array
    chunk_shape: Array
    chunk_strides: Array
    grid_strides: Array
    chunk_bytes: int
    filters: Array
    fill: Array
    largest_stored: int


class _Scratch(NamedTuple):
    """One thread's memory for chunks of one size."""

    stored: Array
    spare: Array
    decoded: Array  # a slot for chunks that are used whole, then those that keep the others
    kept: Array  # the token and number of the chunk in each slot
    inflated: Array  # where libdeflate notes how much it wrote


class ChunkReader:
    def __init__(self) -> None:
        self._layouts: dict[tuple[str, str], _Layout] = {}
        self._listing = threading.Lock()
        self._local = threading.local()

    def read(self, file: RawFile, storage: Storage, window: Window, out: Array) -> None:
        layout = self._layout(storage)
        status, number = _read_chunks(
            file.descriptor,
            0 if file.mapped is None else address_of(file.mapped),
            file.stamp.size,
            layout,
            self._scratch(layout),
            integers([(cells.start, cells.step, len(cells)) for cells in window]),
            address_of(out),
            integers(out.strides),
        )
        raise_for(status)
        if status:
            corner = np.multiply(np.unravel_index(number, storage.grid), storage.chunks)
            raise Unreadable(
                f"the chunk at {tuple(corner.tolist())} {_DAMAGE[status]}. The file is damaged: "
                "copy it again."
            )

    def _layout(self, storage: Storage) -> _Layout:
        if storage.key not in self._layouts:
            with self._listing:
                if storage.key not in self._layouts:
                    self._layouts[storage.key] = _lay_out(storage, len(self._layouts) + 1)
        return self._layouts[storage.key]

    def _scratch(self, layout: _Layout) -> _Scratch:
        by_size: dict[int, _Scratch] = self._local.__dict__.setdefault("by_size", {})
        scratch = by_size.get(layout.chunk_bytes)
        if scratch is None or len(scratch.stored) < layout.largest_stored:
            if len(by_size) >= _KEPT_SIZES:
                by_size.clear()
            # Room for a checksum, or for gzip's growth of noise where another filter follows it.
            capacity = -(-(layout.chunk_bytes * 9 // 8 + 512) // 64) * 64
            slots = 1 + min(max(1, _KEPT_BYTES // capacity), _MAX_SLOTS)
            scratch = by_size[layout.chunk_bytes] = _Scratch(
                stored=aligned_bytes(max(capacity, layout.largest_stored)),
                spare=aligned_bytes(capacity),
                decoded=aligned_bytes(slots * capacity),
                kept=np.zeros((slots, 2), np.int64),
                inflated=np.zeros(1, np.intp),
            )
        return scratch


def _lay_out(storage: Storage, token: int) -> _Layout:
    index = chunk_index(storage)
    largest = int((index[:, 1] & 0xFFFFFFFF).max()) if storage.filters else storage.chunk_bytes
    return _Layout(
        token=token,
        addresses=index,
        chunk_shape=integers(storage.chunks),
        chunk_strides=integers(c_strides(storage.chunks, storage.dtype.itemsize)),
        grid_strides=integers(c_strides(storage.grid, 1)),
        chunk_bytes=storage.chunk_bytes,
        filters=integers(storage.filters),
        fill=np.array(bytearray.fromhex(storage.fill), np.uint8),
        largest_stored=min(largest, storage.stamps[0].size),
    )


@helper
def _fetch(
    descriptor: int, mapped: int, file_size: int, offset: int, size: int, buffer: Array
) -> tuple[int, int]:
    """A status, and the address of these bytes of the file."""
    if offset < 0 or size > file_size or offset > file_size - size or size > len(buffer):
        return CUT_SHORT, 0
    if mapped:
        return 0, mapped + offset
    return read_fully(descriptor, start_of(buffer), size, offset), start_of(buffer)


@helper
def _decoded(
    descriptor: int,
    mapped: int,
    file_size: int,
    layout: _Layout,
    scratch: _Scratch,
    number: int,
    is_used_whole: bool,
    inflater: int,
) -> tuple[int, int]:
    """A status, and the address of the decoded chunk."""
    slot = 0 if is_used_whole else 1 + (number + layout.token * 331) % (len(scratch.kept) - 1)
    capacity = len(scratch.spare)
    result = start_of(scratch.decoded) + slot * capacity
    if slot and scratch.kept[slot, 0] == layout.token and scratch.kept[slot, 1] == number:
        return 0, result
    scratch.kept[slot, 0] = 0
    address, packed = layout.addresses[number, 0], layout.addresses[number, 1]
    size = packed & 0xFFFFFFFF
    status, start = _fetch(descriptor, mapped, file_size, address, size, scratch.stored)
    if status == 0:
        status = decode.decode(
            start,
            size,
            layout.filters,
            packed >> 32,
            len(layout.fill),
            layout.chunk_bytes,
            result,
            start_of(scratch.spare),
            capacity,
            inflater,
            scratch.inflated,
        )
    if status == 0:
        scratch.kept[slot, 0], scratch.kept[slot, 1] = layout.token, number
    return status, result


@kernel
def _read_chunks(
    descriptor: int,
    mapped: int,
    file_size: int,
    layout: _Layout,
    scratch: _Scratch,
    window: Array,
    to: int,
    to_strides: Array,
) -> tuple[int, int]:
    """A status, and the number of the last chunk tried. `window` has start, step and count."""
    rank, itemsize = len(window), len(layout.fill)
    # `done` cells of the window lie before the current chunk on each axis, and `box` in it.
    done, box = np.zeros(rank, np.int64), np.zeros(rank, np.int64)
    strides, no_strides = np.zeros(rank, np.int64), np.zeros(rank, np.int64)
    inflater = new_inflater() if len(layout.filters) else 0
    if len(layout.filters) and not inflater:
        raise MemoryError
    axis = status = number = 0
    while axis >= 0 and status == 0:
        number, first, span, used, target = 0, 0, itemsize, itemsize, to
        for a in range(rank):
            step, size = window[a, 1], layout.chunk_shape[a]
            cell = window[a, 0] + done[a] * step
            box[a] = min(window[a, 2] - done[a], (size - 1 - cell % size) // step + 1)
            strides[a] = layout.chunk_strides[a] * step
            number += cell // size * layout.grid_strides[a]
            first += cell % size * layout.chunk_strides[a]
            span += (box[a] - 1) * strides[a]
            used *= box[a]
            target += done[a] * to_strides[a]
        address, source_strides = layout.addresses[number, 0], strides
        if address == 0:
            start, source_strides = start_of(layout.fill), no_strides
        elif len(layout.filters):
            whole = used == layout.chunk_bytes
            status, start = _decoded(
                descriptor, mapped, file_size, layout, scratch, number, whole, inflater
            )
            start += first
        else:
            offset = address + first
            status, start = _fetch(descriptor, mapped, file_size, offset, span, scratch.stored)
        if status == 0:
            copy_box(target, to_strides, start, source_strides, box, itemsize)
        axis = rank - 1
        while axis >= 0 and done[axis] + box[axis] == window[axis, 2]:
            done[axis] = 0
            axis -= 1
        if axis >= 0:
            done[axis] += box[axis]
    if inflater:
        free_inflater(inflater)
    return status, number
