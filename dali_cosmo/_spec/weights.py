"""The values of `weights`: a label's name, {balance: label}, or a number for each sample."""

import hashlib
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array, as_numpy
from dali_cosmo._errors import brief
from dali_cosmo._os.machine import available_memory

_BYTES_PER_WEIGHT = 24
FIT_WEIGHTS = "Weights must be finite, and 0 or more."
ALL_ZERO = "all are 0, so no sample could be drawn. Raise some."


class Rates:
    """A number for each sample. There may be millions, so they stay an array."""

    def __init__(self, numbers: Array) -> None:
        copy = _distinct(numbers).astype(np.float64)  # since a spec never changes
        self.numbers = np.broadcast_to(copy, numbers.shape)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Rates)
            and len(self.numbers) == len(other.numbers)
            and bool((_distinct(self.numbers) == _distinct(other.numbers)).all())
        )

    def __repr__(self) -> str:
        return f"<{len(self.numbers):,} numbers>"

    @property
    def digest(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.numbers, "<f8").data).hexdigest()[:16]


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
    if len(_distinct(numbers)) * _BYTES_PER_WEIGHT > available_memory():
        raise ValueError(
            f"has {len(numbers):,} numbers, too many to hold. Give one for each sample."
        )
    if (at := first_unfit(_distinct(numbers))) is not None:
        raise ValueError(f"sample {at} has the weight {numbers[at]}. {FIT_WEIGHTS}")
    if not _distinct(numbers).any():
        raise ValueError(ALL_ZERO)
    return Rates(numbers)


def _distinct(numbers: Array) -> Array:
    """Just one of a broadcast array's, which may claim any length at no cost."""
    return numbers if numbers.strides[0] else numbers[:1]


def first_unfit(numbers: Array) -> int | None:
    is_fit = (numbers >= 0) & (numbers < np.inf)
    return None if is_fit.all() else int(is_fit.argmin())


def label_in(weights: object) -> str | None:
    named = weights.get("balance") if isinstance(weights, dict) else weights
    return named if isinstance(named, str) else None
