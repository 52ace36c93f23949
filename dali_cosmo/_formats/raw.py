"""Files of bare numbers, whose type and shape the spec gives."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dali_cosmo._arrays import RANK
from dali_cosmo._formats.format import DatasetInfo, Format
from dali_cosmo._formats.stored_array import WHOLE_FILE, StoredArray
from dali_cosmo._spec.raw import Raw
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.versions import FileVersion

_RECORD_MARKERS = (4, 8)  # the bytes with which Fortran's compilers enclose a record


class Bare(Format):
    suffixes = (".bin", ".raw")

    def walk(self) -> Iterator[DatasetInfo]:
        size = self.file_versions[self.path].size
        yield DatasetInfo(WHOLE_FILE, f"{size:,} bytes with no header, which `raw` can describe")


def described(file_version: FileVersion, raw: Raw) -> StoredArray:
    dtype, room = np.dtype(raw.dtype), file_version.size - raw.offset - raw.trailer
    needed = abs(math.prod(raw.shape)) * dtype.itemsize
    count = max(1, room // needed) if -1 in raw.shape else 1
    if count * needed != room:
        over = room - count * needed
        hint = "Check `dtype` and `shape`, and give any other bytes as `offset` and `trailer`."
        if over / 2 in _RECORD_MARKERS and not raw.offset and not raw.trailer:
            hint = f"If it is a Fortran record, add offset: {over // 2} and trailer: {over // 2}."
        besides = f" and {raw.offset + raw.trailer:,} more" * bool(raw.offset or raw.trailer)
        raise Unreadable(
            f"has {file_version.size:,} bytes, but `raw` describes {'a multiple of ' * (-1 in raw.shape)}"  # noqa: E501
            f"{needed:,}{besides}. {hint}"
        )
    shape = tuple(count if size == -1 else size for size in raw.shape)
    name = f"{WHOLE_FILE} of {dtype.str} {shape} in {raw.order} order at byte {raw.offset}"
    return one_chunk(file_version, name, shape, dtype, raw.offset, raw.order == "F")


def one_chunk(
    file_version: FileVersion,
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    offset: int,
    is_fortran: bool,
) -> StoredArray:
    rank, pair = len(shape), (2,) * (dtype.kind == "c")
    shape, dtype = shape + pair, np.zeros(0, dtype).real.dtype
    if len(shape) >= RANK:
        raise Unreadable(f"has {len(shape)} axes, but at most {RANK - 1} can be read.")
    array = StoredArray(
        path=file_version.path,
        name=name,
        file_versions=(file_version,),
        shape=shape,
        typestr=dtype.str,
        obstacle=None,
        offset=offset,
        is_self_contained=True,
        fill="00" * dtype.itemsize,
    )
    order = [*reversed(range(rank)), *range(rank, len(shape))]
    return array.stored_in_order(order) if is_fortran else array
