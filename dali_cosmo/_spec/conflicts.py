"""Finds keys of a spec that contradict each other, as far as that shows without its files.

Each function here yields problems. Only the first is ever taken, so a check may assume that all
the checks before it have passed.
"""

import itertools
import re

from dali_cosmo._errors import suggest, without_secrets
from dali_cosmo._spec.fractions import interval_of
from dali_cosmo._spec.keys import FRAME_STEP, RESERVED_NAMES, SPLIT_UNITS, TENSOR_RANKS, FieldKeys
from dali_cosmo._spec.paths import CAPTURE_IN_PATH, PLACEHOLDER
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.validation import KeyPath, Problems
from dali_cosmo._spec.weights import weighting_label

_ROUNDING_ERROR = 1e-9
_LONGEST_QUOTED_FILES = 200  # characters


def find_conflicts(schema: Schema) -> Problems:
    """Yield the conflicts in a schema whose keys are each valid by themselves."""
    yield from _name_problems(schema)
    yield from _missing_time_problems(schema)
    yield from _unknown_axis_problems(schema)
    yield from _window_problems(schema)
    yield from _field_problems(schema)
    for name, field in schema.fields.items():
        yield from _pad_problems(schema, name, field)
        yield from _resolution_problems(schema, name, field)
    yield from _fraction_problems(schema)
    for name in schema.split_names:
        yield from _split_problems(schema, name)
        yield from _where_problems(schema, name)
    yield from _exclude_problems(schema)
    yield from _join_problems(schema)
    yield from _drawing_problems(schema)


def _name_problems(schema: Schema) -> Problems:
    """Each output needs a name of its own."""
    for section in ("fields", "labels"):
        for name in getattr(schema, section):
            if name in RESERVED_NAMES:
                yield (
                    (section, name),
                    f"the names {', '.join(RESERVED_NAMES)} are reserved. Rename it.",
                )
            if name == FRAME_STEP and schema.frame_steps:
                yield (section, name), "`frame_steps` gives an output of this name. Rename it."
    for name in schema.labels:
        if name in schema.fields:
            yield ("labels", name), "a field has the same name. Rename one."


# Axes


def _missing_time_problems(schema: Schema) -> Problems:
    """`frames`, `frame_steps` and a join in time each need a time axis to act on."""
    for keys, output in schema.timed_outputs.items():
        if any("t" in schema.joined_axes_of(output, entry) for entry in output.entries):
            continue
        if "t" in schema.join:
            capture = schema.joined_by["t"][-1]
            remedy = f"Its `file` is the same for every {{{capture}}}, so drop `frames`."
        else:
            remedy = "Put t in `axes`, or drop `frames`. If each file is one frame, add `join`."
        yield (*keys, "frames"), f"{output.frames} needs a time axis. {remedy}"
    if schema.frame_steps and not schema.has_windows:
        yield ("frame_steps",), "multiplies `frames`, but no field has any. Add them."
    if "t" in schema.join and not schema.is_timed:
        cause = "no field has t or `frames`, so only the first file of each join would be read."
        yield ("join", "t"), f"{cause} Add `frames: 0` to make each file a sample."


def _unknown_axis_problems(schema: Schema) -> Problems:
    """The top-level keys may only name axes that the fields have."""
    region_axes = _axes_for_a_region(schema)
    for axis in schema.region:
        if axis not in region_axes:
            remedy = f"Drop it, or give the dimension that you mean the letter {axis} in `axes`."
            yield ("region", axis), f"the fields have only the axes {region_axes}. {remedy}"
    if not schema.space:
        yield ("region",), "drops every spatial axis. Give one a [start, stop]."

    cropped_axes = "".join(schema.crop) if isinstance(schema.crop, dict) else ""
    axes_named_by: dict[KeyPath, str] = {
        ("crop",): cropped_axes,
        ("periodic",): schema.periodic_axes,
        ("symmetry", "flip"): schema.symmetry.flip,
        ("symmetry", "permute"): schema.symmetry.permute,
    }
    for keys, axes in axes_named_by.items():
        for axis in sorted(set(axes) - set(schema.space)):
            yield keys, f"{axis} is not among the delivered axes, {schema.space}. Drop it."


