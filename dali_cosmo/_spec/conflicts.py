"""Finds keys of a spec that contradict each other, as far as that shows without its files."""

import itertools
import re

from dali_cosmo._errors import shown, suggest
from dali_cosmo._spec.fractions import interval_of
from dali_cosmo._spec.keys import FRAME_STEP, RANKS, RESERVED, UNITS, Problems
from dali_cosmo._spec.paths import CAPTURE_IN_PATH, PLACEHOLDER
from dali_cosmo._spec.schema import Schema
from dali_cosmo._spec.validation import Keys
from dali_cosmo._spec.values import listed
from dali_cosmo._spec.weights import label_in


def between_keys(schema: Schema) -> Problems:
    yield from _name_problems(schema)
    yield from _frame_problems(schema)
    yield from _axis_problems(schema)
    yield from _time_problems(schema)
    yield from _field_problems(schema)
    yield from _grid_problems(schema)
    yield from _split_problems(schema)
    yield from _join_problems(schema)
    yield from _drawing_problems(schema)


def _name_problems(schema: Schema) -> Problems:
    for key in ("fields", "labels"):
        for name in getattr(schema, key):
            if name in RESERVED:
                yield (key, name), f"the names {', '.join(RESERVED)} are reserved. Rename it."
            if name == FRAME_STEP and schema.frame_steps:
                yield (key, name), "`frame_steps` gives an output of this name. Rename it."
    for name in schema.labels.keys() & schema.fields.keys():
        yield ("labels", name), "a field has the same name. Rename one."


def _axis_problems(schema: Schema) -> Problems:
    named: dict[Keys, str] = {
        ("crop",): "".join(schema.crop) if isinstance(schema.crop, dict) else "",
        ("periodic",): schema.periodic_axes,
        ("symmetry", "flip"): schema.symmetry.flip,
        ("symmetry", "permute"): schema.symmetry.permute,
    }
    stored = "t" * schema.is_timed + schema.stored_space
    for axis in schema.region.keys() - set(stored):
        remedy = f"Drop it, or give the dimension that you mean the letter {axis} in `axes`."
        yield ("region", axis), f"the fields have only the axes {stored}. {remedy}"
    if not schema.space:
        yield ("region",), "drops every spatial axis. Give one a [start, stop]."
    for keys, axes in named.items():
        for axis in sorted(set(axes) - set(schema.space)):
            yield keys, f"{axis} is not among the delivered axes, {schema.space}. Drop it."


def _frame_problems(schema: Schema) -> Problems:
    for keys, output in schema.timed_outputs.items():
        if not any("t" in schema.joined_axes_of(output, entry) for entry in output.entries):
            remedy = (
                f"Its `file` is the same for every {{{schema.joined_by['t'][-1]}}}, "
                "so drop `frames`."
                if "t" in schema.join
                else "Put t in `axes`, or drop `frames`. If each file is one frame, add `join`."
            )
            yield (*keys, "frames"), f"{output.frames} needs a time axis. {remedy}"
    if schema.frame_steps and not schema.has_windows:
        yield ("frame_steps",), "multiplies `frames`, but no field has any. Add them."
    if "t" in schema.join and not schema.is_timed:
        cause = "no field has t or `frames`, so only the first file of each join would be read."
        yield ("join", "t"), f"{cause} Add `frames: 0` to make each file a sample."


def _join_problems(schema: Schema) -> Problems:
    if len(set(schema.joined_captures)) < len(schema.joined_captures):
        yield ("join",), f"{schema.join} names a capture twice. Give each axis its own."
    entries = [entry for field in schema.fields.values() for entry in field.entries]
    for axis, captures in schema.joined_by.items():
        if axis != "t" and not any(axis in (entry.axes or "") for entry in entries):
            yield ("join", axis), f"no field has {axis} in its `axes`. Name an axis that is stored."
        for name, split in schema.splits.items():
            if split.by in captures and split.by not in (*UNITS, *schema.labels):
                cause = f"{split.by!r} differs within a join, which is never divided."
                yield ("splits", name, "by"), f"{cause} Give the splits a `region` on {axis}."


