"""What a saved state must agree on with the loader that takes it.

This identity is stored in users' checkpoints, so a spec must give the same one in every later
release. Keys at their defaults are left out, so that new keys can be added. A key that is absent
therefore keeps its first meaning: `unpack: false`, `gaps: ignore` and `identity: order`.
"""

import hashlib
import json
from typing import Any

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._loader.blueprint import Blueprint
from dali_cosmo._plan.state import Identity
from dali_cosmo._spec.keys import RANKS
from dali_cosmo._spec.values import listed
from dali_cosmo._spec.weights import Rates

_LONGEST_KEPT_WHOLE = 60
_CHOSEN = "the samples that the fractions chose by their files' names"
_TOLD_OTHERWISE = {"files", "storage", "splits", "epoch_size", "gaps", "weights", "focus"}


def identity(blueprint: Blueprint) -> Identity:
    """Everything that decides the batches, except the batch size, the shards and file paths."""
    catalog = blueprint.catalog
    plan = blueprint.plan
    options = blueprint.options
    schema = catalog.schema
    keys = schema.model_dump(exclude_defaults=True, exclude=_TOLD_OTHERWISE)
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
        keys.pop("tiles", None)
        facts["shuffle"] = options.shuffle
        if (weights := schema.weights_of(catalog.split)[1]) is not None:
            facts["weights"] = weights.digest if isinstance(weights, Rates) else weights
        if schema.focus:
            facts["focus"] = schema.focus.model_dump()
        if options.shuffle == "shard":
            facts["num_shards, under shuffle='shard'"] = plan.num_shards
    for axis in (axis for axis in catalog.geometry.space if axis.unequal):
        facts[f"extents on {axis.name}"] = axis.bounds(slice(None))[1].tolist()
    idle: set[str] = set()
    remedies: dict[tuple[str, str | None], str] = {}
    if catalog.by:
        facts["splits"], by_sample = (
            {name: [share, by] for name, share in schema.fractions.items()}
            for by in (catalog.by, "sample")
        )
        fraction = f"splits.{next(iter(schema.fractions))}"
        remedies["splits", _short(by_sample)] = f"`by: sample` in {fraction}"
        if "order" not in schema.of_fractions("identity"):
            chosen = b"".join(each.astype("<i8").tobytes() for each in (catalog.group, catalog.row))
            facts[_CHOSEN] = hashlib.sha256(chosen).hexdigest()[:16]
            remedies[_CHOSEN, None] = f"`identity: order` in {fraction}"
    if catalog.windows_across_gaps:
        facts["gaps"], remedies["gaps", None] = "avoid", "`gaps: ignore`"
    for section in ("fields", "labels"):
        for name, own_keys in keys.pop(section, {}).items():
            if own_keys.pop("unpack", True):
                key = f"{section}.{name}.unpack"
                if _is_packed(catalog, name):
                    facts[key], remedies[key, None] = True, f"`unpack: false` in {section}.{name}"
                else:
                    idle.add(key)
            if len(catalog.geometry.symmetries) == 1 or not options.is_training:
                idle |= {f"{section}.{name}.{marks}" for marks in RANKS}
            for holder in (own_keys, *listed(own_keys.get("dataset"))):
                if isinstance(holder, dict):
                    holder.pop("file", None)
            facts.update({f"{section}.{name}.{key}": value for key, value in own_keys.items()})
    for name, field in catalog.fields.items():
        facts[f"stored shape of {name}"] = [
            [size for axis, size in zip(form.axes, each.shape, strict=True) if axis != "n"]
            for form, number in zip(
                field.cutout.stored.forms, field.cutout.stored.arrays[0], strict=True
            )
            for each in [catalog.arrays[number]]
        ]
    for name, table in catalog.labels.items():
        facts[f"shape of {name}"] = table.slot(name).shape
    return Identity({key: _short(each) for key, each in (facts | keys).items()}, idle, remedies)


def _is_packed(catalog: Catalog, name: str) -> bool:
    if name in catalog.labels:
        return catalog.labels[name].is_packed
    arrays = (
        each for a in catalog.arrays_of(catalog.fields[name].cutout) for each in (a, *a.holders())
    )
    return any(array.packing and array.packing.is_declared for array in arrays)


def _short(value: Any) -> str:
    # 2 and 2.0 are the same number.
    text = json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)
    if len(text) <= _LONGEST_KEPT_WHOLE:
        return text
    return f"{text[:24]}... (sha256 {hashlib.sha256(text.encode()).hexdigest()[:16]})"


def _number(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)
