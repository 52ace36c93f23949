"""Memory, as a kernel sees it. Addresses and strides are plain integers, in bytes.

So one compiled kernel serves every shape and layout. Nothing checks bounds.
"""

import math
import typing
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

import numpy as np
from llvmlite import ir

from dali_cosmo._arrays import CACHE_LINE, Array
from dali_cosmo._jit.values import BUILDER, FLOAT, INT, Value, as_value, call_by_name, llvm_type

SomeRecord = TypeVar("SomeRecord", bound="Record")

_BYTE, _WORD, _C_INT = ir.IntType(8), ir.IntType(64), ir.IntType(32)


def _pointer(address: Any, kind: Any) -> Any:
    return BUILDER.get().inttoptr(as_value(address, INT).raw, kind.as_pointer())


def load(address: Any, dtype: Any, lanes: int = 1) -> Any:
    raw = BUILDER.get().load(_pointer(address, llvm_type(np.dtype(dtype), lanes)), align=1)
    return Value(raw, np.dtype(dtype), lanes)


def store(address: Any, value: Value) -> None:
    BUILDER.get().store(value.raw, _pointer(address, value.raw.type), align=1)


def stream(address: Any, value: Value) -> None:
    """Store an aligned vector around the CPU's caches, which saves reading what it overwrites."""
    builder, size = BUILDER.get(), min(CACHE_LINE, value.lanes * value.dtype.itemsize)
    written = builder.store(value.raw, _pointer(address, value.raw.type), align=size)
    written.set_metadata("nontemporal", builder.module.add_metadata([_C_INT(1)]))


def fence_streams() -> None:
    """Make streamed stores visible to other threads."""
    BUILDER.get().fence("seq_cst")


def prefetch(address: Any) -> None:
    """Ask the CPU for this cache line. That never faults, so any address is safe."""
    how = _C_INT(0), _C_INT(2), _C_INT(1)  # to be read, into the second level, as data
    call_by_name("llvm.prefetch.p0", ir.VoidType(), _pointer(address, _BYTE), *how)


def memcpy(to: Any, start: Any, size: Any) -> None:
    places = _pointer(to, _BYTE), _pointer(start, _BYTE), as_value(size, INT).raw
    call_by_name("llvm.memcpy.p0.p0.i64", ir.VoidType(), *places, ir.IntType(1)(0))


def stack_slot(kind: Any) -> Any:
    with (builder := BUILDER.get()).goto_entry_block():
        return builder.alloca(kind)


def on_stack(size: int) -> Any:
    """The address of so many bytes, which last until the kernel returns."""
    slot = stack_slot(ir.ArrayType(_BYTE, size))
    slot.align = CACHE_LINE
    return Value(BUILDER.get().ptrtoint(slot, _WORD), INT)


def call(function: Any, *arguments: Any) -> Any:
    """Call a kernel or a C function of integers, by address or by name, for a 64-bit result."""
    raws = [as_value(getattr(each, "at", each), INT).raw for each in arguments]
    if isinstance(function, str):
        return Value(call_by_name(function, _WORD, *raws), INT)
    kind = ir.FunctionType(_WORD, [_WORD] * len(raws))
    return Value(BUILDER.get().call(_pointer(function, kind), raws), INT)


def as_c_int(result: Any) -> Any:
    """The result of a C function that returns an `int`, and leaves the upper bits to chance."""
    return result.astype(np.int32).astype(INT)


def address_called(name: str) -> Any:
    """An address that the process gives by name. Compiled code goes to disk, so holds none."""
    builder = BUILDER.get()
    symbol = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, _BYTE, name)
    return Value(builder.ptrtoint(symbol, _WORD), INT)


class Numbers:
    """The numbers from an address on. Integers of any size are read and written as int64."""

    def __init__(self, at: Any, dtype: Any = INT) -> None:
        self.at, self.dtype = at, np.dtype(dtype)
        self._wide = self.dtype if self.dtype.kind == "f" else INT

    def _place(self, index: Any) -> Any:
        first = _pointer(self.at, llvm_type(self.dtype))
        return BUILDER.get().gep(first, [as_value(index, INT).raw], inbounds=True)

    def __getitem__(self, index: Any) -> Any:
        return Value(BUILDER.get().load(self._place(index), align=1), self.dtype).astype(self._wide)

    def __setitem__(self, index: Any, value: Any) -> None:
        narrow = as_value(value, self._wide).astype(self.dtype)
        BUILDER.get().store(narrow.raw, self._place(index), align=1)


class Record:
    """A record `at` an address; `record[i]` is the i-th from there. A subclass lists its fields:

    int, float              a number
    Annotated[Numbers, n]   n integers
    Numbers, or a Record    the address of some

    Python fills the same records as NumPy arrays of `dtype`.
    """

    dtype: ClassVar[np.dtype[np.void]]
    _fields: ClassVar[dict[str, tuple[Any, int]]]
    _zeros: ClassVar[dict[str, int]]

    def __init_subclass__(cls) -> None:
        hints = typing.get_type_hints(cls, include_extras=True)
        own = {name: kind for name, kind in hints.items() if name not in Record.__annotations__}
        counts = {name: getattr(kind, "__metadata__", ()) for name, kind in own.items()}
        cls.dtype = np.dtype([(n, FLOAT if own[n] is float else INT, counts[n]) for n in own])
        cls._zeros = dict.fromkeys(own, 0)
        cls._fields, offset = {}, 0
        for name, kind in own.items():
            cls._fields[name], offset = (kind, offset), offset + 8 * math.prod(counts[name])

    def __init__(self, at: Any) -> None:
        vars(self)["at"] = at

    @classmethod
    def new(cls, **values: Any) -> Array:
        """Make one record in Python, as an array of length 1. Fields that are not named are 0."""
        fields = cls._zeros | values  # keeps the order of the record's fields
        if len(fields) != len(cls._zeros):
            unknown = ", ".join(name for name in values if name not in cls._zeros)
            raise TypeError(f"{cls.__name__} has no field named {unknown}.")
        return np.array([tuple(fields.values())], cls.dtype)

    @classmethod
    def holding(cls, **values: Any) -> Array:
        """For Python: one record with these values, and zeros elsewhere."""
        record = np.zeros(1, cls.dtype)
        for name, value in values.items():
            record[name] = value
        return record

    def __getitem__(self: SomeRecord, index: Any) -> SomeRecord:
        return type(self)(self.at + index * self.dtype.itemsize)

    if TYPE_CHECKING:
        at: Any
    else:

        def __getattr__(self, name: str) -> Any:
            kind, offset = self._fields[name]
            if typing.get_origin(kind) is Annotated:
                return Numbers(self.at + offset)
            value = load(self.at + offset, FLOAT if kind is float else INT)
            return value if kind in (int, float) else kind(value)

        def __setattr__(self, name: str, value: Any) -> None:
            kind, offset = self._fields[name]
            number = getattr(value, "at", value)
            store(self.at + offset, as_value(number, FLOAT if kind is float else INT))
