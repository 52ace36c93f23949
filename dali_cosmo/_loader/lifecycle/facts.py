"""Says how a saved state spells a *fact*: one named setting that decides a loader's batches.

A fact's value is a text, such as `"seed": "0"` or `"split": "\\"train\\""`. Users' checkpoints hold
these names and texts, so neither may ever change.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

# The names of the facts of a split that is a `fraction` of the samples, or what fractions leave.
# All samples have one fixed ranking, of which the split takes a part: see `_spec/fractions.py`.
SPLIT_BY = "what the fractions keep together"  # the spec's `by`, such as "sample" or "file"
PART_OF_RANKING = "the split's part of the ranking"
# A hash of the split's samples. States lack it under `identity: order`, where names play no part.
CHOSEN_BY_NAME = "the samples that the fractions chose by their files' names"

_LONGEST_KEPT_WHOLE = 60  # characters
_START_KEPT = 24  # characters of a longer text
_HASH_DIGITS = 16


def as_fact(value: Any) -> str:
    """Spell a value as JSON with sorted keys. Of a long text, only the start and a hash stay."""
    normalized = json.loads(json.dumps(value), parse_float=_parse_number)
    text = json.dumps(normalized, sort_keys=True)
    if len(text) <= _LONGEST_KEPT_WHOLE:
        return text
    return f"{text[:_START_KEPT]}... (sha256 {short_hash(text.encode())})"


def short_hash(data: bytes) -> str:
    """The first hexadecimal digits of the data's SHA-256."""
    return hashlib.sha256(data).hexdigest()[:_HASH_DIGITS]


def as_bounds(parts: Iterable[range]) -> list[list[int]]:
    """Give parts of the ranking as the [start, stop] pairs that `PART_OF_RANKING` holds."""
    return [[part.start, part.stop] for part in parts]


def row_order_name(select_key: str) -> str:
    """Name the fact that the `select` at this key of the spec takes its `rows` in the given order.

    Its value is always "as given". Old states lack it, since `rows` were sorted up to 0.2.0.
    """
    return f"the order of {select_key}.rows"


def _parse_number(text: str) -> float:
    """Read a whole float as an int, so that 2.0 and 2 give the same fact."""
    number = float(text)
    if number.is_integer():
        return int(number)
    return number
