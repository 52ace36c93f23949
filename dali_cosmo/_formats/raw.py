"""Files of bare numbers, without a header. The spec's `raw` gives their type and shape."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dali_cosmo._arrays import MAX_NDIM
from dali_cosmo._formats.format import DatasetInfo, Format
from dali_cosmo._formats.stored_array import WHOLE_FILE, StoredArray, real_type
from dali_cosmo._spec.raw import Raw
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo._storage.versions import FileVersion

_ANY_LENGTH = -1  # in the shape of `raw`: an axis as long as the file allows
# Fortran writes a record's length before and after it, in this many bytes by its compiler.
_FORTRAN_MARKER_BYTES = (4, 8)


class RawFormat(Format):
    """A file of bare numbers. It tells nothing of itself, so `describe_raw` needs the spec."""

    suffixes = (".bin", ".raw")

    def list_datasets(self) -> Iterator[DatasetInfo]:
        size = self.file_versions[self.path].size
        yield DatasetInfo(WHOLE_FILE, f"{size:,} bytes with no header, which `raw` can describe")


def describe_raw(file_version: FileVersion, raw: Raw) -> StoredArray:
    """Describe the array that `raw` says is in the file. It must account for every byte."""
    dtype = np.dtype(raw.dtype)
    is_fortran = raw.order == "F"
    num_planes, *plane_shape = raw.shape[::-1] if is_fortran else raw.shape
    plane_stride = math.prod(plane_shape) * dtype.itemsize + raw.gap
    # No gap follows the last plane.
    available_bytes = file_version.size - raw.offset - raw.trailer + raw.gap
    if num_planes == _ANY_LENGTH:
        num_planes = max(1, available_bytes // plane_stride)
    surplus_bytes = available_bytes - num_planes * plane_stride
    if surplus_bytes:
        raise Unreadable(
            _explain_wrong_size(file_version.size, raw, num_planes, plane_stride, surplus_bytes)
        )

    shape = tuple(num_planes if size == _ANY_LENGTH else size for size in raw.shape)
    # One file may be described in several ways, which the name must tell apart.
    name = f"{WHOLE_FILE} of {dtype.str} {shape} in {raw.order} order at byte {raw.offset}"
    if not raw.gap:
        return describe_contiguous(file_version, name, shape, dtype, raw.offset, is_fortran)

    # Each plane is a chunk.
    name += f" with gaps of {raw.gap}"
    array = describe_contiguous(file_version, name, shape, dtype, offset=0, is_fortran=False)
    chunks = list(array.shape)
    chunks[len(shape) - 1 if is_fortran else 0] = 1
    plane_offsets = raw.offset + plane_stride * np.arange(num_planes)
    array = array.replace(
        chunks=tuple(chunks), chunk_table=plane_offsets[:, None], may_lack_chunks=False
    )
    if is_fortran:
        return in_fortran_order(array, len(shape))
    return array


def _explain_wrong_size(
    file_bytes: int, raw: Raw, num_planes: int, plane_stride: int, surplus_bytes: int
) -> str:
    expected = f"{num_planes * plane_stride - raw.gap:,}"
    if _ANY_LENGTH in raw.shape:
        expected = f"a multiple of {plane_stride:,}"
        if raw.gap:
            expected += f", less one gap of {raw.gap},"
    hint = "Check `dtype` and `shape`, and give any other bytes as `offset`, `gap` and `trailer`."
    if raw.offset or raw.trailer:
        expected += f" and {raw.offset + raw.trailer:,} more"
    elif surplus_bytes / 2 in _FORTRAN_MARKER_BYTES:
        marker = surplus_bytes // 2
        hint = f"If it is a Fortran record, add offset: {marker} and trailer: {marker}."
    return f"has {file_bytes:,} bytes, but `raw` describes {expected}. {hint}"


def describe_contiguous(
    file_version: FileVersion,
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    offset: int,
    is_fortran: bool,
) -> StoredArray:
    """Describe an uncompressed array whose bytes lie together in a file, from `offset` on.

    Complex numbers become a last axis of two floats.
    """
    rank = len(shape)
    if dtype.kind == "c":
        shape = (*shape, 2)
        dtype = real_type(dtype)
    if len(shape) >= MAX_NDIM:
        raise Unreadable(f"has {len(shape)} axes, but at most {MAX_NDIM - 1} can be read.")
    array = StoredArray(
        path=file_version.path,
        name=name,
        file_versions=(file_version,),
        shape=shape,
        typestr=dtype.str,
        needs_library_because=None,
        offset=offset,
        is_self_contained=True,
        fill_hex="00" * dtype.itemsize,
    )
    if is_fortran:
        return in_fortran_order(array, rank)
    return array


def in_fortran_order(array: StoredArray, rank: int) -> StoredArray:
    """Describe the same values, given that the bytes run backwards over the first `rank` axes.

    A further axis holds a complex number's two parts, which stay side by side.
    """
    return array.with_axis_order([*reversed(range(rank)), *range(rank, len(array.shape))])
