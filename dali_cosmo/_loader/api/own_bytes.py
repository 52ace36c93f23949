"""Writes part of a memmap without touching the bytes beside it.

A change through a mapping marks its whole page. On a shared file system, each node would write its
own copy of that page back, over the cells that another node had changed.
"""

import mmap
import os
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, address_of, runs_of


def assign(out: Any, place: tuple[Any, ...], values: Array) -> None:
    """`out[place] = values`, for a place that is made of indices and slices."""
    whole = out
    while isinstance(whole, np.ndarray) and not isinstance(whole.base, mmap.mmap):
        whole = whole.base
    is_shared = isinstance(whole, np.memmap) and whole.mode in ("r+", "w+") and out.flags.writeable
    if not (is_shared and os.path.isfile(path := _file_mapped_at(address_of(whole)))):
        out[place] = values
        return
    target = out[place]
    order = np.argsort(target.strides, kind="stable")[::-1]
    target, values = (
        target.transpose(order),
        np.ascontiguousarray(values.transpose(order), out.dtype),
    )
    offsets, run = runs_of(target)
    offsets += whole.offset + address_of(target) - address_of(whole)
    content = values.reshape(-1).view(np.uint8).data
    with open(path, "r+b", buffering=0) as file:
        descriptor, start = file.fileno(), 0
        for offset in offsets.tolist():
            shift, stop = offset - start, start + run
            while start < stop:
                start += os.pwrite(descriptor, content[start:stop], start + shift)


def _file_mapped_at(address: int) -> str:
    """Its name now, with " (deleted)" if it has none. A memmap's `filename` may be stale."""
    with open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            start, stop = line.partition(b" ")[0].split(b"-")
            if int(start, 16) <= address < int(stop, 16):
                return os.fsdecode(line.rstrip(b"\n").split(maxsplit=5)[-1])
    return ""
