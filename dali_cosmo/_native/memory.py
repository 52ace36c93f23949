"""Raw memory access for kernels. Addresses and strides are in bytes.

Kernels take addresses, not arrays, so that one compiled version serves every rank and layout.
Callers take them from NumPy views, whose construction has checked the bounds.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic
from numpy.typing import NDArray

from dali_cosmo._native.jit import helper, kernel

Array = NDArray[Any]

LINE = 64
_RUNS_AHEAD = 16
SHORT_RUN = 2048  # the hardware does not foresee runs up to this long that lie far apart
_LARGER_THAN_CACHE = 2**21


def intrinsic(definition: Any) -> Any:
    return _intrinsic(definition)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def aligned_bytes(size: int, alignment: int = LINE) -> Array:
    raw = np.empty(size + alignment, np.uint8)
    start = -address_of(raw) % alignment
    return raw[start : start + size]


@intrinsic
def pointer(_typing: Any, address: Any, like: Any) -> Any:
    """`address` as a pointer to the elements of the array, or to the number type, `like`."""
    result = types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.intp, like), generate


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
def finish_streaming(_typing: Any) -> Any:
    """Make streamed stores visible to other threads."""
    return types.void(), lambda _context, builder, *_: builder.fence("seq_cst") and None


@helper
def stream(to: int, start: int, size: int) -> None:
    """A memcpy that writes past the caches, and so need not first read what it overwrites."""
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
    """Ask for a run. A prefetch never faults, so any address will do."""
    for line in range(address & -LINE, address + size, LINE):
        _prefetch_line(line)


@helper
def copy_runs(to: int, to_stride: int, start: int, stride: int, count: int, size: int) -> None:
    if size == 1:
        for i in range(count):
            memcpy(to + i * to_stride, start + i * stride, 1)
    elif size == 2:
        for i in range(count):
            memcpy(to + i * to_stride, start + i * stride, 2)
    elif size == 4:
        for i in range(count):
            memcpy(to + i * to_stride, start + i * stride, 4)
    else:
        for i in range(count):
            memcpy(to + i * to_stride, start + i * stride, size)


@helper
def _copy_scattered_runs(
    to: int,
    to_stride: int,
    start: int,
    stride: int,
    count: int,
    size: int,
    next_start: int,
    should_stream: bool,
) -> None:
    for i in range(count):
        ahead = i + min(count, _RUNS_AHEAD)
        prefetch((start if ahead < count else next_start - count * stride) + ahead * stride, size)
        if should_stream:
            stream(to + i * to_stride, start + i * stride, size)
        else:
            memcpy(to + i * to_stride, start + i * stride, size)


@helper
def offset_of(flat: int, shape: Array, strides: Array, axes: int) -> int:
    """The offset of the element with this C-order number among the first `axes` axes."""
    offset = 0
    for axis in range(axes - 1, -1, -1):
        offset += flat % shape[axis] * strides[axis]
        flat //= shape[axis]
    return offset


@kernel
def copy_box(
    to: int, to_strides: Array, start: int, strides: Array, shape: Array, itemsize: int
) -> None:
    size, axis = itemsize, len(shape) - 1
    while axis >= 0 and (shape[axis] == 1 or strides[axis] == to_strides[axis] == size):
        size *= shape[axis]
        axis -= 1
    if axis < 0:
        memcpy(to, start, size)
        return
    planes = 1
    for outer in range(axis):
        planes *= shape[outer]
    count, stride, to_stride = shape[axis], strides[axis], to_strides[axis]
    is_scattered = LINE <= size <= SHORT_RUN and stride > size + LINE
    is_large = planes * count * size >= _LARGER_THAN_CACHE
    should_stream = is_scattered and is_large and (to | to_stride | size) % LINE == 0
    source = start
    for plane in range(planes):
        target = to + offset_of(plane, shape, to_strides, axis)
        following = start + offset_of(plane + 1, shape, strides, axis)
        if is_scattered:
            _copy_scattered_runs(
                target, to_stride, source, stride, count, size, following, should_stream
            )
        else:
            copy_runs(target, to_stride, source, stride, count, size)
        source = following
    if should_stream:
        finish_streaming()


def integers(values: Any) -> Array:
    return np.array(values, np.int64)


def copy(target: Array, source: Array) -> None:
    """`target[...] = source`, without the GIL."""
    if target.dtype != source.dtype or target.shape != source.shape:
        np.copyto(target, source, casting="unsafe")
        return
    copy_box(
        address_of(target),
        integers(target.strides),
        address_of(source),
        integers(source.strides),
        integers(source.shape),
        source.itemsize,
    )
