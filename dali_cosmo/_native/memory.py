"""Raw memory access for kernels. Addresses and strides are in bytes.

Kernels take addresses, not arrays, so that one compiled version serves every shape and layout.
A *run* is a contiguous range of bytes. To *stream* is to write around the CPU caches.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic

from dali_cosmo._arrays import LINE, Array
from dali_cosmo._native.jit import helper

_RUNS_AHEAD = 16
_SHORT_RUN = 2048  # bytes; the CPU's own prefetcher misses scattered runs up to this long


def intrinsic(definition: Any) -> Any:
    return _intrinsic(definition)


@intrinsic
def pointer(_typing: Any, address: Any, like: Any) -> Any:
    """`address` as a pointer to the type of `like`, which is an array or a number type."""
    result = types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.intp, like), generate


@intrinsic
def record_at(_typing: Any, address: Any, like: Any) -> Any:
    """The record at `address`, of the same type as those in the array `like`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(like.dtype))

    return like.dtype(types.intp, like), generate


@intrinsic
def call(_typing: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` with a tuple of integers, and give its 64-bit result."""

    def generate(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        pairs = zip(cgutils.unpack_tuple(builder, given[1]), arguments, strict=True)
        values = [context.cast(builder, value, kind, types.int64) for value, kind in pairs]
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * len(values))
        return builder.call(builder.inttoptr(given[0], kind.as_pointer()), values)

    return types.int64(types.intp, arguments), generate


@intrinsic
def memcpy(_typing: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        to, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, start, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate


@intrinsic
def _prefetch_line(_typing: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        start = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        builder.call(call, [start, word(0), word(2), word(1)])

    return types.void(types.intp), generate


@intrinsic
def _stream_line(_typing: Any, target: Any, source: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        line = ir.VectorType(ir.IntType(64), LINE // 8).as_pointer()
        to, start = (builder.inttoptr(address, line) for address in arguments)
        store = builder.store(builder.load(start, align=1), to, align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.intp, types.intp), generate


@intrinsic
def _transpose_8_by_8(
    _typing: Any, target: Any, to_stride: Any, source: Any, stride: Any, like: Any
) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        kind = ir.VectorType(context.get_data_type(like.dtype), 8).as_pointer()
        to, rows = (
            [builder.inttoptr(builder.add(at, builder.mul(by, by.type(i))), kind) for i in range(8)]
            for at, by in (arguments[:2], arguments[2:4])
        )
        rows = [builder.load(row, align=1) for row in rows]
        for k in (1, 2, 4):  # swap the corners of blocks of side 2k
            low = [8 + j - k if j & k else j for j in range(8)]
            masks = [ir.VectorType(ir.IntType(32), 8)([j + by for j in low]) for by in (0, k)]
            rows = [
                builder.shuffle_vector(rows[i & ~k], rows[i | k], masks[bool(i & k)])
                for i in range(8)
            ]
        for row, address in zip(rows, to, strict=True):
            builder.store(row, address, align=1)

    return types.void(*[types.intp] * 4, like), generate


@intrinsic
def finish_streaming(_typing: Any) -> Any:
    """Make streamed stores visible to other threads."""
    return types.void(), lambda _context, builder, *_: builder.fence("seq_cst") and None


@helper
def stream(to: int, start: int, size: int) -> None:
    """A memcpy with non-temporal stores, which need not first read what they overwrite."""
    head = min(size, -to % LINE)
    tail = head + (size - head) // LINE * LINE
    if head:
        memcpy(to, start, head)
    for at in range(head, tail, LINE):
        _stream_line(to + at, start + at)
    if tail < size:
        memcpy(to + tail, start + tail, size - tail)


@helper
def start_of(array: Array) -> int:
    """`address_of`, for kernels."""
    return int(np.intp(array.ctypes.data))


@helper
def prefetch(address: int, size: int) -> None:
    """Ask the CPU to load these bytes into its cache. This never faults, so any address is safe."""
    for line in range(address & -LINE, address + size, LINE):
        _prefetch_line(line)


@helper
def copy_runs(to: int, to_stride: int, start: int, stride: int, count: int, size: int) -> None:
    """Copy `count` runs of `size` bytes. Common sizes have their own loops, with memcpy inlined."""
    if size == 1:
        for i in range(count):
            memcpy(to + i * to_stride, start + i * stride, 1)
    elif size == 2:
        for i in range(count):
            memcpy(to + i * to_stride, start + i * stride, 2)
    elif size == 4:
        for i in range(count):
            memcpy(to + i * to_stride, start + i * stride, 4)
    elif size == 8:
        for i in range(count):
            memcpy(to + i * to_stride, start + i * stride, 8)
    elif size == 12:
        for i in range(count):
            memcpy(to + i * to_stride, start + i * stride, 12)
    else:
        for i in range(count):
            memcpy(to + i * to_stride, start + i * stride, size)


@helper
def transpose(
    to: int, pitch: int, start: int, stride: int, runs: int, cells: int, like: Array
) -> None:
    """Copy each run to a column, in 8 x 8 blocks. `runs` and `cells` must both be at least 8."""
    size = like.itemsize
    for first_run in range(0, runs, 8):
        for first_cell in range(0, cells, 8):
            run, cell = min(first_run, runs - 8), min(first_cell, cells - 8)
            source = start + run * stride + cell * size
            _transpose_8_by_8(to + cell * pitch + run * size, pitch, source, stride, like)


@helper
def offset_of(flat: int, shape: Any, strides: Any, axes: int) -> int:
    """The offset of the element with this C-order number among the first `axes` axes."""
    offset = 0
    for axis in range(axes - 1, -1, -1):
        if shape[axis] > 1:
            offset += flat % shape[axis] * strides[axis]
            flat //= shape[axis]
    return offset


@helper
def copy_strided(
    to: int,
    to_strides: Array,
    start: int,
    strides: Array,
    shape: Array,
    itemsize: int,
    should_stream: bool,
) -> None:
    size, axis = itemsize, len(shape) - 1
    while axis > 0 and (shape[axis] == 1 or strides[axis] == to_strides[axis] == size):
        size *= shape[axis]
        axis -= 1
    planes = 1
    for outer in range(axis):
        planes *= shape[outer]
    count, stride, to_stride = shape[axis], strides[axis], to_strides[axis]
    is_scattered = LINE <= size <= _SHORT_RUN and stride > size + LINE
    should_stream &= size > _SHORT_RUN or (to | to_stride | size) % LINE == 0
    source = start
    for plane in range(planes):
        target = to + offset_of(plane, shape, to_strides, axis)
        following = start + offset_of(plane + 1, shape, strides, axis)
        if is_scattered or should_stream:
            for i in range(count):
                if is_scattered:
                    ahead = i + min(count, _RUNS_AHEAD)
                    base = source if ahead < count else following - count * stride
                    prefetch(base + ahead * stride, size)
                if should_stream:
                    stream(target + i * to_stride, source + i * stride, size)
                else:
                    memcpy(target + i * to_stride, source + i * stride, size)
        else:
            copy_runs(target, to_stride, source, stride, count, size)
        source = following
