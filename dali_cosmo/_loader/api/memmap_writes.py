"""Writes part of a memmap without touching the bytes beside it, for `loader.stitch`.

A change through a mapping marks its whole page. On a shared file system, each node would write its
own copy of that page back, over the cells that another node had changed. So the values go to the
memmap's file through `pwrite`, which changes only the bytes that it is given.
"""

import mmap
import os
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, address_of, contiguous_runs

_MODES_THAT_WRITE_TO_FILE = ("r+", "w+")


def assign(out: Any, selection: tuple[int | slice, ...], values: Array) -> None:
    """Do `out[selection] = values`; through the file, if `out` is a memmap or a view of one.

    `values` must have the selection's shape: it is not broadcast.
    """
    memmap = _find_writable_memmap(out)
    if memmap is not None:
        path = _path_mapped_at(address_of(memmap))
        if os.path.isfile(path):  # a deleted file can be reached only through the mapping
            _write_to_file(path, memmap, out[selection], values)
            return
    out[selection] = values


def _find_writable_memmap(out: Any) -> "np.memmap[Any, Any] | None":
    """Return the whole memmap that `out` is a view of, if writing to `out` would reach a file."""
    # A view of a memmap is an `np.memmap` too, but `offset` is right only for the whole one.
    base = out
    while isinstance(base, np.ndarray) and not isinstance(base.base, mmap.mmap):
        base = base.base
    if not isinstance(base, np.memmap):
        return None
    if base.mode in _MODES_THAT_WRITE_TO_FILE and out.flags.writeable:
        return base
    return None


def _path_mapped_at(address: int) -> str:
    """Return the present path of the file that is mapped at an address, or "" if there is none.

    It ends in " (deleted)" if the file has been removed. A memmap's `filename` may be out of date.
    """
    with open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            # Its columns: start-stop, permissions, offset, device, inode and path.
            columns = line.rstrip(b"\n").split(maxsplit=5)
            start, stop = columns[0].split(b"-")
            if int(start, 16) <= address < int(stop, 16):
                return os.fsdecode(columns[-1])
    return ""


def _write_to_file(path: str, memmap: "np.memmap[Any, Any]", target: Array, values: Array) -> None:
    """Write the values to those bytes of the file that `target`, a view of the memmap, shows."""
    # Put the axes in the file's order, so that the contiguous runs are as long as they can be.
    axis_order = np.argsort(target.strides, kind="stable")[::-1]
    target = target.transpose(axis_order)
    values = np.ascontiguousarray(values.transpose(axis_order), target.dtype)
    value_bytes = values.reshape(-1).view(np.uint8).data

    run_offsets, bytes_per_run = contiguous_runs(target)  # in bytes from `target`'s first value
    target_offset = memmap.offset + address_of(target) - address_of(memmap)
    file_offsets = (target_offset + run_offsets).tolist()
    with open(path, "r+b", buffering=0) as file:
        descriptor = file.fileno()
        position = 0  # in `value_bytes`
        for file_offset in file_offsets:
            run_end = position + bytes_per_run
            while position < run_end:  # one call may write only a part
                num_written = os.pwrite(descriptor, value_bytes[position:run_end], file_offset)
                position += num_written
                file_offset += num_written
