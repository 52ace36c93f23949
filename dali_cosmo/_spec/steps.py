"""Defines each step of `normalize` and its inverse, on float64 arrays with the channels last.

Labels are normalised by this code. For fields, the engines have their own forms of the same steps,
in `_engines/*/steps.py`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array

_LOG_OF_10 = math.log(10)
_NEARLY_ZERO = 1e-12


class Step(ABC):
    """One function in a `normalize` list."""

    # Its parameters: each is one number, or one for each channel
    parameters: tuple[Array, ...] = ()

    @abstractmethod
    def apply(self, values: Array) -> Any: ...

    @abstractmethod
    def invert(self, values: Array) -> Any:
        """Undo the step, as far as that is possible. Raises ValueError if it is not at all."""

    def input_range(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The range of inputs whose results lie between `low` and `high`.

        This finds the stored values that cannot overflow the delivered type. Steps are monotone,
        so it is enough to invert the two ends, which a negative factor swaps.
        """
        from_low = self.invert(low)
        from_high = self.invert(high)
        return np.minimum(from_low, from_high), np.maximum(from_low, from_high)

    @property
    def channels(self) -> int:
        """How many channels the numbers are given for; 1 means all alike."""
        return max((number.size for number in self.parameters), default=1)


class Affine(Step):
    """`(x - centre) * gain + offset`, for `scale`, `shift`, `standardize` and `rescale`."""

    def __init__(self, centre: Any = 0.0, gain: Any = 1.0, offset: Any = 0.0) -> None:
        self.parameters = tuple(np.asarray(number, np.float64) for number in (centre, gain, offset))

    def apply(self, values: Array) -> Any:
        centre, gain, offset = self.parameters
        return (values - centre) * gain + offset

    def invert(self, values: Array) -> Any:
        centre, gain, offset = self.parameters
        return (values - offset) / gain + centre


class DivideByMean(Step):
    """Divides each sample by its own mean."""

    def apply(self, values: Array) -> Any:
        """Take the first axis for the samples, as a table of labels has them."""
        axes_of_a_sample = tuple(range(1, values.ndim))
        return values / values.mean(axis=axes_of_a_sample, keepdims=True)

    def invert(self, values: Array) -> Any:
        raise ValueError("divide_by_mean cannot be undone, since each sample's mean is not kept")


class Log(Step):
    """The natural logarithm."""

    def apply(self, values: Array) -> Any:
        return np.log(values)

    def invert(self, values: Array) -> Any:
        return np.exp(values)

    def input_range(self, low: Array, high: Array) -> tuple[Array, Array]:
        # If the lowest input rounds to 0, every positive one is in range, and there is no bound.
        lowest = np.exp(low)
        return np.where(lowest > 0, lowest, -np.inf), np.exp(high)


class Log10(Step):
    """The logarithm to base 10."""

    def apply(self, values: Array) -> Any:
        return np.log10(values)

    def invert(self, values: Array) -> Any:
        return 10.0**values


class Log1p(Step):
    """`log(1 + x)`."""

    def apply(self, values: Array) -> Any:
        return np.log1p(values)

    def invert(self, values: Array) -> Any:
        return np.expm1(values)

    def input_range(self, low: Array, high: Array) -> tuple[Array, Array]:
        # If the lowest input rounds to -1, every one above is in range, and there is no bound.
        lowest = np.expm1(low)
        return np.where(lowest > -1, lowest, -np.inf), np.expm1(high)


class Asinh(Step):
    """The inverse hyperbolic sine."""

    def apply(self, values: Array) -> Any:
        return np.arcsinh(values)

    def invert(self, values: Array) -> Any:
        return np.sinh(values)


class Symlog(Step):
    """`sign(x) * log(1 + |x|)`."""

    def apply(self, values: Array) -> Any:
        return np.copysign(np.log1p(np.abs(values)), values)

    def invert(self, values: Array) -> Any:
        return np.copysign(np.expm1(np.abs(values)), values)


