"""Warns of keys in a spec that change no batch, or less than their writer may think."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from dali_cosmo._catalog.build import list_split_files
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.scan.groups import Group, find_groups
from dali_cosmo._catalog.scan.joins import sort_into_joins
from dali_cosmo._cli.field_reader import read_stored
from dali_cosmo._errors import DataError
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.focus.kernel import bound_for, is_above
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Cursor, Plan, TrainingPlan
from dali_cosmo._spec.paths import fill_placeholders
from dali_cosmo._spec.schema import FocusKeys, Schema
from dali_cosmo._storage.stores.registry import finding_files

_CROPS_TRIED = 32


def check_idle_keys(schema: Schema, catalog: Catalog, plan: Plan) -> Iterator[str]:
    """Warn of the idle keys of one split. `schema` is the whole spec's, with all its splits."""
    if isinstance(plan, TrainingPlan):
        yield from _check_component_keys(catalog)
        yield from _check_weights(catalog, plan)
        if schema.focus:
            yield from _check_focus(catalog, plan, schema.focus)
    else:
        yield from _check_training_only_keys(schema, catalog.split)
    if schema.frame_steps:
        unused = catalog.timeline.unused_steps(catalog.trajectory_group)
        if unused:
            split = catalog.split
            yield f"frame_steps: no trajectory of {split} has a window at the steps {unused}."
    if "t" in schema.join:
        yield from _check_static_labels(schema, catalog.split)


def _check_training_only_keys(schema: Schema, split: str) -> Iterator[str]:
    """Warn of `weights` and `focus` that only a split for evaluation would use."""
    values: dict[str, object] = {f"splits.{split}.weights": schema.split(split).weights}
    if "train" not in schema.split_names:
        values["weights"] = schema.weights
        values["focus"] = schema.focus
    for key, value in values.items():
        if value is not None:
            yield f"{key} does nothing, unless a loader of {split} is given train=True."


def _check_component_keys(catalog: Catalog) -> Iterator[str]:
    """Warn of `vectors`, `tensors` and the like whose channels no symmetry moves or negates."""
    if len(catalog.geometry.symmetries) > 1:
        cause = "no symmetry of the spec changes those channels"
    else:
        cause = "the spec has no `symmetry`"
    for field in catalog.fields.values():
        # Each has a row per symmetry, of which the first is the identity.
        sources, signs = field.channels_by_symmetry
        is_changed = ((sources != sources[0]) | (signs < 0)).any(axis=0)
        marked = catalog.schema.fields[field.name].directed_channels
        idle_keys = [key for key, channels in marked if not is_changed[channels].any()]
        for key in dict.fromkeys(idle_keys):
            yield f"fields.{field.name}.{key} does nothing, since {cause}."


def _check_weights(catalog: Catalog, plan: TrainingPlan) -> Iterator[str]:
    if plan.weights is None:
        return
    # Without weights, a sample is visited once for each of its tiles.
    tile_counts = plan.grids.tiles_by_sample()
    weight_per_tile = plan.weights if tile_counts is None else plan.weights / tile_counts
    if weight_per_tile.min() == weight_per_tile.max():
        key, _ = catalog.schema.weights_of(catalog.split)
        yield f"{key} does nothing, since each sample is visited as often as without it."


def _check_focus(catalog: Catalog, plan: TrainingPlan, focus: FocusKeys) -> Iterator[str]:
    if not focus.chance:
        yield "focus does nothing, since its `chance` is 0."
    elif not plan.focus:
        yield "focus does nothing, since a sample is not cropped. Give a `crop` that is smaller."
    elif _plain_crops_all_pass(catalog, plan, focus):
        yield (
            f"focus does next to nothing, since each of {_CROPS_TRIED} plain crops had a cell of "
            f"{focus.field} above {focus.above:g} anyway. Raise `above`."
        )


def _plain_crops_all_pass(catalog: Catalog, plan: TrainingPlan, focus: FocusKeys) -> bool:
    """Whether each of a few crops, drawn without `focus`, has a cell above its threshold."""
    field = catalog.fields[focus.field]
    unpadded_axes = [
        axis._replace(offsets=range(axis.sample_length - 2 * axis.pad), pad=0)
        for axis in field.geometry.space
    ]
    field = field.with_axes(unpadded_axes)
    threshold = bound_for(focus.above, field.cutout.dtype)
    plain_plan = dataclasses.replace(plan, focus=None, batch_size=1, num_shards=1)
    cursors = itertools.islice(plain_plan.cursors(Cursor(0, 0)), _CROPS_TRIED)
    with contextlib.closing(Reader(catalog.arrays)) as reader:
        try:
            cutout_reader = CutoutReader(field.cutout, catalog, reader)
            for cursor in cursors:
                crop = read_stored(field, cutout_reader, plain_plan.draw(cursor))
                if not is_above(crop, threshold).any():
                    return False
        except DataError:
            return False
    return True


def _check_static_labels(schema: Schema, split: str) -> Iterator[str]:
    """Warn of a label without `frames` that differs between the files of a join in time.

    Such a label comes from the join's first file, as if the others agreed.
    """
    static_labels = [name for name, label in schema.labels.items() if not label.has_time]
    if not static_labels:
        return
    with finding_files():
        groups, _ = find_groups(schema.for_split(split), split, list_split_files(schema, split))
    space_captures = [captures for axis, captures in schema.joined_by.items() if axis != "t"]
    time_series = sort_into_joins(groups, schema.joined_by["t"], space_captures)
    for name in static_labels:
        disagreement = _find_disagreement(time_series, name, str(schema.labels[name].row))
        if disagreement:
            first, later = disagreement
            yield (
                f"labels.{name} has no `frames`, so it comes from {first.path} alone, but "
                f"{later.path} gives another value. For each window's own, add `frames: 0`."
            )


def _find_disagreement(
    time_series: list[list[Group]], label: str, row_template: str
) -> tuple[Group, Group] | None:
    """Find the first group of a series, and a later one that gives the label another value."""
    for first, *later_groups in time_series:
        for later in later_groups:
            if _label_differs(first, later, label, row_template):
                return first, later
    return None


def _label_differs(first: Group, later: Group, label: str, row_template: str) -> bool:
    """Whether two groups have different tables for a label, or take different rows of them."""
    table_pairs = zip(first.labels.get(label, []), later.labels.get(label, []), strict=False)
    for first_table, later_table in table_pairs:
        if fill_placeholders(row_template, first.captures) != fill_placeholders(
            row_template, later.captures
        ):
            return True
        is_float = first_table.values.dtype.kind == "f"
        if not np.array_equal(first_table.values, later_table.values, equal_nan=is_float):
            return True
    return False
