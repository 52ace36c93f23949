"""The saved state: a cursor, and enough settings to refuse it for another stream of batches.

Users store these. Version 1 must load in every later release.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dali_cosmo._errors import SpecError, brief
from dali_cosmo._sampling.plan import Cursor, Schedule

VERSION = 1


Facts = dict[str, str]
Remedies = dict[tuple[str, str | None], str]  # the spec's key that gives a fact this value


def _as_it_is(saved: Facts) -> tuple[Facts, Remedies]:
    return saved, {}


class Identity(NamedTuple):
    """What decides a loader's batches."""

    facts: Facts
    idle: set[str]  # keys that change nothing for these files, whatever a state says of them
    remedies: Remedies
    # Puts the facts of an earlier release's state as this one would, and gives further remedies.
    migrated: Callable[[Facts], tuple[Facts, Remedies]] = _as_it_is


def dump(cursor: Cursor, identity: Identity) -> dict[str, Any]:
    return {"version": VERSION, **cursor._asdict(), "stream": dict(identity.facts)}


def load(state: Mapping[str, Any], identity: Identity, plan: Schedule) -> Cursor:
    if not isinstance(state, Mapping) or "version" not in state:
        raise SpecError(f"{brief(state)} is not a loader's state. Pass what state_dict() gave.")
    if state["version"] != VERSION:
        raise SpecError(
            f"The state has format version {brief(state['version'])}, but this release reads only "
            f"{VERSION}. Upgrade dali_cosmo."
        )
    epoch, position, saved = (state.get(key) for key in ("epoch", "position", "stream"))
    are_counts = all(type(number) is int and number >= 0 for number in (epoch, position))
    are_facts = isinstance(saved, Mapping) and all(type(fact) is str for fact in saved.values())
    if not are_counts or not are_facts:
        raise SpecError(f"The state is damaged: {brief(state)}. Pass what state_dict() gave.")
    stream, idle = identity.facts, identity.idle
    saved, known = identity.migrated(dict(state["stream"]))
    known = identity.remedies | known
    keys = [key for key in {**stream, **saved} if saved.get(key) != stream.get(key)]
    if keys := [key for key in keys if key not in idle]:
        differences = "; ".join(
            f"{key} was {saved.get(key, 'not set')} and is now {stream.get(key, 'not set')}"
            for key in keys
        )
        remedies = [
            text for (key, was), text in known.items() if key in keys and saved.get(key) == was
        ]
        undo = f"To resume it, write {', and '.join(remedies)}" if remedies else "Undo the change"
        raise SpecError(
            f"The state belongs to another stream of batches: {differences}. {undo}, or go on "
            f"from the start of its epoch with set_epoch({epoch})."
        )
    cursor = Cursor(state["epoch"], state["position"])
    if cursor.position >= plan.size:
        raise SpecError(f"The state is damaged: position {position} is past the epoch's end.")
    return cursor
