"""What each normalisation step means, and its inverse, on float64 arrays with the channels last.

The engines' forms of the same steps are in `_engines/*/steps.py`.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import brief, suggest


class Step(ABC):
    numbers: tuple[Array, ...] = ()

    @abstractmethod
    def apply(self, values: Array) -> Any: ...

    @abstractmethod
    def invert(self, values: Array) -> Any: ...

    def inputs_for(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The range of values whose results lie in this range. Steps are monotone."""
        ends = self.invert(low), self.invert(high)
        return np.minimum(*ends), np.maximum(*ends)

    @property
    def channels(self) -> int:
        """How many channels the numbers are given for; 1 means all alike."""
        return max((number.size for number in self.numbers), default=1)


class Affine(Step):
    """`(x - centre) * gain + offset`: scale, standardize and rescale."""

    def __init__(self, centre: Any = 0.0, gain: Any = 1.0, offset: Any = 0.0) -> None:
        self.numbers = tuple(np.asarray(number, np.float64) for number in (centre, gain, offset))

    def apply(self, values: Array) -> Any:
        centre, gain, offset = self.numbers
        return (values - centre) * gain + offset

    def invert(self, values: Array) -> Any:
        centre, gain, offset = self.numbers
        return (values - offset) / gain + centre


class DivideByMean(Step):
    def apply(self, values: Array) -> Any:
        """Divide each row by its mean. This is for labels; the engines do it for fields."""
        return values / values.mean(axis=tuple(range(1, values.ndim)), keepdims=True)

    def invert(self, values: Array) -> Any:
        raise ValueError("divide_by_mean cannot be undone, since each sample's mean is not kept")


class Log(Step):
    def apply(self, values: Array) -> Any:
        return np.log(values)

    def invert(self, values: Array) -> Any:
        return np.exp(values)

    def inputs_for(self, low: Array, high: Array) -> tuple[Array, Array]:
        return np.where(np.exp(low) > 0, np.exp(low), -np.inf), np.exp(high)


class Log10(Step):
    def apply(self, values: Array) -> Any:
        return np.log10(values)

    def invert(self, values: Array) -> Any:
        return 10.0**values


class Log1p(Step):
    def apply(self, values: Array) -> Any:
        return np.log1p(values)

    def invert(self, values: Array) -> Any:
        return np.expm1(values)

    def inputs_for(self, low: Array, high: Array) -> tuple[Array, Array]:
        return np.where(np.expm1(low) > -1, np.expm1(low), -np.inf), np.expm1(high)


class Asinh(Step):
    def apply(self, values: Array) -> Any:
        return np.arcsinh(values)

    def invert(self, values: Array) -> Any:
        return np.sinh(values)


class YeoJohnson(Step):
    """`sign(x) * expm1(p * log1p(|x|)) / p`, with p = lambda for x >= 0, else 2 - lambda."""

    def __init__(self, power: Array) -> None:
        # At p = 0 the formula is 0 / 0. A tiny p gives its limit without a special case.
        self.numbers = tuple(np.where(p == 0, 1e-12, p) for p in (power, 2 - power))

    def apply(self, values: Array) -> Any:
        power = np.where(values >= 0, *self.numbers)
        return np.sign(values) * np.expm1(power * np.log1p(np.abs(values))) / power

    def invert(self, values: Array) -> Any:
        power = np.where(values >= 0, *self.numbers)
        return np.sign(values) * np.expm1(np.log1p(power * np.abs(values)) / power)

    def inputs_for(self, low: Array, high: Array) -> tuple[Array, Array]:
        # A negative power never reaches far results, whose inverse is then NaN.
        low, high = (
            np.where(np.isnan(x := self.invert(end)), end * np.inf, x) for end in (low, high)
        )
        return low, high


class Clip(Step):
    def __init__(self, low: Array, high: Array) -> None:
        self.numbers = low, high

    def apply(self, values: Array) -> Any:
        return np.clip(values, *self.numbers)

    def invert(self, values: Array) -> Any:
        return values

    def inputs_for(self, low: Array, high: Array) -> tuple[Array, Array]:
        holds_low, holds_high = ((low <= end) & (end <= high) for end in self.numbers)
        return np.where(holds_low, -np.inf, low), np.where(holds_high, np.inf, high)


class FillNan(Step):
    def __init__(self, value: Array) -> None:
        self.numbers = (value,)

    def apply(self, values: Array) -> Any:
        return np.where(np.isnan(values), self.numbers[0], values)

    def invert(self, values: Array) -> Any:
        return values


def for_engines(steps: Sequence[Step]) -> list[Step]:
    """Rewrite log10 as log and a factor, since the engines lack it. A next scaling absorbs that."""
    result: list[Step] = []
    for before, step in itertools.pairwise([None, *steps]):
        if isinstance(step, Log10):
            result += Log(), Affine(gain=1 / math.log(10))
        elif isinstance(before, Log10) and isinstance(step, Affine):
            centre, gain, offset = step.numbers
            result[-1] = Affine(centre * math.log(10), gain / math.log(10), offset)
        elif step:
            result.append(step)
    return result


def apply_all(steps: Sequence[Step], values: Array) -> Array:
    with np.errstate(all="ignore"):
        values = values.astype(np.float64)
        for step in steps:
            values = step.apply(values)
    return values


def parse_step(entry: object) -> Step:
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
    if name not in _WITH_NUMBERS:
        raise ValueError(f"{name!r} is not a step. {suggest(name, [*_PLAIN, *_WITH_NUMBERS])}")
    build, form = _WITH_NUMBERS[name]
    try:
        return build(argument)
    except ValueError as error:
        raise ValueError(f"{name} {error}. Write {{{name}: {form}}}.") from None


def _flattened(value: Any) -> list[Any]:
    """Flatten nested lists, since statistics often come with shape (1, channels, 1, 1)."""
    if isinstance(value, list) and value:
        return [item for inner in value for item in _flattened(inner)]
    return [value]


def _numbers(*given: Any, is_allowed: Callable[[float], bool] = math.isfinite) -> list[Array]:
    """Each argument as one number, or one per channel."""
    arrays = []
    for value in given:
        items = _flattened(value)
        if not all(type(item) in (int, float) and is_allowed(item) for item in items):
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


def _clip(given: Any) -> Step:
    if not isinstance(given, list) or len(given) != 2:
        raise ValueError(f"needs two ends, but has {brief(given)}")
    low, high = _numbers(*given, is_allowed=lambda number: not math.isnan(number))
    if (low > high).any():
        raise ValueError(f"has an empty range in {brief(given)}")
    return Clip(low, high)


_PLAIN: dict[str, Callable[[], Step]] = {
    "log": Log,
    "log10": Log10,
    "log1p": Log1p,
    "asinh": Asinh,
    "divide_by_mean": DivideByMean,
}
_WITH_NUMBERS: dict[str, tuple[Callable[[Any], Step], str]] = {
    "scale": (_scale, "k"),
    "standardize": (_standardize, "{mean: m, std: s}"),
    "rescale": (_rescale, "{src: [lo, hi], dst: [lo, hi]}, where lo and hi may be lists"),
    "clip": (_clip, "[lo, hi], where either may be .inf or -.inf"),
    "fill_nan": (lambda given: FillNan(*_numbers(given)), "value"),
    "yeo_johnson": (lambda given: YeoJohnson(*_numbers(given)), "lambda"),
}
