"""Numbers and vectors inside a kernel. An operator on one adds its instruction to the kernel.

Nothing is converted silently: both sides must have one type, except that a Python number or a truth
value takes the other's type, and that a single number is repeated to match a vector.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

BUILDER: contextvars.ContextVar[Any] = contextvars.ContextVar("builder")
BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)


def llvm_type(dtype: np.dtype[Any], lanes: int = 1) -> Any:
    if dtype.kind == "f":
        one = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        one = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return one if lanes == 1 else ir.VectorType(one, lanes)


def _operator(instructions: str, is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    """`instructions` names those for signed, unsigned and float values."""

    def apply(own: "Value", other: Any) -> "Value":
        left, right = alike(other, own) if is_reflected else alike(own, other)
        if left.dtype == BOOL and instructions[:3] not in ("and", "or_", "xor"):
            left, right = left.astype(INT), right.astype(INT)
        name = instructions.split()["iuf".index(left.dtype.kind.replace("b", "u"))]
        return left.like(getattr(BUILDER.get(), name)(left.raw, right.raw))

    return apply


def _both_ways(instructions: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _operator(instructions), _operator(instructions, is_reflected=True)


def _comparison(sign: str) -> Callable[[Any, Any], Any]:
    def compare(own: "Value", other: Any) -> "Value":
        (left, right), builder = alike(own, other), BUILDER.get()
        floats = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        how = {"f": floats, "i": builder.icmp_signed}.get(left.dtype.kind, builder.icmp_unsigned)
        return Value(how(sign, left.raw, right.raw), BOOL, left.lanes)

    return compare


class Value:
    """A number, or a vector of `lanes` numbers, that is known only when the kernel runs."""

    __array_ufunc__ = None  # so that NumPy's scalars leave their operators to us

    def __init__(self, raw: Any, dtype: np.dtype[Any], lanes: int = 1) -> None:
        self.raw, self.dtype, self.lanes = raw, dtype, lanes

    __add__, __radd__ = _both_ways("add add fadd")
    __sub__, __rsub__ = _both_ways("sub sub fsub")
    __mul__, __rmul__ = _both_ways("mul mul fmul")
    __truediv__, __rtruediv__ = _both_ways("none none fdiv")
    __and__, __rand__ = _both_ways("and_ and_")
    __or__, __ror__ = _both_ways("or_ or_")
    __xor__, __rxor__ = _both_ways("xor xor")
    __lshift__, __rlshift__ = _both_ways("shl shl")
    __rshift__, __rrshift__ = _both_ways("ashr lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        """As Python's, for a positive divisor. Any other counts as 1, since the CPU would trap."""
        divisor = where(other > 0, other, 1)
        quotient = _operator("sdiv udiv")(self, divisor)
        rest = self - quotient * divisor
        return quotient - (rest < 0), where(rest < 0, rest + divisor, rest)

    def __floordiv__(self, other: Any) -> Any:
        return divmod(self, other)[0]

    def __mod__(self, other: Any) -> Any:
        return divmod(self, other)[1]

    def __rfloordiv__(self, other: Any) -> Any:
        return alike(other, self)[0] // self

    def __rmod__(self, other: Any) -> Any:
        return alike(other, self)[0] % self

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> "Value":
        return self.like(BUILDER.get().not_(self.raw))

    def __abs__(self) -> Any:
        return intrinsic("fabs", self) if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("Only a `helper` or `kernel` can branch on a value. Or use `where`.")

    def __getitem__(self, lane: int) -> "Value":
        return Value(BUILDER.get().extract_element(self.raw, ir.IntType(32)(lane)), self.dtype)

    def like(self, raw: Any) -> "Value":
        return Value(raw, self.dtype, self.lanes)

    def astype(self, dtype: Any) -> "Value":
        old, new = self.dtype, np.dtype(dtype)
        if new == BOOL:
            return self if old == BOOL else self != 0
        if old.kind == new.kind == "f":
            name = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif "f" in (old.kind, new.kind):
            name = "fptosi" if old.kind == "f" else "sitofp" if old.kind == "i" else "uitofp"
        else:
            is_cut = new.itemsize < old.itemsize
            name = "trunc" if is_cut else "sext" if old.kind == "i" else "zext"
        raw = getattr(BUILDER.get(), name)(self.raw, llvm_type(new, self.lanes))
        return Value(raw, new, self.lanes)

    def view(self, dtype: Any) -> "Value":
        """The same bits as another type, of which a vector may then have more or fewer."""
        lanes = self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize
        raw = BUILDER.get().bitcast(self.raw, llvm_type(np.dtype(dtype), lanes))
        return Value(raw, np.dtype(dtype), lanes)

    def shuffled(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The listed lanes of this vector followed by the other."""
        mask = ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
        raw = BUILDER.get().shuffle_vector(self.raw, (self if other is None else other).raw, mask)
        return Value(raw, self.dtype, len(lanes))

    def any(self) -> Any:
        bits = ir.IntType(self.lanes)
        mask = BUILDER.get().bitcast(self.raw, bits)
        return Value(BUILDER.get().icmp_unsigned("!=", mask, bits(0)), BOOL)

    def as_bits(self) -> "Value":
        """Of up to 63 truth values, with the first as the lowest."""
        mask = BUILDER.get().bitcast(self.raw, ir.IntType(self.lanes))
        return Value(BUILDER.get().zext(mask, llvm_type(INT)), INT)

    def lowest_bit(self) -> "Value":
        """The place of the lowest that is set, in an integer that is not 0."""
        return self.like(call_by_name("llvm.cttz.i64", self.raw.type, self.raw, ir.IntType(1)(1)))


def as_value(given: Any, dtype: Any = None, lanes: int = 1) -> Any:
    """A value of this type and width. By default, a Python number keeps its own type."""
    dtype = common_type([given]) if dtype is None else np.dtype(dtype)
    if not isinstance(given, Value):
        if dtype.kind != "f" and given != int(given):
            raise TypeError(f"{given} is no {dtype}.")
        number = float(dtype.type(given)) if dtype.kind == "f" else int(given)
        numbers = number if lanes == 1 else [number] * lanes
        return Value(llvm_type(dtype, lanes)(numbers), dtype, lanes)
    if given.dtype not in (dtype, BOOL) or given.lanes not in (lanes, 1):
        raise TypeError(f"{given.lanes} x {given.dtype} is not {lanes} x {dtype}.")
    value = given.astype(dtype)
    return value if value.lanes == lanes else vector([value] * lanes)


def common_type(given: Sequence[Any]) -> np.dtype[Any]:
    known = [each.dtype for each in given if isinstance(each, Value) and each.dtype != BOOL]
    constants = [each for each in given if not isinstance(each, Value)]
    return known[0] if known else np.result_type(BOOL, *map(np.array, constants))


def alike(*given: Any) -> list[Value]:
    dtype, lanes = common_type(given), max(getattr(each, "lanes", 1) for each in given)
    return [as_value(each, dtype, lanes) for each in given]


def vector(numbers: Sequence[Any]) -> Any:
    values = alike(*numbers)
    raw = llvm_type(values[0].dtype, len(values))(ir.Undefined)
    for lane, value in enumerate(values):
        raw = BUILDER.get().insert_element(raw, value.raw, ir.IntType(32)(lane))
    return Value(raw, values[0].dtype, len(values))


def where(test: Any, then: Any, otherwise: Any) -> Any:
    """A choice for each lane, with no branch."""
    if not isinstance(test, Value):
        return then if test else otherwise
    _, one, other = alike(test, then, otherwise)
    return one.like(BUILDER.get().select(test.raw, one.raw, other.raw))


def call_by_name(name: str, result: Any, *arguments: Any) -> Any:
    """Call a function of LLVM or the C library on raw values."""
    builder = BUILDER.get()
    kind = ir.FunctionType(result, [each.type for each in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, arguments)


def intrinsic(name: str, *given: Any) -> Any:
    """One of LLVM's float functions, whose arguments and result have one type."""
    first, *_ = values = alike(*given)
    suffix = f"v{first.lanes}" * (first.lanes > 1) + f"f{8 * first.dtype.itemsize}"
    raws = (each.raw for each in values)
    return first.like(call_by_name(f"llvm.{name}.{suffix}", first.raw.type, *raws))
