"""Memory, as a kernel sees it: loads and stores, arrays of numbers, records, and calls.

Addresses and strides are plain integers, in bytes, so one compiled kernel serves every shape and
layout. Nothing knows where the memory at an address ends.
"""

import typing
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, NoReturn, TypeVar

import numpy as np
from llvmlite import ir

from dali_cosmo._arrays import CACHE_LINE, Array
from dali_cosmo._jit.builder import BIT, BYTE, C_INT, WORD, current_builder
from dali_cosmo._jit.values import FLOAT, INT, Value, as_value, call_by_name, llvm_type, require

SomeRecord = TypeVar("SomeRecord", bound="Record")

_VOID = ir.VoidType()
_NOT_VOLATILE = BIT(0)
_GARBAGE_BYTE = 0xA5


def _llvm_pointer(address: Any, target_type: Any) -> Any:
    return current_builder().inttoptr(as_value(address, INT).raw, target_type.as_pointer())


def load(address: Any, dtype: Any, lanes: int = 1) -> Any:
    """Read a scalar or a vector from an address of any alignment."""
    dtype = np.dtype(dtype)
    pointer = _llvm_pointer(address, llvm_type(dtype, lanes))
    return Value(current_builder().load(pointer, align=1), dtype, lanes)


def store(address: Any, value: Value) -> None:
    """Write a scalar or a vector to an address of any alignment."""
    current_builder().store(value.raw, _llvm_pointer(address, value.raw.type), align=1)


def stream_store(address: Any, value: Value) -> None:
    """Write a vector past the CPU's caches, which saves reading the memory that it overwrites.

    The address must be a multiple of the vector's size, or of a cache line if that is less.
    """
    alignment = min(CACHE_LINE, value.lanes * value.dtype.itemsize)
    require(lambda: address % alignment == 0, "a streamed store must be aligned", address)
    builder = current_builder()
    instruction = builder.store(value.raw, _llvm_pointer(address, value.raw.type), align=alignment)
    instruction.set_metadata("nontemporal", builder.module.add_metadata([C_INT(1)]))


def fence_streams() -> None:
    """Make streamed stores visible to other threads."""
    current_builder().fence("seq_cst")


def prefetch(address: Any) -> None:
    """Ask the CPU for this cache line. That never faults, so any address is safe."""
    for_reading = C_INT(0)
    into_second_level = C_INT(2)
    as_data = C_INT(1)
    pointer = _llvm_pointer(address, BYTE)
    call_by_name("llvm.prefetch.p0", _VOID, pointer, for_reading, into_second_level, as_data)


def memcpy(target: Any, source: Any, size: Any) -> None:
    """Copy bytes between ranges that do not overlap. A small constant size needs no call."""
    require(lambda: size >= 0, "the size of a copy cannot be negative", size)
    call_by_name(
        "llvm.memcpy.p0.p0.i64",
        _VOID,
        _llvm_pointer(target, BYTE),
        _llvm_pointer(source, BYTE),
        as_value(size, INT).raw,
        _NOT_VOLATILE,
    )


def on_stack(size: int) -> Any:
    """The address of `size` uninitialised bytes, which last until the kernel returns.

    In a loop it gives the same address each time. The checked mode fills the bytes with garbage.
    """
    if isinstance(size, Value):
        raise TypeError("The size of memory on the stack must be a constant.")
    builder = current_builder()
    slot = builder.stack_slot(ir.ArrayType(BYTE, size))
    slot.align = CACHE_LINE
    address = Value(builder.ptrtoint(slot, WORD), INT)
    if builder.is_checked:
        call("memset", address, _GARBAGE_BYTE, size)
    return address


def call(function: Any, *arguments: Any) -> Any:
    """Call a kernel or a C function, by address or by name, for a 64-bit result.

    The arguments are integers, `Numbers` or records. Nothing checks that they suit the function.
    """
    raws = [as_value(_as_number(argument), INT).raw for argument in arguments]
    if isinstance(function, str):
        return Value(call_by_name(function, WORD, *raws), INT)
    require(lambda: function != 0, "the address of a function cannot be 0", function)
    function_type = ir.FunctionType(WORD, [WORD] * len(raws))
    return Value(current_builder().call(_llvm_pointer(function, function_type), raws), INT)


def as_c_int(result: Any) -> Any:
    """The result of a C function that returns an `int`, which leaves the upper bits to chance."""
    return result.astype(np.int32).astype(INT)


def address_of_symbol(name: str) -> Any:
    """The address of a symbol of this process. Machine code is saved, so it cannot contain one."""
    builder = current_builder()
    symbol = builder.module.globals.get(name)
    if symbol is None:
        symbol = ir.GlobalVariable(builder.module, BYTE, name)
    return Value(builder.ptrtoint(symbol, WORD), INT)


class Pointer:
    """An address, `at`, with the type of what lies there: the base of `Numbers` and `Record`.

    Python's defaults for truth, equality and iteration would ignore the address, so are refused.
    """

    __iter__ = None

    if TYPE_CHECKING:
        at: Any

    def __init__(self, at: Any) -> None:
        vars(self)["at"] = at  # a record's `__setattr__` would store to memory

    def __bool__(self) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} has no truth value. Test its address, `.at`.")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} cannot be compared. Compare addresses, `.at`.")


def _as_number(item: Any) -> Any:
    """A pointer's address, or anything else as it is."""
    return item.at if isinstance(item, Pointer) else item


