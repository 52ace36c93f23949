"""The saved state: a cursor, and enough about the stream to refuse it for a different one.

Users store these. Version 1 must load in every later release, so `identity` must go on giving the
same for the same spec: it leaves out keys at their defaults, which lets new keys be added.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._errors import SpecError, brief
from dali_cosmo._loading.options import Options
from dali_cosmo._plan.plan import Cursor, Plan

VERSION = 1
_LONGEST_KEPT_WHOLE = 60


def identity(catalog: Catalog, plan: Plan, options: Options) -> dict[str, str]:
    """All that decides the batches, but for the batch size, the shards and where the files are."""
    schema = catalog.schema
    keys = schema.model_dump(exclude_defaults=True, exclude={"files", "splits", "epoch_size"})
    own = schema.split(catalog.split).model_dump(include={"match", "select"}, exclude_defaults=True)
    facts: dict[str, Any] = {
        "train": options.is_training,
        "seed": options.seed,
        "split": catalog.split,
        "samples": len(catalog),
        "samples per file or match": catalog.samples_per_group().tolist(),
        "epoch_size": plan.epoch_size,
        **{f"splits.{catalog.split}.{key}": value for key, value in own.items()},
    }
    if options.is_training:
        facts["shuffle"] = options.shuffle
        if options.shuffle == "shard":
            facts["num_shards, under shuffle='shard'"] = plan.num_shards
    if schema.is_carved(catalog.split):
        facts["splits"] = {
            name: [f, schema.splits[name].by] for name, f in schema.fractions.items()
        }
    for section in ("fields", "labels"):
        for name, part in keys.pop(section, {}).items():
            facts.update({f"{section}.{name}.{key}": value for key, value in part.items()})
    for name, form in catalog.fields.items():
        facts[f"stored shape of {name}"] = [
            [size for axis, size in zip(form.stored_axes, each.shape, strict=True) if axis != "n"]
            for each in catalog.groups[0].fields[name]
        ]
    for name, table in catalog.labels.items():
        facts[f"shape of {name}"] = table.values.shape[1:]
    return {key: _short(value) for key, value in {**facts, **keys}.items()}


def _short(value: Any) -> str:
    # 2 and 2.0 are the same number.
    text = json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)
    if len(text) <= _LONGEST_KEPT_WHOLE:
        return text
    return f"{text[:24]}... (sha256 {hashlib.sha256(text.encode()).hexdigest()[:16]})"


def _number(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)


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
