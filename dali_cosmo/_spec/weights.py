"""The key `weights`: a label's name, {balance: label}, or a number for each sample."""

import hashlib
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from dali_cosmo._arrays import Array, as_numpy
from dali_cosmo._errors import short_repr
from dali_cosmo._os.machine import available_memory

_MEMORY_PER_WEIGHT = 24  # bytes
_REAL_KINDS = "biuf"  # NumPy's letters for bool, signed, unsigned and float
_DIGEST_CHARACTERS = 16

# The ends of two messages, which are also given for weights that come from a label.
VALID_WEIGHTS_HINT = "Weights must be finite, and 0 or more."
ALL_ZERO_MESSAGE = "all are 0, so no sample could be drawn. Raise some."


class Rates:
    """A weight for each sample. There may be millions, so a spec keeps them as an array."""

    def __init__(self, numbers: Array) -> None:
        copy = _unbroadcast(numbers).astype(np.float64)  # since a spec never changes
        self.numbers = np.broadcast_to(copy, numbers.shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Rates) or len(self.numbers) != len(other.numbers):
            return False
        return bool((_unbroadcast(self.numbers) == _unbroadcast(other.numbers)).all())

    def __repr__(self) -> str:
        return f"<{len(self.numbers):,} numbers>"

    @property
    def digest(self) -> str:
        """A hash of the weights. Saved states hold it, so it must be the same in every release."""
        little_endian = np.ascontiguousarray(self.numbers, "<f8")
        return hashlib.sha256(little_endian.data).hexdigest()[:_DIGEST_CHARACTERS]


def weighting_label(weights: object) -> str | None:
    """The label that a value of `weights` names, or None if it names none."""
    if isinstance(weights, dict):
        weights = weights.get("balance")
    if isinstance(weights, str):
        return weights
    return None


def first_invalid_weight(numbers: Array) -> int | None:
    """The index of the first weight that is negative, infinite or NaN, if there is one."""
    is_valid = (numbers >= 0) & (numbers < np.inf)
    if is_valid.all():
        return None
    return int(is_valid.argmin())


def _parse_weights(value: Any) -> str | dict[str, str] | Rates:
    if isinstance(value, str | Rates):
        return value
    if isinstance(value, dict) and list(value) == ["balance"] and type(value["balance"]) is str:
        return value

    numbers = _to_vector(value)
    if numbers is None:
        raise ValueError(
            f"{short_repr(value)} is not a label's name, {{balance: label}}, or one number for "
            "each sample. Give one of those."
        )
    stored_numbers = _unbroadcast(numbers)
    if len(stored_numbers) * _MEMORY_PER_WEIGHT > available_memory():
        raise ValueError(
            f"has {len(numbers):,} numbers, too many to hold. Give one for each sample."
        )
    sample = first_invalid_weight(stored_numbers)
    if sample is not None:
        raise ValueError(f"sample {sample} has the weight {numbers[sample]}. {VALID_WEIGHTS_HINT}")
    if not stored_numbers.any():
        raise ValueError(ALL_ZERO_MESSAGE)
    return Rates(numbers)


def _to_vector(value: Any) -> Array | None:
    """The value as a 1-D array of real numbers, or None if it is not one."""
    try:
        numbers = as_numpy(value)
    except ValueError:  # such as for lists of unequal lengths
        return None
    if numbers.ndim != 1 or numbers.dtype.kind not in _REAL_KINDS:
        return None
    return numbers


def _unbroadcast(numbers: Array) -> Array:
    """The values that the array really stores. A broadcast one may claim any length at no cost."""
    if numbers.strides[0] == 0:
        return numbers[:1]
    return numbers


Weights = Annotated[Any, BeforeValidator(_parse_weights)]
