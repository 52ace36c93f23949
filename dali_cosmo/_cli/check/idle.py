"""Finds keys that change no batch, or less than their writer may think."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from dali_cosmo._catalog.build import files_of
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.saved import with_urls_located
from dali_cosmo._catalog.scan.groups import find_groups
from dali_cosmo._catalog.scan.joins import in_series
from dali_cosmo._cli.field_reader import read_stored
from dali_cosmo._errors import DataError
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.focus.kernel import bound_for, is_above
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Cursor, Plan, TrainingPlan
from dali_cosmo._spec.paths import filled
from dali_cosmo._spec.schema import FocusKeys, Schema
from dali_cosmo._storage.stores.registry import looking_for_files

_CROPS_TRIED = 32


def keys(schema: Schema, catalog: Catalog, plan: Plan) -> Iterator[str]:
    if isinstance(plan, TrainingPlan):
        yield from _marks(catalog)
        yield from _weights(catalog, plan)
        yield from _focus(catalog, plan, schema.focus) if schema.focus else ()
    else:
        own = {f"splits.{catalog.split}.weights": schema.split(catalog.split).weights}
        if "train" not in schema.split_names:
            own |= {"weights": schema.weights, "focus": schema.focus}
        for key in (key for key, value in own.items() if value is not None):
            yield f"{key} does nothing, unless a loader of {catalog.split} is given train=True."
    if schema.frame_steps and (unused := catalog.timeline.unused_steps(catalog.group)):
        yield f"frame_steps: no trajectory of {catalog.split} has a window at the steps {unused}."
    yield from (
        _static_labels(with_urls_located(schema), catalog.split) if "t" in schema.join else ()
    )


def _marks(catalog: Catalog) -> Iterator[str]:
    for field in catalog.fields.values():
        picks, signs = field.channels_by_symmetry
        is_moved = ((picks != picks[0]) | (signs < 0)).any(0)
        marked = catalog.schema.fields[field.name].marked
        for key in dict.fromkeys(key for key, own in marked if not is_moved[own].any()):
            cause = (
                "no symmetry of the spec changes those channels"
                if catalog.geometry.symmetries[1:]
                else "the spec has no `symmetry`"
            )
            yield f"fields.{field.name}.{key} does nothing, since {cause}."


def _weights(catalog: Catalog, plan: TrainingPlan) -> Iterator[str]:
    if plan.weights is not None:
        tiles = plan.grids.tiles_by_sample()
        rates = plan.weights / (1 if tiles is None else tiles)
        if rates.min() == rates.max():
            key, _ = catalog.schema.weights_of(catalog.split)
            yield f"{key} does nothing, since each sample is visited as often as without it."


def _focus(catalog: Catalog, plan: TrainingPlan, focus: FocusKeys) -> Iterator[str]:
    if not focus.chance:
        yield "focus does nothing, since its `chance` is 0."
    elif not plan.focus:
        yield "focus does nothing, since a sample is not cropped. Give a `crop` that is smaller."
    elif _plain_crops_hold_targets(catalog, plan, focus):
        yield (
            f"focus does next to nothing, since each of {_CROPS_TRIED} plain crops had a cell of "
            f"{focus.field} above {focus.above:g} anyway. Raise `above`."
        )


def _plain_crops_hold_targets(catalog: Catalog, plan: TrainingPlan, focus: FocusKeys) -> bool:
    plain = dataclasses.replace(plan, focus=None, batch_size=1, num_shards=1)
    field = catalog.fields[focus.field]
    field = field.with_axes(
        axis._replace(taken=range(axis.crop - 2 * axis.pad), pad=0) for axis in field.geometry.space
    )
    bound = bound_for(focus.above, field.cutout.dtype)
    draws = map(plain.draw, itertools.islice(plain.cursors(Cursor(0, 0)), _CROPS_TRIED))
    with contextlib.closing(Reader(catalog.arrays)) as reader, contextlib.suppress(DataError):
        cutouts = CutoutReader(field.cutout, catalog, reader)
        return all(is_above(read_stored(field, cutouts, each), bound).any() for each in draws)
    return False


def _static_labels(schema: Schema, split: str) -> Iterator[str]:
    """A label without `frames` comes from a join's first file, as if the others agreed."""
    static = [name for name, label in schema.labels.items() if not label.is_timed]
    if not static:
        return
    with looking_for_files():
        groups, _ = find_groups(schema.for_split(split), split, files_of(schema, split))
    others = [captures for axis, captures in schema.joined_by.items() if axis != "t"]
    series = in_series(groups, schema.joined_by["t"], others)
    for name in static:
        row = str(schema.labels[name].row)
        differing = (
            (first, other)
            for first, *later in series
            for other in later
            for own, theirs in zip(
                first.labels.get(name, []), other.labels.get(name, []), strict=False
            )
            if filled(row, first.captures) != filled(row, other.captures)
            or not np.array_equal(own.values, theirs.values, own.values.dtype.kind == "f")
        )
        for first, other in itertools.islice(differing, 1):
            yield (
                f"labels.{name} has no `frames`, so it comes from {first.path} alone, but "
                f"{other.path} gives another value. For each window's own, add `frames: 0`."
            )