def _drawing_problems(schema: Schema) -> Problems:
    if schema.focus and (name := schema.focus.field) not in schema.fields:
        yield ("focus", "field"), f"{name!r} is no field. {suggest(name, schema.fields)}"
    labels = [*schema.labels, *[FRAME_STEP] * bool(schema.frame_steps)]
    for key, weights in map(schema.weights_of, schema.split_names):
        if (label := label_in(weights)) is not None and label not in labels:
            yield tuple(key.split(".")), f"{label!r} is no label. {suggest(label, labels)}"


def _time_problems(schema: Schema) -> Problems:
    timed = schema.timed_outputs
    cut = {keys: output.frames for keys, output in timed.items() if output.frames is not None}
    for keys in timed if not schema.is_timed else ():
        yield (*keys, "axes"), "has t, but no field has. Give a field a time axis, or write c."
    for first, frames in list(cut.items())[:1]:
        other = f"{'.'.join(first)} has `frames: {frames}`"
        for keys in (keys for keys in timed if keys not in cut):
            cause = f"is missing, but {other}, so samples are windows in time."
            yield (*keys, "frames"), f"{cause} Give `frames` to all that have t, or to none."
        if isinstance(index := schema.region.get("t"), int):
            yield ("region", "t"), f"{index} drops time, but {other}. Write [start, stop]."


def _field_problems(schema: Schema) -> Problems:
    first_name, first = next(iter(schema.fields.items()))
    stored = set("".join(axes for field in schema.fields.values() for axes in field.dataset_axes))
    space, directions = "".join(axis for axis in schema.space if axis in stored), schema.directions
    for name, field in schema.fields.items():
        if set(field.space) & stored != set(first.space) & stored:
            cause = f"{field.joined_axes!r} differs from {first.joined_axes!r} of {first_name!r}."
            yield (
                ("fields", name, "axes"),
                f"{cause} Give all fields the same spatial axes. To repeat a field along one that "
                "it does not store, name that in its `layout`.",
            )
        delivered = "t" * schema.delivers_time(field) + space
        if set(schema.layout(field)) - {"c"} != set(delivered):
            cause = f"{field.layout!r} must hold the delivered axes {delivered}"
            lacks_time = "t" in schema.layout(field) and "t" not in delivered
            why = " It has t only if it is stored, and no index drops it." * lacks_time
            yield ("fields", name, "layout"), f"{cause}, and may hold c.{why}"
        for key, channels in field.marked:
            if key == "spin2":
                yield from _spin2_problems(schema, name, channels)
                continue
            counts = sorted(count ** RANKS[key] for count in directions)
            if len(channels) not in counts:
                needs = (
                    "is not D x D channels, row by row, for"
                    if key == "tensors"
                    else "needs one channel for each of"
                )
                cause = f"{channels} {needs} the axes {' or '.join(directions.values())}."
                yield ("fields", name, key), f"{cause} List {' or '.join(map(str, counts))}."


def _spin2_problems(schema: Schema, name: str, channels: list[int]) -> Problems:
    keys = ("fields", name, "spin2")
    if len(channels) != 2:
        yield keys, f"{channels} is not a pair of channels. List two, as in [[0, 1]]."
    moved = set(schema.symmetry.flip + schema.symmetry.permute)
    if not set(schema.sky_plane) >= moved or len(schema.sky_plane) != 2:
        cause = f"needs a 2-D grid, but the delivered axes are {schema.space}."
        yield keys, f"{cause} On three, z is the line of sight, which `symmetry` must leave alone."


