"""Normalisation steps. Each keeps its meaning, its inverse and both engines' forms together.

`apply` and `invert` take float64 arrays with the channels last. `graph` is the "dali" engine's
form. The compiled function after each class is the "fused" engine's: it rewrites a row of values
in place, given three rows of that step's `numbers`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from dali_cosmo._errors import brief, suggest
from dali_cosmo._native import floats
from dali_cosmo._native.jit import helper
from dali_cosmo._native.memory import Array

_AFFINE, _LOG, _LOG1P, _ASINH, _YEO_JOHNSON = range(5)


class Operators(Protocol):
    """DALI's operators, as the steps of one field see them."""

    math: Any

    def per_channel(self, numbers: Array) -> Any: ...
    def mean(self, node: Any) -> Any: ...


class Step(ABC):
    code: ClassVar[int]
    numbers: tuple[Array, ...] = ()

    @abstractmethod
    def apply(self, values: Array) -> Any: ...

    @abstractmethod
    def invert(self, values: Array) -> Any: ...

    @abstractmethod
    def graph(self, node: Any, ops: Operators) -> Any: ...

    def on_integers(self) -> Sequence["Step"]:
        """Steps that give the same for whole numbers, in fewer DALI operators."""
        return [self]

    @property
    def channels(self) -> int:
        """How many channels the numbers are given for; 1 means all alike."""
        return max((number.size for number in self.numbers), default=1)


class Affine(Step):
    """`(x - centre) * gain + offset`: scale, standardize and rescale."""

    code = _AFFINE

    def __init__(self, centre: Any = 0.0, gain: Any = 1.0, offset: Any = 0.0) -> None:
        self.numbers = tuple(np.asarray(number, np.float64) for number in (centre, gain, offset))

    def apply(self, values: Array) -> Any:
        centre, gain, offset = self.numbers
        return (values - centre) * gain + offset

    def invert(self, values: Array) -> Any:
        centre, gain, offset = self.numbers
        return (values - offset) / gain + centre

    def graph(self, node: Any, ops: Operators) -> Any:
        centre, gain, offset = self.numbers
        if centre.any():
            node = node - ops.per_channel(centre)
        if (gain != 1).any():
            node = node * ops.per_channel(gain)
        return node + ops.per_channel(offset) if offset.any() else node


@helper
def _affine_row(row: Array, count: int, numbers: Array, step: int) -> None:
    for i in range(count):
        row[i] = (row[i] - numbers[step, 0, i]) * numbers[step, 1, i] + numbers[step, 2, i]


class DivideByMean(Step):
    """The fused engine measures the mean, then runs this as an `Affine`."""

    code = _AFFINE

    def apply(self, values: Array) -> Any:
        """For labels, where each row is a sample."""
        return values / values.mean(axis=tuple(range(1, values.ndim)), keepdims=True)

    def invert(self, values: Array) -> Any:
        raise ValueError("divide_by_mean cannot be undone, since each sample's mean is not kept")

    def graph(self, node: Any, ops: Operators) -> Any:
        return node / ops.mean(node)


class Log(Step):
    code = _LOG

    def apply(self, values: Array) -> Any:
        return np.log(values)

    def invert(self, values: Array) -> Any:
        return np.exp(values)

    def graph(self, node: Any, ops: Operators) -> Any:
        return ops.math.log(node)


@helper
def _log_row(row: Array, count: int) -> None:
    for i in range(count):
        row[i] = floats.log(row[i])


class Log1p(Step):
    code = _LOG1P

    def apply(self, values: Array) -> Any:
        return np.log1p(values)

    def invert(self, values: Array) -> Any:
        return np.expm1(values)

    def graph(self, node: Any, ops: Operators) -> Any:
        # DALI has no log1p. Adding 1 rounds away the digits of small values: put them back.
        small = ops.math.clamp(node, -0.5, 1.0)
        return ops.math.log(node + 1.0) + (small - ((small + 1.0) - 1.0))

    def on_integers(self) -> Sequence[Step]:
        return [Affine(offset=1.0), Log()]


@helper
def _log1p_row(row: Array, count: int) -> None:
    for i in range(count):
        row[i] = floats.log1p(row[i])


class Asinh(Step):
    code = _ASINH

    def apply(self, values: Array) -> Any:
        return np.arcsinh(values)

    def invert(self, values: Array) -> Any:
        return np.sinh(values)

    def graph(self, node: Any, ops: Operators) -> Any:
        return ops.math.asinh(node)


@helper
def _asinh_row(row: Array, count: int) -> None:
    for i in range(count):
        row[i] = floats.asinh(row[i])


