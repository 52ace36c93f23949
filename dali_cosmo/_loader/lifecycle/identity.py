"""What a saved state must agree on with the loader that takes it.

This identity is stored in users' checkpoints, so a spec must give the same one in every later
release, or `migration.py` must convert it. Keys at their defaults are left out, so that new keys
can be added. A key that is absent therefore keeps its first meaning: `unpack: false`,
`gaps: ignore` and `identity: order`.
"""

import functools
import hashlib
from typing import Any

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._loader.api.config import LoaderConfig
from dali_cosmo._loader.lifecycle.facts import (
    CHOSEN_BY_NAME,
    RANKS_TAKEN,
    SPLIT_BY,
    as_bounds,
    as_fact,
    order_of_rows,
)
from dali_cosmo._loader.lifecycle.migration import migrated
from dali_cosmo._sampling.state import Identity, Remedies
from dali_cosmo._spec.keys import RANKS
from dali_cosmo._spec.weights import Rates

_TOLD_OTHERWISE = {"files", "storage", "splits", "epoch_size", "gaps", "weights", "focus"}


def identity(config: LoaderConfig) -> Identity:
    """Everything that decides the batches, except the batch size, the shards and file paths."""
    catalog = config.catalog
    plan = config.plan
    options = config.options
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
    remedies: Remedies = {}
    if schema.periods:
        keys["periodic"] = _periodic(catalog)
    rows = _rows_of_each_select(catalog)
    for key in rows:
        facts[order_of_rows(key)] = "as given"
    if catalog.carving:
        facts[SPLIT_BY] = catalog.carving.by
        facts[RANKS_TAKEN] = as_bounds(catalog.carving.ranks)
        fraction = f"splits.{next(iter(schema.fractions))}"
        remedies[SPLIT_BY, as_fact("sample")] = f"`by: sample` in {fraction}"
        if "order" not in schema.of_fractions("identity"):
            chosen = b"".join(each.astype("<i8").tobytes() for each in (catalog.group, catalog.row))
            facts[CHOSEN_BY_NAME] = hashlib.sha256(chosen).hexdigest()[:16]
            remedies[CHOSEN_BY_NAME, None] = f"`identity: order` in {fraction}"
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
            if isinstance(entries := own_keys.get("dataset"), list):
                own_keys["dataset"] = list(map(_as_entry, entries))
            own_keys.pop("file", None)
            own_keys.pop("align", None)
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
        facts[f"shape of {name}"] = table.array_spec(name).shape
    today = {key: as_fact(each) for key, each in (facts | keys).items()}
    return Identity(today, idle, remedies, functools.partial(migrated, catalog, rows, today))


def _as_entry(entry: str | dict[str, Any]) -> object:
    """An entry of a `dataset` list, without the keys that change no batch."""
    if isinstance(entry, str):
        return entry
    if entry.keys() == {"dataset", "align"}:  # without `align` it would be just its name
        return entry["dataset"]
    return {key: value for key, value in entry.items() if key not in ("file", "align")}


def _is_packed(catalog: Catalog, name: str) -> bool:
    if name in catalog.labels:
        return catalog.labels[name].is_packed
    arrays = (
        each
        for a in catalog.arrays_of(catalog.fields[name].cutout)
        for each in (a, *a.leaf_sources())
    )
    return any(array.packing and array.packing.is_declared for array in arrays)


def _rows_of_each_select(catalog: Catalog) -> dict[str, list[int]]:
    own = catalog.schema.split(catalog.split).select
    selects = {f"splits.{catalog.split}.select": own, "select": catalog.schema.select}
    return {key: select.rows for key, select in selects.items() if select and select.rows}


def _periodic(catalog: Catalog) -> object:
    """A length counts only if it leaves cells out."""
    schema = catalog.schema
    for field in catalog.fields.values():
        resolution = schema.fields[field.name].resolution
        stored = field.cutout.stored
        for form, numbers in zip(stored.forms, stored.arrays.T.tolist(), strict=True):
            for axis in schema.periods.keys() & form.axes:
                longest = max(catalog.arrays[n].shape[form.axes.index(axis)] for n in numbers)
                if longest > schema.periods[axis] * resolution:
                    return schema.periodic
    return schema.periodic_axes
