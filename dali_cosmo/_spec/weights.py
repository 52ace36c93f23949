"""The values of `weights`: a label's name, {balance: label}, or a number for each sample."""

import hashlib
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, as_numpy
from dali_cosmo._errors import brief

FIT_WEIGHTS = "Weights must be finite, and 0 or more."
ALL_ZERO = "all are 0, so no sample could be drawn. Raise some."


class Rates:
    """A number for each sample. There may be millions, so they stay an array."""

    def __init__(self, numbers: Array) -> None:
        self.numbers = numbers.astype(np.float64)  # a copy, since a spec never changes
        self.numbers.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rates) and np.array_equal(self.numbers, other.numbers)

    def __repr__(self) -> str:
        return f"<{len(self.numbers):,} numbers>"

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.numbers.astype("<f8", copy=False).data).hexdigest()[:16]


def checked(value: Any) -> str | dict[str, str] | Rates:
    if isinstance(value, str | Rates):
        return value
    if isinstance(value, dict) and list(value) == ["balance"] and type(value["balance"]) is str:
        return value
    try:
        numbers = as_numpy(value)
    except ValueError:
        numbers = np.array(None)
    if numbers.ndim != 1 or numbers.dtype.kind not in "biuf":
        raise ValueError(
            f"{brief(value)} is not a label's name, {{balance: label}}, or one number for each "
            "sample. Give one of those."
        )
    if (at := first_unfit(numbers)) is not None:
        raise ValueError(f"sample {at} has the weight {numbers[at]}. {FIT_WEIGHTS}")
    if not numbers.any():
        raise ValueError(ALL_ZERO)
    return Rates(numbers)


def first_unfit(numbers: Array) -> int | None:
    is_fit = (numbers >= 0) & (numbers < np.inf)
    return None if is_fit.all() else int(is_fit.argmin())


def label_in(weights: object) -> str | None:
    named = weights.get("balance") if isinstance(weights, dict) else weights
    return named if isinstance(named, str) else None