def _fraction_problems(schema: Schema) -> Problems:
    shares = {name: own for name, own in schema.fractions.items() if isinstance(own, float)}
    if sum(shares.values()) > 1 - 1e-9:
        yield ("splits",), f"the fractions {shares} leave nothing for train. Lower one."
    if "train" in schema.fractions:
        yield ("splits", "train", "fraction"), "train is what the others leave. Drop this key."
    intervals = {name: interval_of(name, own) for name, own in schema.fractions.items()}
    for (one, own), (other, theirs) in itertools.combinations(intervals.items(), 2):
        # Two shares that both take the start must load, so the loader refuses those.
        has_interval = one not in shares or other not in shares
        if has_interval and max(own[0], theirs[0]) < min(own[1], theirs[1]):
            cause = f"takes {theirs} of the ranking, and {one} takes {own}, so they share samples."
            yield ("splits", other, "fraction"), f"{cause} Move one."


def _split_problems(schema: Schema) -> Problems:
    yield from _fraction_problems(schema)
    for key in ("by", "identity"):
        if len(schema.of_fractions(key)) > 1:
            yield ("splits",), f"fractions differ in `{key}`, so they could overlap. Use one kind."
    for name in schema.split_names:
        split = schema.split(name)
        if schema.is_carved(name) and (split.files or split.match):
            yield ("splits", name), "is what the fractions leave. Move its files to the top."
        if not (split.files or schema.files):
            keys: Keys = ("splits", name) if schema.splits and not schema.is_carved(name) else ()
            yield (*keys, "files"), "this key is required. Name the files."
        yield from _file_problems(
            schema, split.files or schema.files or [], split.match or schema.match
        )
        label = schema.labels.get(split.by or "")
        if label and label.is_timed and split.by not in UNITS:
            yield ("splits", name, "by"), f"{split.by!r} changes in time. Name a label with no t."
        for axis, cells in split.region.items():
            keys = ("splits", name, "region", axis)
            if axis not in "t" * schema.is_timed + schema.stored_space:
                yield keys, "the fields have no such axis. Drop it."
            if isinstance(cells, int) != isinstance(schema.region.get(axis), int):
                cause = (
                    f"{cells} would give this split other axes than the top-level `region` does."
                )
                yield keys, f"{cause} Give an index in both, or in neither."


def _grid_problems(schema: Schema) -> Problems:
    regions = [schema.region, *(split.region for split in schema.splits.values())]
    for name, field in schema.fields.items():
        pads = schema.pad_of(field)
        if set(pads) != set(schema.space) or (
            isinstance(field.pad, list) and field.pad[len(pads) :]
        ):
            cause = f"{field.pad} does not fit the delivered axes, {schema.space}."
            yield ("fields", name, "pad"), f"{cause} Give one number, or one for each."
        if len({pads[axis] for axis in schema.symmetry.permute}) > 1:
            cause = f"{field.pad} differs between the axes {schema.symmetry.permute}, which swap."
            yield ("fields", name, "pad"), f"{cause} Pad them alike, or permute fewer."
        for axis, cells in (each for region in regions for each in region.items()):
            if field.resolution > 1 and axis != "t" and listed(cells)[2:]:
                cause = (
                    f"{field.resolution} cannot follow the step of the region {cells} on {axis}."
                )
                yield ("fields", name, "resolution"), f"{cause} Drop the step."


def _file_problems(schema: Schema, files: list[str], match: str | None) -> Problems:
    in_match = list(re.compile(match or "").groupindex)
    known = [*in_match, *CAPTURE_IN_PATH.findall(" ".join(files))]
    for keys, names in schema.captures_used.items():
        for name in sorted(set(names) - set(known)):
            if keys[0] == "splits":
                choices = suggest(name, [*UNITS, *schema.labels, *known])
                yield keys, f"{name!r} is no label or capture, nor {', '.join(UNITS)}. {choices}"
            inside = f", nor has `match` a (?P<{name}>...)" * bool(match)
            cause = f"`files` has no capture {{{name}}} in {shown(', '.join(files)):.200}{inside}."
            yield keys, f"{cause} {suggest(name, known)}"
    templates = [f"{e.path} {e.file}" for field in schema.fields.values() for e in field.entries]
    if match and not set(in_match) & set(PLACEHOLDER.findall(" ".join(templates))):
        cause = "no field's `dataset` uses a capture, so every match would be the same data."
        yield ("match",), f"{cause} Write (?P<name>...) here and {{name}} there."