class YeoJohnson(Step):
    """`sign(x) * expm1(p * log1p(|x|)) / p`, with p = lambda for x >= 0, else 2 - lambda."""

    code = _YEO_JOHNSON

    def __init__(self, power: Array) -> None:
        # At p = 0 the transform is its own limit, which a tiny p gives without a special case.
        self.numbers = tuple(np.where(p == 0, 1e-12, p) for p in (power, 2 - power))

    def apply(self, values: Array) -> Any:
        power = np.where(values >= 0, *self.numbers)
        return np.sign(values) * np.expm1(power * np.log1p(np.abs(values))) / power

    def invert(self, values: Array) -> Any:
        power = np.where(values >= 0, *self.numbers)
        return np.sign(values) * np.expm1(np.log1p(power * np.abs(values)) / power)

    def graph(self, node: Any, ops: Operators) -> Any:
        upper, lower = (ops.per_channel(number) for number in self.numbers)
        above, below = node >= 0.0, node < 0.0
        exponent = (above * upper + below * lower) * Log1p().graph(ops.math.fabs(node), ops)
        expm1 = ops.math.tanh(exponent * 0.5) * (ops.math.exp(exponent) + 1.0)
        return expm1 / (above * upper - below * lower)


@helper
def _yeo_johnson_row(row: Array, count: int, numbers: Array, step: int) -> None:
    for i in range(count):
        upper, lower = numbers[step, 0, i], numbers[step, 1, i]
        power = upper if row[i] >= 0 else lower
        row[i] = np.copysign(floats.expm1(power * floats.log1p(abs(row[i]))) / power, row[i])


@helper
def run_on_row(row: Array, count: int, codes: Array, numbers: Array) -> None:
    for step in range(len(codes)):
        if codes[step] == _AFFINE:
            _affine_row(row, count, numbers, step)
        elif codes[step] == _LOG:
            _log_row(row, count)
        elif codes[step] == _LOG1P:
            _log1p_row(row, count)
        elif codes[step] == _ASINH:
            _asinh_row(row, count)
        else:
            _yeo_johnson_row(row, count, numbers, step)


def apply_all(steps: Sequence[Step], values: Array) -> Array:
    with np.errstate(all="ignore"):
        values = values.astype(np.float64)
        for step in steps:
            values = step.apply(values)
    return values


def parse(entry: object) -> Step:
    """The step that one entry of `normalize` names. Raises ValueError."""
    name, argument = entry, None
    if isinstance(entry, dict) and len(entry) == 1:
        [(name, argument)] = entry.items()
    if not isinstance(name, str):
        raise ValueError(f"{brief(entry)} is not one step. Give each step its own list entry.")
    if name in _PLAIN:
        if argument is not None:
            raise ValueError(f"{name} takes no numbers, but has {brief(argument)}. Write {name}.")
        return _PLAIN[name]()
    if name == "log10":
        raise ValueError("log10 is not a step. Write log, then {scale: 0.4342944819}.")
    if name not in _WITH_NUMBERS:
        raise ValueError(f"{name!r} is not a step. {suggest(name, [*_PLAIN, *_WITH_NUMBERS])}")
    build, form = _WITH_NUMBERS[name]
    try:
        return build(argument)
    except ValueError as error:
        raise ValueError(f"{name} {error}. Write {{{name}: {form}}}.") from None


def _numbers(*given: Any) -> list[Array]:
    """Each argument as one finite number, or one per channel."""
    arrays = []
    for value in given:
        items = value if isinstance(value, list) and value else [value]
        if not all(type(item) in (int, float) and math.isfinite(item) for item in items):
            raise ValueError(f"needs finite numbers, but has {brief(value)}")
        arrays.append(np.array(items if len(items) > 1 else items[0], np.float64))
    if len(counts := {array.size for array in arrays} - {1}) > 1:
        raise ValueError(f"has lists of different lengths, {sorted(counts)}")
    return arrays


def _entries(given: Any, *keys: str) -> list[Any]:
    if not isinstance(given, dict) or set(given) != set(keys):
        raise ValueError(f"needs the keys {' and '.join(keys)}, but has {brief(given)}")
    return [given[key] for key in keys]


def _scale(given: Any) -> Step:
    [factor] = _numbers(given)
    if not factor.all():
        raise ValueError("by 0 would erase the data")
    return Affine(gain=factor)


def _standardize(given: Any) -> Step:
    mean, std = _numbers(*_entries(given, "mean", "std"))
    if (std <= 0).any():
        raise ValueError(f"needs a positive std, but has {brief(std.tolist())}")
    return Affine(mean, 1 / std)


def _rescale(given: Any) -> Step:
    ranges = _entries(given, "src", "dst")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in ranges):
        raise ValueError(f"needs two ends in each range, but has {brief(given)}")
    low, high, new_low, new_high = _numbers(*ranges[0], *ranges[1])
    if (low >= high).any() or (new_low == new_high).any():
        raise ValueError(f"has an empty range in {brief(given)}")
    return Affine(low, (new_high - new_low) / (high - low), new_low)


_PLAIN: dict[str, Callable[[], Step]] = {
    "log": Log,
    "log1p": Log1p,
    "asinh": Asinh,
    "divide_by_mean": DivideByMean,
}
_WITH_NUMBERS: dict[str, tuple[Callable[[Any], Step], str]] = {
    "scale": (_scale, "k"),
    "standardize": (_standardize, "{mean: m, std: s}"),
    "rescale": (_rescale, "{src: [lo, hi], dst: [lo, hi]}, where lo and hi may be lists"),
    "yeo_johnson": (lambda given: YeoJohnson(*_numbers(given)), "lambda"),
}