class YeoJohnson(Step):
    """`sign(x) * expm1(p * log1p(|x|)) / p`, with p = lambda for x >= 0, else 2 - lambda."""

    def __init__(self, power: Array) -> None:
        # At p = 0 the formula is 0 / 0. A tiny p gives its limit without a special case.
        self.parameters = tuple(np.where(p == 0, _NEARLY_ZERO, p) for p in (power, 2 - power))

    def apply(self, values: Array) -> Any:
        power = self._power_for(values)
        return np.sign(values) * np.expm1(power * np.log1p(np.abs(values))) / power

    def invert(self, values: Array) -> Any:
        power = self._power_for(values)
        return np.sign(values) * np.expm1(np.log1p(power * np.abs(values)) / power)

    def input_range(self, low: Array, high: Array) -> tuple[Array, Array]:
        return self._invert_bound(low), self._invert_bound(high)

    def _power_for(self, values: Array) -> Array:
        """The p for each value. The step keeps signs, so this serves inputs and results alike."""
        for_positive, for_negative = self.parameters
        return np.where(values >= 0, for_positive, for_negative)

    def _invert_bound(self, bound: Array) -> Array:
        # A negative power never reaches far results. Their inverse is NaN, and limits nothing.
        inverse = self.invert(bound)
        return np.where(np.isnan(inverse), bound * np.inf, inverse)


class Clip(Step):
    """Limits values to a range. Inverting it leaves them as they are."""

    def __init__(self, low: Array, high: Array) -> None:
        self.parameters = (low, high)

    def apply(self, values: Array) -> Any:
        floor, ceiling = self.parameters
        return np.clip(values, floor, ceiling)

    def invert(self, values: Array) -> Any:
        return values

    def input_range(self, low: Array, high: Array) -> tuple[Array, Array]:
        # If an end of the clip is in range, so is every input beyond that end.
        floor, ceiling = self.parameters
        is_floor_in_range = (low <= floor) & (floor <= high)
        is_ceiling_in_range = (low <= ceiling) & (ceiling <= high)
        lowest = np.where(is_floor_in_range, -np.inf, low)
        highest = np.where(is_ceiling_in_range, np.inf, high)
        return lowest, highest


class FillNan(Step):
    """Replaces NaN by a number. Inverting it leaves values as they are."""

    def __init__(self, value: Array) -> None:
        self.parameters = (value,)

    def apply(self, values: Array) -> Any:
        [fill_value] = self.parameters
        return np.where(np.isnan(values), fill_value, values)

    def invert(self, values: Array) -> Any:
        return values


class Only(Step):
    """Applies some steps to some of a label's columns, and leaves the others as they are."""

    def __init__(self, columns: list[int], steps: list[Step]) -> None:
        self.columns = columns
        self.steps = steps

    def apply(self, values: Array) -> Any:
        result = values.copy()
        result[..., self.columns] = apply_all(self.steps, values[..., self.columns])
        return result

    def invert(self, values: Array) -> Any:
        result = values.copy()
        for step in reversed(self.steps):
            result[..., self.columns] = step.invert(result[..., self.columns])
        return result

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether the last axis of this shape has all its columns."""
        return bool(shape) and max(self.columns) < shape[-1]


def apply_all(steps: Sequence[Step], values: Array) -> Array:
    """Apply the steps in float64. What is out of a step's domain becomes NaN, without a warning."""
    with np.errstate(all="ignore"):
        values = values.astype(np.float64)
        for step in steps:
            values = step.apply(values)
    return values


def rewrite_for_engines(steps: Sequence[Step]) -> list[Step]:
    """Rewrite each log10, which the engines lack, as log and a factor.

    If a scaling comes next, it absorbs that factor.
    """
    rewritten: list[Step] = []
    previous = None
    for step in steps:
        if isinstance(step, Log10):
            rewritten.append(Log())
            rewritten.append(Affine(gain=1 / _LOG_OF_10))
        elif isinstance(step, Affine) and isinstance(previous, Log10):
            centre, gain, offset = step.parameters
            rewritten[-1] = Affine(centre * _LOG_OF_10, gain / _LOG_OF_10, offset)
        else:
            rewritten.append(step)
        previous = step
    return rewritten
