"""Numbers and vectors inside a kernel. An operator on one adds an instruction to the kernel.

They behave as NumPy's do: integers have a fixed width and wrap around, and floats follow IEEE 754.
But nothing is promoted. Both operands must have one type, except that a Python number or a boolean
takes the other's type, and that a scalar is repeated to match a vector.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from dali_cosmo._jit.builder import BIT, C_INT, WORD, current_builder

BOOL = np.dtype(bool)
INT = np.dtype(np.int64)
FLOAT = np.dtype(np.float64)

INTEGER_CONSTANTS = (int, np.integer, np.bool_)
CONSTANTS = (*INTEGER_CONSTANTS, float, np.floating)

_FLOAT_TYPES = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}

# For each operator, the builder's method for each kind of NumPy type that supports it.
_INSTRUCTIONS = {
    "+": {"i": "add", "u": "add", "f": "fadd"},
    "-": {"i": "sub", "u": "sub", "f": "fsub"},
    "*": {"i": "mul", "u": "mul", "f": "fmul"},
    "/": {"f": "fdiv"},
    "&": {"i": "and_", "u": "and_", "b": "and_"},
    "|": {"i": "or_", "u": "or_", "b": "or_"},
    "^": {"i": "xor", "u": "xor", "b": "xor"},
    "<<": {"i": "shl", "u": "shl"},
    ">>": {"i": "ashr", "u": "lshr"},
}


@functools.cache
def llvm_type(dtype: np.dtype[Any], lanes: int = 1) -> Any:
    """LLVM's type for a scalar or a vector of this NumPy type."""
    if dtype.kind not in "biuf" or dtype.itemsize > 8 or not dtype.isnative:
        raise TypeError(f"Kernels do not support the type {dtype.str}.")
    if dtype.kind == "f":
        scalar_type = _FLOAT_TYPES[dtype.itemsize]()
    elif dtype.kind == "b":
        scalar_type = BIT
    else:
        scalar_type = ir.IntType(8 * dtype.itemsize)
    if lanes == 1:
        return scalar_type
    return ir.VectorType(scalar_type, lanes)


def _arithmetic(symbol: str, first: Any, second: Any) -> "Value":
    left, right = _with_common_type(first, second)
    instructions = _INSTRUCTIONS[symbol]
    if left.dtype.kind == "b" and "b" not in instructions:  # as in Python, True + True is 2
        left = left.astype(INT)
        right = right.astype(INT)
    if left.dtype.kind not in instructions:
        raise TypeError(f"`{symbol}` is not supported for {left.dtype}. Convert with `astype`.")
    add_instruction = getattr(current_builder(), instructions[left.dtype.kind])
    return left.with_raw(add_instruction(left.raw, right.raw))


def _shift(symbol: str, number: Any, count: Any) -> "Value":
    """Shift bits. LLVM leaves the result undefined unless the count is less than the width."""
    dtype = common_type([number, count])
    if dtype == BOOL:
        dtype = INT
    width = 8 * dtype.itemsize
    problem = f"a shift count must be from 0 to {width - 1}"
    require(lambda: (count >= 0) & (count < width), problem, count)
    return _arithmetic(symbol, number, count)


def _compare(symbol: str, first: Any, second: Any) -> "Value":
    left, right = _with_common_type(first, second)
    builder = current_builder()
    if left.dtype.kind == "f" and symbol == "!=":
        add_instruction = builder.fcmp_unordered  # the only comparison that is true for NaN
    elif left.dtype.kind == "f":
        add_instruction = builder.fcmp_ordered
    elif left.dtype.kind == "i":
        add_instruction = builder.icmp_signed
    else:
        add_instruction = builder.icmp_unsigned
    return Value(add_instruction(symbol, left.raw, right.raw), BOOL, left.lanes)