def _stored_axes(schema: Schema) -> set[str]:
    """The axes that any field's dataset has. One that only a `layout` names is not among them."""
    axes: set[str] = set()
    for field in schema.fields.values():
        axes.update("".join(field.dataset_axes))
    return axes


def _axes_for_a_region(schema: Schema) -> str:
    if schema.is_timed:
        return "t" + schema.stored_space
    return schema.stored_space


def _window_problems(schema: Schema) -> Problems:
    """The outputs that have time must agree on whether a sample is a window of it."""
    timed_outputs = schema.timed_outputs
    if not schema.is_timed:
        for keys in timed_outputs:  # which can only be labels
            yield (*keys, "axes"), "has t, but no field has. Give a field a time axis, or write c."

    with_frames = [keys for keys, output in timed_outputs.items() if output.frames is not None]
    if not with_frames:
        return
    first = with_frames[0]
    witness = f"{'.'.join(first)} has `frames: {timed_outputs[first].frames}`"
    for keys, output in timed_outputs.items():
        if output.frames is None:
            cause = f"is missing, but {witness}, so samples are windows in time."
            yield (*keys, "frames"), f"{cause} Give `frames` to all that have t, or to none."
    if schema.drops_axis("t"):
        cause = f"{schema.region['t']} drops time, but {witness}."
        yield ("region", "t"), f"{cause} Write [start, stop]."


# Fields


def _field_problems(schema: Schema) -> Problems:
    """All fields have the same spatial axes, which their layouts and vectors must fit."""
    stored_axes = _stored_axes(schema)
    delivered_space = "".join(axis for axis in schema.space if axis in stored_axes)
    first_name, first_field = next(iter(schema.fields.items()))
    first_space = set(first_field.space) & stored_axes

    for name, field in schema.fields.items():
        if set(field.space) & stored_axes != first_space:
            cause = (
                f"{field.joined_axes!r} differs from {first_field.joined_axes!r} of "
                f"{first_name!r}. Give all fields the same spatial axes. To repeat a field along "
                "one that it does not store, name that in its `layout`."
            )
            yield ("fields", name, "axes"), cause
        yield from _layout_problems(schema, name, field, delivered_space)
        for key, channels in field.directed_channels:
            if key == "spin2":
                yield from _spin2_problems(schema, name, channels)
            else:
                yield from _component_problems(schema, name, key, channels)


def _layout_problems(schema: Schema, name: str, field: FieldKeys, delivered_space: str) -> Problems:
    """A layout has exactly the delivered axes, and perhaps c."""
    delivered_axes = delivered_space
    if schema.delivers_time(field):
        delivered_axes = "t" + delivered_space
    layout = schema.layout(field)
    if set(layout) - {"c"} != set(delivered_axes):
        cause = f"{field.layout!r} must hold the delivered axes {delivered_axes}, and may hold c."
        if "t" in layout and "t" not in delivered_axes:
            cause += " It has t only if it is stored, and no index drops it."
        yield ("fields", name, "layout"), cause


def _component_problems(schema: Schema, name: str, key: str, channels: list[int]) -> Problems:
    """In D dimensions, a quantity of rank r has D ** r channels."""
    directions = schema.directions
    allowed_counts = sorted(dimensions ** TENSOR_RANKS[key] for dimensions in directions)
    if len(channels) in allowed_counts:
        return
    axes = " or ".join(directions.values())
    if key == "tensors":
        cause = f"{channels} is not D x D channels, row by row, for the axes {axes}."
    else:
        cause = f"{channels} needs one channel for each of the axes {axes}."
    counts = " or ".join(str(count) for count in allowed_counts)
    yield ("fields", name, key), f"{cause} List {counts}."


def _spin2_problems(schema: Schema, name: str, channels: list[int]) -> Problems:
    """A spin-2 quantity is two channels, and symmetries must keep to its plane."""
    keys = ("fields", name, "spin2")
    if len(channels) != 2:
        yield keys, f"{channels} is not a pair of channels. List two, as in [[0, 1]]."
    moved_axes = set(schema.symmetry.flip + schema.symmetry.permute)
    if len(schema.sky_plane) != 2 or not moved_axes <= set(schema.sky_plane):
        cause = f"needs a 2-D grid, but the delivered axes are {schema.space}."
        yield keys, f"{cause} On three, z is the line of sight, which `symmetry` must leave alone."