def _require_not_negative(index: Any) -> None:
    require(lambda: index >= 0, "an index cannot be negative", index)


class Numbers(Pointer):
    """An array of numbers from an address on. Integers of any size are read and written as int64.

    Only an array that is part of a record knows its `length`.
    """

    def __init__(self, at: Any, dtype: Any = INT, length: int | None = None) -> None:
        super().__init__(at)
        self.dtype = np.dtype(dtype)
        self._length = length
        self._value_dtype = self.dtype if self.dtype.kind == "f" else INT
        if self.dtype == np.uint64:
            raise TypeError("A uint64 does not fit in an int64. Use `load` and `store`.")

    def __getitem__(self, index: Any) -> Any:
        raw = current_builder().load(self._element_pointer(index), align=1)
        return Value(raw, self.dtype).astype(self._value_dtype)

    def __setitem__(self, index: Any, number: Any) -> None:
        if isinstance(number, Value):
            value = as_value(number, self._value_dtype).astype(self.dtype)
        else:
            value = as_value(number, self.dtype)
        current_builder().store(value.raw, self._element_pointer(index), align=1)

    def _element_pointer(self, index: Any) -> Any:
        _require_not_negative(index)
        if self._length is not None:
            problem = f"this index must be less than {self._length}"
            require(lambda: index < self._length, problem, index)
        first = _llvm_pointer(self.at, llvm_type(self.dtype))
        return current_builder().gep(first, [as_value(index, INT).raw], inbounds=True)


class _Field(NamedTuple):
    """One field of a record."""

    kind: Any  # int, float, Numbers or a subclass of Record
    dtype: np.dtype[Any]
    offset: int
    length: int | None  # of an array that lies in the record itself


class Record(Pointer):
    """A C struct at an address; `record[i]` is the i-th from there. A subclass lists its fields:

        int, float              a number of 64 bits
        Annotated[Numbers, n]   n integers, in the record itself
        Numbers, or a Record    the address of some

    Python sees the same bytes as a NumPy array of the structured type `dtype`, which `new` makes.
    """

    dtype: ClassVar[np.dtype[np.void]]
    _fields: ClassVar[dict[str, _Field]]
    _zeros: ClassVar[dict[str, int]]

    def __init_subclass__(cls) -> None:
        cls._fields = {}
        numpy_fields: list[Any] = []
        offset = 0
        for name, annotation in typing.get_type_hints(cls, include_extras=True).items():
            if typing.get_origin(annotation) is ClassVar:
                continue
            if name in ("at", "dtype") or hasattr(cls, name):
                raise TypeError(f"{cls.__name__}.{name} is taken, so it cannot be a field.")
            dtype = FLOAT if annotation is float else INT
            if typing.get_origin(annotation) is Annotated:
                kind, length = typing.get_args(annotation)
                cls._fields[name] = _Field(kind, dtype, offset, length)
                numpy_fields.append((name, dtype, (length,)))
                offset += length * dtype.itemsize
            else:
                cls._fields[name] = _Field(annotation, dtype, offset, None)
                numpy_fields.append((name, dtype))
                offset += dtype.itemsize
        cls.dtype = np.dtype(numpy_fields)
        cls._zeros = dict.fromkeys(cls._fields, 0)

    @classmethod
    def new(cls, **values: Any) -> Array:
        """Make one record in Python, as an array of length 1. Fields that are not named are 0."""
        fields = cls._zeros | values  # keeps the order of the record's fields
        if len(fields) != len(cls._zeros):
            unknown = ", ".join(name for name in values if name not in cls._zeros)
            raise TypeError(f"{cls.__name__} has no field named {unknown}.")
        return np.array([tuple(fields.values())], cls.dtype)

    def __getitem__(self: SomeRecord, index: Any) -> SomeRecord:
        _require_not_negative(index)
        return type(self)(self.at + index * self.dtype.itemsize)

    def _field(self, name: str) -> _Field:
        if name not in self._fields:
            raise AttributeError(f"{type(self).__name__} has no field named {name}.")
        return self._fields[name]

    if not TYPE_CHECKING:  # so that mypy finds misspelt fields

        def __getattr__(self, name: str) -> Any:
            field = self._field(name)
            if field.length is not None:
                return Numbers(self.at + field.offset, length=field.length)
            value = load(self.at + field.offset, field.dtype)
            if field.kind in (int, float):
                return value
            return field.kind(value)

        def __setattr__(self, name: str, item: Any) -> None:
            field = self._field(name)
            if field.length is not None:
                raise TypeError(f"{name} is an array in the record. Assign to its elements.")
            store(self.at + field.offset, as_value(_as_number(item), field.dtype))


def pointer_like(pointer: Pointer, address: Any) -> Pointer:
    """A pointer of the same type, at another address."""
    if isinstance(pointer, Numbers):
        return Numbers(address, pointer.dtype)
    return type(pointer)(address)


def address_if_like(pointer: Any, item: Any) -> Any:
    """The address of `item`, which must be a pointer of the same type as `pointer`."""
    if type(item) is not type(pointer):
        raise TypeError(f"Expected a {type(pointer).__name__}, but got a {type(item).__name__}.")
    if isinstance(pointer, Numbers) and item.dtype != pointer.dtype:
        raise TypeError(f"Expected Numbers of {pointer.dtype}, but got Numbers of {item.dtype}.")
    return item.at
