"""Writes and reads a loader's saved state, the dict of `state_dict()`.

A state holds a cursor, and enough settings to refuse it for another stream of batches. Users store
states, so version 1 must load in every later release.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dali_cosmo._errors import SpecError, short_repr
from dali_cosmo._sampling.dealing import Deal
from dali_cosmo._sampling.plan import Cursor, Plan, Schedule

VERSION = 1
# The fact of an order that depends on the number of shards, which a `shuffle_buffer`'s does too. A
# state loads on any number: the rest of its epoch is then dealt anew.
NUM_SHARDS = "num_shards, under shuffle='shard'"
_EARLIER_DEALS = "earlier_deals"  # absent if the epoch has had only one number of shards

# The settings that decide a stream of batches, each as a text, by name.
Facts = dict[str, str]
# For a fact's name and a value of it (None for "not set"): what to write in the spec to get that.
Remedies = dict[tuple[str, str | None], str]


def _migrate_nothing(saved_facts: Facts) -> tuple[Facts, Remedies]:
    return saved_facts, {}


class Identity(NamedTuple):
    """What decides a loader's batches. A state loads only if it was saved with the same facts."""

    facts: Facts
    # Facts that change nothing for these files, whatever a state says of them
    irrelevant_facts: set[str]
    remedies: Remedies
    # Rewrites the facts of an earlier release's state as this one would, and adds remedies.
    migrate: Callable[[Facts], tuple[Facts, Remedies]] = _migrate_nothing


def dump_state(cursor: Cursor, identity: Identity) -> dict[str, Any]:
    """Make the state that resumes at a cursor. It holds only what JSON can."""
    state = {
        "version": VERSION,
        "epoch": cursor.epoch,
        "position": cursor.position,
        "stream": dict(identity.facts),
    }
    if cursor.earlier_deals:
        state[_EARLIER_DEALS] = [list(deal) for deal in cursor.earlier_deals]
    return state


def load_state(state: Mapping[str, Any], identity: Identity, plan: Schedule) -> Cursor:
    """Give a state's cursor. Raise a `SpecError` if it is damaged, or belongs to other batches."""
    _require_well_formed(state)
    facts = dict(state["stream"])
    _require_same_stream(dict(facts), identity, state["epoch"])
    if state["position"] >= plan.num_positions:
        raise SpecError(
            f"The state is damaged: position {state['position']} is past the epoch's end."
        )
    cursor = Cursor(state["epoch"], state["position"])
    if isinstance(plan, Plan):
        return resume(plan, cursor, facts.get(NUM_SHARDS), state.get(_EARLIER_DEALS, []))
    return cursor


def resume(plan: Plan, cursor: Cursor, num_shards_fact: str | None, saved_deals: Any) -> Cursor:
    """Give the cursor at which a plan goes on from a run that may have had other shards.

    An evaluation that saved no such fact went through the samples in order, as one shard does.
    """
    try:
        num_shards = int(num_shards_fact or 1)
        deals = tuple(Deal(*deal) for deal in saved_deals)
    except (TypeError, ValueError):
        raise _damaged_deals_error(num_shards_fact, saved_deals) from None
    start = 0
    for deal in (*deals, Deal(num_shards, cursor.position)):
        if not (all(map(_is_count, deal)) and deal.num_shards > 0 and deal.stop >= start):
            raise _damaged_deals_error(num_shards_fact, saved_deals)
        start = deal.stop
    return plan.resume(cursor._replace(earlier_deals=deals), num_shards)


def _damaged_deals_error(num_shards_fact: str | None, saved_deals: Any) -> SpecError:
    return SpecError(
        f"The state is damaged: it cannot have had {num_shards_fact} shards after "
        f"{short_repr(saved_deals)}. Pass what state_dict() gave."
    )


def _require_well_formed(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise SpecError(
            f"{short_repr(state)} is not a loader's state. Pass what state_dict() gave."
        )
    if state["version"] != VERSION:
        raise SpecError(
            f"The state has format version {short_repr(state['version'])}, but this release reads "
            f"only {VERSION}. Upgrade dali_cosmo."
        )
    has_cursor = _is_count(state.get("epoch")) and _is_count(state.get("position"))
    facts = state.get("stream")
    has_facts = isinstance(facts, Mapping) and all(type(fact) is str for fact in facts.values())
    if not (has_cursor and has_facts):
        raise SpecError(f"The state is damaged: {short_repr(state)}. Pass what state_dict() gave.")


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0  # `isinstance` would let True and False through


def _require_same_stream(saved_facts: Facts, identity: Identity, epoch: int) -> None:
    """Raise an error that lists the facts that have changed, and says how to change them back."""
    saved_facts, further_remedies = identity.migrate(saved_facts)
    changed = []
    for name in identity.facts | saved_facts:
        if (
            saved_facts.get(name) != identity.facts.get(name)
            and name not in identity.irrelevant_facts
        ):
            changed.append(name)
    if not changed:
        return

    differences = []
    for name in changed:
        old_value = saved_facts.get(name, "not set")
        new_value = identity.facts.get(name, "not set")
        differences.append(f"{name} was {old_value} and is now {new_value}")
    remedies = []
    for (name, value), remedy in (identity.remedies | further_remedies).items():
        if name in changed and saved_facts.get(name) == value:
            remedies.append(remedy)
    advice = "Undo the change"
    if remedies:
        advice = f"To resume it, write {', and '.join(remedies)}"
    raise SpecError(
        f"The state belongs to another stream of batches: {'; '.join(differences)}. {advice}, or "
        f"go on from the start of its epoch with set_epoch({epoch})."
    )
