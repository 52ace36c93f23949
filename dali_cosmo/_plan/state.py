"""The saved state: a cursor, and enough settings to refuse it for another stream of batches.

Users store these. Version 1 must load in every later release.
"""

from collections.abc import Mapping
from typing import Any

from dali_cosmo._errors import SpecError, brief
from dali_cosmo._plan.plan import Cursor, Plan

VERSION = 1


def dump(cursor: Cursor, stream: dict[str, str]) -> dict[str, Any]:
    return {"version": VERSION, **cursor._asdict(), "stream": dict(stream)}


def load(state: Mapping[str, Any], stream: dict[str, str], plan: Plan) -> Cursor:
    if not isinstance(state, Mapping) or "version" not in state:
        raise SpecError(f"{brief(state)} is not a loader's state. Pass what state_dict() gave.")
    if state["version"] != VERSION:
        raise SpecError(
            f"The state has format version {brief(state['version'])}, but this release reads only "
            f"{VERSION}. Upgrade dali_cosmo."
        )
    epoch, position, saved = (state.get(key) for key in ("epoch", "position", "stream"))
    are_counts = all(type(number) is int and number >= 0 for number in (epoch, position))
    if not are_counts or not isinstance(saved, Mapping):
        raise SpecError(f"The state is damaged: {brief(state)}. Pass what state_dict() gave.")
    differences = [
        f"{key} was {saved.get(key, 'not set')} and is now {stream.get(key, 'not set')}"
        for key in {**stream, **saved}
        if saved.get(key) != stream.get(key)
    ]
    if differences:
        raise SpecError(
            f"The state belongs to another stream of batches: {'; '.join(differences)}. Undo the "
            f"change, or go on from the start of its epoch with set_epoch({epoch})."
        )
    cursor = Cursor(state["epoch"], state["position"])
    if cursor.position >= plan.size:
        raise SpecError(f"The state is damaged: position {position} is past the epoch's end.")
    return cursor