def _pad_problems(schema: Schema, name: str, field: FieldKeys) -> Problems:
    """A pad is given for the delivered axes, and is the same on those that change places."""
    keys = ("fields", name, "pad")
    pads = schema.pad_of(field)
    has_too_many = isinstance(field.pad, list) and len(field.pad) > len(pads)
    if has_too_many or set(pads) != set(schema.space):
        cause = f"{field.pad} does not fit the delivered axes, {schema.space}."
        yield keys, f"{cause} Give one number, or one for each."
    pads_on_permuted_axes = {pads[axis] for axis in schema.symmetry.permute}
    if len(pads_on_permuted_axes) > 1:
        cause = f"{field.pad} differs between the axes {schema.symmetry.permute}, which swap."
        yield keys, f"{cause} Pad them alike, or permute fewer."


def _resolution_problems(schema: Schema, name: str, field: FieldKeys) -> Problems:
    """A field on a finer grid cannot be cut by a region that skips cells."""
    if field.resolution == 1:
        return
    split_regions = [split.region for split in schema.splits.values()]
    for region in (schema.region, *split_regions):
        for axis, cells in region.items():
            has_step = isinstance(cells, list) and len(cells) == 3
            if has_step and axis != "t":
                cause = f"cannot follow the step of the region {cells} on {axis}. Drop the step."
                yield ("fields", name, "resolution"), f"{field.resolution} {cause}"


# Splits


def _fraction_problems(schema: Schema) -> Problems:
    """Fractions must not overlap, and must leave something for train."""
    fractions = schema.fractions
    if "train" in fractions:
        yield ("splits", "train", "fraction"), "train is what the others leave. Drop this key."
    shares = {name: share for name, share in fractions.items() if isinstance(share, float)}
    if sum(shares.values()) > 1 - _ROUNDING_ERROR:
        yield ("splits",), f"the fractions {shares} leave nothing for train. Lower one."

    for earlier_name, name in itertools.combinations(fractions, 2):
        if earlier_name in shares and name in shares:
            continue  # a spec in which both take the start must load, so the loader refuses it
        earlier = interval_of(earlier_name, fractions[earlier_name])
        interval = interval_of(name, fractions[name])
        overlap_start = max(earlier[0], interval[0])
        overlap_stop = min(earlier[1], interval[1])
        if overlap_start < overlap_stop:
            cause = f"takes {interval} of the ranking, and {earlier_name} takes {earlier}"
            yield ("splits", name, "fraction"), f"{cause}, so they share samples. Move one."

    for key in ("by", "identity"):
        if len(schema.fraction_settings(key)) > 1:
            yield ("splits",), f"fractions differ in `{key}`, so they could overlap. Use one kind."


def _split_problems(schema: Schema, name: str) -> Problems:
    """A split needs files, which have the captures that are used, and a `by` that is constant."""
    split = schema.split(name)
    if schema.is_part_of_division(name) and split.has_own_samples:
        cause = "is what the fractions and `where` of the other splits leave."
        yield ("splits", name), f"{cause} Move its files to the top."

    files = split.files or schema.files or []
    if not files:
        keys: KeyPath = ("files",)
        if schema.splits and not schema.is_part_of_division(name):
            keys = ("splits", name, "files")
        yield keys, "this key is required. Name the files."
    yield from _capture_problems(schema, files, split.match or schema.match)

    if split.by and split.by not in SPLIT_UNITS:
        label = schema.labels.get(split.by)
        if label and label.has_time:
            yield ("splits", name, "by"), f"{split.by!r} changes in time. Name a label with no t."
    yield from _split_region_problems(schema, name)


def _where_problems(schema: Schema, name: str) -> Problems:
    """`where` needs labels that are numbers, and that are the same in every split's region."""
    for label_name in schema.split(name).where:
        keys = ("splits", name, "where", label_name)
        label = schema.labels.get(label_name)
        if label is None:
            yield (
                keys,
                f"is no label. {suggest(label_name, schema.labels)} For one column of a table or a "
                "part of the file's name, add a label with those `columns`, or that `capture`.",
            )
        elif label.has_time:
            yield keys, "changes in time. Name a label with no t, or give a `region` on t."
        elif label.has_word_classes:
            yield keys, "needs numbers, but the `classes` are words. Give the split its `files`."