def _divide(number: Any, divisor: Any) -> tuple[Any, Any]:
    """Python's `divmod`, for integers and a positive divisor."""
    dtype = common_type([number, divisor])
    if dtype.kind not in "iu":
        raise TypeError(f"`//`, `%` and `divmod` are not supported for {dtype}.")
    require(lambda: divisor > 0, "a divisor must be positive", divisor)

    if isinstance(divisor, Value):
        # So that a damaged file cannot make the CPU trap, even where nothing is checked.
        divisor = where(divisor > 0, divisor, 1)
    elif isinstance(divisor, int) and divisor.bit_count() == 1:
        return number >> (divisor.bit_length() - 1), number & (divisor - 1)

    number, divisor = _with_common_type(number, divisor)
    builder = current_builder()
    if dtype.kind == "u":
        quotient = number.with_raw(builder.udiv(number.raw, divisor.raw))
        return quotient, number - quotient * divisor

    # The CPU rounds towards zero, and Python down.
    quotient = number.with_raw(builder.sdiv(number.raw, divisor.raw))
    remainder = number - quotient * divisor
    was_rounded_up = remainder < 0
    return quotient - was_rounded_up, where(was_rounded_up, remainder + divisor, remainder)


def _method(operation: Callable[[str, Any, Any], "Value"], symbol: str) -> Callable[..., Any]:
    """The method for `value <symbol> other`."""
    return lambda value, other: operation(symbol, value, other)


def _reflected(operation: Callable[[str, Any, Any], "Value"], symbol: str) -> Callable[..., Any]:
    """The method for `other <symbol> value`."""
    return lambda value, other: operation(symbol, other, value)


