"""The form in which a state holds each fact, and the names of those that tell a split's samples."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

SPLIT_BY = "what the fractions keep together"
RANKS_TAKEN = "the split's part of the ranking"
CHOSEN_BY_NAME = "the samples that the fractions chose by their files' names"
_LONGEST_KEPT_WHOLE = 60


def as_fact(value: Any) -> str:
    # 2 and 2.0 are the same number.
    text = json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)
    if len(text) <= _LONGEST_KEPT_WHOLE:
        return text
    return f"{text[:24]}... (sha256 {hashlib.sha256(text.encode()).hexdigest()[:16]})"


def as_bounds(ranks: Iterable[range]) -> list[list[int]]:
    return [[part.start, part.stop] for part in ranks]


def order_of_rows(select: str) -> str:
    """The name of the fact that a `select` of this key gives its `rows` in their own order."""
    return f"the order of {select}.rows"


def _number(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)