def _exclude_problems(schema: Schema) -> Problems:
    """The top-level `exclude` numbers the samples of the top-level files."""
    if not schema.select or schema.select.exclude is None:
        return
    if all(schema.split(name).has_own_samples for name in schema.split_names):
        cause = "numbers the samples of the top-level `files`, which no split takes."
        yield ("select", "exclude"), f"{cause} Move it into the split that has those samples."


def _split_region_problems(schema: Schema, name: str) -> Problems:
    """A split's region must leave its samples with the same axes as every other split's."""
    for axis, cells in schema.split(name).region.items():
        keys = ("splits", name, "region", axis)
        if axis not in _axes_for_a_region(schema):
            yield keys, "the fields have no such axis. Drop it."
        if isinstance(cells, int) != schema.drops_axis(axis):
            cause = f"{cells} would give this split other axes than the top-level `region` does."
            yield keys, f"{cause} Give an index in both, or in neither."


def _capture_problems(schema: Schema, files: list[str], match: str | None) -> Problems:
    """A capture that is used must be defined, and some field must use one of `match`."""
    match_captures = list(re.compile(match or "").groupindex)
    defined = match_captures + CAPTURE_IN_PATH.findall(" ".join(files))
    for keys, captures in schema.captures_used.items():
        for capture in sorted(set(captures) - set(defined)):
            if keys[0] == "splits":  # its `by`, which need not have meant a capture
                cause = f"{capture!r} is no label or capture, nor {', '.join(SPLIT_UNITS)}"
                choices = [*SPLIT_UNITS, *schema.labels, *defined]
            else:
                quoted_files = without_secrets(", ".join(files))[:_LONGEST_QUOTED_FILES]
                cause = f"`files` has no capture {{{capture}}} in {quoted_files}"
                if match:
                    cause += f", nor has `match` a (?P<{capture}>...)"
                choices = defined
            yield keys, f"{cause}. {suggest(capture, choices)}"

    if match and _captures_in_fields(schema).isdisjoint(match_captures):
        cause = "no field's `dataset` uses a capture, so every match would be the same data."
        yield ("match",), f"{cause} Write (?P<name>...) here and {{name}} there."


def _captures_in_fields(schema: Schema) -> set[str]:
    """The captures in any field's `dataset` or `file`."""
    captures = set()
    for field in schema.fields.values():
        for entry in field.entries:
            captures.update(PLACEHOLDER.findall(f"{entry.path} {entry.file}"))
    return captures


# Joins and draws


def _join_problems(schema: Schema) -> Problems:
    """Each axis of a join is stored, and has captures of its own, which no split divides."""
    if len(set(schema.joined_captures)) < len(schema.joined_captures):
        yield ("join",), f"{schema.join} names a capture twice. Give each axis its own."
    for axis, captures in schema.joined_by.items():
        if axis != "t" and axis not in _stored_axes(schema):
            yield ("join", axis), f"no field has {axis} in its `axes`. Name an axis that is stored."
        for name, split in schema.splits.items():
            if split.by and split.by in captures and schema.is_capture(split.by):
                cause = f"{split.by!r} differs within a join, which is never divided."
                yield ("splits", name, "by"), f"{cause} Give the splits a `region` on {axis}."


def _drawing_problems(schema: Schema) -> Problems:
    """`focus` must name a field, and `weights` a label."""
    if schema.focus and schema.focus.field not in schema.fields:
        name = schema.focus.field
        yield ("focus", "field"), f"{name!r} is no field. {suggest(name, schema.fields)}"

    labels = list(schema.labels)
    if schema.frame_steps:
        labels.append(FRAME_STEP)
    for split in schema.split_names:
        dotted_keys, weights = schema.weights_of(split)
        label = weighting_label(weights)
        if label is not None and label not in labels:
            yield tuple(dotted_keys.split(".")), f"{label!r} is no label. {suggest(label, labels)}"