class Value:
    """A number, or a vector of `lanes` numbers, that is known only when the kernel runs.

    `raw` is the LLVM instruction or constant that produces it.
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave their operators to us
    __iter__ = None  # or Python would iterate through `__getitem__`

    def __init__(self, raw: Any, dtype: np.dtype[Any], lanes: int = 1) -> None:
        self.raw = raw
        self.dtype = dtype
        self.lanes = lanes

    __add__ = _method(_arithmetic, "+")
    __sub__ = _method(_arithmetic, "-")
    __mul__ = _method(_arithmetic, "*")
    __truediv__ = _method(_arithmetic, "/")
    __and__ = _method(_arithmetic, "&")
    __or__ = _method(_arithmetic, "|")
    __xor__ = _method(_arithmetic, "^")
    __lshift__ = _method(_shift, "<<")
    __rshift__ = _method(_shift, ">>")

    __radd__ = _reflected(_arithmetic, "+")
    __rsub__ = _reflected(_arithmetic, "-")
    __rmul__ = _reflected(_arithmetic, "*")
    __rtruediv__ = _reflected(_arithmetic, "/")
    __rand__ = _reflected(_arithmetic, "&")
    __ror__ = _reflected(_arithmetic, "|")
    __rxor__ = _reflected(_arithmetic, "^")
    __rlshift__ = _reflected(_shift, "<<")
    __rrshift__ = _reflected(_shift, ">>")

    __lt__ = _method(_compare, "<")
    __le__ = _method(_compare, "<=")
    __gt__ = _method(_compare, ">")
    __ge__ = _method(_compare, ">=")
    __eq__ = _method(_compare, "==")
    __ne__ = _method(_compare, "!=")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return _divide(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return _divide(other, self)

    def __floordiv__(self, other: Any) -> Any:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Any) -> Any:
        return _divide(other, self)[0]

    def __mod__(self, other: Any) -> Any:
        return _divide(self, other)[1]

    def __rmod__(self, other: Any) -> Any:
        return _divide(other, self)[1]

    def __neg__(self) -> Any:
        if self.dtype.kind == "f":
            return self * -1  # 0 - x would lose the sign of a zero
        return 0 - self

    def __invert__(self) -> "Value":
        if self.dtype == BOOL and self.lanes == 1:
            raise TypeError("`~True` is -2 in Python, but False in NumPy. Use `not`.")
        return self.with_raw(current_builder().not_(self.raw))

    def __abs__(self) -> Any:
        if self.dtype.kind == "f":
            return intrinsic("fabs", self)
        return where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("Only a `helper` or `Kernel` can branch on a value. Or use `where`.")

    def __getitem__(self, lane: int) -> "Value":
        """One lane of a vector. Its number must be a constant."""
        if self.lanes == 1:
            raise TypeError("A scalar cannot be indexed. For an address, use `Numbers`.")
        if not -self.lanes <= lane < self.lanes:
            raise IndexError(f"A vector of {self.lanes} lanes has no lane {lane}.")
        raw = current_builder().extract_element(self.raw, C_INT(lane % self.lanes))
        return Value(raw, self.dtype)

    def with_raw(self, raw: Any) -> "Value":
        """Wrap an LLVM value that has the same type and lanes as this one."""
        return Value(raw, self.dtype, self.lanes)

    def astype(self, dtype: Any) -> "Value":
        """Convert each lane to another type, as NumPy does."""
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return _compare("!=", self, 0)
        add_instruction = getattr(current_builder(), _cast_instruction(self.dtype, dtype))
        return Value(add_instruction(self.raw, llvm_type(dtype, self.lanes)), dtype, self.lanes)

    def view(self, dtype: Any) -> "Value":
        """The same bits as another type, of which a vector may then have more or fewer lanes."""
        dtype = np.dtype(dtype)
        lanes, spare_bytes = divmod(self.lanes * self.dtype.itemsize, dtype.itemsize)
        if spare_bytes or BOOL in (self.dtype, dtype):
            raise TypeError(f"{self.lanes} x {self.dtype} cannot be viewed as {dtype}.")
        return Value(current_builder().bitcast(self.raw, llvm_type(dtype, lanes)), dtype, lanes)

    def byteswap(self) -> "Value":
        """Each lane with its bytes in the opposite order."""
        type_name = f"i{8 * self.dtype.itemsize}"
        if self.lanes > 1:
            type_name = f"v{self.lanes}{type_name}"
        bits = self.view(f"u{self.dtype.itemsize}")
        swapped = call_by_name(f"llvm.bswap.{type_name}", bits.raw.type, bits.raw)
        return bits.with_raw(swapped).view(self.dtype)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """A vector of the listed lanes. Those of `other` are numbered after this vector's."""
        if other is None:
            other = self
        mask = ir.VectorType(C_INT, len(lanes))(list(lanes))
        raw = current_builder().shuffle_vector(self.raw, other.raw, mask)
        return Value(raw, self.dtype, len(lanes))

    def any(self) -> Any:
        """Whether any lane is true."""
        mask = self._lane_mask()
        return Value(current_builder().icmp_unsigned("!=", mask, mask.type(0)), BOOL)

    def as_bits(self) -> "Value":
        """An int64 whose bit i is set if lane i is true."""
        if self.lanes >= WORD.width:
            raise TypeError(f"{self.lanes} lanes do not fit in a positive int64.")
        return Value(current_builder().zext(self._lane_mask(), WORD), INT)

    def lowest_bit(self) -> "Value":
        """The position of the lowest bit that is set, in an int64 that is not 0."""
        require(lambda: self != 0, "0 has no lowest bit", self)
        zero_is_undefined = BIT(1)
        return self.with_raw(call_by_name("llvm.cttz.i64", WORD, self.raw, zero_is_undefined))

    def _lane_mask(self) -> Any:
        """An LLVM integer with one bit for each lane."""
        return current_builder().bitcast(self.astype(BOOL).raw, ir.IntType(self.lanes))


def _cast_instruction(old: np.dtype[Any], new: np.dtype[Any]) -> str:
    is_narrowed = new.itemsize < old.itemsize
    if old.kind == "f" and new.kind == "f":
        return "fptrunc" if is_narrowed else "fpext"
    if old.kind == "f":
        return "fptosi" if new.kind == "i" else "fptoui"
    if new.kind == "f":
        return "sitofp" if old.kind == "i" else "uitofp"
    if is_narrowed:
        return "trunc"
    return "sext" if old.kind == "i" else "zext"


def require(condition: Callable[[], Any], problem: str, *operands: Any) -> None:
    """State a condition on these operands, without which an operation would differ from Python's.

    If they are all constants, a breach is refused now. Otherwise the checked mode traps it when the
    kernel runs. `condition` is a function, so that an unchecked kernel gets no instructions for it.
    """
    builder = current_builder()
    if not any(isinstance(operand, Value) for operand in operands):
        if not condition():
            raise ValueError(f"In a kernel, {problem}.")
    elif builder.is_checked:
        is_breached = _compare("==", condition(), False)
        builder.trap_if(is_breached.any().raw, problem)


def as_value(number: Any, dtype: Any = None, lanes: int = 1) -> Any:
    """Make a constant or a `Value` into a `Value` of this type and lanes, or refuse to.

    By default it keeps its own type. Only constants and booleans can change theirs.
    """
    dtype = common_type([number]) if dtype is None else np.dtype(dtype)
    if not isinstance(number, Value):
        return _constant(number, dtype, lanes)
    if number.dtype not in (dtype, BOOL) or number.lanes not in (lanes, 1):
        raise TypeError(f"{number.lanes} x {number.dtype} is not {lanes} x {dtype}.")
    value = number.astype(dtype)
    if value.lanes == lanes:
        return value
    return vector([value] * lanes)


def _constant(number: Any, dtype: np.dtype[Any], lanes: int) -> Value:
    scalar: float
    if dtype.kind == "f" and isinstance(number, CONSTANTS):
        scalar = float(dtype.type(number))
    elif isinstance(number, INTEGER_CONSTANTS) and int(number) in _integer_range(dtype):
        scalar = int(number)
    else:
        raise TypeError(f"{number!r} is no {dtype}.")
    if lanes == 1:
        return Value(llvm_type(dtype)(scalar), dtype)
    return Value(llvm_type(dtype, lanes)([scalar] * lanes), dtype, lanes)


@functools.cache
def _integer_range(dtype: np.dtype[Any]) -> range:
    if dtype == BOOL:
        return range(2)
    limits = np.iinfo(dtype)
    return range(limits.min, limits.max + 1)


def common_type(numbers: Sequence[Any]) -> np.dtype[Any]:
    """The type of the first `Value` that is not boolean, or else what the constants need."""
    constant_types = []
    for number in numbers:
        if not isinstance(number, Value):
            if not isinstance(number, CONSTANTS):
                raise TypeError(f"Expected a number, but got a {type(number).__name__}.")
            constant_types.append(np.array(number).dtype)
        elif number.dtype != BOOL:
            return number.dtype
    return np.result_type(BOOL, *constant_types)


def common_lanes(numbers: Sequence[Any]) -> int:
    return max((number.lanes for number in numbers if isinstance(number, Value)), default=1)


def _with_common_type(*numbers: Any) -> list[Value]:
    dtype = common_type(numbers)
    lanes = common_lanes(numbers)
    return [as_value(number, dtype, lanes) for number in numbers]


def vector(numbers: Sequence[Any]) -> Any:
    """A vector with these scalars as its lanes."""
    scalars = _with_common_type(*numbers)
    dtype = scalars[0].dtype
    builder = current_builder()
    raw = llvm_type(dtype, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        raw = builder.insert_element(raw, scalar.raw, C_INT(lane))
    return Value(raw, dtype, len(scalars))


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Choose for each lane, with no branch, as `np.where` does."""
    if not isinstance(condition, Value):
        return if_true if condition else if_false
    dtype = common_type([if_true, if_false])
    lanes = common_lanes([condition, if_true, if_false])
    if_true = as_value(if_true, dtype, lanes)
    if_false = as_value(if_false, dtype, lanes)
    raw = current_builder().select(condition.astype(BOOL).raw, if_true.raw, if_false.raw)
    return Value(raw, dtype, lanes)


def call_by_name(name: str, result_type: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic or a C function on raw LLVM values, for a raw result."""
    return current_builder().call_by_name(name, result_type, *arguments)


def intrinsic(name: str, *numbers: Any) -> Any:
    """Call one of LLVM's float functions, such as "sqrt". Arguments and result have one type."""
    arguments = _with_common_type(*numbers)
    first = arguments[0]
    if first.dtype.kind != "f":
        raise TypeError(f"`{name}` is not supported for {first.dtype}. Convert with `astype`.")
    type_name = f"f{8 * first.dtype.itemsize}"
    if first.lanes > 1:
        type_name = f"v{first.lanes}{type_name}"
    raws = [argument.raw for argument in arguments]
    return first.with_raw(call_by_name(f"llvm.{name}.{type_name}", first.raw.type, *raws))
